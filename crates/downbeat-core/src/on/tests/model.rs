//! Random triggers and streams, against a model that scans a list, with the pool rebuilt at random steps.

use std::collections::BTreeMap;
use std::sync::Arc;

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use super::*;
use crate::Time;

const EXPIRE: i64 = 40;
const DEBOUNCE: i64 = 4;
const WAIT: i64 = 12;
const SIZE: usize = 3;

/// The letters of the types that it takes, and of its keys.
type Shape = (&'static str, &'static str);
type Values = BTreeMap<char, u8>;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Rule {
    Plain,
    UntilCount,
    UntilEvent(Shape),
    Debounce,
    Batch,
}

#[derive(Clone, Debug)]
struct Sent {
    id: i64,
    at: i64,
    kind: char,
    values: Values,
}

impl Sent {
    fn keys(&self, (kinds, keys): Shape) -> Option<Values> {
        kinds.contains(self.kind).then(|| keys.chars().map(|key| (key, self.values[&key])).collect())
    }

    fn event(&self) -> Event {
        event(json!({"type": self.kind, "data": self.values}))
    }
}

fn agree(first: &Values, second: &Values) -> bool {
    first.iter().all(|(key, value)| second.get(key).is_none_or(|other| other == value))
}

#[derive(Debug)]
struct Model {
    all: bool,
    shapes: Vec<Shape>,
    rule: Rule,
    waiting: Vec<Sent>,
    /// Each match's time and ids, by key.
    groups: BTreeMap<Values, Vec<(i64, Vec<i64>)>>,
    /// For each id that has left: the ids of its run, or why it was dropped.
    fates: BTreeMap<i64, Result<Vec<i64>, Dropped>>,
}

impl Model {
    fn random(random: &mut StdRng) -> Model {
        let all = random.random_bool(0.6);
        let keys = *[&["k"][..], &[""], &["kj"], &["", "k", "j", "kj"]].choose(random).unwrap();
        let mut shape = |kinds: &[&'static str]| (*kinds.choose(random).unwrap(), *keys.choose(random).unwrap());
        let closer = shape(&["c"]);
        let mut shapes: Vec<Shape> = (0..4).map(|_| shape(&["a", "b", "c", "ab", "bc"])).collect();
        shapes.truncate(random.random_range(2..=4));
        let rules = [Rule::Plain, Rule::Debounce, Rule::Batch, Rule::UntilCount, Rule::UntilEvent(closer)];
        let rule = *rules[..if all { 3 } else { 5 }].choose(random).unwrap();
        if all && rule != Rule::Plain {
            shapes = vec![("a", closer.1), ("b", closer.1)];
        }
        Model { all, shapes, rule, waiting: Vec::new(), groups: BTreeMap::new(), fates: BTreeMap::new() }
    }

    fn trigger(&self) -> EventTrigger {
        let filter = |(kinds, keys): Shape| keyed(&format!("[{kinds}]"), keys);
        let filters: Vec<_> = self.shapes.iter().copied().map(filter).collect();
        let mut on = json!({if self.all { "all" } else { "any" }: filters});
        let mut options = json!({"expire": {"milliseconds": EXPIRE}});
        match self.rule {
            Rule::Plain => {}
            Rule::UntilCount => on["until"] = json!(format!("length == {SIZE}")),
            Rule::UntilEvent(closer) => on["until"] = json!({"one": filter(closer)}),
            Rule::Debounce => options["debounce"] = json!({"milliseconds": DEBOUNCE}),
            Rule::Batch => options["batch"] = json!({"size": SIZE, "wait": {"milliseconds": WAIT}}),
        }
        trigger_with(&on, &options)
    }

    /// Every way to fill the filters after `taken`, oldest first.
    fn sets(&self, taken: &[i64], keys: &Values) -> Vec<(Vec<i64>, Values)> {
        let Some(&shape) = self.shapes.get(taken.len()) else { return vec![(taken.to_vec(), keys.clone())] };
        let free = self.waiting.iter().filter(|sent| !taken.contains(&sent.id));
        let fitting = free.filter_map(|sent| Some((sent.id, sent.keys(shape).filter(|own| agree(own, keys))?)));
        fitting
            .flat_map(|(id, own)| self.sets(&[taken, &[id]].concat(), &own.into_iter().chain(keys.clone()).collect()))
            .collect()
    }

    /// Where filters have different keys, the rules allow several sets. Then the pool's choice counts, if it is one.
    fn join(&mut self, sent: &Sent, chosen: Option<&[i64]>) -> Option<(Vec<i64>, Values)> {
        self.waiting.push(sent.clone());
        let mut sets = self.sets(&[], &Values::new());
        sets.sort_by_key(|(ids, _)| std::cmp::Reverse(ids.iter().position(|id| *id == sent.id)));
        let is_open = self.shapes.iter().any(|shape| shape.1 != self.shapes[0].1);
        let set = sets.iter().find(|(ids, _)| is_open && Some(&ids[..]) == chosen).or(sets.first())?.clone();
        self.waiting.retain(|sent| !set.0.contains(&sent.id));
        Some(set)
    }

    fn offer(&mut self, sent: &Sent, chosen: Option<&[i64]>) {
        if let Rule::UntilEvent(closer) = self.rule
            && let Some(closing) = sent.keys(closer)
        {
            let closed: Vec<_> = self.groups.extract_if(.., |keys, _| agree(keys, &closing)).collect();
            self.fates
                .insert(sent.id, Err(if closed.is_empty() { Dropped::NothingCollected } else { Dropped::Closed }));
            return closed.iter().for_each(|(_, group)| self.settle(group, None));
        }
        let single = self.shapes.iter().find_map(|&shape| Some((vec![sent.id], sent.keys(shape)?)));
        let Some((ids, keys)) = (if self.all { self.join(sent, chosen) } else { single }) else { return };
        let mut group = self.groups.remove(&keys).unwrap_or_default();
        group.push((sent.at, ids));
        if self.rule == Rule::Plain || group.len() == SIZE && matches!(self.rule, Rule::Batch | Rule::UntilCount) {
            self.settle(&group, None);
        } else {
            self.groups.insert(keys, group);
        }
    }

    fn advance(&mut self, now: i64) {
        let expired = self.waiting.extract_if(.., |sent| sent.at + EXPIRE <= now);
        self.fates.extend(expired.map(|sent| (sent.id, Err(Dropped::Expired))));
        for (keys, group) in std::mem::take(&mut self.groups) {
            let (first, last, count) = (group[0].0, group[group.len() - 1].0, group.len());
            let expired = group.iter().filter(|(at, _)| at + EXPIRE <= now).count();
            let (dropped, reason, starts) = match self.rule {
                Rule::Debounce if now >= last + DEBOUNCE || now >= first + 10 * DEBOUNCE => {
                    (count - 1, Dropped::Superseded, true)
                }
                Rule::Batch => (0, Dropped::Expired, now >= first + WAIT),
                Rule::UntilCount if expired > 0 => (count, Dropped::Expired, false),
                _ => (expired, Dropped::Expired, false),
            };
            self.settle(&group[..dropped], Some(reason));
            if starts {
                self.settle(&group[dropped..], None);
            } else if dropped < count {
                self.groups.insert(keys, group[dropped..].to_vec());
            }
        }
    }

    fn settle(&mut self, matches: &[(i64, Vec<i64>)], reason: Option<Dropped>) {
        let ids: Vec<i64> = matches.iter().flat_map(|(_, ids)| ids.clone()).collect();
        self.fates.extend(ids.iter().map(|&id| (id, reason.map_or(Ok(ids.clone()), Err))));
    }
}

fn offer(pool: &mut Pool, sent: &Sent, out: &mut Vec<Outcome>) -> bool {
    let event = sent.event();
    let hit = hit(pool.trigger(), &event);
    hit.map(|hit| pool.offer(sent.id, Time::from_millis(sent.at), hit, event.json(), out)).is_some()
}

#[test]
fn a_pool_agrees_with_a_naive_model_however_often_it_is_rebuilt() {
    let mut runs = 0;
    for seed in 0..250 {
        let random = &mut StdRng::seed_from_u64(seed);
        let mut model = Model::random(random);
        let mut pool = Pool::new(Arc::new(model.trigger()));
        let (mut inside, mut fates, mut now) = (BTreeMap::new(), BTreeMap::new(), 0);
        for id in 0..=80 {
            let mut out = Vec::new();
            now += if id == 80 { 1000 } else { *[0, 0, 1, 1, 1, 2, 3].choose(random).unwrap() };
            let values = "kj".chars().map(|key| (key, random.random_range(0..2))).collect();
            let sent = Sent { id, at: now, kind: *['a', 'b', 'c'].choose(random).unwrap(), values };
            model.advance(now);
            if id < 80 && offer(&mut pool, &sent, &mut out) {
                model.offer(&sent, out.last().map(Outcome::ids));
                inside.insert(id, sent);
            } else {
                pool.advance(Time::from_millis(now), &mut out);
            }
            for outcome in &out {
                let fate =
                    if let Outcome::Drop { reason, .. } = outcome { Err(*reason) } else { Ok(outcome.ids().to_vec()) };
                runs += usize::from(fate.is_ok());
                for id in outcome.ids() {
                    assert!(inside.remove(id).is_some(), "seed {seed}: {id} came out twice");
                    fates.insert(*id, fate.clone());
                }
            }
            // An overtaken event may leave before its burst ends. All else happens at the same step.
            let timely = |(_, fate): &(&i64, &Result<_, _>)| id == 80 || **fate != Err(Dropped::Superseded);
            assert!(
                fates.iter().filter(timely).eq(model.fates.iter().filter(timely)),
                "seed {seed}: {fates:?} {model:?}"
            );
            assert_eq!(pool.len(), inside.len(), "seed {seed}");
            if random.random_bool(0.1) {
                let (mut rebuilt, mut out) = (Pool::new(pool.trigger().clone()), Vec::new());
                assert!(inside.values().all(|sent| offer(&mut rebuilt, sent, &mut out)));
                assert_eq!((out, rebuilt.next_deadline()), (Vec::new(), pool.next_deadline()), "seed {seed}");
                pool = rebuilt;
            }
        }
        assert!(pool.is_empty() && pool.next_deadline().is_none(), "seed {seed}");
    }
    assert!(runs > 3000, "only {runs} runs were compared");
}

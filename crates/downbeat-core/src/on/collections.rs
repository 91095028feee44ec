//! `any` with `until`: collects events by key until a condition holds or a closing event comes.

use std::collections::{BTreeMap, BTreeSet};

use super::groups::{Group, Groups, Match};
use super::keys::{Digest, NameSet};
use super::pool::{Dropped, Outcome};
use super::{EventTrigger, Strategy, Until};
use crate::Time;
use crate::expr::{Datum, Expr};

#[derive(Clone, Debug, Default)]
pub(super) struct Collections {
    groups: Groups,
    /// What a condition sees of each collection.
    items: BTreeMap<Digest, Vec<Datum>>,
    /// Collections by part of their keys, for closing events that have only that part; and the same the other way round.
    by_part: BTreeSet<(Digest, Digest)>,
    parts: BTreeSet<(Digest, Digest)>,
}

impl Collections {
    pub fn next_deadline(&self) -> Option<Time> {
        self.groups.next_deadline()
    }

    pub fn collect(
        &mut self,
        trigger: &EventTrigger,
        next: &Match,
        json: &str,
        evaluates: bool,
        out: &mut Vec<Outcome>,
    ) {
        let key = next.group();
        let mut group = self.groups.take(key);
        while !group.has_room_for(next) {
            self.shed(key, &mut group, Dropped::OverLimit, out);
        }
        group.push(next);
        match &trigger.until {
            Some(Until::Condition(_)) if !evaluates => {
                self.items.entry(key).or_default().extend(Datum::parse(&trigger.read.item(json)).ok());
            }
            Some(Until::Condition(condition)) => {
                match trigger.until_throttle.run(|| self.holds(condition, key, &trigger.read.item(json))) {
                    Some(true) => out.push(group.start()),
                    Some(false) => {}
                    None => group.discard(group.held.len() - 1.., Dropped::ConditionFailed, out),
                }
            }
            Some(Until::Events(closers)) if group.held.len() == 1 => self.file(key, next, closers),
            _ => {}
        }
        self.keep(trigger, key, group);
    }

    /// Starts every collection whose keys agree with the closing events', the oldest first.
    pub fn close(&mut self, trigger: &EventTrigger, closing: &Match, out: &mut Vec<Outcome>) {
        let mut closed = Vec::new();
        for names in distinct(trigger.wanted.filters.iter().map(|filter| filter.names())) {
            let part = closing.keys.digest(names, names);
            // With all of a collection's keys, the part is the collection's own name.
            for key in linked(&self.by_part, part).into_iter().chain([part]) {
                closed.push(self.groups.take(key));
                self.forget(key);
            }
        }
        closed.retain(|group| !group.held.is_empty());
        closed.sort_by_key(|group| group.held[0].id);
        let reason = if closed.is_empty() { Dropped::NothingCollected } else { Dropped::Closed };
        out.extend(closed.iter_mut().map(Group::start));
        out.extend(closing.ids.iter().map(|&id| Outcome::Drop { id, reason }));
    }

    pub fn advance(&mut self, trigger: &EventTrigger, now: Time, out: &mut Vec<Outcome>) {
        while let Some((key, mut group)) = self.groups.take_due(now) {
            self.shed(key, &mut group, Dropped::Expired, out);
            self.keep(trigger, key, group);
        }
    }

    /// Drops the oldest event. A condition has only judged the collection with that event in it, so then all go.
    fn shed(&mut self, key: Digest, group: &mut Group, reason: Dropped, out: &mut Vec<Outcome>) {
        let count = if self.items.remove(&key).is_some() { group.held.len() } else { 1 };
        group.discard(..count, reason, out);
    }

    /// Judges the collection with `item` added. If the condition fails, the item is left out.
    fn holds(&mut self, condition: &Expr, key: Digest, item: &str) -> Option<bool> {
        let item = Datum::parse(item).ok()?;
        let items = self.items.entry(key).or_default();
        items.push(item);
        let verdict = condition.eval(&items.iter().cloned().collect(), &[]).ok().and_then(|result| result.as_bool());
        if verdict.is_none() {
            items.pop();
        }
        verdict
    }

    fn file(&mut self, key: Digest, first: &Match, closers: &Strategy) {
        let names = first.keys.name_set();
        let each = closers.filters.iter().map(|filter| filter.names());
        let known = if closers.join.is_some() { vec![each.fold(0, |all, set| all | set)] } else { distinct(each) };
        for part in known.into_iter().map(|known| first.keys.digest(names, known)).filter(|&part| part != key) {
            self.by_part.insert((part, key));
            self.parts.insert((key, part));
        }
    }

    fn keep(&mut self, trigger: &EventTrigger, key: Digest, group: Group) {
        match group.held.front().map(|oldest| oldest.at + trigger.options.expire) {
            Some(deadline) => self.groups.put(key, group, deadline),
            None => self.forget(key),
        }
    }

    fn forget(&mut self, key: Digest) {
        self.items.remove(&key);
        for part in linked(&self.parts, key) {
            self.parts.remove(&(key, part));
            self.by_part.remove(&(part, key));
        }
    }
}

fn linked(pairs: &BTreeSet<(Digest, Digest)>, first: Digest) -> Vec<Digest> {
    pairs.range((first, Digest::MIN)..=(first, Digest::MAX)).map(|(_, second)| *second).collect()
}

fn distinct(sets: impl Iterator<Item = NameSet>) -> Vec<NameSet> {
    sets.collect::<BTreeSet<_>>().into_iter().collect()
}

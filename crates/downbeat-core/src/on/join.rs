//! `all`: holds events until each filter can be given a different one, with all keys of the same name agreeing.
//!
//! No complete set is ever left waiting, so only sets that include the newest event need be looked for. The search
//! first settles the value of every key, and only then hands out events, which keeps a hot key as cheap as any other.

use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

use super::groups::{Held, Match};
use super::keys::{Digest, Keys, NameSet};
use super::pool::Ids;
use crate::Time;

/// A filter that an event can fill, and its keys as that filter reads them.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub(super) struct Role {
    pub filter: usize,
    pub keys: Keys,
}

/// How to search, worked out from the filters' key names.
#[derive(Clone, Debug)]
pub(super) struct Plan {
    /// For each filter, its keys that another filter has too.
    joining: Vec<NameSet>,
    /// For a newcomer in each filter, the filters to visit to learn the other keys, with the keys known by then.
    routes: Vec<Vec<(usize, NameSet)>>,
    /// For each filter, the sets of keys that its events are looked up by.
    lookups: Vec<Vec<NameSet>>,
}

impl Plan {
    pub fn new(names: &[NameSet]) -> Plan {
        let (_, repeated) = names.iter().fold((0, 0), |(seen, repeated), set| (seen | set, repeated | seen & set));
        let joining: Vec<NameSet> = names.iter().map(|set| set & repeated).collect();
        let mut lookups: Vec<_> = joining.iter().map(|&set| vec![set]).collect();
        let mut routes = Vec::new();
        for first in 0..names.len() {
            let (mut known, mut route) = (joining[first], Vec::new());
            let mut left: Vec<usize> = (0..names.len()).filter(|&filter| filter != first).collect();
            while known != repeated {
                // Filters with nothing to teach come first, because they can end the search at once.
                left.sort_by_key(|&filter| (joining[filter] & !known == 0, (joining[filter] & known).count_ones()));
                let filter = left.pop().expect("some filter has the keys that are not known yet");
                let by = joining[filter] & known;
                route.push((filter, by));
                if !lookups[filter].contains(&by) {
                    lookups[filter].push(by);
                }
                known |= joining[filter];
            }
            routes.push(route);
        }
        Plan { joining, routes, lookups }
    }

    fn entries(&self, roles: &[Role]) -> impl Iterator<Item = Digest> {
        roles
            .iter()
            .flat_map(|role| self.lookups[role.filter].iter().map(|&by| role.keys.digest(role.filter as u64, by)))
    }
}

#[derive(Clone, Debug)]
struct Waiting {
    at: Time,
    bytes: usize,
    roles: Box<[Role]>,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Join {
    waiting: BTreeMap<i64, Waiting>,
    /// Ids by filter and keys, oldest first.
    index: BTreeSet<(Digest, i64)>,
    /// Apart from the ids, because clocks can step back.
    by_age: BTreeSet<(Time, i64)>,
}

impl Join {
    pub fn oldest(&self) -> Option<Time> {
        self.by_age.first().map(|(at, _)| *at)
    }

    pub fn remove_oldest(&mut self, plan: &Plan) -> Option<i64> {
        let (_, id) = *self.by_age.first()?;
        self.remove(plan, id);
        Some(id)
    }

    /// The set that the event completes, in filter order. Otherwise it waits.
    pub fn offer(&mut self, plan: &Plan, event: Held, roles: SmallVec<[Role; 1]>) -> Option<Match> {
        // From the last role, so that events which fit the same filters end up in order of arrival.
        let found = roles.iter().rev().find_map(|role| {
            Some((role, self.search(plan, &plan.routes[role.filter], &role.keys, (role.filter, event.id))?))
        });
        let Some((role, ids)) = found else {
            self.index.extend(plan.entries(&roles).map(|entry| (entry, event.id)));
            self.by_age.insert((event.at, event.id));
            self.waiting
                .insert(event.id, Waiting { at: event.at, bytes: event.bytes, roles: roles.into_boxed_slice() });
            return None;
        };
        let mut complete = Match { ids, at: event.at, bytes: event.bytes, keys: role.keys.clone() };
        for (filter, &id) in complete.ids.iter().enumerate().filter(|(filter, _)| *filter != role.filter) {
            let used = self.remove(plan, id);
            complete.bytes += used.bytes;
            complete.keys.absorb(used.keys(filter));
        }
        Some(complete)
    }

    fn remove(&mut self, plan: &Plan, id: i64) -> Waiting {
        let waiting = self.waiting.remove(&id).expect("an indexed event is waiting");
        self.by_age.remove(&(waiting.at, id));
        for entry in plan.entries(&waiting.roles) {
            self.index.remove(&(entry, id));
        }
        waiting
    }

    fn candidates(&self, filter: usize, keys: &Keys, by: NameSet) -> impl Iterator<Item = i64> {
        let entry = keys.digest(filter as u64, by);
        self.index.range((entry, i64::MIN)..).take_while(move |(found, _)| *found == entry).map(|(_, id)| *id)
    }

    fn search(&self, plan: &Plan, route: &[(usize, NameSet)], keys: &Keys, newcomer: (usize, i64)) -> Option<Ids> {
        let Some((&(filter, by), rest)) = route.split_first() else { return self.assign(plan, keys, newcomer) };
        let mut candidates = self.candidates(filter, keys, by);
        if by == plan.joining[filter] {
            return candidates.next().and_then(|_| self.search(plan, rest, keys, newcomer));
        }
        let mut tried = FxHashSet::default();
        candidates.find_map(|id| {
            let mut keys = keys.clone();
            keys.absorb(self.waiting[&id].keys(filter));
            tried.insert(keys.digest(0, plan.joining[filter])).then(|| self.search(plan, rest, &keys, newcomer))?
        })
    }

    /// Each filter in turn takes its oldest event that leaves one for every other filter.
    fn assign(&self, plan: &Plan, keys: &Keys, newcomer: (usize, i64)) -> Option<Ids> {
        let width = plan.joining.len();
        let oldest = |filter: usize, count: usize| -> Ids {
            if filter == newcomer.0 {
                return Ids::from_slice(&[newcomer.1]);
            }
            self.candidates(filter, keys, plan.joining[filter]).take(count).collect()
        };
        let firsts: Ids = (0..width).map(|filter| oldest(filter, 1).first().copied()).collect::<Option<_>>()?;
        if (1..width).all(|filter| !firsts[..filter].contains(&firsts[filter])) {
            return Some(firsts);
        }
        // The other filters take fewer than `width` events, so none needs to look further than that.
        let mut choices: Vec<Ids> = (0..width).map(|filter| oldest(filter, width)).collect();
        for filter in 0..width {
            std::mem::take(&mut choices[filter]).into_iter().find(|&id| {
                choices[filter] = Ids::from_slice(&[id]);
                can_fill(&choices)
            })?;
        }
        Some(choices.iter().map(|chosen| chosen[0]).collect())
    }
}

impl Waiting {
    fn keys(&self, filter: usize) -> &Keys {
        &self.roles.iter().find(|role| role.filter == filter).expect("it is indexed under this filter").keys
    }
}

/// Whether every filter can have a different one of its choices: bipartite matching, by augmenting paths.
fn can_fill(choices: &[Ids]) -> bool {
    fn fill(filter: usize, choices: &[Ids], taken_by: &mut FxHashMap<i64, usize>, seen: &mut FxHashSet<i64>) -> bool {
        let free = choices[filter].iter().find(|&&id| {
            seen.insert(id) && taken_by.get(&id).copied().is_none_or(|other| fill(other, choices, taken_by, seen))
        });
        free.map(|&id| taken_by.insert(id, filter)).is_some()
    }
    let mut taken_by = FxHashMap::default();
    (0..choices.len()).all(|filter| fill(filter, choices, &mut taken_by, &mut FxHashSet::default()))
}

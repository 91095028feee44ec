//! What waiting events still wait for, as an operator is shown it.

use std::collections::BTreeMap;

use serde::Serialize;

use super::keys::Keys;
use super::{EventTrigger, Hit, Until};

/// What a waiting event and its partners bring to their run, and what is still to come.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, serde::Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Awaiting {
    pub keys: BTreeMap<String, String>,
    pub has: Vec<String>,
    pub waits_for: Vec<String>,
}

/// Events that could be in one run.
#[derive(Default)]
struct Set {
    closes: bool,
    filled: Vec<usize>,
    keys: Keys,
}

impl EventTrigger {
    /// Whether an event can still be waiting after a partner has come.
    pub fn has_waiting_partners(&self) -> bool {
        let joins = self.strategies().filter(|strategy| strategy.join.is_some());
        joins.map(|strategy| strategy.filters.len()).any(|filters| filters > 2 || self.options.groups())
    }

    /// For an event that waits alone.
    pub fn awaiting(&self, hit: &Hit) -> Awaiting {
        self.describe_set(hit, &[hit.roles[0].filter])
    }

    /// For each of some events that wait together, oldest first. Each goes with the oldest partners that it fits.
    pub fn awaiting_together(&self, hits: &[Hit]) -> Vec<Awaiting> {
        let mut sets: Vec<Set> = Vec::new();
        let mut place = |hit: &Hit| {
            let joins = self.strategy(hit.closes).join.is_some();
            let candidates = sets.iter().enumerate().filter(|(_, set)| joins && set.closes == hit.closes);
            let mut fits = candidates.flat_map(|(index, set)| {
                let free = hit.roles.iter().filter(|role| !set.filled.contains(&role.filter));
                free.filter(|role| role.keys.agrees_with(&set.keys)).map(move |role| (index, role))
            });
            let (index, role) = fits.next().unwrap_or((sets.len(), &hit.roles[0]));
            if index == sets.len() {
                sets.push(Set { closes: hit.closes, ..Set::default() });
            }
            sets[index].filled.push(role.filter);
            sets[index].keys.absorb(&role.keys);
            index
        };
        let places: Vec<usize> = hits.iter().map(&mut place).collect();
        hits.iter().zip(places).map(|(hit, index)| self.describe_set(hit, &sets[index].filled)).collect()
    }

    fn describe_set(&self, hit: &Hit, filled: &[usize]) -> Awaiting {
        let strategy = self.strategy(hit.closes);
        let names = hit.roles[0].keys.names().map(|name| self.names[name].clone());
        let keys = names.zip(hit.texts.iter().map(|text| text.to_string())).collect();
        let mut awaiting = Awaiting { keys, ..Awaiting::default() };
        for (index, filter) in strategy.filters.iter().enumerate() {
            if filled.contains(&index) {
                awaiting.has.push(filter.label.clone());
            } else if strategy.join.is_some() {
                awaiting.waits_for.push(filter.label.clone());
            }
        }
        if !hit.closes {
            awaiting.waits_for.extend(self.until.as_ref().map(Until::describe));
            awaiting.waits_for.extend(self.options.describe());
        }
        awaiting
    }
}

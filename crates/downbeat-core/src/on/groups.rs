//! Events held together under a key, each group with one deadline. Collections and bursts are both made of these.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::keys::{Digest, Keys};
use super::pool::{Dropped, Ids, Outcome};
use super::{MAX_RUN_BYTES, MAX_RUN_EVENTS};
use crate::Time;

#[derive(Clone, Copy, Debug)]
pub(super) struct Held {
    pub id: i64,
    pub at: Time,
    pub bytes: usize,
}

/// What satisfies a strategy once: one event, or a complete set for `all`.
pub(super) struct Match {
    pub ids: Ids,
    /// When its last event came.
    pub at: Time,
    pub bytes: usize,
    pub keys: Keys,
}

impl Match {
    /// Names the group of all matches with exactly these keys.
    pub fn group(&self) -> Digest {
        let names = self.keys.name_set();
        self.keys.digest(names, names)
    }
}

#[derive(Clone, Debug, Default)]
pub(super) struct Group {
    /// In order of arrival. The events of one match all have its time.
    pub held: VecDeque<Held>,
    bytes: usize,
    deadline: Time,
}

impl Group {
    pub fn has_room_for(&self, next: &Match) -> bool {
        let fits = self.held.len() + next.ids.len() <= MAX_RUN_EVENTS && self.bytes + next.bytes <= MAX_RUN_BYTES;
        fits || self.held.is_empty()
    }

    pub fn push(&mut self, next: &Match) {
        if self.held.is_empty() {
            // Most groups stay small, and there can be millions.
            self.held.reserve_exact(next.ids.len());
        }
        let mut bytes = next.bytes;
        self.bytes += bytes;
        self.held.extend(next.ids.iter().map(|&id| Held { id, at: next.at, bytes: std::mem::take(&mut bytes) }));
    }

    pub fn discard(&mut self, range: impl std::ops::RangeBounds<usize>, reason: Dropped, out: &mut Vec<Outcome>) {
        for held in self.held.drain(range) {
            self.bytes -= held.bytes;
            out.push(Outcome::Drop { id: held.id, reason });
        }
    }

    /// Empties the group into a run.
    pub fn start(&mut self) -> Outcome {
        Outcome::Start(std::mem::take(self).held.iter().map(|held| held.id).collect())
    }
}

#[derive(Clone, Debug, Default)]
pub(super) struct Groups {
    groups: BTreeMap<Digest, Group>,
    deadlines: BTreeSet<(Time, Digest)>,
}

impl Groups {
    pub fn next_deadline(&self) -> Option<Time> {
        self.deadlines.first().map(|(deadline, _)| *deadline)
    }

    /// Removes the group. It is empty if there was none.
    pub fn take(&mut self, key: Digest) -> Group {
        let Some(group) = self.groups.remove(&key) else { return Group::default() };
        self.deadlines.remove(&(group.deadline, key));
        group
    }

    pub fn take_due(&mut self, now: Time) -> Option<(Digest, Group)> {
        let (_, key) = *self.deadlines.first().filter(|(deadline, _)| *deadline <= now)?;
        Some((key, self.take(key)))
    }

    pub fn put(&mut self, key: Digest, group: Group, deadline: Time) {
        self.deadlines.insert((deadline, key));
        self.groups.insert(key, Group { deadline, ..group });
    }
}

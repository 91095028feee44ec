//! What committed transactions ask the engine to do. Each is only a hint: the store can give it again.

use std::collections::BTreeMap;
use std::sync::Arc;

use downbeat_core::Time;
use downbeat_core::key::ScheduleKey;
use downbeat_core::run::{Run, RunState};
use downbeat_core::schedule::Revision;

use crate::tables::runs::StoredRun;
use crate::tables::schedules::Standing;

#[derive(Debug, Default)]
pub struct Effects {
    /// In order: a later entry for a schedule overrides an earlier one.
    pub arms: Vec<Arm>,
    /// Runs of this node's shards that are new or have changed. One that has ended is to be let go.
    pub tickets: Vec<Ticket>,
    /// How many runs ended, by [`RunState`].
    pub endings: [u64; RunState::ALL.len()],
    /// How many events met each outcome.
    pub events: BTreeMap<&'static str, u64>,
    /// Schedules found with a cursor ahead of the clock.
    pub future_cursors: u64,
}

#[derive(Debug)]
pub enum Arm {
    Wake { revision: Arc<Revision>, at: Option<Time> },
    Remove(ScheduleKey),
}

#[derive(Clone, Debug)]
pub struct Ticket {
    pub run: Run,
    pub revision: Arc<Revision>,
    pub origin: Origin,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// Written or read just now, with nothing unknown about it.
    Announced,
    /// Found in the store. Whoever had it before may have sent it.
    Found,
    /// Found in the store before it is due, so nobody is sending it.
    FoundEarly,
}

impl Arm {
    pub(super) fn of(Standing { revision, state }: &Standing) -> Arm {
        Arm::Wake { at: state.next_wake(&revision.schedule), revision: revision.clone() }
    }
}

impl Ticket {
    pub(super) fn of(StoredRun { run, revision }: StoredRun, origin: Origin) -> Ticket {
        Ticket { run, revision, origin }
    }
}

impl Effects {
    pub(super) fn count_event(&mut self, outcome: &'static str) {
        *self.events.entry(outcome).or_default() += 1;
    }

    pub(super) fn absorb(&mut self, mut later: Effects) {
        self.arms.append(&mut later.arms);
        self.tickets.append(&mut later.tickets);
        for (total, count) in self.endings.iter_mut().zip(later.endings) {
            *total += count;
        }
        for (outcome, count) in later.events {
            *self.events.entry(outcome).or_default() += count;
        }
        self.future_cursors += later.future_cursors;
    }
}

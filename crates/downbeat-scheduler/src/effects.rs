//! What committed transactions ask the engine to do. Each is only a hint: the store can give it again.

use std::collections::BTreeMap;
use std::sync::Arc;

use downbeat_core::Time;
use downbeat_core::key::ScheduleKey;
use downbeat_core::run::{Run, RunState};
use downbeat_core::schedule::Revision;
use downbeat_store::{CurrentSchedule, StoredRun};

#[derive(Debug, Default)]
pub struct Effects {
    /// In order: a later entry for a schedule overrides an earlier one.
    pub arms: Vec<Arm>,
    /// Runs of this node's shards that are new or have changed. One that has ended is to be forgotten.
    pub updates: Vec<RunUpdate>,
    /// How many runs ended, by [`RunState`].
    pub endings: [u64; RunState::ALL.len()],
    /// How many events met each outcome.
    pub events: BTreeMap<&'static str, u64>,
    /// Schedules found with a cursor ahead of the clock.
    pub future_cursors: u64,
    /// Schedules whose history may have outgrown its limit, each with a run that just ended.
    pub to_trim: Vec<(ScheduleKey, i64)>,
    /// The inbox has events for this node's correlator.
    pub has_events: bool,
    /// There is a job for this node.
    pub has_jobs: bool,
}

#[derive(Debug)]
pub enum Arm {
    Wake { revision: Arc<Revision>, at: Option<Time> },
    Remove(ScheduleKey),
}

#[derive(Clone, Debug)]
pub struct RunUpdate {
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
    /// Found in the store before it was due, so nobody has sent it since it was last stored.
    FoundEarly,
}

impl Arm {
    pub(crate) fn of(CurrentSchedule { revision, state }: &CurrentSchedule) -> Arm {
        Arm::Wake { at: state.next_wake(&revision.schedule), revision: revision.clone() }
    }
}

impl RunUpdate {
    pub(crate) fn of(StoredRun { run, revision }: StoredRun, origin: Origin) -> RunUpdate {
        RunUpdate { run, revision, origin }
    }
}

impl Effects {
    pub(crate) fn count_events(&mut self, outcome: &'static str, count: u64) {
        *self.events.entry(outcome).or_default() += count;
    }

    pub(crate) fn absorb(&mut self, mut later: Effects) {
        self.arms.append(&mut later.arms);
        self.updates.append(&mut later.updates);
        self.to_trim.append(&mut later.to_trim);
        for (total, count) in self.endings.iter_mut().zip(later.endings) {
            *total += count;
        }
        later.events.into_iter().for_each(|(outcome, count)| self.count_events(outcome, count));
        self.future_cursors += later.future_cursors;
        self.has_events |= later.has_events;
        self.has_jobs |= later.has_jobs;
    }
}

//! Every decision about one schedule: which slots become runs, whose turn it is, and what a save or an ending changes.
//!
//! A [`Decider`] changes the state that it is lent and gathers [`Decisions`]. The caller stores both in one transaction.

mod changes;
mod endings;
mod kept;
mod overlap;
mod replay;
mod settle;

use std::sync::Arc;

pub use changes::routing;

use crate::Time;
use crate::calendar::Calendar;
use crate::run::{Cause, Run};
use crate::run_id::{Numbers, RunId};
use crate::schedule::{Revision, Schedule};
use crate::state::ScheduleState;

/// Why a restored store does not start what the store that it was copied from could have started.
pub const MAY_HAVE_RUN: &str = "may have run between the backup and its restore";

/// What a decision needs to know about the world.
#[derive(Clone, Copy)]
pub struct Surroundings<'a> {
    pub now: Time,
    /// Slots up to here came due while no node was watching.
    pub down_until: Time,
    /// The first start of a store that was made from a backup, or [`Time::MIN`].
    pub restored_at: Time,
    /// At least those that the schedule names.
    pub calendars: &'a [Calendar],
    /// The older revisions that the schedule's replays draw on.
    pub older: &'a [Arc<Revision>],
    /// The schedule's target has as many runs waiting as it may.
    pub backlog_full: bool,
    /// How many runs may wait for their turn under `bufferAll`.
    pub most_queued: u32,
    /// How many runs a replay may record now, so that live slots are not kept waiting.
    pub replay_budget: usize,
}

#[derive(Debug, Default)]
pub struct Decisions {
    /// To be recorded, in order.
    pub runs: Vec<Run>,
    /// To be cancelled, because the run beside each replaces it.
    pub replaced: Vec<(RunId, RunId)>,
    /// The schedule paused itself.
    pub paused_itself: bool,
}

pub struct Decider<'a> {
    pub revision: &'a Revision,
    pub state: &'a mut ScheduleState,
    pub world: Surroundings<'a>,
    pub numbers: &'a mut Numbers,
    pub decisions: &'a mut Decisions,
}

impl<'a> Decider<'a> {
    fn schedule(&self) -> &'a Schedule {
        &self.revision.schedule
    }

    /// A run of the current revision, which [`Decider::admit`] has yet to see.
    pub fn new_run(&mut self, cause: Cause, scheduled_at: Time) -> Run {
        let mut run = Run::of(self.revision, self.numbers.run_id(self.world.now), cause, scheduled_at);
        run.previous_slot = self.state.previous_slot;
        run
    }
}

//! Whether a new run starts, waits for its turn, or is skipped.

use super::Decider;
use crate::Time;
use crate::run::{Run, RunState};
use crate::schedule::{Overlap, Schedule};
use crate::state::ScheduleState;

impl Decider<'_> {
    /// Records a run, to be sent no sooner than `start_time`. Returns false if it was skipped.
    pub fn admit(&mut self, mut run: Run, start_time: Time) -> bool {
        self.prepare(&mut run, start_time);
        let (schedule, turns) = (self.schedule(), &self.state.details);
        match schedule.policies.overlap {
            overlap if overlap == Overlap::Allow || self.is_idle() => self.give_turn(&mut run, start_time),
            Overlap::Skip => {
                let ahead = turns.running.first().or(turns.newest_queued.as_ref());
                let reason = ahead.map(|id| format!("overlap: run {id} has not ended")).unwrap_or_default();
                return self.skip(run, &reason);
            }
            Overlap::BufferOne if turns.queued > 0 => return self.skip(run, "overlap: one run is already waiting"),
            Overlap::BufferAll if turns.queued >= self.world.most_queued => {
                return self.skip(run, "overlap: the queue of waiting runs is full");
            }
            overlap => {
                if overlap == Overlap::Replace {
                    let replaced = turns.newest_queued.iter().chain(&turns.running);
                    self.decisions.replaced.extend(replaced.map(|&old| (old, run.id)));
                }
                self.join_queue(&run);
            }
        }
        self.decisions.runs.push(run);
        true
    }

    /// Records a run that is owed, such as a retry. Whatever the overlap rule, it waits for its turn and replaces none.
    pub fn enqueue(&mut self, mut run: Run) {
        let now = self.world.now;
        self.prepare(&mut run, now);
        match self.schedule().is_exclusive() && !self.is_idle() {
            true => self.join_queue(&run),
            false => self.give_turn(&mut run, now),
        }
        self.decisions.runs.push(run);
    }

    fn prepare(&self, run: &mut Run, start_time: Time) {
        run.tracked |= self.schedule().is_exclusive() || self.schedule().policies.pause_after_failures.is_some();
        // Ids keep rising after the clock is set back, so an id's time may be far from the truth.
        if start_time > self.world.now || run.id.created_at().since(self.world.now).as_secs() > 0 {
            run.detail_mut().released_at = Some(start_time);
        }
    }

    fn join_queue(&mut self, run: &Run) {
        self.state.details.queued += 1;
        self.state.details.newest_queued = Some(run.id);
    }

    /// Records that a run will not start. Returns false, as [`Decider::admit`] does for such a run.
    pub fn skip(&mut self, mut run: Run, reason: &str) -> bool {
        run.end(RunState::Skipped, Some(reason), self.world.now);
        self.decisions.runs.push(run);
        false
    }

    /// Gives a queued run its turn.
    pub fn dequeue(&mut self, run: &mut Run) {
        let start_time = run.released_at().max(self.world.now);
        run.detail_mut().released_at = Some(start_time);
        if run.id.created_at() < self.world.restored_at {
            run.doubt();
        }
        self.leave_queue();
        self.give_turn(run, start_time);
    }

    pub(super) fn leave_queue(&mut self) {
        let turns = &mut self.state.details;
        turns.queued = turns.queued.saturating_sub(1);
        turns.newest_queued = turns.newest_queued.filter(|_| turns.queued > 0);
    }

    pub(super) fn is_idle(&self) -> bool {
        self.state.details.running.is_empty() && self.state.details.queued == 0
    }

    fn give_turn(&mut self, run: &mut Run, start_time: Time) {
        run.due_at = Some(start_time);
        if self.schedule().is_exclusive() {
            self.state.details.running.push(run.id);
        }
    }
}

impl ScheduleState {
    /// How many queued runs may have their turn now.
    pub fn free_turns(&self, schedule: &Schedule) -> u32 {
        match schedule.is_exclusive() {
            true => self.details.queued.min(u32::from(self.details.running.is_empty())),
            false => self.details.queued,
        }
    }
}

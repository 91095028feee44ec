//! Saving, pausing and resuming. None of them drops the present, and only a one-off can run late because of them.

use super::Decider;
use crate::Time;
use crate::run::{Cause, Run, RunState, storable_reason};
use crate::schedule::{Revision, Schedule};
use crate::state::Chain;

impl Decider<'_> {
    /// Starts a new schedule off: it counts from now.
    pub fn activate(&mut self) {
        let now = self.world.now;
        self.state.cursor = now;
        self.state.anchor = now;
        self.state.paused = self.schedule().paused;
        self.state.details.chain = self.schedule().after.is_some().then_some(Chain::Due(now));
    }

    /// Moves from `old`, under which the caller has called [`Decider::settle_fully`], to the current revision.
    pub fn take_over_from(&mut self, old: &Revision) {
        let (before, after, now) = (&old.schedule, self.schedule(), self.world.now);
        if let Some(at) = before.one_off().filter(|&at| self.state.details.one_off_due && Some(at) != after.one_off()) {
            self.state.details.one_off_due = false;
            let mut run = Run::of(old, self.numbers.run_id(now), Cause::At, at);
            run.end(RunState::Missed, Some("it came due during a pause, and a save then changed the time"), now);
            self.decisions.runs.push(run);
        }
        if before.every() != after.every() {
            self.state.anchor = now;
        }
        match self.state.details.chain {
            _ if before.after == after.after => {}
            None => self.state.details.chain = Some(Chain::Due(now)),
            Some(Chain::Running(_)) if after.after.is_some() => {}
            Some(_) => self.rearm_chain(None),
        }
        if same_slots(before, after) {
            let replays = self.state.details.replays.iter_mut();
            replays.filter(|replay| replay.revision == old.id).for_each(|replay| replay.revision = self.revision.id);
        }
        if before.on.is_some() && routing(before) != routing(after) {
            self.state.details.rerouted_at = Some(now);
        }
        if !after.is_exclusive() {
            self.state.details.running.clear();
        }
        if after.policies.pause_after_failures.is_none() {
            self.state.details.failures = 0;
        }
        // Only a change in the definition counts, so applying the same files again never undoes an operator's pause.
        match (before.paused, after.paused) {
            (false, true) => self.pause(None),
            (true, false) => self.resume(),
            _ => self.continue_replays(),
        }
    }

    /// Accounts for an `at` that had already passed when it was saved.
    pub fn admit_past_one_off(&mut self, at: Time) {
        if self.state.previous_slot == Some(at) {
            // Another of the schedule's timers gave the same instant.
            return;
        }
        if self.world.now.since(at) >= self.schedule().policies.grace {
            let timetable = self.state.timetable(self.schedule());
            self.record_missed(timetable, at.just_before(), at, "was further back than `grace` when it was saved");
            return;
        }
        self.state.details.one_off_due = true;
        if !self.state.paused {
            self.settle_one_off();
        }
    }

    pub fn pause(&mut self, reason: Option<&str>) {
        self.settle_fully();
        self.state.paused = true;
        if let Some(reason) = reason.filter(|reason| !reason.is_empty()) {
            self.state.details.paused_reason = Some(storable_reason(reason));
        }
    }

    /// Records an `at` that has come during the pause as missed, so that resuming does not run it.
    pub fn discard_one_off(&mut self) {
        let Some(at) = self.state.overdue_one_off(self.schedule(), self.world.now) else { return };
        self.move_cursor_to_now();
        self.state.details.one_off_due = false;
        let timetable = self.state.timetable(self.schedule());
        self.record_missed(timetable, at.just_before(), at, "came due during a pause, and was discarded");
    }

    pub fn resume(&mut self) {
        if !self.state.paused {
            return;
        }
        let (state, now) = (&mut *self.state, self.world.now);
        state.paused = false;
        state.details.paused_reason = None;
        state.details.failures = 0;
        state.details.kept.prompt = 0;
        if let Some(Chain::Due(due)) = &mut state.details.chain {
            *due = now.max(*due);
        }
        self.move_cursor_to_now();
        self.settle_one_off();
        self.continue_replays();
    }
}

fn same_slots(a: &Schedule, b: &Schedule) -> bool {
    (&a.timers, a.start, a.end, a.policies.dst) == (&b.timers, b.start, b.end, b.policies.dst)
}

/// All that decides which shard a matching event goes to.
pub fn routing(schedule: &Schedule) -> Option<u64> {
    schedule.on.as_ref().map(|trigger| trigger.fingerprint() ^ u64::from(schedule.is_exclusive()))
}

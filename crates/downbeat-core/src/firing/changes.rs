//! Saving, pausing and resuming. None of them runs the past or drops the present.

use super::Decider;
use crate::run::storable_reason;
use crate::schedule::{Revision, Schedule};
use crate::state::Chain;

impl Decider<'_> {
    /// Starts a new schedule off: it counts from now.
    pub fn activate(&mut self) {
        let now = self.world.now;
        self.state.cursor = now;
        self.state.anchor = now;
        self.state.paused = self.schedule().paused;
        self.state.extra.chain = self.schedule().after.is_some().then_some(Chain::Due(now));
    }

    /// Moves from `old`, under which the caller has called [`Decider::settle_fully`], to the current revision.
    pub fn take_over_from(&mut self, old: &Revision) {
        let (before, after, now) = (&old.schedule, self.schedule(), self.world.now);
        if before.every() != after.every() {
            self.state.anchor = now;
        }
        match self.state.extra.chain {
            _ if before.after == after.after => {}
            None => self.state.extra.chain = Some(Chain::Due(now)),
            Some(Chain::Running(_)) if after.after.is_some() => {}
            Some(_) => self.rearm_chain(None),
        }
        if same_slots(before, after) {
            let replays = self.state.extra.replays.iter_mut();
            replays.filter(|replay| replay.revision == old.id).for_each(|replay| replay.revision = self.revision.id);
        }
        if before.on.is_some() && routing(before) != routing(after) {
            self.state.extra.rerouted_at = Some(now);
        }
        if !after.is_exclusive() {
            self.state.extra.running.clear();
        }
        if after.policies.pause_after_failures.is_none() {
            self.state.extra.failures = 0;
        }
        // Only a change in the definition counts, so applying the same files again never undoes an operator's pause.
        match (before.paused, after.paused) {
            (false, true) => self.pause(None),
            (true, false) => self.resume(),
            _ => self.continue_replays(),
        }
    }

    pub fn pause(&mut self, reason: Option<&str>) {
        self.settle_fully();
        self.state.paused = true;
        if let Some(reason) = reason.filter(|reason| !reason.is_empty()) {
            self.state.extra.paused_reason = Some(storable_reason(reason));
        }
    }

    pub fn resume(&mut self) {
        if !self.state.paused {
            return;
        }
        let (state, now) = (&mut *self.state, self.world.now);
        state.paused = false;
        state.extra.paused_reason = None;
        state.extra.failures = 0;
        state.cursor = state.cursor.max(now);
        if let Some(Chain::Due(due)) = &mut state.extra.chain {
            *due = now.max(*due);
        }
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

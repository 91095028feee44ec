//! What the ending of a run means for its schedule.

use super::Decider;
use crate::period::Period;
use crate::run::{Run, RunState};
use crate::schedule::Delay;
use crate::state::Chain;

impl Decider<'_> {
    /// Call once for each tracked run that ends after it was recorded.
    pub fn run_ended(&mut self, run: &Run) {
        // Slots that came due while the run was still going must be judged as overlapping it.
        let now = self.world.now;
        self.world.now = run.ended_at.map_or(now, |ended_at| ended_at.min(now));
        self.settle();
        self.world.now = now;
        self.state.details.running.retain(|&id| id != run.id);
        if run.is_queued() {
            self.leave_queue();
        }
        if self.state.details.chain == Some(Chain::Running(run.id)) {
            self.rearm_chain(run.detail().and_then(|detail| detail.delay.clone()));
        }
        let replay = run.detail().and_then(|detail| detail.replay);
        if let Some(replay) = self.state.details.replays.iter_mut().find(|candidate| Some(candidate.id) == replay) {
            replay.open = replay.open.saturating_sub(1);
        }
        self.kept_run_moved_on(run);
        self.count_failures(run);
        self.continue_replays();
    }

    fn count_failures(&mut self, run: &Run) {
        let Some(limit) = self.schedule().policies.pause_after_failures else { return };
        let failures = &mut self.state.details.failures;
        match run.state {
            RunState::Succeeded => *failures = 0,
            RunState::Failed => *failures += 1,
            _ => {}
        }
        if run.state == RunState::Failed && *failures >= limit {
            let last = run.reason.as_deref().unwrap_or("no reason given");
            let reason = format!("paused after {failures} failed runs in a row; the last: {last}");
            self.pause_itself(&reason);
        }
    }

    /// Counts the `after` delay from now. `computed` is what it gave for the last run, if that had an ending at its target.
    pub(super) fn rearm_chain(&mut self, computed: Option<Result<Period, String>>) {
        let now = self.world.now;
        let delay = match self.schedule().after.as_deref() {
            None => {
                self.state.details.chain = None;
                return;
            }
            Some(Delay::Fixed(period)) => Ok(period.clone()),
            Some(after @ Delay::Computed(_)) => {
                let delay = computed.unwrap_or_else(|| after.after(None));
                let delay = delay.or_else(|why| self.state.details.delay.clone().ok_or(why));
                self.state.details.delay = delay.clone().ok();
                delay
            }
        };
        match delay {
            Ok(delay) => self.state.details.chain = Some(Chain::Due(delay.nth(now, 1))),
            Err(why) => {
                self.state.details.chain = None;
                self.pause_itself(&format!("`after` gave no delay: {why}"));
                self.state.details.chain = Some(Chain::Due(now));
            }
        }
    }

    fn pause_itself(&mut self, reason: &str) {
        if !self.state.paused {
            self.pause(Some(reason));
            self.decisions.paused_itself = true;
        }
    }
}

//! Starts that were kept during a pause. After it they become runs in order, only as fast as the target takes them,
//! so that a new pause finds the rest still kept.

use std::time::Duration;

use super::Decider;
use crate::run::{Run, RunState};
use crate::schedule::{Overlap, Schedule};
use crate::state::ScheduleState;

/// While runs start this soon after they are recorded, more and more are recorded at once.
const PROMPT: Duration = Duration::from_millis(250);
const MOST_AT_ONCE: usize = 128;

impl ScheduleState {
    /// Whether a start that events complete now goes into the queue. `bufferAll` promises order, so there it goes
    /// behind what is left from a pause.
    pub fn keeps_starts(&self, schedule: &Schedule) -> bool {
        self.paused || (schedule.policies.overlap == Overlap::BufferAll && self.details.kept.starts() > 0)
    }

    /// How many kept starts may become runs now.
    pub fn room_for_kept(&self, schedule: &Schedule) -> usize {
        let kept = &self.details.kept;
        let at_once = if schedule.is_exclusive() { 1 } else { MOST_AT_ONCE.min(kept.prompt + 1) };
        if self.paused || kept.starts() == 0 { 0 } else { at_once.saturating_sub(kept.sending.len()) }
    }
}

impl Decider<'_> {
    /// Records the run of a kept start.
    pub fn admit_kept(&mut self, mut run: Run) {
        run.tracked = true;
        run.detail_mut().kept = true;
        self.state.details.kept.sending.push(run.id);
        self.enqueue(run);
    }

    /// Call when the target has taken the run of a kept start, and when that run ends.
    pub fn kept_run_moved_on(&mut self, run: &Run) {
        let (is_done, kept) = (run.state.has_ended() || !self.schedule().is_exclusive(), &mut self.state.details.kept);
        if let Some(index) = kept.sending.iter().position(|&id| id == run.id).filter(|_| is_done) {
            kept.sending.remove(index);
            let was_taken = matches!(run.state, RunState::Running | RunState::Succeeded);
            let is_prompt = was_taken && self.world.now.since(run.id.created_at()) < PROMPT;
            kept.prompt = if is_prompt { MOST_AT_ONCE.min(kept.prompt + 1) } else { 0 };
        }
    }
}

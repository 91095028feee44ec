//! Logs how runs end: each one while they are few, and only a sample of a burst, since logging all would slow it.

use downbeat_core::Time;
use downbeat_core::run::{Run, RunState};

const LINES_PER_SECOND: u32 = 10;

/// Failures have an allowance of their own, so that successes cannot crowd them out.
#[derive(Default)]
pub struct RunLog {
    failures: Allowance,
    others: Allowance,
}

#[derive(Default)]
struct Allowance {
    second: i64,
    used: u32,
    left_out: u64,
}

impl Allowance {
    /// If there may be a line now, how many were left out since the last.
    fn take(&mut self, now: Time) -> Option<u64> {
        let second = now.millis() / 1000;
        if second != self.second {
            self.second = second;
            self.used = 0;
        }
        if self.used == LINES_PER_SECOND {
            self.left_out += 1;
            return None;
        }
        self.used += 1;
        Some(std::mem::take(&mut self.left_out))
    }
}

impl RunLog {
    pub fn note(&mut self, run: &Run, schedule: &str, now: Time) {
        let (id, state, reason) = (run.id, run.state.name(), run.reason.as_deref());
        let is_failure = matches!(run.state, RunState::Failed | RunState::Missed);
        let allowance = if is_failure { &mut self.failures } else { &mut self.others };
        match allowance.take(now).map(|left_out| (left_out > 0).then_some(left_out)) {
            Some(left_out) if is_failure => tracing::warn!(schedule, run = %id, reason, left_out, "run {state}"),
            Some(left_out) => tracing::info!(schedule, run = %id, reason, left_out, "run {state}"),
            None => tracing::debug!(schedule, run = %id, reason, "run {state}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_next_line_after_a_burst_counts_those_left_out() {
        let mut allowance = Allowance::default();
        let logged = (0..100).filter_map(|millis| allowance.take(Time::from_millis(5000 + millis)));
        assert_eq!(logged.collect::<Vec<_>>(), [0; 10]);
        assert_eq!([6000, 6001].map(|millis| allowance.take(Time::from_millis(millis))), [Some(90), Some(0)]);
    }
}

//! A circuit breaker with a slow start, so that a target that comes back is not flooded.

use std::time::Duration;

const FIRST_WAIT: Duration = Duration::from_millis(250);
const LONGEST_WAIT: Duration = Duration::from_secs(5);
/// A call that has been out this long is no longer waited for, or one slow trial would keep the breaker open.
const SLOW_AFTER: Duration = Duration::from_secs(5);

/// Its times are monotonic.
#[derive(Debug)]
pub struct Breaker {
    /// This many failures in a row open it.
    threshold: u32,
    failures: u32,
    /// When the next trial may go, and the wait before it.
    open: Option<(Duration, Duration)>,
    /// How many attempts may be out. It grows by one with each success, and so doubles with each round trip.
    window: usize,
    last_sent: Duration,
    /// How many of the attempts that are out count as slow.
    slow: usize,
}

impl Breaker {
    pub fn new(threshold: u32, now: Duration) -> Breaker {
        Breaker { threshold, failures: 0, open: None, window: usize::MAX, last_sent: now, slow: 0 }
    }

    pub fn record(&mut self, succeeded: bool, now: Duration) {
        self.failures = if succeeded { 0 } else { self.failures.saturating_add(1) };
        let is_open = self.failures >= self.threshold;
        self.window = if is_open { 1 } else { self.window.saturating_add(usize::from(succeeded)) };
        self.open = match self.open {
            _ if !is_open => None,
            None => Some((now + FIRST_WAIT, FIRST_WAIT)),
            Some((trial_at, wait)) if now >= trial_at => {
                let longer = LONGEST_WAIT.min(wait * 2);
                Some((now + longer, longer))
            }
            still_open => still_open,
        };
    }

    /// Whether another attempt may go, with `out` under way.
    pub fn admits(&mut self, out: usize, now: Duration) -> bool {
        self.slow = if self.unused_for(now) >= SLOW_AFTER { out } else { self.slow.min(out) };
        self.open.is_none_or(|(trial_at, _)| trial_at <= now) && out - self.slow < self.window
    }

    pub fn note_sent(&mut self, now: Duration) {
        self.last_sent = now;
    }

    pub fn unused_for(&self, now: Duration) -> Duration {
        now.saturating_sub(self.last_sent)
    }

    pub fn is_open(&self) -> bool {
        self.open.is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_target_that_is_down_for_an_hour_gets_only_trials_and_is_then_eased_back() {
        let (mut breaker, mut trials) = (Breaker::new(5, Duration::ZERO), 0);
        (0..5).for_each(|_| breaker.record(false, Duration::ZERO));
        for now in (0..36_000).map(|tenths| Duration::from_millis(tenths * 100)) {
            if breaker.admits(0, now) {
                trials += 1;
                breaker.note_sent(now);
                assert!(!breaker.admits(1, now));
                breaker.record(false, now);
            }
        }
        assert!((715..730).contains(&trials), "{trials}");
        let back = Duration::from_secs(3605);
        breaker.note_sent(back);
        let rounds = [(); 5].map(|()| {
            let sent = (0..).take_while(|&out| breaker.admits(out, back)).count();
            (0..sent).for_each(|_| breaker.record(true, back));
            sent
        });
        assert_eq!(rounds, [1, 2, 4, 8, 16]);
    }
}

//! A circuit breaker with a slow start, so that a target that comes back is not flooded.

use std::time::Duration;

/// Five attempts in a row that lose or get no connection open the breaker, as do twenty that are turned away.
const STRIKES: u32 = 20;
const STRIKES_IF_UNREACHABLE: u32 = 4;
const FIRST_WAIT: Duration = Duration::from_millis(250);
const LONGEST_WAIT: Duration = Duration::from_secs(5);

/// What an attempt showed of its target.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Health {
    /// It answered, whatever the answer.
    Well,
    /// It asked for less: 429, 502, 503 or 504.
    Strained,
    Unreachable,
    /// Nothing was sent, or the call was only slow, which says nothing of the target's other calls.
    Unknown,
}

#[derive(Debug)]
pub struct Breaker {
    strikes: u32,
    /// When the next probe may go, in monotonic time, and the wait before it.
    open: Option<(Duration, Duration)>,
    /// How many attempts may be out. It grows by one with each answer, and so doubles with each round trip.
    window: usize,
}

impl Default for Breaker {
    fn default() -> Breaker {
        Breaker { strikes: 0, open: None, window: usize::MAX }
    }
}

impl Breaker {
    pub fn record(&mut self, health: Health, now: Duration) {
        self.strikes = match health {
            Health::Unknown => return,
            Health::Well => 0,
            Health::Strained => self.strikes.saturating_add(1),
            Health::Unreachable => self.strikes.saturating_add(STRIKES_IF_UNREACHABLE),
        };
        self.window =
            if self.strikes >= STRIKES { 1 } else { self.window.saturating_add(usize::from(self.strikes == 0)) };
        self.open = match self.open {
            _ if self.strikes < STRIKES => None,
            None => Some((now + FIRST_WAIT, FIRST_WAIT)),
            Some((probe_at, wait)) if now >= probe_at => {
                let longer = LONGEST_WAIT.min(wait * 2);
                Some((now + longer, longer))
            }
            still_open => still_open,
        };
    }

    /// How many attempts may be out now.
    pub fn allowance(&self, now: Duration) -> usize {
        if self.open.is_some_and(|(probe_at, _)| now < probe_at) { 0 } else { self.window }
    }

    pub fn window(&self) -> usize {
        self.window
    }

    pub fn is_open(&self) -> bool {
        self.open.is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_target_that_is_down_for_an_hour_is_only_probed_and_then_eased_back() {
        let (mut breaker, mut probes) = (Breaker::default(), 0);
        (0..5).for_each(|_| breaker.record(Health::Unreachable, Duration::ZERO));
        for now in (0..36_000).map(|tenths| Duration::from_millis(tenths * 100)) {
            assert!(breaker.allowance(now) <= 1);
            if breaker.allowance(now) == 1 {
                probes += 1;
                breaker.record(Health::Unreachable, now);
            }
        }
        assert!((715..730).contains(&probes), "{probes}");
        let back = Duration::from_secs(3605);
        let mut rounds = Vec::new();
        for _ in 0..5 {
            rounds.push(breaker.allowance(back));
            (0..breaker.allowance(back)).for_each(|_| breaker.record(Health::Well, back));
        }
        assert_eq!(rounds, [1, 2, 4, 8, 16]);
    }

    #[test]
    fn one_failing_path_does_not_close_a_host_whose_other_paths_answer() {
        let mut breaker = Breaker::default();
        for _ in 0..100 {
            (0..10).for_each(|_| breaker.record(Health::Strained, Duration::ZERO));
            assert!(!breaker.is_open());
            breaker.record(Health::Well, Duration::ZERO);
        }
    }
}

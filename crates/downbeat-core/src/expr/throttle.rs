//! Throttles an expression that keeps reaching its limits, so that it cannot slow the events of other filters.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::fuel;

/// Evaluations that end at a limit may take one part in this many of the time.
const SHARE: u32 = 20;
/// How far ahead of that share they may get. It allows half a second of them, so a few bad events change nothing.
const BURST: Duration = Duration::from_secs(10);
/// Enough for an ordinary condition.
const THROTTLED_STEPS: usize = 5000;

/// A leaky bucket for one filter or `until` condition, filled by the time of evaluations that end at a limit.
#[derive(Debug, Default)]
pub(crate) struct Throttle {
    /// Until it is set, evaluations skip the clock and the lock.
    has_overrun: AtomicBool,
    empty_at: Mutex<Option<Instant>>,
}

impl Throttle {
    /// Runs the evaluations in `evaluate`, with little fuel while the bucket is full.
    pub fn run<T>(&self, evaluate: impl FnOnce() -> T) -> T {
        if !self.has_overrun.load(Relaxed) {
            let (result, overran) = fuel::with_steps(None, evaluate);
            if overran {
                self.has_overrun.store(true, Relaxed);
            }
            return result;
        }
        let began = Instant::now();
        let is_full = self.empty_at.lock().is_some_and(|at| at > began + BURST);
        let (result, overran) = fuel::with_steps(is_full.then_some(THROTTLED_STEPS), evaluate);
        if overran && !is_full {
            let empty_at = &mut *self.empty_at.lock();
            *empty_at = Some(empty_at.unwrap_or(began).max(began) + began.elapsed() * SHARE);
        }
        result
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::expr::{Datum, Expr, ExprError, Limit};

    #[test]
    fn a_filter_that_keeps_running_away_gets_few_steps_and_still_passes_ordinary_events() {
        let (throttle, expr) = (Throttle::default(), Expr::compile("def f: f; if . then f else 1 end", &[]).unwrap());
        let eval = |runs_away| throttle.run(|| expr.eval(&Datum::Bool(runs_away), &[]));
        let throttled = Err(ExprError::Limit(Limit::Steps(THROTTLED_STEPS)));
        assert_eq!(eval(true), Err(ExprError::Limit(Limit::Steps(1_000_000))));
        assert!((0..1000).any(|_| eval(true) == throttled));
        assert_eq!(eval(false), Ok(1usize.into()));
        assert!(Expr::compile("[range(20000)] | length", &[]).unwrap().eval(&Datum::Null, &[]).is_ok());
    }
}

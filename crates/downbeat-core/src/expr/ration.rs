//! Keeps an expression that runs away on every event from slowing the stream that it shares with other filters.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::meter;

/// Evaluations that end at a limit may take one part of the time in this many.
const SHARE: u32 = 20;
/// So half a second of them passes freely, and a few bad events change nothing.
const CREDIT: Duration = Duration::from_secs(10);
/// Enough for an ordinary condition.
const RATIONED_STEPS: usize = 5000;

/// The account of one filter or `until` condition.
#[derive(Debug, Default)]
pub(crate) struct Ration {
    /// Spares a filter that has never run away the clock and the lock.
    has_overrun: AtomicBool,
    paid_off_at: Mutex<Option<Instant>>,
}

impl Ration {
    /// Runs the evaluations in `work`, with few steps each while too much time has gone on runaways.
    pub fn spend<T>(&self, work: impl FnOnce() -> T) -> T {
        if !self.has_overrun.load(Relaxed) {
            let (result, overran) = meter::watch(None, work);
            if overran {
                self.has_overrun.store(true, Relaxed);
            }
            return result;
        }
        let began = Instant::now();
        let is_in_debt = self.paid_off_at.lock().is_some_and(|at| at > began + CREDIT);
        let (result, overran) = meter::watch(is_in_debt.then_some(RATIONED_STEPS), work);
        if overran && !is_in_debt {
            let paid_off_at = &mut *self.paid_off_at.lock();
            *paid_off_at = Some(paid_off_at.unwrap_or(began).max(began) + began.elapsed() * SHARE);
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
        let (ration, expr) = (Ration::default(), Expr::compile("def f: f; if . then f else 1 end", &[]).unwrap());
        let eval = |runs_away| ration.spend(|| expr.eval(&Datum::Bool(runs_away), &[]));
        let rationed = Err(ExprError::Limit(Limit::Steps(RATIONED_STEPS)));
        assert_eq!(eval(true), Err(ExprError::Limit(Limit::Steps(1_000_000))));
        assert!((0..1000).any(|_| eval(true) == rationed));
        assert_eq!(eval(false), Ok(1usize.into()));
        assert!(Expr::compile("[range(20000)] | length", &[]).unwrap().eval(&Datum::Null, &[]).is_ok());
    }
}

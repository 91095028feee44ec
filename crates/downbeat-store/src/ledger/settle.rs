//! The transaction behind every wake-up: it moves cursors and records runs, together or not at all.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use downbeat_core::key::ScheduleKey;

use super::work::Work;
use super::{Arm, Ledger};
use crate::error::Result;

const REST_AFTER_PANIC: Duration = Duration::from_secs(60);

impl Ledger {
    /// Accounts for what is due at these schedules, and gives each its next wake-up.
    /// Returns false, having done nothing, while starts are on hold.
    pub fn settle(&mut self, keys: &[ScheduleKey]) -> Result<bool> {
        self.fire(|work, _| {
            if work.books.on_hold {
                return Ok(false);
            }
            let ours: Vec<_> = keys.iter().copied().filter(|key| work.books.holding(key.shard()).is_some()).collect();
            work.open(ours.iter().copied())?;
            for key in ours {
                work.settle(key)?;
            }
            Ok(true)
        })
    }
}

impl Work<'_> {
    fn settle(&mut self, key: ScheduleKey) -> Result<()> {
        let Some(account) = self.accounts.get_mut(&key) else {
            self.outcome.effects.arms.push(Arm::Remove(key));
            return Ok(());
        };
        account.rearm = true;
        self.outcome.effects.future_cursors += u64::from(account.standing.state.cursor > self.now);
        // A decision records nothing until it returns, so one that panics costs only its own schedule.
        let Ok(settled) = catch_unwind(AssertUnwindSafe(|| self.decide(key, |decider| decider.settle()))) else {
            let revision = self.accounts.remove(&key).expect("it was open a moment ago").standing.revision;
            tracing::error!(
                schedule = &*revision.schedule.name,
                "settling the schedule panicked; it rests for a minute"
            );
            self.outcome.effects.arms.push(Arm::Wake { revision, at: Some(self.now + REST_AFTER_PANIC) });
            return Ok(());
        };
        settled?;
        Ok(())
    }
}

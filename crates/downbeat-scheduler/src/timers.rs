//! The transaction behind every wake-up: it moves cursors and records runs, together or not at all.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use downbeat_core::key::ScheduleKey;
use downbeat_store::Result;

use crate::effects::Arm;
use crate::scheduler::Scheduler;
use crate::transaction::Transaction;

const BACKOFF_AFTER_PANIC: Duration = Duration::from_secs(60);

impl Scheduler {
    /// Accounts for what is due at these schedules, and gives each its next wake-up.
    /// Returns false, having done nothing, while starts are on hold.
    pub fn settle(&mut self, keys: &[ScheduleKey]) -> Result<bool> {
        let ours: Vec<_> = keys.iter().copied().filter(|key| self.owns(key.shard())).collect();
        self.fire_in(ours.iter().map(|key| key.shard()).collect(), |tx| {
            if tx.node().is_on_hold() {
                return Ok(false);
            }
            tx.lock_schedules(ours.iter().copied())?;
            ours.iter().try_for_each(|&key| settle(tx, key))?;
            Ok(true)
        })
    }
}

fn settle(tx: &mut Transaction, key: ScheduleKey) -> Result<()> {
    let Some(cursor) = tx.schedule(key).map(|current| current.state.cursor) else {
        tx.effects().arms.push(Arm::Remove(key));
        return Ok(());
    };
    tx.rearm_locked(key);
    tx.effects().future_cursors += u64::from(cursor > tx.now());
    // A decision records nothing until it returns, so one that panics costs only its own schedule.
    let Ok(settled) = catch_unwind(AssertUnwindSafe(|| tx.decide(key, |decider| decider.settle()))) else {
        let (revision, at) = (tx.locked(key).revision.clone(), Some(tx.now() + BACKOFF_AFTER_PANIC));
        tracing::error!(schedule = &*revision.schedule.name, "settling the schedule panicked; it is left for a minute");
        tx.discard_changes(key);
        tx.effects().arms.push(Arm::Wake { revision, at });
        return Ok(());
    };
    settled.map(drop)
}

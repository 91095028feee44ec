//! Remembers one-off times that are no longer in any definition, so that saving one again starts nothing.

use std::time::Duration;

use downbeat_core::Time;
use downbeat_core::definition::Definition;
use downbeat_core::key::ScheduleKey;
use downbeat_store::tables::one_offs::{self, PastOneOff};
use downbeat_store::{CurrentSchedule, Result};

use crate::transaction::Transaction;

/// Or for its `grace`, if that is longer.
const REMEMBERED_FOR: Duration = Duration::from_hours(24);

/// Call before a locked schedule is deleted, or its `at` is changed.
pub fn to_remember(tx: &mut Transaction, key: ScheduleKey) -> Option<PastOneOff> {
    let CurrentSchedule { revision, state } = tx.locked(key);
    let (schedule, is_owed) = (&revision.schedule, state.details.one_off_due);
    let at = schedule.one_off().filter(|&at| at <= state.cursor && !is_owed)?;
    let (name, expires_at) = (schedule.name.to_string(), tx.now() + schedule.policies.grace.max(REMEMBERED_FOR));
    Some(PastOneOff { id: tx.new_id(), name, at, expires_at })
}

/// Those of the definitions' names and one-off times that are remembered.
pub fn remembered(tx: &mut Transaction, definitions: &[Definition]) -> Result<Vec<(String, Time)>> {
    let now = tx.now();
    let past =
        definitions.iter().filter_map(|it| Some((&*it.schedule.name, it.schedule.one_off().filter(|&at| at <= now)?)));
    one_offs::among(tx.sql(), past)
}

//! Remembers one-off times that are no longer in any definition, so that saving one again starts nothing.

use std::collections::BTreeSet;
use std::time::Duration;

use downbeat_core::Time;
use downbeat_core::definition::Definition;
use downbeat_core::key::ScheduleKey;

use super::work::Work;
use crate::error::Result;
use crate::sql::params;
use crate::tables::schedules::Standing;

/// Or for its `grace`, if that is longer.
const REMEMBERED_FOR: Duration = Duration::from_hours(24);

impl Work<'_> {
    /// Call before the schedule is deleted, or its `at` is changed.
    pub fn remember_one_off(&mut self, key: ScheduleKey) -> Result<()> {
        let Standing { revision, state } = &self.accounts[&key].standing;
        let (schedule, is_owed) = (&revision.schedule, state.extra.one_off_due);
        let Some(at) = schedule.one_off().filter(|&at| at <= state.cursor && !is_owed) else { return Ok(()) };
        let expires_at = self.now + schedule.policies.grace.max(REMEMBERED_FOR);
        let row = params![self.books.numbers.number(self.now), &*schedule.name, at, expires_at];
        self.sql.execute("INSERT INTO past_one_offs VALUES ($1, $2, $3, $4)", &row)
    }

    /// Those of the definitions' names and one-off times that are remembered.
    pub fn past_one_offs(&mut self, definitions: &[Definition]) -> Result<BTreeSet<(String, Time)>> {
        let past = definitions.iter().filter_map(|Definition { schedule, .. }| {
            Some(params![&*schedule.name, schedule.one_off().filter(|&at| at <= self.now)?])
        });
        let select = "SELECT name, at FROM past_one_offs {and rows} WHERE name = $1 AND at = $2";
        Ok(self.sql.bulk_query(select, past, |row| Ok((row.get()?, row.get()?)))?.into_iter().collect())
    }
}

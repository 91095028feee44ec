//! What history holds for one moment of a schedule.

use std::ops::RangeInclusive;

use downbeat_core::Time;
use downbeat_core::key::ScheduleKey;
use downbeat_core::run::{Detail, MissedSlots};
use downbeat_core::run_id::RunId;

use super::Reader;
use crate::error::Result;
use crate::sql::{Row, params};
use crate::tables::run_states::MISSED;
use crate::tables::runs::StoredRun;
use crate::tables::schedules;

/// More than a schedule keeps by default.
const MOST_EXAMINED: usize = 2000;
const MOST_FOUND: usize = 3;

/// What [`read_missed`] reads, from `runs r`. Other runs' details may be large.
pub(super) fn missed_detail() -> String {
    format!("CASE WHEN r.state = {MISSED} THEN r.detail END")
}

pub(super) fn read_missed(row: &mut Row) -> Result<Option<MissedSlots>> {
    Ok(row.json::<Detail>()?.and_then(|detail| detail.missed))
}

#[derive(Clone, Debug)]
pub struct SlotRecords {
    /// The first few runs that were scheduled for it, or that record a range of missed slots around it.
    pub runs: Vec<StoredRun>,
    /// Runs of that time have been pruned.
    pub pruned: bool,
}

impl Reader<'_> {
    /// No run is recorded before its slot, so the search starts there.
    pub fn slot_records(&mut self, schedule: ScheduleKey, moment: RangeInclusive<Time>) -> Result<SlotRecords> {
        let (from, to) = moment.into_inner();
        let select = format!(
            "SELECT id, scheduled_at, {} FROM runs r \
             WHERE {} AND id >= $1 ORDER BY schedule, id LIMIT {MOST_EXAMINED}",
            missed_detail(),
            self.sql.dialect().equals("schedule", schedule.0)
        );
        let numbers = self.sql.query(&select, &params![RunId::first_number_at(from)], |row| {
            let (number, slot): (i64, Time) = (row.get()?, row.get()?);
            let missed = read_missed(row)?;
            let (first, last) = missed.map_or((slot, slot), |missed| (missed.from, missed.to));
            Ok((first <= to && from <= last).then_some(number))
        })?;
        let pruned = schedules::pruned_span(self.sql, schedule, from, to)?.is_some();
        Ok(SlotRecords { runs: self.runs_by_number(numbers.into_iter().flatten().take(MOST_FOUND))?, pruned })
    }
}

//! Takes runs out of history, and remembers which slots are no longer on record.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use downbeat_core::Time;
use downbeat_core::key::ScheduleKey;
use downbeat_core::run::{Cause, Run, RunState};
use downbeat_core::run_id::RunId;

use super::work::Work;
use crate::error::Result;
use crate::sql::{Param, params};
use crate::tables::run_states::{FAILED, UNFINISHED};
use crate::tables::runs;

struct DeletedRun {
    number: i64,
    tracked: bool,
    schedule: ScheduleKey,
    cause: Cause,
    slot: Time,
    has_detail: bool,
    salt: i64,
    /// It was tried, and not for events.
    took_slot: bool,
}

impl Work<'_> {
    /// Spares runs that are unfinished or failed recently. Returns how many went.
    pub fn delete_runs(&mut self, mut numbers: Vec<i64>, ended_before: Time) -> Result<usize> {
        numbers.sort_unstable();
        let failed_before = self.now - self.books.settings.history.failed_age;
        let rows = numbers.into_iter().map(|number| params![number, ended_before, failed_before]);
        Ok(self.forget(&format!("ended_at < $2 AND (state + 0 <> {FAILED} OR ended_at < $3)"), rows)?.len())
    }

    /// Of runs that are being reported on, takes out the successes that enough later ones of their schedule come with
    /// to fill its history. They are deleted now, where they would be updated and then pruned.
    /// Returns the number of each whose report was accepted, and whether it was tracked.
    pub fn delete_outgrown(&mut self, reported: &mut Vec<&Run>) -> Result<Vec<(i64, bool)>> {
        let kept = self.books.settings.history.per_schedule;
        let mut successes: Vec<&Run> =
            reported.iter().copied().filter(|run| run.state == RunState::Succeeded && run.stop.is_none()).collect();
        successes.sort_unstable_by_key(|run| (run.schedule, Reverse(run.id)));
        let histories = successes.chunk_by(|a, b| a.schedule == b.schedule);
        let mut outgrown: Vec<&Run> = histories.flat_map(|runs| runs.iter().skip(kept)).copied().collect();
        outgrown.sort_unstable_by_key(|run| run.id);
        reported.retain(|run| outgrown.binary_search_by_key(&run.id, |old| old.id).is_err());
        let rows = outgrown.iter().map(|run| params![run.id.number, run.version]);
        let deleted = self.forget(&format!("version = $2 AND {UNFINISHED} AND stop IS NULL"), rows)?;
        Ok(deleted.iter().map(|run| (run.number, run.tracked)).collect())
    }

    /// Each row starts with a run's number.
    fn forget<'p, const N: usize>(
        &mut self,
        condition: &str,
        rows: impl Iterator<Item = [Param<'p>; N]>,
    ) -> Result<Vec<DeletedRun>> {
        let delete = format!(
            "DELETE FROM runs {{using rows}} WHERE id = $1 AND {condition} \
            {{giving id, tracked, schedule, cause, scheduled_at, detail IS NOT NULL, salt, \
            state + 0 <= {FAILED} AND events IS NULL}}"
        );
        let deleted = self.sql.bulk_query(&delete, rows, |row| {
            Ok(DeletedRun {
                number: row.get()?,
                tracked: row.get()?,
                schedule: row.get()?,
                cause: row.get()?,
                slot: row.get()?,
                has_detail: row.get()?,
                salt: row.get()?,
                took_slot: row.get()?,
            })
        })?;
        let may_have_steps = deleted.iter().filter(|run| run.has_detail).map(|run| params![run.number]);
        self.sql.bulk("DELETE FROM steps {using rows} WHERE run = $1", may_have_steps)?;
        let repeats = deleted.iter().filter(|run| run.took_slot && matches!(run.cause, Cause::Backfill | Cause::Retry));
        let repeats = repeats.map(|run| ((run.schedule, run.slot), RunId { number: run.number, salt: run.salt }));
        runs::mark_repeated(self.sql, &repeats.collect())?;
        let mut ranges: BTreeMap<ScheduleKey, (Time, Time)> = BTreeMap::new();
        for &DeletedRun { schedule, slot, .. } in deleted.iter().filter(|run| run.cause.is_slot()) {
            let (from, to) = ranges.entry(schedule).or_insert((slot, slot));
            *from = slot.min(*from);
            *to = slot.max(*to);
        }
        let widen = "UPDATE schedules SET pruned_from = CASE WHEN pruned_from < $2 THEN pruned_from ELSE $2 END, \
            pruned_to = CASE WHEN pruned_to > $3 THEN pruned_to ELSE $3 END {from rows} WHERE key = $1";
        self.sql.bulk(widen, ranges.into_iter().map(|(key, (from, to))| params![key, from, to]))?;
        self.runs_added -= deleted.len() as i64;
        Ok(deleted)
    }
}

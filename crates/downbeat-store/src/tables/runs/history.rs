//! Runs as history: which slots have run, and deleting what has ended.

use downbeat_core::Time;
use downbeat_core::key::ScheduleKey;
use downbeat_core::run::{Cause, Run};
use downbeat_core::run_id::RunId;

use super::{COLUMNS, Page, page, read};
use crate::error::Result;
use crate::sql::{Param, Sql, params};
use crate::tables::run_states::{FAILED, UNFINISHED};

const BACKFILL: u8 = Cause::Backfill as u8;
const RETRY: u8 = Cause::Retry as u8;

pub struct DeletedRun {
    pub number: i64,
    pub tracked: bool,
    pub schedule: ScheduleKey,
    pub cause: Cause,
    pub slot: Time,
    pub salt: i64,
    /// It was tried, and not for events.
    pub took_slot: bool,
    has_detail: bool,
}

/// The slots in `from..=to` that have a run which was not cancelled, skipped or missed.
pub fn slots_that_ran(sql: &mut Sql, schedule: ScheduleKey, from: Time, to: Time) -> Result<Vec<Time>> {
    let select = format!(
        "SELECT scheduled_at FROM runs WHERE schedule = $1 AND scheduled_at BETWEEN $2 AND $3 AND state + 0 <= {FAILED} \
         AND (cause <= {BACKFILL} OR cause = {RETRY})"
    );
    sql.column(&select, &params![schedule, from, to])
}

/// Such runs that a backfill or a retry made, each with its schedule and slot. A span is a schedule, a number that
/// the runs must follow, and a first and last slot.
pub fn repeats(
    sql: &mut Sql,
    spans: impl Iterator<Item = (ScheduleKey, (i64, Time, Time))>,
) -> Result<Vec<((ScheduleKey, Time), RunId)>> {
    let select = format!(
        "SELECT schedule, scheduled_at, id, salt FROM runs {{and rows}} WHERE schedule = $1 AND id > $2 \
         AND scheduled_at BETWEEN $3 AND $4 AND state + 0 <= {FAILED} AND cause IN ({BACKFILL}, {RETRY}) AND events IS NULL"
    );
    sql.bulk_query(&select, spans.map(|(key, (after, from, to))| params![key, after, from, to]), |row| {
        Ok(((row.get()?, row.get()?), RunId { number: row.get()?, salt: row.get()? }))
    })
}

/// The runs that ended without succeeding, and were not for events. A span is a schedule, and a first and last slot.
pub fn unsuccessful(sql: &mut Sql, spans: impl Iterator<Item = (ScheduleKey, (Time, Time))>) -> Result<Vec<Run>> {
    let select = format!(
        "SELECT {COLUMNS}, NULL FROM runs r {{and rows}} WHERE r.schedule = $1 AND r.scheduled_at BETWEEN $2 AND $3 \
         AND r.state + 0 >= {FAILED} AND r.events IS NULL"
    );
    sql.bulk_query(&select, spans.map(|(key, (from, to))| params![key, from, to]), read)
}

/// For each schedule and number, the newest run that has `kept` later ones up to that number, if there is one.
pub fn newest_beyond(sql: &mut Sql, newest: &[(ScheduleKey, i64)], kept: usize) -> Result<Vec<(ScheduleKey, i64)>> {
    let of_schedule = sql.dialect().equals("schedule", "$1");
    let select = format!(
        "SELECT $1, (SELECT id FROM runs WHERE {of_schedule} AND id <= $2 ORDER BY schedule DESC, id DESC \
         LIMIT 1 OFFSET {kept}) FROM serials {{and rows}}"
    );
    let found = sql.bulk_query(&select, newest.iter().map(|&(key, number)| params![key, number]), |row| {
        let key = row.get()?;
        Ok(row.get::<Option<i64>>()?.map(|number| (key, number)))
    })?;
    Ok(found.into_iter().flatten().collect())
}

/// Of a schedule's runs up to a number, newest first.
pub fn page_through(sql: &mut Sql, schedule: ScheduleKey, through: i64) -> Result<Page> {
    let rest = format!("WHERE {} AND id <= $2 ORDER BY schedule DESC, id DESC", sql.dialect().equals("schedule", "$1"));
    page(sql, "1 = 1", &rest, &params![schedule, through])
}

/// Of the runs between two numbers, oldest first.
pub fn page_between(sql: &mut Sql, after: i64, before: i64) -> Result<Page> {
    page(sql, "1 = 1", "WHERE id > $1 AND id < $2 ORDER BY id", &params![after, before])
}

/// Deletes those that ended before `ended_before`; a failed one only if it also ended before `failed_before`.
pub fn delete_ended(
    sql: &mut Sql,
    numbers: &[i64],
    ended_before: Time,
    failed_before: Time,
) -> Result<Vec<DeletedRun>> {
    let rows = numbers.iter().map(|&number| params![number, ended_before, failed_before]);
    delete(sql, &format!("ended_at < $2 AND (state + 0 <> {FAILED} OR ended_at < $3)"), rows)
}

/// Deletes the runs that [`super::advance`] would have stored.
pub fn delete_reported(sql: &mut Sql, runs: &[&Run]) -> Result<Vec<DeletedRun>> {
    let rows = runs.iter().map(|run| params![run.id.number, run.version]);
    delete(sql, &format!("version = $2 AND {UNFINISHED} AND stop IS NULL"), rows)
}

/// Each row starts with a run's number.
fn delete<'p, const N: usize>(
    sql: &mut Sql,
    condition: &str,
    rows: impl Iterator<Item = [Param<'p>; N]>,
) -> Result<Vec<DeletedRun>> {
    let delete = format!(
        "DELETE FROM runs {{using rows}} WHERE id = $1 AND {condition} \
         {{giving id, tracked, schedule, cause, scheduled_at, salt, state + 0 <= {FAILED} AND events IS NULL, \
         detail IS NOT NULL}}"
    );
    let deleted = sql.bulk_query(&delete, rows, |row| {
        let (number, tracked, schedule) = (row.get()?, row.get().unwrap_or(false), row.get().unwrap_or(ScheduleKey(0)));
        let (cause, slot) = (row.get().unwrap_or(Cause::Manual), row.get().unwrap_or_default());
        let (salt, took_slot) = (row.get().unwrap_or(0), row.get().unwrap_or(false));
        Ok(DeletedRun { number, tracked, schedule, cause, slot, salt, took_slot, has_detail: row.get()? })
    })?;
    let may_have_steps = deleted.iter().filter(|run| run.has_detail).map(|run| params![run.number]);
    sql.bulk("DELETE FROM steps {using rows} WHERE run = $1", may_have_steps)?;
    Ok(deleted)
}

//! The `runs` table, and the `steps` of those in the built-in runner.

pub mod history;

use std::sync::Arc;

use downbeat_core::Time;
use downbeat_core::key::{ScheduleKey, ShardSet};
use downbeat_core::run::{Run, RunState};
use downbeat_core::run_id::RunId;
use downbeat_core::schedule::Revision;

use super::run_states::{NOT_SUCCEEDED, QUEUED, UNFINISHED};
use super::{BYTES_PER_PAGE, ROWS_PER_PAGE, is_among, rows_within, unless_damaged};
use crate::catalog::Catalog;
use crate::error::Result;
use crate::sql::{Param, Row, Sql, params};

/// What [`read`] reads from `runs r`, before the run's events.
const COLUMNS: &str = "r.id, r.salt, r.schedule, r.revision, r.cause, r.scheduled_at, r.shard, r.previous_slot, r.state, \
    r.due_at, r.started_at, r.ended_at, r.attempts, r.version, r.tracked, r.reason, r.stop, r.detail";
const LOCK: &str = "{lock UPDATE OF r}";
const SIZE: &str = "coalesce(octet_length(events), 0) + coalesce(octet_length(detail), 0)";

/// A run, with the definition that it was recorded under.
#[derive(Clone, Debug)]
pub struct StoredRun {
    pub run: Run,
    pub revision: Arc<Revision>,
}

fn read(row: &mut Row) -> Result<Run> {
    let id = RunId { number: row.get()?, salt: row.get()? };
    let mut run = Run::new(id, row.get()?, row.get()?, row.get()?, row.get()?);
    run.shard = row.get()?;
    run.previous_slot = row.get()?;
    run.state = row.get()?;
    run.due_at = row.get()?;
    run.started_at = row.get()?;
    run.ended_at = row.get()?;
    run.attempts = row.get()?;
    run.version = row.get()?;
    run.tracked = row.get()?;
    run.reason = row.get()?;
    run.stop = row.get()?;
    if let Err(error) = read_contents(row, &mut run)
        && !run.state.has_ended()
    {
        tracing::error!(%error, run = %id, "a run cannot go on, and is cancelled");
        run.stop = Some("its stored input or progress is damaged".into());
    }
    Ok(run)
}

fn read_contents(row: &mut Row, run: &mut Run) -> Result<()> {
    let (detail, events) = (row.json(), row.text());
    if let Some(detail) = detail? {
        *run.detail_mut() = detail;
    }
    run.events = events?.map(Arc::from);
    Ok(())
}

/// Without their events. `rest` follows `FROM runs r`.
fn select(sql: &mut Sql, rest: &str, params: &[Param]) -> Result<Vec<Run>> {
    let select = format!("SELECT {COLUMNS}, NULL FROM runs r {rest}");
    Ok(sql.query(&select, params, |row| unless_damaged("runs", read(row)))?.into_iter().flatten().collect())
}

fn find(sql: &mut Sql, numbers: impl IntoIterator<Item = i64>, events: &str, lock: &str) -> Result<Vec<Run>> {
    let mut rows = numbers.into_iter().map(|number| params![number]).peekable();
    if rows.peek().is_none() {
        return Ok(Vec::new());
    }
    let select = format!("SELECT {COLUMNS}, {events} FROM runs r {{and rows}} WHERE r.id = $1 {lock}");
    let found = sql.bulk_query(&select, rows, |row| unless_damaged("runs", read(row)))?;
    let mut runs: Vec<Run> = found.into_iter().flatten().collect();
    runs.sort_unstable_by_key(|run| run.id);
    Ok(runs)
}

/// Oldest first.
pub fn by_number(sql: &mut Sql, numbers: impl IntoIterator<Item = i64>) -> Result<Vec<Run>> {
    find(sql, numbers, "r.events", "")
}

/// Oldest first, and without their events.
pub fn lock(sql: &mut Sql, numbers: impl IntoIterator<Item = i64>) -> Result<Vec<Run>> {
    find(sql, numbers, "NULL", LOCK)
}

/// Oldest first.
pub fn lock_with_events(sql: &mut Sql, numbers: impl IntoIterator<Item = i64>) -> Result<Vec<Run>> {
    find(sql, numbers, "r.events", LOCK)
}

/// The bytes that each holds, in no order.
pub fn sizes(sql: &mut Sql, numbers: impl IntoIterator<Item = i64>) -> Result<Vec<(i64, usize)>> {
    let select = format!("SELECT id, {SIZE} FROM runs {{and rows}} WHERE id = $1");
    sql.bulk_query(&select, numbers.into_iter().map(|number| params![number]), |row| Ok((row.get()?, row.get()?)))
}

pub fn last_number(sql: &mut Sql) -> Result<i64> {
    Ok(sql.value("SELECT coalesce(max(id), 0) FROM runs", &[])?.unwrap_or(0))
}

/// The numbers of a page of runs, and the last that was looked at if there may be more.
pub type Page = (Vec<i64>, Option<i64>);

/// Looks at the runs that `rest` selects, in order of id, and takes a page of those that meet `condition`.
fn page(sql: &mut Sql, condition: &str, rest: &str, params: &[Param]) -> Result<Page> {
    let select = format!("SELECT id, CASE WHEN {condition} THEN {SIZE} END FROM runs {rest} LIMIT {ROWS_PER_PAGE}");
    let rows: Vec<(i64, Option<usize>)> = sql.query(&select, params, |row| Ok((row.get()?, row.get()?)))?;
    let count = rows_within(rows.iter().map(|(_, bytes)| bytes.unwrap_or(0)), BYTES_PER_PAGE);
    let next = rows[..count].last().filter(|_| count < rows.len() || count == ROWS_PER_PAGE).map(|&(number, _)| number);
    Ok((rows[..count].iter().filter_map(|&(number, bytes)| bytes.map(|_| number)).collect(), next))
}

/// Of the runs in an unfinished `state` that belong to `shards` and have had their turn.
pub fn page_in_state(sql: &mut Sql, shards: ShardSet, state: RunState, after: i64) -> Result<Page> {
    let condition = format!("due_at IS NOT NULL AND {}", is_among("shard", "$3"));
    let rest = format!("WHERE {NOT_SUCCEEDED} AND state = $1 AND id > $2 ORDER BY state, id");
    page(sql, &condition, &rest, &params![state, after, shards])
}

/// Of a schedule's runs that are pending, or that give a reason for waiting.
pub fn pending_page(sql: &mut Sql, schedule: ScheduleKey, after: i64) -> Result<Page> {
    let rest = format!("WHERE {} AND id > $2 ORDER BY schedule, id", sql.dialect().equals("schedule", "$1"));
    page(sql, "state = 0 OR (state = 1 AND reason IS NOT NULL)", &rest, &params![schedule, after])
}

/// Those of these schedules that have any run.
pub fn schedules_with_any(sql: &mut Sql, keys: &[ScheduleKey]) -> Result<Vec<ScheduleKey>> {
    super::with_rows_in(sql, "runs", keys)
}

/// The schedules of those of these runs that are tracked.
pub fn tracked_schedules(sql: &mut Sql, numbers: impl Iterator<Item = i64>) -> Result<Vec<ScheduleKey>> {
    let select = "SELECT schedule FROM runs {and rows} WHERE id = $1 AND tracked = 1";
    sql.bulk_query(select, numbers.map(|number| params![number]), |row| row.get())
}

pub fn with_revisions(sql: &mut Sql, catalog: &Catalog, runs: Vec<Run>) -> Result<Vec<StoredRun>> {
    let revisions = catalog.get(sql, runs.iter().map(|run| run.revision))?;
    Ok(runs
        .into_iter()
        .filter_map(|run| Some(StoredRun { revision: revisions.get(&run.revision)?.clone(), run }))
        .collect())
}

/// Locks a schedule's oldest runs that have not ended, and gives them without their events.
pub fn lock_unfinished(sql: &mut Sql, schedule: ScheduleKey, limit: usize) -> Result<Vec<Run>> {
    let rest = format!("WHERE r.schedule = $1 AND r.{UNFINISHED} ORDER BY r.id LIMIT $2 {LOCK}");
    select(sql, &rest, &params![schedule, limit])
}

/// Locks a schedule's oldest runs that wait for their turn, and gives them without their events.
pub fn lock_queued(sql: &mut Sql, schedule: ScheduleKey, limit: u32) -> Result<Vec<Run>> {
    select(sql, &format!("WHERE r.schedule = $1 AND {QUEUED} ORDER BY r.id LIMIT $2 {LOCK}"), &params![schedule, limit])
}

fn detail(run: &Run) -> Option<String> {
    run.detail().map(|detail| serde_json::to_string(detail).expect("a run's detail has only plain fields"))
}

pub fn insert<'a>(sql: &mut Sql, runs: impl IntoIterator<Item = &'a Run>) -> Result<()> {
    let insert = "INSERT INTO runs (id, salt, schedule, revision, shard, cause, scheduled_at, previous_slot, state, due_at, \
        ended_at, tracked, reason, detail, events, attempts, version) \
        {values $1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, 0, 0}";
    let rows = runs.into_iter().map(|run| {
        params![
            run.id.number,
            run.id.salt,
            run.schedule,
            run.revision,
            run.shard,
            run.cause,
            run.scheduled_at,
            run.previous_slot,
            run.state,
            run.due_at,
            run.ended_at,
            run.tracked,
            run.reason.as_deref(),
            detail(run),
            run.events.as_deref()
        ]
    });
    sql.bulk(insert, rows)
}

/// Stores the progress of runs that have not ended, and that nobody has reported on or marked to be cancelled since
/// these copies were read. Returns the number of each such run, and whether it is tracked.
pub fn advance<'a>(sql: &mut Sql, runs: impl IntoIterator<Item = &'a Run>) -> Result<Vec<(i64, bool)>> {
    let (stopped, others): (Vec<_>, Vec<_>) = runs.into_iter().partition(|run| run.stop.is_some());
    let mut advanced = advance_if(sql, others, "AND stop IS NULL")?;
    advanced.extend(advance_if(sql, stopped, "")?);
    Ok(advanced)
}

fn advance_if(sql: &mut Sql, runs: Vec<&Run>, condition: &str) -> Result<Vec<(i64, bool)>> {
    let update = format!(
        "UPDATE runs SET version = version + 1, state = $3, due_at = $4, started_at = $5, ended_at = $6, attempts = $7, \
        reason = $8, detail = $9, program = $10 {{from rows}} WHERE id = $1 AND version = $2 AND {UNFINISHED} {condition} \
        {{giving id, tracked}}"
    );
    let rows = runs.into_iter().map(|run| {
        let Run { id, version, state, due_at, started_at, ended_at, attempts, .. } = *run;
        let program = run.detail().and_then(|detail| detail.program).filter(|_| !state.has_ended());
        let reason = run.reason.as_deref();
        params![id.number, version, state, due_at, started_at, ended_at, attempts, reason, detail(run), program]
    });
    sql.bulk_query(&update, rows, |row| Ok((row.get()?, row.get()?)))
}

/// Stores the detail of locked runs, and leaves their versions, so that a report on its way still counts.
/// `stop` goes with it, since that is all that is left to show that the old detail was damaged.
pub fn store_detail<'a>(sql: &mut Sql, runs: impl IntoIterator<Item = &'a Run>) -> Result<()> {
    let rows = runs.into_iter().map(|run| params![run.id.number, detail(run), run.stop.as_deref()]);
    sql.bulk("UPDATE runs SET detail = $2, stop = $3 {from rows} WHERE id = $1", rows)
}

/// Stores why these runs are to be cancelled, and makes them due.
pub fn store_stops<'a>(sql: &mut Sql, runs: impl Iterator<Item = &'a Run>, now: Time) -> Result<()> {
    let rows = runs.map(|run| params![run.id.number, run.stop.as_deref(), now]);
    sql.bulk("UPDATE runs SET stop = $2, due_at = $3 {from rows} WHERE id = $1", rows)
}

pub fn track(sql: &mut Sql, runs: &[Run]) -> Result<()> {
    sql.bulk("UPDATE runs SET tracked = 1 {from rows} WHERE id = $1", runs.iter().map(|run| params![run.id.number]))
}

/// Each run comes with a JSON array of steps.
pub fn insert_steps<'a>(sql: &mut Sql, steps: impl Iterator<Item = (&'a Run, &'a str)>) -> Result<()> {
    sql.bulk(
        "INSERT INTO steps {values $1, $2, $3}",
        steps.map(|(run, steps)| params![run.id.number, run.version, steps]),
    )
}

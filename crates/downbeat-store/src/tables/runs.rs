//! The `runs` table.

use std::collections::BTreeMap;
use std::sync::Arc;

use downbeat_core::Time;
use downbeat_core::key::ScheduleKey;
use downbeat_core::run::Run;
use downbeat_core::run_id::RunId;
use downbeat_core::schedule::Revision;

use super::run_states::{FAILED, UNFINISHED};
use crate::catalog::Catalog;
use crate::error::Result;
use crate::sql::{Param, Row, Sql, params};

/// What [`read`] reads, from `runs r`.
pub const COLUMNS: &str = "r.id, r.salt, r.schedule, r.revision, r.cause, r.scheduled_at, r.shard, r.previous_slot, r.state, \
    r.due_at, r.started_at, r.ended_at, r.attempts, r.version, r.tracked, r.reason, r.stop, r.detail, r.events";

/// A run, with the definition that it was recorded under.
#[derive(Clone, Debug)]
pub struct StoredRun {
    pub run: Run,
    pub revision: Arc<Revision>,
}

pub fn read(row: &mut Row) -> Result<Run> {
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

/// `rest` follows `FROM runs r`.
pub fn select(sql: &mut Sql, rest: &str, params: &[Param]) -> Result<Vec<Run>> {
    sql.query(&format!("SELECT {COLUMNS} FROM runs r {rest}"), params, read)
}

/// Oldest first. `lock` is a lock marker, or empty.
pub fn by_number(sql: &mut Sql, numbers: impl IntoIterator<Item = i64>, lock: &str) -> Result<Vec<Run>> {
    let select = format!("SELECT {COLUMNS} FROM runs r {{and rows}} WHERE r.id = $1 {lock}");
    let mut runs = sql.bulk_query(&select, numbers.into_iter().map(|number| params![number]), read)?;
    runs.sort_unstable_by_key(|run| run.id);
    Ok(runs)
}

pub const LOCK: &str = "{lock UPDATE OF r}";

pub fn with_revisions(sql: &mut Sql, catalog: &Catalog, runs: Vec<Run>) -> Result<Vec<StoredRun>> {
    let revisions = catalog.get(sql, runs.iter().map(|run| run.revision))?;
    Ok(runs
        .into_iter()
        .filter_map(|run| Some(StoredRun { revision: revisions.get(&run.revision)?.clone(), run }))
        .collect())
}

/// The runs of a schedule that have not ended, locked, oldest first.
pub fn open_of(sql: &mut Sql, schedule: ScheduleKey, after: i64, limit: usize) -> Result<Vec<Run>> {
    let rest = format!("WHERE r.schedule = $1 AND r.id > $2 AND r.{UNFINISHED} ORDER BY r.id LIMIT $3 {LOCK}");
    select(sql, &rest, &params![schedule, after, limit])
}

pub fn detail(run: &Run) -> Option<String> {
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
        reason = $8, detail = $9 {{from rows}} WHERE id = $1 AND version = $2 AND {UNFINISHED} {condition} \
        {{giving id, tracked}}"
    );
    let rows = runs.into_iter().map(|run| {
        let Run { id, version, state, due_at, started_at, ended_at, attempts, .. } = *run;
        params![id.number, version, state, due_at, started_at, ended_at, attempts, run.reason.as_deref(), detail(run)]
    });
    sql.bulk_query(&update, rows, |row| Ok((row.get()?, row.get()?)))
}

/// Stores the detail of locked runs, and leaves their versions, so that a report on its way still counts.
/// `stop` goes with it, since that is all that is left to show that the old detail was damaged.
pub fn store_detail<'a>(sql: &mut Sql, runs: impl IntoIterator<Item = &'a Run>) -> Result<()> {
    let rows = runs.into_iter().map(|run| params![run.id.number, detail(run), run.stop.as_deref()]);
    sql.bulk("UPDATE runs SET detail = $2, stop = $3 {from rows} WHERE id = $1", rows)
}

/// For a schedule and a slot, a run that was made for it again.
pub type Repeats = BTreeMap<(ScheduleKey, Time), RunId>;

/// Marks the earlier runs of these slots that did not succeed as retried, since they may outlast their repeats.
pub fn mark_repeated(sql: &mut Sql, repeats: &Repeats) -> Result<()> {
    let mut spans: BTreeMap<ScheduleKey, (Time, Time)> = BTreeMap::new();
    for &(key, slot) in repeats.keys() {
        spans.entry(key).or_insert((slot, slot)).1 = slot;
    }
    let select = format!(
        "SELECT {COLUMNS} FROM runs r {{and rows}} WHERE r.schedule = $1 AND r.scheduled_at BETWEEN $2 AND $3 \
         AND r.state + 0 >= {FAILED} AND r.events IS NULL"
    );
    let mut earlier =
        sql.bulk_query(&select, spans.into_iter().map(|(key, (from, to))| params![key, from, to]), read)?;
    earlier.retain_mut(|run| {
        let repeat = repeats.get(&(run.schedule, run.scheduled_at)).filter(|&&repeat| repeat > run.id);
        repeat.is_some_and(|&repeat| *run.detail_mut().retried_as.get_or_insert(repeat) == repeat)
    });
    store_detail(sql, &earlier)
}

//! The `schedules` table: each schedule's current revision and state.

use std::sync::Arc;

use downbeat_core::Time;
use downbeat_core::key::{RevisionId, ScheduleKey, Shard, ShardSet};
use downbeat_core::schedule::Revision;
use downbeat_core::state::{Details, ScheduleState};

use super::ROWS_PER_PAGE;
use crate::catalog::Catalog;
use crate::error::Result;
use crate::sql::{Param, Row, Sql, params};

/// What [`read`] reads, from `schedules s`.
pub(crate) const COLUMNS: &str = "s.revision, s.cursor, s.anchor, s.previous_slot, s.paused, s.extra";

/// A schedule's current definition, and its state.
#[derive(Clone, Debug)]
pub struct CurrentSchedule {
    pub revision: Arc<Revision>,
    pub state: ScheduleState,
}

type StateRow = (RevisionId, ScheduleState);

/// A state that is damaged gives a paused schedule, and a revision that is damaged gives one that cannot be found.
pub(crate) fn read(row: &mut Row) -> Result<StateRow> {
    let revision = row.get().unwrap_or(RevisionId(0));
    let (cursor, anchor, previous_slot, paused, details) = (row.get(), row.get(), row.get(), row.get(), row.json());
    let damage = [cursor.as_ref().err(), anchor.as_ref().err(), previous_slot.as_ref().err(), paused.as_ref().err()];
    let damage = damage.into_iter().flatten().chain(details.as_ref().err()).next().cloned();
    let (anchor, previous_slot): (Time, Option<Time>) = (anchor.unwrap_or_default(), previous_slot.unwrap_or_default());
    let cursor = cursor.unwrap_or(previous_slot.map_or(anchor, |slot| slot.max(anchor)));
    let (paused, details) = (paused.unwrap_or_default(), details.unwrap_or_default().unwrap_or_default());
    let mut state = ScheduleState { cursor, anchor, previous_slot, paused, details };
    if let Some(error) = damage {
        tracing::error!(%error, "a schedule is paused until it is resumed");
        state.pause_for_damage();
    }
    Ok((revision, state))
}

/// `rest` follows `FROM schedules s`.
pub(crate) fn select(sql: &mut Sql, catalog: &Catalog, rest: &str, params: &[Param]) -> Result<Vec<CurrentSchedule>> {
    let rows = sql.query(&format!("SELECT {COLUMNS} FROM schedules s {rest}"), params, read)?;
    with_revisions(sql, catalog, rows)
}

/// Those that are there, and whose definition can be read.
pub fn by_key(sql: &mut Sql, catalog: &Catalog, keys: &[ScheduleKey]) -> Result<Vec<CurrentSchedule>> {
    find(sql, catalog, keys, "")
}

/// As [`by_key`], and locks them in the order given.
pub fn lock(sql: &mut Sql, catalog: &Catalog, keys: &[ScheduleKey]) -> Result<Vec<CurrentSchedule>> {
    find(sql, catalog, keys, "{lock UPDATE OF s}")
}

fn find(sql: &mut Sql, catalog: &Catalog, keys: &[ScheduleKey], lock: &str) -> Result<Vec<CurrentSchedule>> {
    if keys.is_empty() {
        return Ok(Vec::new());
    }
    let select = format!("SELECT {COLUMNS} FROM schedules s {{and rows}} WHERE s.key = $1 {lock}");
    let rows = sql.bulk_query(&select, keys.iter().map(|&key| params![key]), read)?;
    with_revisions(sql, catalog, rows)
}

/// Those of `keys` that are there, readable or not.
pub fn existing(sql: &mut Sql, keys: impl Iterator<Item = ScheduleKey>) -> Result<Vec<ScheduleKey>> {
    sql.bulk_query("SELECT key FROM schedules {and rows} WHERE key = $1", keys.map(|key| params![key]), |row| row.get())
}

/// Every schedule that starts on events.
pub fn listening(sql: &mut Sql, catalog: &Catalog) -> Result<Vec<CurrentSchedule>> {
    select(sql, catalog, "JOIN names n ON n.schedule = s.key WHERE n.listens = 1", &[])
}

/// A page of the schedules of `shards` whose keys are `from` or more, and the key that the next page is to start at.
pub fn page(
    sql: &mut Sql,
    catalog: &Catalog,
    shards: ShardSet,
    from: i64,
) -> Result<(Vec<CurrentSchedule>, Option<i64>)> {
    let mut ahead = shards.iter().map(Shard::keys).filter(|keys| *keys.end() >= from).peekable();
    let from = ahead.peek().map_or(from, |first| from.max(*first.start()));
    let Some(last) = ahead.last() else { return Ok((Vec::new(), None)) };
    let select =
        format!("SELECT s.key, {COLUMNS} FROM schedules s WHERE s.key BETWEEN $1 AND $2 ORDER BY s.key LIMIT $3");
    let rows: Vec<(ScheduleKey, StateRow)> =
        sql.query(&select, &params![from, *last.end(), ROWS_PER_PAGE], |row| Ok((row.get()?, read(row)?)))?;
    let next = rows.get(ROWS_PER_PAGE - 1).map(|(key, _)| key.0 + 1);
    let wanted = rows.into_iter().filter(|(key, _)| shards.contains(key.shard())).map(|(_, row)| row);
    Ok((with_revisions(sql, catalog, wanted.collect())?, next))
}

fn with_revisions(sql: &mut Sql, catalog: &Catalog, rows: Vec<StateRow>) -> Result<Vec<CurrentSchedule>> {
    let mut revisions = catalog.get(sql, rows.iter().map(|(id, _)| *id))?;
    Ok(rows
        .into_iter()
        .filter_map(|(id, state)| Some(CurrentSchedule { revision: revisions.remove(&id)?, state }))
        .collect())
}

pub fn insert<'a>(sql: &mut Sql, schedules: impl IntoIterator<Item = &'a CurrentSchedule>) -> Result<()> {
    let insert = "INSERT INTO schedules (key, revision, cursor, anchor, previous_slot, paused, extra) \
        {values $1, $2, $3, $4, $5, $6, $7}";
    sql.bulk(insert, schedules.into_iter().map(row))
}

pub fn update<'a>(sql: &mut Sql, schedules: impl IntoIterator<Item = &'a CurrentSchedule>) -> Result<()> {
    let update = "UPDATE schedules SET revision = $2, cursor = $3, anchor = $4, previous_slot = $5, paused = $6, extra = $7 \
        {from rows} WHERE key = $1";
    sql.bulk(update, schedules.into_iter().map(row))
}

fn row(CurrentSchedule { revision, state }: &CurrentSchedule) -> [Param<'static>; 7] {
    let details = (state.details != Details::default())
        .then(|| serde_json::to_string(&state.details).expect("it has only plain fields"));
    params![revision.key, revision.id, state.cursor, state.anchor, state.previous_slot, state.paused, details]
}

/// Returns their revisions.
pub fn delete(sql: &mut Sql, keys: &[ScheduleKey]) -> Result<Vec<RevisionId>> {
    let delete = "DELETE FROM schedules {using rows} WHERE key = $1 {giving revision}";
    sql.bulk_query(delete, keys.iter().map(|&key| params![key]), |row| Ok(row.get().unwrap_or(RevisionId(0))))
}

/// The span of slots whose runs have been pruned, if it overlaps `from..=to`.
pub fn pruned_span(sql: &mut Sql, key: ScheduleKey, from: Time, to: Time) -> Result<Option<(Time, Time)>> {
    let select =
        "SELECT pruned_from, pruned_to FROM schedules WHERE key = $1 AND pruned_from <= $3 AND pruned_to >= $2";
    sql.first(select, &params![key, from, to], |row| Ok((row.get()?, row.get()?)))
}

pub fn widen_pruned_spans(sql: &mut Sql, spans: impl Iterator<Item = (ScheduleKey, (Time, Time))>) -> Result<()> {
    let update = "UPDATE schedules SET pruned_from = CASE WHEN pruned_from < $2 THEN pruned_from ELSE $2 END, \
                  pruned_to = CASE WHEN pruned_to > $3 THEN pruned_to ELSE $3 END {from rows} WHERE key = $1";
    sql.bulk(update, spans.map(|(key, (from, to))| params![key, from, to]))
}

//! The `waiting` table: events in a join, a collection, a debounce or a batch.

use downbeat_core::Time;
use downbeat_core::event::Event;
use downbeat_core::key::{ScheduleKey, Shard, ShardSet};

use super::{is_among, unless_damaged};
use crate::error::{Result, StoreError};
use crate::sql::{Row, Sql, params};

const COLUMNS: &str = "id, shard, schedule, routing, arrived_at, deferred, event";

pub struct NewRow<'a> {
    pub id: i64,
    pub shard: Shard,
    pub schedule: ScheduleKey,
    pub routing: i64,
    pub arrived_at: Time,
    pub deferred: bool,
    pub json: &'a str,
    /// Hashes by which an operator's question finds its partners, and finds it.
    pub shared_keys: i64,
    pub id_hash: i64,
}

pub struct WaitingRow {
    pub id: i64,
    pub shard: Shard,
    pub schedule: ScheduleKey,
    /// Tells whether the schedule's trigger has changed since.
    pub routing: i64,
    pub arrived_at: Time,
    /// The schedule's `until` condition has yet to be evaluated with it.
    pub deferred: bool,
    /// If it was damaged, it may not be text.
    pub json: Vec<u8>,
}

/// Where a row is, and its size.
pub struct Listed {
    pub shard: Shard,
    pub id: i64,
    pub schedule: ScheduleKey,
    pub bytes: usize,
}

pub fn stored_event(json: Option<&[u8]>) -> Result<Event> {
    Event::from_json(json.unwrap_or_default())
        .map_err(|invalid| StoreError::Damaged(format!("a stored event: {invalid}")))
}

fn read(row: &mut Row) -> Result<WaitingRow> {
    let (id, shard, schedule, routing, arrived_at) = (row.get()?, row.get()?, row.get()?, row.get()?, row.get()?);
    let (deferred, json) = (row.get::<Option<bool>>()?.unwrap_or(false), row.bytes()?.unwrap_or_default().to_vec());
    Ok(WaitingRow { id, shard, schedule, routing, arrived_at, deferred, json })
}

pub fn insert<'a>(sql: &mut Sql, rows: impl Iterator<Item = NewRow<'a>>) -> Result<()> {
    let rows = rows.map(|NewRow { id, shard, schedule, routing, arrived_at, deferred, json, shared_keys, id_hash }| {
        params![id, shard, schedule, routing, arrived_at, json, shared_keys, id_hash, deferred]
    });
    sql.bulk("INSERT INTO waiting {values $1, $2, $3, $4, $5, $6, $7, $8, $9}", rows)
}

pub fn last_id(sql: &mut Sql) -> Result<i64> {
    Ok(sql.value("SELECT coalesce(max(id), 0) FROM waiting", &[])?.unwrap_or(0))
}

/// The rows of `shards` that follow `after`, in order of shard and id.
pub fn list(sql: &mut Sql, shards: ShardSet, after: (Shard, i64), limit: usize) -> Result<Vec<Listed>> {
    let select = format!(
        "SELECT shard, id, schedule, octet_length(event) FROM waiting WHERE (shard, id) > ($1, $2) AND shard <= $3 \
         AND {} ORDER BY shard, id LIMIT $5",
        is_among("shard", "$4")
    );
    sql.query(&select, &params![after.0, after.1, shards.iter().next_back(), shards, limit], |row| {
        let (shard, id) = (row.get()?, row.get()?);
        Ok(Listed { shard, id, schedule: row.get().unwrap_or(ScheduleKey(0)), bytes: row.get().unwrap_or(0) })
    })
}

/// In order of shard and id.
pub fn by_id(sql: &mut Sql, ids: impl Iterator<Item = i64>) -> Result<Vec<WaitingRow>> {
    let select = format!("SELECT {COLUMNS} FROM waiting {{and rows}} WHERE id = $1");
    let found = sql.bulk_query(&select, ids.map(|id| params![id]), |row| unless_damaged("waiting", read(row)))?;
    let mut found: Vec<_> = found.into_iter().flatten().collect();
    found.sort_unstable_by_key(|row| (row.shard, row.id));
    Ok(found)
}

/// Deletes them, and returns them.
pub fn take(sql: &mut Sql, ids: &[i64]) -> Result<Vec<WaitingRow>> {
    let delete = format!("DELETE FROM waiting {{using rows}} WHERE id = $1 {{giving {COLUMNS}}}");
    sql.bulk_query(&delete, ids.iter().map(|&id| params![id]), read)
}

pub fn delete(sql: &mut Sql, ids: &[i64]) -> Result<()> {
    sql.bulk("DELETE FROM waiting {using rows} WHERE id = $1", ids.iter().map(|&id| params![id]))
}

pub fn mark_evaluated(sql: &mut Sql, ids: &[i64]) -> Result<()> {
    sql.bulk("UPDATE waiting SET deferred = 0 {from rows} WHERE id = $1", ids.iter().map(|&id| params![id]))
}

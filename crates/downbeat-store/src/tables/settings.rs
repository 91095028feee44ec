//! What holds for the whole store: `settings`, the `serials` that saves take, the `tallies` of rows, and the log of
//! changes to subscriptions.

use downbeat_core::Time;
use downbeat_core::key::{ScheduleKey, Shard, ShardSet};

use super::{is_among, jobs};
use crate::error::{Result, StoreError};
use crate::sql::{Row, Sql, params};

const COLUMNS: &str = "t.filters, t.held, t.released_at, t.restored_at";

#[derive(Clone, Copy, Debug)]
pub struct Controls {
    /// Rises by one whenever the event triggers, or which of them are paused, change.
    pub subscriptions: i64,
    pub held: bool,
    /// When the last hold ended.
    pub released_at: Time,
    /// The first start of a store that was made from a backup, or [`Time::MIN`].
    pub restored_at: Time,
}

/// What is waiting for a node.
#[derive(Clone, Copy, Debug, Default)]
pub struct Waiting {
    pub notices: bool,
    pub events: bool,
    pub jobs: bool,
}

/// The start of a transaction.
pub struct Begun {
    pub database_time: Time,
    pub controls: Controls,
    /// Those of the shards asked for that are the node's, each with its term. They cannot change hands until the end.
    pub locked: Vec<(Shard, i64)>,
}

fn read_controls(row: &mut Row) -> Result<Controls> {
    let (subscriptions, held, released_at) = (row.get()?, row.get()?, row.get()?);
    Ok(Controls { subscriptions, held, released_at, restored_at: row.get::<Option<Time>>()?.unwrap_or(Time::MIN) })
}

fn missing() -> StoreError {
    StoreError::Damaged("its settings are missing".into())
}

pub fn read(sql: &mut Sql) -> Result<Controls> {
    sql.first(&format!("SELECT {COLUMNS} FROM settings t"), &[], read_controls)?.ok_or_else(missing)
}

/// Also says whether the inbox has anything for `shards`.
pub fn read_with_inbox(sql: &mut Sql, shards: ShardSet) -> Result<(Controls, bool)> {
    let select =
        format!("SELECT {COLUMNS}, EXISTS (SELECT 1 FROM inbox WHERE {}) FROM settings t", is_among("shard", "$1"));
    sql.first(&select, &params![shards], |row| Ok((read_controls(row)?, row.get()?)))?.ok_or_else(missing)
}

pub fn poll(sql: &mut Sql, node: i64, now: Time) -> Result<(Controls, Waiting)> {
    let any_in =
        |table| format!("EXISTS (SELECT 1 FROM {table} m JOIN shards s ON s.shard = m.shard WHERE s.node = $1)");
    let (notices, inbox, is_due) = (any_in("notices"), any_in("inbox"), jobs::IS_DUE);
    let select =
        format!("SELECT {COLUMNS}, {notices}, {inbox}, EXISTS (SELECT 1 FROM jobs j WHERE {is_due}) FROM settings t");
    let found = sql.first(&select, &params![node, now], |row| {
        Ok((read_controls(row)?, Waiting { notices: row.get()?, events: row.get()?, jobs: row.get()? }))
    })?;
    found.ok_or_else(missing)
}

/// Opens a transaction, reads the controls and locks `shards`, all in one round trip.
pub fn begin(sql: &mut Sql, node: i64, shards: ShardSet) -> Result<Begun> {
    let (mut controls, mut locked) = (None, Vec::new());
    let mut each = |row: &mut Row| {
        controls = Some(read_controls(row)?);
        locked.extend(row.get::<Option<Shard>>()?.zip(row.get::<Option<i64>>()?));
        Ok(())
    };
    let database_time = if shards.is_empty() {
        sql.0.begin_with(&format!("SELECT {COLUMNS}, NULL, NULL FROM settings t"), &[], &mut each)?
    } else {
        let ours =
            format!("SELECT shard, term FROM shards WHERE node = $1 AND {} {{lock SHARE}}", is_among("shard", "$2"));
        let select = format!("SELECT {COLUMNS}, s.shard, s.term FROM settings t LEFT JOIN ({ours}) s ON 1 = 1");
        sql.0.begin_with(&select, &params![node, shards], &mut each)?
    };
    Ok(Begun { database_time, controls: controls.ok_or_else(missing)?, locked })
}

/// `released_at` stays as it is unless one is given.
pub fn set_hold(sql: &mut Sql, held: bool, released_at: Option<Time>) -> Result<()> {
    sql.execute("UPDATE settings SET held = $1, released_at = coalesce($2, released_at)", &params![held, released_at])
}

pub fn is_backup(sql: &mut Sql) -> Result<bool> {
    Ok(sql.value("SELECT is_backup FROM settings", &[])? == Some(true))
}

/// Puts a backup on hold. Returns false if another node has already done so.
pub fn mark_restored(sql: &mut Sql, at: Time) -> Result<bool> {
    let update = "UPDATE settings SET is_backup = 0, held = 1, restored_at = $1 WHERE is_backup = 1 RETURNING id";
    Ok(sql.value::<i64>(update, &params![at])?.is_some())
}

/// Returns the first of `count` serials. Until the commit, no other node saves or deletes.
pub fn take_serials(sql: &mut Sql, count: usize) -> Result<i64> {
    let first = sql.value("UPDATE serials SET last = last + $1 RETURNING last - $1 + 1", &params![count])?;
    first.ok_or_else(|| StoreError::Damaged("its serials are missing".into()))
}

pub fn add_to_tallies(sql: &mut Sql, node_number: u8, schedules: i64, runs: i64) -> Result<()> {
    let update = "UPDATE tallies SET schedules = schedules + $2, runs = runs + $3 WHERE node = $1";
    sql.execute(update, &params![u32::from(node_number), schedules, runs])
}

pub fn total_runs(sql: &mut Sql) -> Result<i64> {
    Ok(sql.value("SELECT CAST(coalesce(sum(runs), 0) AS BIGINT) FROM tallies", &[])?.unwrap_or(0))
}

/// Raises [`Controls::subscriptions`], and logs the schedules that the new version changes.
pub fn change_subscriptions(sql: &mut Sql, keys: impl Iterator<Item = ScheduleKey>, now: Time) -> Result<()> {
    sql.execute("UPDATE settings SET filters = filters + 1", &[])?;
    let packed: Vec<u8> = keys.flat_map(|key| key.0.to_le_bytes()).collect();
    sql.execute("INSERT INTO subscription_changes SELECT filters, $1, $2 FROM settings", &params![now, packed])
}

/// The schedules that the versions in `(after, through]` changed. Nothing if the log no longer has them all.
pub fn subscription_changes(sql: &mut Sql, after: i64, through: i64) -> Result<Option<Vec<ScheduleKey>>> {
    let select = "SELECT schedules FROM subscription_changes WHERE id > $1 AND id <= $2";
    let versions: Vec<Vec<u8>> =
        sql.query(select, &params![after, through], |row| Ok(row.get().unwrap_or_default()))?;
    let keys = versions.iter().flat_map(|packed| packed.as_chunks().0).map(|key| ScheduleKey(i64::from_le_bytes(*key)));
    let is_whole = versions.len() as i64 == through - after && versions.iter().all(|packed| !packed.is_empty());
    Ok(is_whole.then(|| keys.collect()))
}

/// Returns whether it deleted as many as `limit`.
pub fn delete_subscription_changes(sql: &mut Sql, before: Time, limit: usize) -> Result<bool> {
    super::delete_oldest(sql, "subscription_changes", "at < $1", before.millis(), limit)
}

//! The `inbox` table: events on their way to the owner of a shard.
//!
//! The owner deletes what it handles. It keeps no cursor, which would skip a row that committed late.

use downbeat_core::key::{Shard, ShardSet};

use super::is_among;
use crate::error::Result;
use crate::sql::{Sql, params};

#[derive(Debug)]
pub struct Message {
    pub shard: Shard,
    /// Roughly what handling it costs, in small events.
    pub weight: usize,
    pub json: String,
}

/// Each message comes with its id.
pub fn insert<'a>(sql: &mut Sql, messages: impl Iterator<Item = (i64, &'a Message)>) -> Result<()> {
    let rows = messages.map(|(id, message)| params![id, message.shard, message.weight, &*message.json]);
    sql.bulk("INSERT INTO inbox {values $1, $2, $3, $4}", rows)
}

/// The ids and weights of the oldest messages for these shards.
pub fn oldest(sql: &mut Sql, shards: ShardSet, limit: usize) -> Result<Vec<(i64, usize)>> {
    let select = format!("SELECT id, weight FROM inbox WHERE {} ORDER BY id LIMIT $2", is_among("shard", "$1"));
    sql.query(&select, &params![shards, limit], |row| Ok((row.get()?, row.get().unwrap_or(1))))
}

/// Oldest first. A message that was damaged may not be text.
pub fn by_id(sql: &mut Sql, ids: &[i64]) -> Result<Vec<(i64, Shard, Vec<u8>)>> {
    let select = "SELECT id, shard, mail FROM inbox {and rows} WHERE id = $1";
    let mut found = sql.bulk_query(select, ids.iter().map(|&id| params![id]), |row| {
        Ok((row.get()?, row.get()?, row.bytes().unwrap_or_default().unwrap_or_default().to_vec()))
    })?;
    found.sort_unstable_by_key(|&(id, ..)| id);
    Ok(found)
}

pub fn delete(sql: &mut Sql, ids: &[i64]) -> Result<()> {
    sql.bulk("DELETE FROM inbox {using rows} WHERE id = $1", ids.iter().map(|&id| params![id]))
}

/// It reads the whole table.
pub fn total_weight(sql: &mut Sql) -> Result<usize> {
    Ok(sql.value("SELECT CAST(coalesce(sum(weight), 0) AS BIGINT) FROM inbox", &[])?.unwrap_or(0))
}

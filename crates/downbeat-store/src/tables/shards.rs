//! The `shards` table, as a node's transactions use it. The lease claims shards on a connection of its own.

use downbeat_core::Time;
use downbeat_core::key::{Shard, ShardSet};

use crate::error::Result;
use crate::sql::{Sql, params};

/// Keeps those of `shards` that are the node's from changing hands until the commit. Returns each with its term.
pub fn lock(sql: &mut Sql, node: i64, shards: ShardSet) -> Result<Vec<(Shard, i64)>> {
    let select = "SELECT shard, term FROM shards s {and rows} WHERE shard = $1 AND node = $2 {lock SHARE OF s}";
    sql.bulk_query(select, shards.iter().map(|shard| params![shard, node]), |row| Ok((row.get()?, row.get()?)))
}

/// Waits for every transaction that has locked them. Returns each that is the node's, with its new term and when it
/// was last without an owner.
pub fn raise_terms(sql: &mut Sql, node: i64, shards: ShardSet) -> Result<Vec<(Shard, i64, Time)>> {
    let update =
        "UPDATE shards SET term = term + 1 {from rows} WHERE shard = $1 AND node = $2 RETURNING shard, term, since";
    let rows = shards.iter().map(|shard| params![shard, node]);
    sql.bulk_query(update, rows, |row| Ok((row.get()?, row.get()?, row.get()?)))
}

pub fn release(sql: &mut Sql, node: i64, shards: &[Shard], now: Time) -> Result<()> {
    let update = "UPDATE shards SET node = NULL, released_at = $3 {from rows} WHERE shard = $1 AND node = $2";
    sql.bulk(update, shards.iter().map(|&shard| params![shard, node, now]))
}

/// The ids of the nodes that have not been given up for dead.
pub fn nodes(sql: &mut Sql) -> Result<Vec<i64>> {
    sql.column("SELECT id FROM nodes", &[])
}

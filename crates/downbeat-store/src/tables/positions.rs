//! The `positions` table: where each Kafka partition is to be read next.

use std::collections::BTreeMap;

use crate::error::Result;
use crate::sql::{Sql, params};

/// The offset to read next. Only a gap takes it or its epoch back.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Position {
    pub topic: String,
    pub partition: i32,
    pub next: i64,
    /// A leader epoch in which the log up to `next` was as it was read.
    pub epoch: Option<i32>,
}

/// Returns false, and changes nothing, if the stored position is not `from`.
pub fn replace(sql: &mut Sql, from: &Position, to: &Position) -> Result<bool> {
    let upsert = "INSERT INTO positions (topic, part, next, epoch) VALUES ($1, $2, $3, $4) \
         ON CONFLICT (topic, part) DO UPDATE SET next = excluded.next, epoch = excluded.epoch \
         WHERE positions.next = $5 AND coalesce(positions.epoch, -1) = $6 RETURNING next";
    let params = params![&*to.topic, to.partition, to.next, to.epoch, from.next, from.epoch.unwrap_or(-1)];
    Ok(sql.value::<i64>(upsert, &params)?.is_some())
}

/// Stores each only where there is none yet.
pub fn begin(sql: &mut Sql, positions: &[Position]) -> Result<()> {
    upsert(sql, positions, "NOTHING")
}

pub fn advance(sql: &mut Sql, positions: &[Position]) -> Result<()> {
    // A consumer that has yet to notice a lost tail is further on, but in an earlier epoch.
    let forward = "UPDATE SET next = excluded.next, epoch = excluded.epoch \
         WHERE positions.next <= excluded.next AND coalesce(positions.epoch, -1) <= coalesce(excluded.epoch, -1)";
    upsert(sql, positions, forward)
}

fn upsert(sql: &mut Sql, positions: &[Position], on_conflict: &str) -> Result<()> {
    if positions.is_empty() {
        return Ok(());
    }
    let last_of_each: BTreeMap<_, _> = positions.iter().map(|at| ((&*at.topic, at.partition), at)).collect();
    let upsert = format!(
        "INSERT INTO positions (topic, part, next, epoch) {{values $1, $2, $3, $4}} ON CONFLICT (topic, part) DO {on_conflict}"
    );
    sql.bulk(&upsert, last_of_each.into_values().map(|at| params![&*at.topic, at.partition, at.next, at.epoch]))
}

//! The `past_one_offs` table: one-off times that were accounted for, and are no longer in any definition.

use downbeat_core::Time;

use crate::error::Result;
use crate::sql::{Sql, params};

pub struct PastOneOff {
    pub id: i64,
    pub name: String,
    pub at: Time,
    pub expires_at: Time,
}

pub fn insert(sql: &mut Sql, past: Vec<PastOneOff>) -> Result<()> {
    let rows = past.into_iter().map(|past| params![past.id, past.name, past.at, past.expires_at]);
    sql.bulk("INSERT INTO past_one_offs {values $1, $2, $3, $4}", rows)
}

/// Those of these names and times that are there.
pub fn among<'a>(sql: &mut Sql, wanted: impl Iterator<Item = (&'a str, Time)>) -> Result<Vec<(String, Time)>> {
    let select = "SELECT name, at FROM past_one_offs {and rows} WHERE name = $1 AND at = $2";
    sql.bulk_query(select, wanted.map(|(name, at)| params![name, at]), |row| Ok((row.get()?, row.get()?)))
}

/// Returns whether it deleted as many as `limit`.
pub fn delete_expired(sql: &mut Sql, now: Time, limit: usize) -> Result<bool> {
    let delete = "DELETE FROM past_one_offs WHERE id IN \
                  (SELECT id FROM past_one_offs WHERE expires_at < $1 ORDER BY expires_at LIMIT $2) RETURNING id";
    Ok(sql.column::<i64>(delete, &params![now, limit])?.len() == limit)
}

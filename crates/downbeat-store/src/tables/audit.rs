//! The `audit` table: who changed what.

use downbeat_core::Time;

use crate::error::Result;
use crate::sql::{Sql, params};

pub struct Entry {
    pub id: i64,
    pub actor: String,
    pub action: &'static str,
    pub subject: String,
    pub note: Option<String>,
}

pub fn insert(sql: &mut Sql, at: Time, entries: Vec<Entry>) -> Result<()> {
    let rows =
        entries.into_iter().map(|entry| params![entry.id, at, entry.actor, entry.action, entry.subject, entry.note]);
    sql.bulk("INSERT INTO audit {values $1, $2, $3, $4, $5, $6}", rows)
}

/// The newest id that has `count` newer ones, or 0.
pub fn id_beyond(sql: &mut Sql, count: usize) -> Result<i64> {
    super::id_beyond(sql, "audit", count)
}

/// Returns whether it deleted as many as `limit`.
pub fn delete_through(sql: &mut Sql, id: i64, limit: usize) -> Result<bool> {
    super::delete_oldest(sql, "audit", "id <= $1", id, limit)
}

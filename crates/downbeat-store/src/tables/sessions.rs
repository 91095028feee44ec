//! The `revoked_sessions` table: console sessions that were signed out.

use downbeat_core::Time;

use crate::error::Result;
use crate::sql::{Sql, params};

/// The id of the row that stands for all that were deleted: every session that expires by its time has ended.
const WATERMARK: i64 = 0;

/// `id` is positive.
pub fn revoke(sql: &mut Sql, id: i64, expires_at: Time) -> Result<()> {
    let upsert = "INSERT INTO revoked_sessions (id, expires_at) VALUES ($1, $2) ON CONFLICT (id) \
        DO UPDATE SET expires_at = excluded.expires_at WHERE revoked_sessions.expires_at < excluded.expires_at";
    sql.execute(upsert, &params![id, expires_at])
}

/// Latest first.
pub fn expiries(sql: &mut Sql) -> Result<Vec<Time>> {
    sql.column("SELECT expires_at FROM revoked_sessions WHERE id <> $1 ORDER BY expires_at DESC", &params![WATERMARK])
}

/// Ends every session that expires by `through`, and deletes their rows.
pub fn revoke_through(sql: &mut Sql, through: Time) -> Result<()> {
    revoke(sql, WATERMARK, through)?;
    sql.execute("DELETE FROM revoked_sessions WHERE id <> $1 AND expires_at <= $2", &params![WATERMARK, through])
}

pub(crate) fn is_revoked(sql: &mut Sql, id: i64, expires_at: Time) -> Result<bool> {
    let select = "SELECT id FROM revoked_sessions WHERE id IN ($1, $2) AND expires_at >= $3";
    Ok(sql.value::<i64>(select, &params![id, WATERMARK, expires_at])?.is_some())
}

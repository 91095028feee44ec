//! Signing a console session out.

use downbeat_core::Time;

use super::{Ledger, Mode};
use crate::error::Refusal;
use crate::query::WATERMARK;
use crate::sql::params;

/// Beyond this, the oldest sessions all end early, so that none which was signed out comes back.
const MOST_REVOKED: usize = 1000;

impl Ledger {
    /// `id` is positive.
    pub fn revoke_session(&mut self, id: i64, expires_at: Time) -> Result<(), Refusal> {
        self.write(Mode::Changing, |work, _| {
            let revoke = "INSERT INTO revoked_sessions (id, expires_at) VALUES ($1, $2) ON CONFLICT (id) \
                DO UPDATE SET expires_at = excluded.expires_at WHERE revoked_sessions.expires_at < excluded.expires_at";
            work.sql.execute(revoke, &params![id, expires_at])?;
            let newest_first = "SELECT expires_at FROM revoked_sessions WHERE id <> $1 ORDER BY expires_at DESC";
            let expiries: Vec<Time> = work.sql.column(newest_first, &params![WATERMARK])?;
            let is_dropped = |&(index, expiry): &(usize, Time)| index >= MOST_REVOKED || expiry < work.now;
            if let Some((_, through)) = expiries.into_iter().enumerate().find(is_dropped) {
                work.sql.execute(revoke, &params![WATERMARK, through])?;
                let delete = "DELETE FROM revoked_sessions WHERE id <> $1 AND expires_at <= $2";
                work.sql.execute(delete, &params![WATERMARK, through])?;
            }
            Ok(())
        })
    }
}

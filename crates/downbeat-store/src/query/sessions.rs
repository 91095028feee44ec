//! Whether a console session was signed out.

use downbeat_core::Time;

use super::Reader;
use crate::error::Result;
use crate::sql::params;

/// The id of the row that stands for all that were deleted: every session that expires by its time has ended.
pub(crate) const WATERMARK: i64 = 0;

impl Reader<'_> {
    pub fn is_session_revoked(&mut self, id: i64, expires_at: Time) -> Result<bool> {
        let select = "SELECT id FROM revoked_sessions WHERE id IN ($1, $2) AND expires_at >= $3";
        Ok(self.sql.value::<i64>(select, &params![id, WATERMARK, expires_at])?.is_some())
    }
}

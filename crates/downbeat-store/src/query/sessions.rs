//! Whether a console session was signed out.

use downbeat_core::Time;

use super::Reader;
use crate::error::Result;
use crate::tables::sessions;

impl Reader<'_> {
    pub fn is_session_revoked(&mut self, id: i64, expires_at: Time) -> Result<bool> {
        sessions::is_revoked(self.sql, id, expires_at)
    }
}

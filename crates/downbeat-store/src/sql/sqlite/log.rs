//! Keeps the write-ahead log short, in the writer's pauses where it has any.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use rusqlite::{Connection, Row};

use super::BUSY_TIMEOUT;
use crate::error::Result;

/// A commit stops to empty the log only on a node that has had no pause in which to do so.
const SETTINGS: &str = "PRAGMA wal_autocheckpoint = 14000; PRAGMA journal_size_limit = 67108864";
const PAGES_WORTH_EMPTYING: i64 = 2000;
/// Twice `journal_size_limit`, to which the log shrinks when it starts over.
const LONGEST: u64 = 128 << 20;
const CHECK_EVERY: Duration = Duration::from_secs(2);
/// Longer than the API's reads take. A backup outlasts it, and the log is left to grow until that is over.
const READERS_TIMEOUT: Duration = Duration::from_millis(250);

pub struct Log {
    path: PathBuf,
    checked_at: Instant,
}

impl Log {
    pub fn of(connection: &Connection) -> Result<Log> {
        connection.execute_batch(SETTINGS)?;
        Ok(Log { path: format!("{}-wal", connection.path().unwrap_or_default()).into(), checked_at: Instant::now() })
    }

    /// The log starts over only at a moment when nobody reads from it, and overlapping reads leave no such moment.
    pub fn bound(&mut self, connection: &Connection) -> Result<()> {
        if self.checked_at.elapsed() < CHECK_EVERY {
            return Ok(());
        }
        self.checked_at = Instant::now();
        if !self.path.metadata().is_ok_and(|log| log.len() > LONGEST) {
            return Ok(());
        }
        // A moment without readers is brief, and SQLite's own wait sleeps ever longer between tries.
        connection.busy_timeout(Duration::ZERO)?;
        let is_held_up = || connection.query_row("PRAGMA wal_checkpoint(RESTART)", [], |row| row.get(0));
        while is_held_up().unwrap_or(false) && self.checked_at.elapsed() < READERS_TIMEOUT {
            std::thread::sleep(Duration::from_millis(2));
        }
        Ok(connection.busy_timeout(BUSY_TIMEOUT)?)
    }
}

/// Moves its pages into the file, if there are many.
pub fn empty(connection: &Connection) -> Result<()> {
    let unmoved = |row: &Row| Ok(row.get::<_, i64>(1)? - row.get::<_, i64>(2)?);
    if connection.query_row("PRAGMA wal_checkpoint(NOOP)", [], unmoved)? >= PAGES_WORTH_EMPTYING {
        connection.query_row("PRAGMA wal_checkpoint(PASSIVE)", [], unmoved)?;
    }
    Ok(())
}

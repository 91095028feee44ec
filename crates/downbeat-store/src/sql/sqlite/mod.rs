//! SQLite: write-ahead logging, with an fsync at every commit.

mod log;
mod statements;

use std::path::Path;
use std::sync::Once;
use std::time::Duration;

use downbeat_core::Time;
use rusqlite::config::DbConfig;
use rusqlite::types::ValueRef;
use rusqlite::{Connection, ErrorCode, Statement, ffi};

use self::log::Log;
use self::statements::{ROWS_PER_INSERT, in_sqlite, reading_first, widened};
use super::{Cell, Dialect, Driver, EachRow, Param, Purpose, Row};
use crate::error::{Result, StoreError};
use crate::store::WallClock;

/// `fullfsync` matters on macOS, where a plain fsync stops at the drive's cache.
const SETTINGS: &str =
    "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA temp_store = MEMORY;";
const BUSY_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Sqlite {
    connection: Connection,
    log: Log,
    clock: WallClock,
}

impl Sqlite {
    pub fn open(path: &Path, cache_megabytes: u32, clock: WallClock) -> Result<Sqlite> {
        static CONFIGURED: Once = Once::new();
        // SAFETY: this option takes one int, and `Once` keeps every other use of SQLite here waiting until it is set.
        // It turns off memory statistics, which take a global lock for each allocation.
        CONFIGURED.call_once(|| _ = unsafe { ffi::sqlite3_config(ffi::SQLITE_CONFIG_MEMSTATUS, 0) });
        // As they stand, SQLite takes `:memory:` and names that start `file:` for something other than that file.
        let path = Path::new(".").join(path);
        create_private(&path);
        let connection = Connection::open(path)?;
        connection.busy_timeout(BUSY_TIMEOUT)?;
        // Otherwise a statement may be planned again each time a parameter changes.
        connection.set_db_config(DbConfig::SQLITE_DBCONFIG_ENABLE_QPSG, true)?;
        connection.set_prepared_statement_cache_capacity(128);
        connection.execute_batch(&format!("{SETTINGS} PRAGMA cache_size = -{};", cache_megabytes * 1024))?;
        Ok(Sqlite { log: Log::of(&connection)?, connection, clock })
    }

    fn run_for_each<'a>(
        &mut self,
        sql: &str,
        rows: impl Iterator<Item = &'a [Param<'a>]>,
        each: Option<EachRow>,
    ) -> Result<()> {
        let mut ignore = |_: &mut Row| Ok(());
        let each = each.map_or(&mut ignore as EachRow, |each| each);
        let prepare = |sql: &str| self.connection.prepare_cached(&in_sqlite(sql));
        let mut statement = prepare(sql)?;
        let mut reading = reading_first(sql).map(|select| prepare(&select)).transpose()?;
        for params in rows {
            let finds_a_row = reading.as_mut().map_or(Ok(true), |select| step_through(select, params, each))?;
            if finds_a_row {
                step_through(&mut statement, params, each)?;
            }
        }
        Ok(())
    }
}

/// A store holds events and a signing key, and SQLite would let every user read it. Its side files follow its mode.
fn create_private(path: &Path) {
    let mut options = std::fs::File::options();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    // Either it exists already, or SQLite reports the same fault next.
    let _ = options.write(true).create_new(true).open(path);
}

/// Returns whether there were any results.
fn step_through(statement: &mut Statement, params: &[Param], each: EachRow) -> Result<bool> {
    for (index, param) in params.iter().enumerate().take(statement.parameter_count()) {
        statement.raw_bind_parameter(index + 1, value(param))?;
    }
    let (mut results, mut any) = (statement.raw_query(), false);
    while let Some(result) = results.next()? {
        each(&mut Row::new(&|index| cell(result.get_ref(index)?)))?;
        any = true;
    }
    Ok(any)
}

impl Driver for Sqlite {
    fn dialect(&self) -> Dialect {
        Dialect::Sqlite
    }

    fn now(&mut self) -> Result<Time> {
        Ok((self.clock)())
    }

    fn begin(&mut self, purpose: Purpose) -> Result<Time> {
        if purpose == Purpose::Write {
            self.log.bound(&self.connection)?;
        }
        self.script(if purpose == Purpose::Snapshot { "BEGIN" } else { "BEGIN IMMEDIATE" })?;
        self.now()
    }

    fn script(&mut self, sql: &str) -> Result<()> {
        Ok(self.connection.execute_batch(sql)?)
    }

    fn checkpoint(&mut self) -> Result<()> {
        log::empty(&self.connection)
    }

    fn run(&mut self, sql: &str, params: &[Param], each: Option<EachRow>) -> Result<()> {
        self.run_for_each(sql, [params].into_iter(), each)
    }

    fn run_bulk(&mut self, sql: &str, width: usize, params: &[Param], each: Option<EachRow>) -> Result<()> {
        let Some(widened) = (params.len() >= width * ROWS_PER_INSERT).then(|| widened(sql, width)).flatten() else {
            return self.run_for_each(sql, params.chunks(width), each);
        };
        let mut together = params.chunks_exact(width * ROWS_PER_INSERT);
        self.run_for_each(&widened, &mut together, None)?;
        self.run_for_each(sql, together.remainder().chunks(width), each)
    }
}

fn value<'a>(param: &'a Param) -> ValueRef<'a> {
    match param {
        Param::Int(Some(number)) => ValueRef::Integer(*number),
        Param::Text(Some(text)) => ValueRef::Text(text.as_bytes()),
        Param::Bytes(Some(bytes)) => ValueRef::Blob(bytes),
        _ => ValueRef::Null,
    }
}

fn cell(value: ValueRef) -> Result<Cell> {
    Ok(match value {
        ValueRef::Null => Cell::Null,
        ValueRef::Integer(number) => Cell::Int(number),
        ValueRef::Text(bytes) => str::from_utf8(bytes).map_or(Cell::Bytes(bytes), Cell::Text),
        ValueRef::Blob(bytes) => Cell::Bytes(bytes),
        ValueRef::Real(_) => return Err(StoreError::Damaged("a column holds a fraction".into())),
    })
}

impl From<rusqlite::Error> for StoreError {
    fn from(error: rusqlite::Error) -> StoreError {
        match error.sqlite_error_code() {
            Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase) => {
                StoreError::Damaged(format!("{error}; restore it from a backup"))
            }
            Some(ErrorCode::DiskFull | ErrorCode::SystemIoFailure) => {
                StoreError::Unavailable(format!("{error}; check its disk's free space and any limit on a file's size"))
            }
            Some(ErrorCode::ConstraintViolation) => StoreError::Contended(error.to_string()),
            _ => StoreError::Unavailable(error.to_string()),
        }
    }
}

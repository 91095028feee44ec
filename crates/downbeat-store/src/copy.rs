//! A whole store, copied as of one moment: to a backup file, or from SQLite to PostgreSQL.

use std::path::Path;
use std::time::Duration;

use crate::error::{Result, StoreError};
use crate::migrations;
use crate::sql::{Cell, Dialect, Param, Purpose, Sql, params};
use crate::store::{Address, Location, WallClock};
use crate::tables::rows_within;

const ROWS_PER_PAGE: usize = 2000;
/// A row can have megabytes, and PostgreSQL takes no statement over a gigabyte.
const BYTES_PER_PAGE: usize = 8 << 20;
const CACHE_MEGABYTES: u32 = 64;
const TIMEOUT: Duration = Duration::from_secs(30);

/// Each table that outlives its nodes, and how many of its first columns make its primary key.
const TABLES: [(&str, usize); 23] = [
    ("settings", 1),
    ("serials", 1),
    ("tallies", 1),
    ("inbox", 1),
    ("jobs", 1),
    ("apply_pages", 2),
    ("apply_overrides", 1),
    ("names", 1),
    ("exclusions", 2),
    ("schedules", 1),
    ("revisions", 1),
    ("calendars", 1),
    ("runs", 1),
    ("steps", 2),
    ("waiting", 1),
    ("kept_starts", 2),
    ("past_one_offs", 1),
    ("deleted_served", 1),
    ("journal", 1),
    ("set_aside", 1),
    ("positions", 2),
    ("audit", 1),
    ("revoked_sessions", 1),
];

/// Writes either kind of store, in use or not, to a new SQLite file. The file appears only once it is whole.
pub fn backup<'a>(from: impl Into<Address<'a>>, to: &Path, clock: WallClock) -> Result<u64> {
    let unusable = |cause: String| StoreError::Unusable(format!("the backup {} {cause}", to.display()));
    if to.exists() {
        return Err(unusable("already exists; choose a new name".into()));
    }
    let unwritable = |error: std::io::Error| unusable(format!("cannot be written: {error}"));
    let parent = to.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let folder = tempfile::tempdir_in(parent).map_err(unwritable)?;
    let partial = folder.path().join("partial.db");
    let source = open_source(&Location::parse(from.into(), clock.clone())?)?;
    let copy = Location::File(partial.clone(), clock.clone());
    let rows = copy_between(source, copy.clone(), clock)?;
    connect(&copy)?.execute("UPDATE settings SET is_backup = 1", &[])?;
    // Closing moves the rows from the log into the file. If the disk fills then, SQLite keeps the log and says nothing.
    if partial.with_extension("db-wal").exists() {
        return Err(unusable("could not be finished; the disk needs room for twice the store's size".into()));
    }
    std::fs::rename(partial, to).map_err(unwritable)?;
    // The new name survives a power cut only once its folder is synced. Like SQLite, this allows for one that cannot be.
    let _ = std::fs::File::open(parent).and_then(|parent| parent.sync_all());
    Ok(rows)
}

/// Moves a store into an empty one, and returns the number of rows. Neither may have a node running on it.
pub fn copy<'a>(from: impl Into<Address<'a>>, to: impl Into<Address<'a>>, clock: WallClock) -> Result<u64> {
    let (mut from, mut to): (Address, Address) = (from.into(), to.into());
    // One schema is given for both, and between a file and PostgreSQL it is the latter's.
    match (from.is_postgres(), to.is_postgres()) {
        (false, true) => from.schema = None,
        (true, false) => to.schema = None,
        _ => {}
    }
    let (from, to) = (Location::parse(from, clock.clone())?, Location::parse(to, clock.clone())?);
    let _exclusive = (from.lock()?, to.lock()?);
    let mut source = open_source(&from)?;
    refuse_live_nodes(&mut source, "source")?;
    // Asked before it is migrated, which would stop an older release's nodes.
    if let Some(mut target) = migrations::find(&to, connect)? {
        refuse_live_nodes(&mut target, "destination")?;
        refuse_filled(&mut target)?;
    }
    copy_between(source, to, clock)
}

fn connect(location: &Location) -> Result<Sql> {
    location.connect(CACHE_MEGABYTES, TIMEOUT)
}

fn open_source(location: &Location) -> Result<Sql> {
    let missing = || match location {
        Location::File(path, _) => format!("there is no store at {}", path.display()),
        Location::Server(_) => "there is no store in the source's schema; give the --store-schema of its nodes".into(),
    };
    migrations::find(location, connect)?.ok_or_else(|| StoreError::Unusable(missing()))
}

fn refuse_filled(target: &mut Sql) -> Result<()> {
    if target.value::<i64>("SELECT last FROM serials", &[])? == Some(0) {
        return Ok(());
    }
    Err(StoreError::Unusable("the destination is not empty; give an empty database or a new file".into()))
}

fn refuse_live_nodes(sql: &mut Sql, role: &str) -> Result<()> {
    if sql.dialect() == Dialect::Sqlite {
        return Ok(());
    }
    let now = sql.0.now()?;
    match sql.value::<String>("SELECT name FROM nodes WHERE expires_at > $1", &params![now])? {
        Some(node) => {
            Err(StoreError::Unusable(format!("the node {node:?} is running on the {role}; stop every node first")))
        }
        None => Ok(()),
    }
}

fn copy_between(mut source: Sql, mut to: Location, clock: WallClock) -> Result<u64> {
    // A file from an older release is migrated in a copy, so that it stays of use to that release.
    if source.dialect() == Dialect::Sqlite && migrations::version(&mut source)? < migrations::FORMAT {
        let folder =
            tempfile::tempdir().map_err(|error| StoreError::Unusable(format!("no temporary folder: {error}")))?;
        let path = folder.path().join("migrated.db");
        source.execute("VACUUM INTO $1", &params![&*path.to_string_lossy()])?;
        return copy_between(migrations::migrate(&mut Location::File(path, clock.clone()), connect)?, to, clock);
    }
    let mut target = migrations::migrate(&mut to, connect)?;
    source.transaction(Purpose::Snapshot, |source, _| {
        if migrations::version(source)? != migrations::version(&mut target)? {
            return Err(StoreError::Unusable(
                "the source is from an older release; copy it with that release, or upgrade its nodes first".into(),
            ));
        }
        target.transaction(Purpose::Maintenance, |target, _| {
            refuse_filled(target)?;
            TABLES.iter().map(|&(table, key_width)| copy_table(source, target, table, key_width)).sum()
        })
    })
}

fn copy_table(source: &mut Sql, target: &mut Sql, table: &str, key_width: usize) -> Result<u64> {
    let describe = match target.dialect() {
        Dialect::Sqlite => "SELECT name, lower(type) FROM pragma_table_info($1) ORDER BY cid",
        Dialect::Postgres => {
            "SELECT attname::text, atttypid::regtype::text FROM pg_attribute \
             WHERE attrelid = $1::regclass AND attnum > 0 AND NOT attisdropped ORDER BY attnum"
        }
    };
    let columns = target.query(describe, &params![table], |row| Ok((row.get::<String>()?, row.get::<String>()?)))?;
    let names = |count: usize| columns[..count].iter().map(|(name, _)| &**name).collect::<Vec<_>>().join(", ");
    let placeholders = |count: usize| (1..=count).map(|n| format!("${n}")).collect::<Vec<_>>().join(", ");
    let (width, all, key) = (columns.len(), names(columns.len()), names(key_width));
    let strings = columns.iter().filter(|(_, kind)| matches!(&**kind, "text" | "blob" | "bytea"));
    let size = strings.fold("0".to_owned(), |sum, (name, _)| format!("{sum} + coalesce(octet_length({name}), 0)"));
    target.execute(&format!("DELETE FROM {table}"), &[])?;
    let (mut last_key, mut copied) = (Vec::new(), 0);
    loop {
        let after =
            if last_key.is_empty() { String::new() } else { format!("WHERE ({key}) > ({})", placeholders(key_width)) };
        let select =
            |what: &str, rows: usize| format!("SELECT {what} FROM {table} {after} ORDER BY {key} LIMIT {rows}");
        let rows = rows_within(source.column(&select(&size, ROWS_PER_PAGE), &last_key)?, BYTES_PER_PAGE);
        let page = source.query(&select(&all, rows), &last_key, |row| {
            columns.iter().map(|(_, kind)| Ok(owned(row.cell()?, kind))).collect::<Result<Vec<_>>>()
        })?;
        let Some(last) = page.last() else { return Ok(copied) };
        last_key = last[..key_width].to_vec();
        copied += page.len() as u64;
        let insert = format!("INSERT INTO {table} ({all}) {{values {}}}", placeholders(width));
        target.0.run_bulk(&insert, width, &page.concat(), None)?;
    }
}

fn owned(cell: Cell, column_type: &str) -> Param<'static> {
    match (cell, column_type) {
        (Cell::Int(number), _) => number.into(),
        (Cell::Text(text), _) => text.to_owned().into(),
        (Cell::Bytes(bytes), _) => bytes.to_vec().into(),
        (Cell::Null, "text") => Param::Text(None),
        (Cell::Null, "blob" | "bytea") => Param::Bytes(None),
        (Cell::Null, _) => Param::Int(None),
    }
}

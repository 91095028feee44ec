//! Opening a store, and its connections.

use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use downbeat_core::Time;
use parking_lot::{Condvar, Mutex};

use crate::catalog::Catalog;
use crate::error::{Result, StoreError};
use crate::migrations;
use crate::query::{Directory, Reader};
use crate::sql::postgres::{Postgres, Schema, Server};
use crate::sql::sqlite::Sqlite;
use crate::sql::{Driver, Sql};

const READERS: usize = 6;
const READER_CACHE_MEGABYTES: u32 = 4;
const WRITER_CACHE_MEGABYTES: u32 = 64;
/// Longer than a write's own statement time-out, so that a slow server gets to say so itself.
const TIMEOUT: Duration = Duration::from_secs(10);

/// What SQLite, which has no clock worth asking, takes for the database's.
pub type WallClock = Arc<dyn Fn() -> Time + Send + Sync>;

/// A store as an operator names it.
#[derive(Clone, Copy)]
pub struct Address<'a> {
    /// A file's path, or a `postgres://` URL.
    pub location: &'a str,
    pub schema: Option<&'a str>,
}

impl Address<'_> {
    pub(crate) fn is_postgres(&self) -> bool {
        matches!(self.location.split_once("://"), Some(("postgres" | "postgresql", _)))
    }
}

impl<'a> From<&'a String> for Address<'a> {
    fn from(location: &'a String) -> Address<'a> {
        Address { location, schema: None }
    }
}

impl<'a> From<(&'a str, Option<&'a str>)> for Address<'a> {
    fn from((location, schema): (&'a str, Option<&'a str>)) -> Address<'a> {
        Address { location, schema }
    }
}

#[derive(Clone)]
pub(crate) enum Location {
    File(PathBuf, WallClock),
    Server(Box<Server>),
}

/// A handle on an open store, with a pool of connections for reading.
#[derive(Clone)]
pub struct Store(Arc<Shared>);

struct Shared {
    location: Location,
    id: String,
    secret: [u8; 32],
    catalog: Catalog,
    directory: Mutex<Directory>,
    readers: Mutex<Vec<Option<Sql>>>,
    reader_returned: Condvar,
    /// Held for as long as this process is the only one that may use the file.
    exclusive: Option<File>,
}

impl Location {
    pub(crate) fn parse(address: Address, clock: WallClock) -> Result<Location> {
        let Address { location: text, schema } = address;
        if address.is_postgres() {
            return Ok(Location::Server(Box::new(Server::parse(text, schema.map(Schema::parse).transpose()?)?)));
        }
        match text.split_once("://") {
            Some((scheme, _)) => Err(StoreError::Unusable(format!(
                "a store is a file's path or a postgres:// URL, and {scheme}:// is neither"
            ))),
            // Taken for a path, these would put a password in messages and in a file's name.
            None if text.starts_with("postgres:") || text.starts_with("postgresql:") || text.contains("password=") => {
                Err(StoreError::Unusable("write a PostgreSQL store as postgres://USER:PASSWORD@HOST/DATABASE".into()))
            }
            None if schema.is_some() => Err(StoreError::Unusable(format!(
                "--store-schema is for PostgreSQL, and the store {text} is a SQLite file; leave it out"
            ))),
            None => Ok(Location::File(text.into(), clock)),
        }
    }

    /// Makes this process the only one that may write to a file, for as long as it keeps the result.
    pub(crate) fn lock(&self) -> Result<Option<File>> {
        if let Location::File(path, _) = self { lock_beside(path).map(Some) } else { Ok(None) }
    }

    pub(crate) fn connect(&self, cache_megabytes: u32, timeout: Duration) -> Result<Sql> {
        let driver: Box<dyn Driver> = match self {
            Location::File(path, clock) => Box::new(Sqlite::open(path, cache_megabytes, clock.clone())?),
            Location::Server(server) => Box::new(Postgres::new((**server).clone(), timeout)),
        };
        Ok(Sql(driver))
    }
}

impl Store {
    /// Opens a file or a `postgres://` URL, and creates or migrates the schema. A file serves one process at a time.
    pub fn open(location: &str, schema: Option<&str>, clock: WallClock) -> Result<Store> {
        let location = Location::parse(Address { location, schema }, clock)?;
        let exclusive = location.lock()?;
        Store::open_at(location, exclusive)
    }

    /// Opens a file that several nodes in this process share as they would PostgreSQL, but on a clock that can be
    /// moved. This is how a cluster is simulated.
    pub fn open_shared(path: &Path, clock: WallClock) -> Result<Store> {
        Store::open_at(Location::File(path.into(), clock), None)
    }

    fn open_at(mut location: Location, exclusive: Option<File>) -> Result<Store> {
        let mut sql = migrations::migrate(&mut location, |location| location.connect(READER_CACHE_MEGABYTES, TIMEOUT))?;
        let settings =
            sql.first("SELECT store_id, secret FROM settings", &[], |row| Ok((row.get()?, row.get::<Vec<u8>>()?)))?;
        let settings = settings.and_then(|(id, secret)| Some((id, secret.try_into().ok()?)));
        let (id, secret) = settings.ok_or_else(|| StoreError::Damaged("its settings are missing".into()))?;
        let readers = Mutex::new((1..READERS).map(|_| None).chain([Some(sql)]).collect());
        Ok(Store(Arc::new(Shared {
            location,
            id,
            secret,
            catalog: Catalog::default(),
            directory: Mutex::default(),
            readers,
            reader_returned: Condvar::new(),
            exclusive,
        })))
    }

    /// Tells this store from every other, but not from its own backups.
    pub fn id(&self) -> &str {
        &self.0.id
    }

    /// A key that all nodes share, for tokens that one gives out and another checks.
    pub fn secret(&self) -> &[u8; 32] {
        &self.0.secret
    }

    /// Whether this process is the only node there can be.
    pub fn is_exclusive(&self) -> bool {
        self.0.exclusive.is_some()
    }

    pub fn kind(&self) -> &'static str {
        match self.0.location {
            Location::File(..) => "sqlite",
            Location::Server(_) => "postgres",
        }
    }

    /// Reads on a pooled connection, blocking until one is free.
    pub fn read<T, E: From<StoreError>>(&self, read: impl FnOnce(&mut Reader) -> Result<T, E>) -> Result<T, E> {
        let mut readers = self.0.readers.lock();
        if self.0.reader_returned.wait_while_for(&mut readers, |readers| readers.is_empty(), TIMEOUT).timed_out() {
            return Err(StoreError::Unavailable("every connection for reading is in use".into()).into());
        }
        let mut borrowed = Borrowed { sql: readers.pop().flatten(), pool: &self.0 };
        drop(readers);
        let sql = match &mut borrowed.sql {
            Some(sql) => sql,
            empty => empty.insert(self.0.location.connect(READER_CACHE_MEGABYTES, TIMEOUT)?),
        };
        read(&mut Reader { sql, catalog: self.catalog(), directory: &self.0.directory })
    }

    /// Nothing for a file.
    pub(crate) fn schema(&self) -> Option<&Schema> {
        if let Location::Server(server) = &self.0.location { server.schema.as_ref() } else { None }
    }

    pub fn catalog(&self) -> &Catalog {
        &self.0.catalog
    }

    /// A connection for one thread to keep.
    pub fn reader(&self) -> Result<Sql> {
        self.connect(TIMEOUT)
    }

    /// The same, with a larger cache.
    pub fn writer(&self) -> Result<Sql> {
        self.0.location.connect(WRITER_CACHE_MEGABYTES, TIMEOUT)
    }

    pub(crate) fn connect(&self, timeout: Duration) -> Result<Sql> {
        self.0.location.connect(READER_CACHE_MEGABYTES, timeout)
    }
}

/// Goes back to the pool even if the read panics.
struct Borrowed<'a> {
    sql: Option<Sql>,
    pool: &'a Shared,
}

impl Drop for Borrowed<'_> {
    fn drop(&mut self) {
        self.pool.readers.lock().push(self.sql.take());
        self.pool.reader_returned.notify_one();
    }
}

/// The lock has a file of its own, since closing any handle on the database would drop SQLite's locks.
fn lock_beside(path: &Path) -> Result<File> {
    let unusable = |cause: String| StoreError::Unusable(format!("the store {} {cause}", path.display()));
    let mut name = path.canonicalize().unwrap_or_else(|_| path.into()).into_os_string();
    name.push("-lock");
    let file = File::create(name).map_err(|error| unusable(format!("cannot be opened: {error}")))?;
    match file.try_lock() {
        Ok(()) => Ok(file),
        Err(TryLockError::WouldBlock) => Err(unusable(
            "is in use by another Downbeat process; stop that one, or use PostgreSQL for several nodes".into(),
        )),
        Err(TryLockError::Error(error)) => Err(unusable(format!("cannot be locked: {error}"))),
    }
}

//! An empty store of either kind, whose clock the test sets.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::SeqCst};

use downbeat_core::Time;
use downbeat_store::{Store, WallClock};
use tempfile::TempDir;
use tokio::runtime::Runtime;
use tokio_postgres::{Client, NoTls, SimpleQueryMessage};

/// Replaces this database's clock with one that reads a sequence, which no transaction rolls back.
const MOVABLE_CLOCK: &str = "CREATE SEQUENCE public.test_clock MINVALUE 0;
    ALTER FUNCTION pg_catalog.clock_timestamp() RENAME TO true_clock_timestamp;
    CREATE FUNCTION pg_catalog.clock_timestamp() RETURNS timestamptz LANGUAGE sql
    AS $$ SELECT 'epoch'::timestamptz + last_value * interval '1 millisecond' FROM public.test_clock $$";

pub struct Database {
    pub location: String,
    now: Arc<AtomicI64>,
    backend: Backend,
}

enum Backend {
    Sqlite(#[expect(dead_code, reason = "it deletes the folder when dropped")] TempDir),
    Postgres(Box<Runtime>, Client),
}

fn connect(runtime: &Runtime, url: &str) -> Client {
    let (client, connection) = runtime.block_on(tokio_postgres::connect(url, NoTls)).unwrap();
    runtime.spawn(connection);
    client
}

impl Database {
    pub fn sqlite() -> Database {
        // These tests are about logic. In memory, their many thousands of commits cost no disk time.
        let folder = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap();
        let location = folder.path().join("store.db").display().to_string();
        Database { location, now: Arc::default(), backend: Backend::Sqlite(folder) }
    }

    pub fn postgres() -> Database {
        let admin_url = std::env::var("DOWNBEAT_TEST_POSTGRES").expect("DOWNBEAT_TEST_POSTGRES names a server");
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let (admin, name) = (connect(&runtime, &admin_url), format!("suite_{:x}", rand::random::<u64>()));
        runtime.block_on(admin.batch_execute(&format!("CREATE DATABASE {name}"))).unwrap();
        let location = format!("{}/{name}", admin_url.rsplit_once('/').unwrap().0);
        let client = connect(&runtime, &location);
        runtime
            .block_on(client.batch_execute(&format!("{MOVABLE_CLOCK}; SET search_path = downbeat, public")))
            .unwrap();
        Database { location, now: Arc::default(), backend: Backend::Postgres(Box::new(runtime), client) }
    }

    pub fn now(&self) -> Time {
        Time::from_millis(self.now.load(SeqCst))
    }

    pub fn set_time(&self, time: Time) {
        self.now.store(time.millis(), SeqCst);
        if let Backend::Postgres(..) = self.backend {
            self.sql(&format!("SELECT setval('test_clock', {})", time.millis()));
        }
    }

    pub fn clock(&self) -> WallClock {
        let now = self.now.clone();
        Arc::new(move || Time::from_millis(now.load(SeqCst)))
    }

    /// As one of several nodes would.
    pub fn open(&self) -> Store {
        match self.backend {
            Backend::Sqlite(_) => Store::open_shared(self.location.as_ref(), self.clock()).unwrap(),
            Backend::Postgres(..) => Store::open(&self.location, None, self.clock()).unwrap(),
        }
    }

    /// The first column of each row, which must be an integer.
    pub fn sql(&self, sql: &str) -> Vec<i64> {
        match &self.backend {
            Backend::Sqlite(_) => {
                let connection = rusqlite::Connection::open(&self.location).unwrap();
                let mut statement = connection.prepare(sql).unwrap();
                statement.query_map([], |row| row.get(0)).unwrap().map(Result::unwrap).collect()
            }
            Backend::Postgres(runtime, client) => {
                let number = |reply| match reply {
                    SimpleQueryMessage::Row(row) => Some(row.get(0).unwrap().parse::<i64>().unwrap()),
                    _ => None,
                };
                runtime.block_on(client.simple_query(sql)).unwrap().into_iter().filter_map(number).collect()
            }
        }
    }

    pub fn count(&self, table: &str) -> i64 {
        self.sql(&format!("SELECT count(*) FROM {table}"))[0]
    }
}

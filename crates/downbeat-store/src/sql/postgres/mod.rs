//! PostgreSQL, with nothing kept in the session, not even a prepared statement, so that PgBouncer can stand between.

mod schema;
mod server;
mod statement;

use std::time::Duration;

use downbeat_core::Time;
use downbeat_core::invalid::causes;
use futures::future::{join, join_all, join3};
use tokio::runtime::Runtime;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::Type;
use tokio_postgres::{Client, SimpleQueryMessage, SimpleQueryRow};

pub use self::schema::Schema;
pub use self::server::Server;
use self::statement::Statement;
use super::{Cell, Dialect, Driver, EachRow, FailedCommit, Param, Purpose, Row};
use crate::error::{Result, StoreError};
use crate::migrations;

const CLOCK: &str = "SELECT floor(extract(epoch FROM clock_timestamp()) * 1000)::bigint";
/// Commits wait for the disk even where the server's default says otherwise.
const DURABLE: &str =
    "CASE WHEN current_setting('synchronous_commit') = 'off' THEN set_config('synchronous_commit', 'on', true) END";
/// A frozen node's locks are gone before its lease is. Writes find their rows by key, whatever the statistics say.
const WRITE_SETTINGS: &str = "SET LOCAL statement_timeout = '8s'; SET LOCAL lock_timeout = '3s';
    SET LOCAL idle_in_transaction_session_timeout = '3s'; SET LOCAL jit = off;
    SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off;
    SET LOCAL enable_hashjoin = off; SET LOCAL enable_mergejoin = off";
/// For the transaction around a statement that is in no other.
const STATEMENT_SETTINGS: &str = "SET LOCAL idle_in_transaction_session_timeout = '3s'";
/// Every write reads this. A migration locks its table, so no write can commit to a format that it has not seen.
const FORMAT: &str = "(SELECT max(version) FROM downbeat_schema)";
/// No time-out covers a server that is waiting to receive the rest of a statement, or to send the rest of a reply.
/// This ends the writes that have been in that state for `$1` milliseconds, and that hold the advisory lock `$2`.
pub const END_STALLED: &str = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE datname = current_database() AND usename = session_user
    AND backend_xid IS NOT NULL AND state = 'active' AND wait_event IN ('ClientRead', 'ClientWrite')
    AND state_change < now() - $1 * interval '1 millisecond' AND pid IN (SELECT pid FROM pg_locks
        WHERE locktype = 'advisory' AND objsubid = 1 AND granted AND (classid::bigint << 32 | objid::bigint) = $2)";
/// A server's own limits on time would cut a long copy or migration short. Not every version has all of them.
const NO_TIME_LIMITS: &str = "SELECT set_config(name, '0', true) FROM pg_settings
    WHERE name IN ('statement_timeout', 'lock_timeout', 'idle_in_transaction_session_timeout', 'transaction_timeout')";
/// A small write whose result nobody reads goes out with the next statement, which saves its round trip.
const MOST_DEFERRED: usize = 16;
const LARGEST_DEFERRED: usize = 256 << 10;
const MAINTENANCE_TIMEOUT: Duration = Duration::from_secs(24 * 3600);

type Reply<T> = Result<T, tokio_postgres::Error>;

/// A connection that is made again, between transactions, once it has broken.
pub struct Postgres {
    server: Server,
    /// What ties each transaction to the store's schema.
    binding: String,
    /// How long a silent server is waited for.
    timeout: Duration,
    transaction: Option<Purpose>,
    deferred: Vec<Statement<'static>>,
    session: Option<Session>,
}

struct Session {
    client: Client,
    runtime: Option<Runtime>,
}

impl Drop for Session {
    fn drop(&mut self) {
        // Unlike a plain drop, this is allowed on an async thread.
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

impl Postgres {
    pub fn new(server: Server, timeout: Duration) -> Postgres {
        let bind = |schema: &Schema| {
            format!("{}; SELECT pg_advisory_xact_lock_shared({})", schema.enter(), schema.transaction_lock())
        };
        let binding = server.schema.as_ref().map(bind).unwrap_or_default();
        Postgres { server, binding, timeout, transaction: None, deferred: Vec::new(), session: None }
    }

    fn connect(&self) -> Result<Session> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let runtime = runtime.map_err(|error| StoreError::Unavailable(error.to_string()))?;
        let mut config = self.server.config.clone();
        // A host that is gone must leave time for the next.
        if let (hosts @ 2.., None) = (config.get_hosts().len(), config.get_connect_timeout()) {
            config.connect_timeout(self.timeout / hosts as u32);
        }
        let (client, connection) = wait(&runtime, self.timeout, config.connect(self.server.tls.clone()))?;
        runtime.spawn(connection);
        Ok(Session { client, runtime: Some(runtime) })
    }

    fn call<T>(&mut self, request: impl AsyncFn(&Client) -> Reply<T>) -> Result<T> {
        if let Some(Session { client, runtime: Some(runtime) }) =
            self.session.as_ref().filter(|_| self.transaction.is_none())
        {
            // One turn polls the socket, and in the next the connection reads that the server closed it while idle.
            runtime.block_on(async {
                tokio::task::yield_now().await;
                tokio::task::yield_now().await;
            });
            if client.is_closed() {
                self.session = None;
            }
        }
        if self.session.is_none() && self.transaction.is_none() {
            self.session = Some(self.connect()?);
        }
        let Some(Session { client, runtime: Some(runtime) }) = &self.session else {
            return Err(StoreError::Unavailable("the connection broke during a transaction".into()));
        };
        let timeout = if self.transaction.is_none_or(|purpose| purpose == Purpose::Write) {
            self.timeout
        } else {
            MAINTENANCE_TIMEOUT
        };
        let result = wait(runtime, timeout, request(client));
        if matches!(result, Err(StoreError::Unavailable(_))) {
            self.session = None;
        }
        result
    }

    /// Runs statements in one round trip, and returns the last row.
    fn last_row(&mut self, sql: &str) -> Result<Option<SimpleQueryRow>> {
        let replies = self.after_deferred(async |client| client.simple_query(sql).await)?;
        Ok(last_of(replies))
    }

    /// The statements that open a transaction.
    fn opening(&self, purpose: Purpose) -> String {
        let (settings, format) =
            if purpose == Purpose::Write { (WRITE_SETTINGS, FORMAT) } else { (NO_TIME_LIMITS, "NULL") };
        let isolation = if purpose == Purpose::Snapshot { "REPEATABLE READ READ ONLY" } else { "READ COMMITTED" };
        format!("BEGIN ISOLATION LEVEL {isolation}; {settings}; {}; {CLOCK}, {format}, {DURABLE}", self.binding)
    }

    /// `row` is the last that [`Postgres::opening`] gave.
    fn opened(&mut self, purpose: Purpose, row: Option<SimpleQueryRow>) -> Result<Time> {
        self.transaction = Some(purpose);
        if let Some(version) = row.as_ref().and_then(|row| row.get(1)?.parse().ok()) {
            // To a client this node is unavailable, and one of the newer release will serve it.
            migrations::known(version).map_err(|newer| StoreError::Unavailable(newer.to_string()))?;
        }
        time_in(row.as_ref())
    }

    /// Sends a statement with a transaction of its own around it, which names the schema, all in one round trip.
    fn alone(&mut self, statement: &Statement) -> Result<Vec<tokio_postgres::Row>> {
        let begin = format!("BEGIN ISOLATION LEVEL READ COMMITTED; {STATEMENT_SETTINGS}; {}", self.binding);
        self.call(async |client| {
            let (begun, rows, ended) =
                join3(client.batch_execute(&begin), statement.send(client), client.batch_execute("END")).await;
            begun.and(rows).and_then(|rows| ended.map(|()| rows))
        })
    }

    /// Sends `request` behind the statements that were put off, without waiting for their replies in between.
    /// If one of those fails, so does the transaction, and its error is the one given.
    /// The error is not in doubt if the server refused a deferred statement, since even a COMMIT then rolls back.
    fn after_deferred<T>(&mut self, request: impl AsyncFn(&Client) -> Reply<T>) -> Result<T, FailedCommit> {
        let (deferred, was_refused) = (std::mem::take(&mut self.deferred), std::cell::Cell::new(false));
        let result = self.call(async |client| {
            let (earlier, reply) = behind(client, &deferred, request(client)).await;
            was_refused.set(earlier.as_ref().is_err_and(|error| error.as_db_error().is_some()));
            earlier.and(reply)
        });
        result.map_err(|error| FailedCommit { error, in_doubt: !was_refused.get() })
    }

    fn query(&mut self, statement: Statement, each: Option<EachRow>) -> Result<()> {
        if each.is_none() && self.transaction == Some(Purpose::Write) && self.has_room_for(&statement) {
            self.deferred.push(statement.into_owned());
            return Ok(());
        }
        let rows = match self.transaction {
            Some(_) => self.after_deferred(async |client| statement.send(client).await)?,
            None => self.alone(&statement)?,
        };
        each.map_or(Ok(()), |each| read_rows(&rows, each))
    }

    fn has_room_for(&self, statement: &Statement) -> bool {
        self.deferred.len() < MOST_DEFERRED && statement.size() <= LARGEST_DEFERRED
    }
}

impl Driver for Postgres {
    fn dialect(&self) -> Dialect {
        Dialect::Postgres
    }

    fn now(&mut self) -> Result<Time> {
        time_in(self.last_row(CLOCK)?.as_ref())
    }

    fn begin(&mut self, purpose: Purpose) -> Result<Time> {
        let row = self.last_row(&self.opening(purpose))?;
        self.opened(purpose, row)
    }

    fn begin_with(&mut self, sql: &str, params: &[Param], each: EachRow) -> Result<Time> {
        let (opening, statement) = (self.opening(Purpose::Write), Statement::single(sql, params));
        let (replies, rows) = self.call(async |client| {
            let (replies, rows) = join(client.simple_query(&opening), statement.send(client)).await;
            Ok((replies?, rows))
        })?;
        let now = self.opened(Purpose::Write, last_of(replies))?;
        read_rows(&rows?, each).map(|()| now)
    }

    fn script(&mut self, sql: &str) -> Result<()> {
        Ok(self.after_deferred(async |client| client.batch_execute(sql).await)?)
    }

    fn commit(&mut self) -> Result<(), FailedCommit> {
        let result = self.after_deferred(async |client| client.batch_execute("COMMIT").await);
        self.transaction = None;
        result
    }

    fn roll_back(&mut self) {
        self.deferred.clear();
        if self.session.is_some() {
            let _ = self.script("ROLLBACK");
        }
        self.transaction = None;
    }

    fn run(&mut self, sql: &str, params: &[Param], each: Option<EachRow>) -> Result<()> {
        self.query(Statement::single(sql, params), each)
    }

    fn run_bulk(&mut self, sql: &str, width: usize, params: &[Param], mut each: Option<EachRow>) -> Result<()> {
        for statement in Statement::bulk(sql, width, params) {
            self.query(statement, each.as_mut().map(|each| &mut **each as EachRow))?;
        }
        Ok(())
    }
}

/// Requests go out in the order in which they are first polled.
async fn behind<T>(client: &Client, earlier: &[Statement<'_>], last: impl Future<Output = T>) -> (Reply<()>, T) {
    let (earlier, last) = join(join_all(earlier.iter().map(|statement| statement.send(client))), last).await;
    (earlier.into_iter().try_for_each(|reply| reply.map(drop)), last)
}

fn last_of(replies: Vec<SimpleQueryMessage>) -> Option<SimpleQueryRow> {
    replies.into_iter().rev().find_map(|reply| match reply {
        SimpleQueryMessage::Row(row) => Some(row),
        _ => None,
    })
}

fn read_rows(rows: &[tokio_postgres::Row], each: EachRow) -> Result<()> {
    rows.iter().try_for_each(|row| each(&mut Row::new(&|index| cell(row, index))))
}

/// For a row that begins with the [`CLOCK`].
fn time_in(row: Option<&SimpleQueryRow>) -> Result<Time> {
    let millis = row.and_then(|row| row.get(0)?.parse().ok());
    millis.map(Time::from_millis).ok_or_else(|| StoreError::Unavailable("the server did not tell the time".into()))
}

fn cell(row: &tokio_postgres::Row, index: usize) -> Result<Cell<'_>> {
    let cell = match *row.columns()[index].type_() {
        Type::INT8 => row.try_get::<_, Option<i64>>(index)?.map(Cell::Int),
        Type::INT4 => row.try_get::<_, Option<i32>>(index)?.map(|number| Cell::Int(number.into())),
        Type::INT2 => row.try_get::<_, Option<i16>>(index)?.map(|number| Cell::Int(number.into())),
        Type::BOOL => row.try_get::<_, Option<bool>>(index)?.map(|truth| Cell::Int(truth.into())),
        Type::BYTEA => row.try_get::<_, Option<&[u8]>>(index)?.map(Cell::Bytes),
        _ => row.try_get::<_, Option<&str>>(index)?.map(Cell::Text),
    };
    Ok(cell.unwrap_or(Cell::Null))
}

fn wait<T>(runtime: &Runtime, timeout: Duration, reply: impl Future<Output = Reply<T>>) -> Result<T> {
    let reply = runtime.block_on(async { tokio::time::timeout(timeout, reply).await });
    Ok(reply.map_err(|_| StoreError::Unavailable(format!("PostgreSQL did not answer within {timeout:?}")))??)
}

fn in_full(error: &tokio_postgres::Error) -> String {
    causes(error).map(ToString::to_string).collect::<Vec<_>>().join(": ")
}

impl From<tokio_postgres::Error> for StoreError {
    fn from(error: tokio_postgres::Error) -> StoreError {
        let cause = error.as_db_error().map_or_else(|| in_full(&error), |error| error.message().to_owned());
        match error.code() {
            Some(
                &SqlState::T_R_DEADLOCK_DETECTED | &SqlState::T_R_SERIALIZATION_FAILURE | &SqlState::UNIQUE_VIOLATION,
            ) => StoreError::Contended(cause),
            Some(&SqlState::DATA_CORRUPTED | &SqlState::INDEX_CORRUPTED) => StoreError::Damaged(cause),
            _ => StoreError::Unavailable(format!("PostgreSQL: {cause}")),
        }
    }
}

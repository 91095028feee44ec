//! PostgreSQL, with nothing kept in the session, not even a prepared statement, so that PgBouncer can stand between.

mod server;

use std::time::Duration;

use downbeat_core::Time;
use downbeat_core::invalid::causes;
use tokio::runtime::Runtime;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::{ToSql, Type};
use tokio_postgres::{Client, SimpleQueryMessage};

pub use self::server::Server;
use super::{Cell, Dialect, Driver, EachRow, Param, Purpose, Row, expand_markers};
use crate::error::{Result, StoreError};

const CLOCK: &str = "SELECT floor(extract(epoch FROM clock_timestamp()) * 1000)::bigint";
/// Commits wait for the disk even where the server's default says otherwise.
const DURABLE: &str =
    "SELECT set_config('synchronous_commit', 'on', true) WHERE current_setting('synchronous_commit') = 'off'";
/// A frozen node's locks are gone before its lease is. Writes find their rows by key, whatever the statistics say.
const WRITE_SETTINGS: &str = "SET LOCAL statement_timeout = '8s'; SET LOCAL lock_timeout = '3s';
    SET LOCAL idle_in_transaction_session_timeout = '3s'; SET LOCAL jit = off;
    SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off;
    SET LOCAL enable_hashjoin = off; SET LOCAL enable_mergejoin = off";
/// No time-out covers a server that is waiting to receive the rest of a statement, or to send the rest of a reply.
/// This ends Downbeat's own writes that have been in that state for `$1` milliseconds.
pub const END_STALLED: &str = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE datname = current_database() AND usename = session_user AND application_name = current_setting('application_name')
    AND backend_xid IS NOT NULL AND state = 'active' AND wait_event IN ('ClientRead', 'ClientWrite')
    AND state_change < now() - $1 * interval '1 millisecond'";
/// A server's own limits on time would cut a long copy or migration short. Not every version has all of them.
const NO_TIME_LIMITS: &str = "SELECT set_config(name, '0', true) FROM pg_settings
    WHERE name IN ('statement_timeout', 'lock_timeout', 'idle_in_transaction_session_timeout', 'transaction_timeout')";
/// One large event can start many runs, and PostgreSQL takes no statement over a gigabyte.
const BYTES_PER_STATEMENT: usize = 16 << 20;
const MAINTENANCE_PATIENCE: Duration = Duration::from_secs(24 * 3600);

/// A connection that is made again, between transactions, once it has broken.
pub struct Postgres {
    server: Server,
    /// How long a silent server is waited for.
    patience: Duration,
    transaction: Option<Purpose>,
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
    pub fn new(server: Server, patience: Duration) -> Postgres {
        Postgres { server, patience, transaction: None, session: None }
    }

    fn connect(&self) -> Result<Session> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let runtime = runtime.map_err(|error| StoreError::Unavailable(error.to_string()))?;
        let mut config = self.server.config.clone();
        // A host that is gone must leave time for the next.
        if let (hosts @ 2.., None) = (config.get_hosts().len(), config.get_connect_timeout()) {
            config.connect_timeout(self.patience / hosts as u32);
        }
        let (client, connection) = wait(&runtime, self.patience, config.connect(self.server.tls.clone()))?;
        runtime.spawn(connection);
        Ok(Session { client, runtime: Some(runtime) })
    }

    fn call<T>(&mut self, request: impl AsyncFn(&Client) -> Result<T, tokio_postgres::Error>) -> Result<T> {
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
        let patience = if self.transaction.is_none_or(|purpose| purpose == Purpose::Write) {
            self.patience
        } else {
            MAINTENANCE_PATIENCE
        };
        let result = wait(runtime, patience, request(client));
        if matches!(result, Err(StoreError::Unavailable(_))) {
            self.session = None;
        }
        result
    }

    /// Runs statements that end with [`CLOCK`], in one round trip.
    fn read_clock(&mut self, sql: &str) -> Result<Time> {
        let replies = self.call(async |client| client.simple_query(sql).await)?;
        let millis = replies.iter().rev().find_map(|reply| match reply {
            SimpleQueryMessage::Row(row) => row.get(0)?.parse().ok(),
            _ => None,
        });
        millis.map(Time::from_millis).ok_or_else(|| StoreError::Unavailable("the server did not tell the time".into()))
    }

    fn query(&mut self, sql: &str, params: &[Typed], each: EachRow) -> Result<()> {
        let params: Vec<(&(dyn ToSql + Sync), Type)> =
            params.iter().map(|(value, kind)| (&**value, kind.clone())).collect();
        let rows = self.call(async |client| client.query_typed(sql, &params).await)?;
        rows.iter().try_for_each(|row| each(&mut Row::new(&|index| cell(row, index))))
    }
}

impl Driver for Postgres {
    fn dialect(&self) -> Dialect {
        Dialect::Postgres
    }

    fn now(&mut self) -> Result<Time> {
        self.read_clock(CLOCK)
    }

    fn begin(&mut self, purpose: Purpose) -> Result<Time> {
        let settings = if purpose == Purpose::Write { WRITE_SETTINGS } else { NO_TIME_LIMITS };
        let isolation = if purpose == Purpose::Snapshot { "REPEATABLE READ READ ONLY" } else { "READ COMMITTED" };
        let now = self.read_clock(&format!("BEGIN ISOLATION LEVEL {isolation}; {settings}; {DURABLE}; {CLOCK}"))?;
        self.transaction = Some(purpose);
        Ok(now)
    }

    fn script(&mut self, sql: &str) -> Result<()> {
        let result = match self.session {
            None if sql == "ROLLBACK" => Ok(()),
            _ => self.call(async |client| client.batch_execute(sql).await),
        };
        if matches!(sql, "COMMIT" | "ROLLBACK") {
            self.transaction = None;
        }
        result
    }

    fn run(&mut self, sql: &str, params: &[Param], each: EachRow) -> Result<()> {
        self.query(
            &expand_markers(sql, |marker| clause(marker, "")),
            &params.iter().map(scalar).collect::<Vec<_>>(),
            each,
        )
    }

    fn run_bulk(&mut self, sql: &str, width: usize, params: &[Param], each: EachRow) -> Result<()> {
        // In `FROM`, each array would first be copied into a table of its own.
        let columns: Vec<_> = (1..=width).map(|n| format!("unnest(${n}) AS c{n}")).collect();
        let rows = format!("(SELECT {}) AS given", columns.join(", "));
        let sql = expand_markers(&sql.replace('$', "given.c"), |marker| clause(marker, &rows));
        let (mut start, mut bytes) = (0, 0);
        for end in (width..=params.len()).step_by(width) {
            bytes += params[end - width..end].iter().map(size).sum::<usize>();
            if bytes >= BYTES_PER_STATEMENT || end == params.len() {
                let arrays: Vec<_> = (0..width).map(|column| array(&params[start + column..end], width)).collect();
                self.query(&sql, &arrays, each)?;
                (start, bytes) = (end, 0);
            }
        }
        Ok(())
    }
}

fn clause(marker: &str, rows: &str) -> String {
    match marker.split_once(' ') {
        Some(("lock", kind)) => format!("FOR {kind}"),
        Some(("values", values)) => format!("SELECT {values} FROM {rows}"),
        Some(("giving", columns)) => format!("RETURNING {columns}"),
        Some(("and", _)) => format!(", {rows}"),
        Some((keyword, _)) => format!("{keyword} {rows}"),
        None => unreachable!("{marker} is not a marker"),
    }
}

fn size(param: &Param) -> usize {
    match param {
        Param::Text(Some(text)) => text.len(),
        Param::Bytes(Some(bytes)) => bytes.len(),
        _ => size_of::<i64>(),
    }
}

type Typed<'a> = (Box<dyn ToSql + Sync + 'a>, Type);

fn scalar<'a>(param: &'a Param) -> Typed<'a> {
    match param {
        Param::Int(number) => (Box::new(number), Type::INT8),
        Param::Text(text) => (Box::new(text.as_deref()), Type::TEXT),
        Param::Bytes(bytes) => (Box::new(bytes.as_deref()), Type::BYTEA),
    }
}

/// Every `width`th parameter, starting with the first.
fn array<'a>(params: &'a [Param], width: usize) -> Typed<'a> {
    macro_rules! of {
        ($variant:ident, $value:ident => $item:expr) => {{
            let item = |param: &'a Param| if let Param::$variant($value) = param { $item } else { None };
            Box::new(params.iter().step_by(width).map(item).collect::<Vec<_>>())
        }};
    }
    match params[0] {
        Param::Int(_) => (of!(Int, number => *number), Type::INT8_ARRAY),
        Param::Text(_) => (of!(Text, text => text.as_deref()), Type::TEXT_ARRAY),
        Param::Bytes(_) => (of!(Bytes, bytes => bytes.as_deref()), Type::BYTEA_ARRAY),
    }
}

fn cell(row: &tokio_postgres::Row, index: usize) -> Result<Cell<'_>> {
    let cell = match *row.columns()[index].type_() {
        Type::INT8 => row.try_get::<_, Option<i64>>(index)?.map(Cell::Int),
        Type::INT4 => row.try_get::<_, Option<i32>>(index)?.map(|number| Cell::Int(number.into())),
        Type::BOOL => row.try_get::<_, Option<bool>>(index)?.map(|truth| Cell::Int(truth.into())),
        Type::BYTEA => row.try_get::<_, Option<&[u8]>>(index)?.map(Cell::Bytes),
        _ => row.try_get::<_, Option<&str>>(index)?.map(Cell::Text),
    };
    Ok(cell.unwrap_or(Cell::Null))
}

fn wait<T>(
    runtime: &Runtime,
    patience: Duration,
    reply: impl Future<Output = Result<T, tokio_postgres::Error>>,
) -> Result<T> {
    let reply = runtime.block_on(async { tokio::time::timeout(patience, reply).await });
    Ok(reply.map_err(|_| StoreError::Unavailable(format!("PostgreSQL did not answer within {patience:?}")))??)
}

fn in_full(error: &tokio_postgres::Error) -> String {
    causes(error).map(ToString::to_string).collect::<Vec<_>>().join(": ")
}

impl From<tokio_postgres::Error> for StoreError {
    fn from(error: tokio_postgres::Error) -> StoreError {
        let cause = error.as_db_error().map_or_else(|| in_full(&error), |error| error.message().to_owned());
        match error.code() {
            Some(&SqlState::T_R_DEADLOCK_DETECTED | &SqlState::UNIQUE_VIOLATION) => StoreError::Contended(cause),
            Some(&SqlState::DATA_CORRUPTED | &SqlState::INDEX_CORRUPTED) => StoreError::Damaged(cause),
            _ => StoreError::Unavailable(format!("PostgreSQL: {cause}")),
        }
    }
}

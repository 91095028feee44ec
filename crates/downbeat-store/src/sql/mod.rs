//! The little that differs between SQLite and PostgreSQL. Every statement elsewhere is written once, for both.
//!
//! Parameters are `$1`, `$2`, ... A *bulk* statement is written for one row and run for many: SQLite repeats it, and
//! PostgreSQL joins it to unnested arrays at the place marked `{from rows}`, `{using rows}`, `{and rows}` or
//! `{values ...}`. `{giving ...}` is `RETURNING`, for columns that the statement does not change.
//! `{lock ...}` is a row lock, which SQLite, with its one writer, leaves out.

pub mod postgres;
pub mod sqlite;
mod values;

use downbeat_core::Time;
pub use values::{Cell, Column, Param, Row};

use crate::error::{Result, StoreError};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    Sqlite,
    Postgres,
}

impl Dialect {
    /// A condition that text, or bytes, hold `part`.
    pub fn contains(self, whole: &str, part: &str) -> String {
        if self == Dialect::Sqlite {
            format!("instr({whole}, {part}) > 0")
        } else {
            format!("position({part} IN {whole}) > 0")
        }
    }

    /// A condition on the first column of an index, for a query that is ordered by that index. Given `=`, PostgreSQL
    /// may guess that the value is common, and filter the primary key instead.
    pub fn equals(self, column: &str, value: impl std::fmt::Display) -> String {
        if self == Dialect::Sqlite { format!("{column} = {value}") } else { format!("{column} = ANY(ARRAY[{value}])") }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// A short write, found by key, under tight time-outs.
    Write,
    /// Migrating or filling a store, for as long as it takes.
    Maintenance,
    /// Reading a whole store as of one moment, while others write to it.
    Snapshot,
}

pub type EachRow<'a> = &'a mut dyn FnMut(&mut Row) -> Result<()>;

pub struct FailedCommit {
    pub error: StoreError,
    /// It may have committed all the same.
    pub in_doubt: bool,
}

impl From<FailedCommit> for StoreError {
    fn from(failed: FailedCommit) -> StoreError {
        failed.error
    }
}

pub trait Driver: Send {
    fn dialect(&self) -> Dialect;
    /// The database's clock.
    fn now(&mut self) -> Result<Time>;
    /// Opens a transaction and reads the database's clock.
    fn begin(&mut self, purpose: Purpose) -> Result<Time>;
    /// Opens a transaction to write in, and runs its first query in the same round trip.
    fn begin_with(&mut self, sql: &str, params: &[Param], each: EachRow) -> Result<Time> {
        let now = self.begin(Purpose::Write)?;
        self.run(sql, params, Some(each)).map(|()| now)
    }

    /// Statements without parameters or results.
    fn script(&mut self, sql: &str) -> Result<()>;
    /// Does now, between transactions, what would otherwise hold up a later commit.
    fn checkpoint(&mut self) -> Result<()> {
        Ok(())
    }
    fn commit(&mut self) -> Result<(), FailedCommit> {
        self.script("COMMIT").map_err(|error| FailedCommit { error, in_doubt: true })
    }
    /// This fails only where the transaction is gone already, with the connection or by the database's own doing.
    fn roll_back(&mut self) {
        let _ = self.script("ROLLBACK");
    }
    /// Without `each`, a failure may be reported by a later call in the same transaction.
    fn run(&mut self, sql: &str, params: &[Param], each: Option<EachRow>) -> Result<()>;
    /// `params` holds row after row, each `width` wide.
    fn run_bulk(&mut self, sql: &str, width: usize, params: &[Param], each: Option<EachRow>) -> Result<()>;
}

/// A connection, inside a transaction or not. Other crates reach the database only by passing it to `tables`.
pub struct Sql(pub(crate) Box<dyn Driver>);

/// Builds an array of [`Param`] from anything that converts.
macro_rules! params {
    ($($value:expr),* $(,)?) => { [$($crate::sql::Param::from($value)),*] };
}
pub(crate) use params;

impl Sql {
    pub(crate) fn dialect(&self) -> Dialect {
        self.0.dialect()
    }

    pub(crate) fn execute(&mut self, sql: &str, params: &[Param]) -> Result<()> {
        self.0.run(sql, params, None)
    }

    pub(crate) fn query<T>(
        &mut self,
        sql: &str,
        params: &[Param],
        read: impl FnMut(&mut Row) -> Result<T>,
    ) -> Result<Vec<T>> {
        gather(read, |each| self.0.run(sql, params, Some(each)))
    }

    pub(crate) fn first<T>(
        &mut self,
        sql: &str,
        params: &[Param],
        read: impl FnMut(&mut Row) -> Result<T>,
    ) -> Result<Option<T>> {
        Ok(self.query(sql, params, read)?.into_iter().next())
    }

    /// The first column of every row.
    pub(crate) fn column<T: Column>(&mut self, sql: &str, params: &[Param]) -> Result<Vec<T>> {
        self.query(sql, params, |row| row.get())
    }

    /// The first column of the first row.
    pub(crate) fn value<T: Column>(&mut self, sql: &str, params: &[Param]) -> Result<Option<T>> {
        self.first(sql, params, |row| row.get())
    }

    pub(crate) fn bulk<'a, const N: usize>(
        &mut self,
        sql: &str,
        rows: impl IntoIterator<Item = [Param<'a>; N]>,
    ) -> Result<()> {
        self.run_bulk(sql, rows, None)
    }

    /// Results come in no particular order.
    pub(crate) fn bulk_query<'a, const N: usize, T>(
        &mut self,
        sql: &str,
        rows: impl IntoIterator<Item = [Param<'a>; N]>,
        read: impl FnMut(&mut Row) -> Result<T>,
    ) -> Result<Vec<T>> {
        gather(read, |each| self.run_bulk(sql, rows, Some(each)))
    }

    fn run_bulk<'a, const N: usize>(
        &mut self,
        sql: &str,
        rows: impl IntoIterator<Item = [Param<'a>; N]>,
        each: Option<EachRow>,
    ) -> Result<()> {
        let rows: Vec<[Param; N]> = rows.into_iter().collect();
        if rows.is_empty() { Ok(()) } else { self.0.run_bulk(sql, N, rows.as_flattened(), each) }
    }

    /// Runs `work` in a transaction, which it is handed with the database's time.
    pub(crate) fn transaction<T>(
        &mut self,
        purpose: Purpose,
        work: impl FnOnce(&mut Sql, Time) -> Result<T>,
    ) -> Result<T> {
        let done = self.0.begin(purpose).and_then(|now| work(self, now));
        let result = done.and_then(|done| self.0.commit().map(|()| done).map_err(|failed| failed.error));
        if result.is_err() {
            self.roll_back();
        }
        result
    }

    /// The database's clock.
    pub fn now(&mut self) -> Result<Time> {
        self.0.now()
    }

    pub fn commit(&mut self) -> Result<(), FailedCommit> {
        self.0.commit()
    }

    /// Does now, between transactions, what would otherwise delay a later commit.
    pub fn checkpoint(&mut self) -> Result<()> {
        self.0.checkpoint()
    }

    pub fn roll_back(&mut self) {
        self.0.roll_back();
    }
}

fn gather<T>(mut read: impl FnMut(&mut Row) -> Result<T>, run: impl FnOnce(EachRow) -> Result<()>) -> Result<Vec<T>> {
    let mut found = Vec::new();
    run(&mut |row| {
        found.push(read(row)?);
        Ok(())
    })?;
    Ok(found)
}

/// Replaces each `{marker}` with what `expand` makes of its text.
fn expand_markers(sql: &str, expand: impl Fn(&str) -> String) -> String {
    let pieces = sql.split(['{', '}']).enumerate();
    pieces.map(|(index, piece)| if index % 2 == 0 { piece.to_owned() } else { expand(piece) }).collect()
}

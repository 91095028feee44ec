//! Every transaction that a node writes. Each locks the rows it needs, lets `downbeat-core` decide, stores the result,
//! and only then adds to the [`Effects`] that the engine carries out. Rows are the truth, so any node may run any of
//! them; what concerns a shard held elsewhere goes to its holder's inbox in the same commit.

mod books;
mod calendars;
mod delete;
mod effects;
mod endings;
mod events;
mod forget;
mod holding;
mod kept;
mod mail;
mod one_offs;
mod operate_runs;
mod operate_schedules;
mod prune;
mod report;
mod run_log;
mod save;
mod sessions;
mod settle;
mod tags;
mod work;

use std::sync::Arc;

use downbeat_core::Time;
use downbeat_core::run_id::Numbers;

use self::books::Books;
pub use self::books::{History, LedgerSettings};
pub use self::effects::{Arm, Effects, Origin, Ticket};
use self::events::Joins;
pub(crate) use self::events::stored_event;
pub use self::events::{Batch, Filters, Gap, Position, Prepared, Unreadable};
pub use self::operate_runs::Completion;
use self::prune::Pruner;
pub use self::report::Report;
pub use self::save::{ApplyOptions, Change, ChangeKind, Diff, Save, SaveRequest};
pub use self::tags::Tag;
use self::work::Work;
use crate::error::{Refusal, Result, StoreError};
use crate::sql::{FailedCommit, Purpose, Sql};
use crate::store::Store;

/// How often a transaction is tried when another node's gets in its way.
const TRIES: usize = 4;

pub struct Ledger {
    sql: Sql,
    books: Books,
    joins: Joins,
    pruner: Pruner,
    effects: Effects,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Mode {
    /// Time is what both the node's clock and the database's have reached, so nothing is early by either.
    Firing,
    /// Time is the database's, so a change means the same whichever node takes it.
    Changing,
    /// A change that is rolled back.
    Rehearsing,
}

impl Ledger {
    /// `number` is the lease's, and keeps this node's ids apart from the others'.
    pub fn new(store: &Store, number: u8, settings: LedgerSettings) -> Result<Ledger> {
        let mut sql = store.writer()?;
        let mut last = 0;
        for table in ["runs", "waiting"] {
            last = last.max(sql.value(&format!("SELECT coalesce(max(id), 0) FROM {table}"), &[])?.unwrap_or(0));
        }
        let joins = Joins::default();
        let books =
            Books::new(store.clone(), number, Numbers::new(number, last, rand::random()), settings, sql.0.now()?);
        let mut ledger = Ledger { sql, books, joins, pruner: Pruner::default(), effects: Effects::default() };
        ledger.books.refresh(&mut ledger.sql, &mut ledger.joins)?;
        ledger.hold_if_backup()?;
        Ok(ledger)
    }

    /// What the transactions since the last call ask of the engine.
    pub fn take_effects(&mut self) -> Effects {
        std::mem::take(&mut self.effects)
    }

    /// The event triggers as of the last transaction.
    pub fn filters(&self) -> &Arc<Filters> {
        &self.books.filters
    }

    /// Whether an operator is holding every start.
    pub fn is_on_hold(&self) -> bool {
        self.books.on_hold
    }

    /// When the last hold ended.
    pub fn released_at(&self) -> Time {
        self.books.released_at
    }

    /// Counts slots up to `until` as downtime, after a step of the clock or a suspend.
    pub fn note_downtime(&mut self, until: Time) {
        self.books.stepped_until = until;
    }

    /// Call when nothing is waiting: it spares a later commit the database's housekeeping.
    pub fn tidy(&mut self) -> Result<()> {
        self.sql.0.tidy()
    }

    /// Call after a panic in any method: drops what was half done, and loads every shard again.
    pub fn recover(&mut self) {
        self.sql.roll_back();
        self.joins.abandon(&mut self.books);
        self.reload_all();
    }

    fn write<T>(
        &mut self,
        mode: Mode,
        mut body: impl FnMut(&mut Work, &mut Joins) -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        let mut tries = 0;
        loop {
            tries += 1;
            match self.write_once(mode, &mut body) {
                Ok(done) => return Ok(done),
                Err(refusal) => {
                    self.sql.roll_back();
                    self.joins.abandon(&mut self.books);
                    if tries == TRIES || !matches!(refusal, Refusal::Store(StoreError::Contended(_))) {
                        return Err(refusal);
                    }
                }
            }
        }
    }

    /// For the node's own transactions, which nobody can refuse.
    fn fire<T>(&mut self, mut body: impl FnMut(&mut Work, &mut Joins) -> Result<T>) -> Result<T> {
        self.write(Mode::Firing, |work, joins| Ok(body(work, joins)?)).map_err(|refusal| match refusal {
            Refusal::Store(error) => error,
            other => unreachable!("{other}"),
        })
    }

    fn write_once<T>(
        &mut self,
        mode: Mode,
        body: &mut impl FnMut(&mut Work, &mut Joins) -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        let database_time = self.sql.0.begin(Purpose::Write)?;
        let now =
            if mode == Mode::Firing { database_time.min((self.books.settings.node_clock)()) } else { database_time };
        self.books.last_write = now;
        self.books.refresh(&mut self.sql, &mut self.joins)?;
        let mut work = Work::new(&mut self.sql, &mut self.books, now);
        let done = body(&mut work, &mut self.joins)?;
        let outcome = work.finish()?;
        if mode == Mode::Rehearsing {
            self.sql.roll_back();
            return Ok(done);
        }
        if let Err(FailedCommit { error, in_doubt }) = self.sql.0.commit() {
            if in_doubt {
                // Its effects may be known only to the store.
                self.reload_all();
            }
            return Err(error.into());
        }
        self.joins.confirm();
        self.books.store.catalog().add(&outcome.saved);
        self.books.has_own_mail |= outcome.mailed_itself;
        self.pruner.note_endings(outcome.to_trim);
        self.effects.absorb(outcome.effects);
        Ok(done)
    }
}

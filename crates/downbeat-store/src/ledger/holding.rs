//! Taking shards on and giving them up. Loading goes a step at a time, so that other work can come between.

use std::time::Duration;

use downbeat_core::Time;
use downbeat_core::key::Shard;
use downbeat_core::run::RunState;

use super::work::Work;
use super::{Arm, Ledger, Origin, Ticket};
use crate::error::Result;
use crate::lease::Share;
use crate::sql::params;
use crate::tables::run_states::{NOT_SUCCEEDED, UNFINISHED};
use crate::tables::{runs, schedules};

const RUNS_PER_STEP: usize = 2000;

#[derive(Clone, Copy, Debug)]
pub struct Holding {
    /// What the shard's row must still say for a write to count as its holder's.
    pub term: i64,
    /// When the shard was last without a holder.
    pub since: Time,
    pub loaded: Loaded,
}

/// How much of a shard is in memory. Until all is, its events wait in its inbox.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Loaded {
    Nothing,
    Schedules,
    DuplicateKeys,
    All,
}

/// A walk through the unfinished runs of some shards.
#[derive(Debug)]
pub struct RunScan {
    shards: Vec<Shard>,
    state: RunState,
    after: i64,
}

impl Ledger {
    /// Follows the lease. The caller stops sending the runs of shards that are not kept, then calls [`Ledger::release`].
    pub fn hold(&mut self, share: &Share) {
        let same_node = std::mem::replace(&mut self.books.node, share.node) == share.node;
        for shard in Shard::all().filter(|shard| !same_node || !share.keep.contains(shard)) {
            self.books.holdings[shard.index()] = None;
            self.joins.forget(shard);
        }
        self.books.wanted = share.keep.iter().copied().filter(|&shard| self.books.holding(shard).is_none()).collect();
    }

    /// Hands shards over. Their next holder leaves the runs `in_flight` alone for `patience`, or until they are reported.
    pub fn release(&mut self, shards: &[Shard], in_flight: &[i64], patience: Duration) -> Result<()> {
        self.fire(|work, _| {
            // Another node reads these times, and must not take this one's slow clock for downtime.
            let now = work.sql.0.now()?;
            // A lease's word may be older than the last release. Runs that were let go then must not wait again.
            let still_ours = format!("AND shard IN (SELECT shard FROM shards WHERE node = {})", work.books.node);
            work.make_due(in_flight, now + patience, &still_ours)?;
            let update = "UPDATE shards SET node = NULL, released_at = $3 {from rows} WHERE shard = $1 AND node = $2";
            work.sql.bulk(update, shards.iter().map(|&shard| params![shard, work.books.node, now]))
        })
    }

    /// Lets the next holder have runs that were in flight at a release, and that this node will never report.
    pub fn give_up(&mut self, in_flight: &[i64]) -> Result<()> {
        self.fire(|work, _| work.make_due(in_flight, work.now, ""))
    }

    pub fn shards_held(&self) -> usize {
        self.books.held().count()
    }

    /// Whether [`Ledger::load_some`] has anything to do.
    pub fn is_loading(&self) -> bool {
        let books = &self.books;
        !books.wanted.is_empty()
            || books.run_scan.is_some()
            || books.held().any(|(_, holding)| holding.loaded < Loaded::All)
    }

    /// Takes one step towards having every leased shard in memory: runs and timers first, since they can be late.
    pub fn load_some(&mut self) -> Result<()> {
        if !self.books.wanted.is_empty() {
            return self.adopt();
        }
        if self.books.run_scan.is_some() {
            return self.scan_runs();
        }
        let Some((loaded, shard)) = self.books.held().map(|(shard, holding)| (holding.loaded, shard)).min() else {
            return Ok(());
        };
        let reached = match loaded {
            Loaded::Nothing => {
                self.arm_shard(shard)?;
                Loaded::Schedules
            }
            Loaded::Schedules => {
                self.joins.load_duplicate_keys(&mut self.sql, shard)?;
                Loaded::DuplicateKeys
            }
            Loaded::DuplicateKeys | Loaded::All => {
                self.fire(|work, joins| joins.load_waiting(work, shard))?;
                Loaded::All
            }
        };
        if let Some(holding) = &mut self.books.holdings[shard.index()] {
            holding.loaded = reached;
        }
        self.books.has_own_mail |= !self.is_loading();
        Ok(())
    }

    /// Repairs a hint that was lost: arms one shard's schedules again, and once a round looks for forgotten runs.
    pub fn sweep(&mut self) -> Result<()> {
        let Some((shard, _)) = self.books.held().find(|&(shard, _)| shard >= self.books.next_to_sweep) else {
            self.books.next_to_sweep = Shard(0);
            self.begin_run_scan(self.books.held().map(|(shard, _)| shard).collect());
            return Ok(());
        };
        self.books.next_to_sweep = Shard(shard.0.wrapping_add(1));
        if shard.0 == u8::MAX {
            self.begin_run_scan(self.books.held().map(|(shard, _)| shard).collect());
        }
        self.arm_shard(shard)
    }

    pub(super) fn reload_all(&mut self) {
        for shard in Shard::all() {
            if self.books.holdings[shard.index()].take().is_some() {
                self.books.wanted.insert(shard);
                self.joins.forget(shard);
            }
        }
    }

    /// Raising the term waits for every transaction that still counts on the old one, so what is loaded next is final.
    fn adopt(&mut self) -> Result<()> {
        let adopted = self.fire(|work, _| {
            let update = "UPDATE shards SET term = term + 1 {from rows} WHERE shard = $1 AND node = $2 RETURNING shard, term, since";
            let wanted = work.books.wanted.iter().map(|&shard| params![shard, work.books.node]);
            work.sql.bulk_query(update, wanted, |row| Ok((row.get::<Shard>()?, row.get()?, row.get()?)))
        })?;
        self.books.wanted.clear();
        for &(shard, term, since) in &adopted {
            self.books.holdings[shard.index()] = Some(Holding { term, since, loaded: Loaded::Nothing });
        }
        self.begin_run_scan(adopted.into_iter().map(|(shard, ..)| shard).collect());
        Ok(())
    }

    fn begin_run_scan(&mut self, mut shards: Vec<Shard>) {
        shards.extend(self.books.run_scan.take().into_iter().flat_map(|scan| scan.shards));
        shards.sort_unstable();
        shards.dedup();
        self.books.run_scan = (!shards.is_empty()).then_some(RunScan { shards, state: RunState::Pending, after: 0 });
    }

    fn scan_runs(&mut self) -> Result<()> {
        let Some(RunScan { shards, state, after }) = &self.books.run_scan else { return Ok(()) };
        let shards = shards.iter().map(|shard| shard.0.to_string()).collect::<Vec<_>>().join(", ");
        let rest = format!(
            "WHERE r.{NOT_SUCCEEDED} AND r.state = $1 AND r.id > $2 AND r.shard IN ({shards}) AND r.due_at IS NOT NULL ORDER BY r.id LIMIT $3"
        );
        let found = runs::select(&mut self.sql, &rest, &params![*state, *after, RUNS_PER_STEP])?;
        let last = found.last().filter(|_| found.len() == RUNS_PER_STEP).map(|run| run.id.number);
        let mut found = runs::with_revisions(&mut self.sql, self.books.store.catalog(), found)?;
        found.retain(|stored| self.books.holding(stored.run.shard).is_some());
        self.effects.tickets.extend(found.into_iter().map(|stored| Ticket::of(stored, Origin::Found)));
        self.books.run_scan = self.books.run_scan.take().and_then(|scan| match (last, scan.state) {
            (Some(after), _) => Some(RunScan { after, ..scan }),
            (None, RunState::Pending) => Some(RunScan { state: RunState::Running, after: 0, ..scan }),
            (None, _) => None,
        });
        Ok(())
    }

    fn arm_shard(&mut self, shard: Shard) -> Result<()> {
        let keys = params![*shard.keys().start(), *shard.keys().end()];
        let found =
            schedules::select(&mut self.sql, self.books.store.catalog(), "WHERE s.key BETWEEN $1 AND $2", &keys)?;
        self.effects.arms.extend(found.iter().map(Arm::of));
        Ok(())
    }
}

impl Work<'_> {
    fn make_due(&mut self, numbers: &[i64], at: Time, condition: &str) -> Result<()> {
        let update = format!(
            "UPDATE runs SET due_at = $2 {{from rows}} WHERE id = $1 AND {UNFINISHED} {condition} RETURNING shard, id"
        );
        let rows = numbers.iter().map(|&number| params![number, at]);
        self.changed_runs = self.sql.bulk_query(&update, rows, |row| Ok((row.get()?, row.get()?, Origin::Found)))?;
        Ok(())
    }
}

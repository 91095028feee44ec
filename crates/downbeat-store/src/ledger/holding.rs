//! Taking shards on and giving them up. Loading goes a step at a time, so that other work can come between.

use downbeat_core::Time;
use downbeat_core::key::Shard;
use downbeat_core::run::RunState;

use super::work::Work;
use super::{Arm, Ledger, Origin, Ticket};
use crate::error::Result;
use crate::lease::Share;
use crate::sql::params;
use crate::tables::run_states::NOT_SUCCEEDED;
use crate::tables::runs::{self, StoredRun};
use crate::tables::schedules;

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

    /// Hands shards over. The runs `in_flight` name this node as their sender, until it reports or rereads them.
    pub fn release(&mut self, shards: &[Shard], in_flight: &[i64]) -> Result<()> {
        self.fire(|work, _| {
            // Another node reads this time, and must not take this one's slow clock for downtime.
            let now = work.sql.0.now()?;
            work.sign_as_sender(in_flight.iter().copied())?;
            let update = "UPDATE shards SET node = NULL, released_at = $3 {from rows} WHERE shard = $1 AND node = $2";
            work.sql.bulk(update, shards.iter().map(|&shard| params![shard, work.books.node, now]))
        })
    }

    /// Of runs that other nodes were sending, gives tickets for those whose sender is gone.
    /// Returns those that are still to be left alone.
    pub fn reclaim(&mut self, numbers: &[i64]) -> Result<Vec<i64>> {
        let mut sent = runs::by_number(&mut self.sql, numbers.iter().copied(), "")?;
        sent.retain(|run| run.sender().is_some() && self.books.holding(run.shard).is_some());
        let nodes: Vec<i64> = self.sql.column("SELECT id FROM nodes", &[])?;
        let is_gone = |sender| !nodes.contains(&sender);
        let (abandoned, out): (Vec<_>, Vec<_>) = sent.iter().partition(|run| run.sender().is_some_and(is_gone));
        if !abandoned.is_empty() {
            self.fire(|work, _| {
                work.clear_sender(abandoned.iter().map(|run| run.id.number), is_gone)?;
                work.changed_runs.extend(abandoned.iter().map(|run| (run.shard, run.id.number, Origin::Found)));
                Ok(())
            })?;
        }
        Ok(out.into_iter().map(|run| run.id.number).collect())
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
        let now = self.sql.0.now()?;
        self.effects.tickets.extend(found.into_iter().map(|stored| {
            let origin = if stored.run.due_at > Some(now) { Origin::FoundEarly } else { Origin::Found };
            Ticket::of(stored, origin)
        }));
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
    pub(super) fn sign_as_sender(&mut self, numbers: impl Iterator<Item = i64>) -> Result<()> {
        let mut locked = runs::by_number(self.sql, numbers, runs::LOCK)?;
        locked.retain(|run| !run.state.has_ended() && run.sender().is_none());
        locked.iter_mut().for_each(|run| run.detail_mut().sender = Some(self.books.node));
        runs::store_detail(self.sql, &locked)
    }

    /// Frees the runs whose sender `has_quit` without a word on how the attempt went.
    pub(super) fn clear_sender(
        &mut self,
        numbers: impl Iterator<Item = i64>,
        has_quit: impl Fn(i64) -> bool,
    ) -> Result<()> {
        let mut locked = runs::by_number(self.sql, numbers, runs::LOCK)?;
        locked.retain(|run| run.sender().is_some_and(&has_quit));
        let mut freed = runs::with_revisions(self.sql, self.books.store.catalog(), locked)?;
        for StoredRun { run, revision } in &mut freed {
            run.detail_mut().sender = None;
            if run.state == RunState::Pending && self.books.settings.goes_to_conductor(&revision.schedule) {
                run.doubt();
            }
        }
        runs::store_detail(self.sql, freed.iter().map(|stored| &stored.run))
    }
}

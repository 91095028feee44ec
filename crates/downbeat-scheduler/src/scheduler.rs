//! A node's connection for writing, and how each of its transactions begins, is tried again and ends.

use std::sync::Arc;

use downbeat_core::Time;
use downbeat_core::key::{Shard, ShardSet};
use downbeat_store::tables::{settings, shards};
use downbeat_store::{Catalog, FailedCommit, Refusal, Result, Share, Sql, Store, StoreError};

use crate::effects::Effects;
use crate::settings::SchedulerSettings;
use crate::shards::OwnedShards;
use crate::subscriptions::SubscriptionCache;
use crate::transaction::{Clock, NodeState, Transaction};
use crate::{kept, runs};

/// How often a transaction is tried when another node's gets in its way.
const TRIES: usize = 4;

pub struct Scheduler {
    sql: Sql,
    node: NodeState,
    effects: Effects,
    /// The sequence number of the correlator's last changes that were stored.
    last_committed: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Mode {
    /// The node's own work.
    Firing,
    /// A request.
    Changing,
    /// A request that is rolled back.
    DryRun,
}

impl Mode {
    pub(crate) fn of_request(dry_run: bool) -> Mode {
        if dry_run { Mode::DryRun } else { Mode::Changing }
    }
}

impl Scheduler {
    /// `number` is the lease's, and keeps this node's ids apart from the others'.
    pub fn new(
        store: &Store,
        number: u8,
        settings: SchedulerSettings,
        subscriptions: Arc<SubscriptionCache>,
    ) -> Result<Scheduler> {
        let mut sql = store.writer()?;
        let node = NodeState::new(&mut sql, store, number, settings, subscriptions)?;
        let mut scheduler = Scheduler { sql, node, effects: Effects::default(), last_committed: 0 };
        if settings::is_backup(&mut scheduler.sql)? {
            scheduler.hold_restored_store()?;
        }
        Ok(scheduler)
    }

    /// The first node to start on a backup holds every start, and notes when it did.
    fn hold_restored_store(&mut self) -> Result<()> {
        self.fire(|tx| {
            let now = tx.sql().now()?;
            if settings::mark_restored(tx.sql(), now)? {
                tx.audit("downbeat", "hold", "", Some("the store was restored from a backup".into()));
            }
            Ok(())
        })?;
        tracing::warn!("the store was restored from a backup, so every start is on hold until `downbeat release`");
        self.poll().map(drop)
    }

    /// What the transactions since the last call ask of the engine.
    pub fn take_effects(&mut self) -> Effects {
        std::mem::take(&mut self.effects)
    }

    /// Notices what other nodes have changed. Returns whether they have left notices.
    pub fn poll(&mut self) -> Result<bool> {
        let (controls, waiting) = settings::poll(&mut self.sql, self.node.ownership().node(), self.node.clock())?;
        self.node.follow_controls(&mut self.sql, controls)?;
        self.effects.has_events |= waiting.events;
        self.effects.has_jobs |= waiting.jobs;
        Ok(waiting.notices)
    }

    /// Whether an operator is holding every start.
    pub fn is_on_hold(&self) -> bool {
        self.node.is_on_hold()
    }

    /// When the last hold ended.
    pub fn released_at(&self) -> Time {
        self.node.controls().released_at
    }

    /// The first start of a store that was made from a backup.
    pub fn restored_at(&self) -> Option<Time> {
        Some(self.node.controls().restored_at).filter(|&at| at > Time::MIN)
    }

    /// Counts slots up to `until` as downtime, after a step of the clock or a suspend.
    pub fn note_downtime(&mut self, until: Time) {
        self.node.note_downtime(until);
    }

    /// The caller then stops sending the runs of shards that are not kept, and calls [`Scheduler::release`].
    pub fn follow_lease(&mut self, share: &Share) {
        self.node.ownership_mut().follow(share);
    }

    pub fn owned_shards(&self) -> &OwnedShards {
        self.node.ownership().owned()
    }

    /// Call when nothing is waiting: it spares a later commit the database's own maintenance.
    pub fn checkpoint(&mut self) -> Result<()> {
        self.sql.checkpoint()
    }

    /// Call after a panic in any method: drops what was half done, and has every shard loaded again.
    pub fn recover(&mut self) {
        self.sql.roll_back();
        self.node.ownership_mut().distrust();
    }

    pub(crate) fn settings(&self) -> &SchedulerSettings {
        self.node.settings()
    }

    pub(crate) fn last_committed(&self) -> u64 {
        self.last_committed
    }

    pub(crate) fn set_last_committed(&mut self, sequence: u64) {
        self.last_committed = sequence;
    }

    pub(crate) fn node_id(&self) -> i64 {
        self.node.ownership().node()
    }

    pub(crate) fn owns(&self, shard: Shard) -> bool {
        self.node.ownership().owns(shard)
    }

    pub(crate) fn has_shards_to_adopt(&self) -> bool {
        !self.node.ownership().wanted().is_empty()
    }

    /// Raising the term waits for every transaction that still counts on the old one, so what is loaded next is final.
    pub(crate) fn adopt(&mut self) -> Result<ShardSet> {
        let (node, wanted) = (self.node_id(), self.node.ownership().wanted());
        let adopted = self.fire(|tx| shards::raise_terms(tx.sql(), node, wanted))?;
        self.node.ownership_mut().adopt(&adopted);
        Ok(adopted.into_iter().map(|(shard, ..)| shard).collect())
    }

    /// Outside any transaction.
    pub(crate) fn read<T>(&mut self, read: impl FnOnce(&mut Sql, &Catalog) -> Result<T>) -> Result<T> {
        read(&mut self.sql, self.node.store().catalog())
    }

    pub(crate) fn add_effects(&mut self, effects: Effects) {
        self.effects.absorb(effects);
    }

    /// For the node's own transactions, which nobody can refuse.
    pub(crate) fn fire<T>(&mut self, body: impl FnMut(&mut Transaction) -> Result<T>) -> Result<T> {
        self.fire_in(ShardSet::default(), body)
    }

    /// The same, with `shards` locked from the start, which saves a round trip.
    pub(crate) fn fire_in<T>(
        &mut self,
        shards: ShardSet,
        mut body: impl FnMut(&mut Transaction) -> Result<T>,
    ) -> Result<T> {
        self.write(Mode::Firing, shards, |tx| Ok(body(tx)?)).map_err(|refusal| match refusal {
            Refusal::Store(error) => error,
            other => unreachable!("{other}"),
        })
    }

    pub(crate) fn change<T>(&mut self, body: impl FnMut(&mut Transaction) -> Result<T, Refusal>) -> Result<T, Refusal> {
        self.write(Mode::Changing, ShardSet::default(), body)
    }

    pub(crate) fn write<T>(
        &mut self,
        mode: Mode,
        shards: ShardSet,
        mut body: impl FnMut(&mut Transaction) -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        let mut tries = 1;
        loop {
            let result = self.write_once(mode, shards, &mut body);
            if result.is_err() || mode == Mode::DryRun {
                self.sql.roll_back();
            }
            if tries == TRIES || !matches!(result, Err(Refusal::Store(StoreError::Contended(_)))) {
                return result;
            }
            tries += 1;
        }
    }

    fn write_once<T>(
        &mut self,
        mode: Mode,
        shards: ShardSet,
        body: &mut impl FnMut(&mut Transaction) -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        let clock = if mode == Mode::Firing { Clock::Both } else { Clock::Database };
        let mut tx = Transaction::begin(&mut self.sql, &mut self.node, clock, shards)?;
        let done = body(&mut tx)?;
        runs::release_queued(&mut tx)?;
        kept::release(&mut tx)?;
        let changes_subscriptions = tx.changes_subscriptions();
        let (effects, saved) = tx.finish()?;
        if mode == Mode::DryRun {
            return Ok(done);
        }
        if let Err(FailedCommit { error, in_doubt }) = self.sql.commit() {
            if in_doubt {
                // Its effects may be known only to the store.
                self.node.ownership_mut().distrust();
            }
            return Err(error.into());
        }
        self.node.store().catalog().add(&saved);
        self.effects.absorb(effects);
        if changes_subscriptions {
            // This node's sources then go by the change once it is answered. If it fails, the next poll does the same.
            let _ = self.poll();
        }
        Ok(done)
    }
}

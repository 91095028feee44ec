//! A node without threads or a network: a lease, a scheduler, a correlator, and what the engine would keep of effects.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicI64, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use downbeat_core::Time;
use downbeat_core::event::Event;
use downbeat_core::key::ScheduleKey;
use downbeat_scheduler::{
    Arm, Batch, Change, Changes, Correlator, Pruner, RunUpdate, Save, SaveRequest, Scheduler, SchedulerSettings,
    ShardLoader, SubscriptionCache,
};
use downbeat_store::{Lease, Refusal, Share, Store, StoreError, WallClock};

use crate::database::Database;

pub const LEASE: Duration = Duration::from_secs(4);

pub struct TestNode {
    pub store: Store,
    pub lease: Lease,
    pub scheduler: Scheduler,
    pub correlator: Correlator,
    pub subscriptions: Arc<SubscriptionCache>,
    pub share: Share,
    pub wakes: BTreeMap<ScheduleKey, Time>,
    /// By number.
    pub unfinished: BTreeMap<i64, RunUpdate>,
    /// This node's clock less the database's, in milliseconds.
    pub skew: Arc<AtomicI64>,
    loader: ShardLoader,
    pruner: Pruner,
    has_jobs: bool,
    clock: WallClock,
}

impl TestNode {
    pub fn start(database: &Database, configure: impl Fn(&mut SchedulerSettings)) -> TestNode {
        let (store, skew, true_clock) = (database.open(), Arc::new(AtomicI64::new(0)), database.clock());
        let offset = skew.clone();
        let clock: WallClock = Arc::new(move || Time::from_millis(true_clock().millis() + offset.load(SeqCst)));
        let lease = Lease::join(&store, "test", LEASE).unwrap();
        let (mut settings, subscriptions) =
            (SchedulerSettings::new(clock.clone()), Arc::<SubscriptionCache>::default());
        configure(&mut settings);
        TestNode {
            scheduler: Scheduler::new(&store, lease.number(), settings.clone(), subscriptions.clone()).unwrap(),
            correlator: Correlator::new(&store, lease.number(), settings, subscriptions.clone()).unwrap(),
            subscriptions,
            store,
            lease,
            share: Share::default(),
            wakes: BTreeMap::new(),
            unfinished: BTreeMap::new(),
            skew,
            loader: ShardLoader::default(),
            pruner: Pruner::default(),
            has_jobs: false,
            clock,
        }
    }

    pub fn now(&self) -> Time {
        (self.clock)()
    }

    /// One renewal of the lease, and whatever handing over it calls for.
    pub fn keep_lease(&mut self) {
        let share = self.lease.renew(&*self.clock).unwrap();
        let is_kept = |shard| share.node == self.share.node && share.keep.contains(&shard);
        self.wakes.retain(|key, _| is_kept(key.shard()));
        self.unfinished.retain(|_, update| is_kept(update.run.shard));
        self.scheduler.follow_lease(&share);
        self.correlator.own(self.scheduler.owned_shards());
        if !share.surplus.is_empty() {
            self.scheduler.release(&share.surplus, &[]).unwrap();
        }
        self.share = share;
    }

    /// Loads, joins, carries out jobs and settles what is due, until nothing is left to do at this instant.
    pub fn work(&mut self) -> Result<(), StoreError> {
        loop {
            while self.loader.is_loading(&self.scheduler) {
                self.loader.step(&mut self.scheduler)?;
            }
            let mut worked = self.scheduler.poll()? && (self.scheduler.take_notices()?, true).1;
            self.absorb();
            self.correlator.maintain()?;
            worked |= self.correlate()?;
            while std::mem::take(&mut self.has_jobs) && self.scheduler.continue_job()? {
                (self.has_jobs, worked) = (true, true);
            }
            let due = self.due();
            if !(worked || (!due.is_empty() && self.settle(&due)?)) {
                return Ok(());
            }
        }
    }

    /// Steps the correlator until it has decided something, or has nothing left to do at this instant.
    pub fn decide(&mut self) -> Result<Option<Changes>, StoreError> {
        self.correlator.own(self.scheduler.owned_shards());
        while self.correlator.next_step_at().is_some_and(|at| at <= self.now()) {
            if let Some(changes) = self.correlator.step()? {
                return Ok(Some(changes));
            }
        }
        Ok(None)
    }

    /// Returns whether they were stored.
    pub fn commit(&mut self, changes: &Changes) -> bool {
        let receipt = self.scheduler.commit(changes);
        let is_stored = receipt.error().is_none();
        self.correlator.settle(receipt);
        self.absorb();
        is_stored
    }

    /// Returns whether the correlator had anything to commit.
    fn correlate(&mut self) -> Result<bool, StoreError> {
        let mut worked = false;
        while let Some(changes) = self.decide()? {
            self.commit(&changes);
            worked = true;
        }
        Ok(worked)
    }

    /// The receiver gets the acknowledgement.
    pub fn submit(&mut self, batch: Batch) -> mpsc::Receiver<Result<(), StoreError>> {
        let (sender, receiver) = mpsc::channel();
        self.correlator.submit(Arc::new(batch), move |result| sender.send(result).unwrap());
        receiver
    }

    pub fn intake(&mut self, batch: Batch) -> Result<(), StoreError> {
        let reply = self.submit(batch);
        self.correlate()?;
        reply.try_recv().expect("the batch is answered")
    }

    pub fn prune(&mut self) {
        self.correlator.maintain().unwrap();
        self.absorb();
        while self.pruner.step(&mut self.scheduler, self.correlator.status().horizon).unwrap() {}
    }

    pub fn due(&self) -> Vec<ScheduleKey> {
        self.wakes.iter().filter(|&(_, &wake)| wake <= self.now()).map(|(&key, _)| key).collect()
    }

    /// Returns whether any wake-up moved, which none does while the database's clock has yet to reach it.
    pub fn settle(&mut self, keys: &[ScheduleKey]) -> Result<bool, StoreError> {
        let before = self.wakes.clone();
        self.scheduler.settle(keys)?;
        self.absorb();
        Ok(self.wakes != before)
    }

    pub fn absorb(&mut self) {
        let effects = self.scheduler.take_effects();
        for arm in effects.arms {
            match arm {
                Arm::Wake { revision, at: Some(at) } => self.wakes.insert(revision.key, at),
                Arm::Wake { revision, at: None } => self.wakes.remove(&revision.key),
                Arm::Remove(key) => self.wakes.remove(&key),
            };
        }
        for update in effects.updates {
            match update.run.state.has_ended() {
                true => self.unfinished.remove(&update.run.id.number),
                false => self.unfinished.insert(update.run.id.number, update),
            };
        }
        self.pruner.note_endings(effects.to_trim);
        self.has_jobs |= effects.has_jobs;
        if effects.has_events {
            self.correlator.check_inbox();
        }
    }

    pub fn save(&mut self, save: Save) -> Result<Vec<Change>, Refusal> {
        self.scheduler.save(&[SaveRequest { actor: "test".into(), save }]).remove(0)
    }

    pub fn apply(&mut self, text: &str) -> Result<Vec<Change>, Refusal> {
        let parsed = downbeat_core::definition::read(text).map_err(Refusal::Invalid)?;
        self.save(Save::Apply(parsed, Default::default()))
    }

    pub fn batch(&self, events: &[Event]) -> Batch {
        let subscriptions = self.subscriptions.current();
        Batch { events: events.iter().map(|event| subscriptions.prepare(event.clone())).collect(), ..Batch::default() }
    }
}

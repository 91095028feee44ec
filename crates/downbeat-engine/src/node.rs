//! What every part of a running node shares.

use std::sync::atomic::{AtomicBool, AtomicI64, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};

use downbeat_core::Time;
use downbeat_core::schedule::Schedule;
use downbeat_core::target::Destination;
use downbeat_core::time::millis;
use downbeat_scheduler::{SchedulerSettings, SubscriptionCache};
use downbeat_store::{Reader, Store, StoreError};
use parking_lot::RwLock;
use rustc_hash::FxHashSet;
use tokio::sync::watch;

use crate::clock::NodeClock;
use crate::mailbox::{CorrelatorMailbox, DispatcherMailbox};
use crate::metrics::Metrics;
use crate::settings::Settings;

pub struct Node {
    pub settings: Settings,
    pub store: Store,
    pub clock: Arc<NodeClock>,
    pub metrics: Metrics,
    pub dispatcher: DispatcherMailbox,
    pub correlator: CorrelatorMailbox,
    pub subscriptions: Arc<SubscriptionCache>,
    pub full_destinations: Arc<FullDestinations>,
    pub lease: LeaseState,
    /// Those that it has yet to hand over are counted.
    pub shards_owned: AtomicUsize,
    /// None of the work that runs depend on is failing.
    pub store_is_up: AtomicBool,
    pub on_hold: AtomicBool,
    /// When the last hold ended, in epoch milliseconds.
    pub released_at: AtomicI64,
    pub restored_at: OnceLock<Time>,
    pub inbox_is_full: AtomicBool,
    /// The correlator has loaded its shards.
    pub takes_events: AtomicBool,
    /// No duplicate key from before this counts, in epoch milliseconds.
    pub duplicate_horizon: AtomicI64,
    /// Its schedules have been armed.
    pub armed: AtomicBool,
    pub leaving: AtomicBool,
    /// A shutdown has waited as long as it may for the attempts that are out.
    pub out_of_time: watch::Sender<bool>,
    pub stopped: AtomicBool,
    /// How many runs the delivery queue holds.
    pub unfinished_runs: AtomicUsize,
}

/// Whether the lease is safely fresh. A node that was frozen finds that it is not, and sends nothing.
#[derive(Default)]
pub struct LeaseState {
    /// In milliseconds of monotonic time.
    pub fresh_until: AtomicI64,
    /// The lease's id for this node, and the one that the node's work in memory was taken on under.
    pub leased_as: AtomicI64,
    pub working_as: AtomicI64,
}

/// The destinations that have as many pending runs as they may.
#[derive(Default)]
pub struct FullDestinations(RwLock<FxHashSet<Arc<str>>>);

impl FullDestinations {
    pub fn holds(&self, schedule: &Schedule, has_conductor: bool) -> bool {
        let full = self.0.read();
        !full.is_empty() && full.contains(&*Destination::of(schedule, has_conductor).name())
    }

    pub fn set(&self, name: Arc<str>, is_full: bool) {
        if !is_full {
            self.0.write().remove(&name);
        } else if self.0.write().insert(name.clone()) {
            tracing::warn!(target = &*name, "the target's backlog is full");
        }
    }

    pub fn clear(&self) {
        self.0.write().clear();
    }
}

impl Node {
    pub fn new(settings: Settings, store: Store) -> Node {
        Node {
            clock: Arc::new(NodeClock::new(settings.clock.clone())),
            settings,
            store,
            metrics: Default::default(),
            dispatcher: Default::default(),
            correlator: Default::default(),
            subscriptions: Default::default(),
            full_destinations: Default::default(),
            lease: Default::default(),
            shards_owned: Default::default(),
            store_is_up: Default::default(),
            on_hold: Default::default(),
            released_at: Default::default(),
            restored_at: Default::default(),
            inbox_is_full: Default::default(),
            takes_events: Default::default(),
            duplicate_horizon: Default::default(),
            armed: Default::default(),
            leaving: Default::default(),
            out_of_time: Default::default(),
            stopped: Default::default(),
            unfinished_runs: Default::default(),
        }
    }

    pub fn scheduler_settings(&self) -> SchedulerSettings {
        let (settings, clock, full_destinations) = (&self.settings, self.clock.clone(), self.full_destinations.clone());
        let has_conductor = settings.conductor.is_some();
        SchedulerSettings {
            node_clock: Arc::new(move || clock.now()),
            is_full: Arc::new(move |schedule| full_destinations.holds(schedule, has_conductor)),
            has_conductor,
            start_on_hold: settings.paused,
            most_queued: settings.most_pending.try_into().unwrap_or(u32::MAX),
            most_waiting: settings.most_waiting,
            duplicate_window: settings.duplicate_window,
            most_duplicate_keys: settings.most_duplicate_keys,
            samples_per_second: settings.samples_per_second,
            history: settings.history,
        }
    }

    pub fn may_send(&self) -> bool {
        let LeaseState { fresh_until, leased_as, working_as } = &self.lease;
        millis(self.clock.monotonic()) < fresh_until.load(SeqCst) && leased_as.load(SeqCst) == working_as.load(SeqCst)
    }

    /// Resolves when a shutdown cuts off the attempts that are out.
    pub async fn cut_off(&self) {
        // It fails only without a sender, and the node has one.
        let _ = self.out_of_time.subscribe().wait_for(|&is_out| is_out).await;
    }

    /// Reads on a thread that may block.
    pub async fn read<T, E>(&self, read: impl FnOnce(&mut Reader) -> Result<T, E> + Send + 'static) -> Result<T, E>
    where
        T: Send + 'static,
        E: From<StoreError> + Send + 'static,
    {
        let store = self.store.clone();
        let result = tokio::task::spawn_blocking(move || store.read(read)).await;
        result.unwrap_or_else(|error| Err(StoreError::Unavailable(format!("a read was cut short: {error}")).into()))
    }
}

//! What every part of a running node shares.

use std::sync::atomic::{AtomicBool, AtomicI64, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};

use downbeat_core::Time;
use downbeat_core::time::millis;
use downbeat_store::ledger::Filters;
use downbeat_store::{Reader, Store, StoreError};
use parking_lot::RwLock;
use tokio::sync::watch;

use crate::actors::Mailbox;
use crate::clock::NodeClock;
use crate::courier::FullLanes;
use crate::metrics::Metrics;
use crate::settings::Settings;

pub struct Node {
    pub settings: Settings,
    pub store: Store,
    pub clock: Arc<NodeClock>,
    pub metrics: Metrics,
    pub mailbox: Mailbox,
    pub filters: RwLock<Arc<Filters>>,
    pub full_lanes: Arc<FullLanes>,
    pub tenure: Tenure,
    pub on_hold: AtomicBool,
    /// When the last hold ended, in epoch milliseconds.
    pub released_at: AtomicI64,
    pub restored_at: OnceLock<Time>,
    pub inbox_is_full: AtomicBool,
    /// Its schedules have been armed.
    pub armed: AtomicBool,
    pub leaving: AtomicBool,
    /// A shutdown has waited as long as it may for the attempts that are out.
    pub out_of_time: watch::Sender<bool>,
    pub stopped: AtomicBool,
    /// How many runs the courier holds.
    pub unfinished_runs: AtomicUsize,
}

/// Whether the lease is safely fresh. A node that was frozen finds that it is not, and sends nothing.
#[derive(Default)]
pub struct Tenure {
    /// In milliseconds of monotonic time.
    pub fresh_until: AtomicI64,
    /// The lease's id for this node, and the one that the node's work in memory was taken on under.
    pub leased_as: AtomicI64,
    pub working_as: AtomicI64,
}

impl Node {
    pub fn may_send(&self) -> bool {
        let Tenure { fresh_until, leased_as, working_as } = &self.tenure;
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

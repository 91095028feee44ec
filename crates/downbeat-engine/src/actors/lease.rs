//! Renews the node's lease, on a thread and a connection of its own so that no other work can delay it.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use downbeat_core::time::millis;
use downbeat_store::{Lease, Share, StoreError};

use crate::node::Node;

/// A released shard waits at most one renewal for its next owner.
const RENEWALS_PER_LEASE: u32 = 16;
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

pub struct LeaseRenewer {
    pub node: Arc<Node>,
    pub lease: Lease,
}

impl LeaseRenewer {
    pub fn renew(&mut self) -> Result<Share, StoreError> {
        let Node { clock, lease: state, settings, store, metrics, leaving, .. } = &*self.node;
        if leaving.load(SeqCst) {
            self.lease.prepare_to_leave();
        }
        let (began, asked_at) = (clock.monotonic(), clock.wall());
        let share = self.lease.renew(|| clock.wall())?;
        state.leased_as.store(share.node, SeqCst);
        if store.is_exclusive() {
            state.fresh_until.store(i64::MAX, SeqCst);
        } else {
            // The last quarter is the margin for a request that is already on its way.
            state.fresh_until.store(millis(began + settings.lease * 3 / 4), SeqCst);
            clock.compare(began, share.database_time);
            metrics.clock_skew.set((asked_at.millis() - share.database_time.millis()) as f64 / 1000.0);
        }
        metrics.shards_unowned.set(share.unowned as i64);
        Ok(share)
    }

    /// Goes on until the node has stopped. Unpark the thread to make it look at once.
    pub fn run(mut self) {
        let (node, mut failing, mut recorded_at) = (self.node.clone(), false, Instant::now());
        while !node.stopped.load(SeqCst) {
            // A renewal that fails too means that the database is away for everyone, and nobody would do better.
            if failing || node.store_is_up.load(SeqCst) {
                recorded_at = Instant::now();
            }
            // A node that alone cannot record lets its lease run out. Nobody can take a file's shards.
            let is_renewing = !node.store.is_exclusive() && recorded_at.elapsed() < node.settings.lease;
            if is_renewing || node.leaving.load(SeqCst) {
                let renewed = catch_unwind(AssertUnwindSafe(|| self.renew())).unwrap_or_else(|_| {
                    node.metrics.actor_restarts.inc();
                    Err(StoreError::Unavailable("renewing it panicked".into()))
                });
                match renewed {
                    Ok(share) => {
                        failing = false;
                        node.dispatcher.share(share);
                    }
                    Err(_) if failing => {}
                    Err(error) => {
                        failing = true;
                        tracing::warn!(%error, "the lease was not renewed");
                    }
                }
            }
            std::thread::park_timeout(LONGEST_PAUSE.min(node.settings.lease / RENEWALS_PER_LEASE));
        }
        if let Err(error) = self.lease.leave() {
            tracing::warn!(%error, "the node could not sign off; its lease will run out");
        }
    }
}

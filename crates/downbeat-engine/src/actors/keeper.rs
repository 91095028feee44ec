//! Renews the node's lease, on a thread and a connection of its own so that no other work can delay it.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use downbeat_core::time::millis;
use downbeat_store::{Lease, Share, StoreError};

use crate::node::Node;

/// A released shard waits at most one round for its next holder.
const ROUNDS_PER_LEASE: u32 = 16;
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

pub struct Keeper {
    pub node: Arc<Node>,
    pub lease: Lease,
}

impl Keeper {
    pub fn round(&mut self) -> Result<Share, StoreError> {
        let Node { clock, tenure, settings, store, metrics, leaving, .. } = &*self.node;
        if leaving.load(SeqCst) {
            self.lease.prepare_to_leave();
        }
        let (began, asked_at) = (clock.monotonic(), clock.wall());
        let share = self.lease.round(|| clock.wall())?;
        tenure.leased_as.store(share.node, SeqCst);
        if store.is_exclusive() {
            tenure.fresh_until.store(i64::MAX, SeqCst);
        } else {
            // The last quarter is the margin for a request that is already on its way.
            tenure.fresh_until.store(millis(began + settings.lease * 3 / 4), SeqCst);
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
            // A round that fails too means that the database is away for everyone, and nobody would do better.
            if failing || node.metrics.store_up.get() == 1 {
                recorded_at = Instant::now();
            }
            // A node that alone cannot record lets its lease run out. Nobody can take a file's shards.
            let is_renewing = !node.store.is_exclusive() && recorded_at.elapsed() < node.settings.lease;
            if is_renewing || node.leaving.load(SeqCst) {
                match self.round() {
                    Ok(share) => {
                        failing = false;
                        node.mailbox.share(share);
                    }
                    Err(_) if failing => {}
                    Err(error) => {
                        failing = true;
                        tracing::warn!(%error, "the lease was not renewed");
                    }
                }
            }
            std::thread::park_timeout(LONGEST_PAUSE.min(node.settings.lease / ROUNDS_PER_LEASE));
        }
        if let Err(error) = self.lease.leave() {
            tracing::warn!(%error, "the node could not sign off; its lease will run out");
        }
    }
}

//! What a source has of its node. Matching happens here, on the caller's thread.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use downbeat_core::Time;
use downbeat_core::event::Event;
use downbeat_core::schedule::Revision;
use downbeat_scheduler::{Batch, Prepared};
use downbeat_store::{Position, StoreError};

use crate::mailbox::Reply;
use crate::node::Node;

#[derive(Clone)]
pub struct Intake(Arc<Node>);

impl Intake {
    pub(crate) fn new(node: Arc<Node>) -> Intake {
        Intake(node)
    }

    pub fn store_id(&self) -> &str {
        self.0.store.id()
    }

    /// The first start of a store that was made from a backup.
    pub fn restored_at(&self) -> Option<Time> {
        self.0.restored_at.get().copied()
    }

    /// By this machine's clock, as a producer on it would date a record.
    pub fn wall_time(&self) -> Time {
        self.0.clock.wall()
    }

    pub fn prepare(&self, event: Event) -> Prepared {
        self.0.subscriptions.current().prepare(event)
    }

    /// Whether it is for a schedule whose target has a full backlog, or whose shards' owners have fallen as far behind.
    pub fn is_blocked(&self, prepared: &Prepared) -> bool {
        self.blocked_at(prepared).is_some()
    }

    pub(crate) fn blocked_at<'a>(&self, prepared: &'a Prepared) -> Option<&'a str> {
        let inbox_is_full = self.0.inbox_is_full.load(SeqCst);
        let has_conductor = self.0.settings.conductor.is_some();
        let is_full = |revision: &Revision| {
            self.0.full_destinations.holds(&revision.schedule, has_conductor)
                && !self.0.subscriptions.current().is_paused(revision.key)
        };
        prepared.schedules().find(|revision| inbox_is_full || is_full(revision)).map(|full| &*full.schedule.name)
    }

    /// Resolves once the batch is durable. A batch that fails may have been stored, and sending it again is safe.
    pub fn submit(&self, batch: impl Into<Arc<Batch>>) -> Reply<(), StoreError> {
        self.0.correlator.submit(batch.into())
    }

    /// Blocks.
    pub fn positions(&self) -> Result<Vec<Position>, StoreError> {
        self.0.store.read(|reader| reader.positions())
    }

    pub fn count_tombstones(&self, count: u64) {
        self.0.metrics.events.get_or_create(&[("outcome", "tombstone")]).inc_by(count);
    }
}

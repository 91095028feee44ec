//! Where events come in, from HTTP and from Kafka. Matching happens here, on the caller's thread.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use downbeat_core::Time;
use downbeat_core::event::Event;
use downbeat_core::schedule::Revision;
use downbeat_store::StoreError;
pub use downbeat_store::ledger::{Batch, Gap, Position, Prepared, Unreadable};

use crate::actors::Reply;
use crate::node::Node;

#[derive(Clone)]
pub struct Intake(pub(crate) Arc<Node>);

impl Intake {
    pub fn store_id(&self) -> &str {
        self.0.store.id()
    }

    /// The first start of a store that was made from a backup.
    pub fn restored_at(&self) -> Option<Time> {
        self.0.restored_at.get().copied()
    }

    pub fn prepare(&self, event: Event) -> Prepared {
        let filters = self.0.filters.read().clone();
        filters.prepare(event)
    }

    /// Whether it is for a schedule whose target has a full backlog, or whose holders have fallen as far behind.
    pub fn is_blocked(&self, prepared: &Prepared) -> bool {
        self.blocked_at(prepared).is_some()
    }

    pub(crate) fn blocked_at<'a>(&self, prepared: &'a Prepared) -> Option<&'a str> {
        let inbox_is_full = self.0.inbox_is_full.load(SeqCst);
        let has_conductor = self.0.settings.conductor.is_some();
        let is_full = |revision: &Revision| {
            self.0.full_lanes.holds(&revision.schedule, has_conductor) && !self.0.filters.read().is_paused(revision.key)
        };
        prepared.schedules().find(|revision| inbox_is_full || is_full(revision)).map(|full| &*full.schedule.name)
    }

    /// Resolves once the batch is durable. A batch that fails may have been stored, and sending it again is safe.
    pub fn submit(&self, batch: impl Into<Arc<Batch>>) -> Reply<(), StoreError> {
        self.0.mailbox.intake(batch.into())
    }

    /// Blocks.
    pub fn positions(&self) -> Result<Vec<Position>, StoreError> {
        self.0.store.read(|reader| reader.positions())
    }

    pub fn count_tombstones(&self, count: u64) {
        self.0.metrics.events.get_or_create(&[("outcome", "tombstone")]).inc_by(count);
    }
}

//! Carries records to the store in batches: one fills while the one before it commits.
//!
//! A batch is sent again until it is stored, and the next waits for it, so a position never passes an unstored record.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::oneshot::Receiver;
use tokio::sync::oneshot::error::TryRecvError;

use super::offsets::{Offsets, positions};
use super::topic_ids::TopicIds;
use super::{Failure, Shared};
use downbeat_scheduler::Prepared;
use downbeat_scheduler::Unreadable;
use downbeat_scheduler::{Batch, MOST_WEIGHT};

/// A record that matches many schedules, or is large, counts as many.
const MAX_WEIGHT: usize = 3 * MOST_WEIGHT;
const MAX_BYTES: usize = 16 << 20;
/// Records that are slow to match must not hold back those already read.
const MAX_FILLING: Duration = Duration::from_millis(50);
const RETRY_PAUSE: Duration = Duration::from_millis(250);

#[derive(Default)]
pub(super) struct OpenBatch {
    events: Vec<Prepared>,
    unreadable: Vec<Unreadable>,
    tombstones: u64,
    weight: usize,
    bytes: usize,
    begun: Option<Instant>,
}

/// What one record turned out to be.
pub(super) enum Item {
    Event(Prepared),
    Unreadable(Unreadable),
    Tombstone,
}

impl OpenBatch {
    pub fn push(&mut self, item: Item) {
        self.begun.get_or_insert_with(Instant::now);
        self.weight += if let Item::Event(prepared) = &item { prepared.weight() } else { 1 };
        match item {
            Item::Event(prepared) => {
                self.bytes += prepared.event.json().len();
                self.events.push(prepared);
            }
            Item::Unreadable(unreadable) => {
                self.bytes += unreadable.body.len();
                self.unreadable.push(unreadable);
            }
            Item::Tombstone => self.tombstones += 1,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.weight == 0
    }

    pub fn is_full(&self) -> bool {
        self.weight >= MAX_WEIGHT || self.bytes >= MAX_BYTES
    }

    pub fn is_stale(&self) -> bool {
        self.begun.is_some_and(|begun| begun.elapsed() >= MAX_FILLING)
    }
}

/// A batch on its way into the store.
pub(super) struct Submission {
    batch: Arc<Batch>,
    tombstones: u64,
    pub positions: Offsets,
    reply: Receiver<Result<(), downbeat_store::StoreError>>,
}

impl Submission {
    pub fn start(batch: OpenBatch, offsets: Offsets, ids: &TopicIds, shared: &Shared) -> Submission {
        let OpenBatch { events, unreadable, tombstones, .. } = batch;
        let batch =
            Arc::new(Batch { events, unreadable, positions: positions(ids.keyed(&offsets)), ..Batch::default() });
        Submission { reply: shared.intake.submit(batch.clone()), batch, tombstones, positions: offsets }
    }

    /// Whether the batch is stored. With `wait`, false means that an attempt failed and the next has begun.
    pub fn is_stored(&mut self, wait: bool, shared: &Shared) -> bool {
        let reply = match self.reply.try_recv() {
            Err(TryRecvError::Empty) if !wait => return false,
            Err(TryRecvError::Empty) => futures::executor::block_on(&mut self.reply).ok(),
            reply => reply.ok(),
        };
        let result: Result<(), Failure> = reply.map_or(Err("it gave no answer".into()), |result| Ok(result?));
        shared.status.report("store", result.as_ref().err().map(Failure::to_string));
        if result.is_ok() {
            shared.intake.count_tombstones(self.tombstones);
            return true;
        }
        shared.sleep(RETRY_PAUSE);
        self.reply = shared.intake.submit(self.batch.clone());
        false
    }
}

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
use crate::intake::{Batch, Prepared, Unreadable};

const MAX_RECORDS: usize = 12_000;
const MAX_BYTES: usize = 16 << 20;
/// Records that are slow to match must not hold back those already read.
const MAX_FILLING: Duration = Duration::from_millis(50);
const RETRY_PAUSE: Duration = Duration::from_millis(250);

#[derive(Default)]
pub(super) struct Load {
    events: Vec<Prepared>,
    unreadable: Vec<Unreadable>,
    tombstones: u64,
    records: usize,
    bytes: usize,
    begun: Option<Instant>,
}

/// What one record turned out to be.
pub(super) enum Item {
    Event(Prepared),
    Unreadable(Unreadable),
    Tombstone,
}

impl Load {
    pub fn push(&mut self, item: Item) {
        self.begun.get_or_insert_with(Instant::now);
        self.records += 1;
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
        self.records == 0
    }

    pub fn is_full(&self) -> bool {
        self.records >= MAX_RECORDS || self.bytes >= MAX_BYTES
    }

    pub fn is_stale(&self) -> bool {
        self.begun.is_some_and(|begun| begun.elapsed() >= MAX_FILLING)
    }
}

/// A batch on its way into the store.
pub(super) struct Flight {
    batch: Arc<Batch>,
    tombstones: u64,
    pub positions: Offsets,
    reply: Receiver<Result<(), downbeat_store::StoreError>>,
}

impl Flight {
    pub fn start(load: Load, offsets: Offsets, ids: &TopicIds, shared: &Shared) -> Flight {
        let Load { events, unreadable, tombstones, .. } = load;
        let batch =
            Arc::new(Batch { events, unreadable, positions: positions(ids.keyed(&offsets)), ..Batch::default() });
        Flight { reply: shared.intake.submit(batch.clone()), batch, tombstones, positions: offsets }
    }

    /// Whether the batch is stored. With `wait`, false means that an attempt failed and the next has begun.
    pub fn has_landed(&mut self, wait: bool, shared: &Shared) -> bool {
        let reply = match self.reply.try_recv() {
            Err(TryRecvError::Empty) if !wait => return false,
            Err(TryRecvError::Empty) => futures::executor::block_on(&mut self.reply).ok(),
            reply => reply.ok(),
        };
        let result: Result<(), Failure> = reply.map_or(Err("it gave no answer".into()), |result| Ok(result?));
        shared.board.report("store", result.as_ref().err().map(Failure::to_string));
        if result.is_ok() {
            shared.intake.count_tombstones(self.tombstones);
            return true;
        }
        shared.sleep(RETRY_PAUSE);
        self.reply = shared.intake.submit(self.batch.clone());
        false
    }
}

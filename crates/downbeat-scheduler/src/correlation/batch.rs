//! What sources submit, and the queue in which it waits until all of it is stored.

use std::collections::VecDeque;
use std::sync::Arc;

use downbeat_core::key::ScheduleKey;
use downbeat_store::{Position, Result, StoreError};

use crate::subscriptions::Prepared;

/// What one request or one poll of Kafka brought. A heavy one is stored in parts, with its positions in the last.
#[derive(Debug, Default)]
pub struct Batch {
    pub events: Vec<Prepared>,
    pub unreadable: Vec<Unreadable>,
    pub gaps: Vec<Gap>,
    /// Each is stored only where there is none yet, so of nodes that begin together the first decides.
    pub first_positions: Vec<Position>,
    pub positions: Vec<Position>,
}

#[derive(Clone, Debug)]
pub struct Unreadable {
    pub origin: String,
    pub reason: String,
    pub body: Vec<u8>,
}

/// Records that Kafka no longer had. It is ignored if another consumer has moved the position from `from`.
#[derive(Clone, Debug)]
pub struct Gap {
    pub origin: String,
    pub reason: String,
    pub from: Position,
    pub to: Position,
}

pub type Reply = Box<dyn FnOnce(Result<()>) + Send>;

/// Where to go on in a list of events: an event, and the first of its schedules that has yet to have it.
#[derive(Clone, Copy, Debug, Default)]
pub struct EventCursor {
    pub event: usize,
    pub schedule: Option<ScheduleKey>,
}

/// Where to go on in the queue. Batches are numbered as they come.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cursor {
    pub batch: usize,
    pub within: EventCursor,
}

#[derive(Default)]
pub struct BatchQueue {
    batches: VecDeque<(Arc<Batch>, Reply)>,
    /// It is always in the first batch.
    stored: Cursor,
    decided: Cursor,
}

impl BatchQueue {
    pub fn push(&mut self, batch: Arc<Batch>, reply: Reply) {
        self.batches.push_back((batch, reply));
    }

    pub fn len(&self) -> usize {
        self.batches.len()
    }

    pub fn decided(&self) -> Cursor {
        self.decided
    }

    pub fn get(&self, cursor: Cursor) -> Option<&Arc<Batch>> {
        self.batches.get(cursor.batch - self.stored.batch).map(|(batch, _)| batch)
    }

    pub fn decide_through(&mut self, cursor: Cursor) {
        self.decided = cursor;
    }

    /// Acknowledges the batches before `cursor`.
    pub fn confirm_through(&mut self, cursor: Cursor) {
        if let Some(count) = cursor.batch.checked_sub(self.stored.batch) {
            self.batches.drain(..count).for_each(|(_, reply)| reply(Ok(())));
            self.stored = cursor;
        }
    }

    /// What is not stored will be decided again.
    pub fn rewind(&mut self) {
        self.decided = self.stored;
    }

    pub fn refuse_all(&mut self, error: &StoreError) {
        // A number is left out, so that a late confirmation of these batches is behind the cursor.
        self.stored = Cursor { batch: self.stored.batch + self.batches.len() + 1, within: EventCursor::default() };
        self.rewind();
        self.batches.drain(..).for_each(|(_, reply)| reply(Err(error.clone())));
    }
}

//! What the correlator is told, in order. It refuses batches past a limit, and the rest follows commits and heartbeats.

use std::sync::Arc;

use downbeat_scheduler::{Batch, Changes, OwnedShards, Receipt};
use downbeat_store::StoreError;
use tokio::sync::oneshot;

use super::{Mailbox, Reply};

pub enum ToCorrelator {
    Batch(Arc<Batch>, oneshot::Sender<Result<(), StoreError>>),
    /// The changes come back with it, so that freeing them is not the dispatcher's work.
    Receipt(Receipt, Arc<Changes>),
    /// The dispatcher numbers these, and waits for the answer before it releases a shard.
    Own(OwnedShards, u64),
    CheckInbox,
    Heartbeat,
}

pub type CorrelatorMailbox = Mailbox<Vec<ToCorrelator>>;

impl CorrelatorMailbox {
    pub fn send(&self, message: ToCorrelator) {
        self.post(|queue| queue.push(message));
    }

    pub fn refuse(&self, changes: Arc<Changes>, error: &StoreError) {
        self.send(ToCorrelator::Receipt(changes.failure(error.clone()), changes));
    }

    pub fn submit(&self, batch: Arc<Batch>) -> Reply<(), StoreError> {
        let (sender, receiver) = oneshot::channel();
        self.send(ToCorrelator::Batch(batch, sender));
        receiver
    }
}

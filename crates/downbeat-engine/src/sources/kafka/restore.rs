//! After a restore: which records the store that was backed up could have read. Nothing tells which it did.

use downbeat_core::Time;
use rdkafka::message::BorrowedMessage;
use rdkafka::{Message, Offset};

use super::offsets::{OffsetAndEpoch, Offsets};
use super::{Failure, Partition, Shared};

/// A stored position under this partition number says that the ends have been stored.
const STORED: i32 = -1;

/// Where a partition ended when the restored store first reached the brokers.
#[derive(Clone, Copy)]
pub(super) struct EndAtRestore {
    end: OffsetAndEpoch,
    restored_at: Time,
}

impl EndAtRestore {
    /// `key` is what the partition's own position is stored under.
    pub fn of(key: Partition, stored: &Offsets, restored_at: Time) -> Option<EndAtRestore> {
        Some(EndAtRestore { end: *stored.get(&end_key(key, restored_at))?, restored_at })
    }

    /// For a record from before the restore, when it counts as having arrived.
    pub fn arrival(self, message: &BorrowedMessage) -> Option<Time> {
        let (at, latest) = (OffsetAndEpoch::of(message), self.restored_at.just_before());
        let is_earlier = at.offset < self.end.offset && self.end.epoch.is_none_or(|epoch| at.epoch <= Some(epoch));
        is_earlier.then(|| message.timestamp().to_millis().map_or(latest, Time::from_millis).min(latest))
    }
}

/// No topic has a colon in its name.
fn end_key((name, number): Partition, restored_at: Time) -> Partition {
    (format!("restored:{}:{name}", restored_at.millis()), number)
}

impl Shared {
    /// Stores the ends, once for each restore. Returns all stored positions.
    pub(super) fn store_ends_at(&self, restored_at: Time) -> Result<Offsets, Failure> {
        let (stored, marker) = (self.stored()?, end_key((String::new(), STORED), restored_at));
        if stored.contains_key(&marker) {
            return Ok(stored);
        }
        let found = self.subscriptions.iter().map(|entry| self.partitions(entry)).collect::<Result<Vec<_>, _>>()?;
        let partitions: Vec<Partition> = found.into_iter().flatten().flatten().collect();
        let ends = self.identify(&partitions)?.keyed(&self.offsets(partitions, Offset::End)?);
        let ends = ends.into_iter().map(|(key, end)| (end_key(key, restored_at), end));
        self.store_first(ends.chain([(marker, OffsetAndEpoch::default())]).collect())?;
        self.stored()
    }
}

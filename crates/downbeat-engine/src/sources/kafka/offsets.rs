//! Offsets with their leader epochs, on their way to and from librdkafka and the store.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::KafkaResult;
use rdkafka::message::BorrowedMessage;
use rdkafka::{Message, Offset, TopicPartitionList, bindings as native};

use super::{Failure, Partition};
use crate::kafka::context::Context;
use downbeat_store::Position;

pub(super) const TIMEOUT: Duration = Duration::from_secs(3);

pub(super) type Offsets = BTreeMap<Partition, OffsetAndEpoch>;

/// A partition that loses its tail uses offsets again, but under a later leader epoch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct OffsetAndEpoch {
    pub offset: i64,
    pub epoch: Option<i32>,
}

impl OffsetAndEpoch {
    fn new(offset: i64, native_epoch: i32) -> OffsetAndEpoch {
        OffsetAndEpoch { offset, epoch: (native_epoch >= 0).then_some(native_epoch) }
    }

    pub fn of(message: &BorrowedMessage) -> OffsetAndEpoch {
        // SAFETY: rdkafka has no wrapper for it. It only reads the message, which is alive.
        OffsetAndEpoch::new(message.offset(), unsafe { native::rd_kafka_message_leader_epoch(message.ptr()) })
    }

    /// The position once `record` has been read. Its epoch may be that of a leader who came after the record.
    pub fn past(self, record: OffsetAndEpoch) -> OffsetAndEpoch {
        OffsetAndEpoch { offset: record.offset + 1, epoch: self.epoch.max(record.epoch) }
    }

    pub fn position(self, (topic, partition): Partition) -> Position {
        Position { topic, partition, next: self.offset, epoch: self.epoch }
    }
}

pub(super) fn positions(offsets: Offsets) -> Vec<Position> {
    offsets.into_iter().map(|(partition, at)| at.position(partition)).collect()
}

/// Given the epochs, librdkafka checks its positions whenever a leader changes.
pub(super) fn list(offsets: impl IntoIterator<Item = (Partition, OffsetAndEpoch)>) -> KafkaResult<TopicPartitionList> {
    let mut list = TopicPartitionList::new();
    for (index, ((topic, number), at)) in offsets.into_iter().enumerate() {
        list.add_partition(&topic, number).set_offset(Offset::Offset(at.offset))?;
        // SAFETY: the element at this index has just been added.
        unsafe {
            native::rd_kafka_topic_partition_set_leader_epoch((*list.ptr()).elems.add(index), at.epoch.unwrap_or(-1))
        };
    }
    Ok(list)
}

/// The first offsets, or the ends with the epochs of the present leaders. For a client that reads only committed
/// records, an end is the start of the oldest open transaction, if there is one.
/// A number asks for the first record stamped at that time or later, and partitions without one are left out.
pub(super) fn fetch(
    client: &BaseConsumer<Context>,
    partitions: impl IntoIterator<Item = Partition>,
    which: Offset,
) -> Result<Offsets, Failure> {
    let mut question = TopicPartitionList::new();
    for (topic, number) in partitions.into_iter().collect::<BTreeSet<_>>() {
        question.add_partition_offset(&topic, number, which)?;
    }
    if question.count() == 0 {
        return Ok(Offsets::new());
    }
    let answer = crate::kafka::context::ask(client, |client| client.offsets_for_times(question, TIMEOUT))?;
    // SAFETY: it is called only with the index of an element.
    let epoch = |index| unsafe { native::rd_kafka_topic_partition_get_leader_epoch((*answer.ptr()).elems.add(index)) };
    let elements = answer.elements();
    let offsets =
        elements.iter().enumerate().filter_map(|(index, found)| match (found.error(), found.offset(), which) {
            (Ok(()), Offset::Offset(offset), _) => {
                Some(Ok(((found.topic().to_owned(), found.partition()), OffsetAndEpoch::new(offset, epoch(index)))))
            }
            (Ok(()), Offset::End, Offset::Offset(_)) => None,
            _ => Some(Err(format!("{}/{} has no leader that answers", found.topic(), found.partition()).into())),
        });
    offsets.collect()
}

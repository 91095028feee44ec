//! Turns one Kafka record into something to store. Nothing in a record can stop its partition.

use std::panic::{AssertUnwindSafe, catch_unwind};

use downbeat_core::Time;
use downbeat_core::event::Record;
use rdkafka::Message;
use rdkafka::message::{BorrowedMessage, Headers};

use super::Shared;
use super::offsets::OffsetAndEpoch;
use super::pipeline::Item;
use downbeat_scheduler::Unreadable;

pub(super) fn read(message: &BorrowedMessage, topic: &str, is_plain: bool, shared: &Shared) -> Item {
    let max_bytes = shared.settings.max_event_bytes;
    let record = Record {
        topic,
        partition: message.partition(),
        offset: message.offset(),
        value: message.payload(),
        ..Record::default()
    };
    // rdkafka panics on a header name that is not UTF-8.
    let read = catch_unwind(AssertUnwindSafe(|| {
        let headers = message.headers().into_iter().flat_map(Headers::iter);
        let headers: Vec<_> = headers.filter_map(|header| Some((header.key, header.value?))).collect();
        let record = Record { headers: &headers, ..record };
        let event = if is_plain {
            let timestamp = message.timestamp().to_millis().map(Time::from_millis);
            Record { key: message.key(), timestamp, leader_epoch: OffsetAndEpoch::of(message).epoch, ..record }
                .wrap(max_bytes)
        } else {
            record.read(max_bytes)
        };
        let item = |event| Item::Event(shared.intake.prepare(event));
        event
            .map(|event| event.map_or(Item::Tombstone, item))
            .map_err(|refusal| (refusal.to_string(), record.remains(max_bytes)))
    }));
    let failed = |_| Err(("reading it failed; are its header names UTF-8?".into(), record.remains(max_bytes)));
    read.unwrap_or_else(failed)
        .unwrap_or_else(|(reason, body)| Item::Unreadable(Unreadable { origin: record.origin(), reason, body }))
}

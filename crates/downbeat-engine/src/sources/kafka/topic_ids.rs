//! Tells a topic from an earlier one of the same name. librdkafka carries its offset over from one to the other.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString};
use std::time::Duration;

use rdkafka::bindings as native;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::{KafkaError, KafkaResult};
use rdkafka::types::{RDKafkaAdminOp, RDKafkaRespErr};

use super::Partition;
use super::offsets::Offsets;
use crate::kafka::context::Context;

/// For each topic, the name that its positions are stored under: `NAME#ID`, or `NAME` where the broker gives no ids.
/// So a consumer that has yet to notice a new topic cannot move that topic's positions.
#[derive(Clone, Default)]
pub(super) struct TopicIds(pub BTreeMap<String, String>);

impl TopicIds {
    pub fn key(&self, (topic, number): &Partition) -> Partition {
        (self.0.get(topic).unwrap_or(topic).clone(), *number)
    }

    pub fn keyed(&self, offsets: &Offsets) -> Offsets {
        offsets.iter().map(|(partition, &next)| (self.key(partition), next)).collect()
    }

    pub fn has_id(&self, topic: &str) -> bool {
        self.0.get(topic).is_some_and(|stored_name| stored_name != topic)
    }

    pub fn without_id(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str).filter(|topic| !self.has_id(topic))
    }

    /// A topic that `newer` knows by another id.
    pub fn replaced_in(&self, newer: &TopicIds) -> Option<&str> {
        self.0.iter().find(|(topic, id)| newer.0.get(*topic).is_some_and(|new| new != *id)).map(|(topic, _)| &**topic)
    }

    /// Asks the brokers. Topics that they do not know are left out.
    pub fn fetch(client: &BaseConsumer<Context>, topics: &[&str], timeout: Duration) -> KafkaResult<TopicIds> {
        let names = topics.iter().map(|&topic| CString::new(topic)).collect::<Result<Vec<_>, _>>()?;
        let mut names: Vec<_> = names.iter().map(|name| name.as_ptr()).collect();
        let (client, millis) = (client.client().native_ptr(), timeout.as_millis() as i32);
        // SAFETY: rdkafka has no wrapper for DescribeTopics. librdkafka copies the names and the options, answers
        // every request by its time-out, and each object made here is destroyed once, after its last use.
        unsafe {
            let queue = native::rd_kafka_queue_new(client);
            let collection = native::rd_kafka_TopicCollection_of_topic_names(names.as_mut_ptr(), names.len());
            let options = native::rd_kafka_AdminOptions_new(client, RDKafkaAdminOp::RD_KAFKA_ADMIN_OP_DESCRIBETOPICS);
            let mut complaint = [0; 128];
            native::rd_kafka_AdminOptions_set_request_timeout(options, millis, complaint.as_mut_ptr(), complaint.len());
            native::rd_kafka_DescribeTopics(client, collection, options, queue);
            let reply = native::rd_kafka_queue_poll(queue, 2 * millis);
            let code = if reply.is_null() {
                RDKafkaRespErr::RD_KAFKA_RESP_ERR__TIMED_OUT
            } else {
                native::rd_kafka_event_error(reply)
            };
            let ids = match code {
                RDKafkaRespErr::RD_KAFKA_RESP_ERR_NO_ERROR => Ok(read(reply)),
                code => Err(KafkaError::MetadataFetch(code.into())),
            };
            native::rd_kafka_event_destroy(reply);
            native::rd_kafka_AdminOptions_destroy(options);
            native::rd_kafka_TopicCollection_destroy(collection);
            native::rd_kafka_queue_destroy(queue);
            ids
        }
    }
}

/// Whether `stored_name` is that of `topic` under some id.
pub(super) fn is_of(stored_name: &str, topic: &str) -> bool {
    stored_name != topic && topic_of(stored_name) == topic
}

pub(super) fn topic_of(stored_name: &str) -> &str {
    stored_name.rsplit_once('#').map_or(stored_name, |(topic, _)| topic)
}

/// # Safety
///
/// `reply` is a live and successful reply to DescribeTopics.
unsafe fn read(reply: *mut native::rd_kafka_event_t) -> TopicIds {
    let mut count = 0;
    // SAFETY: everything read here belongs to the reply, and is copied out of it.
    unsafe {
        let result = native::rd_kafka_event_DescribeTopics_result(reply);
        let topics = native::rd_kafka_DescribeTopics_result_topics(result, &mut count);
        let topics = (0..count).map(|index| *topics.add(index));
        let known = topics.filter(|&topic| native::rd_kafka_TopicDescription_error(topic).is_null()).map(|topic| {
            let name = CStr::from_ptr(native::rd_kafka_TopicDescription_name(topic)).to_string_lossy().into_owned();
            let id = native::rd_kafka_TopicDescription_topic_id(topic);
            let halves =
                (native::rd_kafka_Uuid_most_significant_bits(id), native::rd_kafka_Uuid_least_significant_bits(id));
            let stored_name = match halves {
                (0, 0) => name.clone(),
                (high, low) => format!("{name}#{high:016x}{low:016x}"),
            };
            (name, stored_name)
        });
        TopicIds(known.collect())
    }
}

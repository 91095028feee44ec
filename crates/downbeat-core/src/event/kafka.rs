//! The Kafka binding, and the wrapping of records that are not CloudEvents.

use base64::Engine;
use serde_json::json;
use serde_json::value::RawValue;

use super::draft::{Draft, header_text, lower_case, parse};
use super::{
    BASE64, Binary, CONTENT_TYPE, Data, Event, Mode, Refusal, TRACEPARENT, check_size, is_json,
    strip_prefix_ignoring_case,
};
use crate::{Invalid, Time};

const PREFIX: &str = "ce_";
/// The type of a wrapped record. It must not look like one of Downbeat's own events, which most filters ignore.
pub(super) const WRAPPED_TYPE: &str = "kafka.record";

#[derive(Clone, Copy, Debug, Default)]
pub struct Record<'a> {
    pub topic: &'a str,
    pub partition: i32,
    pub offset: i64,
    /// Tells apart the records that have had this offset, in a partition that lost its tail.
    pub leader_epoch: Option<i32>,
    pub timestamp: Option<Time>,
    pub key: Option<&'a [u8]>,
    /// Without those whose value is null.
    pub headers: &'a [(&'a str, &'a [u8])],
    pub value: Option<&'a [u8]>,
}

impl Record<'_> {
    /// `topic/partition/offset`.
    pub fn origin(&self) -> String {
        format!("{}/{}/{}", self.topic, self.partition, self.offset)
    }

    /// The event in this record, in either mode. Nothing for a tombstone.
    pub fn read(&self, max_bytes: usize) -> Result<Option<Event>, Refusal> {
        let attributes = || self.attributes();
        if self.value.is_none() && attributes().next().is_none() {
            return Ok(None);
        }
        let value = self.checked_value(max_bytes)?;
        let content_type = self.content_type()?;
        match Mode::of(content_type)? {
            Mode::Batch => {
                let invalid = Invalid::new("Kafka has no batch mode").fix("send one event in each record");
                return Err(Refusal::UnsupportedFormat(invalid));
            }
            Mode::Structured => return Ok(Some(Event::traced(value, self.header(TRACEPARENT))?)),
            Mode::Binary => {}
        }
        if !attributes().any(|(name, _)| name.eq_ignore_ascii_case("specversion")) {
            // Debezium sends structured events without a content type.
            match Event::traced(value, self.header(TRACEPARENT)) {
                Ok(event) => return Ok(Some(event)),
                Err(invalid) if attributes().next().is_none() => {
                    return Err(invalid.fix("send a valid CloudEvent, or declare the topic plain").into());
                }
                Err(_) => {}
            }
        }
        let mut draft = Draft::new(Data::Bytes(value));
        for (name, value) in attributes() {
            draft.add(lower_case(name), header_text(name, value)?);
        }
        content_type.into_iter().for_each(|content_type| draft.add(CONTENT_TYPE, content_type));
        draft.forget_earlier_values();
        Ok(Some(draft.traced(self.header(TRACEPARENT)).finish()?))
    }

    /// An event whose payload is this record's value and whose id is its position. Nothing for a tombstone.
    pub fn wrap(&self, max_bytes: usize) -> Result<Option<Event>, Refusal> {
        if self.value.is_none() {
            return Ok(None);
        }
        let mut draft = Draft::new(Data::Bytes(self.checked_value(max_bytes)?));
        draft.add("specversion", "1.0");
        draft.add("id", self.origin());
        draft.add("source", format!("/kafka/{}", self.topic));
        draft.add("type", WRAPPED_TYPE);
        draft.add("topic", self.topic);
        if let Some(epoch) = self.leader_epoch {
            draft.add("leaderepoch", epoch.to_string());
        }
        if let Some(key) = self.key.and_then(|key| str::from_utf8(key).ok()) {
            draft.add("partitionkey", key);
        }
        if let Some(timestamp) = self.timestamp {
            draft.add("time", timestamp.to_string());
        }
        if let Some(content_type) = self.content_type()? {
            draft.add(CONTENT_TYPE, content_type);
        }
        Ok(Some(draft.traced(self.header(TRACEPARENT)).finish()?))
    }

    /// What to keep of a record that cannot be read. One in binary mode takes the structured form, faults and all, so
    /// that its headers are not lost and an operator can correct it.
    pub fn remains(&self, max_bytes: usize) -> Vec<u8> {
        let value = self.value.unwrap_or_default();
        let is_binary = self.content_type().is_ok_and(|kind| Mode::of(kind).is_ok_and(|mode| mode == Mode::Binary));
        if !is_binary || self.attributes().next().is_none() || self.checked_value(max_bytes).is_err() {
            return value[..value.len().min(max_bytes)].to_vec();
        }
        let content_type = self.content_type().ok().flatten();
        let mut members: Vec<String> = self
            .attributes()
            .chain(content_type.map(|kind| (CONTENT_TYPE, kind.as_bytes())))
            .map(|(name, text)| format!("{}:{}", json!(lower_case(name)), json!(String::from_utf8_lossy(text))))
            .collect();
        members.extend(self.value.map(|value| match parse::<&RawValue>(value, "JSON") {
            Ok(json) if content_type.is_none_or(is_json) => format!(r#""data":{json}"#),
            _ => format!(r#""data_base64":"{}""#, BASE64.encode(value)),
        }));
        format!("{{{}}}", members.join(",")).into_bytes()
    }

    fn attributes(&self) -> impl Iterator<Item = (&str, &[u8])> {
        self.headers.iter().filter_map(|(name, value)| Some((strip_prefix_ignoring_case(name, PREFIX)?, *value)))
    }

    fn checked_value(&self, max_bytes: usize) -> Result<&[u8], Refusal> {
        let value = self.value.unwrap_or_default();
        let header_bytes: usize = self.headers.iter().map(|(name, value)| name.len() + value.len()).sum();
        check_size(value.len() + header_bytes, max_bytes).map_err(Refusal::TooLarge)?;
        Ok(value)
    }

    fn header(&self, wanted: &str) -> Option<&[u8]> {
        self.headers.iter().rfind(|(name, _)| name.eq_ignore_ascii_case(wanted)).map(|(_, value)| *value)
    }

    fn content_type(&self) -> Result<Option<&str>, Invalid> {
        let declared = self.header("content-type").filter(|value| !value.is_empty());
        declared.map(|value| header_text(CONTENT_TYPE, value)).transpose()
    }
}

impl Binary<'_> {
    /// Hands `each` the `ce_` headers, `content-type`, and `traceparent` where tracing libraries look for it.
    pub fn each_kafka_header(&self, mut each: impl FnMut(&str, &str)) {
        self.each_header(PREFIX, &mut each);
        self.content_type.into_iter().for_each(|value| each("content-type", value));
        let trace = self.attributes.iter().find(|(name, _)| *name == TRACEPARENT);
        trace.into_iter().for_each(|(name, value)| each(name, value));
    }
}

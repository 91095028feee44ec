//! What an operator says about Kafka, and the librdkafka configuration that follows from it.

use std::fmt;

use downbeat_core::Invalid;
use downbeat_core::event::DEFAULT_MAX_BYTES;
use rdkafka::ClientConfig;
use rdkafka::error::KafkaError;
use rdkafka::types::RDKafkaConfRes;
use regex::Regex;

const MAX_TOPIC_BYTES: usize = 249;

/// With another value for any of these, events or starts could be lost.
const FIXED: [&str; 9] = [
    "acks",
    "auto.offset.reset",
    "delivery.report.only.error",
    "enable.auto.commit",
    "enable.idempotence",
    "enable.partition.eof",
    "isolation.level",
    "request.required.acks",
    "transactional.id",
];

const COMMON: [(&str, &str); 3] =
    [("client.id", "downbeat"), ("reconnect.backoff.max.ms", "2000"), ("topic.metadata.refresh.interval.ms", "5000")];

#[derive(Clone, PartialEq, Eq)]
pub struct KafkaSettings {
    /// `host:port`, separated by commas.
    pub brokers: String,
    /// Names, or patterns that start with `^`.
    pub topics: Vec<String>,
    /// Read as well, but their records are not CloudEvents and get wrapped.
    pub plain_topics: Vec<String>,
    pub from: StartFrom,
    pub group: Option<String>,
    /// Passed to librdkafka. They hold passwords, so their values are never shown.
    pub properties: Vec<(String, String)>,
    pub consumers: usize,
    pub emit_topic: Option<String>,
    pub max_event_bytes: usize,
}

/// Where to begin in the partitions that exist when a topic or pattern is first listed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum StartFrom {
    #[default]
    Latest,
    Earliest,
}

impl Default for KafkaSettings {
    fn default() -> KafkaSettings {
        KafkaSettings {
            brokers: String::new(),
            topics: Vec::new(),
            plain_topics: Vec::new(),
            from: StartFrom::default(),
            group: None,
            properties: Vec::new(),
            consumers: 1,
            emit_topic: None,
            max_event_bytes: DEFAULT_MAX_BYTES,
        }
    }
}

impl fmt::Debug for KafkaSettings {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("KafkaSettings")
            .field("brokers", &self.brokers)
            .field("topics", &self.topics)
            .finish_non_exhaustive()
    }
}

impl KafkaSettings {
    /// `defaults`, overridden by the operator's properties.
    pub(crate) fn config(&self, defaults: &[(&str, &str)]) -> Result<ClientConfig, Invalid> {
        if self.brokers.trim().is_empty() {
            return Err(Invalid::new("no Kafka broker is set").fix("give --kafka-brokers host:port"));
        }
        if let Some((name, _)) =
            self.properties.iter().find(|(name, _)| FIXED.contains(&name.trim_start_matches("topic.")))
        {
            let invalid =
                Invalid::new(format!("the Kafka property {name:?} cannot be set, because delivery depends on it"));
            return Err(invalid.fix("remove it"));
        }
        let given = self.properties.iter().map(|(name, value)| (name.as_str(), value.as_str()));
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", &self.brokers);
        for (name, value) in COMMON.into_iter().chain(defaults.iter().copied()).chain(given) {
            config.set(name, value);
        }
        Ok(config)
    }

    pub(crate) fn subscriptions(&self) -> Result<Vec<Subscription>, Invalid> {
        let plain = self.plain_topics.iter().map(|text| Subscription::new(text, true));
        let mut all: Vec<_> =
            plain.chain(self.topics.iter().map(|text| Subscription::new(text, false))).collect::<Result<_, _>>()?;
        all.sort_by(|a, b| a.text.cmp(&b.text));
        all.dedup_by(|a, b| a.text == b.text);
        Ok(all)
    }
}

/// Why a client could not be made. librdkafka's own wording can repeat a property's value, so it is not passed on.
pub(crate) fn refusal(error: KafkaError) -> Invalid {
    match error {
        KafkaError::ClientConfig(RDKafkaConfRes::RD_KAFKA_CONF_UNKNOWN, _, name, _) => {
            Invalid::new(format!("unknown Kafka property {name:?}")).fix("use librdkafka's name for it, not Java's")
        }
        KafkaError::ClientConfig(_, _, name, _) => {
            Invalid::new(format!("the Kafka property {name:?} cannot have that value"))
                .fix("see librdkafka's CONFIGURATION.md for its values")
        }
        other => Invalid::new(format!("the Kafka settings cannot be used: {other}")),
    }
}

pub(crate) fn check_topic(name: &str) -> Result<(), Invalid> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || matches!(byte, b'.' | b'_' | b'-');
    if (1..=MAX_TOPIC_BYTES).contains(&name.len()) && name.bytes().all(is_allowed) {
        return Ok(());
    }
    Err(Invalid::new(format!("{name:?} is not a Kafka topic name"))
        .fix("use letters, digits, dots, dashes and underscores"))
}

/// One entry of the topic lists.
pub(crate) struct Subscription {
    pub text: String,
    pub pattern: Option<Regex>,
    pub is_plain: bool,
}

impl Subscription {
    fn new(text: &str, is_plain: bool) -> Result<Subscription, Invalid> {
        let text = text.trim();
        let pattern = if text.starts_with('^') {
            let fault = |error| Invalid::new(format!("the topic pattern {text:?} does not compile: {error}"));
            Some(Regex::new(text).map_err(fault)?)
        } else {
            check_topic(text)
                .map_err(|invalid| invalid.fix("write a topic's name, or a pattern that starts with ^"))?;
            None
        };
        Ok(Subscription { text: text.to_owned(), pattern, is_plain })
    }

    /// A pattern never covers Kafka's internal topics.
    pub fn covers(&self, topic: &str) -> bool {
        self.pattern.as_ref().map_or(self.text == topic, |pattern| !topic.starts_with("__") && pattern.is_match(topic))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kafka::Producer;

    fn settings(name: &str, value: &str) -> KafkaSettings {
        let properties = vec![(name.to_owned(), value.to_owned())];
        KafkaSettings { brokers: "127.0.0.1:1".into(), properties, ..KafkaSettings::default() }
    }

    #[test]
    fn a_bad_property_is_named_and_its_value_is_not() {
        for name in ["security.protocol", "sasl.pasword", "acks"] {
            let settings = settings(name, "hunter2");
            let message = Producer::new(&settings).err().expect("a refusal").to_string();
            assert!(message.contains(name), "{message}");
            assert!(!format!("{message} {settings:?}").contains("hunter2"), "{message}");
        }
    }

    #[test]
    fn topic_lists_take_names_and_patterns() {
        let list = |topics: &[&str]| topics.iter().map(|&topic| topic.to_owned()).collect();
        let read = |topics, plain| {
            KafkaSettings { topics: list(topics), plain_topics: list(plain), ..KafkaSettings::default() }
                .subscriptions()
        };
        let found = read(&["^.*s", " a.b"], &["a.b"]).unwrap();
        let covering =
            |topic| found.iter().filter(|entry| entry.covers(topic)).map(|entry| entry.is_plain).collect::<Vec<_>>();
        assert_eq!((covering("a.b"), covering("orders")), (vec![true], vec![false]));
        assert!(covering("axb").is_empty() && covering("__consumer_offsets").is_empty());
        assert!(read(&["orders*"], &[]).is_err() && read(&["^("], &[]).is_err());
    }
}

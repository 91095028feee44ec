//! The callbacks of a Kafka client. They only take notes; whoever polls the client acts on them.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext, RebalanceProtocol};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode};
use rdkafka::types::RDKafkaRespErr;
use rdkafka::{ClientContext, TopicPartitionList};

use super::Failure;

#[derive(Default)]
pub(crate) struct Context {
    last_error: Mutex<Option<String>>,
    /// The group waits until this has been answered.
    pub change: Mutex<Option<Change>>,
    /// Nobody will look at `change` again, so the callback answers by itself.
    pub closing: AtomicBool,
}

/// Partitions that the group gives or takes.
#[derive(Clone)]
pub(crate) struct Change {
    pub gained: bool,
    pub partitions: TopicPartitionList,
}

impl Change {
    pub fn answer(&self, consumer: &BaseConsumer<Context>) -> KafkaResult<()> {
        match (consumer.rebalance_protocol(), self.gained) {
            (RebalanceProtocol::Cooperative, true) => consumer.incremental_assign(&self.partitions),
            (RebalanceProtocol::Cooperative, false) => consumer.incremental_unassign(&self.partitions),
            (_, true) => consumer.assign(&self.partitions),
            (_, false) => consumer.unassign(),
        }
    }
}

impl Context {
    /// A call that times out does not say why. The connection's last error usually does: refused, TLS, SASL.
    pub fn explain(&self, error: impl std::fmt::Display) -> String {
        match &*self.last_error.lock() {
            Some(cause) => format!("{error}; last error: {cause}"),
            None => error.to_string(),
        }
    }

    fn forget_error(&self) {
        *self.last_error.lock() = None;
    }
}

/// Puts a question to the brokers through a client that is not reading.
pub(crate) fn ask<T>(
    client: &BaseConsumer<Context>,
    question: impl FnOnce(&BaseConsumer<Context>) -> KafkaResult<T>,
) -> Result<T, Failure> {
    let answer = question(client);
    // Each poll takes one queued log line or error, and an empty queue looks the same as a log line.
    for _ in 0..200 {
        client.poll(Duration::ZERO);
    }
    let context = client.context();
    Ok(answer.inspect(|_| context.forget_error()).map_err(|error| context.explain(error))?)
}

impl ClientContext for Context {
    fn log(&self, _: RDKafkaLogLevel, facility: &str, message: &str) {
        tracing::debug!(target: "librdkafka", facility, "{message}");
    }

    fn error(&self, error: KafkaError, reason: &str) {
        if error.rdkafka_error_code() != Some(RDKafkaErrorCode::AllBrokersDown) {
            *self.last_error.lock() = Some(reason.to_owned());
        }
    }
}

impl ConsumerContext for Context {
    fn rebalance(&self, consumer: &BaseConsumer<Self>, kind: RDKafkaRespErr, partitions: &mut TopicPartitionList) {
        let gained = kind == RDKafkaRespErr::RD_KAFKA_RESP_ERR__ASSIGN_PARTITIONS;
        let change = Change { gained, partitions: partitions.clone() };
        if !self.closing.load(Ordering::Relaxed) {
            *self.change.lock() = Some(change);
        } else if let Err(error) = change.answer(consumer) {
            tracing::debug!(%error, "could not hand back Kafka partitions while closing");
        }
    }
}

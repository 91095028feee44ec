//! Sends records, and says for each whether every in-sync replica has it.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use downbeat_core::Invalid;
use downbeat_core::event::Binary;
use parking_lot::RwLock;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::message::{BorrowedHeaders, BorrowedMessage, Header, OwnedHeaders};
use rdkafka::producer::{BaseProducer, BaseRecord, DeliveryResult, Producer as _, ProducerContext};
use rdkafka::{ClientConfig, ClientContext, Message};
use tokio::sync::oneshot;

use super::context::Context;
use super::settings::{KafkaSettings, check_topic, refusal};

const PRODUCER: [(&str, &str); 9] = [
    ("enable.idempotence", "true"),
    ("acks", "all"),
    // Under load a batch fills while the last is in flight, so a short wait costs no throughput.
    ("linger.ms", "2"),
    // With the default of 1 MB, a broker on a small heap spends more time collecting garbage than storing records.
    ("batch.size", "262144"),
    // A broker answers a connection's requests in turn anyway. While it does, librdkafka's thread sleeps only if the
    // next request is waiting unsent, and otherwise spins.
    ("max.in.flight.requests.per.connection", "1"),
    // The caller retries from the store. A record that lingered here as well would arrive twice.
    ("message.timeout.ms", "10000"),
    ("topic.metadata.propagation.max.ms", "3000"),
    // Leaves the limit on a record's size to the broker.
    ("message.max.bytes", "33554432"),
    // Puts a key in the same partition as Java's producer does.
    ("partitioner", "murmur2_random"),
];
/// Deliveries are handled as they come; this is only how long the thread outlives its producer.
const POLL: Duration = Duration::from_secs(1);
const RECORDS_IN_A_BATCH: &str = "batch.num.messages";

type Client = BaseProducer<Deliveries>;
type Reply = oneshot::Sender<Result<(), SendError>>;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{reason}")]
pub struct SendError {
    pub reason: String,
    /// Whether the same record could succeed later. If so, this attempt may also have arrived.
    pub retry: bool,
}

/// Cheap to clone.
#[derive(Clone)]
pub struct Producer {
    config: Arc<ClientConfig>,
    client: Arc<RwLock<Arc<Client>>>,
}

impl Producer {
    /// Refuses only bad settings: no broker need be up.
    pub fn new(settings: &KafkaSettings) -> Result<Producer, Invalid> {
        settings.emit_topic.as_deref().map_or(Ok(()), check_topic)?;
        Producer::with(settings.config(&PRODUCER)?)
    }

    fn with(config: ClientConfig) -> Result<Producer, Invalid> {
        Ok(Producer { client: Arc::new(RwLock::new(connect(&config)?)), config: Arc::new(config) })
    }

    /// Queues the record at once, so records keep the order of the calls. The future borrows nothing.
    pub fn send(
        &self,
        topic: &str,
        key: Option<&[u8]>,
        event: &Binary,
        timeout: Duration,
    ) -> impl Future<Output = Result<(), SendError>> + Send + use<> {
        let mut headers = Some(OwnedHeaders::new_with_capacity(event.attributes.len() + 2));
        event.each_kafka_header(|key, value| {
            headers = headers.take().map(|all| all.insert(Header { key, value: Some(value) }));
        });
        let (reply, delivered) = oneshot::channel();
        let record = BaseRecord::with_opaque_to(topic, Box::new(reply));
        // An event without data is a record without a value.
        let payload = Some(&*event.body).filter(|payload| !payload.is_empty());
        let queued = self.queue(BaseRecord { key, payload, headers, ..record });
        async move {
            queued?;
            let unanswered = || SendError { reason: format!("Kafka did not answer within {timeout:?}"), retry: true };
            tokio::time::timeout(timeout, delivered)
                .await
                .ok()
                .and_then(Result::ok)
                .unwrap_or_else(|| Err(unanswered()))
        }
    }

    fn queue(&self, record: BaseRecord<[u8], [u8], Box<Reply>>) -> Result<(), SendError> {
        check_topic(record.topic).map_err(|invalid| SendError { reason: invalid.to_string(), retry: false })?;
        let Err((error, record)) = self.client.read().send(record) else { return Ok(()) };
        let mut client = self.client.write();
        let failure = client.context().failure(record.topic, &error);
        // An idempotent producer that has lost track of its sequence refuses everything from then on.
        if client.client().fatal_error().is_some() {
            *client =
                connect(&self.config).map_err(|invalid| SendError { reason: invalid.to_string(), retry: true })?;
        }
        Err(failure)
    }
}

fn connect(config: &ClientConfig) -> Result<Arc<Client>, Invalid> {
    let deliveries = Deliveries { context: Context::default(), config: config.clone(), unbatched: OnceLock::new() };
    let client: Arc<Client> = Arc::new(config.create_with_context(deliveries).map_err(refusal)?);
    let polled = Arc::downgrade(&client);
    let poll = move || {
        while let Some(client) = polled.upgrade() {
            client.poll(POLL);
        }
    };
    let thread = std::thread::Builder::new().name("kafka-producer".into()).spawn(poll);
    thread.map(|_| client).map_err(|error| Invalid::new(format!("cannot start the Kafka producer: {error}")))
}

struct Deliveries {
    context: Context,
    config: ClientConfig,
    unbatched: OnceLock<Option<Producer>>,
}

impl Deliveries {
    /// A broker's limit on size is for a whole batch, and librdkafka, unlike Java's producer, does not split one that
    /// is refused. So a record is too large only once it has been refused alone.
    fn send_alone(&self, record: &BorrowedMessage, reply: Box<Reply>) {
        let connect = || Producer::with(self.config.clone().set(RECORDS_IN_A_BATCH, "1").clone()).ok();
        let (key, payload, headers) = (record.key(), record.payload(), record.headers().map(BorrowedHeaders::detach));
        let record = BaseRecord { key, payload, headers, ..BaseRecord::with_opaque_to(record.topic(), reply) };
        if let Some(producer) = self.unbatched.get_or_init(connect) {
            // A failure drops the reply, and the sender tries again.
            let _ = producer.queue(record);
        }
    }

    fn failure(&self, topic: &str, error: &KafkaError) -> SendError {
        use RDKafkaErrorCode::{
            InvalidRecord, InvalidTopic, MessageBatchTooLarge, MessageSizeTooLarge, MessageTimedOut,
        };
        let code = error.rdkafka_error_code();
        let cause = if code == Some(MessageTimedOut) { self.context.explain(error) } else { error.to_string() };
        let is_final = matches!(code, Some(InvalidRecord | InvalidTopic | MessageBatchTooLarge | MessageSizeTooLarge));
        SendError { reason: format!("Kafka topic {topic:?}: {cause}"), retry: !is_final }
    }
}

impl ClientContext for Deliveries {
    fn log(&self, level: RDKafkaLogLevel, facility: &str, message: &str) {
        self.context.log(level, facility, message);
    }

    fn error(&self, error: KafkaError, reason: &str) {
        self.context.error(error, reason);
    }
}

impl ProducerContext for Deliveries {
    type DeliveryOpaque = Box<Reply>;

    fn delivery(&self, result: &DeliveryResult, reply: Box<Reply>) {
        if let Err((error, record)) = result
            && matches!(
                error.rdkafka_error_code(),
                Some(RDKafkaErrorCode::MessageSizeTooLarge | RDKafkaErrorCode::MessageBatchTooLarge)
            )
            && self.config.get(RECORDS_IN_A_BATCH) != Some("1")
        {
            return self.send_alone(record, reply);
        }
        let result = result.as_ref().map(|_| ());
        // The sender may have stopped waiting.
        let _ = reply.send(result.map_err(|(error, record)| self.failure(record.topic(), error)));
    }
}

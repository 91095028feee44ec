//! What the Kafka source and the Kafka target share: settings, the clients' context, and the producer.

pub(crate) mod context;
mod producer;
pub(crate) mod settings;

pub use self::producer::{Producer, SendError};
pub use self::settings::{KafkaSettings, StartFrom};

pub(crate) type Failure = Box<dyn std::error::Error + Send + Sync>;

//! Where events come from. A source parses and matches each event on its own thread, and submits it to the [`Intake`].
//! One that fetches events is a [`Source`], and is registered in [`start_all`]. [`http`] is called by the API.

pub mod http;
mod intake;
mod kafka;
mod source;
mod status;

use downbeat_core::Invalid;

pub use self::intake::Intake;
pub use self::source::Source;
pub use self::status::{KafkaStatus, PartitionStatus, SourcesStatus};
use crate::settings::Settings;

/// Starts those that the settings ask for. Call it inside an actix system.
pub fn start_all(settings: &Settings, intake: &Intake) -> Result<Vec<Box<dyn Source>>, Invalid> {
    let mut sources: Vec<Box<dyn Source>> = Vec::new();
    if let Some(kafka) = settings.kafka.clone().filter(|it| !it.topics.is_empty() || !it.plain_topics.is_empty()) {
        sources.push(Box::new(kafka::KafkaSource::start(kafka, intake.clone())?));
    }
    Ok(sources)
}

//! The Kafka target: one record, acknowledged by every in-sync replica.

use downbeat_core::event::Binary;
use downbeat_core::start::Start;
use downbeat_core::target::KafkaTarget;

use super::{Failure, Targets};
use crate::courier::Health;

impl Targets {
    pub(super) async fn produce(&self, target: &KafkaTarget, start: Start<'_>) -> Result<(), Failure> {
        let key = start.text("key", target.key.as_ref())?;
        self.with_event(start, |event| self.send_record(&target.topic, key.as_deref(), &event))?.await
    }

    /// Queues the record at once. The future needs nothing that it was given.
    pub(super) fn send_record(
        &self,
        topic: &str,
        key: Option<&str>,
        event: &Binary,
    ) -> impl Future<Output = Result<(), Failure>> + use<> {
        let timeout = self.node.settings.short_timeout();
        let sending =
            self.producer.as_ref().map(|producer| producer.send(topic, key.map(str::as_bytes), event, timeout));
        async move {
            let sending = sending
                .ok_or_else(|| Failure::lasting("the target is Kafka, and there is none: set --kafka-brokers"))?;
            sending.await.map_err(|error| {
                if error.retry {
                    Failure::passing(error.reason, Health::Unreachable)
                } else {
                    Failure::lasting(error.reason)
                }
            })
        }
    }
}

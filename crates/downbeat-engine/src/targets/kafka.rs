//! The Kafka target: one record, acknowledged by every in-sync replica.

use downbeat_core::event::Binary;
use downbeat_core::run::Transition;
use downbeat_core::target::KafkaTarget;

use super::{Attempt, Failure, Health, Outcome, Sending, Target, Targets};
use crate::settings::Settings;

pub struct Kafka<'a>(pub &'a KafkaTarget);

impl Target for Kafka<'_> {
    fn kind(&self) -> &'static str {
        "kafka"
    }

    fn default_concurrency(&self, _: &Settings) -> usize {
        16_000
    }

    fn computes(&self) -> bool {
        self.0.key.as_ref().is_some_and(|key| key.plain_path().is_none())
    }

    fn start<'a>(&'a self, attempt: &'a mut Attempt<'_>) -> Sending<'a> {
        Box::pin(async move {
            let (Kafka(target), targets) = (self, attempt.targets);
            let key = attempt.start().text("key", target.key.as_ref());
            // The producer keeps the order in which it is given records, so the next need not wait for the broker.
            attempt.link.wait().await?;
            let queued = key.map_err(Failure::lasting).and_then(|key| {
                targets.with_event(attempt.start(), |event| targets.send_record(&target.topic, key.as_deref(), &event))
            });
            attempt.link.release();
            Ok(match async { queued?.await }.await {
                Ok(()) => Outcome(Transition::Accepted { sent_at: attempt.began, output: None }, Health::Well),
                Err(failure) => failure.of_start(false),
            })
        })
    }
}

impl Targets {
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

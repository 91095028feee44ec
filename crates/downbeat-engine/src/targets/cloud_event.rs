//! The CloudEvent that HTTP and Kafka targets are sent.

use downbeat_core::event::{Binary, Event};
use downbeat_core::own_event;
use downbeat_core::start::Start;

use super::{Failure, Targets, callback_token};

const START_TYPE: &str = "downbeat.run.start";

impl Targets {
    /// Hands the event for a run to `encode`: a start event, or under `forward` the one that started the run.
    pub(super) fn with_event<T>(&self, start: Start, encode: impl FnOnce(Binary) -> T) -> Result<T, Failure> {
        let Start { schedule, run, .. } = start;
        let forwarded = run.events.as_deref().filter(|_| schedule.target.forwards()).map(|array| {
            Event::from_json(array.trim_start_matches('[').trim_end_matches(']').as_bytes()).map_err(Failure::lasting)
        });
        let forwarded = forwarded.transpose()?;
        let (id, time, correlation_id) = (run.id.to_string(), run.scheduled_at.to_string(), start.correlation_id()?);
        let callback = schedule.target.ends_by_callback().then(|| {
            let token = callback_token(self.node.store.secret(), run.id).to_hex();
            (format!("{}/api/v1/runs/{id}/complete", self.node.settings.public_url.trim_end_matches('/')), token)
        });
        let mut event = match &forwarded {
            Some(event) => event.binary(),
            None => {
                let mut attributes = vec![
                    ("specversion", "1.0"),
                    ("id", &*id),
                    ("source", own_event::SOURCE),
                    ("type", START_TYPE),
                    ("subject", &*schedule.name),
                    ("time", &*time),
                ];
                attributes.extend(correlation_id.as_deref().map(|id| ("correlationid", id)));
                attributes.extend(
                    run.detail().and_then(|detail| detail.traceparent.as_deref()).map(|trace| ("traceparent", trace)),
                );
                Binary { attributes, content_type: Some("application/json"), body: start.input()?.into_bytes().into() }
            }
        };
        if let Some((url, token)) = &callback {
            event.attributes.retain(|(name, _)| !name.starts_with("callback"));
            event.attributes.extend([("callbackurl", &**url), ("callbacktoken", token.as_str())]);
        }
        Ok(encode(event))
    }
}

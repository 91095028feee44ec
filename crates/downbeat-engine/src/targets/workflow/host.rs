//! What a workflow in the built-in runner reaches the world through: calls, secrets, emitted events and checkpoints.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use downbeat_core::event::Event;
use downbeat_core::run::Run;
use downbeat_core::schedule::Revision;
use downbeat_core::{Time, own_event};
use downbeat_runner::{Checkpoint, Host, Interrupted, Request, Response, Secret, Step};
use downbeat_store::ledger::Report;
use parking_lot::Mutex;
use reqwest::header::CONTENT_LENGTH;

use super::as_json;
use crate::outbound::{explain, read_body};
use crate::targets::{Failure, Targets};

/// A workflow that ends sooner than this is written once.
const SHOWN_AS_RUNNING_AFTER: Duration = Duration::from_millis(500);
const REST: Duration = Duration::from_millis(250);

pub struct RunHost<'a> {
    pub targets: &'a Targets,
    pub revision: &'a Arc<Revision>,
    /// As of the last checkpoint.
    pub run: Mutex<Run>,
    /// Held while progress is stored. True while the store has yet to hear that the run has started.
    pub storing: tokio::sync::Mutex<bool>,
}

impl RunHost<'_> {
    /// Keeps a run that is slow to reach its first checkpoint from looking pending. Returns only if the run is lost.
    pub async fn show_as_running(&self) -> Interrupted {
        tokio::time::sleep(SHOWN_AS_RUNNING_AFTER).await;
        let mut is_new = self.storing.lock().await;
        // After a handover the report would have the next holder repeat the call that is out.
        let is_held = self.targets.node.may_send() && !self.targets.node.leaving.load(SeqCst);
        if std::mem::take(&mut *is_new) && is_held && self.store(None, &[], Vec::new()).await.is_err() {
            return Interrupted;
        }
        drop(is_new);
        std::future::pending().await
    }

    async fn store(&self, state: Option<String>, steps: &[Step], emits: Vec<String>) -> Result<(), Interrupted> {
        let mut run = self.run.lock().clone();
        run.due_at = Some(self.now());
        run.detail_mut().checkpoint = state;
        let report =
            Report { steps: as_json(steps), emits, continuing: true, ..Report::new(run, self.revision.clone()) };
        if !self.targets.node.mailbox.checkpoint(report).await.unwrap_or(false) {
            return Err(Interrupted);
        }
        self.run.lock().version += 1;
        Ok(())
    }

    /// Sends emitted events to the topic for them, if there is one, before the checkpoint that would stop them being
    /// emitted again. While Kafka is away the run waits here.
    pub async fn publish(&self, emits: &[String]) {
        let Some(topic) = self.targets.node.settings.kafka.as_ref().and_then(|kafka| kafka.emit_topic.as_deref())
        else {
            return;
        };
        for json in emits {
            let Ok(event) = Event::from_json(own_event::emitted_by(&self.run.lock(), json).as_bytes()) else {
                continue;
            };
            let key = event.attribute("partitionkey").or(event.attribute("subject"));
            while let Err(Failure { reason, retry, .. }) =
                self.targets.send_record(topic, key.as_deref(), &event.binary()).await
            {
                tracing::warn!(
                    schedule = &*self.revision.schedule.name,
                    event = event.id(),
                    reason,
                    "an emitted event did not reach Kafka"
                );
                if retry.is_none() {
                    break;
                }
                tokio::time::sleep(REST).await;
            }
        }
    }
}

impl Host for RunHost<'_> {
    fn now(&self) -> Time {
        self.targets.node.clock.now()
    }

    async fn http(&self, request: Request) -> Result<Response, String> {
        let method = request.method.parse().map_err(|_| format!("{:?} is not an HTTP method", request.method))?;
        let url = request.url.parse().map_err(|error| format!("the endpoint is not a URL: {error}"))?;
        let client = self.targets.outbound.client_for(&url).map_err(|forbidden| forbidden.to_string())?;
        let _turn = self.targets.turnstiles.pass(&url, &self.targets.node.settings).await;
        while !self.targets.node.may_send() {
            tokio::time::sleep(REST).await;
        }
        let mut call = client.request(method, url).timeout(request.timeout);
        let has_trace = request.headers.iter().any(|(name, _)| name.eq_ignore_ascii_case("traceparent"));
        let trace = self.run.lock().detail().and_then(|detail| detail.traceparent.clone()).filter(|_| !has_trace);
        for (name, value) in request.headers.into_iter().chain(trace.map(|trace| ("traceparent".into(), trace))) {
            call = call.header(name, value);
        }
        if !request.body.is_empty() || matches!(&*request.method, "POST" | "PUT" | "PATCH") {
            call = call.header(CONTENT_LENGTH, request.body.len()).body(request.body);
        }
        let mut response = call.send().await.map_err(|error| explain(&error))?;
        let body = read_body(&mut response, request.max_reply_bytes).await.map_err(|error| explain(&error))?;
        if body.len() > request.max_reply_bytes {
            return Err(format!("the reply is longer than the limit of {} bytes", request.max_reply_bytes));
        }
        let headers = response
            .headers()
            .iter()
            .map(|(name, value)| (name.to_string(), String::from_utf8_lossy(value.as_bytes()).into_owned()));
        Ok(Response { status: response.status().as_u16(), headers: headers.collect(), body })
    }

    fn secret(&self, name: &str) -> Option<Secret> {
        self.targets.node.settings.secrets.get(name).cloned()
    }

    async fn checkpoint(&self, Checkpoint { state, steps, emits }: Checkpoint) -> Result<(), Interrupted> {
        self.publish(&emits).await;
        let mut is_new = self.storing.lock().await;
        *is_new = false;
        self.store(Some(state), &steps, emits).await
    }
}

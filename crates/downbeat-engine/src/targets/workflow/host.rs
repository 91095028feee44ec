//! What a workflow in the built-in runner reaches the world through: calls, secrets, emitted events and checkpoints.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use downbeat_core::event::Event;
use downbeat_core::run::{Run, Transition, storable_reason};
use downbeat_core::schedule::Revision;
use downbeat_core::{Time, own_event};
use downbeat_runner::{
    Checkpoint, Ending, Host, Interrupted, NoReply, Program, Request, Response, Secret, Start, Step, WorkflowError,
    host_and_port,
};
use downbeat_scheduler::Report;
use parking_lot::Mutex;

use super::as_json;
use crate::targets::{CallLimits, Failure, Target, Targets};

/// A workflow that ends sooner than this is written once.
const SHOWN_AS_RUNNING_AFTER: Duration = Duration::from_millis(500);
const REST: Duration = Duration::from_millis(250);

pub struct RunHost<'a> {
    targets: &'a Targets,
    target: &'a dyn Target,
    calls: &'a dyn CallLimits,
    revision: &'a Arc<Revision>,
    /// As of the last checkpoint.
    run: Mutex<Run>,
    /// Held while progress is stored. True while the store has yet to hear that the run has started.
    storing: tokio::sync::Mutex<bool>,
    /// Why the run fails, and the checkpoint that was not stored, once Kafka has refused one of its events.
    refused: Mutex<Option<(String, Checkpoint)>>,
    /// When the wait of each call that is out ends.
    calls_out: Mutex<Vec<Time>>,
    /// The node is leaving, and keeps the run only until the calls that are out are over.
    is_passed_on: AtomicBool,
}

/// Lists a call as out until it is dropped.
struct CallOut<'a> {
    calls_out: &'a Mutex<Vec<Time>>,
    wait_ends: Time,
}

impl CallOut<'_> {
    fn begin(calls_out: &Mutex<Vec<Time>>, wait_ends: Time) -> CallOut<'_> {
        calls_out.lock().push(wait_ends);
        CallOut { calls_out, wait_ends }
    }
}

impl Drop for CallOut<'_> {
    fn drop(&mut self) {
        let mut calls_out = self.calls_out.lock();
        if let Some(index) = calls_out.iter().position(|&wait_ends| wait_ends == self.wait_ends) {
            calls_out.swap_remove(index);
        }
    }
}

impl<'a> RunHost<'a> {
    /// `is_new` says that the store has yet to hear that the run has started.
    pub fn new(
        targets: &'a Targets,
        target: &'a dyn Target,
        calls: &'a dyn CallLimits,
        revision: &'a Arc<Revision>,
        run: Run,
        is_new: bool,
    ) -> RunHost<'a> {
        RunHost {
            targets,
            target,
            calls,
            revision,
            run: Mutex::new(run),
            storing: is_new.into(),
            refused: Mutex::default(),
            calls_out: Mutex::default(),
            is_passed_on: AtomicBool::default(),
        }
    }

    pub fn into_run(self) -> Run {
        self.run.into_inner()
    }

    /// Runs the workflow until it ends or waits. Also says why the run fails, if Kafka refused one of its events.
    pub async fn execute(&self, program: &Program, start: Start) -> (Ending, Option<String>) {
        let running = async {
            let ending = downbeat_runner::run(program, start, self).await;
            let emits: &[String] = match &ending {
                Ending::Completed { emits, .. } | Ending::Faulted { emits, .. } => emits,
                Ending::Waiting { checkpoint, .. } => &checkpoint.emits,
                Ending::Interrupted => &[],
            };
            let published = self.publish(emits).await;
            *self.storing.lock().await = false;
            match self.refused.lock().take() {
                Some((reason, checkpoint)) => (Ending::Waiting { until: self.now(), checkpoint }, Some(reason)),
                None => (ending, published.err()),
            }
        };
        tokio::select! {
            biased;
            ending = running => ending,
            Interrupted = self.show_as_running() => (Ending::Interrupted, None),
        }
    }

    /// When the last wait of the calls that are out ends, if there are any.
    pub fn waits_end(&self) -> Option<Time> {
        self.calls_out.lock().iter().copied().max()
    }

    /// Keeps a run that is slow to reach its first checkpoint from looking pending. Returns only if the run is lost.
    async fn show_as_running(&self) -> Interrupted {
        tokio::time::sleep(SHOWN_AS_RUNNING_AFTER).await;
        let mut is_new = self.storing.lock().await;
        // After a handover the report would have the next owner repeat the call that is out.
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
        let has_calls_out = !self.calls_out.lock().is_empty();
        let copy = has_calls_out.then(|| run.clone());
        let report =
            Report { steps: as_json(steps), emits, continuing: true, ..Report::new(run, self.revision.clone()) };
        if !self.targets.node.dispatcher.checkpoint(report).await.unwrap_or(false) {
            match copy {
                Some(run) if self.targets.node.leaving.load(SeqCst) && self.was_stored(&run).await => {
                    self.is_passed_on.store(true, SeqCst)
                }
                _ => return Err(Interrupted),
            }
        }
        self.run.lock().version += 1;
        Ok(())
    }

    /// Tells a checkpoint that was stored, by a node that then passes the run on, from one that was refused.
    async fn was_stored(&self, run: &Run) -> bool {
        self.targets.read_unfinished(run.id.number).await.is_ok_and(|stored| {
            (stored.run.version, stored.run.due_at) == (run.version + 1, run.due_at) && stored.run.sender().is_some()
        })
    }

    /// Sends emitted events to the topic for them, if there is one, before the checkpoint that would stop them being
    /// emitted again. While Kafka is away the run waits here. The error names the first event that it will never take.
    async fn publish(&self, emits: &[String]) -> Result<(), String> {
        let Some(topic) = self.targets.node.settings.kafka.as_ref().and_then(|kafka| kafka.emit_topic.as_deref())
        else {
            return Ok(());
        };
        let mut refusal = None;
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
                    let (id, kind) = (event.id(), event.attribute("type").unwrap_or_default());
                    refusal.get_or_insert(format!("the emitted event {id} ({kind}) cannot go to {topic}: {reason}"));
                    break;
                }
                tokio::time::sleep(REST).await;
            }
        }
        refusal.map_or(Ok(()), Err)
    }
}

impl Host for RunHost<'_> {
    fn now(&self) -> Time {
        self.targets.node.clock.now()
    }

    async fn http(&self, mut request: Request) -> Result<Response, NoReply> {
        let Targets { node, outbound, .. } = self.targets;
        let url =
            request.url.parse().map_err(|error| NoReply::Lasting(format!("the endpoint is not a URL: {error}")))?;
        outbound.check(&url).map_err(|forbidden| NoReply::Lasting(forbidden.to_string()))?;
        let permit = self.calls.acquire(host_and_port(&url), self.revision.key).await;
        if self.is_passed_on.load(SeqCst) {
            // The next node makes this call.
            drop(permit);
            return std::future::pending().await;
        }
        while !node.may_send() {
            tokio::time::sleep(REST).await;
        }
        {
            let mut run = self.run.lock();
            run.attempts = run.attempts.max(request.attempt);
            let has_trace = request.headers.iter().any(|(name, _)| name.eq_ignore_ascii_case("traceparent"));
            let trace = run.detail().and_then(|detail| detail.traceparent.clone()).filter(|_| !has_trace);
            request.headers.extend(trace.map(|trace| ("traceparent".into(), trace)));
        }
        let _out = request.is_call.then(|| CallOut::begin(&self.calls_out, self.now() + request.timeout));
        let exchange = self.targets.connections.exchange(&url, &request, &node.settings);
        tokio::time::timeout(request.timeout, exchange).await.unwrap_or(Err(NoReply::Unanswered))
    }

    /// A call backs off as a start does. It counts its own attempts, so a copy of the run stands in for it.
    fn back_off(&self, attempt: u32, error: &WorkflowError, asked: Duration) -> Time {
        let (mut run, now) = (self.run.lock(), self.now());
        let mut call = run.clone();
        call.attempts = attempt - 1;
        // The run's deadline ends the wait by itself, and must not bring the next attempt forward.
        call.detail_mut().released_at = Some(Time::MAX);
        let failed = Transition::Failed { reason: error.to_string(), retry: Some(asked), may_have_started: false };
        self.targets.apply(self.target, &mut call, &self.revision.schedule, failed);
        run.detail_mut().failures = std::mem::take(&mut call.detail_mut().failures);
        call.due_at.unwrap_or(now)
    }

    fn secret(&self, name: &str) -> Option<Secret> {
        self.targets.node.settings.secrets.get(name).cloned()
    }

    async fn checkpoint(&self, checkpoint: Checkpoint) -> Result<(), Interrupted> {
        let published = self.publish(&checkpoint.emits).await;
        let mut is_new = self.storing.lock().await;
        *is_new = false;
        if let Err(reason) = published {
            *self.refused.lock() = Some((reason, checkpoint));
            return Err(Interrupted);
        }
        let Checkpoint { state, steps, emits, reason } = checkpoint;
        self.run.lock().reason = reason.as_deref().map(storable_reason);
        self.store(Some(state), &steps, emits).await
    }
}

//! The built-in runner as a target: the host that it runs on, and what its endings mean for the run.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use downbeat_core::event::Event;
use downbeat_core::key::RevisionId;
use downbeat_core::run::{Run, RunState};
use downbeat_core::schedule::Revision;
use downbeat_core::start::Start;
use downbeat_core::{Time, own_event};
use downbeat_runner::{Checkpoint, Ending, Host, Interrupted, Program, Request, Response, Secret, Step};
use downbeat_store::Refusal;
use downbeat_store::ledger::Report;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use serde_json::json;

use super::{Attended, Failure, Targets, keep_output};
use crate::check::compile;
use crate::courier::Health;
use crate::outbound::{explain, read_body};

const MOST_PROGRAMS: usize = 4096;
/// A workflow that ends sooner than this is written once.
const SHOWN_AS_RUNNING_AFTER: Duration = Duration::from_millis(500);
const REST: Duration = Duration::from_millis(250);

/// Compiled documents.
#[derive(Default)]
pub struct Programs(Mutex<FxHashMap<RevisionId, Arc<Program>>>);

impl Targets {
    pub(super) async fn run_workflow(&self, report: &mut Report, name: &str) -> Attended {
        let (revision, now) = (report.revision.clone(), self.node.clock.now());
        let (schedule, run) = (&revision.schedule, &mut report.run);
        let started_at = run.started_at.unwrap_or(now);
        let ready = match self.program(&revision, run, name).await {
            Err(Refusal::Store(_)) => return Attended::StoreAway,
            Err(refusal) => Err(refusal.to_string()),
            Ok(program) => Start { schedule, run, sent_at: started_at }.input().map(|input| (program, input)),
        };
        let (program, input) = match ready {
            Ok(ready) => ready,
            Err(reason) => {
                return Attended::Report(self.conclude(run, schedule, now, Err(Failure::lasting(reason)), |_, ()| {}));
            }
        };
        let is_new = run.state == RunState::Pending;
        if is_new {
            self.conclude(run, schedule, now, Ok(()), |_, ()| {});
        }
        let start = downbeat_runner::Start {
            run_id: run.id.to_string(),
            input,
            started_at,
            metadata: json!({ "schedule": schedule.name, "trigger": run.cause, "scheduledAt": run.scheduled_at }),
            state: run.detail_mut().checkpoint.take(),
        };
        run.events = None;
        let host = RunHost { targets: self, revision: &revision, run: Mutex::new(run.clone()), storing: is_new.into() };
        let running = async {
            let ending = downbeat_runner::run(&program, start, &host).await;
            host.publish(match &ending {
                Ending::Completed { emits, .. } | Ending::Faulted { emits, .. } => emits,
                Ending::Waiting { checkpoint, .. } => &checkpoint.emits,
                Ending::Interrupted => &[],
            })
            .await;
            *host.storing.lock().await = false;
            ending
        };
        let running = async {
            tokio::select! {
                biased;
                ending = running => ending,
                Interrupted = host.show_as_running() => Ending::Interrupted,
            }
        };
        let ending = tokio::time::timeout(run.deadline(&schedule.policies).since(now), running).await;
        *run = host.run.lock().clone();
        let (now, policies) = (self.node.clock.now(), &schedule.policies);
        let (steps, emits) = match ending {
            Ok(Ending::Interrupted) => return Attended::Overtaken,
            Err(_) => {
                run.expire(policies, now.max(run.deadline(policies)));
                Default::default()
            }
            Ok(Ending::Completed { output, steps, emits }) => {
                keep_output(run, Some(output));
                run.end(RunState::Succeeded, None, now);
                (steps, emits)
            }
            Ok(Ending::Faulted { error, steps, emits }) => {
                run.end(RunState::Failed, Some(&error.to_string()), now);
                (steps, emits)
            }
            Ok(Ending::Waiting { until, checkpoint: Checkpoint { state, steps, emits } }) => {
                run.detail_mut().checkpoint = Some(state);
                run.wait_until(until, policies);
                (steps, emits)
            }
        };
        (report.steps, report.emits) = (as_json(&steps), emits);
        Attended::Report(Health::Unknown)
    }

    /// A run keeps the revision of the document that it began with.
    async fn program(&self, revision: &Revision, run: &mut Run, name: &str) -> Result<Arc<Program>, Refusal> {
        let id = match run.detail().and_then(|detail| detail.program) {
            Some(id) => id,
            None if revision.schedule.request.is_none() && name == &*revision.schedule.name => revision.id,
            None => {
                let wanted = name.to_owned();
                let found = self.node.read(move |reader| reader.revision_of(&wanted)).await?;
                *run.detail_mut().program.insert(found.ok_or_else(|| no_document(name))?)
            }
        };
        if let Some(program) = self.programs.0.lock().get(&id) {
            return Ok(program.clone());
        }
        let json = self.node.read(move |reader| reader.definition_json(id)).await?;
        let json = json.filter(|json| json.contains("\"document\":")).ok_or_else(|| no_document(name))?;
        let program = Arc::new(compile(&json).map_err(Refusal::Invalid)?);
        let mut programs = self.programs.0.lock();
        if programs.len() >= MOST_PROGRAMS {
            programs.clear();
        }
        programs.insert(id, program.clone());
        Ok(program)
    }
}

fn no_document(name: &str) -> Refusal {
    Refusal::NotFound(format!(
        "there is no workflow to start: apply a document named {name:?}, set --conductor-url, or give the schedule a downbeat.target"
    ))
}

fn as_json(steps: &[Step]) -> Option<String> {
    (!steps.is_empty()).then(|| serde_json::to_string(steps).expect("steps have only plain fields"))
}

struct RunHost<'a> {
    targets: &'a Targets,
    revision: &'a Arc<Revision>,
    /// As of the last checkpoint.
    run: Mutex<Run>,
    /// Held while progress is stored. True while the store has yet to hear that the run has started.
    storing: tokio::sync::Mutex<bool>,
}

impl RunHost<'_> {
    /// Keeps a run that is slow to reach its first checkpoint from looking pending. Returns only if the run is lost.
    async fn show_as_running(&self) -> Interrupted {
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
        (run.due_at, run.detail_mut().checkpoint) = (Some(self.now()), state);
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
    async fn publish(&self, emits: &[String]) {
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
        while !self.targets.node.may_send() {
            tokio::time::sleep(REST).await;
        }
        let method = request.method.parse().map_err(|_| format!("{:?} is not an HTTP method", request.method))?;
        let url = request.url.parse().map_err(|error| format!("the endpoint is not a URL: {error}"))?;
        let client = self.targets.outbound.client_for(&url).map_err(|forbidden| forbidden.to_string())?;
        let mut call = client.request(method, url).timeout(request.timeout);
        let has_trace = request.headers.iter().any(|(name, _)| name.eq_ignore_ascii_case("traceparent"));
        let trace = self.run.lock().detail().and_then(|detail| detail.traceparent.clone()).filter(|_| !has_trace);
        for (name, value) in request.headers.into_iter().chain(trace.map(|trace| ("traceparent".into(), trace))) {
            call = call.header(name, value);
        }
        if !request.body.is_empty() || matches!(&*request.method, "POST" | "PUT" | "PATCH") {
            call = call.header(reqwest::header::CONTENT_LENGTH, request.body.len()).body(request.body);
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

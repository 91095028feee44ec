//! The built-in runner as a target: which document a run executes, and what its endings mean for the run.

mod connections;
mod host;
mod turnstiles;

use std::pin::pin;
use std::sync::Arc;

use downbeat_core::Time;
use downbeat_core::definition::{self, Dialect, dialect_of};
use downbeat_core::key::RevisionId;
use downbeat_core::run::{Run, RunState, SCHEDULE_DELETED, storable_reason};
use downbeat_core::schedule::{Retry, Revision};
use downbeat_core::start::Start;
use downbeat_runner::{Checkpoint, Ending, Interrupted, Program, Step};
use downbeat_store::ledger::Report;
use downbeat_store::{Refusal, StoredRun};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use serde_json::json;

pub use self::connections::Connections;
use self::host::RunHost;
pub use self::turnstiles::Turnstiles;
use super::{Attended, Failure, Targets, keep_output};
use crate::check::compile;
use crate::courier::Health;

const MOST_PROGRAMS: usize = 4096;

/// Compiled documents.
#[derive(Default)]
pub struct Programs(Mutex<FxHashMap<RevisionId, Arc<Document>>>);

struct Document {
    program: Program,
    /// Its own, which holds when a schedule that has none starts it.
    retry: Retry,
}

impl Targets {
    pub(super) async fn run_workflow(&self, report: &mut Report, name: &str, inherited: bool) -> Attended {
        let (revision, now) = (report.revision.clone(), self.node.clock.now());
        let (schedule, run) = (&revision.schedule, &mut report.run);
        let started_at = run.started_at.unwrap_or(now);
        let ready = match self.document(&revision, run, name).await {
            Err(Refusal::Store(_)) => return Attended::StoreAway,
            Err(refusal) => Err(refusal.to_string()),
            Ok(document) => Start { schedule, run, sent_at: started_at }.input().map(|input| (document, input)),
        };
        let (document, input) = match ready {
            Ok(ready) => ready,
            Err(reason) => {
                return Attended::Report(self.conclude(run, schedule, now, Err(Failure::lasting(reason)), |_, ()| {}));
            }
        };
        let retry = if schedule.policies.retry.is_explicit { schedule.policies.retry } else { document.retry };
        if !run.go_on_after_cut_off(schedule, retry, now) {
            return Attended::Report(Health::Unknown);
        }
        let is_new = run.state == RunState::Pending;
        if is_new {
            self.conclude(run, schedule, now, Ok(()), |_, ()| {});
        }
        let (policies, state) = (&schedule.policies, run.detail_mut().checkpoint.take());
        let start = downbeat_runner::Start {
            run_id: run.id.to_string(),
            input,
            started_at,
            metadata: json!({ "schedule": schedule.name, "trigger": run.cause, "scheduledAt": run.scheduled_at }),
            retry,
            overlap: policies.overlap,
            deadline: policies.timeout.map(|_| run.deadline(policies)),
            starts_over: (inherited || !is_new) && state.is_none(),
            state,
            held: run.detail_mut().held.take(),
        };
        run.events = None;
        let host = RunHost {
            targets: self,
            revision: &revision,
            run: Mutex::new(run.clone()),
            storing: is_new.into(),
            refused: Mutex::default(),
            calls_out: Mutex::default(),
            is_passed_on: Default::default(),
        };
        let running = async {
            let ending = downbeat_runner::run(&document.program, start, &host).await;
            let emits: &[String] = match &ending {
                Ending::Completed { emits, .. } | Ending::Faulted { emits, .. } => emits,
                Ending::Waiting { checkpoint, .. } => &checkpoint.emits,
                Ending::Interrupted => &[],
            };
            let published = host.publish(emits).await;
            *host.storing.lock().await = false;
            (ending, published.err())
        };
        let running = async {
            tokio::select! {
                biased;
                ending = running => ending,
                Interrupted = host.show_as_running() => (Ending::Interrupted, None),
            }
        };
        let ending = {
            // Pinned here so that the calls are still out when their waits are read.
            let running = pin!(tokio::time::timeout(run.deadline(policies).since(now), running));
            tokio::select! {
                biased;
                ending = running => Ok(ending.map_err(|_| host.waits_end())),
                () = self.node.cut_off() => Err(host.waits_end()),
            }
        };
        let ending = match ending {
            Ok(ending) => ending,
            Err(waits_end) => return self.put_back(report, waits_end).await,
        };
        *run = host.run.lock().clone();
        let now = self.node.clock.now();
        let (ending, mut refusal) = match ending {
            Ok(ending) => ending,
            Err(waits_end) => {
                run.expire(policies, now.max(run.deadline(policies)));
                if waits_end.is_some() {
                    run.note_abandoned_call();
                }
                return Attended::Report(Health::Unknown);
            }
        };
        let (steps, emits) = match ending {
            Ending::Interrupted => {
                let Some((reason, checkpoint)) = host.refused.lock().take() else { return Attended::Overtaken };
                refusal = Some(reason);
                (checkpoint.steps, checkpoint.emits)
            }
            Ending::Completed { output, steps, emits } => {
                keep_output(run, Some(output));
                run.end(RunState::Succeeded, None, now);
                (steps, emits)
            }
            Ending::Faulted { error, steps, emits } => {
                run.end(RunState::Failed, Some(&error.to_string()), now);
                (steps, emits)
            }
            Ending::Waiting { until, checkpoint: Checkpoint { state, steps, emits, reason } } => {
                run.detail_mut().checkpoint = Some(state);
                run.reason = reason.as_deref().map(storable_reason);
                run.wait_until(until, policies);
                let key = run.schedule;
                if reason.is_some() && self.node.read(move |reader| reader.was_deleted(key)).await.unwrap_or(false) {
                    run.end(RunState::Cancelled, Some(SCHEDULE_DELETED), now);
                }
                (steps, emits)
            }
        };
        if let Some(reason) = refusal {
            run.end(RunState::Failed, Some(&reason), now);
        }
        report.steps = as_json(&steps);
        report.emits = emits;
        Attended::Report(Health::Unknown)
    }

    /// A shutdown has cut the workflow off. It goes back to its stored checkpoint, and its calls get time to end.
    async fn put_back(&self, report: &mut Report, waits_end: Option<Time>) -> Attended {
        let Some(waits_end) = waits_end else { return Attended::Overtaken };
        let number = report.run.id.number;
        let Ok(mut found) = self.node.read(move |reader| reader.runs_by_number([number])).await else {
            return Attended::StoreAway;
        };
        let Some(StoredRun { mut run, revision }) = found.pop().filter(|stored| !stored.run.state.has_ended()) else {
            return Attended::Overtaken;
        };
        let now = self.node.clock.now();
        run.attempts = run.attempts.max(report.run.attempts);
        run.detail_mut().program = report.run.detail().and_then(|detail| detail.program);
        run.wait_out_call(report.run.started_at.unwrap_or(now), waits_end, &revision.schedule, now);
        *report = Report::new(run, revision);
        Attended::Report(Health::Unknown)
    }

    /// A run keeps the revision of the document that it began with.
    async fn document(&self, revision: &Revision, run: &mut Run, name: &str) -> Result<Arc<Document>, Refusal> {
        let id = match run.detail().and_then(|detail| detail.program) {
            Some(id) => id,
            None if revision.schedule.request.is_none() && name == &*revision.schedule.name => revision.id,
            None => {
                let wanted = name.to_owned();
                let found = self.node.read(move |reader| reader.revision_of(&wanted)).await?;
                *run.detail_mut().program.insert(found.ok_or_else(|| no_document(name))?)
            }
        };
        if let Some(document) = self.programs.0.lock().get(&id) {
            return Ok(document.clone());
        }
        let json = self.node.read(move |reader| reader.definition_json(id)).await?;
        let json = json.filter(|json| dialect_of(json) == Some(Dialect::Document)).ok_or_else(|| no_document(name))?;
        let retry = definition::load(&json).map_err(|error| Refusal::Invalid(vec![error]))?.policies.retry;
        let document = Arc::new(Document { program: compile(&json).map_err(Refusal::Invalid)?, retry });
        let mut programs = self.programs.0.lock();
        if programs.len() >= MOST_PROGRAMS {
            programs.clear();
        }
        programs.insert(id, document.clone());
        Ok(document)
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

//! The built-in runner as a target: which document a run executes, and what its endings mean for the run.

mod connections;
mod host;

use std::pin::pin;
use std::sync::Arc;

use downbeat_core::Invalid;
use downbeat_core::definition::{self, Dialect, dialect_of};
use downbeat_core::key::RevisionId;
use downbeat_core::run::{Run, RunState, SCHEDULE_DELETED, Transition};
use downbeat_core::schedule::{Retry, Revision};
use downbeat_core::start::Start;
use downbeat_runner::{Checkpoint, Ending, Program, Step};
use downbeat_store::Refusal;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use serde_json::json;

pub use self::connections::Connections;
use self::host::RunHost;
use super::{Attempt, Health, NoReport, Outcome, Sending, Target, Targets};
use crate::settings::Settings;

const MOST_PROGRAMS: usize = 4096;

/// Compiled documents.
#[derive(Default)]
pub struct Programs(Mutex<FxHashMap<RevisionId, Arc<Document>>>);

struct Document {
    program: Program,
    /// Its own, which holds when a schedule that has none starts it.
    retry: Retry,
}

/// Runs the document of this name.
pub struct Workflow<'a>(pub &'a str);

impl Target for Workflow<'_> {
    fn kind(&self) -> &'static str {
        "workflow"
    }

    fn default_concurrency(&self, _: &Settings) -> usize {
        256
    }

    fn computes(&self) -> bool {
        true
    }

    fn start<'a>(&'a self, attempt: &'a mut Attempt<'_>) -> Sending<'a> {
        Box::pin(async move { Ok(Outcome(self.run(attempt).await?, Health::Unknown)) })
    }

    fn follow<'a>(&'a self, attempt: &'a mut Attempt<'_>) -> Sending<'a> {
        self.start(attempt)
    }
}

impl Workflow<'_> {
    async fn run(&self, attempt: &mut Attempt<'_>) -> Result<Transition, NoReport> {
        let Attempt { targets, schedule, inherited, began, calls, .. } = *attempt;
        let report = &mut *attempt.report;
        let (revision, run) = (report.revision.clone(), &mut report.run);
        let started_at = run.started_at.unwrap_or(began);
        let ready = match targets.document(&revision, run, self.0).await {
            Err(Refusal::Store(_)) => return Err(NoReport::TryAgain),
            Err(refusal) => Err(refusal.to_string()),
            Ok(document) => Start { schedule, run, sent_at: started_at }.input().map(|input| (document, input)),
        };
        let (document, input) = match ready {
            Ok(ready) => ready,
            Err(reason) => return Ok(Transition::Failed { reason, retry: None, may_have_started: false }),
        };
        let retry = if schedule.policies.retry.is_explicit { schedule.policies.retry } else { document.retry };
        if let Some(ending) = run.after_cut_off(schedule, retry) {
            return Ok(ending);
        }
        let is_new = run.state == RunState::Pending;
        if is_new {
            targets.apply(self, run, schedule, Transition::Began { at: began });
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
        let host = RunHost::new(targets, self, calls, &revision, run.clone(), is_new);
        let ending = {
            // Pinned here so that the calls are still out when their waits are read.
            let time_left = run.deadline(policies).since(began);
            let running = pin!(tokio::time::timeout(time_left, host.execute(&document.program, start)));
            tokio::select! {
                biased;
                ending = running => Ok(ending.map_err(|_| host.waits_end())),
                () = targets.node.cut_off() => Err(host.waits_end()),
            }
        };
        *run = host.into_run();
        let (ending, refusal) = match ending {
            Ok(Ok(ending)) => ending,
            Ok(Err(waits_end)) => return Ok(Transition::Stopped { in_call: waits_end.is_some() }),
            Err(None) => return Err(NoReport::Overtaken),
            Err(Some(waits_end)) => {
                // It resumes from its stored checkpoint.
                let stored = targets.read_unfinished(run.id.number).await?.run;
                let cut_off = std::mem::replace(run, stored);
                run.attempts = run.attempts.max(cut_off.attempts);
                run.detail_mut().program = cut_off.detail().and_then(|detail| detail.program);
                return Ok(Transition::CutOff { started_at, waits_end });
            }
        };
        let failed = |reason, output| Transition::Ended { state: RunState::Failed, reason: Some(reason), output };
        let (transition, steps, emits) = match (ending, refusal) {
            (Ending::Interrupted, _) => return Err(NoReport::Overtaken),
            (Ending::Completed { output, steps, emits }, None) => {
                (Transition::Ended { state: RunState::Succeeded, reason: None, output: Some(output) }, steps, emits)
            }
            (Ending::Completed { output, steps, emits }, Some(refusal)) => {
                (failed(refusal, Some(output)), steps, emits)
            }
            (Ending::Faulted { error, steps, emits }, refusal) => {
                (failed(refusal.unwrap_or_else(|| error.to_string()), None), steps, emits)
            }
            (Ending::Waiting { until, checkpoint: Checkpoint { state, steps, emits, reason } }, None) => {
                // A reason says that it waits to try a call again, which a deleted schedule must not do.
                let key = run.schedule;
                if reason.is_some() && targets.node.read(move |reader| reader.was_deleted(key)).await.unwrap_or(false) {
                    let reason = Some(SCHEDULE_DELETED.into());
                    (Transition::Ended { state: RunState::Cancelled, reason, output: None }, steps, emits)
                } else {
                    (Transition::InProgress { wake: until, checkpoint: Some(state), reason }, steps, emits)
                }
            }
            (Ending::Waiting { checkpoint, .. }, Some(refusal)) => {
                (failed(refusal, None), checkpoint.steps, checkpoint.emits)
            }
        };
        report.steps = as_json(&steps);
        report.emits = emits;
        Ok(transition)
    }
}

impl Targets {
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

pub fn compile(json: &str) -> Result<Program, Vec<Invalid>> {
    Program::compile(&serde_json::from_str(json).map_err(|error| vec![Invalid::new(error.to_string())])?)
}

fn no_document(name: &str) -> Refusal {
    Refusal::NotFound(format!(
        "there is no workflow to start: apply a document named {name:?}, set --conductor-url, or give the schedule a downbeat.target"
    ))
}

fn as_json(steps: &[Step]) -> Option<String> {
    (!steps.is_empty()).then(|| serde_json::to_string(steps).expect("steps have only plain fields"))
}

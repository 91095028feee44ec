//! The Conductor target: start a workflow, follow it where its ending matters, and terminate it.
//!
//! Open-source Conductor ignores idempotency keys. So after an attempt of unknown outcome the workflow is looked for,
//! for as long as Conductor's search may lag, before it is started again.

use std::sync::Arc;
use std::time::Duration;

use downbeat_core::event::Event;
use downbeat_core::run::{RunState, Transition};
use downbeat_core::start::Start;
use downbeat_core::{Time, own_event};
use reqwest::{Method, StatusCode};

use super::conductor_api::{ConductorApi, ConductorError, Execution};
use super::http::{failure_of_status, failure_to_call};
use super::search_lag::Started;
use super::wait::Wait;
use super::{Attempt, Failure, Health, NoReport, Outcome, Sending, Target};
use crate::settings::Settings;

/// A workflow is asked after at a tenth of its age, within these bounds.
const POLL_SOONEST: Duration = Duration::from_millis(250);
const POLL_LATEST: Duration = Duration::from_secs(10);
const LONGEST_ID: usize = 255;
const NO_CONDUCTOR: &str = "the target is Conductor, and there is none: set --conductor-url";

pub struct Conductor<'a> {
    pub name: &'a str,
    pub version: Option<i32>,
}

impl Target for Conductor<'_> {
    fn kind(&self) -> &'static str {
        "conductor"
    }

    fn default_concurrency(&self, _: &Settings) -> usize {
        16
    }

    fn computes(&self) -> bool {
        false
    }

    fn start<'a>(&'a self, attempt: &'a mut Attempt<'_>) -> Sending<'a> {
        Box::pin(async move {
            match &attempt.targets.conductor {
                Some(api) => self.create(api, attempt).await,
                None => Ok(Failure::lasting(NO_CONDUCTOR).of_start(false)),
            }
        })
    }

    fn follow<'a>(&'a self, attempt: &'a mut Attempt<'_>) -> Sending<'a> {
        Box::pin(async move {
            let asked = match &attempt.targets.conductor {
                Some(api) if attempt.report.run.state == RunState::Running => poll(api, attempt).await,
                Some(api) => self.look_for(api, attempt).await,
                None => Err(Failure::lasting(NO_CONDUCTOR)),
            };
            Ok(asked.map_or_else(|failure| failure.of_query(attempt.began), |found| Outcome(found, Health::Well)))
        })
    }
}

impl From<ConductorError> for Failure {
    fn from(error: ConductorError) -> Failure {
        match &error {
            ConductorError::Call(cause) => Failure { reason: error.to_string(), ..failure_to_call(cause) },
            ConductorError::Status { status, headers, message, .. } => {
                failure_of_status("Conductor", *status, headers, message)
            }
            ConductorError::Unreadable(_) => Failure::passing(error, Health::Well),
        }
    }
}

/// Whether a start that failed in this way may have started the workflow all the same.
fn may_have_started(error: &ConductorError) -> bool {
    match error {
        ConductorError::Call(cause) => !cause.is_connect(),
        other => other.status().is_none_or(|status| status.is_server_error() || status == StatusCode::REQUEST_TIMEOUT),
    }
}

fn workflow_id_in(reply: &[u8]) -> Option<String> {
    let id = String::from_utf8_lossy(reply).trim().trim_matches('"').to_owned();
    let is_id = (1..=LONGEST_ID).contains(&id.len()) && id.chars().all(|c| c.is_alphanumeric() || "-_.:".contains(c));
    is_id.then_some(id)
}

impl Conductor<'_> {
    async fn create(&self, api: &Arc<ConductorApi>, attempt: &Attempt<'_>) -> Result<Outcome, NoReport> {
        let (targets, start @ Start { schedule, run, sent_at }) = (attempt.targets, attempt.start());
        let (body, correlation_id) = match start.conductor_request(self.name, self.version) {
            Ok(request) => request,
            Err(reason) => return Ok(Failure::lasting(reason).of_start(false)),
        };
        // Even past the run's `timeout` the answer is worth a short wait, since it names the workflow to terminate.
        let (settings, left) = (&targets.node.settings, run.time_left(&schedule.policies, sent_at));
        let length = left.unwrap_or(Duration::MAX).clamp(settings.short_timeout(), settings.request_timeout);
        let (wait, trace) =
            (Wait::begin(&targets.node, length), run.detail().and_then(|detail| detail.traceparent.as_deref()));
        let answer =
            wait.on(api.start(&body, trace, &wait)).await.map(|answer| answer.map(|reply| workflow_id_in(&reply)));
        let is_unknown = match &answer {
            Ok(Ok(id)) => id.is_none(),
            Ok(Err(error)) => may_have_started(error),
            Err(no_answer) => no_answer.is_written,
        };
        if is_unknown {
            targets.search_lag.want_sample();
        }
        match answer {
            Ok(Ok(Some(id))) => {
                let started = Started { name: self.name.into(), correlation_id, workflow_id: id.clone() };
                targets.search_lag.sample(api, &targets.node.clock, started);
                Ok(Outcome(created(attempt, sent_at, id), Health::Well))
            }
            Ok(Ok(None)) => {
                let reason = "the reply is not a workflow id; check that --conductor-url is Conductor's API";
                Ok(Failure::passing(reason, Health::Well).of_start(is_unknown))
            }
            Ok(Err(error)) => Ok(Failure::from(error).of_start(is_unknown)),
            Err(no_answer) => no_answer.outcome(sent_at, true),
        }
    }

    async fn look_for(&self, api: &ConductorApi, attempt: &Attempt<'_>) -> Result<Transition, Failure> {
        let (search_lag, asked_at, id) =
            (&attempt.targets.search_lag, attempt.began, attempt.report.run.id.to_string());
        let (_, correlation_id) = attempt.start().conductor_request(self.name, self.version)?;
        let found = api.correlated(self.name, &correlation_id).await?;
        // A large input may be in Conductor's external storage, and not in the reply.
        let ours = found
            .map(|found| (found.input.unwrap_or_default(), found.workflow_id))
            .find(|(input, _)| input.run == id || correlation_id == id);
        let Some((input, workflow_id)) = ours else {
            return Ok(Transition::NotFound { asked_at, search_lag: search_lag.longest() });
        };
        let sent_at = input.sent_at.as_i64().map(Time::from_millis);
        if let Some(sent_at) = sent_at {
            search_lag.note_found(asked_at.since(sent_at));
        }
        Ok(created(attempt, sent_at.unwrap_or(asked_at), workflow_id))
    }
}

/// The workflow is followed only if its ending matters.
fn created(attempt: &Attempt<'_>, sent_at: Time, workflow_id: String) -> Transition {
    let (schedule, now) = (attempt.schedule, attempt.now());
    let created = |is_followed| Transition::Created {
        sent_at,
        workflow_id: workflow_id.clone(),
        is_followed,
        poll_at: now + POLL_SOONEST,
    };
    let subscriptions = attempt.targets.node.subscriptions.current();
    let is_heard = |state| {
        let mut ended = attempt.report.run.clone();
        ended.apply(created(true), schedule, now);
        ended.apply(Transition::Ended { state, reason: None, output: None }, schedule, now);
        Event::from_json(own_event::run_ended(&ended, &schedule.name).as_bytes())
            .is_ok_and(|event| subscriptions.would_match(&event))
    };
    created(
        schedule.is_exclusive()
            || schedule.after.is_some()
            || schedule.policies.pause_after_failures.is_some()
            || schedule.policies.timeout.is_some()
            || (subscriptions.hears_own_events() && [RunState::Succeeded, RunState::Failed].into_iter().any(is_heard)),
    )
}

/// The status is read first, since terminating a workflow that has failed would rewrite how it ended.
async fn poll(api: &ConductorApi, attempt: &Attempt<'_>) -> Result<Transition, Failure> {
    let run = &attempt.report.run;
    let id = run.workflow_id().unwrap_or_default();
    let execution: Execution = match api.get(&["workflow", id], &[("includeTasks", "false")]).await {
        Err(ConductorError::Status { status: StatusCode::NOT_FOUND, is_own: true, .. }) => {
            let reason = Some(format!("Conductor no longer has the workflow {id}"));
            return Ok(Transition::Ended { state: RunState::Failed, reason, output: None });
        }
        result => result?,
    };
    let state = match &*execution.status {
        "COMPLETED" => RunState::Succeeded,
        "TERMINATED" => RunState::Cancelled,
        "FAILED" | "TIMED_OUT" => RunState::Failed,
        _ if run.stop.is_some() || run.deadline(&attempt.schedule.policies) <= attempt.began => {
            let reason = run.stop.as_deref().unwrap_or("timed out in Downbeat");
            return match api.call(Method::DELETE, &["workflow", id], &[("reason", reason)], None).await {
                // It has just completed, which the next look will show.
                Err(error) if error.status() == Some(StatusCode::CONFLICT) => {
                    Ok(Transition::AskAgain { at: attempt.now() + POLL_SOONEST })
                }
                Err(error) => Err(error.into()),
                Ok(_) => Ok(Transition::Stopped { in_call: false }),
            };
        }
        _ => {
            let age = attempt.now().since(run.started_at.unwrap_or(run.scheduled_at));
            let wake = attempt.now() + (age / 10).clamp(POLL_SOONEST, POLL_LATEST);
            return Ok(Transition::InProgress { wake, checkpoint: None, reason: None });
        }
    };
    let why = execution.reason_for_incompletion.filter(|why| !why.is_empty()).map(|why| format!(": {why}"));
    let reason = (state != RunState::Succeeded)
        .then(|| format!("the workflow ended as {}{}", execution.status, why.unwrap_or_default()));
    let output = execution.output.filter(|_| attempt.wants_output()).map(|output| output.get().to_owned());
    Ok(Transition::Ended { state, reason, output })
}

//! The Conductor target: start a workflow, follow it where its ending matters, and terminate it.
//!
//! Open-source Conductor ignores idempotency keys. So after an attempt of unknown outcome the workflow is looked for,
//! more than once, before it is started again.

use std::collections::HashMap;
use std::time::Duration;

use downbeat_core::event::Event;
use downbeat_core::run::{Run, RunState, storable_reason};
use downbeat_core::schedule::Schedule;
use downbeat_core::start::Start;
use downbeat_core::{Time, own_event};
use reqwest::{Method, StatusCode};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::conductor_api::{ConductorApi, ConductorError};
use super::http::{failure_of_status, failure_to_call};
use super::{Failure, Targets, keep_output};
use crate::courier::Health;

/// One empty answer proves nothing: the start may still be under way, and PostgreSQL hides rows that are locked.
const LOOKS: u32 = 3;
const BETWEEN_LOOKS: Duration = Duration::from_millis(700);
/// A workflow is asked after at a tenth of its age, within these bounds.
const POLL_SOONEST: Duration = Duration::from_millis(250);
const POLL_LATEST: Duration = Duration::from_secs(10);
const POLL_AFTER_FAILURE: Duration = Duration::from_secs(2);
const POLL_AFTER_LONG_FAILURE: Duration = Duration::from_secs(60);
const LONGEST_ID: usize = 255;

pub struct Workflow<'a> {
    pub targets: &'a Targets,
    pub api: &'a ConductorApi,
    pub schedule: &'a Schedule,
    pub name: &'a str,
    pub version: Option<i32>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Execution {
    workflow_id: String,
    status: String,
    reason_for_incompletion: Option<String>,
    input: Option<Injected>,
    output: Option<Box<RawValue>>,
}

#[derive(Default, Deserialize)]
struct Injected {
    #[serde(rename = "_executionId", default)]
    run: serde_json::Value,
    #[serde(rename = "_executedTime", default)]
    sent_at: serde_json::Value,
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

fn is_in_doubt(run: &Run) -> bool {
    run.detail().is_some_and(|detail| detail.in_doubt)
}

impl Workflow<'_> {
    fn now(&self) -> Time {
        self.targets.node.clock.now()
    }

    pub async fn attend(&self, run: &mut Run, inherited: bool) -> Health {
        if inherited {
            run.detail_mut().in_doubt = true;
            run.detail_mut().empty_looks = None;
        }
        let (policies, is_late) = (&self.schedule.policies, run.deadline(&self.schedule.policies) <= self.now());
        let asked = match run.state {
            RunState::Running => self.follow(run, is_late).await,
            _ if is_in_doubt(run) => self.look_for(run).await,
            _ if run.stop.is_some() || is_late => {
                self.give_up(run);
                return Health::Unknown;
            }
            _ if self.is_out_of_attempts(run) => {
                let last = run.detail().and_then(|detail| detail.failures.last()).map_or("", |last| &last.reason);
                let reason = format!("gave up after attempt {}: {last}", run.attempts);
                run.end(RunState::Failed, Some(&reason), self.now());
                return Health::Unknown;
            }
            _ => return self.start(run).await,
        };
        let (now, last_try) = (self.now(), self.last_try(run));
        match &asked {
            _ if run.state.has_ended() => {}
            Err(Failure { reason, .. }) if is_late && last_try <= now => {
                self.give_up(run);
                let ending = run.reason.take().unwrap_or_default();
                run.reason = Some(storable_reason(&format!("{ending}; the workflow may still be running: {reason}")));
            }
            Ok(()) if is_late && last_try <= now && run.state == RunState::Pending => self.give_up(run),
            Err(Failure { reason, retry: None, .. }) if run.state == RunState::Pending => run.refuse(reason, now),
            Err(Failure { reason, .. }) => {
                run.reason = Some(storable_reason(reason));
                let deadline = run.deadline(policies);
                let wait = (now.since(deadline) / 10).clamp(POLL_AFTER_FAILURE, POLL_AFTER_LONG_FAILURE);
                run.due_at = Some((now + wait).min(if is_late { last_try } else { deadline }));
            }
            Ok(()) => {}
        }
        asked.map_or_else(|failure| failure.health, |()| Health::Well)
    }

    /// A workflow that has to be terminated is pursued past the run's deadline, for as long as a start would be.
    fn last_try(&self, run: &Run) -> Time {
        let policies = &self.schedule.policies;
        let may_be_going = run.state == RunState::Running || is_in_doubt(run);
        let has_to_end = run.stop.is_some() || policies.timeout.is_some();
        run.deadline(policies) + if may_be_going && has_to_end { policies.retry.max_age } else { Duration::ZERO }
    }

    fn is_out_of_attempts(&self, run: &Run) -> bool {
        self.schedule.policies.retry.attempts.is_some_and(|limit| run.attempts >= limit)
    }

    fn give_up(&self, run: &mut Run) {
        match run.stop.clone() {
            Some(reason) => run.end(RunState::Cancelled, Some(&reason), self.now()),
            None => run.expire(&self.schedule.policies, self.now()),
        }
    }

    fn request(&self, run: &Run, sent_at: Time) -> Result<(String, String), String> {
        Start { schedule: self.schedule, run, sent_at }.conductor_request(self.name, self.version)
    }

    async fn start(&self, run: &mut Run) -> Health {
        let sent_at = self.now();
        let mut may_have_started = false;
        let sent = async {
            let (body, _) = self.request(run, sent_at)?;
            let trace = run.detail().and_then(|detail| detail.traceparent.as_deref());
            let reply = self.api.call_traced(Method::POST, &["workflow"], &[], Some(&body), trace).await;
            let reply = reply.inspect_err(|error| {
                may_have_started = match error {
                    ConductorError::Call(cause) => !cause.is_connect(),
                    other => other
                        .status()
                        .is_none_or(|status| status.is_server_error() || status == StatusCode::REQUEST_TIMEOUT),
                }
            })?;
            let id = String::from_utf8_lossy(&reply).trim().trim_matches('"').to_owned();
            if id.is_empty() || id.len() > LONGEST_ID || !id.chars().all(|c| c.is_alphanumeric() || "-_.:".contains(c))
            {
                may_have_started = true;
                let reason = "the reply is not a workflow id; check that --conductor-url is Conductor's API";
                return Err(Failure::passing(reason, Health::Well));
            }
            Ok(id)
        };
        let sent = sent.await;
        let health = self.targets.conclude(run, self.schedule, sent_at, sent, |run, id| self.started(run, id));
        if may_have_started {
            run.detail_mut().in_doubt = true;
            // Even the last attempt has failed only once its workflow has been looked for.
            if self.is_out_of_attempts(run) {
                (run.state, run.ended_at) = (RunState::Pending, None);
                run.wait_until(self.now() + BETWEEN_LOOKS, &self.schedule.policies);
            }
        }
        health
    }

    fn started(&self, run: &mut Run, workflow_id: String) {
        let detail = run.detail_mut();
        detail.workflow_id = Some(workflow_id);
        detail.in_doubt = false;
        detail.empty_looks = None;
        match run.stop.is_some() || self.ending_matters(run) {
            true => run.wait_until(self.now() + POLL_SOONEST, &self.schedule.policies),
            false => run.end(RunState::Succeeded, None, self.now()),
        }
    }

    fn ending_matters(&self, run: &Run) -> bool {
        let (schedule, policies) = (self.schedule, &self.schedule.policies);
        let filters = self.targets.node.filters.read().clone();
        let is_heard = |state| {
            let mut ended = run.clone();
            ended.end(state, None, self.now());
            Event::from_json(own_event::run_ended(&ended, &schedule.name).as_bytes())
                .is_ok_and(|event| filters.would_match(&event))
        };
        schedule.is_exclusive()
            || schedule.after.is_some()
            || policies.pause_after_failures.is_some()
            || policies.timeout.is_some()
            || (filters.hears_own_events() && [RunState::Succeeded, RunState::Failed].into_iter().any(is_heard))
    }

    async fn look_for(&self, run: &mut Run) -> Result<(), Failure> {
        let (_, correlation_id) = self.request(run, self.now())?;
        let query = [("includeClosed", "true"), ("includeTasks", "false")];
        let ids = serde_json::json!([correlation_id]).to_string();
        let reply = self.api.call(Method::POST, &["workflow", self.name, "correlated"], &query, Some(&ids)).await?;
        let found: HashMap<String, Vec<Execution>> = serde_json::from_slice(&reply).map_err(ConductorError::from)?;
        let id = run.id.to_string();
        // A large input may be in Conductor's external storage, and not in the reply.
        let ours = found
            .into_values()
            .flatten()
            .map(|found| (found.input.unwrap_or_default(), found.workflow_id))
            .find(|(input, _)| input.run == id || correlation_id == id);
        if let Some((input, workflow_id)) = ours {
            run.start(input.sent_at.as_i64().map_or(self.now(), Time::from_millis));
            self.started(run, workflow_id);
            return Ok(());
        }
        let detail = run.detail_mut();
        detail.empty_looks = Some(detail.empty_looks.unwrap_or(0) + 1).filter(|&looks| looks < LOOKS);
        detail.in_doubt = detail.empty_looks.is_some();
        let wait = if detail.in_doubt { BETWEEN_LOOKS } else { Duration::ZERO };
        run.due_at = Some(self.now() + wait);
        Ok(())
    }

    /// The status is read first, since terminating a workflow that has failed would rewrite how it ended.
    async fn follow(&self, run: &mut Run, is_late: bool) -> Result<(), Failure> {
        let id = run.detail().and_then(|detail| detail.workflow_id.clone()).unwrap_or_default();
        let execution: Execution = match self.api.get(&["workflow", &id], &[("includeTasks", "false")]).await {
            Err(ConductorError::Status { status: StatusCode::NOT_FOUND, is_own: true, .. }) => {
                run.end(RunState::Failed, Some(&format!("Conductor no longer has the workflow {id}")), self.now());
                return Ok(());
            }
            result => result?,
        };
        let state = match &*execution.status {
            "COMPLETED" => RunState::Succeeded,
            "TERMINATED" => RunState::Cancelled,
            "FAILED" | "TIMED_OUT" => RunState::Failed,
            _ if run.stop.is_some() || is_late => {
                let reason = run.stop.as_deref().unwrap_or("timed out in Downbeat");
                match self.api.call(Method::DELETE, &["workflow", &id], &[("reason", reason)], None).await {
                    // It has just completed, which the next look will show.
                    Err(error) if error.status() == Some(StatusCode::CONFLICT) => {
                        run.due_at = Some(self.now() + POLL_SOONEST)
                    }
                    Err(error) => return Err(error.into()),
                    Ok(_) => self.give_up(run),
                }
                return Ok(());
            }
            _ => {
                let age = self.now().since(run.started_at.unwrap_or(run.scheduled_at));
                run.reason = None;
                run.wait_until(self.now() + (age / 10).clamp(POLL_SOONEST, POLL_LATEST), &self.schedule.policies);
                return Ok(());
            }
        };
        let why = execution
            .reason_for_incompletion
            .filter(|why| !why.is_empty())
            .map(|why| format!(": {why}"))
            .unwrap_or_default();
        let reason = (state != RunState::Succeeded).then(|| format!("the workflow ended as {}{why}", execution.status));
        keep_output(
            run,
            execution.output.filter(|_| self.targets.wants_output(self.schedule)).map(|output| output.get().to_owned()),
        );
        run.end(state, reason.as_deref(), self.now());
        Ok(())
    }
}

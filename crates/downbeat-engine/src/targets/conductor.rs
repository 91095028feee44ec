//! The Conductor target: start a workflow, follow it where its ending matters, and terminate it.
//!
//! Open-source Conductor ignores idempotency keys. So after an attempt of unknown outcome the workflow is looked for,
//! for as long as Conductor's search may lag, before it is started again.

use std::sync::Arc;
use std::time::Duration;

use downbeat_core::event::Event;
use downbeat_core::run::{Run, RunState, storable_reason};
use downbeat_core::schedule::Schedule;
use downbeat_core::start::Start;
use downbeat_core::{Time, own_event};
use reqwest::{Method, StatusCode};

use super::conductor_api::{ConductorApi, ConductorError, Execution};
use super::http::{failure_of_status, failure_to_call};
use super::search_lag::Started;
use super::wait::Wait;
use super::{Attended, Failure, Targets, keep_output};
use crate::courier::Health;

/// A workflow is asked after at a tenth of its age, within these bounds.
const POLL_SOONEST: Duration = Duration::from_millis(250);
const POLL_LATEST: Duration = Duration::from_secs(10);
const POLL_AFTER_FAILURE: Duration = Duration::from_secs(2);
const POLL_AFTER_LONG_FAILURE: Duration = Duration::from_secs(60);
const LONGEST_ID: usize = 255;

#[derive(Clone, Copy)]
pub struct Workflow<'a> {
    pub targets: &'a Targets,
    pub api: &'a Arc<ConductorApi>,
    pub schedule: &'a Schedule,
    pub name: &'a str,
    pub version: Option<i32>,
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

impl Workflow<'_> {
    fn now(&self) -> Time {
        self.targets.node.clock.now()
    }

    pub async fn attend(&self, run: &mut Run, inherited: bool) -> Attended {
        if inherited {
            run.doubt();
        }
        let (policies, is_late) = (&self.schedule.policies, run.deadline(&self.schedule.policies) <= self.now());
        let asked = if run.state == RunState::Running {
            self.follow(run, is_late).await
        } else if run.is_in_doubt() {
            self.look_for(run).await
        } else if run.withhold(self.schedule, self.now()) {
            return Attended::Report(Health::Unknown);
        } else {
            return self.start(run).await;
        };
        let (now, last_try) = (self.now(), run.last_try(policies));
        match &asked {
            _ if run.state.has_ended() => {}
            Err(Failure { reason, .. }) if is_late && last_try <= now => {
                run.give_up(policies, now);
                let ending = run.reason.take().unwrap_or_default();
                run.reason = Some(storable_reason(&format!("{ending}; the workflow may still be running: {reason}")));
            }
            Ok(()) if is_late && last_try <= now && run.state == RunState::Pending => run.give_up(policies, now),
            Err(Failure { reason, retry: None, .. }) if run.state == RunState::Pending => run.refuse(reason, now),
            Err(Failure { reason, .. }) => {
                run.reason = Some(storable_reason(reason));
                let deadline = run.deadline(policies);
                let wait = (now.since(deadline) / 10).clamp(POLL_AFTER_FAILURE, POLL_AFTER_LONG_FAILURE);
                run.due_at = Some((now + wait).min(if is_late { last_try } else { deadline }));
            }
            Ok(()) => {}
        }
        Attended::Report(asked.map_or_else(|failure| failure.health, |()| Health::Well))
    }

    fn request(&self, run: &Run, sent_at: Time) -> Result<(String, String), String> {
        Start { schedule: self.schedule, run, sent_at }.conductor_request(self.name, self.version)
    }

    async fn start(&self, run: &mut Run) -> Attended {
        let (Workflow { targets, schedule, .. }, sent_at) = (*self, self.now());
        let fail = |run: &mut Run, failure| {
            Attended::Report(targets.conclude(run, schedule, sent_at, Err(failure), |_, ()| {}))
        };
        let (body, correlation_id) = match self.request(run, sent_at) {
            Ok(request) => request,
            Err(reason) => return fail(run, reason.into()),
        };
        // Even past the run's `timeout` the answer is worth a short wait, since it names the workflow to terminate.
        let (settings, left) = (&targets.node.settings, run.time_left(&schedule.policies, sent_at));
        let length = left.unwrap_or(Duration::MAX).clamp(settings.short_timeout(), settings.request_timeout);
        let (wait, trace) =
            (Wait::begin(&targets.node, length), run.detail().and_then(|detail| detail.traceparent.as_deref()));
        let answer =
            wait.on(self.api.start(&body, trace, &wait)).await.map(|answer| answer.map(|reply| workflow_id_in(&reply)));
        let is_unknown = match &answer {
            Ok(Ok(id)) => id.is_none(),
            Ok(Err(error)) => may_have_started(error),
            Err(no_answer) => no_answer.is_written,
        };
        if is_unknown {
            run.doubt();
            targets.search_lag.want_sample();
        }
        match answer {
            Ok(Ok(Some(id))) => {
                let started = Started { name: self.name.into(), correlation_id, workflow_id: id.clone() };
                targets.search_lag.sample(self.api, &targets.node.clock, started);
                Attended::Report(targets.conclude(run, schedule, sent_at, Ok(id), |run, id| self.started(run, id)))
            }
            Ok(Ok(None)) => {
                let reason = "the reply is not a workflow id; check that --conductor-url is Conductor's API";
                fail(run, Failure::passing(reason, Health::Well))
            }
            Ok(Err(error)) => fail(run, error.into()),
            Err(no_answer) => targets.conclude_without_answer(run, schedule, sent_at, no_answer),
        }
    }

    fn started(&self, run: &mut Run, workflow_id: String) {
        run.detail_mut().workflow_id = Some(workflow_id);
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
        let (search_lag, asked_at, id) = (&self.targets.search_lag, self.now(), run.id.to_string());
        let (_, correlation_id) = self.request(run, asked_at)?;
        let found = self.api.correlated(self.name, &correlation_id).await?;
        // A large input may be in Conductor's external storage, and not in the reply.
        let ours = found
            .map(|found| (found.input.unwrap_or_default(), found.workflow_id))
            .find(|(input, _)| input.run == id || correlation_id == id);
        let Some((input, workflow_id)) = ours else {
            run.note_empty_look(asked_at, search_lag.longest(), self.now());
            return Ok(());
        };
        let sent_at = input.sent_at.as_i64().map(Time::from_millis);
        if let Some(sent_at) = sent_at {
            search_lag.note_found(asked_at.since(sent_at));
        }
        run.start(sent_at.unwrap_or(asked_at));
        self.started(run, workflow_id);
        Ok(())
    }

    /// The status is read first, since terminating a workflow that has failed would rewrite how it ended.
    async fn follow(&self, run: &mut Run, is_late: bool) -> Result<(), Failure> {
        let id = run.workflow_id().unwrap_or_default().to_owned();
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
                    Ok(_) => run.give_up(&self.schedule.policies, self.now()),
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

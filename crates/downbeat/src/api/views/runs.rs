//! Runs.

use downbeat_core::Time;
use downbeat_core::run::{Cause, FailedAttempt, MissedSlots, RunState};
use downbeat_core::run_id::RunId;
use downbeat_core::start::Start;
use downbeat_engine::{Step, StoredRun};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use utoipa::{IntoParams, ToSchema};

use crate::problem::Problem;

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct RunView {
    pub id: RunId,
    pub schedule: String,
    pub state: RunState,
    pub cause: Cause,
    pub scheduled_at: Time,
    /// When the attempt that succeeded was sent.
    pub started_at: Option<Time>,
    pub ended_at: Option<Time>,
    pub attempts: u32,
    pub reason: Option<String>,
    /// When a pending run is next due to be sent.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub next_attempt_at: Option<Time>,
    /// The slots that a `missed` record stands for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub missed: Option<MissedSlots>,
    /// Conductor's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub workflow_id: Option<String>,
    /// The backfill or catch-up that it is part of.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub backfill: Option<RunId>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub retry_of: Option<RunId>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub retried_as: Option<RunId>,
}

/// The fields of a listed run, and all else that is known. Read it as both types to get both parts.
#[derive(Clone, Debug, Serialize, ToSchema)]
pub struct RunDetail {
    #[serde(flatten)]
    pub summary: RunView,
    #[serde(flatten)]
    pub contents: RunContents,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct RunContents {
    /// In words.
    pub target: String,
    /// What the target is sent. Null if its expression fails.
    #[schema(value_type = Value)]
    pub input: Option<Box<RawValue>>,
    #[schema(value_type = Value)]
    pub output: Option<Box<RawValue>>,
    /// The events that started it.
    #[schema(value_type = Vec<Value>)]
    pub events: Vec<Box<RawValue>>,
    /// The latest attempts that failed.
    pub failed_attempts: Vec<FailedAttempt>,
    /// What the built-in runner did.
    #[schema(value_type = Vec<Object>)]
    pub steps: Vec<Step>,
    /// When a workflow that is only waiting, in `wait` or between retries, carries on or times out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub wakes_at: Option<Time>,
    pub traceparent: Option<String>,
}

/// `flatten` cannot read raw JSON, which keeps big numbers exact, so the text is read once for each part.
impl<'de> Deserialize<'de> for RunDetail {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<RunDetail, D::Error> {
        let json = Box::<RawValue>::deserialize(deserializer)?;
        let read = || serde_json::Result::Ok((serde_json::from_str(json.get())?, serde_json::from_str(json.get())?));
        read().map(|(summary, contents)| RunDetail { summary, contents }).map_err(serde::de::Error::custom)
    }
}

impl From<&StoredRun> for RunView {
    fn from(StoredRun { run, revision }: &StoredRun) -> RunView {
        let detail = run.detail();
        RunView {
            id: run.id,
            schedule: revision.schedule.name.to_string(),
            state: run.state,
            cause: run.cause,
            scheduled_at: run.scheduled_at,
            started_at: run.started_at,
            ended_at: run.ended_at,
            attempts: run.attempts,
            reason: run.reason.clone().or_else(|| run.stop.clone()),
            next_attempt_at: run.due_at.filter(|_| run.state == RunState::Pending),
            missed: detail.and_then(|detail| detail.missed),
            workflow_id: detail.and_then(|detail| detail.workflow_id.clone()),
            backfill: detail.and_then(|detail| detail.replay),
            retry_of: detail.and_then(|detail| detail.retry_of),
            retried_as: detail.and_then(|detail| detail.retried_as),
        }
    }
}

impl RunDetail {
    /// It evaluates the schedule's `input` expression, so call it where blocking is allowed.
    pub fn new(stored: &StoredRun, steps: Vec<Step>, now: Time) -> RunDetail {
        let (run, schedule) = (&stored.run, &stored.revision.schedule);
        let detail = run.detail().cloned().unwrap_or_default();
        let input = Start { schedule, run, sent_at: run.started_at.unwrap_or(run.scheduled_at) }.input();
        let contents = RunContents {
            target: schedule.describe_target(),
            input: input.ok().and_then(|input| RawValue::from_string(input).ok()),
            output: detail.output,
            events: run.events.as_deref().and_then(|events| serde_json::from_str(events).ok()).unwrap_or_default(),
            failed_attempts: detail.failures,
            steps,
            wakes_at: run.wakes_at(now),
            traceparent: detail.traceparent,
        };
        RunDetail { summary: stored.into(), contents }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams, ToSchema)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct RunQuery {
    pub schedule: Option<String>,
    pub state: Option<RunState>,
    /// Recorded at this time or later.
    pub from: Option<Time>,
    /// Recorded at this time or earlier.
    pub to: Option<Time>,
    /// 100 by default. A page never holds more than 1000.
    #[param(minimum = 1)]
    pub limit: Option<usize>,
    pub cursor: Option<String>,
}

/// Either `ids` or `filter`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct BulkRequest {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ids: Option<Vec<RunId>>,
    /// One page of runs, as the list would give it. It must name a `state`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub filter: Option<RunQuery>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct BulkResult {
    pub id: RunId,
    /// The new run, after a retry.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub retried_as: Option<RunId>,
    /// Why the retry may be a repeat.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub warning: Option<String>,
    /// Why nothing was done to this run.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub problem: Option<Problem>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub enum Ending {
    Succeeded,
    Failed,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct CompleteRequest {
    pub state: Ending,
    pub reason: Option<String>,
    #[schema(value_type = Option<Value>)]
    pub output: Option<Box<RawValue>>,
    /// The run's `ce-callbacktoken`, unless it comes as a bearer token or as `?token=`.
    pub token: Option<String>,
}

//! A run, and every way in which it moves on.

use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use utoipa::ToSchema;

use crate::key::{RevisionId, ScheduleKey, Shard};
use crate::run_id::RunId;
use crate::schedule::{Policies, Revision};
use crate::{Invalid, Time};

const FIRST_BACKOFF: Duration = Duration::from_millis(500);
const LONGEST_BACKOFF: Duration = Duration::from_secs(60);
const FAILURES_KEPT: usize = 10;
const LONGEST_REASON: usize = 999;

/// The discriminants are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub enum RunState {
    Pending = 0,
    Running = 1,
    Succeeded = 2,
    Failed = 3,
    Cancelled = 4,
    Skipped = 5,
    Missed = 6,
}

impl RunState {
    pub const ALL: [RunState; 7] = {
        use RunState::*;
        [Pending, Running, Succeeded, Failed, Cancelled, Skipped, Missed]
    };

    pub fn name(self) -> &'static str {
        ["pending", "running", "succeeded", "failed", "cancelled", "skipped", "missed"][self as usize]
    }

    pub fn has_ended(self) -> bool {
        !matches!(self, RunState::Pending | RunState::Running)
    }
}

impl FromStr for RunState {
    type Err = Invalid;
    fn from_str(text: &str) -> Result<RunState, Invalid> {
        let found = RunState::ALL.into_iter().find(|state| state.name().eq_ignore_ascii_case(text.trim()));
        found.ok_or_else(|| Invalid::unknown("run state", text, &RunState::ALL.map(RunState::name)))
    }
}

/// Why a run exists. The discriminants are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub enum Cause {
    Cron = 0,
    Every = 1,
    At = 2,
    Catchup = 3,
    Backfill = 4,
    After = 5,
    Event = 6,
    Manual = 7,
    Retry = 8,
}

impl Cause {
    pub const ALL: [Cause; 9] = {
        use Cause::*;
        [Cron, Every, At, Catchup, Backfill, After, Event, Manual, Retry]
    };

    pub fn name(self) -> &'static str {
        ["cron", "every", "at", "catchup", "backfill", "after", "event", "manual", "retry"][self as usize]
    }

    /// Whether the run stands for a slot of one of the schedule's timers.
    pub fn is_slot(self) -> bool {
        self as u8 <= Cause::Backfill as u8
    }

    pub fn is_replay(self) -> bool {
        matches!(self, Cause::Catchup | Cause::Backfill)
    }
}

#[derive(Clone, Debug)]
pub struct Run {
    pub id: RunId,
    pub schedule: ScheduleKey,
    pub revision: RevisionId,
    /// Whose holder delivers, retries, polls and times it out.
    pub shard: Shard,
    pub cause: Cause,
    pub state: RunState,
    pub scheduled_at: Time,
    pub previous_slot: Option<Time>,
    /// When it next needs attention. Nothing for a run that has not had its turn under an overlap policy.
    pub due_at: Option<Time>,
    pub started_at: Option<Time>,
    pub ended_at: Option<Time>,
    pub attempts: u32,
    pub reason: Option<String>,
    /// Its ending changes its schedule's state.
    pub tracked: bool,
    /// Counts the reports on it, so that one from a node that has been overtaken is refused.
    pub version: u32,
    /// Why it is to be cancelled, while Conductor has yet to be told.
    pub stop: Option<String>,
    /// The JSON array of the events that started it.
    pub events: Option<Arc<str>>,
    detail: Option<Box<Detail>>,
}

/// What only some runs have.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Detail {
    /// Which of the schedule's timers gave the slot, if not the first.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timer: Option<usize>,
    /// When it could first be sent, if not when it was created.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub released_at: Option<Time>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub missed: Option<MissedSlots>,
    /// The catch-up or backfill that it belongs to.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replay: Option<RunId>,
    /// Its start was kept during a pause.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub kept: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retry_of: Option<RunId>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retried_as: Option<RunId>,
    /// The schedules whose runs led to this one, which its own events may not start again.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub chain: Vec<ScheduleKey>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub traceparent: Option<String>,
    /// The latest attempts that failed.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub failures: Vec<FailedAttempt>,
    /// An attempt may have reached the target.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub in_doubt: bool,
    /// How often Conductor has been asked for it since then, and did not have it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub empty_looks: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub workflow_id: Option<String>,
    /// The revision of the registered document that the built-in runner is executing.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub program: Option<RevisionId>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub checkpoint: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub output: Option<Box<RawValue>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct MissedSlots {
    pub from: Time,
    pub to: Time,
    pub count: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct FailedAttempt {
    pub attempt: u32,
    pub at: Time,
    pub reason: String,
}

/// Text from outside, cut to a length that Conductor's clients expect and cleared of what PostgreSQL cannot store.
pub fn storable_reason(reason: &str) -> String {
    reason.chars().take(LONGEST_REASON).map(|c| if c == '\0' { char::REPLACEMENT_CHARACTER } else { c }).collect()
}

impl Run {
    pub fn new(id: RunId, schedule: ScheduleKey, revision: RevisionId, cause: Cause, scheduled_at: Time) -> Run {
        Run {
            id,
            schedule,
            revision,
            shard: schedule.shard(),
            cause,
            state: RunState::Pending,
            scheduled_at,
            previous_slot: None,
            due_at: None,
            started_at: None,
            ended_at: None,
            attempts: 0,
            reason: None,
            tracked: false,
            version: 0,
            stop: None,
            events: None,
            detail: None,
        }
    }

    pub fn of(revision: &Revision, id: RunId, cause: Cause, scheduled_at: Time) -> Run {
        Run::new(id, revision.key, revision.id, cause, scheduled_at)
    }

    pub fn detail(&self) -> Option<&Detail> {
        self.detail.as_deref()
    }

    pub fn detail_mut(&mut self) -> &mut Detail {
        self.detail.get_or_insert_default()
    }

    /// Whether it waits for its turn under an overlap policy, or ended while it did.
    pub fn is_queued(&self) -> bool {
        self.due_at.is_none()
    }

    pub fn was_kept(&self) -> bool {
        self.detail().is_some_and(|detail| detail.kept)
    }

    pub fn released_at(&self) -> Time {
        self.detail().and_then(|detail| detail.released_at).unwrap_or(self.id.created_at())
    }

    /// When it fails for want of a start, or of an ending.
    pub fn deadline(&self, policies: &Policies) -> Time {
        let retry_age = (self.state == RunState::Pending).then_some(policies.retry.max_age);
        retry_age.into_iter().chain(policies.timeout).min().map_or(Time::MAX, |limit| self.released_at() + limit)
    }

    pub fn end(&mut self, state: RunState, reason: Option<&str>, now: Time) {
        self.state = state;
        self.reason = reason.map(storable_reason);
        self.ended_at = Some(now);
        if let Some(detail) = &mut self.detail {
            detail.checkpoint = None;
        }
    }

    /// Ends a run whose deadline has passed.
    pub fn expire(&mut self, policies: &Policies, now: Time) {
        let mut reason = match policies.timeout.filter(|&timeout| self.released_at() + timeout <= now) {
            Some(timeout) => format!("timed out: no ending within {timeout:?}"),
            None => format!("not started within {:?}", policies.retry.max_age),
        };
        if let Some(last) = self.reason.as_ref().filter(|_| self.state == RunState::Pending) {
            reason = format!("{reason}; the last attempt: {last}");
        }
        self.end(RunState::Failed, Some(&reason), now);
    }

    /// The target took the start that was sent at `sent_at`.
    pub fn start(&mut self, sent_at: Time) {
        self.attempts += 1;
        self.state = RunState::Running;
        self.started_at = Some(sent_at);
        self.reason = None;
    }

    /// Leaves a started run until `wake`, or until its deadline if that is sooner.
    pub fn wait_until(&mut self, wake: Time, policies: &Policies) {
        self.due_at = Some(wake.min(self.deadline(policies)));
    }

    /// When a workflow that the built-in runner has put aside, in a `wait` or between retries, carries on or times out.
    pub fn wakes_at(&self, now: Time) -> Option<Time> {
        self.detail()?.checkpoint.as_ref()?;
        self.due_at.filter(|&due| due > now)
    }

    /// A start failed for good.
    pub fn refuse(&mut self, reason: &str, now: Time) {
        self.note_failure(reason, now);
        self.end(RunState::Failed, Some(reason), now);
    }

    /// A start failed, and may work later: backs off, at least for as long as the target asked, or gives up.
    pub fn retry_later(&mut self, reason: &str, asked: Duration, policies: &Policies, now: Time) {
        self.note_failure(reason, now);
        if policies.retry.attempts.is_some_and(|limit| self.attempts >= limit) {
            let reason = format!("gave up after attempt {}: {reason}", self.attempts);
            return self.end(RunState::Failed, Some(&reason), now);
        }
        let full = FIRST_BACKOFF.saturating_mul(1 << (self.attempts - 1).min(16)).min(LONGEST_BACKOFF);
        // Runs that failed together come back spread over the last quarter of the wait.
        let spread = full / 4 / 1000 * (self.id.salt % 1000) as u32;
        self.wait_until(now + asked.max(full - spread), policies);
    }

    fn note_failure(&mut self, reason: &str, at: Time) {
        self.attempts += 1;
        let failure = FailedAttempt { attempt: self.attempts, at, reason: storable_reason(reason) };
        self.reason = Some(failure.reason.clone());
        let failures = &mut self.detail_mut().failures;
        failures.drain(..failures.len().saturating_sub(FAILURES_KEPT - 1));
        failures.push(failure);
    }
}

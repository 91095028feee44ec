//! A run, as it is stored.

mod lifecycle;

use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use utoipa::ToSchema;

pub use self::lifecycle::{LONGEST_OUTPUT, MOST_UNANSWERED, NextStep, Transition};
use crate::key::{RevisionId, ScheduleKey, Shard};
use crate::period::Period;
use crate::run_id::RunId;
use crate::schedule::Revision;
use crate::{Invalid, Time};

const LONGEST_REASON: usize = 999;
/// Follows the reason of a workflow that was stopped without waiting for its calls.
pub const CALL_MAY_HAVE_RUN: &str = "a call that was under way may have run";
pub const SCHEDULE_DELETED: &str = "its schedule was deleted";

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
    /// Whose owner delivers, retries, polls and times it out.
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
    /// Why it is to be cancelled, while Conductor has yet to be told or a call has yet to end.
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
    #[serde(flatten)]
    doubt: Doubt,
    #[serde(skip_serializing_if = "Option::is_none")]
    unanswered: Option<Unanswered>,
    /// The node that handed the run's shard over with an attempt out, and has yet to report on it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sender: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub workflow_id: Option<String>,
    /// The revision of the registered document that the built-in runner is executing.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub program: Option<RevisionId>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub checkpoint: Option<String>,
    /// The time limits in the checkpoint have yet to allow for this.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub held: Option<Held>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub output: Option<Box<RawValue>>,
    /// What `after` gives for `output`. It is worked out before the transaction that stores the ending.
    #[serde(skip)]
    pub delay: Option<Result<Period, String>>,
}

/// Whether an attempt may have reached Conductor, which must then be searched before another is made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "StoredDoubt", into = "StoredDoubt")]
enum Doubt {
    #[default]
    None,
    Unsearched,
    /// Format 1 did not store the time of the first look.
    NotFound {
        looks: u32,
        first_at: Option<Time>,
    },
}

#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct StoredDoubt {
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    in_doubt: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    empty_looks: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    first_look_at: Option<Time>,
}

impl From<StoredDoubt> for Doubt {
    fn from(stored: StoredDoubt) -> Doubt {
        match (stored.in_doubt, stored.empty_looks) {
            (false, _) => Doubt::None,
            (true, None) => Doubt::Unsearched,
            (true, Some(looks)) => Doubt::NotFound { looks, first_at: stored.first_look_at },
        }
    }
}

impl From<Doubt> for StoredDoubt {
    fn from(doubt: Doubt) -> StoredDoubt {
        match doubt {
            Doubt::None => StoredDoubt::default(),
            Doubt::Unsearched => StoredDoubt { in_doubt: true, ..StoredDoubt::default() },
            Doubt::NotFound { looks, first_at } => {
                StoredDoubt { in_doubt: true, empty_looks: Some(looks), first_look_at: first_at }
            }
        }
    }
}

/// From when a workflow was due to go on, until the end of the hold that kept it waiting.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Held {
    pub from: Time,
    pub until: Time,
}

/// Starts that were written, and whose wait ran out or was cut off by a shutdown. The times are the latest one's.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Unanswered {
    count: u32,
    sent_at: Time,
    wait_ends: Time,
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

    pub fn is_untried(&self) -> bool {
        self.state == RunState::Pending && self.attempts == 0 && self.stop.is_none()
    }

    /// Whether it belongs to a catch-up, a backfill or the end of a pause, and so gives way to live runs.
    pub fn is_paced(&self) -> bool {
        self.cause.is_replay() || self.was_kept()
    }

    pub fn was_kept(&self) -> bool {
        self.detail().is_some_and(|detail| detail.kept)
    }

    pub fn released_at(&self) -> Time {
        self.detail().and_then(|detail| detail.released_at).unwrap_or(self.id.created_at())
    }

    /// When a workflow that the built-in runner has put aside, in a `wait` or between retries, carries on or times out.
    pub fn wakes_at(&self, now: Time) -> Option<Time> {
        self.detail()?.checkpoint.as_ref()?;
        self.due_at.filter(|&due| due > now)
    }

    /// Whether it has yet to start, or is a workflow that has been put aside to try a call again.
    pub fn awaits_attempt(&self, now: Time) -> bool {
        self.state == RunState::Pending || (self.reason.is_some() && self.wakes_at(now).is_some())
    }

    /// Whether the store that a backup was taken from could have retried it, unknown to the restored one.
    pub fn may_have_been_retried(&self, restored_at: Time) -> bool {
        self.state != RunState::Succeeded
            && self.ended_at.is_some_and(|ended_at| ended_at < restored_at)
            && self.detail().is_none_or(|detail| detail.retried_as.is_none())
    }

    pub fn is_in_doubt(&self) -> bool {
        self.detail().is_some_and(|detail| detail.doubt != Doubt::None)
    }

    pub fn output(&self) -> Option<&RawValue> {
        self.detail()?.output.as_deref()
    }

    pub fn workflow_id(&self) -> Option<&str> {
        self.detail()?.workflow_id.as_deref()
    }

    /// The node that is still on an unfinished run, although its shard has moved on.
    pub fn sender(&self) -> Option<i64> {
        self.detail()?.sender.filter(|_| !self.state.has_ended())
    }

    fn unanswered(&self) -> Option<Unanswered> {
        self.detail()?.unanswered
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_detail_of_format_1_reads_and_is_written_the_same() {
        let cases = [
            ("{}", Doubt::None),
            (r#"{"inDoubt":true,"output":{"n":1e400}}"#, Doubt::Unsearched),
            (r#"{"inDoubt":true,"emptyLooks":2}"#, Doubt::NotFound { looks: 2, first_at: None }),
        ];
        for (json, doubt) in cases {
            let detail: Detail = serde_json::from_str(json).unwrap();
            assert_eq!((detail.doubt, &*serde_json::to_string(&detail).unwrap()), (doubt, json));
        }
    }
}

//! Schedules, calendars, applying and previews.

use downbeat_core::cron::{Gap, Repeat};
use downbeat_core::definition::{Dialect, dialect_of, mistaken_keys};
use downbeat_core::run::Cause;
use downbeat_core::run_id::RunId;
use downbeat_core::state::Replay;
use downbeat_core::timetable::PreviewedSlot;
use downbeat_core::{Invalid, Time};
pub use downbeat_engine::ScheduleStatus;
use downbeat_engine::{Change, ChangeKind, CurrentSchedule, Diff, ListedSchedule, Tag};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use utoipa::{IntoParams, ToSchema};

use super::RunView;

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct ScheduleView {
    pub name: String,
    pub state: ScheduleStatus,
    pub paused: bool,
    pub paused_reason: Option<String>,
    /// Starts that events completed during a pause, and that have yet to become runs.
    pub kept_starts: u64,
    /// The newest run that was tried has failed, or is being tried again.
    pub failing: bool,
    /// In words.
    pub trigger: String,
    /// In words.
    pub target: String,
    /// Of its first cron expression, or the one that its calendars and expressions use.
    pub zone: String,
    /// The next slot, before jitter and calendars.
    pub next_run_at: Option<Time>,
    pub last_run: Option<RunView>,
    pub set: Option<String>,
    pub tags: Vec<Tag>,
    pub created_at: Time,
    pub updated_at: Time,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct ScheduleDetail {
    #[serde(flatten)]
    pub summary: ScheduleView,
    pub dialect: Dialect,
    /// As it was written.
    pub source: String,
    /// Keys of the source that are meant as settings and have no effect.
    #[serde(default)]
    pub warnings: Vec<Invalid>,
    /// What a resume does that may come as a surprise. In the reply to a resume, what it has done.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub on_resume: Vec<String>,
    /// Runs that wait for their turn under its overlap policy.
    pub queued_runs: u32,
    /// Backfills and catch-ups under way.
    pub backfills: Vec<BackfillView>,
}

impl From<&ListedSchedule> for ScheduleView {
    fn from(ListedSchedule { stored, last_run, failing }: &ListedSchedule) -> ScheduleView {
        let CurrentSchedule { revision, state } = &stored.current;
        let (schedule, next_run_at) = (&revision.schedule, state.next_slot(&revision.schedule));
        ScheduleView {
            name: schedule.name.to_string(),
            state: stored.current.status(),
            paused: state.paused,
            paused_reason: state.details.paused_reason.clone(),
            kept_starts: state.details.kept.starts(),
            failing: *failing,
            trigger: schedule.describe_trigger(),
            target: schedule.describe_target(),
            zone: schedule.zone().to_string(),
            next_run_at,
            last_run: last_run.as_ref().map(RunView::from),
            set: stored.set.clone(),
            tags: stored.tags.clone(),
            created_at: stored.created_at,
            updated_at: stored.updated_at,
        }
    }
}

impl From<ListedSchedule> for ScheduleDetail {
    fn from(listed: ListedSchedule) -> ScheduleDetail {
        let (summary, stored) = (ScheduleView::from(&listed), listed.stored);
        let state = &stored.current.state;
        ScheduleDetail {
            summary,
            dialect: dialect_of(&stored.json).unwrap_or(Dialect::Document),
            warnings: mistaken_keys(&stored.json),
            on_resume: Vec::new(),
            queued_runs: state.details.queued,
            backfills: state.details.replays.iter().map(BackfillView::from).collect(),
            source: stored.source.unwrap_or(stored.json),
        }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct ScheduleQuery {
    /// Part of the name, in any case.
    pub search: Option<String>,
    pub state: Option<ScheduleStatus>,
    pub paused: Option<bool>,
    pub failing: Option<bool>,
    /// 100 by default. A page never holds more than 1000.
    #[param(minimum = 1)]
    pub limit: Option<usize>,
    pub cursor: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams, ToSchema)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct PauseRequest {
    pub reason: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ResumeRequest {
    /// The last slot that another scheduler ran. Every later one runs here.
    pub after: Option<Time>,
    /// Drops the starts that were kept during the pause, and an `at` that came in it.
    #[serde(default)]
    pub discard: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct BackfillRequest {
    pub from: Time,
    pub to: Time,
    /// Also the slots that already ran.
    #[serde(default)]
    pub rerun: bool,
}

/// It leaves its schedule's `backfills` once all its runs have ended.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct BackfillView {
    pub id: RunId,
    /// `backfill` or `catchup`.
    pub cause: Cause,
    pub from: Time,
    pub to: Time,
    /// Slots.
    pub total: u64,
    /// Slots whose run has ended.
    pub done: u64,
}

impl From<&Replay> for BackfillView {
    fn from(&Replay { id, cause, from, to, total, recorded, open, .. }: &Replay) -> BackfillView {
        BackfillView { id, cause, from, to, total, done: recorded.saturating_sub(open.into()) }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(rename_all = "camelCase")]
#[into_params(parameter_in = Query)]
pub struct ApplyQuery {
    /// Only says what would change.
    #[serde(default)]
    pub dry_run: bool,
    /// Makes the definitions members of this set.
    pub set: Option<String>,
    /// Deletes the set's members that are not in the request.
    #[serde(default)]
    pub prune: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Applied {
    pub dry_run: bool,
    pub changes: Vec<ChangeView>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct ChangeView {
    pub name: String,
    pub change: ChangeKind,
    /// It is a calendar, not a schedule.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub calendar: bool,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<Invalid>,
    /// Only in a dry run.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub diff: Option<Diff>,
}

impl From<Change> for ChangeView {
    fn from(Change { name, is_calendar, kind, warnings, diff, .. }: Change) -> ChangeView {
        ChangeView { name, change: kind, calendar: is_calendar, warnings, diff }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct CronPreviewQuery {
    #[param(example = "0 9 * * MON-FRI")]
    pub cron: String,
    /// UTC by default.
    pub zone: Option<String>,
    /// Now by default.
    pub from: Option<Time>,
    #[param(minimum = 1, maximum = 1000)]
    pub count: Option<usize>,
    /// `skip` (the default) or `run`.
    #[param(value_type = Option<String>)]
    pub gap: Option<Gap>,
    /// `once` (the default) or `twice`.
    #[param(value_type = Option<String>)]
    pub repeat: Option<Repeat>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct CronPreview {
    pub times: Vec<Time>,
    /// The expression in words.
    pub description: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct PreviewQuery {
    /// Now by default.
    pub from: Option<Time>,
    #[param(minimum = 1, maximum = 1000)]
    pub count: Option<usize>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct SchedulePreview {
    /// When runs will start.
    pub times: Vec<Time>,
    /// Every slot, with those that will be skipped and why.
    pub slots: Vec<PreviewedSlot>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct CalendarView {
    pub name: String,
    #[schema(value_type = Object)]
    pub definition: Box<RawValue>,
}

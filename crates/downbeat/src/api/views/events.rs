//! What became of events, and what is still waiting.

use downbeat_core::Time;
use downbeat_core::on::Awaiting;
use downbeat_core::run_id::RunId;
use downbeat_engine::{AsideKind, Fate, SetAside, TraceEntry, WaitingEvent};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Accepted {
    /// How many events are now durable.
    pub accepted: usize,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct TraceQuery {
    /// Without it, events of every source that have this id.
    pub source: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Trace {
    pub id: String,
    /// Oldest first.
    pub outcomes: Vec<EventOutcome>,
    pub set_aside: Vec<SetAsideView>,
}

/// One thing that happened to an event at one schedule.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct EventOutcome {
    pub at: Time,
    /// Null if the schedule has been deleted.
    pub schedule: Option<String>,
    pub outcome: Fate,
    pub run: Option<RunId>,
    /// What it waits for, if it still does.
    pub awaiting: Option<Awaiting>,
}

impl From<TraceEntry> for EventOutcome {
    fn from(TraceEntry { at, schedule, fate, run, waiting }: TraceEntry) -> EventOutcome {
        EventOutcome { at, schedule, outcome: fate, run, awaiting: waiting.and_then(|waiting| waiting.awaiting) }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct SetAsideQuery {
    pub kind: Option<AsideKind>,
    /// 100 by default. A page never holds more than 1000.
    #[param(minimum = 1)]
    pub limit: Option<usize>,
    pub cursor: Option<String>,
}

/// An event that started nothing, and why.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct SetAsideView {
    /// The record's own, to replay it by.
    pub id: String,
    pub kind: AsideKind,
    pub at: Time,
    pub schedule: Option<String>,
    /// Topic, partition and offset.
    pub origin: Option<String>,
    pub reason: String,
    /// The event in structured mode, or an unreadable record's value.
    pub body: String,
    pub replayed_at: Option<Time>,
}

impl From<SetAside> for SetAsideView {
    fn from(SetAside { id, kind, at, schedule_name, origin, reason, body, replayed_at, .. }: SetAside) -> SetAsideView {
        let body = String::from_utf8_lossy(&body).into_owned();
        SetAsideView { id: id.to_string(), kind, at, schedule: schedule_name, origin, reason, body, replayed_at }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct BySchedule {
    pub schedule: Option<String>,
    /// 100 by default. A page never holds more than 1000.
    #[param(minimum = 1)]
    pub limit: Option<usize>,
    pub cursor: Option<String>,
}

/// One waiting event.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Correlation {
    pub schedule: String,
    pub arrived_at: Time,
    pub event_id: String,
    pub event_source: String,
    pub event_type: String,
    #[serde(flatten)]
    pub awaiting: Awaiting,
}

impl From<WaitingEvent> for Correlation {
    fn from(WaitingEvent { schedule, arrived_at, event, awaiting, .. }: WaitingEvent) -> Correlation {
        let (event_id, event_source, event_type) = (event.id().into(), event.source().into(), event.kind().into());
        Correlation { schedule, arrived_at, event_id, event_source, event_type, awaiting: awaiting.unwrap_or_default() }
    }
}

//! The events that Downbeat raises about its own runs, and the guard that keeps them from going round in a loop.
//!
//! Each event that a run causes lists the schedules behind it, and starts none of those again.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::json;
use serde_json::value::{RawValue, to_raw_value};

use crate::Time;
use crate::event::{Event, TRACEPARENT, is_trace};
use crate::key::ScheduleKey;
use crate::run::Run;
use crate::run_id::RunId;

pub const SOURCE: &str = "/downbeat";
const CHAIN: &str = "downbeatchain";
/// A run that gathers many events remembers no more schedules than this.
const LONGEST_CHAIN: usize = 64;

/// Its members stay as text, which keeps long numbers exact.
type Object = BTreeMap<String, Box<RawValue>>;

/// `downbeat.run.<state>`, for a run that has ended.
pub fn run_ended(run: &Run, schedule: &str) -> String {
    let detail = run.detail();
    let data = json!({
        "schedule": schedule, "runId": run.id, "state": run.state, "cause": run.cause, "reason": run.reason,
        "scheduledAt": run.scheduled_at, "missed": detail.and_then(|detail| detail.missed),
    });
    let mut data: Object =
        data.as_object().into_iter().flatten().map(|(name, value)| (name.clone(), raw(value))).collect();
    data.insert("output".into(), raw(detail.and_then(|detail| detail.output.as_deref())));
    let kind = format!("downbeat.run.{}", run.state.name());
    caused_by(run, envelope(run.id, &kind, schedule, run.ended_at.unwrap_or(run.scheduled_at), data))
}

/// `downbeat.schedule.paused`, for a schedule that paused itself.
pub fn paused(id: RunId, key: ScheduleKey, schedule: &str, reason: Option<&str>) -> String {
    let data = json!({ "schedule": schedule, "reason": reason });
    let mut event = envelope(id, "downbeat.schedule.paused", schedule, id.created_at(), data);
    event.insert(CHAIN.into(), raw(key.0.to_string()));
    raw(event).to_string()
}

/// Marks an event that `run` emitted.
pub fn emitted_by(run: &Run, event: &str) -> String {
    serde_json::from_str(event).map_or_else(|_| event.to_owned(), |event| caused_by(run, event))
}

/// The schedules whose runs led to an event.
pub fn chain(event: &Event) -> Vec<ScheduleKey> {
    let keys = event.attribute(CHAIN).unwrap_or_default();
    keys.split(' ').filter_map(|key| key.parse().ok()).map(ScheduleKey).take(LONGEST_CHAIN).collect()
}

/// Whether [`inherit`] could find anything in this event, which is in structured mode.
pub fn may_pass_on(json: &str) -> bool {
    json.contains(CHAIN) || json.contains(TRACEPARENT)
}

/// Passes an event's chain and trace on to the run that it starts.
pub fn inherit(run: &mut Run, event: &Event) {
    for key in chain(event) {
        let chain = &mut run.detail_mut().chain;
        if !chain.contains(&key) && chain.len() < LONGEST_CHAIN {
            chain.push(key);
        }
    }
    if let Some(traceparent) = event.attribute(TRACEPARENT).filter(|text| is_trace(text)) {
        run.detail_mut().traceparent.get_or_insert_with(|| traceparent.into_owned());
    }
}

fn envelope(id: RunId, kind: &str, subject: &str, time: Time, data: impl Serialize) -> Object {
    let (id, time) = (id.to_string(), time.to_string());
    let attributes = [
        ("specversion", "1.0"),
        ("id", &id),
        ("source", SOURCE),
        ("type", kind),
        ("subject", subject),
        ("time", &time),
    ];
    attributes
        .into_iter()
        .map(|(name, text)| (name.to_owned(), raw(text)))
        .chain([("data".to_owned(), raw(data))])
        .collect()
}

fn caused_by(run: &Run, mut event: Object) -> String {
    let earlier = run.detail().into_iter().flat_map(|detail| &detail.chain);
    let keys: Vec<String> = [&run.schedule].into_iter().chain(earlier).map(|key| key.0.to_string()).collect();
    event.insert(CHAIN.into(), raw(keys.join(" ")));
    if let Some(traceparent) = run.detail().and_then(|detail| detail.traceparent.as_deref()) {
        event.entry(TRACEPARENT.into()).or_insert_with(|| raw(traceparent));
    }
    raw(event).to_string()
}

fn raw(value: impl Serialize) -> Box<RawValue> {
    to_raw_value(&value).expect("these values have only text as keys")
}

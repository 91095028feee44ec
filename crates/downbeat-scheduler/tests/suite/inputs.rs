//! Times, definitions and events, as the tests write them. The engine's simulation shares this file.

use downbeat_core::Time;
use downbeat_core::event::Event;
use downbeat_core::run::Run;
use serde_json::{Value, json};

/// A full RFC 3339 time, or a time of day on 2027-03-01.
pub fn at(text: &str) -> Time {
    text.parse().or_else(|_| format!("2027-03-01T{text}Z").parse()).unwrap()
}

/// A Conductor schedule with this `downbeat` block.
pub fn cron(name: &str, expression: &str, block: Value) -> Value {
    json!({ "name": name, "cronExpression": expression, "startWorkflowRequest": { "name": "work" }, "downbeat": block })
}

/// The document `test.NAME`.
pub fn document(name: &str, schedule: Value, block: Value) -> Value {
    json!({
        "document": { "dsl": "1.0.3", "namespace": "test", "name": name, "version": "1.0.0", "metadata": { "downbeat": block } },
        "schedule": schedule,
        "do": [{ "work": { "set": { "done": true } } }],
    })
}

pub fn event(kind: &str, id: &str, data: Value) -> Event {
    let event = json!({ "specversion": "1.0", "id": id, "source": "/test", "type": kind, "data": data });
    Event::from_json(event.to_string().as_bytes()).unwrap()
}

/// The ids of the events that started a run.
pub fn event_ids(run: &Run) -> Vec<String> {
    let events: Vec<Value> = serde_json::from_str(run.events.as_deref().unwrap()).unwrap();
    events.iter().map(|event| event["id"].as_str().unwrap().to_owned()).collect()
}

pub fn side(kind: &str, key: &str) -> Value {
    json!({ "with": { "type": kind }, "correlate": { "key": { "from": format!(".data.{key}") } } })
}

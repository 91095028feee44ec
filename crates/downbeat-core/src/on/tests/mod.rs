mod filters;
mod model;
mod pools;

use serde_json::{Value, json};

use super::*;

/// An event of type `t`, unless `fields` says otherwise.
fn event(mut fields: Value) -> Event {
    for (name, value) in [("specversion", "1.0"), ("id", "1"), ("source", "/s"), ("type", "t")] {
        fields.as_object_mut().unwrap().entry(name).or_insert(json!(value));
    }
    Event::from_json(fields.to_string().as_bytes()).unwrap()
}

fn trigger_with(on: &Value, options: &Value) -> EventTrigger {
    EventTrigger::parse(on, None, Some(options), &mut Vec::new()).unwrap()
}

fn trigger(on: Value) -> EventTrigger {
    trigger_with(&on, &Value::Null)
}

fn hit(trigger: &EventTrigger, event: &Event) -> Option<Hit> {
    if let Verdict::Hit(hit) = trigger.test(event) { Some(hit) } else { None }
}

/// A filter on `kind`. Each letter of `keys` is a key, read from the field of that name.
fn keyed(kind: &str, keys: &str) -> Value {
    let keys = keys.chars().map(|key| (key.to_string(), json!({"from": format!(".data.{key}")})));
    json!({"with": {"type": kind}, "correlate": keys.collect::<serde_json::Map<_, _>>()})
}

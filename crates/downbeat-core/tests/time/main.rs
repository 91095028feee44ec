//! Crons, zones, durations, calendars and definitions, through the crate's public interface.

mod calendars;
mod conductor_schedules;
mod cron_examples;
mod cron_properties;
mod definition_texts;
mod documents;
mod downbeat_block;
mod keys;
mod periods;
mod schema;
mod zones;

use downbeat_core::definition::{self, Definition};
use downbeat_core::zone::Zone;
use downbeat_core::{Invalid, Time};
use serde_json::{Value, json};

fn at(text: &str) -> Time {
    text.parse().unwrap()
}

fn zone(name: &str) -> Zone {
    Zone::parse(name).unwrap()
}

/// `base` with the top-level keys of `changes`.
fn with(mut base: Value, changes: Value) -> Value {
    base.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    base
}

fn conductor(changes: Value) -> Value {
    with(json!({"name": "n", "cronExpression": "0 0 9 * * *", "startWorkflowRequest": {"name": "w"}}), changes)
}

fn document(block: Value, changes: Value) -> Value {
    let header =
        json!({"dsl": "1.0.3", "namespace": "a", "name": "b", "version": "1.0.0", "metadata": {"downbeat": block}});
    with(json!({"document": header, "do": [{"step": {"set": {"done": true}}}]}), changes)
}

/// Also checks that what is stored loads as the same schedule.
fn accepted(value: Value) -> Definition {
    let read = Definition::from_value(value).unwrap();
    let (saved, loaded) = (&read.schedule, definition::load(&read.json).unwrap());
    assert_eq!(format!("{loaded:?}"), format!("{saved:?}"));
    read
}

/// The one error of a definition, which must have a position and a fix.
fn refused(value: Value) -> Invalid {
    let mut errors = definition::read(&value.to_string()).unwrap_err();
    assert!(errors.len() == 1 && errors[0].fix.is_some() && errors[0].position.is_some(), "{errors:?}");
    errors.remove(0)
}

fn warned_fields(value: Value) -> Vec<String> {
    accepted(value).warnings.into_iter().map(|warning| warning.field).collect()
}

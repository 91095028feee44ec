//! Conductor's schedule, as its clients send it: `""` stands for an unset field.

use std::collections::HashMap;

use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Map, Value};

use super::Dialect;
use super::block::{Block, Surroundings};
use super::triggers::{self, Triggers};
use crate::fields::{self, Fields, Report, expected};
use crate::schedule::{Catchup, Schedule, StartRequest, Timer};
use crate::target::Target;
use crate::zone::Zone;
use crate::{Invalid, Time};

/// The keys that Conductor's scheduler adds to every input, and the one that carries events.
pub const INJECTED: [&str; 6] =
    ["_startedByScheduler", "_scheduledTime", "_executedTime", "_executionId", "_schedulerCron", "_events"];

pub(super) const MAX_CRONS: usize = 1000;
/// The width of the column in Conductor's PostgreSQL store.
const MAX_CORRELATION_ID_CHARS: usize = 128;
/// March 1973 in milliseconds, and the year 5138 in seconds.
const LOOKS_LIKE_SECONDS: i64 = 100_000_000_000;

pub(super) fn read(fields: Fields, json: &str, report: &mut Report) -> Option<Schedule> {
    let name = fields.required("name", report, fields::name);
    let zone = zone(fields, report);
    let paused = unless_blank(fields, "paused", report, fields::boolean).unwrap_or(false);
    let catches_up = unless_blank(fields, "runCatchupScheduleInstances", report, fields::boolean).unwrap_or(false);
    let (start, end) = (bound(fields, "scheduleStartTime", report), bound(fields, "scheduleEndTime", report));
    for key in ["description", "pausedReason"] {
        fields.optional(key, report, fields::text);
    }
    let request = fields.nested("startWorkflowRequest", report, |value, report| request(value, json, report));
    let catchup = if catches_up { Catchup::All } else { Catchup::None };
    let block = Block::read(fields, Surroundings { dialect: Dialect::Conductor, zone, catchup }, report);

    let has_own_trigger = set(fields, "cronExpression").is_some() || has_cron_list(fields);
    let Triggers { timers, after, on } = block.triggers("downbeat", has_own_trigger, report, |report| Triggers {
        timers: crons(fields, &block.zone, report).into(),
        ..Triggers::default()
    });
    if !fields.has("startWorkflowRequest") && !block.has("target") {
        let fix = "add one with the workflow's name, or set downbeat.target";
        report.refuse("startWorkflowRequest", "it is missing", fix);
    }
    let (target, policies) = (block.target.unwrap_or(Target::Requested), block.policies);
    Some(Schedule { name: name?.into(), timers, after, on, start, end, target, request, policies, paused })
}

fn set<'a>(fields: Fields<'a>, key: &str) -> Option<&'a Value> {
    fields.get(key).filter(|value| value.as_str().is_none_or(|text| !text.trim().is_empty()))
}

fn unless_blank<'a, T>(
    fields: Fields<'a>,
    key: &str,
    report: &mut Report,
    read: impl FnOnce(&'a Value) -> Result<T, Invalid>,
) -> Option<T> {
    let value = set(fields, key)?;
    report.keep(read(value).map_err(|error| error.within(key)))
}

fn zone(fields: Fields, report: &mut Report) -> Zone {
    unless_blank(fields, "zoneId", report, |zone| Zone::parse(fields::text(zone)?)).unwrap_or_else(Zone::utc)
}

fn bound(fields: Fields, key: &str, report: &mut Report) -> Option<Time> {
    let read = |value| {
        let fix = "write milliseconds since 1970, such as 1798761600000, or 0 for no bound";
        fields::integer(value, 0..=i64::MAX).map_err(|error| error.fix(fix))
    };
    let millis = unless_blank(fields, key, report, read).filter(|millis| *millis != 0)?;
    if millis < LOOKS_LIKE_SECONDS {
        report.warn(key, format!("this is {}", Time::from_millis(millis)), "bounds are in milliseconds, not seconds");
    }
    Some(Time::from_millis(millis))
}

fn has_cron_list(fields: Fields) -> bool {
    set(fields, "cronSchedules").is_some_and(|list| list.as_array().is_none_or(|list| !list.is_empty()))
}

fn crons(fields: Fields, own_zone: &Zone, report: &mut Report) -> Vec<Timer> {
    if !has_cron_list(fields) {
        return cron(fields, own_zone.clone(), report).into_iter().collect();
    }
    if fields.get("cronSchedules").and_then(Value::as_array).is_some_and(|list| list.len() > MAX_CRONS) {
        report.refuse("cronSchedules", format!("it lists more than {MAX_CRONS} crons"), "split the schedule");
        return Vec::new();
    }
    let crons = fields.nested("cronSchedules", report, |list, report| {
        report.items(list, |entry, report| {
            let entry = Fields::open(entry, report)?;
            cron(entry, zone(entry, report), report)
        })
    });
    crons.unwrap_or_default()
}

fn cron(fields: Fields, zone: Zone, report: &mut Report) -> Option<Timer> {
    if set(fields, "cronExpression").is_none() {
        report.refuse("cronExpression", "the cron expression is missing", "add one, such as \"0 0 9 * * *\"");
        return None;
    }
    fields.nested("cronExpression", report, |value, report| triggers::cron(value, zone, report))
}

fn request(value: &Value, json: &str, report: &mut Report) -> Option<StartRequest> {
    let fields = Fields::open(value, report)?;
    let name = fields.required("name", report, fields::name);
    let version = unless_blank(fields, "version", report, |value| fields::integer(value, 0..=i32::MAX));
    let input = unless_blank(fields, "input", report, |value| input(value, json)).flatten();
    let rest = rest(fields, report);
    let rest = (!rest.is_empty()).then(|| serde_json::value::to_raw_value(&rest).ok()).flatten();
    Some(StartRequest { name: name?.into(), version, input, rest })
}

fn mapping(value: &Value) -> Result<&Map<String, Value>, Invalid> {
    value.as_object().ok_or_else(|| expected("a mapping", value).fix("write {\"key\": \"value\"}"))
}

/// The fields that go to Conductor unread, without those that only repeat its defaults.
fn rest(fields: Fields, report: &mut Report) -> Map<String, Value> {
    let mut rest = Map::new();
    for key in ["correlationId", "externalInputPayloadStoragePath", "createdBy", "idempotencyKey"] {
        let as_text =
            |value: &Value| Ok(if value.is_number() { value.to_string() } else { fields::text(value)?.into() });
        if let Some(text) = unless_blank(fields, key, report, as_text) {
            warn_about(key, &text, report);
            rest.insert(key.into(), text.into());
        }
    }
    if rest.contains_key("idempotencyKey") {
        let strategy = unless_blank(fields, "idempotencyStrategy", report, fields::text);
        rest.extend(strategy.map(|strategy| ("idempotencyStrategy".into(), strategy.into())));
    }
    let priority = unless_blank(fields, "priority", report, |value| fields::integer(value, 0..=99));
    rest.extend(priority.filter(|priority| *priority > 0).map(|priority| ("priority".into(), priority.into())));
    for key in ["taskToDomain", "workflowDef"] {
        let value = unless_blank(fields, key, report, mapping).filter(|value| !value.is_empty());
        rest.extend(value.map(|value| (key.into(), value.clone().into())));
    }
    rest
}

fn warn_about(key: &str, text: &str, report: &mut Report) {
    let (cause, fix) = match key {
        "correlationId" if text.chars().count() > MAX_CORRELATION_ID_CHARS => {
            ("Conductor on PostgreSQL cannot start a workflow with one this long", "keep it to 128 characters")
        }
        "correlationId" if text.contains("${") => {
            ("it is sent as written, not filled in", "use downbeat.correlationId for a value that differs by run")
        }
        "idempotencyKey" => (
            "every run carries this same key, so a Conductor that enforces keys may start only the first",
            "leave it out, and each run's id is used",
        ),
        "externalInputPayloadStoragePath" => {
            ("Conductor ignores it, because a scheduled start always has an input", "put the values in input")
        }
        _ => return,
    };
    report.warn(key, cause, fix);
}

/// The request's input without the injected keys. `json` is the whole definition.
fn input(value: &Value, json: &str) -> Result<Option<Box<RawValue>>, Invalid> {
    let members = mapping(value)?;
    let is_own = |key: &&String| !INJECTED.contains(&key.as_str());
    let raw = match members.keys().filter(is_own).count() {
        0 => return Ok(None),
        own if own == members.len() && !has_float(value) => serde_json::value::to_raw_value(members),
        _ => as_written(members.keys().filter(is_own), json),
    };
    raw.map(Some).map_err(|error| Invalid::new(error.to_string()))
}

/// A float may be a longer number that parsing has rounded.
fn has_float(value: &Value) -> bool {
    match value {
        Value::Array(items) => items.iter().any(has_float),
        Value::Object(members) => members.values().any(has_float),
        scalar => scalar.is_f64(),
    }
}

fn as_written<'a>(keys: impl Iterator<Item = &'a String>, json: &str) -> serde_json::Result<Box<RawValue>> {
    #[derive(Deserialize)]
    struct Whole<'a> {
        #[serde(borrow, rename = "startWorkflowRequest")]
        request: Request<'a>,
    }
    #[derive(Deserialize)]
    struct Request<'a> {
        #[serde(borrow)]
        input: HashMap<String, &'a RawValue>,
    }
    let input = serde_json::from_str::<Whole>(json)?.request.input;
    let members = keys.filter_map(|key| Some(format!("{}:{}", Value::from(key.as_str()), input.get(key)?)));
    RawValue::from_string(format!("{{{}}}", members.collect::<Vec<_>>().join(",")))
}

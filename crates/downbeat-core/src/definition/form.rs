//! A Conductor schedule in one spelling. Its clients add defaults, echo what the server set and write numbers as text,
//! and none of that makes it another schedule.

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Map, Value};

use super::conductor::MAX_CRONS;
use super::{Definition, Dialect, Kind, keys, kind_of, text};
use crate::Invalid;
use crate::expr::Datum;
use crate::fields::{self, expected};

const REQUEST: &str = "startWorkflowRequest";
const BLOCK: &str = "downbeat";

#[derive(Clone, Copy)]
enum Field {
    AsSent,
    Flag,
    Number,
    Priority,
    Zone,
    Crons,
}

const CRONS: &str = "cronSchedules";
const SCHEDULE_FIELDS: [(&str, Field); 9] = [
    ("name", Field::AsSent),
    ("description", Field::AsSent),
    ("cronExpression", Field::AsSent),
    ("zoneId", Field::Zone),
    (CRONS, Field::Crons),
    ("scheduleStartTime", Field::Number),
    ("scheduleEndTime", Field::Number),
    ("runCatchupScheduleInstances", Field::Flag),
    ("paused", Field::Flag),
];
const CRON_FIELDS: [(&str, Field); 2] = [("cronExpression", Field::AsSent), ("zoneId", Field::Zone)];
const REQUEST_FIELDS: [(&str, Field); 10] = [
    ("name", Field::AsSent),
    ("version", Field::Number),
    ("correlationId", Field::AsSent),
    ("taskToDomain", Field::AsSent),
    ("priority", Field::Priority),
    ("workflowDef", Field::AsSent),
    ("externalInputPayloadStoragePath", Field::AsSent),
    ("createdBy", Field::AsSent),
    ("idempotencyKey", Field::AsSent),
    ("idempotencyStrategy", Field::AsSent),
];

/// Only the fields that say something. A wrong value is kept, for [`ConductorForm::definition`] to refuse, and so is a
/// mistaken key, for it to warn of.
#[derive(Clone, Debug, Default, Serialize)]
pub struct ConductorForm {
    #[serde(flatten)]
    pub fields: Map<String, Value>,
    #[serde(rename = "startWorkflowRequest", skip_serializing_if = "Option::is_none")]
    pub request: Option<RequestForm>,
    #[serde(rename = "downbeat", skip_serializing_if = "Option::is_none")]
    pub block: Option<Value>,
    /// Part of the schedule's state, not of its definition.
    #[serde(skip)]
    pub paused_reason: Option<String>,
    /// It was sent with no `cronSchedules` at all, not even an empty list.
    #[serde(skip)]
    omits_crons: bool,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct RequestForm {
    #[serde(flatten)]
    pub fields: Map<String, Value>,
    /// As text, which keeps long numbers exact.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub input: Option<Box<RawValue>>,
}

impl ConductorForm {
    pub fn parse(json: &str) -> Result<ConductorForm, Invalid> {
        ConductorForm::read(json, true)
    }

    /// For a reply, in which a mistaken key would look as if it had been understood.
    pub fn without_mistaken_keys(json: &str) -> Result<ConductorForm, Invalid> {
        ConductorForm::read(json, false)
    }

    fn read(json: &str, keeps_mistakes: bool) -> Result<ConductorForm, Invalid> {
        let json = json.trim_start_matches('\u{feff}');
        let value = text::stored(json)?;
        let mut sent = match (kind_of(&value), value) {
            (Ok(Kind::Schedule(Dialect::Conductor)), Value::Object(sent)) => sent,
            (Err(error), Value::Object(_)) => return Err(error),
            _ => {
                let fix = "save documents, calendars and lists with `downbeat apply`";
                return Err(Invalid::new("this is not one Conductor schedule").fix(fix));
            }
        };
        let request = sent.swap_remove(REQUEST).filter(|request| !request.is_null());
        Ok(ConductorForm {
            request: request.map(|request| RequestForm::read(request, json, keeps_mistakes)).transpose()?,
            block: sent.swap_remove(BLOCK).filter(|block| !block.is_null()),
            paused_reason: sent.get("pausedReason").and_then(Value::as_str).map(str::to_owned),
            omits_crons: !sent.contains_key(CRONS),
            fields: tidy(sent, "", &SCHEDULE_FIELDS, keeps_mistakes),
        })
    }

    /// Empty if it has none.
    pub fn name(&self) -> &str {
        self.fields.get("name").and_then(Value::as_str).unwrap_or_default()
    }

    pub fn is_paused(&self) -> bool {
        self.fields.get("paused") == Some(&Value::Bool(true))
    }

    /// Undoes what reading and saving `stored` through Conductor's clients does to it. They drop the `downbeat` block
    /// and `cronSchedules`, and send back the request that stood in for a missing one.
    pub fn saved_over(mut self, stored: &ConductorForm) -> ConductorForm {
        self.block = self.block.or_else(|| stored.block.clone());
        let same_cron = self.fields.get("cronExpression") == stored.fields.get("cronExpression");
        if let Some(crons) = stored.fields.get(CRONS).filter(|_| self.omits_crons && same_cron) {
            self.fields.insert(CRONS.into(), crons.clone());
        }
        if let (Some(request), None) = (&self.request, &stored.request)
            && self.block.as_ref().is_some_and(|block| block.get("target").is_some())
            && stored
                .definition()
                .is_ok_and(|stored| *request == RequestForm::naming(stored.schedule.workflow_or_name()))
        {
            self.request = None;
        }
        self
    }

    pub fn differs_only_in_pause(&self, other: &ConductorForm) -> bool {
        let mut keys = self.fields.keys().chain(other.fields.keys());
        keys.all(|key| key == "paused" || self.fields.get(key) == other.fields.get(key))
            && self.request == other.request
            && self.block == other.block
    }

    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("it was read from JSON")
    }

    pub fn definition(&self) -> Result<Definition, Invalid> {
        Definition::from_json(&self.to_json())
    }
}

impl RequestForm {
    pub fn naming(workflow: &str) -> RequestForm {
        RequestForm { fields: Map::from_iter([("name".into(), workflow.into())]), input: None }
    }

    /// `json` is the whole schedule.
    fn read(request: Value, json: &str, keeps_mistakes: bool) -> Result<RequestForm, Invalid> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Whole {
            start_workflow_request: Input,
        }
        #[derive(Deserialize)]
        struct Input {
            input: Box<RawValue>,
        }
        let Value::Object(sent) = request else {
            return Err(expected("a mapping", &request).fix("write {\"name\": \"workflow\"}").within(REQUEST));
        };
        let whole = sent.get("input").filter(|input| !is_blank(input)).map(|_| serde_json::from_str::<Whole>(json));
        let whole = whole.transpose().map_err(|error| Invalid::new(error.to_string()).within(REQUEST))?;
        let mut fields = tidy(sent, REQUEST, &REQUEST_FIELDS, keeps_mistakes);
        if !fields.contains_key("idempotencyKey") {
            fields.shift_remove("idempotencyStrategy");
        }
        Ok(RequestForm { fields, input: whole.map(|whole| whole.start_workflow_request.input) })
    }
}

impl PartialEq for RequestForm {
    fn eq(&self, other: &RequestForm) -> bool {
        let same_input = match (self.input.as_deref().map(RawValue::get), other.input.as_deref().map(RawValue::get)) {
            (Some(a), Some(b)) => a == b || Datum::parse(a).is_ok_and(|a| Datum::parse(b).is_ok_and(|b| a == b)),
            (a, b) => a == b,
        };
        same_input && self.fields == other.fields
    }
}

fn is_blank(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::Object(members) => members.is_empty(),
        _ => false,
    }
}

/// `path` is where the mapping stands in the schedule.
fn tidy(mut sent: Map<String, Value>, path: &str, known: &[(&str, Field)], keeps_mistakes: bool) -> Map<String, Value> {
    let mistakes = if keeps_mistakes { keys::mistakes_in(path, &sent) } else { Vec::new() };
    let kept = known.iter().filter_map(|&(key, field)| {
        let (key, value) = sent.swap_remove_entry(key).filter(|(_, value)| !is_blank(value))?;
        Some((key, field.tidy(value, keeps_mistakes)?))
    });
    kept.chain(mistakes).collect()
}

impl Field {
    /// Nothing for the default.
    fn tidy(self, value: Value, keeps_mistakes: bool) -> Option<Value> {
        match (self, value) {
            (Field::AsSent, value) => Some(value),
            (_, Value::String(text)) if text.trim().is_empty() => None,
            (Field::Flag, value) => Some(fields::boolean(&value).map_or(value, Value::from)).filter(|on| on != false),
            (Field::Number, value) => Some(fields::integer(&value, 0..=i64::MAX).map_or(value, Value::from)),
            (Field::Priority, value) => Field::Number.tidy(value, keeps_mistakes).filter(|priority| priority != 0),
            (Field::Zone, value) => Some(value).filter(|zone| zone != "UTC"),
            (Field::Crons, Value::Array(entries)) => {
                let keeps_mistakes = keeps_mistakes && entries.len() <= MAX_CRONS;
                let entry = |entry| match entry {
                    Value::Object(sent) => tidy(sent, CRONS, &CRON_FIELDS, keeps_mistakes).into(),
                    other => other,
                };
                Some(entries.into_iter().map(entry).collect())
            }
            (Field::Crons, value) => Some(value),
        }
    }
}

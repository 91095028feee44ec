//! Reads Conductor schedules, Serverless Workflow documents and calendars.
//!
//! [`text`] cuts a text into entries and gives each as JSON. [`conductor`] and [`document`] turn that into a
//! [`Schedule`], sharing [`block`] for the `downbeat` block. [`conflicts`] then refuses what could not work,
//! and [`keys`] finds the keys that nothing read.

mod block;
mod conductor;
mod conflicts;
mod describe;
mod document;
mod envelopes;
mod form;
mod keys;
mod target;
mod text;
mod triggers;

use std::collections::{HashMap, HashSet};

use serde::{Deserialize, Serialize};
use serde_json::Value;
use smallvec::SmallVec;

use crate::Invalid;
use crate::calendar::Calendar;
use crate::fields::{self, Fields, MAX_MESSAGES, Report, expected};
use crate::schedule::Schedule;
use crate::target::{HeaderValue, Target};
pub use conductor::INJECTED;
pub use form::{ConductorForm, RequestForm};
use text::{Entry, Origin};

/// A JSON Schema of all three kinds of definition, for editors.
pub const SCHEMA: &str = include_str!("schema.json");

#[derive(Clone, Debug, Default)]
pub struct Parsed {
    pub definitions: Vec<Definition>,
    pub calendars: Vec<Calendar>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "camelCase")]
pub enum Dialect {
    Conductor,
    Document,
}

#[derive(Clone, Debug)]
pub struct Definition {
    pub schedule: Schedule,
    pub dialect: Dialect,
    /// This one definition as the user wrote it.
    pub source: String,
    /// The same as compact JSON, for [`load`].
    pub json: String,
    /// A document's own.
    pub version: Option<semver::Version>,
    pub warnings: Vec<Invalid>,
    /// Every secret that it can reach.
    pub secrets: Vec<String>,
    /// Where `source` starts in the text that it came from, if it came from one.
    origin: Option<Origin>,
}

/// Reads one definition, a JSON array of them or a YAML stream. Either all are valid, or these are the faults.
pub fn read(text: &str) -> Result<Parsed, Vec<Invalid>> {
    let mut reader = Reader::default();
    for entry in text::entries(&text::with_line_feeds(text)) {
        match entry {
            Ok(entry) => reader.add(entry),
            Err(error) => reader.errors.push(error),
        }
        if reader.errors.len() >= MAX_MESSAGES {
            break;
        }
    }
    reader.errors.truncate(MAX_MESSAGES);
    if reader.errors.is_empty() { Ok(reader.parsed) } else { Err(reader.errors) }
}

/// Whether a text is well formed and plainly about something else, as a Conductor workflow or a `package.json` is.
/// One that has anything like a definition's key is not: it is a definition with a fault.
pub fn is_unrelated(text: &str) -> bool {
    const TELLING_KEYS: [&str; 9] = [
        "startworkflowrequest",
        "cronexpression",
        "cronschedules",
        "cron",
        "zoneid",
        "document",
        "do",
        "calendar",
        "downbeat",
    ];
    let is_telling = |key: &String| {
        key == "specVersion"
            || TELLING_KEYS
                .iter()
                .any(|known| strsim::normalized_damerau_levenshtein(&key.to_lowercase(), known) > 0.74)
    };
    let is_attempt = |value: &Value| {
        value.as_object().is_some_and(|fields| fields.keys().any(is_telling) || fields.keys().eq(["name"]))
    };
    text::entries(&text::with_line_feeds(text)).all(|entry| {
        entry.is_ok_and(|entry| match &entry.value {
            Value::Array(items) => !items.iter().any(is_attempt),
            value => !is_attempt(value),
        })
    })
}

/// The schedule of a stored [`Definition::json`]. It leaves out the checks for conflicts, so that a release which
/// adds one still loads what an earlier release saved.
pub fn load(json: &str) -> Result<Schedule, Invalid> {
    let value = text::stored(json)?;
    let mut report = Report::default();
    let schedule = match kind_of(&value)? {
        Kind::Schedule(dialect) => schedule_of(dialect, &value, json, &mut report).map(|(schedule, _)| schedule),
        Kind::Calendar => return Err(calendar_is_no_schedule()),
    };
    report.finish(schedule)
}

/// As [`load`], from a stored [`Definition::source`].
pub fn load_source(source: &str) -> Option<Schedule> {
    load(&text::entries(source).next()?.ok()?.json).ok()
}

/// The keys of a stored [`Definition::json`] that are meant as settings and have no effect.
pub fn mistaken_keys(json: &str) -> Vec<Invalid> {
    let value = text::stored(json).unwrap_or_default();
    match kind_of(&value) {
        Ok(Kind::Schedule(dialect)) => keys::ignored(dialect, &value).mistakes,
        _ => Vec::new(),
    }
}

/// The dialect of a stored [`Definition::json`].
pub fn dialect_of(json: &str) -> Option<Dialect> {
    match kind_of(&text::stored(json).ok()?).ok()? {
        Kind::Schedule(dialect) => Some(dialect),
        Kind::Calendar => None,
    }
}

impl Parsed {
    pub fn is_empty(&self) -> bool {
        self.definitions.is_empty() && self.calendars.is_empty()
    }

    /// One text from which [`read`] gives all of these again, each with the same `source`.
    pub fn to_text(&self) -> String {
        let sources = self.definitions.iter().map(|definition| &*definition.source);
        text::join(self.calendars.iter().map(Calendar::json).chain(sources))
    }
}

impl Definition {
    /// For a definition that did not come as a text of its own. Its `source` is its JSON, and errors have no position.
    /// A mistaken key is only a warning, since Conductor's clients count on unknown keys being ignored.
    pub fn from_value(value: Value) -> Result<Definition, Invalid> {
        Definition::from_json(&value.to_string())
    }

    fn from_json(json: &str) -> Result<Definition, Invalid> {
        let mut reader = Reader { is_lenient: true, ..Reader::default() };
        reader.add(Entry::without_origin(json)?);
        match reader.errors.into_iter().next() {
            Some(error) => Err(error),
            None => reader.parsed.definitions.pop().ok_or_else(calendar_is_no_schedule),
        }
    }

    /// Whether the two cannot be saved together.
    pub fn clashes_with(&self, other: &Definition) -> bool {
        self.schedule.name == other.schedule.name && !versions_differ(self.version.as_ref(), other.version.as_ref())
    }

    pub fn name_field(&self) -> &'static str {
        if self.dialect == Dialect::Document { "document.name" } else { "name" }
    }

    /// Adds this definition's name to an error about one of its fields, and that field's line and column.
    pub fn locate(&self, error: Invalid) -> Invalid {
        text::locate(error.about(&*self.schedule.name), &self.source, self.origin)
    }
}

#[derive(Default)]
struct Reader {
    /// Mistaken keys are warnings, and other unknown keys pass in silence.
    is_lenient: bool,
    parsed: Parsed,
    errors: Vec<Invalid>,
    versions_by_name: HashMap<Box<str>, SmallVec<[Option<semver::Version>; 1]>>,
    calendar_names: HashSet<String>,
}

impl Reader {
    fn add(&mut self, entry: Entry) {
        let mut report = Report::default();
        let locate = |messages: Vec<Invalid>| -> Vec<Invalid> {
            let locate = |message| {
                text::locate(Invalid { subject: subject_of(&entry.value), ..message }, &entry.source, entry.origin)
            };
            messages.into_iter().take(MAX_MESSAGES).map(locate).collect()
        };
        match report.keep(kind_of(&entry.value)) {
            Some(Kind::Calendar) => self.add_calendar(&entry.value, &mut report),
            Some(Kind::Schedule(dialect)) => {
                let keys::Ignored { mistakes, others } = keys::ignored(dialect, &entry.value);
                (report.errors, report.warnings) =
                    if self.is_lenient { (Vec::new(), mistakes) } else { (mistakes, others) };
                let read = schedule_of(dialect, &entry.value, &entry.json, &mut report);
                if let Some((schedule, version)) = read.filter(|_| report.errors.is_empty()) {
                    conflicts::check(&schedule, dialect, &entry.value, &mut report);
                    self.claim(&schedule.name, version.as_ref(), &mut report);
                    let (source, origin) = (entry.source.to_string(), entry.origin);
                    let warnings = locate(report.warnings);
                    self.errors.extend(locate(report.errors));
                    let (secrets, json) = (secrets_of(&schedule, &entry.value), entry.json);
                    self.parsed.definitions.push(Definition {
                        schedule,
                        dialect,
                        source,
                        json,
                        version,
                        warnings,
                        secrets,
                        origin,
                    });
                    return;
                }
            }
            None => {}
        }
        self.errors.extend(locate(report.errors));
    }

    fn add_calendar(&mut self, value: &Value, report: &mut Report) {
        let Some(calendar) = Calendar::read(value, report) else { return };
        if !self.calendar_names.insert(calendar.name.clone()) {
            report.refuse("calendar.name", "an earlier calendar has the same name", "rename or remove one of them");
        }
        self.parsed.calendars.push(calendar);
    }

    fn claim(&mut self, name: &str, version: Option<&semver::Version>, report: &mut Report) {
        let earlier = self.versions_by_name.entry(name.into()).or_default();
        if !earlier.iter().all(|other| versions_differ(version, other.as_ref())) {
            let (field, same) =
                if version.is_some() { ("document.name", "name and version") } else { ("name", "name") };
            report.refuse(field, format!("an earlier definition has the same {same}"), "rename or remove one of them");
        }
        earlier.push(version.cloned());
    }
}

/// Only documents of different versions may share a name.
fn versions_differ(a: Option<&semver::Version>, b: Option<&semver::Version>) -> bool {
    a.zip(b).is_some_and(|(a, b)| a.cmp_precedence(b).is_ne())
}

enum Kind {
    Schedule(Dialect),
    Calendar,
}

fn kind_of(value: &Value) -> Result<Kind, Invalid> {
    const KINDS: &str = "write a Conductor schedule (with name and cronExpression), a Serverless Workflow document \
                         (with document) or a calendar (with calendar)";
    if value.is_array() {
        return Err(Invalid::new("a list is not a definition")
            .fix("put a line of --- between definitions, or write one JSON array"));
    }
    let fields = value.as_object().ok_or_else(|| expected("a definition", value).fix(KINDS))?;
    let has = |keys: &[&str]| keys.iter().any(|key| fields.contains_key(*key));
    if has(&["startWorkflowRequest", "cronExpression", "cronSchedules"]) {
        Ok(Kind::Schedule(Dialect::Conductor))
    } else if has(&["document", "do"]) {
        Ok(Kind::Schedule(Dialect::Document))
    } else if has(&["calendar"]) {
        Ok(Kind::Calendar)
    } else if has(&["tasks"]) {
        Err(Invalid::new("this is a Conductor workflow, not a schedule")
            .fix("register it with Conductor, and name it in a schedule's startWorkflowRequest"))
    } else if has(&["specVersion", "states"]) {
        Err(Invalid::new("this is a Serverless Workflow from before version 1.0").fix("rewrite it for 1.0"))
    } else if has(&["name", "downbeat"]) {
        Ok(Kind::Schedule(Dialect::Conductor))
    } else {
        Err(Invalid::new("this is not a definition").fix(KINDS))
    }
}

/// Whenever it gives nothing, `report` says why.
fn schedule_of(
    dialect: Dialect,
    value: &Value,
    json: &str,
    report: &mut Report,
) -> Option<(Schedule, Option<semver::Version>)> {
    let fields = Fields::open(value, report)?;
    match dialect {
        Dialect::Conductor => conductor::read(fields, json, report).map(|schedule| (schedule, None)),
        Dialect::Document => document::read(fields, report).map(|(schedule, version)| (schedule, Some(version))),
    }
}

/// A workflow reaches only the secrets that it lists. The list counts whatever the target is, since another schedule
/// may run the document.
fn secrets_of(schedule: &Schedule, definition: &Value) -> Vec<String> {
    let listed = definition["use"]["secrets"].as_array().into_iter().flatten().filter_map(Value::as_str);
    let headers = if let Target::Http(http) = &schedule.target { &*http.headers } else { &[] };
    let in_headers = headers.iter().filter_map(|(_, value)| match value {
        HeaderValue::Secret { name, .. } => Some(name.as_str()),
        HeaderValue::Text(_) => None,
    });
    listed.chain(in_headers).map(str::to_owned).collect()
}

/// The name to put on messages, as far as a definition that may be faulty shows one.
fn subject_of(value: &Value) -> Option<String> {
    let name = |value| fields::name(value).ok();
    match name(&value["document"]["namespace"]).zip(name(&value["document"]["name"])) {
        Some((namespace, name)) => Some(document::full_name(namespace, name)),
        None => name(&value["name"]).or(name(&value["calendar"]["name"])).map(str::to_owned),
    }
}

fn calendar_is_no_schedule() -> Invalid {
    Invalid::new("this is a calendar, not a schedule").fix("save it with apply")
}

//! One event filter: its `with` as a list of conditions, and its keys.

use std::sync::Arc;

use regex::Regex;
use smallvec::SmallVec;

use super::correlate::Correlation;
use super::keys::{NameSet, name_set};
use super::view::View;
use crate::event::raw;
use crate::expr::{Datum, Expr, Throttle};

#[derive(Clone, Debug, Default)]
pub(super) struct Filter {
    /// How it is shown to an operator.
    pub label: String,
    /// Expressions come last, so that they only run, and only fail, on events that pass the rest.
    pub conditions: Vec<Condition>,
    /// In name order.
    pub keys: Vec<Correlation>,
    pub hears_own_events: bool,
    pub throttle: Arc<Throttle>,
}

#[derive(Clone, Debug)]
pub(super) struct Condition {
    /// Where it is in the definition.
    pub place: String,
    pub subject: Subject,
    pub test: Test,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Subject {
    Attribute(String),
    /// A path in the payload. Empty for the payload itself.
    Field(Vec<String>),
}

#[derive(Clone, Debug)]
pub(super) enum Test {
    /// An attribute's text, or a field's canonical JSON.
    Equals(String),
    /// A literal with percent escapes, and what intake makes of it when it comes in an HTTP header.
    EitherOf([String; 2]),
    Instant(jiff::Timestamp),
    /// The type, then each parameter that must be there.
    MediaType(Vec<String>),
    Pattern(String, Regex),
    IsObject,
    /// Runs on the subject.
    Holds(Expr),
    HoldsForEnvelope(Expr),
    /// Starts from `.data`, so runs on the envelope, unless the payload has a `data` of its own.
    HoldsForData(Expr),
}

impl Filter {
    pub fn names(&self) -> NameSet {
        name_set(self.keys.iter().map(|key| key.name))
    }

    /// The conditions that only one value passes.
    pub fn literals(&self) -> impl Iterator<Item = (&Subject, &str)> {
        self.conditions.iter().filter_map(|condition| match &condition.test {
            Test::Equals(value) => Some((&condition.subject, value.as_str())),
            _ => None,
        })
    }

    /// Whether it is certain that no event matches both.
    pub fn excludes(&self, other: &Filter) -> bool {
        self.literals().any(|ours| other.literals().any(|theirs| ours.0 == theirs.0 && ours.1 != theirs.1))
    }

    /// The event's keys, if it matches. The first thing worth recording is left in `note`.
    pub fn test(&self, view: &View, note: &mut Option<String>) -> Option<SmallVec<[Box<str>; 1]>> {
        if view.event.is_own() && !self.hears_own_events {
            return None;
        }
        self.throttle.run(|| self.read_keys(view, note))
    }

    pub fn passes_without_expressions(&self, view: &View) -> bool {
        let mut plain = self.conditions.iter().filter(|condition| condition.expression().is_none());
        plain.all(|condition| condition.passes(view, &mut |_| {}).unwrap_or(true))
    }

    fn read_keys(&self, view: &View, note: &mut Option<String>) -> Option<SmallVec<[Box<str>; 1]>> {
        let mut record = |place: &str, cause: &str| {
            note.get_or_insert_with(|| format!("{place}: {cause}"));
        };
        for condition in &self.conditions {
            let place = &condition.place;
            let passes = condition.passes(view, &mut |cause| record(place, cause));
            if !passes.inspect_err(|cause| record(place, cause)).ok()? {
                return None;
            }
        }
        self.keys.iter().map(|key| key.read(view).inspect_err(|cause| record(&key.place, cause)).ok()?).collect()
    }
}

impl Condition {
    pub fn expression(&self) -> Option<&Expr> {
        match &self.test {
            Test::Holds(expr) | Test::HoldsForEnvelope(expr) | Test::HoldsForData(expr) => Some(expr),
            _ => None,
        }
    }

    /// What its expression runs on, where that is one value and can be read.
    pub fn sole_input(&self, view: &View) -> Option<Datum> {
        match (&self.subject, &self.test) {
            (_, Test::HoldsForData(_)) if view.members().get("data").is_some() => None,
            (_, Test::HoldsForData(_) | Test::HoldsForEnvelope(_)) => view.envelope().ok(),
            (Subject::Attribute(name), _) => view.event.attribute(name).map(|text| (*text).into()),
            (Subject::Field(path), _) => view.field_value(path)?.ok(),
        }
    }

    fn passes(&self, view: &View, record: &mut dyn FnMut(&str)) -> Result<bool, String> {
        match &self.subject {
            Subject::Attribute(name) => {
                view.event.attribute(name).map_or(Ok(false), |text| self.test.text(&text, view))
            }
            Subject::Field(path) => match (view.field(path), &self.test) {
                (Some(json), Test::Equals(expected)) => Ok(raw::canonical(json) == *expected),
                (None | Some("null"), _) => Ok(false),
                (Some(json), Test::IsObject) => Ok(json.starts_with('{')),
                (Some(_), Test::Holds(expr)) => {
                    view.holds(expr, &view.field_value(path).transpose()?.unwrap_or_default())
                }
                (Some(_), Test::HoldsForData(expr)) => holds_for_data(expr, view, record),
                (Some(json), test) => raw::string(json).map_or(Ok(false), |text| test.text(&text, view)),
            },
        }
    }
}

impl Test {
    fn text(&self, text: &str, view: &View) -> Result<bool, String> {
        Ok(match self {
            Test::Equals(expected) => expected == text,
            Test::EitherOf(expected) => expected.iter().any(|expected| expected == text),
            Test::Instant(expected) => text.trim().parse::<jiff::Timestamp>().is_ok_and(|time| time == *expected),
            Test::MediaType(expected) => {
                let found = media_type(text);
                found[0] == expected[0] && expected[1..].iter().all(|parameter| found.contains(parameter))
            }
            Test::Pattern(pattern, regex) => pattern == text || regex.is_match(text),
            Test::Holds(expr) => view.holds(expr, &text.into())?,
            Test::HoldsForEnvelope(expr) => view.holds(expr, &view.envelope()?)?,
            Test::IsObject | Test::HoldsForData(_) => false,
        })
    }
}

fn holds_for_data(expr: &Expr, view: &View, record: &mut dyn FnMut(&str)) -> Result<bool, String> {
    let for_envelope = view.holds(expr, &view.envelope()?);
    if view.members().get("data").is_none() {
        return for_envelope;
    }
    let for_payload = view.holds(expr, &view.payload()?)?;
    if for_envelope.is_ok_and(|holds| holds != for_payload) {
        record("read on the payload, which has its own `data`; the envelope gives the opposite; write $data or $event");
    }
    Ok(for_payload)
}

/// The type and then its parameters, without case, quotes or spaces. Never empty.
pub(super) fn media_type(text: &str) -> Vec<String> {
    let parts = text.split(';').map(|part| part.to_ascii_lowercase().replace([' ', '\t', '"'], ""));
    parts.enumerate().filter(|(index, part)| *index == 0 || !part.is_empty()).map(|(_, part)| part).collect()
}

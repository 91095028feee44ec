//! What goes with `on`: `read`, and the options of `downbeat.events`.

use std::borrow::Cow;
use std::time::Duration;

use jiff::SignedDuration;
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::MAX_RUN_EVENTS;
use super::parse::object;
use crate::Invalid;
use crate::event::raw::Members;
use crate::fields::{choice, integer, text};
use crate::period::duration;
use crate::time::millis;

const DEFAULT_EXPIRY: Duration = Duration::from_secs(7 * 24 * 60 * 60);

/// Which part of each event a run gets.
#[derive(Clone, Copy, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) enum Read {
    Envelope,
    Data,
    /// The payload as a string, not parsed.
    Raw,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Options {
    pub expire: Duration,
    pub debounce: Option<Duration>,
    pub batch: Option<Batch>,
    pub skips_while_paused: bool,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Batch {
    pub size: Option<usize>,
    pub wait: Option<Duration>,
}

impl Read {
    pub fn parse(value: Option<&Value>) -> Result<Read, Invalid> {
        let Some(value) = value.filter(|value| !value.is_null()) else { return Ok(Read::Envelope) };
        choice(
            "way to read events",
            text(value)?,
            &[("data", Read::Data), ("envelope", Read::Envelope), ("raw", Read::Raw)],
        )
    }

    pub fn item(self, envelope: &str) -> Cow<'_, str> {
        let payload = || Members::of(envelope).and_then(|members| members.get("data").or(members.get("data_base64")));
        match self {
            Read::Envelope => envelope.into(),
            Read::Data => payload().unwrap_or("null").into(),
            Read::Raw => match payload() {
                Some(json) if !json.starts_with('"') => Value::from(json).to_string().into(),
                string => string.unwrap_or("null").into(),
            },
        }
    }
}

impl Options {
    pub fn parse(value: Option<&Value>) -> Result<Options, Invalid> {
        let none = Map::new();
        let value = value.filter(|value| !value.is_null());
        let fields = value.map_or(Ok(&none), |value| object(value, &["expire", "debounce", "batch", "whilePaused"]))?;
        Ok(Options {
            expire: optional(fields, "expire", duration)?.unwrap_or(DEFAULT_EXPIRY),
            debounce: optional(fields, "debounce", duration)?,
            batch: optional(fields, "batch", Batch::parse)?,
            skips_while_paused: optional(fields, "whilePaused", skips)?.unwrap_or(false),
        })
    }

    /// Whether matches are held back, to be debounced or batched.
    pub fn groups(&self) -> bool {
        self.debounce.is_some() || self.batch.is_some()
    }

    /// The same however the durations were written.
    pub fn identity(&self) -> Value {
        let batch = self.batch.map(|batch| (batch.size, batch.wait.map(millis)));
        json!([millis(self.expire), self.debounce.map(millis), batch])
    }

    pub fn describe(&self) -> impl Iterator<Item = String> {
        let short = |duration| format!("{:#}", SignedDuration::from_millis(millis(duration)));
        let batch = self.batch.map(|batch| {
            let limits = [batch.size.map(|size| size.to_string()), batch.wait.map(short)];
            format!("a batch of {}", limits.into_iter().flatten().collect::<Vec<_>>().join(" or "))
        });
        self.debounce.map(|period| format!("{} of quiet", short(period))).into_iter().chain(batch)
    }
}

impl Batch {
    fn parse(value: &Value) -> Result<Batch, Invalid> {
        let fields = object(value, &["size", "wait"])?;
        let batch = Batch {
            size: optional(fields, "size", |size| integer(size, 1..=MAX_RUN_EVENTS))?,
            wait: optional(fields, "wait", duration)?,
        };
        if batch.size.is_none() && batch.wait.is_none() {
            return Err(Invalid::new("a batch needs a `size`, a `wait` or both"));
        }
        Ok(batch)
    }
}

fn skips(rule: &Value) -> Result<bool, Invalid> {
    choice("rule for a pause", text(rule)?, &[("keep", false), ("skip", true)])
}

fn optional<T>(
    fields: &Map<String, Value>,
    key: &str,
    read: fn(&Value) -> Result<T, Invalid>,
) -> Result<Option<T>, Invalid> {
    fields.get(key).filter(|value| !value.is_null()).map(read).transpose().map_err(|invalid| invalid.within(key))
}

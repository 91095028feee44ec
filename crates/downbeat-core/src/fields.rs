//! Reads the fields of a JSON object as people write them, and collects every fault with its path.

use std::sync::LazyLock;

use serde_json::{Map, Value};

use crate::Invalid;

pub(crate) const MAX_NAME_CHARS: usize = 255;
/// How many faults are listed for one text, and warnings for one definition.
pub const MAX_MESSAGES: usize = 100;

/// What is wrong with a definition, and what is only doubtful.
#[derive(Debug, Default)]
pub struct Report {
    pub errors: Vec<Invalid>,
    pub warnings: Vec<Invalid>,
}

impl Report {
    /// Runs `read`, and puts `parent` in front of the path of whatever it reports.
    pub fn within<T>(&mut self, parent: impl std::fmt::Display, read: impl FnOnce(&mut Report) -> T) -> T {
        let (errors, warnings) = (self.errors.len(), self.warnings.len());
        let result = read(self);
        for new in self.errors[errors..].iter_mut().chain(&mut self.warnings[warnings..]) {
            *new = std::mem::take(new).within(&parent);
        }
        result
    }

    pub fn keep<T>(&mut self, result: Result<T, Invalid>) -> Option<T> {
        result.map_err(|error| self.errors.push(error)).ok()
    }

    /// What was read, unless anything was refused on the way: then the first error.
    pub fn finish<T>(self, read: Option<T>) -> Result<T, Invalid> {
        match self.errors.into_iter().next() {
            Some(error) => Err(error),
            None => read.ok_or_else(|| Invalid::new("it is incomplete")),
        }
    }

    pub fn refuse(&mut self, field: &str, cause: impl Into<String>, fix: impl Into<String>) {
        self.errors.push(Invalid::new(cause).fix(fix).within(field));
    }

    pub fn warn(&mut self, field: &str, cause: impl Into<String>, fix: impl Into<String>) {
        self.warnings.push(Invalid::new(cause).fix(fix).within(field));
    }

    /// Reads each item of a list, leaving out those that were refused. It stops once no more faults would be listed.
    pub fn items<'a, T>(
        &mut self,
        list: &'a Value,
        mut read: impl FnMut(&'a Value, &mut Report) -> Option<T>,
    ) -> Option<Vec<T>> {
        let items = self.keep(list.as_array().ok_or_else(|| expected("a list", list).fix("write [first, second]")))?;
        let read = |(index, item)| {
            let has_room = self.errors.len() < MAX_MESSAGES;
            has_room.then(|| self.within(format_args!("[{index}]"), |report| read(item, report)))
        };
        Some(items.iter().enumerate().map_while(read).flatten().collect())
    }
}

/// An object in which a null counts as absent.
#[derive(Clone, Copy)]
pub struct Fields<'a>(pub &'a Map<String, Value>);

impl<'a> Fields<'a> {
    /// Stands in for an object that was left out.
    pub fn none() -> Fields<'static> {
        static NONE: LazyLock<Map<String, Value>> = LazyLock::new(Map::new);
        Fields(&NONE)
    }

    /// An object that may hold any keys.
    pub fn open(value: &'a Value, report: &mut Report) -> Option<Fields<'a>> {
        let error = || expected("a mapping", value).fix("write it as keys with values");
        report.keep(value.as_object().map(Fields).ok_or_else(error))
    }

    /// An object that may hold only the `known` keys.
    pub fn closed(value: &'a Value, known: &[&str], report: &mut Report) -> Option<Fields<'a>> {
        let fields = Fields::open(value, report)?;
        let unknown = fields.0.keys().filter(|key| !known.contains(&key.as_str()));
        report.errors.extend(unknown.take(MAX_MESSAGES).map(|key| Invalid::unknown("key", key, known).within(key)));
        Some(fields)
    }

    pub fn get(self, key: &str) -> Option<&'a Value> {
        self.0.get(key).filter(|value| !value.is_null())
    }

    pub fn has(self, key: &str) -> bool {
        self.get(key).is_some()
    }

    /// Reads a field that may hold several faults.
    pub fn nested<T>(
        self,
        key: &str,
        report: &mut Report,
        read: impl FnOnce(&'a Value, &mut Report) -> Option<T>,
    ) -> Option<T> {
        let value = self.get(key)?;
        report.within(key, |report| read(value, report))
    }

    pub fn optional<T>(
        self,
        key: &str,
        report: &mut Report,
        read: impl FnOnce(&'a Value) -> Result<T, Invalid>,
    ) -> Option<T> {
        self.nested(key, report, |value, report| report.keep(read(value)))
    }

    pub fn required<T>(
        self,
        key: &str,
        report: &mut Report,
        read: impl FnOnce(&'a Value) -> Result<T, Invalid>,
    ) -> Option<T> {
        if !self.has(key) {
            report.refuse(key, "it is missing", format!("add {key:?}"));
        }
        self.optional(key, report, read)
    }
}

pub fn expected(what: &str, found: &Value) -> Invalid {
    let found = match found {
        Value::Array(_) => "a list".into(),
        Value::Object(_) => "a mapping".into(),
        Value::String(text) => quoted(text),
        scalar => scalar.to_string(),
    };
    Invalid::new(format!("expected {what}, found {found}"))
}

/// A user's text for a message: quoted, escaped and cut short.
pub fn quoted(text: &str) -> String {
    match text.char_indices().nth(80) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}

pub fn text(value: &Value) -> Result<&str, Invalid> {
    value.as_str().ok_or_else(|| expected("text", value).fix("write one value, in quotes"))
}

/// The name of a schedule, calendar, workflow or secret: any text that a URL path and a log line can carry.
pub fn name(value: &Value) -> Result<&str, Invalid> {
    let name = text(value)?;
    check_name(name).map(|()| name)
}

pub fn check_name(name: &str) -> Result<(), Invalid> {
    let (cause, fix) = if name.trim().is_empty() {
        ("the name is empty".into(), "give it a name")
    } else if name.chars().count() > MAX_NAME_CHARS {
        (format!("the name is longer than {MAX_NAME_CHARS} characters"), "shorten it")
    } else if name.chars().any(char::is_control) {
        (format!("the name {} holds a control character", quoted(name)), "remove it")
    } else if name == "." || name == ".." {
        (format!("no URL can reach the name {name:?}"), "choose another")
    } else {
        return Ok(());
    };
    Err(Invalid::new(cause).fix(fix))
}

pub fn is_header_name(name: &str) -> bool {
    !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(&byte))
}

/// A whole number within `range`, also when it is written `"5"` or `5.0`.
pub fn integer<T>(value: &Value, range: std::ops::RangeInclusive<T>) -> Result<T, Invalid>
where
    T: TryFrom<i64> + PartialOrd + std::fmt::Display,
{
    let number = match value {
        Value::String(text) => text.trim().parse().ok(),
        other => other.as_i64().or_else(|| other.as_f64().filter(|n| n.fract() == 0.0).map(|n| n as i64)),
    };
    number.and_then(|number| T::try_from(number).ok()).filter(|number| range.contains(number)).ok_or_else(|| {
        expected("a whole number in range", value).fix(format!("use one from {} to {}", range.start(), range.end()))
    })
}

pub fn boolean(value: &Value) -> Result<bool, Invalid> {
    let written = value.as_bool().or_else(|| value.as_str()?.trim().to_ascii_lowercase().parse().ok());
    written.ok_or_else(|| expected("true or false", value).fix("write true or false"))
}

/// The meaning of one of a few words, in any case.
pub fn choice<T: Copy>(what: &str, word: &str, choices: &[(&str, T)]) -> Result<T, Invalid> {
    let chosen = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(word.trim()));
    let names = || choices.iter().map(|(name, _)| *name).collect::<Vec<_>>();
    chosen.map(|(_, meaning)| *meaning).ok_or_else(|| Invalid::unknown(what, word, &names()))
}

//! The plain kinds of setting.

use std::net::{SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::time::Duration;

use clap::{Arg, ArgAction};
use downbeat_core::Invalid;
use downbeat_core::period::Period;
use downbeat_engine::kafka::StartFrom;
use toml::Value;
use tracing::level_filters::LevelFilter;
use url::Url;

use crate::logging::LogFormat;

pub trait Setting: Sized {
    /// What `--help` calls the value.
    const KIND: &str;
    /// Templates often leave a variable empty where they mean to leave it out.
    const EMPTY_IS_UNSET: bool = true;

    /// A flag or a variable gives a string, with a line for each time that the flag was given.
    fn read(value: &Value) -> Result<Self, Invalid>;

    fn show(&self) -> Option<String> {
        None
    }

    fn shape(flag: Arg) -> Arg {
        flag
    }
}

pub fn expected(what: &str) -> Invalid {
    Invalid::new(format!("it must be {what}"))
}

/// Reads a single value from its text, whether or not the file has it in quotes.
pub fn parsed<T>(value: &Value, what: &str, parse: impl FnOnce(&str) -> Option<T>) -> Result<T, Invalid> {
    let text = match value {
        Value::String(text) => text.clone(),
        Value::Array(_) | Value::Table(_) => String::new(),
        other => other.to_string(),
    };
    Some(text.trim()).filter(|text| !text.is_empty()).and_then(parse).ok_or_else(|| expected(what))
}

macro_rules! single_values {
    ($($type:ty: $kind:literal, $what:literal, $parse:expr $(, $show:expr)?;)*) => {$(
        impl Setting for $type {
            const KIND: &str = $kind;

            fn read(value: &Value) -> Result<Self, Invalid> {
                parsed(value, $what, $parse)
            }

            $(fn show(&self) -> Option<String> {
                Some($show(self))
            })?
        }
    )*};
}

single_values! {
    String: "TEXT", "some text", |text| Some(text.into()), String::clone;
    PathBuf: "PATH", "a path", |text| Some(text.into());
    usize: "N", "a whole number from 1 to 4000000000",
        |text| text.parse().ok().filter(|count| (1..=4_000_000_000).contains(count)), usize::to_string;
    u32: "N", "a whole number", |text| text.parse().ok(), u32::to_string;
    Duration: "DURATION", "a duration such as 500ms, 30s, 5m, 12h, 7d or PT30S", duration, show_duration;
    SocketAddr: "ADDRESS", "an address and a port, such as 127.0.0.1:8080",
        |text| text.to_socket_addrs().ok()?.min_by_key(SocketAddr::is_ipv6), SocketAddr::to_string;
    Url: "URL", "an http:// or https:// URL without a user, a password or a query", plain_url;
    LevelFilter: "LEVEL", "error, warn, info or debug", |text| text.parse().ok(), LevelFilter::to_string;
    LogFormat: "FORMAT", "text or json", |text| word(text, [LogFormat::Text, LogFormat::Json]), show_word;
    StartFrom: "WHERE", "latest or earliest", |text| word(text, [StartFrom::Latest, StartFrom::Earliest]), show_word;
}

fn show_word(choice: &impl std::fmt::Debug) -> String {
    format!("{choice:?}").to_lowercase()
}

pub fn word<T: std::fmt::Debug, const N: usize>(text: &str, choices: [T; N]) -> Option<T> {
    choices.into_iter().find(|choice| show_word(choice).eq_ignore_ascii_case(text))
}

/// Each unit's suffix, its name in a [`Period`], and its length in milliseconds.
const UNITS: [(&str, &str, u128); 5] = [
    ("d", "days", 86_400_000),
    ("h", "hours", 3_600_000),
    ("m", "minutes", 60_000),
    ("s", "seconds", 1000),
    ("ms", "milliseconds", 1),
];

fn duration(text: &str) -> Option<Duration> {
    let (amount, suffix) = text.split_at(text.find(char::is_alphabetic)?);
    let period = match UNITS.iter().find(|(known, ..)| *known == suffix) {
        Some(&(_, unit, _)) => Period::parse(&serde_json::json!({ unit: amount })),
        None => text.parse(),
    };
    period.and_then(|period| period.fixed()).ok()
}

fn show_duration(duration: &Duration) -> String {
    let millis = duration.as_millis();
    let exact = UNITS.iter().find(|(.., length)| millis.is_multiple_of(*length));
    exact.map(|(suffix, _, length)| format!("{}{suffix}", millis / length)).unwrap_or_default()
}

fn plain_url(text: &str) -> Option<Url> {
    let url = Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"))?;
    (url.username().is_empty() && url.password().is_none() && url.query().is_none()).then_some(url)
}

impl Setting for bool {
    const KIND: &str = "BOOL";

    fn read(value: &Value) -> Result<bool, Invalid> {
        parsed(value, "true or false", |text| match &*text.to_lowercase() {
            "true" | "1" => Some(true),
            "false" | "0" => Some(false),
            _ => None,
        })
    }

    fn shape(flag: Arg) -> Arg {
        flag.num_args(0..=1).require_equals(true).default_missing_value("true")
    }
}

pub struct Password(pub String);

impl Setting for Password {
    const KIND: &str = "SECRET";
    /// A token that failed to arrive must not leave the server open.
    const EMPTY_IS_UNSET: bool = false;

    fn read(value: &Value) -> Result<Password, Invalid> {
        let is_printable = |text: &str| text.bytes().all(|byte| (b' '..=b'~').contains(&byte));
        parsed(value, "printable ASCII, and not empty", |text| is_printable(text).then(|| Password(text.into())))
    }

    fn shape(flag: Arg) -> Arg {
        flag.allow_hyphen_values(true)
    }
}

impl<T: Setting> Setting for Option<T> {
    const KIND: &str = T::KIND;
    const EMPTY_IS_UNSET: bool = T::EMPTY_IS_UNSET;

    fn read(value: &Value) -> Result<Option<T>, Invalid> {
        T::read(value).map(Some)
    }

    fn shape(flag: Arg) -> Arg {
        T::shape(flag)
    }
}

impl Setting for Vec<String> {
    const KIND: &str = "LIST";

    fn read(value: &Value) -> Result<Vec<String>, Invalid> {
        match value {
            Value::Array(items) => items.iter().map(String::read).collect(),
            Value::String(text) => {
                Ok(text.split([',', '\n']).map(str::trim).filter(|item| !item.is_empty()).map(Into::into).collect())
            }
            _ => Err(expected("a list, such as [\"a\", \"b\"]")),
        }
    }

    fn shape(flag: Arg) -> Arg {
        flag.action(ArgAction::Append)
    }
}

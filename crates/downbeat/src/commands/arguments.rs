//! Values that several commands take.

use std::time::Duration;

use downbeat_core::{Invalid, Time};
use downbeat_engine::clock::{Clock, SystemClock};
use serde::de::DeserializeOwned;

pub fn now() -> Time {
    SystemClock.wall()
}

/// An RFC 3339 time, `now`, or how long ago, such as `90m`.
pub fn time_or_age(text: &str) -> Result<Time, Invalid> {
    let age = |(unit, seconds): (char, u64)| text.strip_suffix(unit)?.parse::<u64>().ok()?.checked_mul(seconds);
    match [('s', 1), ('m', 60), ('h', 3600), ('d', 86_400)].into_iter().find_map(age) {
        Some(seconds) => Ok(now() - Duration::from_secs(seconds)),
        None if text == "now" => Ok(now()),
        None => text.parse().map_err(|error: Invalid| {
            error.fix("write it like 2027-01-31T09:00:00Z, or say how long ago: now, 90s, 15m, 2h, 7d")
        }),
    }
}

/// One of the words that the API uses for `T`.
pub fn word<T: DeserializeOwned>(text: &str) -> serde_json::Result<T> {
    serde_json::from_value(text.to_lowercase().into())
}

pub fn at_least_one(text: &str) -> Result<usize, String> {
    text.parse().ok().filter(|count| *count > 0).ok_or_else(|| "give a whole number, 1 or more".into())
}

//! Instants, at the millisecond precision that both stores and both dialects share.

use std::fmt;
use std::ops::{Add, Sub};
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Invalid;
use crate::fields::quoted;

/// Milliseconds since the Unix epoch. Reads and prints as RFC 3339.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize, utoipa::ToSchema)]
#[serde(try_from = "String")]
#[schema(value_type = String, format = DateTime)]
pub struct Time(i64);

impl Time {
    pub const EPOCH: Time = Time(0);
    /// The start of year 1. All arithmetic saturates here.
    pub const MIN: Time = Time(-62_135_596_800_000);
    /// The start of 9999-12-30, which every zone can still show. All arithmetic saturates here.
    pub const MAX: Time = Time(253_402_128_000_000);

    pub fn from_millis(millis: i64) -> Time {
        Time(millis.clamp(Time::MIN.0, Time::MAX.0))
    }

    pub const fn millis(self) -> i64 {
        self.0
    }

    /// How long after `earlier` this is; zero if it is not after it.
    pub fn since(self, earlier: Time) -> Duration {
        Duration::from_millis((self.0 - earlier.0).max(0).unsigned_abs())
    }

    /// The instant just before this one, which turns an inclusive bound into an exclusive one.
    pub fn just_before(self) -> Time {
        Time::from_millis(self.0 - 1)
    }

    pub fn timestamp(self) -> jiff::Timestamp {
        jiff::Timestamp::from_millisecond(self.0).expect("Time's range lies inside jiff's")
    }
}

/// A duration in whole milliseconds, saturating.
pub fn millis(duration: Duration) -> i64 {
    i64::try_from(duration.as_millis()).unwrap_or(i64::MAX)
}

impl Add<Duration> for Time {
    type Output = Time;
    fn add(self, duration: Duration) -> Time {
        Time::from_millis(self.0.saturating_add(millis(duration)))
    }
}

impl Sub<Duration> for Time {
    type Output = Time;
    fn sub(self, duration: Duration) -> Time {
        Time::from_millis(self.0.saturating_sub(millis(duration)))
    }
}

impl From<jiff::Timestamp> for Time {
    fn from(timestamp: jiff::Timestamp) -> Time {
        Time::from_millis(timestamp.as_millisecond())
    }
}

impl FromStr for Time {
    type Err = Invalid;
    fn from_str(text: &str) -> Result<Time, Invalid> {
        text.trim().parse::<jiff::Timestamp>().map(Time::from).map_err(|_| {
            Invalid::new(format!("{} is not an RFC 3339 time", quoted(text)))
                .fix("write it with a date, a time and an offset, such as 2027-01-31T09:00:00Z")
        })
    }
}

impl TryFrom<String> for Time {
    type Error = Invalid;
    fn try_from(text: String) -> Result<Time, Invalid> {
        text.parse()
    }
}

impl fmt::Display for Time {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if self.0 % 1000 == 0 { write!(f, "{}", self.timestamp()) } else { write!(f, "{:.3}", self.timestamp()) }
    }
}

impl fmt::Debug for Time {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl Serialize for Time {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

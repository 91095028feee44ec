//! Durations, in ISO 8601 or as a mapping of units. A day is 24 hours; months and years are steps in the UTC calendar.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::fields::{expected, quoted};
use crate::words::{counted, listed};
use crate::{Invalid, Time};

const SECOND: u64 = 1000;
const MINUTE: u64 = 60 * SECOND;
const HOUR: u64 = 60 * MINUTE;
const DAY: u64 = 24 * HOUR;
const MAX_YEARS: u64 = 1000;

/// The keys of the mapping form.
pub const UNITS: [&str; 5] = ["days", "hours", "minutes", "seconds", "milliseconds"];
const UNIT_MILLIS: [u64; 5] = [DAY, HOUR, MINUTE, SECOND, 1];

#[derive(Clone, Copy)]
enum Unit {
    Months(u64),
    Millis(u64),
}

const DATE_UNITS: [(char, Unit); 4] =
    [('Y', Unit::Months(12)), ('M', Unit::Months(1)), ('W', Unit::Millis(7 * DAY)), ('D', Unit::Millis(DAY))];
const TIME_UNITS: [(char, Unit); 3] =
    [('H', Unit::Millis(HOUR)), ('M', Unit::Millis(MINUTE)), ('S', Unit::Millis(SECOND))];

/// A length of time of at least a millisecond. Equal lengths are equal however they were written.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Period {
    months: u64,
    millis: u64,
}

impl Period {
    const ZERO: Period = Period { months: 0, millis: 0 };

    pub fn parse(value: &Value) -> Result<Period, Invalid> {
        let units = match value {
            Value::String(text) => return text.parse(),
            Value::Object(units) => units,
            other => return Err(expected("a duration", other).fix("write it like PT30S or { seconds: 30 }")),
        };
        let mut period = Period::ZERO;
        for (unit, amount) in units.iter().filter(|(_, amount)| !amount.is_null()) {
            let index = UNITS.iter().position(|known| known == unit);
            let index = index.ok_or_else(|| Invalid::unknown("unit", unit, &UNITS).within(unit))?;
            let number = amount.as_f64().or_else(|| amount.as_str()?.trim().parse().ok());
            let number = number.filter(|number| *number >= 0.0).ok_or_else(|| {
                expected("a number that is not negative", amount).fix("write one such as 30").within(unit)
            })?;
            period.add(number, Unit::Millis(UNIT_MILLIS[index]))?;
        }
        period.checked()
    }

    /// `n` periods after `anchor`. Months are counted from the anchor, so the 31st comes back after a shorter month.
    pub fn nth(&self, anchor: Time, n: u64) -> Time {
        let stepped = match self.months.saturating_mul(n) {
            0 => Some(anchor),
            months => add_months(anchor, months),
        };
        stepped.unwrap_or(Time::MAX) + Duration::from_millis(self.millis.saturating_mul(n))
    }

    /// How many whole periods fit between `anchor` and `until`.
    pub fn elapsed(&self, anchor: Time, until: Time) -> u64 {
        let span = until.since(anchor).as_millis() as u64;
        let at_most = span / (self.months * 28 * DAY + self.millis);
        if self.months == 0 {
            return at_most;
        }
        let (mut fits, mut too_many) = (0, at_most + 1);
        while too_many - fits > 1 {
            let middle = fits.midpoint(too_many);
            if self.nth(anchor, middle) <= until { fits = middle } else { too_many = middle }
        }
        fits
    }

    /// Its length, where that does not depend on the date.
    pub fn fixed(&self) -> Result<Duration, Invalid> {
        if self.months > 0 {
            return Err(Invalid::new(format!("{self} counts months or years, which have no fixed length"))
                .fix("use days, such as P30D; minutes come after a T, as in PT5M"));
        }
        Ok(Duration::from_millis(self.millis))
    }

    /// In plain words, such as `1 hour and 30 minutes`.
    pub fn describe(&self) -> String {
        let names = ["year", "month", "day", "hour", "minute", "second", "millisecond"];
        listed(self.parts().into_iter().zip(names).filter(|(count, _)| *count > 0).map(|(n, name)| counted(n, name)))
    }

    fn parts(&self) -> [u64; 7] {
        let Period { months, millis } = *self;
        let (hours, minutes, seconds) = (millis % DAY / HOUR, millis % HOUR / MINUTE, millis % MINUTE / SECOND);
        [months / 12, months % 12, millis / DAY, hours, minutes, seconds, millis % SECOND]
    }

    /// A float holds every millisecond up to the limit exactly.
    fn add(&mut self, amount: f64, unit: Unit) -> Result<(), Invalid> {
        let (total, size) = match unit {
            Unit::Months(_) if amount.fract() != 0.0 => {
                return Err(Invalid::new("a fraction of a month or year has no exact length").fix("use days"));
            }
            Unit::Months(size) => (&mut self.months, size),
            Unit::Millis(size) => (&mut self.millis, size),
        };
        *total = total.saturating_add((amount * size as f64).round() as u64);
        Ok(())
    }

    /// Adds the amounts in one half of an ISO 8601 duration. Gives `false` if it is not well formed.
    fn add_iso(&mut self, mut text: &str, units: &[(char, Unit)]) -> Result<bool, Invalid> {
        for (letter, unit) in units {
            let Some((amount, rest)) = text.split_once(*letter) else { continue };
            let is_decimal = amount.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.');
            let Some(amount) = amount.parse().ok().filter(|_| is_decimal) else { return Ok(false) };
            self.add(amount, *unit)?;
            text = rest;
        }
        Ok(text.is_empty())
    }

    fn checked(self) -> Result<Period, Invalid> {
        if self == Period::ZERO {
            Err(Invalid::new("the duration is zero").fix("make it at least one millisecond"))
        } else if self.months > MAX_YEARS * 12 || self.millis > MAX_YEARS * 366 * DAY {
            Err(Invalid::new(format!("the duration is longer than {MAX_YEARS} years")).fix("check its unit"))
        } else {
            Ok(self)
        }
    }
}

fn add_months(time: Time, months: u64) -> Option<Time> {
    let span = jiff::Span::new().try_months(i64::try_from(months).ok()?).ok()?;
    let utc = jiff::tz::Offset::UTC;
    utc.to_timestamp(utc.to_datetime(time.timestamp()).checked_add(span).ok()?).ok().map(Time::from)
}

/// A field that is a period of fixed length.
pub(crate) fn duration(value: &Value) -> Result<Duration, Invalid> {
    Period::parse(value)?.fixed()
}

impl FromStr for Period {
    type Err = Invalid;
    fn from_str(written: &str) -> Result<Period, Invalid> {
        let text = written.trim().to_ascii_uppercase().replace(',', ".");
        let mut period = Period::ZERO;
        if let Some(amounts) = text.strip_prefix('P').filter(|amounts| !amounts.is_empty() && !amounts.ends_with('T')) {
            let (date, time) = amounts.split_once('T').unwrap_or((amounts, ""));
            if period.add_iso(date, &DATE_UNITS)? && period.add_iso(time, &TIME_UNITS)? {
                return period.checked();
            }
        }
        Err(match text.contains('-') {
            true => Invalid::new(format!("{} is not a positive duration", quoted(written))),
            false => Invalid::new(format!("{} is not an ISO 8601 duration", quoted(written))),
        }
        .fix("write it like PT30S, PT5M, PT1H30M or P7D"))
    }
}

impl TryFrom<String> for Period {
    type Error = Invalid;
    fn try_from(text: String) -> Result<Period, Invalid> {
        text.parse()
    }
}

impl fmt::Display for Period {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let [years, months, days, hours, minutes, seconds, millis] = self.parts();
        let part = |count: u64, letter: char| if count == 0 { String::new() } else { format!("{count}{letter}") };
        let seconds = if millis == 0 { part(seconds, 'S') } else { format!("{seconds}.{millis:03}S") };
        let time = [part(hours, 'H'), part(minutes, 'M'), seconds].concat();
        let separator = if time.is_empty() { "" } else { "T" };
        write!(f, "P{}{}{}{separator}{time}", part(years, 'Y'), part(months, 'M'), part(days, 'D'))
    }
}

impl Serialize for Period {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

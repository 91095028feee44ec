//! Searches and counts on a wall clock that never jumps. Times are seconds since 1970-01-01 00:00 on that clock.
//!
//! The [`Clock`] finds the time of day. Days are left to [`Days`], since its crate has no `L`, `W` or `#`, cannot
//! join the two day fields with "or", and ends in 2100.

use std::ops::Range;
use std::sync::Arc;

use chrono::{DateTime, Datelike, Months, NaiveDate};

use super::clock::{Clock, DAY};
use super::days::Days;
use super::field::Set;
use crate::Invalid;
use crate::shared::SharedByText;

/// These are most of a cron's memory, and crons that differ only in their days have the same one.
static CLOCKS: SharedByText<Clock> = SharedByText::new();

pub(super) struct Pattern {
    pub seconds: Set,
    pub minutes: Set,
    pub hours: Set,
    pub days: Days,
    clock: Arc<Clock>,
}

impl Pattern {
    pub fn new(seconds: Set, minutes: Set, hours: Set, days: Days) -> Result<Pattern, Invalid> {
        let list = |set: Set, size| match set.len() == size {
            true => "*".to_owned(),
            false => set.iter().map(|value| value.to_string()).collect::<Vec<_>>().join(","),
        };
        let daily = format!("{} {} {} * * *", list(seconds, 60), list(minutes, 60), list(hours, 24));
        let clock = CLOCKS.get(&daily, || Clock::parse(&daily))?;
        Ok(Pattern { seconds, minutes, hours, days, clock })
    }

    pub fn first(&self, times: Range<i64>) -> Option<i64> {
        let matching_days =
            self.months(&times).flat_map(|(day_zero, days)| days.iter().map(move |day| day_zero + i64::from(day)));
        let mut firsts =
            matching_days.filter_map(|day| Some(day * DAY + self.clock.first_from((times.start - day * DAY).max(0))?));
        firsts.next().filter(|first| *first < times.end)
    }

    pub fn count(&self, times: Range<i64>) -> u64 {
        let in_month = |(day_zero, days): (i64, Set)| -> u64 {
            let before =
                |time: i64, day: u32| self.times_before((time - (day_zero + i64::from(day)) * DAY).clamp(0, DAY));
            days.iter().map(|day| before(times.end, day) - before(times.start, day)).sum()
        };
        self.months(&times).map(in_month).sum()
    }

    /// Each month that `times` touches: the number of the day before its first, and its matching days from
    /// `times.start` on.
    fn months(&self, times: &Range<i64>) -> impl Iterator<Item = (i64, Set)> {
        let (first_day, end) = (times.start.div_euclid(DAY), times.end);
        let date = DateTime::from_timestamp(times.start, 0).filter(|_| !times.is_empty());
        let mut next: Option<NaiveDate> = date.and_then(|date| date.date_naive().with_day(1));
        std::iter::from_fn(move || {
            let month = next?;
            let day_zero = i64::from(month.to_epoch_days()) - 1;
            next = month.checked_add_months(Months::new(1));
            let passed = (first_day - day_zero).max(0) as u32;
            ((day_zero + 1) * DAY < end).then(|| (day_zero, self.days.in_month(month).from(passed)))
        })
    }

    /// How many matching seconds of a day come before `second`.
    fn times_before(&self, second: i64) -> u64 {
        let (hour, minute, second) = ((second / 3600) as u32, (second / 60 % 60) as u32, (second % 60) as u32);
        let in_minute = if self.minutes.has(minute) { self.seconds.count_below(second) } else { 0 };
        let in_hour = self.minutes.count_below(minute) * self.seconds.len() + in_minute;
        let whole_hours = self.hours.count_below(hour) * self.minutes.len() * self.seconds.len();
        u64::from(whole_hours + if self.hours.has(hour) { in_hour } else { 0 })
    }
}

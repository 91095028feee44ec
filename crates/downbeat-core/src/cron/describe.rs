//! A pattern in plain words. It works from the parsed sets, so it says what will happen, not what was typed.

use super::days::{DayField, DayRule, Days};
use super::field::{Field, HOUR, MINUTE, MONTH, SECOND, Set, UNIX_WEEKDAY};
use super::wall::Pattern;
use crate::words::{counted, listed};

/// Up to this many times of day are spelled out.
const FEW_TIMES: u32 = 6;

pub(super) fn pattern(pattern: &Pattern) -> String {
    let Pattern { seconds, minutes, hours, .. } = *pattern;
    let days = days(&pattern.days);
    if seconds.len() * minutes.len() * hours.len() <= FEW_TIMES {
        return format!("at {} {}", times_of_day(pattern), days.as_deref().unwrap_or("every day"));
    }
    let times = recurring(seconds, minutes, hours);
    days.map_or_else(|| times.clone(), |days| format!("{times} {days}"))
}

fn times_of_day(pattern: &Pattern) -> String {
    let minutes = pattern.hours.iter().flat_map(|hour| pattern.minutes.iter().map(move |minute| (hour, minute)));
    listed(minutes.flat_map(|(hour, minute)| {
        pattern.seconds.iter().map(move |second| match second {
            0 => format!("{hour:02}:{minute:02}"),
            _ => format!("{hour:02}:{minute:02}:{second:02}"),
        })
    }))
}

/// From the finest unit that says something to the coarsest: `every 5 minutes of hours 9 to 17`.
fn recurring(seconds: Set, minutes: Set, hours: Set) -> String {
    let zero = Set::range(0, 0);
    let units = [(seconds, &SECOND), (minutes, &MINUTE), (hours, &HOUR)];
    let mut phrases: Vec<String> = Vec::new();
    let mut recurs = false;
    for (set, field) in units.into_iter().skip_while(|(set, _)| *set == zero) {
        let name = field.name;
        let step = even_step(set, field).filter(|step| *step == 1 || phrases.is_empty());
        match step {
            Some(1) if recurs => continue,
            Some(1) => phrases.push(format!("every {name}")),
            Some(step) => phrases.push(format!("every {step} {name}s")),
            None => {
                let at = if phrases.is_empty() { "at " } else { "" };
                let plural = if set.len() == 1 { "" } else { "s" };
                phrases.push(format!("{at}{name}{plural} {}", runs(set, |value| value.to_string())));
            }
        }
        recurs = step.is_some();
    }
    phrases.join(" of ")
}

/// The distance between the values, if it is the same all the way round from zero.
fn even_step(set: Set, field: &Field) -> Option<u32> {
    let step = set.iter().nth(1)?;
    let even: Set = (0..=field.max).step_by(step as usize).collect();
    (set == even && (field.max + 1).is_multiple_of(step)).then_some(step)
}

fn days(days: &Days) -> Option<String> {
    let dates = day_field(&days.of_month, 31, |set| {
        format!("day{} {}", if set.len() == 1 { "" } else { "s" }, runs(set, |day| day.to_string()))
    });
    let weekdays = day_field(&days.of_week, 7, |set| {
        runs(set.iter().map(|day| if day == 0 { 7 } else { day }).collect(), |day| weekday(day).into())
    });
    let months = (days.months.len() < 12).then(|| runs(days.months, |month| MONTH.names[month as usize - 1].into()));
    let of_months = months.as_deref().unwrap_or("the month");
    let in_months = months.as_ref().map(|months| format!(" in {months}")).unwrap_or_default();
    match (dates, weekdays) {
        (Some(dates), Some(weekdays)) if days.either => {
            Some(format!("on {dates} of {of_months} and also on {weekdays}{in_months}"))
        }
        (Some(dates), Some(weekdays)) => Some(format!("on {dates} of {of_months}, but only on {weekdays}")),
        (Some(dates), None) if !days.either => Some(format!("on {dates} of {of_months}")),
        (None, Some(weekdays)) if !days.either && days.of_week.rules.is_empty() => {
            Some(format!("on {weekdays}{in_months}"))
        }
        (None, Some(weekdays)) if !days.either => Some(format!("on {weekdays} of {of_months}")),
        _ => months.map(|months| format!("on every day of {months}")),
    }
}

/// Nothing for a field that allows every day.
fn day_field(field: &DayField, size: u32, plain: impl Fn(Set) -> String) -> Option<String> {
    let plain = (field.plain.len() > 0).then(|| plain(field.plain));
    (field.plain.len() < size).then(|| listed(plain.into_iter().chain(field.rules.iter().map(rule))))
}

fn rule(rule: &DayRule) -> String {
    match *rule {
        DayRule::BeforeLast(0) => "the last day".into(),
        DayRule::BeforeLast(days) => format!("the day {} before the last", counted(days.into(), "day")),
        DayRule::WorkdayNearest(day) => format!("the weekday nearest day {day}"),
        DayRule::LastWorkday => "the last weekday".into(),
        DayRule::Last { weekday: day } => format!("the last {}", weekday(day)),
        DayRule::Nth { weekday: day, n } => {
            format!("the {} {}", ["first", "second", "third", "fourth", "fifth"][n as usize - 1], weekday(day))
        }
    }
}

fn weekday(day: u32) -> &'static str {
    UNIX_WEEKDAY.names[day as usize]
}

/// `1, 2 and 5 to 9`.
fn runs(set: Set, name: impl Fn(u32) -> String) -> String {
    let values: Vec<u32> = set.iter().collect();
    listed(values.chunk_by(|a, b| a + 1 == *b).flat_map(|run| match run {
        [first, _, .., last] => vec![format!("{} to {}", name(*first), name(*last))],
        few => few.iter().map(|value| name(*value)).collect(),
    }))
}

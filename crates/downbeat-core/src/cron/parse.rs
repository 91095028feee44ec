//! From an expression's text to its pattern. The number of fields decides the dialect.

use super::days::{DayField, DayRule, Days};
use super::field::{DAY, Field, HOUR, MINUTE, MONTH, SECOND, SPRING_WEEKDAY, Set, UNIX_WEEKDAY, number};
use super::wall::Pattern;
use super::{Expression, describe};
use crate::Invalid;
use crate::fields::{choice, quoted};

/// Room to list every value of every field.
const MAX_BYTES: usize = 1024;

const MACROS: [(&str, &str); 7] = [
    ("@yearly", "0 0 0 1 1 *"),
    ("@annually", "0 0 0 1 1 *"),
    ("@monthly", "0 0 0 1 * *"),
    ("@weekly", "0 0 0 * * SUN"),
    ("@daily", "0 0 0 * * *"),
    ("@midnight", "0 0 0 * * *"),
    ("@hourly", "0 0 * * * *"),
];

pub(super) fn expression(text: &str) -> Result<Expression, Invalid> {
    read(text).map_err(|error| Invalid { cause: format!("invalid cron {}: {}", quoted(text), error.cause), ..error })
}

fn read(written: &str) -> Result<Expression, Invalid> {
    if written.len() > MAX_BYTES {
        return Err(Invalid::new(format!("it is longer than {MAX_BYTES} bytes")).fix("use ranges and steps"));
    }
    let text = written.split_whitespace().collect::<Vec<_>>().join(" ");
    let expanded = if text.starts_with('@') { choice("macro", &text, &MACROS)? } else { &text }.to_ascii_uppercase();
    let fields: Vec<&str> = expanded.split_whitespace().collect();
    let (unix, [second, minute, hour, day, month, weekday]) = match fields[..] {
        [zone, ..] if zone.contains("TZ=") => {
            return Err(Invalid::new("it names a zone").fix("put the zone in zoneId or downbeat.zone"));
        }
        [minute, hour, day, month, weekday] => (true, ["0", minute, hour, day, month, weekday]),
        [second, minute, hour, day, month, weekday] => (false, [second, minute, hour, day, month, weekday]),
        _ => return Err(wrong_count(fields.len())),
    };
    let (seconds, minutes, hours) = (SECOND.list(second)?, MINUTE.list(minute)?, HOUR.list(hour)?);
    let is_open = |field: &str| field.starts_with(['*', '?']);
    let days = Days {
        of_month: day_field(day, &DAY, date_rule)?,
        months: MONTH.list(month)?,
        of_week: weekday_field(weekday, if unix { &UNIX_WEEKDAY } else { &SPRING_WEEKDAY })?,
        either: unix && !is_open(day) && !is_open(weekday),
    };
    if !days.ever_match() {
        return Err(Invalid::new("it never fires, because no date matches its day and month fields")
            .fix("choose a day that those months have; L is the last day of any month"));
    }
    let pattern = Pattern::new(seconds, minutes, hours, days)?;
    let caution = caution(&pattern, unix, weekday).map(Box::new);
    Ok(Expression { text: text.into(), pattern, around_the_clock: hour.starts_with('*'), caution })
}

fn wrong_count(count: usize) -> Invalid {
    Invalid::new(format!("it has {count} field{}", if count == 1 { "" } else { "s" })).fix(match count {
        7 => "leave out the year, and limit the schedule with bounds or use downbeat.schedule.at",
        _ => "write five (minute hour day month weekday), or six with seconds first",
    })
}

fn caution(pattern: &Pattern, unix: bool, weekday: &str) -> Option<Invalid> {
    let has_number = |item: &str| item.split(['/', '#']).next().is_some_and(|days| days.contains(char::is_numeric));
    let (cause, fix) = if pattern.days.either {
        ("either day field is enough in five fields", "to require both, write six fields, with seconds first")
    } else if !unix && weekday.split(',').any(has_number) {
        ("weekday 1 is Monday here, but Sunday in Quartz", "names such as MON mean the same everywhere")
    } else {
        return None;
    };
    Some(Invalid::new(format!("{cause}, so this cron fires {}", describe::pattern(pattern))).fix(fix))
}

type RuleReader = fn(&str) -> Result<Option<DayRule>, Invalid>;

fn day_field(text: &str, field: &Field, rule: RuleReader) -> Result<DayField, Invalid> {
    let mut days = DayField::default();
    for item in if text == "?" { "*" } else { text }.split(',') {
        match rule(item)? {
            Some(rule) => days.rules.push(rule),
            None => days.plain.0 |= field.item(item)?.0,
        }
    }
    Ok(days)
}

fn weekday_field(text: &str, field: &Field) -> Result<DayField, Invalid> {
    let days = day_field(text, field, weekday_rule)?;
    Ok(DayField { plain: days.plain.iter().map(|weekday| weekday % 7).collect::<Set>(), ..days })
}

fn date_rule(item: &str) -> Result<Option<DayRule>, Invalid> {
    Ok(Some(if item == "L" {
        DayRule::BeforeLast(0)
    } else if item == "LW" {
        DayRule::LastWorkday
    } else if let Some(days) = item.strip_prefix("L-") {
        let error = || Invalid::new(format!("{item:?} is not a day of any month")).fix("use L-1 to L-30");
        DayRule::BeforeLast(number(days).filter(|days| *days <= 30).ok_or_else(error)?)
    } else if let Some(day) = item.strip_suffix('W').filter(|day| !day.is_empty()) {
        DayRule::WorkdayNearest(DAY.value(day)?)
    } else {
        return Ok(None);
    }))
}

fn weekday_rule(item: &str) -> Result<Option<DayRule>, Invalid> {
    let weekday = |text| UNIX_WEEKDAY.value(text).map(|weekday| weekday % 7);
    Ok(Some(if item == "L" {
        return Err(Invalid::new("L needs a weekday in front of it").fix("write FRIL for the month's last Friday"));
    } else if let Some((day, n)) = item.split_once('#') {
        let error = || Invalid::new(format!("{item:?} is not a day of any month")).fix("use #1 to #5");
        DayRule::Nth { weekday: weekday(day)?, n: number(n).filter(|n| (1..=5).contains(n)).ok_or_else(error)? }
    } else if let Some(day) = item.strip_suffix('L') {
        DayRule::Last { weekday: weekday(day)? }
    } else {
        return Ok(None);
    }))
}

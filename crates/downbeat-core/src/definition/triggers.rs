//! A `schedule` mapping: a document's own, or the one in the `downbeat` block.

use std::sync::Arc;

use serde_json::Value;

use super::block;
use crate::Invalid;
use crate::cron::Cron;
use crate::expr::{Datum, Expr};
use crate::fields::{self, Fields, Report, expected};
use crate::on::EventTrigger;
use crate::period::Period;
use crate::schedule::{Delay, Timer};
use crate::zone::Zone;

pub(super) const BLOCK_KEYS: &[&str] = &["cron", "every", "after", "on", "read", "at", "manual"];
/// The specification has no `at` or `manual`.
pub(super) const DOCUMENT_KEYS: &[&str] = BLOCK_KEYS.split_at(5).0;

#[derive(Default)]
pub(super) struct Triggers {
    pub timers: Box<[Timer]>,
    pub after: Option<Box<Delay>>,
    pub on: Option<Arc<EventTrigger>>,
}

pub(super) fn read(
    value: &Value,
    keys: &[&str],
    zone: &Zone,
    event_options: Option<&Value>,
    report: &mut Report,
) -> Option<Triggers> {
    let Some(fields) = value.as_object().map(Fields) else {
        let fix = "write the trigger as a key, without a dash, such as cron: '0 9 * * *'";
        return report.keep(Err(expected("a mapping", value).fix(fix)));
    };
    let unknown = fields.0.keys().filter(|key| !keys.contains(&key.as_str()));
    let unknown: Vec<Invalid> =
        unknown.take(fields::MAX_MESSAGES).map(|key| unknown_key(key, keys).within(key)).collect();
    if unknown.is_empty() {
        check_choice(fields, keys, report);
    }
    report.errors.extend(unknown);

    let timers = [
        fields.nested("cron", report, |value, report| cron(value, zone.clone(), report)),
        fields.optional("every", report, every).map(Timer::Every),
        fields.optional("at", report, |value| fields::text(value)?.parse()).map(Timer::At),
    ];
    let after = fields.optional("after", report, after).map(Box::new);
    let on = fields.get("on").and_then(|on| {
        let trigger = EventTrigger::parse(on, fields.get("read"), event_options, &mut report.warnings);
        report.keep(trigger).map(Arc::new)
    });
    Some(Triggers { timers: timers.into_iter().flatten().collect(), after, on })
}

pub(super) fn cron(value: &Value, zone: Zone, report: &mut Report) -> Option<Timer> {
    let text = value.as_str().ok_or_else(|| expected("a cron expression", value).fix("write one such as '0 9 * * *'"));
    let cron = report.keep(text.and_then(Cron::parse))?;
    report.warnings.extend(cron.caution().cloned());
    Some(Timer::Cron(cron, zone))
}

fn unknown_key(key: &str, keys: &[&str]) -> Invalid {
    let unknown = Invalid::unknown("key", key, keys);
    match key {
        "true" | "True" => Invalid::new("a tool that reads YAML 1.1 has probably turned the key on into true")
            .fix("write 'on' in quotes, which every version leaves alone"),
        "at" | "manual" => unknown.fix("put it under document.metadata.downbeat.schedule"),
        "zone" | "timezone" | "timeZone" | "zoneId" => unknown.fix("put the zone in the downbeat block, or in zoneId"),
        _ if block::KEYS.contains(&key) => unknown.fix("put it directly in the downbeat block"),
        _ => unknown,
    }
}

fn check_choice(fields: Fields, keys: &[&str], report: &mut Report) {
    let is_manual = fields.optional("manual", report, fields::boolean).unwrap_or(false);
    let automatic = keys.iter().copied().filter(|key| !["read", "manual"].contains(key));
    let chosen: Vec<&str> = automatic.clone().filter(|key| fields.has(key)).collect();
    if fields.has("read") && !fields.has("on") {
        report.refuse("read", "it says how to read events, but there is no on", "remove it, or add on");
    }
    match chosen[..] {
        [] if is_manual => {}
        [] => {
            let fix = format!("add one of {}", automatic.collect::<Vec<_>>().join(", "));
            report.errors.push(Invalid::new("it names no trigger").fix(fix));
        }
        [other, ..] if is_manual => {
            let fix = "remove one of them; any schedule can also be run by hand";
            report.refuse("manual", format!("it rules out automatic runs, but {other} asks for them"), fix);
        }
        [_] => {}
        _ => {
            let cause = format!("there are several triggers ({}), and each starts runs", chosen.join(", "));
            report.warnings.push(Invalid::new(cause).fix("keep one if other runtimes must read this too"));
        }
    }
}

fn wrapped(value: &Value) -> Option<Result<Expr, Invalid>> {
    value.as_str().filter(|text| Expr::is_wrapped(text)).map(|text| Expr::compile(text, &[]))
}

fn every(value: &Value) -> Result<Period, Invalid> {
    let Some(expression) = wrapped(value) else { return Period::parse(value) };
    let result = expression?.eval(&Datum::from(&Value::Null), &[]).map_err(|error| {
        Invalid::new(format!("the expression failed: {error}")).fix("it runs once, on null, and must give a duration")
    })?;
    Period::parse(&result.to_value())
}

fn after(value: &Value) -> Result<Delay, Invalid> {
    wrapped(value).map_or_else(|| Period::parse(value).map(Delay::Fixed), |expression| expression.map(Delay::computed))
}

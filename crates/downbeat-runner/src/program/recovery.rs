//! Reads `raise`, `catch` and retry policies.

use downbeat_core::Invalid;
use downbeat_core::expr::{Datum, Expr};
use downbeat_core::fields::{self, Fields, Report};
use serde_json::Value;

use super::reader::{Reader, named, needed, variable_name};
use super::tasks::Place;
use super::{Action, Backoff, Catch, Guard, Retry};

const MEMBERS: [&str; 5] = ["type", "status", "instance", "title", "detail"];
const BACKOFFS: [(&str, Backoff); 3] =
    [("constant", Backoff::Constant), ("linear", Backoff::Linear), ("exponential", Backoff::Exponential)];

fn status(value: &Value) -> Result<Datum, Invalid> {
    fields::integer(value, 0..=i64::from(u16::MAX)).map(Datum::from)
}

fn filter(value: &Value, report: &mut Report) -> Option<Vec<(&'static str, Datum)>> {
    Fields::closed(value, &["with"], report)?.nested("with", report, |with, report| {
        let fields = Fields::closed(with, &[&MEMBERS[..], &["details"]].concat(), report)?;
        let keys = MEMBERS.map(|member| (member, member)).into_iter().chain([("details", "detail")]);
        let wanted = |(key, member)| {
            let read = |value| if key == "status" { status(value) } else { fields::text(value).map(Datum::from) };
            Some((member, fields.optional(key, report, read)?))
        };
        Some(keys.filter_map(wanted).collect())
    })
}

fn backoff(value: &Value, report: &mut Report) -> Option<Backoff> {
    let (name, settings) = named(value, report)?;
    if settings.as_object().is_some_and(|settings| !settings.is_empty()) {
        report.refuse(name, "a backoff has no settings", "write {} and set `delay`");
    }
    report.keep(fields::choice("backoff", name, &BACKOFFS))
}

impl<'a> Reader<'a> {
    pub fn raise(&mut self, value: &'a Value, report: &mut Report) -> Option<Action> {
        needed(Fields::closed(value, &["error"], report)?, "error", report, |error, report| {
            self.inline_or_reused("errors", error, report, |reader, error, report| {
                let fields = Fields::closed(error, &MEMBERS, report)?;
                fields.required("type", report, fields::text);
                let is_computed = |value: &Value| value.as_str().is_some_and(Expr::is_wrapped);
                fields.required(
                    "status",
                    report,
                    |value| if is_computed(value) { Ok(Datum::Null) } else { status(value) },
                );
                report.keep(reader.template(error)).map(Action::Raise)
            })
        })
    }

    pub fn catch(&mut self, value: &'a Value, place: &Place, report: &mut Report) -> Option<Catch> {
        let fields = Fields::closed(value, &["errors", "as", "when", "exceptWhen", "retry", "do", "then"], report)?;
        let name = fields.optional("as", report, variable_name).unwrap_or("error");
        let path = format!("{}/catch/do", place.path);
        Some(self.binding(&[name], |reader| Catch {
            filter: fields.nested("errors", report, filter).unwrap_or_default(),
            guard: reader.guard(fields, report),
            retry: fields.nested("retry", report, |value, report| {
                reader.inline_or_reused("retries", value, report, Self::retry)
            }),
            body: fields.nested("do", report, |value, report| reader.list(value, &path, report)),
            then: fields.optional("then", report, |value| place.flow(value)),
        }))
    }

    fn guard(&self, fields: Fields<'a>, report: &mut Report) -> Guard {
        let [when, except_when] =
            ["when", "exceptWhen"].map(|key| fields.optional(key, report, |value| self.condition(value)));
        Guard { when, except_when }
    }

    fn retry(&mut self, value: &'a Value, report: &mut Report) -> Option<Retry> {
        let fields = Fields::closed(value, &["when", "exceptWhen", "delay", "backoff", "limit", "jitter"], report)?;
        let duration = |value| self.duration(value);
        let mut retry = Retry {
            guard: self.guard(fields, report),
            delay: fields.optional("delay", report, duration),
            backoff: fields.nested("backoff", report, backoff).unwrap_or(Backoff::Constant),
            jitter: fields.nested("jitter", report, |value, report| {
                let range = Fields::closed(value, &["from", "to"], report)?;
                let [from, to] = ["from", "to"].map(|key| range.required(key, report, duration));
                Some([from?, to?])
            }),
            count: None,
            each_within: None,
            all_within: None,
        };
        fields.nested("limit", report, |value, report| {
            let limit = Fields::closed(value, &["attempt", "duration"], report)?;
            retry.all_within = limit.optional("duration", report, duration);
            limit.nested("attempt", report, |value, report| {
                let attempt = Fields::closed(value, &["count", "duration"], report)?;
                retry.count = attempt.optional("count", report, |value| fields::integer(value, 0..=u32::MAX));
                retry.each_within = attempt.optional("duration", report, duration);
                Some(())
            })
        });
        Some(retry)
    }
}

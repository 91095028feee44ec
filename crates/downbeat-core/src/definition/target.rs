//! `downbeat.target`. No message here repeats a URL or a header's value, which may hold a password.

use std::collections::HashSet;

use serde_json::Value;
use url::Url;

use super::block::expression;
use crate::Invalid;
use crate::expr::Expr;
use crate::fields::{self, Fields, Report, choice, quoted};
use crate::target::{HeaderValue, HttpTarget, KafkaTarget, Target};

const KINDS: [&str; 4] = ["http", "kafka", "conductor", "workflow"];
const MAX_TOPIC_CHARS: usize = 249;

/// The headers that frame a request or identify its run.
#[rustfmt::skip]
const OWN_HEADERS: [&str; 11] = [
    "connection", "content-encoding", "content-length", "content-type", "expect", "host", "idempotency-key", "te",
    "trailer", "transfer-encoding", "upgrade",
];
const OWN_HEADER_PREFIXES: [&str; 2] = ["ce-", "downbeat-"];

pub(super) fn read(value: &Value, report: &mut Report) -> Option<Target> {
    let fields = Fields::closed(value, &KINDS, report)?;
    let kinds = KINDS.iter().filter(|kind| fields.has(kind)).count();
    let has_unknown_key = || fields.0.keys().any(|key| !KINDS.contains(&key.as_str()));
    if kinds > 1 || (kinds == 0 && !has_unknown_key()) {
        let error = Invalid::new(format!("it names {kinds} kinds of target"));
        return report.keep(Err(error.fix(format!("give exactly one of {}", KINDS.join(", ")))));
    }
    (fields.nested("http", report, http))
        .or_else(|| fields.nested("kafka", report, kafka))
        .or_else(|| fields.nested("conductor", report, conductor))
        .or_else(|| fields.nested("workflow", report, workflow))
}

fn http(value: &Value, report: &mut Report) -> Option<Target> {
    let fields = Fields::closed(value, &["url", "headers", "completion", "forward"], report)?;
    let url = fields.required("url", report, url);
    let headers = fields.nested("headers", report, headers).unwrap_or_default();
    let (callback, forward) = delivery(fields, "response", report);
    Some(Target::Http(HttpTarget { url: url?, headers, callback, forward }))
}

fn kafka(value: &Value, report: &mut Report) -> Option<Target> {
    let fields = Fields::closed(value, &["topic", "key", "completion", "forward"], report)?;
    let topic = fields.required("topic", report, topic);
    let key = fields.optional("key", report, expression);
    let (callback, forward) = delivery(fields, "ack", report);
    Some(Target::Kafka(Box::new(KafkaTarget { topic: topic?, key, callback, forward })))
}

fn conductor(value: &Value, report: &mut Report) -> Option<Target> {
    let fields = Fields::closed(value, &["name", "version"], report)?;
    let name = fields.required("name", report, fields::name);
    let version = fields.optional("version", report, |value| fields::integer(value, 0..=i32::MAX));
    Some(Target::Conductor { name: name?.into(), version })
}

fn workflow(value: &Value, report: &mut Report) -> Option<Target> {
    let name = Fields::closed(value, &["name"], report)?.required("name", report, fields::name)?;
    Some(Target::Workflow(Some(name.into())))
}

/// Whether a run ends by callback and not by the target's `receipt`, and whether its event is forwarded.
fn delivery(fields: Fields, receipt: &str, report: &mut Report) -> (bool, bool) {
    let completion = |word| choice("completion", fields::text(word)?, &[(receipt, false), ("callback", true)]);
    let callback = fields.optional("completion", report, completion);
    (callback.unwrap_or(false), fields.optional("forward", report, fields::boolean).unwrap_or(false))
}

fn url(value: &Value) -> Result<Box<str>, Invalid> {
    const WHOLE: &str = "write it in full, such as https://example.com/hook";
    let text = fields::text(value)?;
    if text.contains("${") {
        return Err(Invalid::new("the URL cannot hold an expression").fix("send what varies in downbeat.input"));
    }
    let url = Url::parse(text).map_err(|error| Invalid::new(format!("invalid URL: {error}")).fix(WHOLE))?;
    if !matches!(url.scheme(), "http" | "https") {
        Err(Invalid::new("the URL does not start with http:// or https://").fix(WHOLE))
    } else if !url.username().is_empty() || url.password().is_some() {
        Err(Invalid::new("the URL holds credentials, which every reader of the schedule would see")
            .fix("send them from a secret: headers: { Authorization: { secret: name } }"))
    } else {
        Ok(url.as_str().into())
    }
}

fn topic(value: &Value) -> Result<String, Invalid> {
    let topic = fields::name(value)?;
    if topic.len() > MAX_TOPIC_CHARS || !topic.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c)) {
        return Err(Invalid::new(format!("Kafka allows no topic named {}", quoted(topic)))
            .fix(format!("use up to {MAX_TOPIC_CHARS} letters, digits, dots, dashes and underscores")));
    }
    Ok(topic.into())
}

fn headers(value: &Value, report: &mut Report) -> Option<Box<[(String, HeaderValue)]>> {
    let mut seen = HashSet::new();
    let headers = Fields::open(value, report)?.0.iter().filter_map(|(name, value)| {
        report.within(name.escape_debug(), |report| {
            report.keep(check_header_name(&name.to_ascii_lowercase(), &mut seen))?;
            Some((name.clone(), header_value(name, value, report)?))
        })
    });
    Some(headers.collect())
}

fn check_header_name(name: &str, seen: &mut HashSet<String>) -> Result<(), Invalid> {
    if !fields::is_header_name(name) {
        Err(Invalid::new("this is not a valid header name").fix("use letters, digits and dashes"))
    } else if OWN_HEADERS.contains(&name) || OWN_HEADER_PREFIXES.iter().any(|prefix| name.starts_with(prefix)) {
        Err(Invalid::new("Downbeat decides this header itself").fix("remove it"))
    } else if !seen.insert(name.to_owned()) {
        Err(Invalid::new("this header is given twice, since case does not count").fix("remove one of the two"))
    } else {
        Ok(())
    }
}

fn header_value(name: &str, value: &Value, report: &mut Report) -> Option<HeaderValue> {
    if value.is_object() {
        let fields = Fields::closed(value, &["secret", "prefix"], report)?;
        let secret = fields.required("secret", report, fields::name);
        let prefix = fields.optional("prefix", report, header_text).unwrap_or_default();
        return Some(HeaderValue::Secret { name: secret?.into(), prefix });
    }
    if name.eq_ignore_ascii_case("authorization") {
        let warning = Invalid::new("every reader of the schedule can see this credential");
        report.warnings.push(warning.fix("write { secret: name, prefix: \"Bearer \" }"));
    }
    report.keep(header_text(value)).map(|text| HeaderValue::Text(text.trim().into()))
}

fn header_text(value: &Value) -> Result<String, Invalid> {
    let text = if value.is_number() || value.is_boolean() { value.to_string() } else { fields::text(value)?.into() };
    if !text.chars().all(|c| c.is_ascii_graphic() || c == ' ' || c == '\t') {
        Err(Invalid::new("a header's value must be one line of ASCII").fix("remove or percent-encode the rest"))
    } else if Expr::is_wrapped(&text) {
        Err(Invalid::new("a header's value cannot be an expression").fix("write text, or { secret: name }"))
    } else {
        Ok(text)
    }
}

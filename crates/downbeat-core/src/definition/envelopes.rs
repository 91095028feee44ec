//! Some runtimes give a workflow its events' payloads. Downbeat gives envelopes unless `read` says otherwise, so a
//! document written for those runtimes would quietly read nulls.

use std::sync::LazyLock;

use regex::Regex;
use serde_json::Value;

use crate::fields::{Fields, Report};

const IN_ENVELOPE: [&str; 10] =
    ["data", "data_base64", "datacontenttype", "dataschema", "id", "source", "specversion", "subject", "time", "type"];

/// A field of an item of `$workflow.input` (the first group is set), or of an item of `.`.
static ITEM_FIELD: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?:(\$workflow\.input)|(?:^|[\s({])\.)\[-?\d*\]\.([A-Za-z_]\w*)").expect("a valid pattern")
});

pub(super) fn warn_of_payload_reads(document: Fields, report: &mut Report) {
    let schedule = document.get("schedule").unwrap_or(&Value::Null);
    if schedule["on"].is_null() || !schedule["read"].is_null() {
        return;
    }
    let input = document.get("input").and_then(|input| input.get("from"));
    let tasks = document.get("do");
    // Only the first of these has the events as `.`.
    let first = input.or(tasks.and_then(|tasks| tasks.get(0)));
    let found =
        [(first, true), (tasks, false)].into_iter().find_map(|(part, has_events)| payload_field(part?, has_events));
    if let Some(name) = found {
        let cause =
            format!("the workflow reads .{name} from an event, and gets envelopes, whose payload is under .data");
        report.warn("schedule.read", cause, "write `read: data` for payloads, or `read: envelope` if this is meant");
    }
}

fn payload_field(value: &Value, has_events: bool) -> Option<&str> {
    match value {
        Value::Array(items) => items.iter().find_map(|item| payload_field(item, has_events)),
        Value::Object(members) => members.values().find_map(|member| payload_field(member, has_events)),
        Value::String(text) => ITEM_FIELD
            .captures_iter(text)
            .filter(|found| has_events || found.get(1).is_some())
            .filter_map(|found| found.get(2).map(|name| name.as_str()))
            .find(|name| !IN_ENVELOPE.contains(name)),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use crate::definition::Definition;

    #[test]
    fn reading_a_payload_field_off_an_envelope_is_warned_about() {
        for (read, first, second, warns) in [
            (None, "${ .[0].order }", "1", true),
            (None, "1", "${ $workflow.input[1].order }", true),
            (None, "${ .[0].data.lines[0].sku }", "${ .[0].order }", false),
            (Some("envelope"), "${ .[0].order }", "1", false),
        ] {
            let mut document = json!({
                "document": {"dsl": "1.0.3", "namespace": "a", "name": "b", "version": "1.0.0"},
                "schedule": {"on": {"any": []}},
                "do": [{"first": {"set": {"x": first}}}, {"second": {"set": {"x": second}}}],
            });
            read.into_iter().for_each(|read| document["schedule"]["read"] = json!(read));
            assert_eq!(
                Definition::from_value(document).unwrap().warnings.len(),
                usize::from(warns),
                "{first} {second}"
            );
        }
    }
}

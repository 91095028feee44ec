use downbeat_core::cron::Gap;
use downbeat_core::definition::Dialect;
use downbeat_core::schedule::Catchup;
use downbeat_core::target::Target;
use serde_json::{Value, json};

use crate::{accepted, document, refused};

fn scheduled(schedule: Value) -> Value {
    document(json!({}), json!({"schedule": schedule}))
}

#[test]
fn a_document_runs_its_own_tasks_with_its_own_defaults() {
    let read = accepted(document(json!({"zone": "Europe/Berlin"}), json!({"schedule": {"cron": "0 9 * * 1-5"}})));
    let schedule = &read.schedule;
    assert_eq!((read.dialect, read.version, &*schedule.name), (Dialect::Document, "1.0.0".parse().ok(), "a.b"));
    assert_eq!((&schedule.target, schedule.request.is_none()), (&Target::Workflow(None), true));
    assert_eq!((schedule.policies.catchup, schedule.policies.dst.gap), (Catchup::Latest, Gap::Run));
    assert_eq!(schedule.describe_trigger(), "at 09:00 on Monday to Friday (Europe/Berlin)");
    assert_eq!(read.warnings, []);
}

#[test]
fn each_kind_of_trigger_is_read() {
    assert_eq!(accepted(document(json!({}), json!({}))).schedule.describe_trigger(), "only on request");
    for (schedule, words) in [
        (json!({"every": {"minutes": 5}}), "every 5 minutes"),
        (json!({"every": "PT1H"}), "every hour"),
        (json!({"every": "${ \"PT\\(2 * 3)S\" }"}), "every 6 seconds"),
        (json!({"after": {"milliseconds": 50}}), "50 milliseconds after each run ends"),
        (json!({"after": "${ .wait }"}), "${ .wait } after each run ends"),
    ] {
        assert_eq!(accepted(scheduled(schedule)).schedule.describe_trigger(), words);
    }
    let on = accepted(scheduled(json!({"on": {"one": {"with": {"type": "paid"}}}, "read": "data"})));
    assert!(on.schedule.describe_trigger().contains("paid"));
}

#[test]
fn several_triggers_all_run_with_a_warning() {
    let read = accepted(scheduled(json!({"cron": "@daily", "every": "PT2H", "after": "PT1M"})));
    assert_eq!((read.schedule.timers.len(), read.schedule.after.is_some()), (2, true));
    assert!(read.warnings.len() == 1 && read.warnings[0].cause.contains("cron, every, after"));
}

#[test]
fn a_bad_schedule_is_refused() {
    for (schedule, field, says) in [
        (json!({}), "schedule", "no trigger"),
        (json!(null), "schedule", "expected a mapping"),
        (json!([{"cron": "@daily"}]), "schedule", "without a dash"),
        (json!({"evry": "PT1M"}), "schedule.evry", "did you mean \"every\""),
        (json!({"cron": "@daily", "catchup": "all"}), "schedule.catchup", "downbeat block"),
        (json!({"true": {}}), "schedule.true", "YAML 1.1"),
        (json!({"at": "2027-01-01T00:00:00Z"}), "schedule.at", "downbeat.schedule"),
        (json!({"every": {"minute": 5}}), "schedule.every.minute", "minutes"),
        (json!({"every": "${ 5 }"}), "schedule.every", "expected a duration"),
        (json!({"every": "PT1M", "read": "data"}), "schedule.read", "no on"),
        (json!({"on": {"all": []}}), "schedule.on.all", ""),
    ] {
        let error = refused(scheduled(schedule));
        assert!(error.field == field && error.to_string().contains(says), "{error}");
        assert_eq!(error.subject.as_deref(), Some("a.b"));
    }
}

#[test]
fn the_header_must_be_whole() {
    for (key, value) in
        [("dsl", json!("0.8.0")), ("version", json!(1.0)), ("namespace", json!(null)), ("name", json!("n".repeat(254)))]
    {
        let mut faulty = document(json!({}), json!({}));
        faulty["document"][key] = value;
        assert_eq!(refused(faulty).field, format!("document.{key}"));
    }
    assert_eq!(refused(json!({"do": []})).field, "document");
}

#[test]
fn tasks_are_needed_only_where_they_are_the_target() {
    let without_tasks = |block| document(block, json!({"do": null}));
    assert_eq!(refused(without_tasks(json!({}))).field, "do");
    assert_eq!(refused(without_tasks(json!({"target": {"workflow": {"name": "a.b"}}}))).field, "do");
    let other = accepted(without_tasks(json!({"target": {"workflow": {"name": "a.c"}}})));
    assert_eq!(other.schedule.target, Target::Workflow(Some("a.c".into())));
}

#[test]
fn a_misplaced_block_or_a_mistyped_schedule_does_not_pass_in_silence() {
    assert_eq!(refused(document(json!({}), json!({"downbeat": {}}))).field, "downbeat");
    assert_eq!(refused(document(json!({}), json!({"shedule": {}, "x-anchors": {}}))).field, "shedule");
}

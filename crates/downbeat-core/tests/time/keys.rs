//! Keys that nothing reads.

use downbeat_core::definition::{self, ConductorForm};
use serde_json::{Value, json};

use crate::{accepted, conductor, document, refused, with};

/// `base` with one more member in the mapping at `pointer`.
fn adding(mut base: Value, pointer: &str, key: &str, value: Value) -> Value {
    base.pointer_mut(pointer).unwrap()[key] = value;
    base
}

fn schedule() -> Value {
    conductor(json!({"cronSchedules": [{"cronExpression": "@daily"}]}))
}

fn nightly() -> Value {
    document(json!({}), json!({"schedule": {"cron": "@daily"}}))
}

fn warnings(value: &Value) -> Vec<String> {
    let read = definition::read(&value.to_string()).unwrap().definitions.remove(0);
    read.warnings.into_iter().map(|warning| warning.field).collect()
}

/// A file is refused with the fix, and a stored definition still loads and says the same.
fn assert_mistake(value: &Value, key: &str, fix: &str) {
    let error = refused(value.clone());
    assert!(error.field.ends_with(key) && error.fix.as_ref().unwrap().contains(fix), "{error}");
    assert_eq!(accepted(value.clone()).warnings[0].fix, error.fix);
    assert!(definition::load_source(&value.to_string()).is_some());
    let [stored] = &definition::mistaken_keys(&value.to_string())[..] else { panic!("{value}") };
    assert_eq!((&stored.field, &stored.fix), (&error.field, &error.fix));
}

#[test]
fn a_mistaken_key_in_a_conductor_schedule_says_what_to_write() {
    for (pointer, key, value, fix) in [
        ("", "zoneID", json!("Asia/Tokyo"), "did you mean \"zoneId\""),
        ("", "zone_id", json!("Asia/Tokyo"), "did you mean \"zoneId\""),
        ("", "timezone", json!("Asia/Tokyo"), "did you mean \"zoneId\""),
        ("", "zone", json!("Asia/Tokyo"), "did you mean \"zoneId\""),
        ("", "pasued", json!(true), "did you mean \"paused\""),
        ("", "enabled", json!(false), "did you mean \"paused\""),
        ("", "endTime", json!(1), "did you mean \"scheduleEndTime\""),
        ("", "cron", json!("@daily"), "did you mean \"cronExpression\""),
        ("", "cronSchedule", json!([]), "did you mean \"cronSchedules\""),
        ("", "runCatchupScheduleInstance", json!(true), "did you mean \"runCatchupScheduleInstances\""),
        ("", "Downbeat", json!({}), "did you mean \"downbeat\""),
        ("", "catchup", json!("all"), "put it under downbeat"),
        ("", "overlapp", json!("skip"), "write \"overlap\" under downbeat"),
        ("", "http", json!({}), "put it under downbeat.target"),
        ("", "every", json!("PT1H"), "put it under downbeat.schedule"),
        ("", "input", json!({}), "put it under startWorkflowRequest"),
        ("", "input", json!("${ . }"), "put it under downbeat"),
        ("", "metadata", json!({"downbeat": {}}), "to the top level"),
        ("/startWorkflowRequest", "inputs", json!({}), "did you mean \"input\""),
        ("/startWorkflowRequest", "correlationID", json!("c"), "did you mean \"correlationId\""),
        ("/startWorkflowRequest", "zoneId", json!("Asia/Tokyo"), "put it at the top level"),
        ("/startWorkflowRequest", "downbeat", json!({}), "put it at the top level"),
        ("/startWorkflowRequest", "timeout", json!("PT1H"), "put it under downbeat"),
        ("/cronSchedules/0", "timeZone", json!("Asia/Tokyo"), "did you mean \"zoneId\""),
        ("/cronSchedules/0", "paused", json!(true), "put it at the top level"),
    ] {
        let value = adding(schedule(), pointer, key, value);
        assert_mistake(&value, key, fix);
        let (json, clean) = (value.to_string(), ConductorForm::parse(&schedule().to_string()).unwrap());
        let form = ConductorForm::parse(&json).unwrap();
        assert!(form.definition().unwrap().warnings[0].field.ends_with(key) && !form.differs_only_in_pause(&clean));
        assert_eq!(ConductorForm::without_mistaken_keys(&json).unwrap().to_json(), clean.to_json());
    }
}

#[test]
fn a_mistaken_key_in_a_document_says_what_to_write() {
    const ZONE: &str = "write \"zone\" under document.metadata.downbeat";
    const IN_BLOCK: &str = "put it under document.metadata.downbeat";
    for (pointer, key, value, fix) in [
        ("", "timezone", json!("Asia/Tokyo"), ZONE),
        ("", "catchup", json!("all"), IN_BLOCK),
        ("", "cron", json!("@daily"), "put it under schedule"),
        ("", "timeot", json!({}), "did you mean \"timeout\""),
        ("", "metadata", json!({}), "put it under document"),
        ("", "downbeet", json!({}), "write \"downbeat\" under document.metadata"),
        ("", "pasued", json!(true), "downbeat schedule pause"),
        ("/document", "metdata", json!({}), "did you mean \"metadata\""),
        ("/document", "downbeat", json!({}), "put it under document.metadata"),
        ("/document", "schedule", json!({}), "put it at the top level"),
        ("/document", "zoneId", json!("Asia/Tokyo"), ZONE),
        ("/document", "annotations", json!({"downbeat": {}}), "to document.metadata.downbeat"),
        ("/document/metadata", "downbaet", json!({}), "did you mean \"downbeat\""),
        ("/document/metadata", "catchup", json!(true), IN_BLOCK),
        ("/document/metadata", "zone", json!("Asia/Tokyo"), IN_BLOCK),
        ("/document/metadata", "timezone", json!("Asia/Tokyo"), ZONE),
        ("/document/metadata", "target", json!({"kafka": {"topic": "t"}}), IN_BLOCK),
        ("/document/metadata", "schedule", json!({"manual": true}), IN_BLOCK),
    ] {
        assert_mistake(&adding(nightly(), pointer, key, value), key, fix);
    }
}

#[test]
fn real_keys_and_free_form_metadata_pass_in_silence() {
    let exported = conductor(json!({
        "createTime": 1, "updatedTime": 1, "createdBy": "a", "updatedBy": "a", "nextRunTime": 1, "orgId": "0000",
        "queueMsgId": "n", "tags": [{"key": "a", "value": "b"}], "pausedReason": "why", "description": "what",
        "$schema": "schema.json", "x-timezone": "a", "timezone": null,
        "startWorkflowRequest": {
            "name": "w", "createdBy": "a", "workflowDef": {}, "taskToDomain": {}, "idempotencyStrategy": "FAIL",
            "input": {"timezone": "Asia/Tokyo", "catchup": "all"},
        },
    }));
    assert_eq!(warnings(&exported), [""; 0]);

    let mut described = nightly();
    let metadata = json!({
        "zone": "eu-west-1a", "target": "production", "schedule": "nightly", "events": ["paid"], "input": "Orders, daily",
        "timeout": "long", "owner": "data", "version": 3, "cron": "@daily", "paused": false, "heartbeat": {},
    });
    let header = json!({"title": "a", "summary": "b", "tags": {"timezone": "Asia/Tokyo"}, "metadata": metadata});
    described["document"] = with(described["document"].take(), header);
    assert_eq!(warnings(&described), [""; 0]);
    let zoned = document(json!({"zone": "Asia/Tokyo"}), json!({"schedule": {"cron": "@daily"}}));
    assert_eq!(warnings(&adding(zoned, "/document/metadata", "timezone", json!("Asia/Tokyo"))), [""; 0]);
}

#[test]
fn any_other_key_in_a_file_is_a_warning() {
    assert_eq!(warnings(&conductor(json!({"owner": "data", "trace": true}))), ["owner", "trace"]);
    assert_eq!(warnings(&adding(schedule(), "/cronSchedules/0", "name", json!("a"))), ["cronSchedules[0].name"]);
    assert_eq!(warnings(&adding(nightly(), "/document", "description", json!("a"))), ["document.description"]);
}

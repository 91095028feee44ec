use std::sync::Arc;

use downbeat_core::Time;
use downbeat_core::cron::Gap;
use downbeat_core::definition::{self, Dialect};
use downbeat_core::schedule::Catchup;
use downbeat_core::target::Target;
use serde_json::json;

use crate::{accepted, at, conductor, refused, warned_fields};

#[test]
fn a_plain_schedule_gets_conductors_defaults() {
    let read = accepted(conductor(json!({})));
    let schedule = &read.schedule;
    assert_eq!((read.dialect, &read.version, &read.warnings[..]), (Dialect::Conductor, &None, &[][..]));
    assert_eq!((&schedule.target, schedule.paused), (&Target::Requested, false));
    assert_eq!((schedule.policies.catchup, schedule.policies.dst.gap), (Catchup::None, Gap::Skip));
    assert_eq!(schedule.describe_trigger(), "at 09:00 every day (UTC)");
    assert_eq!(schedule.describe_target(), "workflow w");

    let block = json!({"target": {"http": {"url": "http://127.0.0.1:9/"}}});
    let other = accepted(conductor(json!({"zoneId": "Asia/Tokyo", "downbeat": block})));
    assert!(Arc::ptr_eq(&schedule.policies, &other.schedule.policies));
}

#[test]
fn what_clients_send_for_unset_fields_is_unset() {
    let read = accepted(conductor(json!({
        "zoneId": "", "cronSchedules": [], "paused": null, "runCatchupScheduleInstances": null, "downbeat": {},
        "scheduleStartTime": "", "scheduleEndTime": 0, "nextRunTime": 5, "tags": [], "description": null,
        "startWorkflowRequest": {
            "name": "w", "version": "", "priority": "", "input": null, "taskToDomain": {}, "correlationId": "",
            "idempotencyStrategy": "FAIL", "somethingNew": 1,
        },
    })));
    assert_eq!(format!("{:?}", read.schedule), format!("{:?}", accepted(conductor(json!({}))).schedule));
    assert_eq!(read.warnings, []);
}

#[test]
fn numbers_and_booleans_may_come_as_strings() {
    let schedule = accepted(conductor(json!({
        "paused": "true", "runCatchupScheduleInstances": true,
        "scheduleStartTime": "1798761600000", "scheduleEndTime": i64::MAX,
        "startWorkflowRequest": {"name": "w", "version": "2", "priority": "7", "correlationId": "c"},
    })))
    .schedule;
    assert_eq!((schedule.paused, schedule.policies.catchup), (true, Catchup::All));
    assert_eq!((schedule.start, schedule.end), (Some(at("2027-01-01T00:00:00Z")), Some(Time::MAX)));
    let request = schedule.request.unwrap();
    assert_eq!((request.version, request.rest.unwrap().get()), (Some(2), r#"{"correlationId":"c","priority":7}"#));
}

#[test]
fn a_list_of_crons_overrides_the_single_one_and_its_zone() {
    let crons = json!([{"cronExpression": "0 0 9 * * *", "zoneId": "Europe/London"}, {"cronExpression": "@hourly"}]);
    let read = accepted(conductor(json!({"cronExpression": "stale", "zoneId": "Asia/Tokyo", "cronSchedules": crons})));
    assert_eq!(read.schedule.describe_trigger(), "at 09:00 every day (Europe/London); every hour (UTC)");
}

#[test]
fn input_keeps_long_numbers_and_loses_injected_keys() {
    let text = r#"{"name": "n", "cronExpression": "@daily", "startWorkflowRequest": {"name": "w", "input":
        {"id": 123456789012345678901234567890, "_executionId": "mine", "say": "a \" b", "rates": [0.10, null]}}}"#;
    let read = definition::read(text).unwrap().definitions.remove(0);
    for schedule in [definition::load(&read.json).unwrap(), read.schedule] {
        let expected = r#"{"id":123456789012345678901234567890,"say":"a \" b","rates":[0.10,null]}"#;
        assert_eq!(schedule.request.unwrap().input.unwrap().get(), expected);
    }
}

#[test]
fn what_conductor_would_store_and_never_fire_is_refused() {
    for (changes, field) in [
        (json!({"cronExpression": "0 0 25 * * *"}), "cronExpression"),
        (json!({"cronExpression": ""}), "cronExpression"),
        (json!({"cronExpression": 5}), "cronExpression"),
        (json!({"cronSchedules": [{"cronExpression": "@daily"}, {}]}), "cronSchedules[1].cronExpression"),
    ] {
        let error = refused(conductor(changes));
        assert!(error.field == field && error.cause.contains("cron"), "{error}");
        assert_eq!(error.subject.as_deref(), Some("n"));
    }
    for (changes, field) in [
        (json!({"cronSchedules": [{"cronExpression": "@daily", "zoneId": "Mars"}]}), "cronSchedules[0].zoneId"),
        (json!({"cronSchedules": "@daily"}), "cronSchedules"),
        (json!({"zoneId": "Mars"}), "zoneId"),
        (json!({"paused": "perhaps"}), "paused"),
        (json!({"scheduleStartTime": "tomorrow"}), "scheduleStartTime"),
        (json!({"scheduleStartTime": 1798761600001_i64, "scheduleEndTime": 1798761600000_i64}), "scheduleEndTime"),
        (json!({"startWorkflowRequest": null}), "startWorkflowRequest"),
        (json!({"startWorkflowRequest": {}}), "startWorkflowRequest.name"),
        (json!({"startWorkflowRequest": {"name": "w", "priority": 100}}), "startWorkflowRequest.priority"),
        (json!({"startWorkflowRequest": {"name": "w", "input": [1]}}), "startWorkflowRequest.input"),
        (json!({"downbeat": {"zone": "UTC"}}), "downbeat.zone"),
    ] {
        assert_eq!(refused(conductor(changes)).field, field);
    }
}

#[test]
fn a_name_is_any_text_that_a_path_can_carry() {
    for name in ["prod:report", "search", "a/b ?#%", "日報 é", "...", &"é".repeat(255)] {
        assert_eq!(&*accepted(conductor(json!({"name": name}))).schedule.name, name);
    }
    for name in [
        json!(""),
        json!(" "),
        json!("."),
        json!(".."),
        json!("a\0"),
        json!("a\n"),
        json!("é".repeat(256)),
        json!(null),
    ] {
        assert_eq!(refused(conductor(json!({"name": name}))).field, "name");
    }
}

#[test]
fn doubtful_values_are_saved_with_a_warning() {
    let request = |id: &str| json!({"startWorkflowRequest": {"name": "w", "correlationId": id}});
    assert_eq!(warned_fields(conductor(request(&"x".repeat(128)))), [""; 0]);
    for (changes, field) in [
        (request(&"x".repeat(129)), "startWorkflowRequest.correlationId"),
        (request("day-${scheduledTime}"), "startWorkflowRequest.correlationId"),
        (json!({"scheduleEndTime": 1798761600}), "scheduleEndTime"),
        (json!({"cronExpression": "0 0 9 * * 2"}), "cronExpression"),
        (json!({"downbeet": {}}), "downbeet"),
    ] {
        assert_eq!(warned_fields(conductor(changes)), [field]);
    }
}

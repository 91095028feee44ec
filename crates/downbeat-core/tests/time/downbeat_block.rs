use std::time::Duration;

use downbeat_core::cron::{Dst, Gap, Repeat};
use downbeat_core::expr::Expr;
use downbeat_core::schedule::{Catchup, Overlap, Policies, Retry};
use downbeat_core::target::{HeaderValue, HttpTarget, Target};
use serde_json::{Value, json};

use crate::{accepted, conductor, document, refused, warned_fields, with, zone};

fn http(changes: Value) -> Value {
    json!({"http": with(json!({"url": "http://127.0.0.1:9/hook"}), changes)})
}

fn on_one() -> Value {
    json!({"on": {"one": {"with": {"type": "t"}}}})
}

/// Checks the block in both dialects.
fn assert_refused(block: Value, field: &str) {
    assert_eq!(refused(conductor(json!({"downbeat": block}))).field, format!("downbeat.{field}"));
    let document = document(block, json!({"schedule": {"cron": "@daily"}}));
    assert_eq!(refused(document).field, format!("document.metadata.downbeat.{field}"));
}

#[test]
fn every_policy_is_read() {
    let block = json!({
        "dst": {"gap": "run", "repeat": "twice"}, "catchup": "latest", "grace": "PT5M", "overlap": "bufferOne",
        "jitter": {"seconds": 30}, "exclude": ["holidays"], "retry": {"attempts": "10", "maxAge": "PT1H"},
        "timeout": "PT2H", "pauseAfterFailures": 5, "input": "${ {day: .slot} }", "correlationId": "${ .id }",
    });
    let read =
        accepted(conductor(json!({"zoneId": "Asia/Tokyo", "runCatchupScheduleInstances": true, "downbeat": block})));
    let expected = Policies {
        dst: Dst { gap: Gap::Run, repeat: Repeat::Twice },
        zone: zone("Asia/Tokyo"),
        catchup: Catchup::Latest,
        one_off_runs_late: true,
        grace: Duration::from_mins(5),
        overlap: Overlap::BufferOne,
        jitter: Some(Duration::from_secs(30)),
        exclude: vec!["holidays".into()],
        retry: Retry { attempts: Some(10), max_age: Duration::from_hours(1), is_explicit: true },
        timeout: Some(Duration::from_hours(2)),
        pause_after_failures: Some(5),
        input: Expr::compile("${ {day: .slot} }", &[]).ok(),
        correlation_id: Expr::compile("${ .id }", &[]).ok(),
    };
    assert_eq!(*read.schedule.policies, expected);
}

#[test]
fn a_target_makes_the_start_request_optional_and_a_callback_sets_a_time_out() {
    let headers = json!({"X-Tries": 3, "Authorization": {"secret": "hook", "prefix": "Bearer "}});
    let target = http(json!({"url": "HTTP://LocalHost:80?key=1", "headers": headers, "completion": "callback"}));
    let read = accepted(conductor(json!({"startWorkflowRequest": null, "downbeat": {"target": target}})));
    let secret = HeaderValue::Secret { name: "hook".into(), prefix: "Bearer ".into() };
    let headers = [("X-Tries".into(), HeaderValue::Text("3".into())), ("Authorization".into(), secret)].into();
    let expected = HttpTarget { url: "http://localhost/?key=1".into(), headers, callback: true, forward: false };
    assert_eq!(read.schedule.target, Target::Http(expected));
    assert_eq!(read.schedule.policies.timeout, Some(Duration::from_hours(24)));
    assert_eq!(read.schedule.describe_target(), "POST http://localhost/");

    for (target, words) in [
        (json!({"kafka": {"topic": "starts", "key": "${ .id }", "completion": "ack"}}), "Kafka topic starts"),
        (json!({"conductor": {"name": "report", "version": 2}}), "Conductor workflow report, version 2"),
    ] {
        let schedule = accepted(document(json!({"target": target}), json!({}))).schedule;
        assert_eq!((schedule.describe_target().as_str(), schedule.policies.timeout), (words, None));
    }
}

#[test]
fn the_blocks_schedule_takes_the_place_of_the_files_own() {
    for (schedule, words) in [
        (json!({"at": "2027-06-01T12:00:00+02:00"}), "once, at 2027-06-01T10:00:00Z"),
        (json!({"manual": true}), "only on request"),
        (json!({"cron": "@daily"}), "at 00:00 every day (Asia/Tokyo)"),
    ] {
        let changes = json!({"zoneId": "Asia/Tokyo", "downbeat": {"schedule": schedule}});
        assert_eq!(accepted(conductor(changes.clone())).schedule.describe_trigger(), words);
        assert_eq!(warned_fields(conductor(changes.clone())), ["downbeat.schedule"]);
        assert_eq!(warned_fields(conductor(with(changes, json!({"cronExpression": ""})))), [""; 0]);
    }
}

#[test]
fn a_bad_value_is_refused() {
    let header = |name: &str, value: Value| json!({"target": http(json!({"headers": {name: value}}))});
    for (block, field) in [
        (json!({"overlapp": "skip"}), "overlapp"),
        (json!({"overlap": "queue"}), "overlap"),
        (json!({"dst": {"gap": "twice"}}), "dst.gap"),
        (json!({"jitter": "P1M"}), "jitter"),
        (json!({"exclude": "holidays"}), "exclude"),
        (json!({"retry": {"attempts": 0}}), "retry.attempts"),
        (json!({"input": {"a": 1}}), "input"),
        (json!({"correlationId": "nightly"}), "correlationId"),
        (json!({"schedule": {"at": "2027-06-01"}}), "schedule.at"),
        (json!({"schedule": on_one(), "events": {"debounce": "soon"}}), "events.debounce"),
        (json!({"target": {}}), "target"),
        (json!({"target": with(http(json!({})), json!({"kafka": {"topic": "t"}}))}), "target"),
        (json!({"target": {"kafka": {"topic": "a b"}}}), "target.kafka.topic"),
        (json!({"target": http(json!({"completion": "ack"}))}), "target.http.completion"),
        (json!({"target": http(json!({"url": "localhost:9000"}))}), "target.http.url"),
        (header("CE-Id", json!("1")), "target.http.headers.CE-Id"),
        (header("Idempotency-Key", json!("1")), "target.http.headers.Idempotency-Key"),
        (header("X Y", json!("1")), "target.http.headers.X Y"),
        (header("X", json!("1\r\nY: 2")), "target.http.headers.X"),
        (header("X", json!({"prefix": "p"})), "target.http.headers.X.secret"),
    ] {
        assert_refused(block, field);
    }
    let options = document(json!({"events": {"expire": 5}}), json!({"schedule": on_one()}));
    assert_eq!(refused(options).field, "document.metadata.downbeat.events.expire");
}

#[test]
fn a_url_with_a_password_is_refused_without_repeating_it() {
    let error = refused(document(json!({"target": http(json!({"url": "http://me:hunter2@127.0.0.1/"}))}), json!({})));
    assert!(error.cause.contains("credentials") && !error.to_string().contains("hunter2"));
}

#[test]
fn a_combination_that_cannot_work_is_refused() {
    let forward = http(json!({"forward": true}));
    assert!(accepted(document(json!({"target": forward}), json!({"schedule": on_one()}))).schedule.on.is_some());
    assert_eq!(accepted(conductor(json!({"downbeat": {"overlap": "replace"}}))).warnings, []);
    for (block, field) in [
        (json!({"target": http(json!({})), "overlap": "replace"}), "overlap"),
        (json!({"events": {"expire": "P1D"}}), "events"),
        (json!({"schedule": on_one(), "jitter": "PT1S"}), "jitter"),
        (json!({"schedule": {"manual": true}, "exclude": ["holidays"]}), "exclude"),
        (json!({"schedule": {"manual": true, "every": "PT1S"}}), "schedule.manual"),
        (json!({"schedule": {"manual": false}}), "schedule"),
        (json!({"target": forward}), "target.http.forward"),
        (json!({"target": forward, "schedule": with(on_one(), json!({"every": "PT1S"}))}), "target.http.forward"),
        (
            json!({"target": forward, "schedule": on_one(), "events": {"batch": {"size": 5, "wait": "PT1S"}}}),
            "target.http.forward",
        ),
        (json!({"target": forward, "schedule": on_one(), "input": "${ . }"}), "input"),
    ] {
        assert_refused(block, field);
    }
    let late = json!({"scheduleEndTime": 1798761600000_i64, "downbeat": {"schedule": {"at": "2028-01-01T00:00:00Z"}}});
    assert_eq!(refused(conductor(late)).field, "downbeat.schedule.at");
    let idle = document(json!({"zone": "Asia/Tokyo"}), json!({"schedule": {"every": "P1D"}}));
    assert_eq!(warned_fields(idle), ["document.metadata.downbeat.zone"]);
    for reader in [json!({"input": "${ .zone }"}), json!({"target": {"kafka": {"topic": "t", "key": "${ .zone }"}}})] {
        let read = accepted(document(with(reader, json!({"zone": "Asia/Tokyo"})), json!({"schedule": on_one()})));
        assert_eq!((read.schedule.zone().name(), &read.warnings[..]), ("Asia/Tokyo", &[][..]));
    }
}

use downbeat_core::Invalid;
use downbeat_core::calendar::Calendar;
use serde_json::{Value, json};

use crate::{at, zone};

fn calendar(fields: Value) -> Result<Calendar, Invalid> {
    Calendar::from_json(&json!({"calendar": fields}).to_string())
}

#[test]
fn dates_are_read_in_the_calendars_zone_or_else_the_schedules() {
    let floating = calendar(json!({"name": "c", "dates": ["2027-12-26", "2027-01-01", "2027-12-25"]})).unwrap();
    let japanese = calendar(json!({"name": "c", "zone": "Asia/Tokyo", "dates": ["2027-12-25"]})).unwrap();
    let eve = at("2027-12-24T15:00:00Z");
    assert!(!floating.excludes(eve, &zone("UTC")));
    assert!(floating.excludes(eve, &zone("Asia/Tokyo")));
    assert!(japanese.excludes(eve, &zone("UTC")));
    assert!(!japanese.excludes(eve.just_before(), &zone("UTC")));
    assert_eq!(Calendar::from_json(japanese.json()), Ok(japanese));
}

#[test]
fn ranges_include_both_ends() {
    let ranges = json!([
        {"from": "2027-08-01", "to": "2027-08-14"},
        {"from": "2027-09-01T22:00:00Z", "to": "2027-09-02T04:00:00+02:00"},
    ]);
    let calendar = calendar(json!({"name": "c", "ranges": ranges})).unwrap();
    for (slot, excluded) in [
        ("2027-07-31T23:59:59Z", false),
        ("2027-08-01T00:00:00Z", true),
        ("2027-08-14T23:59:59Z", true),
        ("2027-08-15T00:00:00Z", false),
        ("2027-09-01T21:59:59Z", false),
        ("2027-09-01T22:00:00Z", true),
        ("2027-09-02T02:00:00Z", true),
        ("2027-09-02T02:00:01Z", false),
    ] {
        assert_eq!(calendar.excludes(at(slot), &zone("UTC")), excluded, "{slot}");
    }
}

#[test]
fn a_bad_calendar_names_its_field() {
    for (fields, field) in [
        (json!({"dates": []}), "calendar.name"),
        (json!({"name": "c", "date": []}), "calendar.date"),
        (json!({"name": "c", "dates": ["2027-01-01", "2027-02-30"]}), "calendar.dates[1]"),
        (json!({"name": "c", "dates": ["2027-01-01T09:00:00"]}), "calendar.dates[0]"),
        (json!({"name": "c", "ranges": [{"from": "2027-02-01"}]}), "calendar.ranges[0].to"),
        (json!({"name": "c", "ranges": [{"from": "2027-02-01", "to": "2027-01-01"}]}), "calendar.ranges[0].to"),
        (json!({"name": "c", "ranges": [{"from": "2027-02-01T09:00", "to": "2027-03-01"}]}), "calendar.ranges[0].from"),
    ] {
        assert_eq!(calendar(fields).unwrap_err().field, field);
    }
}

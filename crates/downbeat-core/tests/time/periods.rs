use std::time::Duration;

use downbeat_core::Time;
use downbeat_core::period::Period;
use rand::prelude::*;
use serde_json::json;

use crate::at;

fn period(text: &str) -> Period {
    text.parse().unwrap()
}

#[test]
fn both_forms_read_and_print_as_iso_8601() {
    for (written, iso) in [
        (json!("PT5M"), "PT5M"),
        (json!(" pt90m "), "PT1H30M"),
        (json!("P1W"), "P7D"),
        (json!("P0.5D"), "PT12H"),
        (json!("PT0,01S"), "PT0.010S"),
        (json!("P1Y14M2W3DT4H5M6.007S"), "P2Y2M17DT4H5M6.007S"),
        (json!({"days": 2, "hours": 3, "minutes": 15, "seconds": 30}), "P2DT3H15M30S"),
        (json!({"minutes": "5", "seconds": 0, "hours": null}), "PT5M"),
        (json!({"milliseconds": 10}), "PT0.010S"),
    ] {
        let parsed = Period::parse(&written).unwrap();
        assert_eq!(json!(parsed), iso);
        assert_eq!(serde_json::from_value::<Period>(json!(iso)).unwrap(), parsed);
    }
    assert_eq!(period("P1DT90M").describe(), "1 day, 1 hour and 30 minutes");
    assert_eq!(period("PT1.5S").fixed(), Ok(Duration::from_millis(1500)));
    assert!(period("P5M").fixed().unwrap_err().to_string().contains("PT5M"));
}

#[test]
fn a_bad_duration_is_refused_with_cause_and_fix() {
    for (written, says) in [
        (json!("5m"), "not an ISO 8601 duration"),
        (json!("P"), "not an ISO 8601 duration"),
        (json!("P1DT"), "not an ISO 8601 duration"),
        (json!("P5H"), "not an ISO 8601 duration"),
        (json!("PT1S1M"), "not an ISO 8601 duration"),
        (json!("PT1e3S"), "not an ISO 8601 duration"),
        (json!("PT-5M"), "not a positive duration"),
        (json!("P1.5M"), "fraction"),
        (json!("PT0S"), "zero"),
        (json!("PT0.0001S"), "zero"),
        (json!("P99999999999999999999999Y"), "longer than"),
        (json!({}), "zero"),
        (json!({"minute": 5}), "did you mean \"minutes\""),
        (json!({"hours": 1, "minutes": -5}), "minutes: expected a number that is not negative"),
        (json!({"hours": "NaN"}), "expected a number"),
        (json!(30), "expected a duration"),
    ] {
        let error = Period::parse(&written).unwrap_err();
        assert!(error.fix.is_some() && error.to_string().contains(says), "{written}: {error}");
    }
}

#[test]
fn months_count_from_the_anchor_and_stop_at_the_months_end() {
    let anchor = at("2027-01-31T09:00:00Z");
    assert_eq!(period("P1M").nth(anchor, 1), at("2027-02-28T09:00:00Z"));
    assert_eq!(period("P1M").nth(anchor, 2), at("2027-03-31T09:00:00Z"));
    assert_eq!(period("P1M").nth(anchor, u64::MAX), Time::MAX);
    assert_eq!(period("PT1H").nth(anchor, u64::MAX), Time::MAX);
    assert_eq!(period("P1M").elapsed(anchor, Time::EPOCH), 0);
}

#[test]
fn elapsed_is_the_inverse_of_nth() {
    let mut rng = StdRng::seed_from_u64(5);
    for _ in 0..3000 {
        let period = period(["PT0.01S", "PT7M", "P1D", "P1M", "P1Y", "P1M1DT1S"].choose(&mut rng).unwrap());
        let anchor = Time::from_millis(rng.random_range(0..2_000_000_000_000));
        let n = if rng.random() { rng.random_range(1..4) } else { rng.random_range(1..2000) };
        let slot = period.nth(anchor, n);
        assert_eq!(period.elapsed(anchor, slot), n, "{period} {anchor}");
        assert_eq!(period.elapsed(anchor, slot.just_before()), n - 1, "{period} {anchor}");
    }
}

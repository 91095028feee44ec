use downbeat_core::Time;
use downbeat_core::cron::{Cron, Dst, DstMark, Gap, Repeat};
use serde::Deserialize;

use crate::{at, zone};

const SKIP: Dst = Dst { gap: Gap::Skip, repeat: Repeat::Once };
const RUN: Dst = Dst { gap: Gap::Run, repeat: Repeat::Once };

fn cron(text: &str) -> Cron {
    Cron::parse(text).unwrap()
}

fn times(text: &str, zone_name: &str, from: Time, dst: Dst) -> impl Iterator<Item = Time> {
    let (cron, zone) = (cron(text), zone(zone_name));
    std::iter::successors(Some(from), move |time| cron.next(*time, &zone, dst)).skip(1)
}

fn first(text: &str, zone: &str, from: &str, dst: Dst) -> Time {
    times(text, zone, at(from), dst).next().unwrap()
}

#[test]
fn every_vector_gives_its_five_times() {
    #[derive(Deserialize)]
    struct Vector {
        cron: String,
        zone: String,
        from: Time,
        #[serde(flatten)]
        dst: Dst,
        times: Vec<Time>,
    }
    let rows: Vec<&str> = include_str!("vectors.jsonl").lines().collect();
    assert_eq!(rows.len(), 630);
    for row in rows {
        let vector: Vector = serde_json::from_str(row).unwrap();
        let found: Vec<Time> = times(&vector.cron, &vector.zone, vector.from, vector.dst).take(5).collect();
        assert_eq!(found, vector.times, "{row}");
        assert_eq!(cron(&vector.cron).count(vector.from, found[4], &zone(&vector.zone), vector.dst), 5, "{row}");
    }
}

#[test]
fn a_minutely_cron_keeps_going_when_the_clocks_go_back() {
    let found: Vec<Time> = times("0 * * * * *", "America/Los_Angeles", at("2021-11-07T07:59:59Z"), SKIP)
        .take_while(|time| *time <= at("2021-11-07T09:59:00Z"))
        .collect();
    assert_eq!(found.len(), 120);
    assert!(found.windows(2).all(|pair| pair[1].since(pair[0]).as_secs() == 60));
}

#[test]
fn a_time_in_the_spring_gap_is_reported_or_moved() {
    let (text, from, gap_end) = ("0 30 2 * * ?", "2022-03-26T12:00:00Z", at("2022-03-27T01:00:00Z"));
    let (nightly, zurich) = (cron(text), zone("Europe/Zurich"));
    let next = first(text, "Europe/Zurich", from, SKIP);
    assert_eq!(next, at("2022-03-28T00:30:00Z"));
    assert_eq!(nightly.next_skipped(at(from), next, &zurich, SKIP), Some(gap_end));
    assert_eq!(nightly.next_skipped(at(from), gap_end, &zurich, SKIP), Some(gap_end));
    assert_eq!(nightly.next_skipped(at(from), gap_end.just_before(), &zurich, SKIP), None);
    assert_eq!(nightly.next_skipped(gap_end, next, &zurich, SKIP), None);
    assert_eq!(nightly.next_skipped(at(from), next, &zurich, RUN), None);
    assert_eq!(cron("0 30 * * * *").next_skipped(at(from), next, &zurich, SKIP), None);
    assert_eq!(cron("0 30 3 * * *").next_skipped(at(from), next, &zurich, SKIP), None);

    assert_eq!(times(text, "Europe/Zurich", at(from), RUN).take(2).collect::<Vec<_>>(), [gap_end, next]);
    assert_eq!(nightly.mark(gap_end, &zurich, RUN), Some(DstMark::MovedOutOfGap));
    assert_eq!(nightly.mark(next, &zurich, RUN), None);
}

#[test]
fn a_repeated_time_runs_once_or_twice_and_is_marked() {
    let (from, berlin) = (at("2027-10-30T12:00:00Z"), zone("Europe/Berlin"));
    let marked = |dst| -> Vec<_> {
        let marks = |time| (berlin.show(time), cron("30 2 * * *").mark(time, &berlin, dst));
        times("30 2 * * *", "Europe/Berlin", from, dst).take(2).map(marks).collect()
    };
    let first = ("2027-10-31T02:30:00+02:00".to_owned(), Some(DstMark::FirstOfRepeat));
    assert_eq!(marked(SKIP), [first.clone(), ("2027-11-01T02:30:00+01:00".into(), None)]);
    let second = ("2027-10-31T02:30:00+01:00".to_owned(), Some(DstMark::SecondOfRepeat));
    assert_eq!(marked(Dst { repeat: Repeat::Twice, ..SKIP }), [first, second]);
}

#[test]
fn a_whole_skipped_day_is_a_gap_too() {
    assert_eq!(first("0 12 * * *", "Pacific/Apia", "2011-12-29T23:00:00Z", RUN), at("2011-12-30T10:00:00Z"));
    assert_eq!(first("0 12 * * *", "Pacific/Apia", "2011-12-29T23:00:00Z", SKIP), at("2011-12-30T22:00:00Z"));
}

#[test]
fn weekday_one_is_monday() {
    for text in ["0 7 * * 1-5", "0 7 * * MON-FRI", " 0\t7  * * monday-fri\r\n", "0 0 7 ? * 1-5"] {
        assert_eq!(first(text, "Asia/Taipei", "2026-05-08T00:00:00Z", SKIP), at("2026-05-10T23:00:00Z"), "{text}");
    }
}

#[test]
fn five_fields_take_either_day_field_and_six_take_both() {
    let march = |text| -> Vec<i8> {
        let found = times(text, "UTC", at("2024-02-29T12:00:00Z"), SKIP).map(|time| zone("UTC").local(time));
        found.take_while(|time| time.year() == 2024).map(|time| time.day()).collect()
    };
    assert_eq!(march("0 0 15-21 3 5"), [1, 8, 15, 16, 17, 18, 19, 20, 21, 22, 29]);
    assert_eq!(march("0 0 0 15-21 3 5"), [15]);
    assert_eq!(march("0 0 */2 3 5"), [1, 15, 29]);
    assert_eq!(march("0 0 0 31W 3 ?"), [29]);
    assert!(cron("0 0 15-21 3 5").caution().unwrap().cause.contains("and also on Friday"));
    assert!(cron("0 0 0 * * 5").caution().unwrap().cause.contains("Quartz"));
    assert!(cron("0 0 0 * * FRI#2").caution().is_none() && cron("0 0 * * 5").caution().is_none());
}

#[test]
fn rare_dates_are_found_and_searches_end() {
    assert_eq!(first("0 0 0 29 2 *", "UTC", "2027-01-01T00:00:00Z", SKIP), at("2028-02-29T00:00:00Z"));
    assert_eq!(first("0 0 0 29 2 SUN", "UTC", "2088-03-01T00:00:00Z", SKIP), at("2128-02-29T00:00:00Z"));
    assert_eq!(first("@daily", "UTC", "1969-12-30T23:59:59.500Z", SKIP), at("1969-12-31T00:00:00Z"));
    let berlin = zone("Europe/Berlin");
    assert_eq!(cron("0 30 2 ? 3 SUNL").next(at("2027-01-01T00:00:00Z"), &berlin, SKIP), None);
    assert_eq!(cron("* * * * * *").next(Time::MAX, &berlin, SKIP), None);
    assert!(cron("* * * * * *").next(Time::MIN, &berlin, SKIP).is_some());
}

#[test]
fn a_per_second_cron_is_counted_over_a_year() {
    let (from, until) = (at("2027-01-01T00:00:00Z"), at("2028-01-01T00:00:00Z"));
    assert_eq!(cron("* * * * * *").count(from, until, &zone("Europe/Berlin"), RUN), 365 * 86_400);
    assert_eq!(cron("* * * * * *").count(until, from, &zone("Europe/Berlin"), RUN), 0);
}

#[test]
fn a_bad_expression_is_refused_with_cause_and_fix() {
    for (text, says) in [
        ("", "0 fields"),
        ("* * * *", "4 fields"),
        ("0 0 0 * * ? 2027", "leave out the year"),
        ("* * * 31 FEB *", "never fires"),
        ("0 0 0 1 * MON#2", "never fires"),
        ("0 25 * * *", "hour 25 is outside 0-23"),
        ("0 0 0 * *", "day of month 0 is outside 1-31"),
        ("0 22-2 * * *", "22-23,0-2"),
        ("*/0 * * * *", "step"),
        ("1,,2 * * * *", "empty value"),
        ("? * * * *", "whole of a day field"),
        ("0 0 * * FRY", "\"FRY\" is not a valid weekday"),
        ("0 0 * * L", "FRIL"),
        ("0 0 * * MON#6", "#1 to #5"),
        ("0 0 L-31 * *", "L-30"),
        ("0 0 * é *", "not a valid month"),
        ("@dayly", "did you mean \"@daily\""),
        ("CRON_TZ=UTC 0 0 * * *", "zoneId"),
        (&"1,".repeat(600), "longer than"),
    ] {
        let error = Cron::parse(text).unwrap_err();
        assert!(error.cause.contains("cron") && error.fix.is_some() && error.to_string().contains(says), "{error}");
    }
}

#[test]
fn expressions_are_described_in_plain_words() {
    for (text, words) in [
        ("* * * * * *", "every second"),
        ("*/10 * * * * *", "every 10 seconds"),
        ("0 * * * * *", "every minute"),
        ("30 * * * * *", "at second 30 of every minute"),
        ("@hourly", "every hour"),
        ("0 */2 * * *", "every 2 hours"),
        ("15 * * * *", "at minute 15 of every hour"),
        ("*/25 * * * *", "at minutes 0, 25 and 50 of every hour"),
        ("*/15 9-17 * * 1-5", "every 15 minutes of hours 9 to 17 on Monday to Friday"),
        ("0 0,12 * * *", "at 00:00 and 12:00 every day"),
        ("0 9 * * 6,0", "at 09:00 on Saturday and Sunday"),
        ("@yearly", "at 00:00 on day 1 of January"),
        ("5 0 18 1,L * ?", "at 18:00:05 on day 1 and the last day of the month"),
        ("0 0 9 ? * TUE#2", "at 09:00 on the second Tuesday of the month"),
        ("0 0 0 13 * FRI", "at 00:00 on day 13 of the month, but only on Friday"),
        ("0 0 13 * FRI", "at 00:00 on day 13 of the month and also on Friday"),
        ("0 0 1-31 6-8 FRI", "at 00:00 on every day of June to August"),
    ] {
        assert_eq!(cron(text).describe(), words);
    }
}

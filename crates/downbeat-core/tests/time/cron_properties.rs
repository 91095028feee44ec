use std::time::Duration;

use downbeat_core::Time;
use downbeat_core::cron::{Cron, Dst, Gap, Repeat};
use downbeat_core::zone::Zone;
use rand::prelude::*;

use crate::{at, zone};

const DAY: u64 = 86_400_000;

/// Each zone with the eve of one change of its clocks.
const CHANGES: [(&str, &str); 8] = [
    ("Europe/Berlin", "2027-03-27T20:00:00Z"),
    ("Europe/Berlin", "2027-10-30T20:00:00Z"),
    ("Australia/Lord_Howe", "2027-04-03T10:00:00Z"),
    ("Australia/Lord_Howe", "2027-10-02T10:00:00Z"),
    ("America/Havana", "2027-03-14T00:00:00Z"),
    ("America/Santiago", "2027-04-03T22:00:00Z"),
    ("Antarctica/Troll", "2027-10-30T20:00:00Z"),
    ("UTC", "2027-12-31T20:00:00Z"),
];

fn field(rng: &mut StdRng, min: u32, max: u32) -> String {
    let (a, b) = (rng.random_range(min..=max), rng.random_range(min..=max));
    let (low, high, step) = (a.min(b), a.max(b), rng.random_range(2..=max / 2));
    match rng.random_range(0..6) {
        0 => a.to_string(),
        1 => format!("{a},{b}"),
        2 => format!("{low}-{high}"),
        3 => format!("{low}-{high}/{step}"),
        4 => format!("*/{step}"),
        _ => "*".into(),
    }
}

/// A daily expression that is busy in the small hours, a zone about to change its clocks, and a start near that.
fn near_a_change(rng: &mut StdRng) -> (Cron, Zone, Dst, Time) {
    let hours = if rng.random() { field(rng, 0, 4) } else { field(rng, 0, 23) };
    let cron = Cron::parse(&format!("{} {} {hours} * * *", rng.random_range(0..2) * 30, field(rng, 0, 59))).unwrap();
    let (name, eve) = CHANGES.choose(rng).unwrap();
    let gap = *[Gap::Skip, Gap::Run].choose(rng).unwrap();
    let repeat = *[Repeat::Once, Repeat::Twice].choose(rng).unwrap();
    (cron, zone(name), Dst { gap, repeat }, at(eve) + Duration::from_millis(rng.random_range(0..DAY / 3)))
}

#[test]
fn next_is_strictly_later_and_the_same_from_anywhere_before_it() {
    let mut rng = StdRng::seed_from_u64(1);
    for _ in 0..1000 {
        let (cron, zone, dst, mut from) = near_a_change(&mut rng);
        for _ in 0..8 {
            let next = cron.next(from, &zone, dst).unwrap();
            assert!(next > from, "{cron:?} {zone} {dst:?} {from}");
            let between = Time::from_millis(rng.random_range(from.millis()..next.millis()));
            for start in [between, next.just_before()] {
                assert_eq!(cron.next(start, &zone, dst), Some(next), "{cron:?} {zone} {dst:?} {start}");
            }
            from = next;
        }
    }
}

#[test]
fn count_equals_iteration() {
    let mut rng = StdRng::seed_from_u64(2);
    for _ in 0..600 {
        let (cron, zone, dst, from) = near_a_change(&mut rng);
        let until = from + Duration::from_millis(rng.random_range(0..DAY * 3 / 2));
        let times = std::iter::successors(Some(from), |time| cron.next(*time, &zone, dst)).skip(1);
        let visited = times.take_while(|time| *time <= until).count() as u64;
        assert_eq!(cron.count(from, until, &zone, dst), visited, "{cron:?} {zone} {dst:?} {from} {until}");
    }
}

#[test]
fn croner_agrees_in_utc() {
    let mut rng = StdRng::seed_from_u64(3);
    let mut compared = 0;
    for _ in 0..1500 {
        let six = rng.random();
        // Steps in the day fields are left to the vectors: croner follows neither dialect there.
        let day = ["*", "*", "L", "15W", "1W", "1,31", "8-14", "29"].choose(&mut rng).unwrap();
        let weekday = ["*", "*", "0", "7", "MON-FRI", "2,6", "5L", "1#2", "3#5"].choose(&mut rng).unwrap();
        let second = if six { field(&mut rng, 0, 59) } else { String::new() };
        let (minute, hour, month) = (field(&mut rng, 0, 59), field(&mut rng, 0, 23), field(&mut rng, 1, 12));
        let text = format!("{second} {minute} {hour} {day} {month} {weekday}");
        let cron = match Cron::parse(&text) {
            Err(error) if error.cause.contains("never fires") => continue,
            parsed => parsed.unwrap(),
        };
        let theirs = croner::parser::CronParser::builder().dom_and_dow(six).build().parse(text.trim()).unwrap();
        let from = chrono::DateTime::from_timestamp(rng.random_range(1_600_000_000..4_500_000_000), 0).unwrap();
        let expected = Time::from_millis(theirs.find_next_occurrence(&from, false).unwrap().timestamp_millis());
        let from = Time::from_millis(from.timestamp_millis());
        assert_eq!(cron.next(from, &Zone::utc(), Dst::default()), Some(expected), "{text} from {from}");
        assert_eq!(cron.count(from, expected, &Zone::utc(), Dst::default()), 1, "{text} from {from}");
        compared += 1;
    }
    assert!(compared > 1000);
}

#[test]
fn any_text_is_either_refused_or_usable() {
    let pieces = ["*", "*", "?", "L", "W", "#", "-", "/", ",", "0", "1", "5", "7", "31", "99999999999", "SUN", "é"];
    let mut rng = StdRng::seed_from_u64(4);
    let mut accepted = 0;
    for _ in 0..5000 {
        let mut fields = vec!["*".to_owned(); rng.random_range(5..=6)];
        *fields.choose_mut(&mut rng).unwrap() =
            (0..rng.random_range(1..5)).map(|_| *pieces.choose(&mut rng).unwrap()).collect();
        match Cron::parse(&fields.join(" ")) {
            Ok(cron) => {
                assert!(cron.next(Time::EPOCH, &Zone::utc(), Dst::default()).is_some(), "{cron:?}");
                assert!(!cron.describe().is_empty());
                accepted += 1;
            }
            Err(error) => assert!(error.fix.is_some(), "{error}"),
        }
    }
    assert!(accepted > 300);
}

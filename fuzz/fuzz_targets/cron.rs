//! Whatever parses as a cron gives a next time that is later, is found from just before it, and is counted once.

#![no_main]

use downbeat_core::Time;
use downbeat_core::cron::{Cron, Dst, Gap, Repeat};
use downbeat_core::zone::Zone;

const ZONES: [&str; 5] = ["UTC", "Europe/Berlin", "Australia/Lord_Howe", "Pacific/Apia", "Africa/Casablanca"];

libfuzzer_sys::fuzz_target!(|input: (i32, u8, bool, bool, &str)| {
    let (seconds, zone, runs_gap, repeats, text) = input;
    let _ = Zone::parse(text);
    let Ok(cron) = Cron::parse(text) else { return };
    assert!(!cron.describe().is_empty());

    let zone = Zone::parse(ZONES[usize::from(zone) % ZONES.len()]).unwrap();
    let gap = if runs_gap { Gap::Run } else { Gap::Skip };
    let dst = Dst { gap, repeat: if repeats { Repeat::Twice } else { Repeat::Once } };
    let after = Time::from_millis(i64::from(seconds) * 2500);
    let Some(next) = cron.next(after, &zone, dst) else { return };
    assert!(next > after);
    assert_eq!(cron.next(next.just_before(), &zone, dst), Some(next));
    assert_eq!(cron.count(after, next, &zone, dst), 1);
});

//! Whatever parses as a duration prints as itself, and `elapsed` undoes `nth`.

#![no_main]

use downbeat_core::Time;
use downbeat_core::period::Period;

libfuzzer_sys::fuzz_target!(|input: (i64, u16, &str)| {
    let (anchor, n, text) = input;
    let Ok(period) = text.parse::<Period>() else { return };
    assert_eq!(period.to_string().parse(), Ok(period.clone()));

    let anchor = Time::from_millis(anchor);
    let slot = period.nth(anchor, n.into());
    if slot < Time::MAX {
        assert_eq!(period.elapsed(anchor, slot), u64::from(n));
    }
});

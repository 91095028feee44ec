//! Any text is either refused with a place, or gives definitions that read the same from their stored forms.

#![no_main]

use downbeat_core::calendar::Calendar;
use downbeat_core::definition::{load, read};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let parsed = match read(text) {
        Ok(parsed) => parsed,
        Err(errors) => return assert!(errors.iter().all(|error| error.position.is_some())),
    };
    for definition in parsed.definitions {
        assert!(!definition.source.contains('\0') && !definition.schedule.name.contains('\0'));
        assert_eq!(read(&definition.source).unwrap().definitions[0].json, definition.json);
        let loaded = load(&definition.json).unwrap();
        assert_eq!((loaded.name, loaded.target), (definition.schedule.name, definition.schedule.target));
    }
    for calendar in parsed.calendars {
        assert_eq!(Calendar::from_json(calendar.json()), Ok(calendar));
    }
});

//! Times on a page: written in UTC, with a pattern from which the script rewrites them in the viewer's zone.

use std::fmt;
use std::ops::RangeInclusive;
use std::time::Duration;

use askama::filters::HtmlSafe;
use downbeat_core::zone::Zone;
use downbeat_core::{Invalid, Time};

use super::words;

/// The same format for `strftime` and for the script.
#[derive(Clone, Copy)]
pub struct Format {
    server: &'static str,
    pub script: &'static str,
}

impl Format {
    pub const MINUTE: Format = Format { server: "%H:%M", script: "hour:minute" };
    pub const SECOND: Format = Format { server: "%H:%M:%S", script: "hour:minute:second" };
    const DAY: Format = Format { server: "%a %-d %b %H:%M:%S", script: "weekday day month hour:minute:second" };
    const YEAR: Format = Format { server: "%-d %b %Y %H:%M:%S", script: "day month year hour:minute:second" };

    fn for_date(time: Time, now: Time) -> Format {
        let year = |time| Zone::utc().local(time).year();
        if year(time) == year(now) { Format::DAY } else { Format::YEAR }
    }

    pub fn show(self, time: Time, zone: &Zone) -> String {
        zone.local(time).strftime(self.server).to_string()
    }
}

/// The moment at which a page is made.
#[derive(Clone, Copy)]
pub struct Clock(pub Time);

/// A `<time>` element. It holds nothing that a user wrote.
pub struct Element(String);

impl HtmlSafe for Element {}

impl fmt::Display for Element {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl Clock {
    pub fn date(&self, &time: &Time) -> Element {
        let format = Format::for_date(time, self.0);
        let (pattern, text) = (format.script, format.show(time, &Zone::utc()));
        Element(format!(r#"<time datetime="{time}" title="{time}" data-local="{pattern}">{text}</time>"#))
    }

    pub fn relative(&self, &time: &Time) -> Element {
        Element(format!(r#"<time datetime="{time}" title="{time}">{}</time>"#, self.in_words(&time)))
    }

    pub fn in_words(&self, time: &Time) -> String {
        words::relative(*time, self.0)
    }

    pub fn in_zone(&self, time: &Time, zone: &Zone) -> String {
        Format::for_date(*time, self.0).show(*time, zone)
    }
}

/// The minute that a `datetime-local` field gives, in the zone that its form names.
pub fn minute(field: &str, value: &str, zone: &str) -> Result<RangeInclusive<Time>, Invalid> {
    let zone = if zone.is_empty() { Zone::utc() } else { Zone::parse(zone)? };
    let start = zone.instant(value).map_err(|invalid| invalid.within(field))?;
    Ok(start..=(start + Duration::from_secs(60)).just_before())
}

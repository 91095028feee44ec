//! Named sets of dates and ranges on which schedules do not run.

use jiff::civil::Date;
use serde_json::Value;

use crate::fields::{self, Fields, Report, quoted};
use crate::zone::Zone;
use crate::{Invalid, Time};

pub(crate) const KEYS: [&str; 5] = ["name", "description", "zone", "dates", "ranges"];
pub(crate) const RANGE_KEYS: [&str; 2] = ["from", "to"];

#[derive(Clone, Debug, PartialEq)]
pub struct Calendar {
    pub name: String,
    zone: Option<Zone>,
    /// Sorted.
    dates: Vec<Date>,
    /// Inclusive at both ends.
    ranges: Vec<(Bound, Bound)>,
    json: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Bound {
    Date(Date),
    Instant(Time),
}

impl Calendar {
    /// Reads `{"calendar": {...}}`, as [`Calendar::json`] gives it.
    pub fn from_json(json: &str) -> Result<Calendar, Invalid> {
        let value = serde_json::from_str(json).map_err(|error| Invalid::new(format!("invalid JSON: {error}")))?;
        let mut report = Report::default();
        let calendar = Calendar::read(&value, &mut report);
        report.finish(calendar)
    }

    /// Stands in for one that can no longer be read. A slot that is skipped can be run later, but a run cannot be undone.
    pub fn damaged(name: &str) -> Calendar {
        let description = "It is damaged in the store, and excludes every day until it is applied again.";
        Calendar {
            name: name.into(),
            zone: None,
            dates: Vec::new(),
            ranges: vec![(Bound::Date(Date::MIN), Bound::Date(Date::MAX))],
            json: serde_json::json!({"calendar": {"name": name, "description": description}}).to_string(),
        }
    }

    pub(crate) fn read(value: &Value, report: &mut Report) -> Option<Calendar> {
        let outer = Fields::closed(value, &["calendar", "$schema"], report)?;
        report.within("calendar", |report| {
            let fields = Fields::closed(outer.get("calendar").unwrap_or(&Value::Null), &KEYS, report)?;
            let name = fields.required("name", report, fields::name);
            fields.optional("description", report, fields::text);
            let zone = fields.optional("zone", report, |zone| Zone::parse(fields::text(zone)?));
            let dates = fields.nested("dates", report, |dates, report| {
                report.items(dates, |item, report| report.keep(fields::text(item).and_then(date)))
            });
            let ranges = fields.nested("ranges", report, |ranges, report| {
                report.items(ranges, |item, report| range(item, zone.as_ref(), report))
            });
            let mut dates = dates.unwrap_or_default();
            dates.sort_unstable();
            Some(Calendar {
                name: name?.into(),
                zone,
                dates,
                ranges: ranges.unwrap_or_default(),
                json: value.to_string(),
            })
        })
    }

    /// Its definition, as compact JSON.
    pub fn json(&self) -> &str {
        &self.json
    }

    /// Dates are read in the calendar's own zone if it has one, otherwise in `fallback_zone`.
    pub fn excludes(&self, slot: Time, fallback_zone: &Zone) -> bool {
        let date = self.zone.as_ref().unwrap_or(fallback_zone).local(slot).date();
        let compared_to = |bound: &Bound| match bound {
            Bound::Date(bound) => date.cmp(bound),
            Bound::Instant(bound) => slot.cmp(bound),
        };
        self.dates.binary_search(&date).is_ok()
            || self.ranges.iter().any(|(from, to)| compared_to(from).is_ge() && compared_to(to).is_le())
    }
}

fn date(text: &str) -> Result<Date, Invalid> {
    // jiff would also take a date with a time, and drop the time.
    text.trim().parse().ok().filter(|_| !text.trim().contains([':', 'T', 't', ' '])).ok_or_else(|| {
        Invalid::new(format!("{} is not a date", quoted(text))).fix("write year, month and day, such as 2027-12-25")
    })
}

fn bound(value: &Value) -> Result<Bound, Invalid> {
    let text = fields::text(value)?;
    if text.contains(':') { text.parse().map(Bound::Instant) } else { date(text).map(Bound::Date) }
}

fn range(value: &Value, zone: Option<&Zone>, report: &mut Report) -> Option<(Bound, Bound)> {
    let fields = Fields::closed(value, &RANGE_KEYS, report)?;
    let (from, to) = fields.required("from", report, bound).zip(fields.required("to", report, bound))?;
    let day = |bound| match bound {
        Bound::Date(date) => date,
        Bound::Instant(time) => zone.unwrap_or(&Zone::utc()).local(time).date(),
    };
    let backwards = match (from, to) {
        (Bound::Instant(from), Bound::Instant(to)) => to < from,
        _ => day(to) < day(from),
    };
    if backwards {
        report.refuse("to", "the range ends before it starts", "swap from and to");
    }
    Some((from, to))
}

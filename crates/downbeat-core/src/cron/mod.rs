//! Cron expressions: Unix's with five fields, Spring's with six.
//!
//! [`wall`] finds times on a wall clock that never jumps. This module walks a zone's stretches of constant offset,
//! asks for the wall times in each, and applies [`Dst`] where two stretches meet.

mod clock;
mod days;
mod describe;
mod field;
mod parse;
mod wall;

use std::fmt;
use std::ops::Range;
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::fields::choice;
use crate::shared::SharedByText;
use crate::zone::{Stretch, Zone};
use crate::{Invalid, Time};
use wall::Pattern;

/// How far a search looks. The rarest date, 29 February on a given weekday, comes within 40 years.
const HORIZON_SECONDS: i64 = 100 * 366 * 86_400;

static CRONS: SharedByText<Expression> = SharedByText::new();

/// What happens to a local time that a change of the clocks leaves out or shows twice.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Dst {
    pub gap: Gap,
    pub repeat: Repeat,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "camelCase")]
pub enum Gap {
    #[default]
    Skip,
    /// Once, at the end of the gap, however many times it swallowed.
    Run,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "camelCase")]
pub enum Repeat {
    /// The first time only, unless the hour field starts with `*`.
    #[default]
    Once,
    Twice,
}

/// How a change of the clocks touched one firing. Displays as a note for a preview.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "camelCase")]
pub enum DstMark {
    MovedOutOfGap,
    FirstOfRepeat,
    SecondOfRepeat,
}

#[derive(Clone)]
pub struct Cron(Arc<Expression>);

struct Expression {
    text: Box<str>,
    pattern: Pattern,
    /// The hour field starts with `*`: the user means an interval more than a time of day.
    around_the_clock: bool,
    caution: Option<Box<Invalid>>,
}

impl Cron {
    pub fn parse(text: &str) -> Result<Cron, Invalid> {
        CRONS.get(text, || parse::expression(text)).map(Cron)
    }

    /// The expression as written, with single spaces between its fields.
    pub fn text(&self) -> &str {
        &self.0.text
    }

    /// In plain words, such as `at 09:00 on Monday to Friday`.
    pub fn describe(&self) -> String {
        describe::pattern(&self.0.pattern)
    }

    /// A warning, where the expression is valid but other schedulers read it differently.
    pub fn caution(&self) -> Option<&Invalid> {
        self.0.caution.as_deref()
    }

    /// The first firing strictly later than `after`.
    pub fn next(&self, after: Time, zone: &Zone, dst: Dst) -> Option<Time> {
        let from = second_of(after) + 1;
        let seconds = from..(from + HORIZON_SECONDS).min(second_of(Time::MAX) + 1);
        let second = stretches(zone, seconds).find_map(|(stretch, part)| {
            if self.runs_for_gap(stretch, &part, dst) {
                return Some(stretch.start);
            }
            Some(self.0.pattern.first(self.wall_times(stretch, &part, dst))? - stretch.offset)
        })?;
        Some(Time::from_millis(second * 1000))
    }

    /// The end, in `(after, until]`, of the first gap that swallowed a time which [`Gap::Skip`] then left out.
    pub fn next_skipped(&self, after: Time, until: Time, zone: &Zone, dst: Dst) -> Option<Time> {
        if dst.gap == Gap::Run || self.0.around_the_clock {
            return None;
        }
        stretches(zone, second_of(after) + 1..second_of(until) + 1)
            .find(|(stretch, part)| part.start == stretch.start && self.lost_a_time(*stretch))
            .map(|(stretch, _)| Time::from_millis(stretch.start * 1000))
    }

    /// The number of firings in `(after, until]`. Its cost grows with the months in between, not with the firings.
    pub fn count(&self, after: Time, until: Time, zone: &Zone, dst: Dst) -> u64 {
        let count = |(stretch, part): (Stretch, Range<i64>)| {
            // A time moved to the end of a gap is one firing with any that is due there anyway.
            let moved = self.runs_for_gap(stretch, &part, dst);
            let rest = part.start + i64::from(moved)..part.end;
            u64::from(moved) + self.0.pattern.count(self.wall_times(stretch, &rest, dst))
        };
        stretches(zone, second_of(after) + 1..second_of(until) + 1).map(count).sum()
    }

    /// What a preview should say about the firing at `time`, if a change of the clocks touched it.
    pub fn mark(&self, time: Time, zone: &Zone, dst: Dst) -> Option<DstMark> {
        let second = second_of(time);
        let stretch = zone.stretch_at(second);
        let wall = second + stretch.offset;
        if self.runs_for_gap(stretch, &(second..second + 1), dst) && self.0.pattern.first(wall..wall + 1).is_none() {
            Some(DstMark::MovedOutOfGap)
        } else if wall < stretch.start + stretch.offset_before {
            Some(DstMark::SecondOfRepeat)
        } else {
            (wall >= stretch.end + zone.stretch_at(stretch.end).offset).then_some(DstMark::FirstOfRepeat)
        }
    }

    /// Whether the clocks jumped over one of its times as `stretch` began.
    fn lost_a_time(&self, stretch: Stretch) -> bool {
        self.0.pattern.first(stretch.start + stretch.offset_before..stretch.start + stretch.offset).is_some()
    }

    fn runs_for_gap(&self, stretch: Stretch, part: &Range<i64>, dst: Dst) -> bool {
        dst.gap == Gap::Run && part.start == stretch.start && self.lost_a_time(stretch)
    }

    /// The wall times that may fire in `part` of a stretch: all, or only those that the clock has not shown before.
    fn wall_times(&self, stretch: Stretch, part: &Range<i64>, dst: Dst) -> Range<i64> {
        let mut start = part.start + stretch.offset;
        if dst.repeat == Repeat::Once && !self.0.around_the_clock {
            start = start.max(stretch.start + stretch.offset_before);
        }
        start..part.end + stretch.offset
    }
}

fn second_of(time: Time) -> i64 {
    time.millis().div_euclid(1000)
}

/// The stretches that `seconds` touches, each with the part of `seconds` that lies in it.
fn stretches(zone: &Zone, mut seconds: Range<i64>) -> impl Iterator<Item = (Stretch, Range<i64>)> {
    std::iter::from_fn(move || {
        let stretch = (!seconds.is_empty()).then(|| zone.stretch_at(seconds.start))?;
        let part = seconds.start..stretch.end.min(seconds.end);
        seconds.start = part.end;
        Some((stretch, part))
    })
}

impl PartialEq for Cron {
    fn eq(&self, other: &Cron) -> bool {
        self.text() == other.text()
    }
}

impl fmt::Debug for Cron {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "Cron({:?})", self.text())
    }
}

impl FromStr for Gap {
    type Err = Invalid;
    fn from_str(text: &str) -> Result<Gap, Invalid> {
        choice("gap rule", text, &[("skip", Gap::Skip), ("run", Gap::Run)])
    }
}

impl FromStr for Repeat {
    type Err = Invalid;
    fn from_str(text: &str) -> Result<Repeat, Invalid> {
        choice("repeat rule", text, &[("once", Repeat::Once), ("twice", Repeat::Twice)])
    }
}

impl fmt::Display for DstMark {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            DstMark::MovedOutOfGap => "moved here because the clocks skip its local time",
            DstMark::FirstOfRepeat => "the first time that the clocks show this local time",
            DstMark::SecondOfRepeat => "the second time that the clocks show this local time",
        })
    }
}

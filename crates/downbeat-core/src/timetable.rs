//! The slots of a whole schedule: all its timers as one sequence, inside its bounds. Firing and preview both ask here.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::Time;
use crate::calendar::Calendar;
use crate::run::Cause;
use crate::schedule::{Schedule, Timer};
use crate::time::millis;

/// Slots of several timers are counted one by one, so a long span is counted in pieces of this many.
const MOST_COUNTED_SINGLY: u64 = 200_000;
pub const GAP_REASON: &str = "the local time does not exist: the clocks went forward";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Slot {
    pub at: Time,
    /// The first of the schedule's timers that gives it.
    pub timer: usize,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct PreviewedSlot {
    pub slot: Time,
    /// With jitter. Nothing if the slot will be skipped.
    pub starts_at: Option<Time>,
    /// Why it will be skipped.
    pub skipped: Option<String>,
}

#[derive(Clone, Copy)]
pub struct Timetable<'a> {
    pub schedule: &'a Schedule,
    /// What `every` counts from.
    pub anchor: Time,
}

impl Timetable<'_> {
    /// The first slot strictly after `after`.
    pub fn next(&self, after: Time) -> Option<Slot> {
        let (after, until) = self.bounded(after, Time::MAX);
        let of_timer = |(timer, kind): (usize, &Timer)| {
            let at = match kind {
                Timer::Cron(cron, zone) => cron.next(after, zone, self.schedule.policies.dst)?,
                Timer::Every(period) => {
                    period.nth(self.anchor, period.elapsed(self.anchor, after.max(self.anchor)) + 1)
                }
                Timer::At(at) => *at,
            };
            (after < at && at <= until && at < Time::MAX).then_some(Slot { at, timer })
        };
        self.schedule.timers.iter().enumerate().filter_map(of_timer).min()
    }

    /// The first slot in `(after, until]`.
    pub fn first(&self, after: Time, until: Time) -> Option<Slot> {
        self.next(after).filter(|slot| slot.at <= until)
    }

    /// The last slot in `(after, until]`, by bisection.
    pub fn last(&self, after: Time, mut until: Time) -> Option<Slot> {
        let mut found = self.first(after, until)?;
        while let Some(following) = self.first(found.at, until) {
            let middle = following.at + until.since(following.at) / 2;
            found = self.first(middle, until).unwrap_or_else(|| {
                until = middle;
                following
            });
        }
        Some(found)
    }

    /// How many slots lie in `(after, through]`, and `through`, which falls short of `until` only if counting is slow.
    pub fn count(&self, after: Time, until: Time) -> (u64, Time) {
        let (from, to) = self.bounded(after, until);
        let count = match &*self.schedule.timers {
            _ if from >= to => 0,
            [Timer::Cron(cron, zone)] => cron.count(from, to, zone, self.schedule.policies.dst),
            [Timer::Every(period)] => {
                let elapsed = |time: Time| period.elapsed(self.anchor, time.max(self.anchor));
                elapsed(to) - elapsed(from)
            }
            _ => {
                let (mut count, mut reached) = (0, from);
                while let Some(slot) = self.first(reached, to) {
                    if count == MOST_COUNTED_SINGLY {
                        return (count, reached);
                    }
                    count += 1;
                    reached = slot.at;
                }
                count
            }
        };
        (count, until)
    }

    /// The end of the first daylight-saving gap in `(after, until]` that swallowed a slot.
    pub fn first_gap(&self, after: Time, until: Time) -> Option<Time> {
        let (after, until) = self.bounded(after, until);
        let of_timer = |timer: &Timer| match timer {
            Timer::Cron(cron, zone) if after < until => {
                cron.next_skipped(after, until, zone, self.schedule.policies.dst)
            }
            _ => None,
        };
        self.schedule.timers.iter().filter_map(of_timer).min()
    }

    pub fn cause(&self, slot: Slot) -> Cause {
        match self.schedule.timers[slot.timer] {
            Timer::Cron(..) => Cause::Cron,
            Timer::Every(_) => Cause::Every,
            Timer::At(_) => Cause::At,
        }
    }

    /// Why a calendar rules out a run at `at`. `timer` is the one that gave it, if any did.
    pub fn exclusion(&self, at: Time, timer: Option<usize>, calendars: &[Calendar]) -> Option<String> {
        let policies = &self.schedule.policies;
        let zone = match timer.and_then(|timer| self.schedule.timers.get(timer)) {
            Some(Timer::Cron(_, zone)) => zone,
            _ => &policies.zone,
        };
        let mut named = calendars.iter().filter(|calendar| policies.exclude.contains(&calendar.name));
        named
            .find(|calendar| calendar.excludes(at, zone))
            .map(|found| format!("excluded by the calendar {:?}", found.name))
    }

    /// The slot with its jitter: always the same for a name and a slot, before the next slot and inside the bounds.
    pub fn start_time(&self, slot: Time) -> Time {
        let Some(jitter) = self.schedule.policies.jitter else { return slot };
        let latest = self.next(slot).map(|next| next.at.just_before()).or(self.schedule.end).unwrap_or(Time::MAX);
        let choices = millis(jitter.min(latest.since(slot))).unsigned_abs() + 1;
        let noise = xxh3_64_with_seed(self.schedule.name.as_bytes(), slot.millis().unsigned_abs());
        slot + Duration::from_millis(noise % choices)
    }

    /// The next `count` slots after `from`, with those that will be skipped.
    pub fn preview(&self, from: Time, count: usize, calendars: &[Calendar]) -> Vec<PreviewedSlot> {
        let (mut slots, mut after) = (Vec::new(), from);
        while let Some(slot) = self.next(after).filter(|_| slots.len() < count) {
            while let Some(gap) = self.first_gap(after, slot.at) {
                slots.push(PreviewedSlot { slot: gap, starts_at: None, skipped: Some(GAP_REASON.into()) });
                after = gap;
            }
            let skipped = self.exclusion(slot.at, Some(slot.timer), calendars);
            let starts_at = skipped.is_none().then(|| self.start_time(slot.at));
            slots.push(PreviewedSlot { slot: slot.at, starts_at, skipped });
            after = slot.at;
        }
        slots.truncate(count);
        slots
    }

    fn bounded(&self, after: Time, until: Time) -> (Time, Time) {
        let Schedule { start, end, .. } = self.schedule;
        (start.map_or(after, |start| after.max(start.just_before())), end.map_or(until, |end| until.min(end)))
    }
}

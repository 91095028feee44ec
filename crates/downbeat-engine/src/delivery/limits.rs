//! How many calls one destination may have out, and how often one may go. Times are monotonic.
//!
//! Some places are kept for schedules with no call out. Under a `concurrency` from `--limits` they are part of it.
//! Under a default they come on top, and when every place is stuck such schedules may overflow, at a slow pace.

use std::time::Duration;

use crate::settings::Limit;

/// Timers are coarser than a fast rate's interval, so a destination may make up for this much lost time.
const RATE_SLACK: Duration = Duration::from_millis(5);
/// One place is kept for each so many.
const PLACES_FOR_ONE_KEPT: usize = 8;
/// A call that is over within this is prompt. A full destination that has sent nothing for this long is stuck.
pub const PROMPT: Duration = Duration::from_millis(100);
/// With overflow, a destination has at most this many times its concurrency out.
const MOST_OVERFLOW: usize = 16;

/// How strong a schedule's claim to the next place is. An earlier one goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Priority {
    /// It has no call out and no backlog, and has just had a prompt answer.
    Prompt,
    /// It has no call out.
    Idle,
    Busy,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    Regular,
    Overflow,
}

pub struct Limits {
    concurrency: usize,
    /// The operator set `concurrency` for this destination, so it is never exceeded.
    is_strict: bool,
    interval: Option<Duration>,
    next_allowed: Duration,
    stuck_at: Duration,
}

impl Limits {
    pub fn new(limit: Limit, default_concurrency: usize) -> Limits {
        Limits {
            concurrency: limit.concurrency.map_or(default_concurrency, usize::from),
            is_strict: limit.concurrency.is_some(),
            interval: limit.rate.and_then(|rate| Duration::try_from_secs_f64(rate.recip()).ok()),
            next_allowed: Duration::ZERO,
            stuck_at: Duration::ZERO,
        }
    }

    pub fn concurrency(&self) -> usize {
        self.concurrency
    }

    /// `is_shared` says that several schedules use the destination. One that is alone may have all of a strict limit.
    pub fn place_for(&self, priority: Priority, out: usize, is_shared: bool, now: Duration) -> Option<Place> {
        let (limit, spare) = (self.concurrency, self.concurrency / PLACES_FOR_ONE_KEPT);
        let regular = match (priority, self.is_strict) {
            (Priority::Busy, true) if is_shared => limit - spare,
            (Priority::Busy, _) | (_, true) => limit,
            (_, false) => limit.saturating_add(spare),
        };
        let may_overflow = priority != Priority::Busy && !self.is_strict && spare > 0 && self.stuck_at <= now;
        match out {
            _ if now < self.next_allowed => None,
            out if out < regular => Some(Place::Regular),
            out if may_overflow && out / MOST_OVERFLOW < limit => Some(Place::Overflow),
            _ => None,
        }
    }

    pub fn note_sent(&mut self, priority: Priority, place: Place, now: Duration) {
        // Prompt schedules overflow all together, and others one at a time.
        if (priority, place) != (Priority::Prompt, Place::Overflow) {
            self.stuck_at = now + PROMPT;
        }
        if let Some(interval) = self.interval {
            self.next_allowed = self.next_allowed.max(now.saturating_sub(RATE_SLACK)).saturating_add(interval);
        }
    }

    /// An overflow call that was prompt leaves its place to another at once.
    pub fn note_prompt(&mut self, place: Place, now: Duration) {
        if place == Place::Overflow {
            self.stuck_at = now;
        }
    }

    /// How long until time alone may let another call go.
    pub fn next_change(&self, now: Duration) -> Duration {
        let waits = [self.next_allowed, self.stuck_at].into_iter().filter(|&at| at > now);
        waits.min().map_or(Duration::MAX, |at| at - now)
    }

    pub fn is_rate_limited(&self, now: Duration) -> bool {
        now < self.next_allowed
    }
}

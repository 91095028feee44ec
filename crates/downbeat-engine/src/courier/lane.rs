//! One target's queues, and the limits that it is spared by.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use downbeat_core::Time;
use downbeat_core::schedule::Schedule;
use parking_lot::RwLock;
use rustc_hash::FxHashSet;

use super::breaker::Breaker;
use super::parcel::{Class, Stub};
use crate::settings::Settings;
use crate::targets::Destination;

/// Where runs end without troubling their target's limits: those past their deadline, or not to be sent any more.
pub const ENDINGS_LANE: &str = "";
/// Timers are coarser than a fast rate's interval, so a lane may make up for this much lost time.
const RATE_SLACK: Duration = Duration::from_millis(5);
/// A call that has been out this long is no longer waited for by the breaker, or one slow probe would close the lane.
const SLOW_AFTER: Duration = Duration::from_secs(5);

pub struct Lane {
    pub queues: [VecDeque<Stub>; Class::COUNT],
    pub breaker: Breaker,
    pub out: usize,
    pub replays_out: usize,
    /// Runs that have yet to start, queued or not.
    pub pending: usize,
    /// No queued run's deadline is sooner.
    pub first_deadline: Time,
    concurrency: usize,
    interval: Option<Duration>,
    next_allowed: Duration,
    last_sent: Duration,
    /// How many of the attempts that are out count as slow.
    slow: usize,
}

impl Lane {
    pub fn new(name: &str, settings: &Settings) -> Lane {
        let limit = settings.limits.get(name).copied().unwrap_or_default();
        Lane {
            queues: Default::default(),
            breaker: Breaker::default(),
            out: 0,
            replays_out: 0,
            pending: 0,
            first_deadline: Time::MAX,
            concurrency: limit
                .concurrency
                .map_or_else(|| Destination::default_concurrency(name, settings), usize::from),
            interval: limit.rate.and_then(|rate| Duration::try_from_secs_f64(rate.recip()).ok()),
            next_allowed: Duration::ZERO,
            last_sent: Duration::ZERO,
            slow: 0,
        }
    }

    pub fn has_queued(&self) -> bool {
        self.queues.iter().any(|queue| !queue.is_empty())
    }

    pub fn is_unused(&self, now: Duration) -> bool {
        !self.has_queued() && self.out == 0 && self.pending == 0 && self.next_allowed <= now
    }

    /// The next run that the limits allow. Replays get half the lane at most, so a live run always finds room.
    pub fn next(&mut self, now: Duration) -> Option<Stub> {
        self.slow = if now >= self.last_sent + SLOW_AFTER { self.out } else { self.slow.min(self.out) };
        let is_full = self.out >= self.concurrency || self.out - self.slow >= self.breaker.allowance(now);
        if is_full || now < self.next_allowed {
            return None;
        }
        let classes =
            if self.replays_out < self.concurrency.div_ceil(2) { Class::COUNT } else { Class::Replay as usize };
        self.queues[..classes].iter_mut().find_map(VecDeque::pop_front)
    }

    pub fn note_sent(&mut self, class: Class, now: Duration) {
        self.out += 1;
        self.last_sent = now;
        self.replays_out += usize::from(class == Class::Replay);
        if let Some(interval) = self.interval {
            self.next_allowed = self.next_allowed.max(now.saturating_sub(RATE_SLACK)).saturating_add(interval);
        }
    }

    /// Whether its breaker allows fewer attempts than its limit does, which time alone may change.
    pub fn is_held_back(&self) -> bool {
        self.breaker.is_open() || self.breaker.window() < self.concurrency
    }

    /// How long its rate limit keeps it waiting.
    pub fn rate_wait(&self, now: Duration) -> Option<Duration> {
        self.next_allowed.checked_sub(now).filter(|wait| !wait.is_zero())
    }
}

/// The lanes that have as many pending runs as they may.
#[derive(Default)]
pub struct FullLanes(RwLock<FxHashSet<Arc<str>>>);

impl FullLanes {
    pub fn holds(&self, schedule: &Schedule, has_conductor: bool) -> bool {
        let full = self.0.read();
        !full.is_empty() && full.contains(&*Destination::of(schedule, has_conductor).lane())
    }

    pub(super) fn set(&self, lane: &Arc<str>, is_full: bool) {
        if !is_full {
            self.0.write().remove(lane);
        } else if self.0.write().insert(lane.clone()) {
            tracing::warn!(target = &**lane, "the target's backlog is full");
        }
    }

    pub(super) fn clear(&self) {
        self.0.write().clear();
    }
}

//! Time, as a node sees it: an injected wall clock, held back to the database's, and watched for steps.

use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant, SystemTime};

use downbeat_core::Time;
use downbeat_core::time::millis;
use parking_lot::Mutex;

/// Timers are set again once the wall clock has slipped this far against the monotonic one.
const SLIP_MILLIS: i64 = 100;
/// A slip of this much is a step, and the slots that it jumped over are downtime.
const STEP_MILLIS: i64 = 1000;
/// Readings that were further apart than this say nothing about each other.
const READING_MILLIS: i64 = 20;

pub trait Clock: Send + Sync {
    fn wall(&self) -> Time;
    /// Since any fixed moment. It need not count time spent suspended.
    fn monotonic(&self) -> Duration;
}

pub struct SystemClock;

impl Clock for SystemClock {
    fn wall(&self) -> Time {
        Time::EPOCH + SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
    }

    fn monotonic(&self) -> Duration {
        static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);
        ORIGIN.elapsed()
    }
}

pub(crate) struct NodeClock {
    clock: Arc<dyn Clock>,
    /// How far the wall clock is known to be ahead of the database's.
    ahead: AtomicI64,
    watch: Mutex<Watch>,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Watch {
    /// Wall less monotonic time, when timers were last set.
    offset: Option<i64>,
    /// Rises whenever timers need setting again.
    pub slips: u64,
    pub steps: u64,
    /// Where the last step landed.
    pub stepped_to: Option<Time>,
}

impl NodeClock {
    pub fn new(clock: Arc<dyn Clock>) -> NodeClock {
        NodeClock { clock, ahead: AtomicI64::new(0), watch: Mutex::default() }
    }

    /// What both this node's clock and the database's have reached.
    pub fn now(&self) -> Time {
        Time::from_millis(self.clock.wall().millis() - self.ahead.load(Relaxed))
    }

    pub fn wall(&self) -> Time {
        self.clock.wall()
    }

    pub fn monotonic(&self) -> Duration {
        self.clock.monotonic()
    }

    /// `asked_at` is the wall time just before the database was asked, so a slow answer can only hide a lead.
    pub fn compare(&self, asked_at: Time, database_time: Time) {
        let (measured, known) = (millis(asked_at.since(database_time)), self.ahead.load(Relaxed));
        if measured > known || measured < known - STEP_MILLIS / 2 {
            self.ahead.store(measured, Relaxed);
        }
    }

    /// Looks for a step of the wall clock, or a suspend, since the last look.
    pub fn watch(&self) -> Watch {
        let mut watch = self.watch.lock();
        let (before, now, after) = (millis(self.monotonic()), self.now(), millis(self.monotonic()));
        if after - before <= READING_MILLIS {
            let offset = now.millis() - before;
            let slip = offset - *watch.offset.get_or_insert(offset);
            if slip.abs() >= SLIP_MILLIS {
                (watch.offset, watch.slips) = (Some(offset), watch.slips + 1);
            }
            if slip.abs() >= STEP_MILLIS {
                tracing::warn!(milliseconds = slip, "the clock stepped, or the machine was suspended");
                (watch.stepped_to, watch.steps) = (Some(now), watch.steps + 1);
            }
        }
        *watch
    }
}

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
    /// The database's clock less the monotonic one, at most. A step of the wall clock does not change it.
    database_offset: AtomicI64,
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
        NodeClock { clock, database_offset: AtomicI64::new(i64::MAX), watch: Mutex::default() }
    }

    /// What both this node's clock and the database's have reached.
    pub fn now(&self) -> Time {
        let database = millis(self.monotonic()).saturating_add(self.database_offset.load(Relaxed));
        Time::from_millis(self.wall().millis().min(database))
    }

    pub fn wall(&self) -> Time {
        self.clock.wall()
    }

    pub fn monotonic(&self) -> Duration {
        self.clock.monotonic()
    }

    /// The database read its clock some time between the monotonic `asked_at` and now. What is known stands unless
    /// that rules it out, so a slow answer moves nothing.
    pub fn compare(&self, asked_at: Duration, database_time: Time) {
        // Each clock is rounded down to a millisecond.
        let least = database_time.millis() - millis(self.monotonic()) - 1;
        let most = database_time.millis() - millis(asked_at) + 1;
        if !(least..=most).contains(&self.database_offset.load(Relaxed)) {
            self.database_offset.store(most, Relaxed);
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
                watch.offset = Some(offset);
                watch.slips += 1;
            }
            if slip.abs() >= STEP_MILLIS {
                tracing::warn!(milliseconds = slip, "the clock stepped, or the machine was suspended");
                watch.stepped_to = Some(now);
                watch.steps += 1;
            }
        }
        *watch
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const START: Time = Time::EPOCH;
    const TEN_MINUTES: Duration = Duration::from_secs(600);

    /// Monotonic time, and how far the wall clock is ahead of the truth.
    #[derive(Default)]
    struct Hands(Mutex<(Duration, Duration)>);

    impl Clock for Hands {
        fn wall(&self) -> Time {
            let (elapsed, lead) = *self.0.lock();
            START + elapsed + lead
        }

        fn monotonic(&self) -> Duration {
            self.0.lock().0
        }
    }

    fn compared(lead: Duration) -> (Arc<Hands>, NodeClock) {
        let hands = Arc::new(Hands(Mutex::new((Duration::ZERO, lead))));
        let clock = NodeClock::new(hands.clone());
        clock.compare(Duration::ZERO, START);
        clock.watch();
        (hands, clock)
    }

    fn lead_and_steps(clock: &NodeClock) -> (u64, u64) {
        (clock.now().since(START + clock.monotonic()).as_secs(), clock.watch().steps)
    }

    #[test]
    fn a_slow_answer_from_the_database_does_not_step_a_clock_that_is_ahead() {
        let (hands, clock) = compared(TEN_MINUTES);
        hands.0.lock().0 = Duration::from_secs(5);
        clock.compare(Duration::ZERO, START + clock.monotonic());
        assert_eq!(lead_and_steps(&clock), (0, 0));
    }

    #[test]
    fn a_step_forward_counts_only_once_the_database_has_made_it_too() {
        let (hands, clock) = compared(Duration::ZERO);
        hands.0.lock().1 = TEN_MINUTES;
        assert_eq!(lead_and_steps(&clock), (0, 0));
        clock.compare(clock.monotonic(), clock.wall());
        assert_eq!(lead_and_steps(&clock), (600, 1));
    }
}

//! The limits and facts that a node's decisions depend on.

use std::sync::Arc;
use std::time::Duration;

use downbeat_core::schedule::Schedule;
use downbeat_core::target::Destination;
use downbeat_store::WallClock;

const DAY: Duration = Duration::from_hours(24);

#[derive(Clone)]
pub struct SchedulerSettings {
    /// It is never ahead of the database's clock by more than it has had time to notice.
    pub node_clock: WallClock,
    /// Whether a schedule's target has as many runs waiting as it may.
    pub is_full: Arc<dyn Fn(&Schedule) -> bool + Send + Sync>,
    pub has_conductor: bool,
    /// Holds every start from the outset, until an operator releases them.
    pub start_on_hold: bool,
    /// Runs that may wait for their turn at one schedule, and events that may wait for their shards' owners.
    pub most_queued: u32,
    /// Events that may wait at one schedule on one node.
    pub most_waiting: usize,
    pub duplicate_window: Duration,
    pub most_duplicate_keys: usize,
    /// How many of the events that match nothing are kept each second.
    pub samples_per_second: u32,
    pub history: History,
}

#[derive(Clone, Copy, Debug)]
pub struct History {
    pub age: Duration,
    pub per_schedule: usize,
    pub total: usize,
    /// A failed run is kept this long, whatever the other limits say.
    pub failed_age: Duration,
}

impl Default for History {
    fn default() -> History {
        History { age: DAY * 30, per_schedule: 1000, total: 20_000_000, failed_age: DAY * 7 }
    }
}

impl SchedulerSettings {
    pub fn new(node_clock: WallClock) -> SchedulerSettings {
        SchedulerSettings {
            node_clock,
            is_full: Arc::new(|_| false),
            has_conductor: false,
            start_on_hold: false,
            most_queued: 1_000_000,
            most_waiting: 5_000_000,
            duplicate_window: DAY,
            most_duplicate_keys: 10_000_000,
            samples_per_second: 1,
            history: History::default(),
        }
    }

    /// Whether cancelling a run means telling Conductor first.
    pub(crate) fn goes_to_conductor(&self, schedule: &Schedule) -> bool {
        self.has_conductor && matches!(Destination::of(schedule, true), Destination::Conductor(..))
    }
}

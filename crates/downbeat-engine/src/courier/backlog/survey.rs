//! The backlog's housekeeping: the one pass that looks at every run.

use std::cmp::Reverse;
use std::time::{Duration, Instant};

use downbeat_core::Time;

use super::Backlog;
use crate::courier::parcel::{Class, Parcel, Stage, Stub};

/// Surveys take one part in so many of the time at most.
const SURVEY_SHARE: u32 = 100;

impl Backlog {
    /// Ends runs whose deadline passed in a queue, lets go of what is unused, and takes the measurements.
    pub(super) fn survey(&mut self, now: Time, monotonic: Duration) {
        let began = Instant::now();
        let overdue: Vec<_> = self.lanes.values_mut().filter(|lane| lane.first_deadline <= now).collect();
        let stubs: Vec<Stub> = overdue
            .into_iter()
            .flat_map(|lane| {
                lane.first_deadline = Time::MAX;
                std::mem::take(&mut lane.queues).into_iter().flatten()
            })
            .collect();
        stubs.into_iter().for_each(|stub| self.enqueue(stub, now));
        self.lanes.retain(|_, lane| !lane.is_unused(monotonic));
        if self.asleep.len() > 2 * self.parcels.len() + 1024 {
            self.asleep.retain(|Reverse((_, stub))| {
                self.parcels.get(&stub.number).is_some_and(|parcel| parcel.offer == stub.offer)
            });
        }
        if self.parcels.capacity() > 8 * self.parcels.len() + 4096 {
            self.parcels.shrink_to_fit();
        }
        let metrics = &self.node.metrics;
        // A first call that takes minutes is the target at work, and no sign of a backlog.
        let is_in_call = |parcel: &Parcel| matches!(parcel.stage, Stage::Out(_)) && parcel.class != Class::Again;
        let oldest =
            self.parcels.values().filter(|parcel| !is_in_call(parcel)).filter_map(|parcel| parcel.pending_since).min();
        metrics.backlog_age.set(oldest.map_or(0.0, |oldest| now.since(oldest).as_secs_f64()));
        metrics.backlog.set(self.lanes.values().map(|lane| lane.pending).sum::<usize>() as i64);
        metrics.open_breakers.set(self.lanes.values().filter(|lane| lane.breaker.is_open()).count() as i64);
        // With a huge backlog a survey is slow, and so it is made less often.
        self.surveyed_at = monotonic + began.elapsed() * SURVEY_SHARE;
    }
}

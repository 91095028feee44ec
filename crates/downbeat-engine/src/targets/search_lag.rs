//! How long Conductor takes to find a workflow that it has started. On Redis or Cassandra it asks a search index,
//! which may lag or be off. So now and then a workflow that has just started is looked for until it is found.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use downbeat_core::Time;
use parking_lot::Mutex;

use super::conductor_api::{ConductorApi, ConductorError};
use crate::clock::NodeClock;

/// An index can lag by 30 s. This is assumed while nothing is known, and a workflow that takes longer is overdue.
const ASSUMED_LAG: Duration = Duration::from_secs(35);
/// A lag varies, so the longest that was seen counts this many times.
const MARGIN: u32 = 2;
const LONGEST_SEARCH: Duration = Duration::from_secs(120);
/// A measurement looks again after a half of the time that it has taken, within these bounds.
const LOOK_SOONEST: Duration = Duration::from_millis(250);
const LOOK_LATEST: Duration = Duration::from_secs(15);
const SAMPLES_KEPT: usize = 8;
/// After this many, which are taken as starts come, one is taken every [`BETWEEN_SAMPLES`].
const FIRST_SAMPLES: usize = 3;
const BETWEEN_SAMPLES: Duration = Duration::from_secs(300);
const AFTER_FAILURE: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct SearchLag(Mutex<Measurements>);

#[derive(Default)]
struct Measurements {
    /// How long each workflow took to be found, oldest first. Nothing for one that never was.
    samples: VecDeque<Option<Duration>>,
    /// How long the workflow that is being looked for has gone unfound.
    under_way: Option<Duration>,
    /// The age of a workflow that was found after its reply was lost. The lag is no more than that.
    upper_bound: Option<Duration>,
    next_at: Time,
}

/// A workflow that Conductor has just started.
pub struct Started {
    pub name: String,
    pub correlation_id: String,
    pub workflow_id: String,
}

impl SearchLag {
    /// How long a workflow must go unfound before it counts as never started.
    pub fn longest(&self) -> Duration {
        let known = self.0.lock();
        let bound = known.upper_bound.map(|bound| bound.min(ASSUMED_LAG / MARGIN));
        let seen = known.samples.iter().flatten().copied().max().or(bound);
        seen.map_or(ASSUMED_LAG, |seen| seen * MARGIN).max(known.under_way.unwrap_or_default() * MARGIN)
    }

    /// Whether workflows have been looked for in vain, and none of the latest was found.
    pub fn finds_nothing(&self) -> bool {
        let known = self.0.lock();
        let has_missed = !known.samples.is_empty() || known.under_way >= Some(ASSUMED_LAG);
        has_missed && known.samples.iter().all(Option::is_none)
    }

    /// A run is in doubt, so the next start is measured: the lag may have grown with whatever lost the reply.
    pub fn want_sample(&self) {
        self.0.lock().next_at = Time::MIN;
    }

    pub fn note_found(&self, age: Duration) {
        self.0.lock().upper_bound.get_or_insert(age);
    }

    /// Measures in the background, if it is time to and no other measurement is under way.
    pub fn sample(self: &Arc<Self>, api: &Arc<ConductorApi>, clock: &Arc<NodeClock>, started: Started) {
        let mut known = self.0.lock();
        if known.under_way.is_some() || clock.now() < known.next_at {
            return;
        }
        known.under_way = Some(Duration::ZERO);
        let (lag, api, clock) = (self.clone(), api.clone(), clock.clone());
        tokio::spawn(async move {
            let sample = lag.measure(&api, &clock, &started).await;
            lag.0.lock().record(sample, clock.now());
        });
    }

    async fn measure(
        &self,
        api: &ConductorApi,
        clock: &NodeClock,
        Started { name, correlation_id, workflow_id }: &Started,
    ) -> Result<Option<Duration>, ConductorError> {
        let started_at = clock.now();
        loop {
            let age = clock.now().since(started_at);
            if api.correlated(name, correlation_id).await?.any(|found| found.workflow_id == *workflow_id) {
                return Ok(Some(age.min(LONGEST_SEARCH)));
            }
            if age >= LONGEST_SEARCH {
                return Ok(None);
            }
            self.0.lock().under_way = Some(age);
            tokio::time::sleep((age / 2).clamp(LOOK_SOONEST, LOOK_LATEST)).await;
        }
    }
}

impl Measurements {
    fn record(&mut self, sample: Result<Option<Duration>, ConductorError>, now: Time) {
        self.under_way = None;
        self.next_at = match sample {
            Ok(sample) => {
                self.samples.drain(..self.samples.len().saturating_sub(SAMPLES_KEPT - 1));
                self.samples.push_back(sample);
                if self.samples.len() < FIRST_SAMPLES { now } else { now + BETWEEN_SAMPLES }
            }
            Err(error) => {
                tracing::debug!(%error, "the lag of Conductor's search could not be measured");
                now + AFTER_FAILURE
            }
        };
    }
}

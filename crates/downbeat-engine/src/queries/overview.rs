//! A summary of every schedule in a scope, at a cost that does not grow with their number.

use std::time::Duration;

use downbeat_core::Time;
use downbeat_core::run::RunState;
use downbeat_store::query::{Cluster, RunFilter, Sample, Scope, Troubles};
use downbeat_store::{Refusal, StoredRun};

use crate::engine::Engine;

pub struct Overview {
    pub sample: Sample,
    pub stuck: Troubles,
    pub failed: Troubles,
    pub missed: Troubles,
    pub cluster: Cluster,
    /// When recent runs started, and how late.
    pub lateness: Vec<(Time, Duration)>,
    /// Newest first.
    pub latest_runs: Vec<StoredRun>,
}

impl Engine {
    pub async fn overview(&self, scope: Scope, now: Time, latest_runs: usize) -> Result<Overview, Refusal> {
        self.query(move |reader| {
            reader.by_index(|reader| {
                Ok(Overview {
                    sample: reader.sample(&scope)?,
                    stuck: reader.stuck(&scope, now)?,
                    failed: reader.ended_as(RunState::Failed, &scope, now)?,
                    missed: reader.ended_as(RunState::Missed, &scope, now)?,
                    cluster: reader.cluster()?,
                    lateness: reader.lateness(&scope, now)?,
                    latest_runs: reader.runs(&RunFilter { scope, ..RunFilter::default() }, None, latest_runs)?.items,
                })
            })
        })
        .await
    }
}

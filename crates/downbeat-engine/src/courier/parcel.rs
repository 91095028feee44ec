//! A run as the courier holds it.

use std::sync::Arc;

use downbeat_core::Time;
use downbeat_core::key::{ScheduleKey, Shard};
use downbeat_core::run::{Cause, Run, RunState};
use downbeat_core::schedule::Revision;
use downbeat_store::ledger::{Origin, Ticket};
use tokio::task::AbortHandle;

/// Which of a lane's queues a run waits in. An earlier one goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    Live,
    /// Retries, polls and cancellations.
    Again,
    Replay,
}

impl Class {
    pub const COUNT: usize = 3;
}

/// Names one offer of a run. Queues keep these after the run has moved on, and pass over the stale ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Stub {
    pub number: i64,
    pub offer: u64,
}

#[derive(Debug)]
pub enum Stage {
    Waiting,
    /// With the means to stop it.
    Out(AbortHandle),
    Reported,
}

#[derive(Debug)]
pub struct Parcel {
    pub offer: u64,
    pub stage: Stage,
    pub shard: Shard,
    pub revision: Arc<Revision>,
    /// Its target's lane, which counts it while it is pending.
    pub lane: Arc<str>,
    pub class: Class,
    pub pending_since: Option<Time>,
    pub due: Time,
    pub deadline: Time,
    /// A catch-up's runs are sent one after another.
    pub in_order: bool,
    /// Whoever had it before may have sent it.
    pub inherited: bool,
    /// It is to be cancelled, and its target has never heard of it.
    pub needs_no_target: bool,
    /// Nothing while it is left on disk.
    pub run: Option<Box<Run>>,
}

impl Parcel {
    pub fn new(Ticket { run, revision, origin }: Ticket, offer: u64, lane: Arc<str>, was_inherited: bool) -> Parcel {
        let (is_pending, inherited) = (run.state == RunState::Pending, was_inherited || origin == Origin::Found);
        let class = match run.attempts {
            _ if run.stop.is_some() || !is_pending => Class::Again,
            _ if run.cause.is_replay() || run.was_kept() => Class::Replay,
            0 => Class::Live,
            _ => Class::Again,
        };
        let (policies, in_doubt) = (&revision.schedule.policies, run.detail().is_some_and(|detail| detail.in_doubt));
        let mut deadline = run.deadline(policies);
        // A workflow that is pursued past its deadline waits in Conductor's lane, where it holds up no other endings.
        if run.due_at > Some(deadline) && run.reason.is_some() && (!is_pending || in_doubt) {
            deadline = deadline + policies.retry.max_age;
        }
        Parcel {
            offer,
            stage: Stage::Waiting,
            shard: run.shard,
            lane,
            class,
            pending_since: is_pending.then(|| run.released_at()),
            due: run.due_at.unwrap_or(Time::MAX),
            deadline,
            in_order: (run.cause == Cause::Catchup || run.was_kept()) && class == Class::Replay,
            inherited,
            needs_no_target: run.stop.is_some() && is_pending && !inherited && !in_doubt,
            revision,
            run: Some(Box::new(run)),
        }
    }

    pub fn schedule(&self) -> ScheduleKey {
        self.revision.key
    }

    /// Roughly how much memory its run takes.
    pub fn weight(&self) -> usize {
        self.run.as_deref().map_or(0, |run| {
            let detail = run.detail().map_or(0, |detail| 512 + detail.checkpoint.as_ref().map_or(0, String::len));
            size_of::<Run>() + run.events.as_deref().map_or(0, str::len) + detail
        })
    }
}

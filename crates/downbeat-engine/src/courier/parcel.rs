//! A run as the courier holds it.

use std::sync::Arc;

use downbeat_core::Time;
use downbeat_core::key::Shard;
use downbeat_core::run::{Cause, Run, RunState};
use downbeat_core::schedule::Revision;
use downbeat_core::target::Target;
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
    /// After this it ends without waiting in its lane.
    pub deadline: Time,
    /// A catch-up's runs are sent one after another.
    pub in_order: bool,
    /// Whoever had it before may have sent it.
    pub inherited: bool,
    /// It is not to be sent any more, and Conductor need not be searched for it.
    pub needs_no_target: bool,
    /// Its shard was released while it was out, so it gets no further attempt here.
    pub is_handed_over: bool,
    /// Nothing while it is left on disk.
    pub run: Option<Box<Run>>,
}

impl Parcel {
    pub fn new(Ticket { run, revision, origin }: Ticket, offer: u64, lane: Arc<str>, was_inherited: bool) -> Parcel {
        let (is_pending, inherited) = (run.state == RunState::Pending, was_inherited || origin == Origin::Found);
        let is_http = matches!(revision.schedule.target, Target::Http(_));
        let may_be_at_conductor = run.is_in_doubt() || (inherited && !is_http);
        let class = match run.attempts {
            _ if run.stop.is_some() || !is_pending => Class::Again,
            _ if run.is_paced() => Class::Replay,
            0 => Class::Live,
            _ => Class::Again,
        };
        Parcel {
            offer,
            stage: Stage::Waiting,
            shard: run.shard,
            lane,
            class,
            pending_since: is_pending.then(|| run.released_at()),
            due: run.due_at.unwrap_or(Time::MAX),
            deadline: if run.is_paced() && run.is_untried() {
                Time::MAX
            } else {
                run.last_try(&revision.schedule.policies)
            },
            in_order: (run.cause == Cause::Catchup || run.was_kept()) && class == Class::Replay,
            inherited,
            needs_no_target: run.is_past_sending(&revision.schedule) && !may_be_at_conductor,
            is_handed_over: false,
            revision,
            run: Some(Box::new(run)),
        }
    }

    /// The name under which its attempts go one at a time, if they do. The store's overlap rule forgets a schedule
    /// that is deleted, whose call may still be out when it is created again.
    pub fn turn(&self) -> Option<Box<str>> {
        let schedule = &self.revision.schedule;
        let is_exclusive_call = schedule.is_exclusive() && matches!(schedule.target, Target::Http(_));
        (self.in_order || is_exclusive_call).then(|| schedule.name.clone())
    }

    /// Roughly how much memory its run takes.
    pub fn weight(&self) -> usize {
        self.run.as_deref().map_or(0, |run| {
            let detail = run.detail().map_or(0, |detail| 512 + detail.checkpoint.as_ref().map_or(0, String::len));
            size_of::<Run>() + run.events.as_deref().map_or(0, str::len) + detail
        })
    }
}

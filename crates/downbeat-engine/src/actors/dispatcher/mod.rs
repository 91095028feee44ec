//! The node's one writer. It takes each kind of work in turn, commits one bounded group of it, and only then passes on
//! what the commit calls for: wake-up times to the schedules' actors, and runs to delivery.
//!
//! Slots that are due go before every other step. A step that fails backs off by itself, and a poll then tells whether
//! the whole store is away.

mod groups;
mod maintenance;
mod shards;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use actix::{Actor, Addr, Handler, SyncContext};
use downbeat_core::key::Shard;
use downbeat_core::run::RunState;
use downbeat_scheduler::{RunUpdate, Scheduler};
use downbeat_store::{Share, StoreError};

use self::groups::Groups;
use self::maintenance::Maintenance;
use self::shards::Shards;
use super::registry::{Registry, ToRegistry};
use crate::delivery::DeliveryHandle;
use crate::mailbox::{ToCorrelator, Wake};
use crate::node::Node;

const BACKOFF: Duration = Duration::from_millis(200);
/// Only for work that nothing waits for.
const MOST_DOUBLINGS: u32 = 6;

/// Whether a step found anything to do.
type Worked = Result<bool, StoreError>;

/// Who carries out what the dispatcher has committed. See [`DeliveryHandle`] for what its methods mean.
pub trait Outputs: Send {
    fn tell_registry(&self, message: ToRegistry);
    fn deliver(&self, reported: Vec<i64>, updates: Vec<RunUpdate>);
    fn abandon(&self, shards: Vec<Shard>);
    fn hand_over(&self, shards: Vec<Shard>) -> Vec<(i64, Shard)>;
    fn forget_reported(&self);
}

impl Outputs for (Addr<Registry>, DeliveryHandle) {
    fn tell_registry(&self, message: ToRegistry) {
        self.0.do_send(message);
    }

    fn deliver(&self, reported: Vec<i64>, updates: Vec<RunUpdate>) {
        self.1.deliver(reported, updates);
    }

    fn abandon(&self, shards: Vec<Shard>) {
        self.1.abandon(shards);
    }

    fn hand_over(&self, shards: Vec<Shard>) -> Vec<(i64, Shard)> {
        self.1.hand_over(shards)
    }

    fn forget_reported(&self) {
        self.1.forget_reported();
    }
}

/// What every step works with.
struct Writer {
    node: Arc<Node>,
    scheduler: Scheduler,
    outputs: Box<dyn Outputs>,
}

pub struct Dispatcher {
    writer: Writer,
    shards: Shards,
    groups: Groups,
    maintenance: Maintenance,
    poll_is_due: bool,
    /// For each of [`STEPS`].
    failures: [Option<Failure>; STEPS.len()],
}

struct Failure {
    error: StoreError,
    in_a_row: u32,
    /// In monotonic time.
    retry_at: Duration,
}

struct Step {
    /// For the log.
    does: &'static str,
    /// While it fails, the node is not ready, and lets its shards go if other nodes can do better.
    is_vital: bool,
    run: fn(&mut Dispatcher) -> Worked,
}

const fn vital(does: &'static str, run: fn(&mut Dispatcher) -> Worked) -> Step {
    Step { does, is_vital: true, run }
}

const fn other(does: &'static str, run: fn(&mut Dispatcher) -> Worked) -> Step {
    Step { does, is_vital: false, run }
}

const STEPS: [Step; 15] = [
    vital("reading the store", Dispatcher::poll),
    // An ending comes before the slot that it might overlap.
    vital("recording attempts", Dispatcher::store_reports),
    vital("recording slots", |it| it.groups.settle_due(&mut it.writer)),
    vital("handing shards over", |it| it.shards.release(&mut it.writer)),
    vital("loading shards", |it| it.shards.load(&mut it.writer)),
    other("reading other nodes' notices", |it| it.shards.take_notices(&mut it.writer)),
    other("taking back runs", |it| it.shards.reclaim(&mut it.writer)),
    other("recording events", Dispatcher::commit_events),
    other("saving definitions", Dispatcher::save),
    other("recording callbacks", Dispatcher::complete),
    other("answering a request", Dispatcher::run_request),
    vital("recording endings", Dispatcher::store_plain_endings),
    other("carrying out a job", |it| it.maintenance.continue_job(&mut it.writer)),
    other("pruning", |it| it.maintenance.prune(&mut it.writer)),
    other("sweeping", |it| it.shards.sweep(&mut it.writer)),
];
const POLL: usize = 0;
const URGENT: std::ops::Range<usize> = 1..3;

impl Dispatcher {
    /// It adopts the shards of `share` at once, so that a save at start-up knows what was downtime.
    pub fn new(
        node: Arc<Node>,
        scheduler: Scheduler,
        share: Share,
        outputs: impl Outputs + 'static,
    ) -> Result<Dispatcher, StoreError> {
        let (mut writer, mut shards) = (Writer { node, scheduler, outputs: Box::new(outputs) }, Shards::default());
        shards.follow(&mut writer, share);
        shards.load(&mut writer)?;
        let (groups, maintenance, failures) = Default::default();
        let mut dispatcher = Dispatcher { writer, shards, groups, maintenance, poll_is_due: true, failures };
        dispatcher.pass_on(Vec::new());
        Ok(dispatcher)
    }

    /// One group of each kind. Returns whether to go round again at once.
    pub fn work(&mut self) -> bool {
        // A panic between two steps must not end the thread either.
        !self.writer.node.stopped.load(SeqCst) && self.supervised(Dispatcher::cycle).unwrap_or(true)
    }

    fn cycle(&mut self) -> Worked {
        let mut worked = self.supervised(Dispatcher::read_signals).is_err();
        for index in 0..STEPS.len() {
            if self.run(index) {
                worked = true;
                if index >= URGENT.end {
                    URGENT.for_each(|urgent| _ = self.run(urgent));
                }
            }
        }
        if let Some(Failure { error, .. }) = &self.failures[POLL] {
            let refused = self.writer.node.dispatcher.queues().refuse_requests(error);
            refused.into_iter().for_each(|changes| self.writer.node.correlator.refuse(changes, error));
        }
        let is_up = !STEPS.iter().zip(&self.failures).any(|(step, failure)| step.is_vital && failure.is_some());
        self.writer.node.store_is_up.store(is_up, SeqCst);
        Ok(worked)
    }

    /// Returns whether the step was tried and had something to do.
    fn run(&mut self, index: usize) -> bool {
        let (Step { does, is_vital, run }, clock) = (&STEPS[index], self.writer.node.clock.clone());
        let is_away = index != POLL && self.failures[POLL].is_some();
        if is_away || self.failures[index].as_ref().is_some_and(|failure| clock.monotonic() < failure.retry_at) {
            return false;
        }
        if let Some(stepped_to) = clock.watch().stepped_to {
            self.writer.scheduler.note_downtime(stepped_to);
        }
        let result = self.supervised(*run);
        if matches!(result, Ok(false)) && self.failures[index].is_none() {
            return false;
        }
        self.pass_on(Vec::new());
        let earlier = self.failures[index].take();
        let error = match result {
            Ok(worked) => {
                if earlier.is_some() && *is_vital {
                    tracing::info!("{does} works again");
                }
                return worked;
            }
            Err(error) => error,
        };
        if earlier.is_none() {
            tracing::error!(%error, "{does} failed; trying again until it works");
        }
        let in_a_row = earlier.map_or(0, |earlier| earlier.in_a_row + 1);
        let backoff = BACKOFF * if *is_vital { 1 } else { 1 << in_a_row.min(MOST_DOUBLINGS) };
        self.failures[index] = Some(Failure { error, in_a_row, retry_at: clock.monotonic() + backoff });
        self.check_store();
        true
    }

    /// Call after a failure, so that nothing else waits for a store that is away.
    fn check_store(&mut self) {
        self.poll_is_due = true;
        self.run(POLL);
    }

    fn supervised(&mut self, run: fn(&mut Dispatcher) -> Worked) -> Worked {
        catch_unwind(AssertUnwindSafe(|| run(self))).unwrap_or_else(|_| {
            let error = StoreError::Unavailable("the dispatcher panicked, and is reading its state again".into());
            self.writer.node.metrics.actor_restarts.inc();
            self.writer.node.dispatcher.reload();
            self.writer.scheduler.recover();
            self.groups.give_back_changes(&self.writer.node, &error);
            Err(error)
        })
    }

    /// It does not use the store.
    fn read_signals(&mut self) -> Worked {
        let mut queues = self.writer.node.dispatcher.queues();
        let (share, reload) = (queues.share.take(), std::mem::take(&mut queues.reload));
        let heartbeat = std::mem::take(&mut queues.heartbeat);
        drop(queues);
        if heartbeat {
            self.poll_is_due = true;
            self.maintenance.want_pruning(&self.writer.node);
        }
        if reload {
            self.shards.reload(&mut self.writer);
        }
        if let Some(share) = share {
            self.shards.follow(&mut self.writer, share);
        }
        Ok(false)
    }

    fn poll(&mut self) -> Worked {
        if !self.poll_is_due {
            return Ok(false);
        }
        let began = self.writer.node.clock.monotonic();
        if self.writer.scheduler.poll()? {
            self.shards.note_notices();
        }
        self.maintenance.note_round_trip(self.writer.node.clock.monotonic() - began);
        self.poll_is_due = false;
        Ok(true)
    }

    /// Carries out what has been committed. `reported` are the runs whose reports that took care of.
    fn pass_on(&mut self, reported: Vec<i64>) {
        let mut effects = self.writer.scheduler.take_effects();
        self.shards.tell_correlator(&self.writer);
        self.shards.hold_back_runs(&reported, &mut effects.updates);
        self.maintenance.note(effects.to_trim, effects.has_jobs);
        let Writer { node, scheduler, outputs } = &self.writer;
        node.released_at.store(scheduler.released_at().millis(), SeqCst);
        node.on_hold.store(scheduler.is_on_hold(), SeqCst);
        if !(effects.updates.is_empty() && reported.is_empty()) {
            outputs.deliver(reported, effects.updates);
        }
        if !effects.arms.is_empty() {
            outputs.tell_registry(ToRegistry::Arms(effects.arms));
        }
        if effects.has_events {
            node.correlator.send(ToCorrelator::CheckInbox);
        }
        for (state, count) in RunState::ALL.into_iter().zip(effects.endings).filter(|&(_, count)| count > 0) {
            node.metrics.runs.get_or_create(&[("state", state.name())]).inc_by(count);
        }
        for (outcome, count) in effects.events {
            node.metrics.events.get_or_create(&[("outcome", outcome)]).inc_by(count);
        }
        node.metrics.future_cursors.inc_by(effects.future_cursors);
    }
}

impl Actor for Dispatcher {
    type Context = SyncContext<Self>;
}

impl Handler<Wake> for Dispatcher {
    type Result = ();

    fn handle(&mut self, _: Wake, _: &mut SyncContext<Self>) {
        self.writer.node.clone().dispatcher.work_until_idle(|| self.work());
    }
}

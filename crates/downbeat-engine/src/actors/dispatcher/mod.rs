//! The node's one writer. It takes each kind of work in turn, commits it as a group, and only then passes on what the
//! commit calls for: wake-up times to the schedules' actors, and runs to the courier.

mod chores;
mod groups;
mod handover;
mod upkeep;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use actix::{Actor, Addr, Handler, SyncContext};
use downbeat_core::key::ScheduleKey;
use downbeat_core::run::RunState;
use downbeat_store::{Ledger, Share, StoreError};

use self::chores::Chores;
use self::handover::Handovers;
use self::upkeep::Upkeep;
use super::mailbox::Wake;
use super::registry::{Notice, Registry};
use crate::courier::CourierHandle;
use crate::node::Node;

/// How long the store is left alone after it has failed.
const REST: Duration = Duration::from_millis(200);

/// Whether a step found anything to do.
type Step = Result<bool, StoreError>;

pub struct Dispatcher {
    node: Arc<Node>,
    ledger: Ledger,
    registry: Addr<Registry>,
    courier: CourierHandle,
    share: Share,
    /// Where in the order of keys the next group of due schedules begins, so that none is passed over for ever.
    next_due: ScheduleKey,
    settled_in_a_row: usize,
    upkeep: Upkeep,
    chores: Chores,
    handovers: Handovers,
    failure: Option<(Instant, StoreError)>,
}

impl Dispatcher {
    pub fn new(
        node: Arc<Node>,
        ledger: Ledger,
        share: Share,
        registry: Addr<Registry>,
        courier: CourierHandle,
    ) -> Dispatcher {
        let (next_due, upkeep, chores) = (ScheduleKey(0), Upkeep::new(), Chores::new());
        let mut dispatcher = Dispatcher {
            node,
            ledger,
            registry,
            courier,
            share,
            next_due,
            settled_in_a_row: 0,
            upkeep,
            chores,
            handovers: Handovers::default(),
            failure: None,
        };
        dispatcher.pass_on(Vec::new());
        dispatcher
    }

    /// One group of each kind, most urgent first. An ending comes before the slot that it might overlap.
    fn cycle(&mut self) -> Step {
        let steps = [
            Self::follow_lease,
            Self::store_reports,
            Self::settle_due,
            Self::load_shards,
            Self::read_inbox,
            Self::reclaim_runs,
            Self::take_events,
            Self::save,
            Self::complete,
            Self::run_job,
            Self::store_plain_endings,
            Self::prune,
            Self::do_chores,
        ];
        let mut worked = false;
        for step in steps {
            if let Some(stepped_to) = self.node.clock.watch().stepped_to {
                self.ledger.note_downtime(stepped_to);
            }
            let result = step(self);
            if !matches!(result, Ok(false)) {
                self.pass_on(Vec::new());
            }
            worked |= result?;
        }
        Ok(worked)
    }

    /// Carries out what has been committed. `reported` are the runs whose reports that took care of.
    /// Returns how many runs the courier was given.
    fn pass_on(&mut self, reported: Vec<i64>) -> usize {
        let (mut effects, node) = (self.ledger.take_effects(), &*self.node);
        self.handovers.sift(self.share.node, &reported, &mut effects.tickets);
        let runs = effects.tickets.len();
        node.released_at.store(self.ledger.released_at().millis(), SeqCst);
        node.on_hold.store(self.ledger.is_on_hold(), SeqCst);
        node.inbox_is_full.store(self.ledger.inbox_is_full(), SeqCst);
        if node.filters.read().version != self.ledger.filters().version {
            *node.filters.write() = self.ledger.filters().clone();
        }
        if !(effects.tickets.is_empty() && reported.is_empty()) {
            self.courier.deliver(reported, effects.tickets);
        }
        if !effects.arms.is_empty() {
            self.registry.do_send(Notice::Arms(effects.arms));
        }
        for (state, count) in RunState::ALL.into_iter().zip(effects.endings).filter(|&(_, count)| count > 0) {
            node.metrics.runs.get_or_create(&[("state", state.name())]).inc_by(count);
        }
        for (outcome, count) in effects.events {
            node.metrics.events.get_or_create(&[("outcome", outcome)]).inc_by(count);
        }
        node.metrics.future_cursors.inc_by(effects.future_cursors);
        runs
    }

    /// Returns whether to go round again at once.
    fn work(&mut self) -> bool {
        if let Some((_, error)) = self.failure.as_ref().filter(|(at, _)| at.elapsed() < REST) {
            self.node.mailbox.queues().refuse_requests(error);
            return false;
        }
        let result = catch_unwind(AssertUnwindSafe(|| self.cycle())).unwrap_or_else(|_| {
            self.node.metrics.actor_restarts.inc();
            self.node.mailbox.reload();
            self.ledger.recover();
            Err(StoreError::Unavailable("the dispatcher panicked, and is reading its state again".into()))
        });
        match (&result, &self.failure) {
            (Ok(true), Some(_)) => tracing::info!("the store is back"),
            (Err(error), None) => tracing::error!(%error, "nothing can be recorded; trying again until it can"),
            _ => {}
        }
        match result {
            Ok(false) => return false,
            Ok(true) => self.failure = None,
            Err(error) => self.failure = Some((Instant::now(), error)),
        }
        self.node.metrics.store_up.set(self.failure.is_none().into());
        true
    }
}

impl Actor for Dispatcher {
    type Context = SyncContext<Self>;
}

impl Handler<Wake> for Dispatcher {
    type Result = ();

    fn handle(&mut self, _: Wake, _: &mut SyncContext<Self>) {
        while !self.node.stopped.load(SeqCst) {
            self.node.mailbox.queues().news = false;
            let worked = self.work();
            let mut queues = self.node.mailbox.queues();
            if !worked && !queues.news {
                queues.awake = false;
                break;
            }
        }
    }
}

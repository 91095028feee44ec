//! Deduplicates and joins the events of this node's shards, and signals the dispatcher with what is to be stored.
//! Users' `until` conditions run here, on a thread that no timer waits for.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use actix::{Actor, Handler, SyncContext};
use downbeat_scheduler::Correlator;
use downbeat_store::StoreError;

use crate::mailbox::{FromCorrelator, ToCorrelator, Wake, tell};
use crate::node::Node;

pub struct CorrelatorActor {
    node: Arc<Node>,
    correlator: Correlator,
    is_failing: bool,
}

impl CorrelatorActor {
    pub fn new(node: Arc<Node>, correlator: Correlator) -> CorrelatorActor {
        CorrelatorActor { node, correlator, is_failing: false }
    }

    /// Reads its mailbox and takes one step. Returns whether to go on at once.
    pub fn work(&mut self) -> bool {
        let messages = std::mem::take(&mut *self.node.correlator.queues());
        for message in messages {
            self.supervised(|actor| actor.receive(message));
        }
        self.supervised(CorrelatorActor::step);
        let mut goes_on = true;
        self.supervised(|actor| {
            actor.publish_status();
            goes_on = actor.correlator.next_step_at().is_some_and(|at| at <= actor.node.clock.now());
            Ok(())
        });
        goes_on
    }

    fn supervised(&mut self, work: impl FnOnce(&mut Self) -> Result<(), StoreError>) {
        match catch_unwind(AssertUnwindSafe(|| work(self))) {
            Ok(Ok(())) => {}
            Ok(Err(_)) if self.is_failing => {}
            Ok(Err(error)) => {
                self.is_failing = true;
                tracing::warn!(%error, "events could not be joined; trying again");
            }
            Err(_) => {
                tracing::error!("the correlator panicked, and reads its state again");
                self.node.metrics.actor_restarts.inc();
                self.correlator.recover();
            }
        }
    }

    fn receive(&mut self, message: ToCorrelator) -> Result<(), StoreError> {
        match message {
            ToCorrelator::Batch(batch, reply) => self.correlator.submit(batch, |result| tell(reply, result)),
            ToCorrelator::Receipt(receipt, changes) => {
                self.is_failing &= receipt.error().is_some();
                self.correlator.settle(receipt);
                drop(changes);
            }
            ToCorrelator::Own(owned, serial) => {
                self.correlator.own(&owned);
                self.publish_status();
                self.node.dispatcher.signal(FromCorrelator::Owns(serial));
            }
            ToCorrelator::CheckInbox => self.correlator.check_inbox(),
            ToCorrelator::Heartbeat => self.correlator.maintain()?,
        }
        Ok(())
    }

    fn step(&mut self) -> Result<(), StoreError> {
        if let Some(changes) = self.correlator.step()? {
            self.node.dispatcher.signal(FromCorrelator::Changes(Arc::new(changes)));
        }
        Ok(())
    }

    fn publish_status(&self) {
        let (node, status) = (&self.node, self.correlator.status());
        node.takes_events.store(status.is_loaded, SeqCst);
        node.inbox_is_full.store(status.inbox_is_full, SeqCst);
        node.duplicate_horizon.store(status.horizon.millis(), SeqCst);
        node.metrics.waiting_events.set(status.waiting as i64);
        node.metrics.duplicate_window.set(status.duplicate_window.as_secs_f64());
    }
}

impl Actor for CorrelatorActor {
    type Context = SyncContext<Self>;
}

impl Handler<Wake> for CorrelatorActor {
    type Result = ();

    fn handle(&mut self, _: Wake, _: &mut SyncContext<Self>) {
        self.node.clone().correlator.work_until_idle(|| self.work());
    }
}

//! One schedule's timer. It says when the schedule may be due; the dispatcher's transaction finds out what is.

use std::sync::Arc;
use std::time::Duration;

use actix::{Actor, ActorContext, AsyncContext, Context, Handler, Message, SpawnHandle, Supervised};
use downbeat_core::Time;
use downbeat_core::schedule::Revision;

use crate::node::Node;

const LONGEST_SLEEP: Duration = Duration::from_secs(24 * 3600);

pub struct ScheduleActor {
    node: Arc<Node>,
    /// Holding it keeps the parsed definition in the store's catalog.
    revision: Arc<Revision>,
    wake: Option<Time>,
    timer: Option<SpawnHandle>,
}

#[derive(Message)]
#[rtype("()")]
pub enum Order {
    Arm(Arc<Revision>, Option<Time>),
    /// The wall clock has moved against the timer's.
    Rearm,
    Stop,
}

impl ScheduleActor {
    pub fn new(node: Arc<Node>, revision: Arc<Revision>, wake: Option<Time>) -> ScheduleActor {
        ScheduleActor { node, revision, wake, timer: None }
    }

    fn arm(&mut self, context: &mut Context<Self>) {
        if let Some(timer) = self.timer.take() {
            context.cancel_future(timer);
        }
        let Some(wake) = self.wake else { return };
        match wake.since(self.node.clock.now()) {
            Duration::ZERO => self.ask_what_is_due(),
            sleep => {
                self.timer = Some(context.run_later(sleep.min(LONGEST_SLEEP), |actor, context| {
                    actor.timer = None;
                    actor.arm(context);
                }));
            }
        }
    }

    /// The answer is an [`Order::Arm`], from the store.
    fn ask_what_is_due(&mut self) {
        self.wake = None;
        self.node.dispatcher.due(self.revision.key);
    }
}

impl Actor for ScheduleActor {
    type Context = Context<Self>;

    fn started(&mut self, context: &mut Context<Self>) {
        self.arm(context);
    }
}

impl Supervised for ScheduleActor {
    fn restarting(&mut self, _: &mut Context<Self>) {
        tracing::error!(schedule = &*self.revision.schedule.name, "its actor panicked, and comes back from the store");
        self.node.metrics.actor_restarts.inc();
        self.timer = None;
        self.ask_what_is_due();
    }
}

impl Handler<Order> for ScheduleActor {
    type Result = ();

    fn handle(&mut self, order: Order, context: &mut Context<Self>) {
        match order {
            Order::Arm(revision, wake) => {
                self.revision = revision;
                if std::mem::replace(&mut self.wake, wake) != wake {
                    self.arm(context);
                }
            }
            Order::Rearm => self.arm(context),
            Order::Stop => context.stop(),
        }
    }
}

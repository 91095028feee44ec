//! The node's one heartbeat: it notices a step of the clock for all the timers, and sets the dispatcher's chores going.

use std::sync::Arc;
use std::time::Duration;

use actix::{Actor, Addr, AsyncContext, Context, Supervised};

use super::registry::{Notice, Registry};
use crate::node::Node;

const BEAT: Duration = Duration::from_millis(100);

pub struct Watcher {
    node: Arc<Node>,
    registry: Addr<Registry>,
    slips: u64,
}

impl Watcher {
    pub fn new(node: Arc<Node>, registry: Addr<Registry>) -> Watcher {
        Watcher { node, registry, slips: 0 }
    }

    fn beat(&mut self) {
        let (watch, steps) = (self.node.clock.watch(), &self.node.metrics.clock_steps);
        steps.inc_by(watch.steps - steps.get());
        if std::mem::replace(&mut self.slips, watch.slips) != watch.slips {
            self.registry.do_send(Notice::ClockSlipped);
        }
        self.node.mailbox.beat();
    }
}

impl Actor for Watcher {
    type Context = Context<Self>;

    fn started(&mut self, context: &mut Context<Self>) {
        context.run_interval(BEAT, |watcher, _| watcher.beat());
    }
}

impl Supervised for Watcher {
    fn restarting(&mut self, _: &mut Context<Self>) {
        self.node.metrics.actor_restarts.inc();
    }
}

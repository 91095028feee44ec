//! The node's one heartbeat: it notices a step of the clock for all the timers, and sets periodic work going.

use std::sync::Arc;
use std::time::Duration;

use actix::{Actor, Addr, AsyncContext, Context, Supervised};

use super::registry::{Registry, ToRegistry};
use crate::mailbox::ToCorrelator;
use crate::node::Node;

const BEAT: Duration = Duration::from_millis(100);

pub struct Heartbeat {
    node: Arc<Node>,
    registry: Addr<Registry>,
    slips: u64,
}

impl Heartbeat {
    pub fn new(node: Arc<Node>, registry: Addr<Registry>) -> Heartbeat {
        Heartbeat { node, registry, slips: 0 }
    }

    fn beat(&mut self) {
        let (watch, steps) = (self.node.clock.watch(), &self.node.metrics.clock_steps);
        steps.inc_by(watch.steps - steps.get());
        if std::mem::replace(&mut self.slips, watch.slips) != watch.slips {
            self.registry.do_send(ToRegistry::ClockSlipped);
        }
        self.node.dispatcher.heartbeat();
        self.node.correlator.send(ToCorrelator::Heartbeat);
    }
}

impl Actor for Heartbeat {
    type Context = Context<Self>;

    fn started(&mut self, context: &mut Context<Self>) {
        context.run_interval(BEAT, |heartbeat, _| heartbeat.beat());
    }
}

impl Supervised for Heartbeat {
    fn restarting(&mut self, _: &mut Context<Self>) {
        self.node.metrics.actor_restarts.inc();
    }
}

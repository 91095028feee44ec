//! Keeps one supervised actor for each schedule in this node's shards.

use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use actix::{Actor, Addr, Context, Handler, Message, Supervised};
use downbeat_core::key::{ScheduleKey, Shard};
use downbeat_scheduler::Arm;
use rustc_hash::FxHashMap;

use super::schedule::{Order, ScheduleActor};
use super::supervise;
use crate::node::Node;

pub struct Registry {
    node: Arc<Node>,
    /// By shard.
    actors: Vec<FxHashMap<ScheduleKey, Addr<ScheduleActor>>>,
}

#[derive(Message)]
#[rtype("()")]
pub enum ToRegistry {
    Arms(Vec<Arm>),
    Lost(Vec<Shard>),
    ClockSlipped,
    /// Follows the arms of the last shard that the node started with.
    AllArmed,
}

impl Registry {
    pub fn new(node: Arc<Node>) -> Registry {
        Registry { node, actors: vec![FxHashMap::default(); Shard::COUNT] }
    }

    fn arm(&mut self, arm: Arm) {
        match arm {
            Arm::Remove(key) => {
                if let Some(actor) = self.actors[key.shard().index()].remove(&key) {
                    actor.do_send(Order::Stop);
                }
            }
            Arm::Wake { revision, at } => match self.actors[revision.key.shard().index()].entry(revision.key) {
                Entry::Occupied(actor) => actor.get().do_send(Order::Arm(revision, at)),
                Entry::Vacant(place) => {
                    place.insert(supervise(ScheduleActor::new(self.node.clone(), revision, at)));
                }
            },
        }
    }
}

impl Actor for Registry {
    type Context = Context<Self>;
}

impl Supervised for Registry {
    fn restarting(&mut self, _: &mut Context<Self>) {
        self.node.metrics.actor_restarts.inc();
        self.node.dispatcher.reload();
    }
}

impl Handler<ToRegistry> for Registry {
    type Result = ();

    fn handle(&mut self, message: ToRegistry, _: &mut Context<Self>) {
        match message {
            ToRegistry::Arms(arms) => arms.into_iter().for_each(|arm| self.arm(arm)),
            ToRegistry::Lost(shards) => {
                let lost =
                    shards.into_iter().flat_map(|shard| std::mem::take(&mut self.actors[shard.index()]).into_values());
                lost.for_each(|actor| actor.do_send(Order::Stop));
            }
            ToRegistry::ClockSlipped => {
                self.actors.iter().flat_map(FxHashMap::values).for_each(|actor| actor.do_send(Order::Rearm))
            }
            ToRegistry::AllArmed => {
                // Tasks run in the order they were spawned, so this one follows every actor's start.
                let node = self.node.clone();
                actix::spawn(async move { node.armed.store(true, SeqCst) });
            }
        }
        self.node.metrics.schedules.set(self.actors.iter().map(FxHashMap::len).sum::<usize>() as i64);
    }
}

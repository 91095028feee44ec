//! A node whose parts have no threads, so that the simulation chooses which of them works next.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::SeqCst};
use std::time::Duration;

use downbeat_core::Time;
use downbeat_core::key::{ScheduleKey, Shard};
use downbeat_core::run::{Run, Transition};
use downbeat_scheduler::{Arm, Correlator, Report, RunUpdate, Scheduler};
use downbeat_store::{Lease, WallClock};
use parking_lot::Mutex;

use super::database::Database;
use crate::actors::dispatcher::Outputs;
use crate::actors::registry::ToRegistry;
use crate::actors::{CorrelatorActor, Dispatcher, LeaseRenewer};
use crate::clock::Clock;
use crate::delivery::queue::{Action, Attempt, Claim, Finished, Mode, Now, Queue};
use crate::mailbox::ToCorrelator;
use crate::node::Node;
use crate::settings::Settings;
use crate::targets::{Health, NoReport};

pub struct SkewedClock {
    true_time: WallClock,
    /// In milliseconds.
    pub skew: AtomicI64,
}

impl Clock for SkewedClock {
    fn wall(&self) -> Time {
        Time::from_millis((self.true_time)().millis() + self.skew.load(SeqCst))
    }

    fn monotonic(&self) -> Duration {
        (self.true_time)().since(Time::EPOCH)
    }
}

/// What the dispatcher's commits go to.
struct Receivers {
    node: Arc<Node>,
    wakes: Mutex<BTreeMap<ScheduleKey, Time>>,
    queue: Mutex<Queue>,
}

fn now(node: &Node) -> Now {
    Now { wall: node.clock.now(), monotonic: node.clock.monotonic() }
}

impl Outputs for Arc<Receivers> {
    fn tell_registry(&self, message: ToRegistry) {
        let mut wakes = self.wakes.lock();
        match message {
            ToRegistry::Arms(arms) => arms.into_iter().for_each(|arm| match arm {
                Arm::Wake { revision, at } => _ = wakes.insert(revision.key, at.unwrap_or(Time::MAX)),
                Arm::Remove(key) => _ = wakes.remove(&key),
            }),
            ToRegistry::Lost(shards) => wakes.retain(|key, _| !shards.contains(&key.shard())),
            ToRegistry::ClockSlipped | ToRegistry::AllArmed => {}
        }
    }

    fn deliver(&self, reported: Vec<i64>, updates: Vec<RunUpdate>) {
        self.queue.lock().deliver(reported, updates, now(&self.node));
    }

    fn abandon(&self, shards: Vec<Shard>) {
        self.queue.lock().abandon(&shards);
    }

    fn hand_over(&self, shards: Vec<Shard>) -> Vec<(i64, Shard)> {
        self.queue.lock().hand_over(&shards)
    }

    fn forget_reported(&self) {
        self.queue.lock().forget_reported();
    }
}

/// An attempt that has reached the target, and has no answer yet.
pub struct InFlight {
    pub report: Report,
    /// The node's id when it began.
    pub sender: i64,
    sent_at: Time,
    claim: Claim,
}

pub struct SimulatedNode {
    pub node: Arc<Node>,
    pub clock: Arc<SkewedClock>,
    pub dispatcher: Dispatcher,
    pub correlator: CorrelatorActor,
    pub in_flight: Vec<InFlight>,
    pub frozen_until: Time,
    /// It has let go of the runs that it was sending for other nodes.
    pub has_reloaded: bool,
    renewer: LeaseRenewer,
    receivers: Arc<Receivers>,
}

impl SimulatedNode {
    pub fn start(database: &Database) -> SimulatedNode {
        let clock = Arc::new(SkewedClock { true_time: database.clock(), skew: AtomicI64::new(0) });
        let settings = Settings { clock: clock.clone(), ..Settings::new(&database.location) };
        let node = Arc::new(Node::new(settings, database.open()));
        let lease = Lease::join(&node.store, "test", node.settings.lease).unwrap();
        let (settings, cache) = (node.scheduler_settings(), &node.subscriptions);
        let scheduler = Scheduler::new(&node.store, lease.number(), settings.clone(), cache.clone()).unwrap();
        let correlator = Correlator::new(&node.store, lease.number(), settings, cache.clone()).unwrap();
        let mut renewer = LeaseRenewer { node: node.clone(), lease };
        let queue = Mutex::new(Queue::new(node.settings.clone()));
        let receivers = Arc::new(Receivers { node: node.clone(), wakes: Mutex::default(), queue });
        SimulatedNode {
            dispatcher: Dispatcher::new(node.clone(), scheduler, renewer.renew().unwrap(), receivers.clone()).unwrap(),
            correlator: CorrelatorActor::new(node.clone(), correlator),
            node,
            clock,
            in_flight: Vec::new(),
            frozen_until: Time::MIN,
            has_reloaded: false,
            renewer,
            receivers,
        }
    }

    pub fn renew_lease(&mut self) {
        self.node.dispatcher.share(self.renewer.renew().unwrap());
    }

    pub fn heartbeat(&self) {
        self.node.dispatcher.heartbeat();
        self.node.correlator.send(ToCorrelator::Heartbeat);
    }

    /// Returns whether any was due.
    pub fn fire_timers(&self) -> bool {
        let (mut wakes, now) = (self.receivers.wakes.lock(), self.node.clock.now());
        let before = wakes.len();
        wakes.extract_if(.., |_, wake| *wake <= now).for_each(|(key, _)| self.node.dispatcher.due(key));
        wakes.len() < before
    }

    /// Carries out what the queue asks for. Returns how many attempts it has added to [`SimulatedNode::in_flight`].
    pub fn deliver(&mut self) -> usize {
        let (node, receivers) = (self.node.clone(), self.receivers.clone());
        let (mut queue, now, mut begun) = (receivers.queue.lock(), now(&node), Vec::new());
        let (on_hold, leaving) = (node.on_hold.load(SeqCst), node.leaving.load(SeqCst));
        queue.set_mode(Mode { may_send: node.may_send(), on_hold, leaving });
        queue.maintain(now);
        queue.poll(now);
        while let actions = queue.take_actions()
            && !actions.is_empty()
        {
            for action in actions {
                match action {
                    Action::Attempt(attempt) => match self.begin(attempt) {
                        Ok(attempt) => begun.push(attempt),
                        Err(finished) => queue.finish(*finished, now),
                    },
                    Action::Abort(number) => {
                        for InFlight { claim, .. } in self.in_flight.extract_if(.., |it| it.claim.number() == number) {
                            queue.finish(Finished { claim, result: Err(NoReport::Overtaken) }, now);
                        }
                    }
                    Action::Report(report) => node.dispatcher.report([*report], now.monotonic),
                    Action::Reread(shard, number) => node.dispatcher.reread(shard, number),
                    Action::GrantCall(_) | Action::SetFull(..) => {
                        unreachable!("no workflow runs, and no backlog fills")
                    }
                }
            }
        }
        let count = begun.len();
        self.in_flight.extend(begun);
        count
    }

    /// Fails if there is nothing to send.
    fn begin(&self, Attempt { run, revision, inherited, claim, .. }: Attempt) -> Result<InFlight, Box<Finished>> {
        let now = self.node.clock.now();
        let Some(mut run) = run.map(|run| *run).or_else(|| self.read_due(claim.number(), now)) else {
            return Err(Box::new(Finished { claim, result: Err(NoReport::Overtaken) }));
        };
        let step = run.next_step(&revision.schedule, false, inherited, Time::MIN, now);
        let report = Report::new(run, revision);
        match step {
            Some(_) => Ok(InFlight { report, sender: self.node.lease.working_as.load(SeqCst), sent_at: now, claim }),
            None => Err(Box::new(finished(claim, report, Health::Unknown))),
        }
    }

    fn read_due(&self, number: i64, now: Time) -> Option<Run> {
        let found = self.node.store.read(|reader| reader.runs_by_number([number])).unwrap().pop();
        found.map(|stored| stored.run).filter(|run| !run.state.has_ended() && run.due_at.is_some_and(|due| due <= now))
    }

    /// The target answers one of the attempts in flight.
    pub fn answer(&mut self, index: usize, accepts: bool) {
        let (InFlight { mut report, sent_at, claim, .. }, now) = (self.in_flight.remove(index), now(&self.node));
        let refusal = Transition::Failed { reason: "503".into(), retry: Some(Duration::ZERO), may_have_started: false };
        let (transition, health) = match accepts {
            true => (Transition::Accepted { sent_at, output: None }, Health::Well),
            false => (refusal, Health::Refusing),
        };
        report.run.apply(transition, &report.revision.schedule, now.wall);
        self.receivers.queue.lock().finish(finished(claim, report, health), now);
    }

    /// Signs off, if it is leaving and has finished. Returns whether it did.
    pub fn sign_off(&mut self) -> bool {
        let Node { leaving, shards_owned, dispatcher, .. } = &*self.node;
        let is_idle = self.receivers.queue.lock().run_count() == 0 && dispatcher.is_drained();
        let has_finished = leaving.load(SeqCst) && shards_owned.load(SeqCst) == 0 && is_idle;
        if has_finished {
            self.renewer.lease.leave().unwrap();
        }
        has_finished
    }
}

fn finished(claim: Claim, mut report: Report, health: Health) -> Finished {
    report.run.events = None;
    if report.run.sender().is_some() {
        report.run.detail_mut().sender = None;
    }
    Finished { claim, result: Ok((Box::new(report), health)) }
}

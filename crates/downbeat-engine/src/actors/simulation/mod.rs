//! The real dispatcher, correlator and delivery queue of several nodes, under a seeded storm of crashes, freezes,
//! handovers, failed commits, clock steps, edits, pauses and redeliveries. Afterwards an outside record of what was sent
//! must agree with a plain model of what should have been.
//!
//! `DOWNBEAT_SEEDS=0..10000 cargo test --release -p downbeat-engine simulation` runs the long version.

#[path = "../../../../downbeat-scheduler/tests/suite/database.rs"]
mod database;
#[path = "../../../../downbeat-scheduler/tests/suite/inputs.rs"]
mod inputs;
mod node;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use downbeat_core::Time;
use downbeat_core::event::Event;
use downbeat_core::run::{Cause, RunState};
use downbeat_core::run_id::RunId;
use downbeat_scheduler::{Batch, Changes, Save, SaveRequest, Scheduler};
use downbeat_store::StoreError;
use rand::prelude::*;
use serde_json::{Value, json};
use tokio::sync::oneshot::error::TryRecvError;

use self::database::Database;
use self::inputs::{at, cron, document, event, event_ids, side};
use self::node::{InFlight, SimulatedNode};
use crate::mailbox::{FromCorrelator, Reply};
use crate::sources::Intake;

const STEPS: usize = 150;
const ORDERS: usize = 20;
const START: &str = "10:00:00";
/// Each timed schedule's name, its period in seconds, and its policies.
const TIMED: [(&str, i64, &str, &str); 4] = [
    ("all", 1, "all", "allow"),
    ("none", 2, "none", "allow"),
    ("latest", 3, "latest", "allow"),
    ("serial", 5, "all", "bufferAll"),
];

const ON_EVENTS: [&str; 2] = ["test.each", "test.join"];

struct Simulation {
    random: StdRng,
    nodes: Vec<SimulatedNode>,
    database: Database,
    unsent: Vec<Event>,
    unanswered: Vec<(Vec<Event>, Reply<(), StoreError>)>,
    acknowledged: Vec<Event>,
    /// What each start stood for, and the run ids that it was sent under.
    sent: BTreeMap<(String, String), BTreeSet<RunId>>,
    /// Which of the hard cases have come about.
    met: BTreeSet<&'static str>,
}

/// Each version is an edit of every schedule. The last moves the events to other shards.
fn definitions(version: u32) -> SaveRequest {
    let target = json!({ "http": { "url": "http://127.0.0.1:9/" } });
    let timed = TIMED.map(|(name, period, catchup, overlap)| {
        let block = json!({ "catchup": catchup, "overlap": overlap, "target": target });
        let mut definition = cron(name, &format!("*/{period} * * * * *"), block);
        definition["description"] = version.to_string().into();
        definition
    });
    let overlap = if version == 2 { "bufferAll" } else { "allow" };
    let block = json!({ "timeout": format!("PT{}H", version + 1), "overlap": overlap, "target": target });
    let join =
        document("join", json!({ "on": { "all": [side("paid", "order"), side("shipped", "order")] } }), block.clone());
    let each = document("each", json!({ "on": { "one": { "with": { "type": "paid" } } } }), block);
    let text = Value::from_iter(timed.into_iter().chain([join, each])).to_string();
    let parsed = downbeat_core::definition::read(&text).unwrap();
    SaveRequest { actor: "test".into(), save: Save::Apply(parsed, Default::default()) }
}

impl SimulatedNode {
    /// Has the dispatcher do something in its next cycle.
    fn request(&mut self, request: impl FnOnce(&mut Scheduler) + Send + 'static) {
        let mut reply = self.node.dispatcher.run(|scheduler| {
            request(scheduler);
            Ok(())
        });
        self.dispatcher.work();
        reply.try_recv().unwrap().unwrap();
    }

    fn save(&mut self, version: u32) {
        self.request(move |scheduler| drop(scheduler.save(&[definitions(version)]).remove(0).unwrap()));
    }

    fn set_paused(&mut self, name: &'static str, paused: bool) {
        self.request(move |scheduler| {
            scheduler.set_paused("test", &[name.into()], paused, None).unwrap().remove(0).unwrap()
        });
    }

    /// How many of the correlator's changes are waiting to be committed.
    fn uncommitted(&self) -> usize {
        self.node.dispatcher.queues().events.iter().filter(|it| matches!(it, FromCorrelator::Changes(_))).count()
    }

    fn take_next_changes(&self) -> Option<Arc<Changes>> {
        match self.node.dispatcher.queues().events.pop_front_if(|it| matches!(it, FromCorrelator::Changes(_))) {
            Some(FromCorrelator::Changes(changes)) => Some(changes),
            _ => None,
        }
    }

    /// If it `is_stored`, only the reply to the commit is lost, and with it the effects.
    fn fail_commit(&mut self, is_stored: bool) {
        let changes = self.take_next_changes();
        if is_stored {
            let (changes, due) = (changes.clone(), Vec::from_iter(self.node.dispatcher.queues().due.iter().copied()));
            self.request(move |scheduler| {
                changes.inspect(|changes| drop(scheduler.commit(changes)));
                scheduler.settle(&due).unwrap();
                scheduler.take_effects();
                scheduler.recover();
            });
        }
        if let Some(changes) = changes {
            let error = if is_stored { StoreError::Unavailable } else { StoreError::Contended };
            self.node.correlator.refuse(changes, &error("an injected fault".into()));
        }
    }
}

impl Simulation {
    fn new(database: Database, seed: u64) -> Simulation {
        let mut random = StdRng::seed_from_u64(seed);
        database.set_time(at(START));
        let mut nodes: Vec<_> = (0..random.random_range(1..=3)).map(|_| SimulatedNode::start(&database)).collect();
        nodes[0].save(0);
        let halves = (0..ORDERS).flat_map(|order| {
            ["paid", "shipped"].map(|kind| event(kind, &format!("{kind}{order:02}"), json!({ "order": order })))
        });
        let mut unsent: Vec<_> = halves.collect();
        unsent.shuffle(&mut random);
        let (unanswered, acknowledged, sent, met) = Default::default();
        Simulation { random, nodes, database, unsent, unanswered, acknowledged, sent, met }
    }

    fn pass(&self, millis: u64) {
        self.database.set_time(self.database.now() + Duration::from_millis(millis));
    }

    fn step(&mut self) {
        let millis = 10 * self.random.random_range(0..25);
        self.pass(millis);
        let index = self.random.random_range(0..self.nodes.len());
        if self.nodes[index].frozen_until > self.database.now() {
            return;
        }
        let has_events = self.random.random_bool(0.12);
        for _ in 0..if has_events { 2 } else { 0 } {
            let count = self.random.random_range(0..3);
            self.publish(index, count);
            self.nodes[index].correlator.work();
        }
        if self.random.random_bool(if has_events { 0.6 } else { 0.1 }) {
            self.disturb(index);
        }
        for _ in 0..self.random.random_range(0..16) {
            self.work_one_part(index);
        }
        self.follow_up(index);
    }

    fn disturb(&mut self, index: usize) {
        let (other, random) = (self.random.random_range(0..self.nodes.len()), &mut self.random);
        let (node, has_two) = (self.nodes[index].node.clone(), self.nodes[index].uncommitted() == 2);
        let case = match random.random_range(0..20) {
            0 => {
                self.restart(index);
                "a crash"
            }
            1 => {
                self.nodes[index].frozen_until = self.database.now() + Duration::from_secs(random.random_range(1..9));
                "a freeze"
            }
            2..4 => {
                node.leaving.store(true, SeqCst);
                self.nodes[index].renew_lease();
                "a handover"
            }
            4..6 => {
                let skew =
                    if random.random() { random.random_range(-3000..0) } else { random.random_range(0..600_000) };
                self.nodes[index].clock.skew.store(skew, SeqCst);
                "a clock step"
            }
            6 => {
                node.dispatcher.reload();
                self.nodes[index].has_reloaded = true;
                "a reload"
            }
            7..13 => {
                self.nodes[index].fail_commit(random.random_bool(0.3));
                "a failed commit"
            }
            13..17 => {
                self.nodes[other].save(random.random_range(0..3));
                "an edit"
            }
            _ => {
                self.nodes[other].set_paused(ON_EVENTS[random.random_range(0..2)], random.random());
                "a pause"
            }
        };
        self.met.extend(has_two.then_some(case));
    }

    fn restart(&mut self, index: usize) {
        self.check_for_panics();
        self.nodes[index] = SimulatedNode::start(&self.database);
    }

    fn work_one_part(&mut self, index: usize) {
        let node = &mut self.nodes[index];
        match self.random.random_range(0..12) {
            0 => node.renew_lease(),
            1 => node.heartbeat(),
            2 => _ = node.fire_timers(),
            3..6 => _ = node.dispatcher.work(),
            6..9 => _ = node.correlator.work(),
            9..11 => _ = self.deliver(index),
            _ => {
                for attempt in (0..node.in_flight.len()).rev() {
                    if self.random.random_bool(0.6) {
                        node.answer(attempt, self.random.random_bool(0.9));
                    }
                }
            }
        }
    }

    /// Sends `count` events that have not been acknowledged, and perhaps one again that has.
    fn publish(&mut self, index: usize, count: usize) {
        let fresh = self.unsent.split_off(self.unsent.len().saturating_sub(count));
        let again = self.acknowledged.choose(&mut self.random).filter(|_| self.random.random());
        let intake = Intake::new(self.nodes[index].node.clone());
        let events = fresh.iter().chain(again).map(|event| intake.prepare(event.clone())).collect();
        self.unanswered.push((fresh, intake.submit(Batch { events, ..Batch::default() })));
    }

    /// Reads the answers to batches, and replaces the node if it has left.
    fn follow_up(&mut self, index: usize) {
        self.unanswered.retain_mut(|(events, reply)| {
            match reply.try_recv() {
                Err(TryRecvError::Empty) => return true,
                Ok(Ok(())) => self.acknowledged.append(events),
                Ok(Err(_)) | Err(TryRecvError::Closed) => self.unsent.append(events),
            }
            false
        });
        let node = &mut self.nodes[index];
        if node.node.leaving.load(SeqCst) && node.node.shards_owned.load(SeqCst) == 0 && !node.in_flight.is_empty() {
            self.met.insert("an attempt in flight at a handover");
        }
        if node.sign_off() {
            self.restart(index);
        }
    }

    /// Records what reaches the target. Returns whether anything did.
    fn deliver(&mut self, index: usize) -> bool {
        let begun = self.nodes[index].deliver();
        for InFlight { report, .. } in self.nodes[index].in_flight.iter().rev().take(begun) {
            let run = &report.run;
            assert!(run.scheduled_at <= self.database.now(), "{run:?} was sent early");
            let sound = self.nodes.iter().filter(|it| it.node.may_send() && !it.has_reloaded);
            let out = sound
                .flat_map(|it| it.in_flight.iter().filter(|out| out.sender == it.node.lease.leased_as.load(SeqCst)));
            assert!(out.filter(|out| out.report.run.id == run.id).count() <= 1, "{run:?} is out twice at once");
            let stands_for =
                if run.cause == Cause::Event { event_ids(run).join(" ") } else { run.scheduled_at.to_string() };
            self.sent.entry((report.revision.schedule.name.to_string(), stands_for)).or_default().insert(run.id);
        }
        begun > 0
    }

    /// Every part of a node works until none has anything left to do at this instant.
    fn work_until_idle(&mut self, index: usize) {
        self.nodes[index].renew_lease();
        self.nodes[index].heartbeat();
        for _ in 0..1000 {
            let node = &mut self.nodes[index];
            (0..node.in_flight.len()).for_each(|_| node.answer(0, true));
            let worked = self.deliver(index);
            let node = &mut self.nodes[index];
            if !(worked | node.fire_timers() | node.correlator.work() | node.dispatcher.work()) {
                return self.follow_up(index);
            }
        }
        panic!("a node never comes to rest");
    }

    fn calm_down(&mut self) {
        self.nodes.iter().for_each(|node| node.clock.skew.store(0, SeqCst));
        ON_EVENTS.into_iter().for_each(|name| self.nodes[0].set_paused(name, false));
        let tables = ["runs WHERE state < 2", "inbox", "notices", "waiting", "kept_starts", "jobs"];
        let left = |database: &Database| tables.map(|table| (table, database.count(table)));
        for round in 0..300 {
            self.pass(410);
            if !self.unsent.is_empty() {
                self.publish(0, usize::MAX);
            }
            (0..self.nodes.len()).for_each(|index| self.work_until_idle(index));
            // By then the leases of the crashed nodes have run out.
            let is_sent = round > 14 && self.unsent.is_empty() && self.unanswered.is_empty();
            if is_sent && left(&self.database).iter().all(|&(_, count)| count == 0) {
                return;
            }
        }
        panic!("some work never ended: {:?}", left(&self.database));
    }

    /// The actors catch them.
    fn check_for_panics(&self) {
        assert!(self.nodes.iter().all(|it| it.node.metrics.actor_restarts.get() == 0), "an actor panicked");
    }

    fn check(&self) {
        self.check_for_panics();
        let doubled: Vec<_> = self.sent.iter().filter(|(_, ids)| ids.len() > 1).collect();
        assert!(doubled.is_empty(), "sent under several run ids: {doubled:?}");
        let sent_by = |name: &str| {
            self.sent.keys().filter(|(schedule, _)| schedule == name).map(|(_, what)| what.clone()).collect::<Vec<_>>()
        };
        assert_eq!(sent_by("test.each"), (0..ORDERS).map(|order| format!("paid{order:02}")).collect::<Vec<_>>());
        assert_eq!(
            sent_by("test.join"),
            (0..ORDERS).map(|order| format!("paid{order:02} shipped{order:02}")).collect::<Vec<_>>()
        );
        let missed = self.database.sql(&format!("SELECT id FROM runs WHERE state = {}", RunState::Missed as u8));
        let missed = self.nodes[0].node.store.read(|reader| reader.runs_by_number(missed)).unwrap();
        for (name, period, catchup, _) in TIMED {
            let slots = |from: Time, to: Time| {
                (from.millis()..=to.millis())
                    .step_by(period as usize * 1000)
                    .map(|slot| Time::from_millis(slot).to_string())
            };
            let mut accounted = sent_by(name);
            for range in missed
                .iter()
                .filter(|stored| &*stored.revision.schedule.name == name)
                .map(|stored| stored.run.detail().unwrap().missed.unwrap())
            {
                assert!(catchup != "all" && slots(range.from, range.to).count() as u64 == range.count);
                accounted.extend(slots(range.from, range.to));
            }
            accounted.sort();
            assert_eq!(
                accounted,
                slots(at(START), self.database.now()).skip(1).collect::<Vec<_>>(),
                "the slots of {name}"
            );
        }
    }
}

/// Returns the hard cases that came about.
fn simulate(database: fn() -> Database, usual_seeds: &str) -> BTreeSet<&'static str> {
    let seeds = std::env::var("DOWNBEAT_SEEDS").unwrap_or(usual_seeds.into());
    let (first, end) = seeds.split_once("..").expect("DOWNBEAT_SEEDS is a range, such as 0..100");
    let run = |seed| {
        println!("seed {seed}");
        let mut simulation = Simulation::new(database(), seed);
        (0..STEPS).for_each(|_| simulation.step());
        simulation.calm_down();
        simulation.check();
        simulation.met
    };
    (first.parse().unwrap()..end.parse().unwrap()).flat_map(run).collect()
}

#[test]
fn on_sqlite_nothing_is_lost_doubled_or_early() {
    let met = simulate(Database::sqlite, "0..40");
    let wanted = ["an edit", "a pause", "a failed commit", "a handover", "an attempt in flight at a handover"];
    let is_chosen = std::env::var_os("DOWNBEAT_SEEDS").is_some();
    assert!(is_chosen || wanted.iter().all(|case| met.contains(case)), "the seeds only brought about {met:?}");
}

#[test]
#[ignore = "needs PostgreSQL: run tests/run"]
fn on_postgres_nothing_is_lost_doubled_or_early() {
    simulate(Database::postgres, "0..5");
}

//! Several nodes under a seeded storm of crashes, freezes, lost hints, clock steps, saves and redeliveries. Afterwards
//! an outside record of what was sent must agree with a plain model of what should have been.
//!
//! `DOWNBEAT_SEEDS=0..10000 cargo test --release -p downbeat-store simulation` runs the long version.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use downbeat_core::Time;
use downbeat_core::event::Event;
use downbeat_core::run::{Cause, RunState};
use downbeat_core::run_id::RunId;
use downbeat_store::ledger::Report;
use rand::prelude::*;
use serde_json::{Value, json};

use crate::database::Database;
use crate::events::side;
use crate::node::TestNode;
use crate::world::{at, cron, document, event, event_ids};

const STEPS: usize = 60;
const ORDERS: usize = 8;
const START: &str = "10:00:00";
/// Each timed schedule's name, its period in seconds, and its policies.
const TIMED: [(&str, i64, &str, &str); 4] = [
    ("all", 1, "all", "allow"),
    ("none", 2, "none", "allow"),
    ("latest", 3, "latest", "allow"),
    ("serial", 5, "all", "bufferAll"),
];

struct Simulation {
    database: Database,
    random: StdRng,
    nodes: Vec<TestNode>,
    /// For each node, until when it does nothing.
    frozen_until: Vec<Time>,
    unacknowledged: Vec<Event>,
    acknowledged: Vec<Event>,
    /// What each start stood for, and the run ids that it was sent under.
    sent: BTreeMap<(String, String), BTreeSet<RunId>>,
}

fn definitions(note: u32) -> String {
    let timed = TIMED.map(|(name, period, catchup, overlap)| {
        cron(name, &format!("*/{period} * * * * *"), json!({ "catchup": catchup, "overlap": overlap }))
    });
    let block = json!({ "timeout": format!("PT{}H", note + 1) });
    let join =
        document("join", json!({ "on": { "all": [side("paid", "order"), side("shipped", "order")] } }), block.clone());
    let each = document("each", json!({ "on": { "one": { "with": { "type": "paid" } } } }), block);
    let with_note = |mut definition: Value| {
        definition["description"] = note.to_string().into();
        definition
    };
    Value::from_iter(timed.map(with_note).into_iter().chain([join, each])).to_string()
}

impl Simulation {
    fn new(database: Database, seed: u64) -> Simulation {
        let mut random = StdRng::seed_from_u64(seed);
        database.set_time(at(START));
        let mut nodes: Vec<_> = (0..random.random_range(1..=3)).map(|_| TestNode::start(&database, |_| {})).collect();
        nodes[0].apply(&definitions(0)).unwrap();
        let halves = (0..ORDERS).flat_map(|order| {
            ["paid", "shipped"].map(|kind| event(kind, &format!("{kind}{order}"), json!({ "order": order })))
        });
        let mut unacknowledged: Vec<_> = halves.collect();
        unacknowledged.shuffle(&mut random);
        let frozen_until = vec![Time::MIN; nodes.len()];
        Simulation {
            database,
            random,
            nodes,
            frozen_until,
            unacknowledged,
            acknowledged: Vec::new(),
            sent: BTreeMap::new(),
        }
    }

    fn step(&mut self) {
        let now = self.database.now() + Duration::from_millis(self.random.random_range(0..700));
        self.database.set_time(now);
        let index = self.random.random_range(0..self.nodes.len());
        if self.frozen_until[index] > now {
            return;
        }
        let node = &mut self.nodes[index];
        match self.random.random_range(0..100) {
            0..4 => *node = TestNode::start(&self.database, |_| {}),
            4..7 => self.frozen_until[index] = now + Duration::from_secs(self.random.random_range(1..9)),
            7..9 => {
                node.lease.prepare_to_leave();
                node.keep_lease();
                node.lease.leave().unwrap();
                *node = TestNode::start(&self.database, |_| {});
            }
            9..13 => {
                node.skew.store(self.random.random_range(-3000..600_000), SeqCst);
                node.ledger.note_downtime(node.now().min(now));
            }
            // A commit's reply is lost, and with it the effects.
            13..17 => {
                node.ledger.settle(&node.due()).unwrap();
                node.ledger.take_effects();
                node.ledger.recover();
            }
            17..22 => _ = node.apply(&definitions(self.random.random_range(0..3))).unwrap(),
            22..50 => {
                let fresh = self
                    .unacknowledged
                    .split_off(self.unacknowledged.len().saturating_sub(self.random.random_range(0..3)));
                let events: Vec<_> =
                    fresh.iter().chain(self.acknowledged.choose_multiple(&mut self.random, 2)).cloned().collect();
                node.ledger.intake(&[node.batch(&events)]).unwrap();
                self.acknowledged.extend(fresh);
            }
            // It works on without having looked at its lease.
            50..60 => node.work().unwrap(),
            _ => self.work(index, 0.8),
        }
        self.nodes[index].absorb();
    }

    /// Sends what is due, and reports it with the chance `reported`.
    fn work(&mut self, index: usize, reported: f64) {
        let (node, true_time) = (&mut self.nodes[index], self.database.now());
        node.keep_lease();
        node.work().unwrap();
        let mut reports = Vec::new();
        for ticket in node.tickets.values() {
            let mut run = ticket.run.clone();
            assert!(run.scheduled_at <= true_time, "{run:?} was recorded early");
            let stands_for =
                if run.cause == Cause::Event { event_ids(&run).join(" ") } else { run.scheduled_at.to_string() };
            self.sent.entry((ticket.revision.schedule.name.to_string(), stands_for)).or_default().insert(run.id);
            run.start(true_time);
            run.end(RunState::Succeeded, None, true_time);
            reports.extend(self.random.random_bool(reported).then(|| Report::new(run, ticket.revision.clone())));
        }
        for report in &reports {
            node.tickets.remove(&report.run.id.number);
        }
        node.ledger.report(&reports).unwrap();
        node.absorb();
    }

    fn calm_down(&mut self) {
        let events = std::mem::take(&mut self.unacknowledged);
        let batch = self.nodes[0].batch(&events);
        self.nodes[0].ledger.intake(&[batch]).unwrap();
        self.nodes.iter().for_each(|node| node.skew.store(0, SeqCst));
        for round in 0..60 {
            if round < 6 {
                self.database.set_time(self.database.now() + Duration::from_secs(1));
            } else if round > 9 && self.database.count("runs WHERE state < 2") + self.database.count("inbox") == 0 {
                return;
            }
            (0..self.nodes.len()).for_each(|index| self.work(index, 1.0));
        }
        panic!("some runs never ended");
    }

    fn check(&self) {
        let doubled: Vec<_> = self.sent.iter().filter(|(_, ids)| ids.len() > 1).collect();
        assert!(doubled.is_empty(), "sent under several run ids: {doubled:?}");
        let sent_by = |name: &str| {
            self.sent.keys().filter(|(schedule, _)| schedule == name).map(|(_, what)| what.clone()).collect::<Vec<_>>()
        };
        assert_eq!(sent_by("test.each"), (0..ORDERS).map(|order| format!("paid{order}")).collect::<Vec<_>>());
        assert_eq!(
            sent_by("test.join"),
            (0..ORDERS).map(|order| format!("paid{order} shipped{order}")).collect::<Vec<_>>()
        );
        let missed = self.database.sql(&format!("SELECT id FROM runs WHERE state = {}", RunState::Missed as u8));
        let missed = self.nodes[0].store.read(|reader| reader.runs_by_number(missed)).unwrap();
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

fn simulate(database: fn() -> Database, usual_seeds: &str) {
    let seeds = std::env::var("DOWNBEAT_SEEDS").unwrap_or(usual_seeds.into());
    let (first, end) = seeds.split_once("..").expect("DOWNBEAT_SEEDS is a range, such as 0..100");
    for seed in first.parse().unwrap()..end.parse().unwrap() {
        println!("seed {seed}");
        let mut simulation = Simulation::new(database(), seed);
        (0..STEPS).for_each(|_| simulation.step());
        simulation.calm_down();
        simulation.check();
    }
}

#[test]
fn on_sqlite_nothing_is_lost_doubled_or_early() {
    simulate(Database::sqlite, "0..200");
}

#[test]
#[ignore = "needs PostgreSQL: run tests/run"]
fn on_postgres_nothing_is_lost_doubled_or_early() {
    simulate(Database::postgres, "0..5");
}

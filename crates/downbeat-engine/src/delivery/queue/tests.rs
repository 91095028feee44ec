//! The queue on a simulated clock, with a simulated target.

use std::num::NonZeroUsize;

use downbeat_core::definition;
use downbeat_core::key::RevisionId;
use downbeat_core::run::Transition;
use downbeat_core::run_id::RunId;
use serde_json::{Value, json};

use super::*;
use crate::settings::Limit;

const HOST: &str = "127.0.0.1:9";
const HANGS: u64 = 600_000;
const TICK: i64 = 0;

struct Simulation {
    queue: Queue,
    millis: u64,
    target: Value,
    revisions: FxHashMap<i64, Arc<Revision>>,
    runs: FxHashMap<i64, Run>,
    /// For a schedule and a time, how long an answer takes and what it is.
    answer: fn(i64, u64) -> (u64, Health),
    out: Vec<(u64, Health, Attempt)>,
    most_out: usize,
    /// The schedule, number and lateness of each start that succeeded.
    started: Vec<(i64, i64, Duration)>,
    attempts: usize,
}

impl Simulation {
    fn new(concurrency: usize, answer: fn(i64, u64) -> (u64, Health)) -> Simulation {
        let mut settings = Settings::new("");
        settings.limits.insert(HOST.into(), Limit { concurrency: NonZeroUsize::new(concurrency), rate: None });
        let mut queue = Queue::new(settings);
        queue.set_mode(Mode { may_send: true, ..Mode::default() });
        Simulation {
            queue,
            millis: 0,
            target: json!({ "http": { "url": format!("http://{HOST}/") } }),
            revisions: FxHashMap::default(),
            runs: FxHashMap::default(),
            answer,
            out: Vec::new(),
            most_out: 0,
            started: Vec::new(),
            attempts: 0,
        }
    }

    fn now(&self) -> Now {
        let monotonic = Duration::from_millis(self.millis);
        Now { wall: RunId { number: 0, salt: 0 }.created_at() + monotonic, monotonic }
    }

    fn add(&mut self, schedule: i64, count: usize) {
        let now = self.now();
        let revision = self.revisions.entry(schedule).or_insert_with(|| {
            let json = json!({ "name": format!("s{schedule}"), "cronExpression": "* * * * * *", "downbeat": { "target": self.target } });
            let (id, key) = (RevisionId(schedule), ScheduleKey(schedule));
            Arc::new(Revision { id, key, schedule: definition::read(&json.to_string()).unwrap().definitions.remove(0).schedule })
        });
        for _ in 0..count {
            let number = self.runs.len() as i64;
            let mut run = Run::of(revision, RunId { number, salt: number * 7919 }, Cause::Cron, now.wall);
            run.due_at = Some(now.wall);
            self.runs.insert(number, run.clone());
            self.queue.deliver(
                vec![],
                vec![RunUpdate { run, revision: revision.clone(), origin: Origin::Announced }],
                now,
            );
        }
    }

    /// The schedule [`TICK`] gets a run each second.
    fn run_for(&mut self, seconds: u64) {
        for _ in 0..seconds * 200 {
            if self.millis.is_multiple_of(1000) {
                self.add(TICK, 1);
            }
            let (now, millis) = (self.now(), self.millis);
            for (_, health, Attempt { claim, revision, .. }) in self.out.extract_if(.., |out| out.0 <= millis) {
                let mut run = self.runs[&claim.number].clone();
                let transition = match health {
                    Health::Well => Transition::Accepted { sent_at: now.wall, output: None },
                    _ => {
                        Transition::Failed { reason: "no".into(), retry: Some(Duration::ZERO), may_have_started: false }
                    }
                };
                run.apply(transition, &revision.schedule, now.wall);
                self.queue.finish(Finished { claim, result: Ok((Box::new(Report::new(run, revision)), health)) }, now);
            }
            self.queue.maintain(now);
            self.queue.poll(now);
            self.queue.take_actions().into_iter().for_each(|action| self.act(action, now));
            self.most_out = self.most_out.max(self.out.len());
            self.millis += 5;
        }
    }

    fn act(&mut self, action: Action, now: Now) {
        match action {
            Action::Attempt(attempt) => {
                let (schedule, number) = (attempt.revision.key.0, attempt.claim.number);
                let (takes, health) = (self.answer)(schedule, self.millis);
                if health == Health::Well {
                    self.started.push((schedule, number, now.wall.since(self.runs[&number].scheduled_at)));
                }
                self.attempts += 1;
                self.out.push((self.millis + takes, health, attempt));
            }
            Action::Report(report) => {
                let (number, Report { run, revision, .. }) = (report.run.id.number, *report);
                self.runs.insert(number, run.clone());
                self.queue.deliver(vec![number], vec![RunUpdate { run, revision, origin: Origin::Announced }], now);
            }
            _ => {}
        }
    }

    fn assert_on_time(&self, schedule: i64, count: usize) {
        let lateness = Vec::from_iter(self.started.iter().filter(|start| start.0 == schedule).map(|start| start.2));
        assert_eq!(lateness.len(), count);
        assert!(lateness.iter().all(|late| late.as_millis() <= 150), "{lateness:?}");
    }
}

#[test]
fn a_schedule_is_on_time_beside_any_noisy_ones() {
    type Answer = fn(i64, u64) -> (u64, Health);
    let answers: [Answer; 4] = [
        |schedule, _| (if schedule == TICK { 5 } else { HANGS }, Health::Well),
        |schedule, millis| (if schedule == TICK || millis < 2000 { 5 } else { HANGS }, Health::Well),
        |schedule, _| (if schedule <= 20 { 50 } else { 120 }, Health::Well),
        |schedule, _| (5, if schedule == TICK { Health::Well } else { Health::Refusing }),
    ];
    for answer in answers {
        for (schedules, runs) in [(1, 2000), (20, 100), (500, 2)] {
            let mut simulation = Simulation::new(0, answer);
            simulation.run_for(1);
            for _ in 0..3 {
                (1..=schedules).for_each(|schedule| simulation.add(schedule, runs));
                simulation.run_for(2);
            }
            simulation.assert_on_time(TICK, 7);
        }
    }
}

#[test]
fn a_new_schedule_gets_past_hundreds_that_hang_and_overflow_is_bounded() {
    let mut simulation = Simulation::new(0, |schedule, _| (if schedule <= TICK { 5 } else { HANGS }, Health::Well));
    (1..=1500).for_each(|schedule| simulation.add(schedule, 1));
    simulation.run_for(2);
    simulation.add(-1, 1);
    simulation.run_for(1);
    simulation.assert_on_time(-1, 1);
    assert!(simulation.most_out < 120, "{}", simulation.most_out);
    simulation.run_for(120);
    assert_eq!(simulation.most_out, 1024);
}

#[test]
fn an_operators_limit_is_never_exceeded_and_keeps_a_place() {
    let mut simulation = Simulation::new(8, |schedule, _| (if schedule == TICK { 5 } else { HANGS }, Health::Well));
    simulation.run_for(1);
    simulation.add(1, 100);
    simulation.run_for(3);
    simulation.assert_on_time(TICK, 4);
    (2..300).for_each(|schedule| simulation.add(schedule, 1));
    simulation.run_for(3);
    assert_eq!(simulation.most_out, 8);
}

#[test]
fn a_schedule_that_is_refused_backs_off_and_recovers() {
    let mut simulation = Simulation::new(0, |schedule, millis| {
        (5, if schedule == TICK || millis > 10_000 { Health::Well } else { Health::Refusing })
    });
    simulation.add(1, 2000);
    simulation.run_for(10);
    assert!(simulation.attempts < 120, "{}", simulation.attempts);
    simulation.run_for(20);
    assert_eq!(simulation.started.len(), 2030);
    assert_eq!(simulation.queue.run_count(), 0);
}

#[test]
fn keyed_records_keep_their_order_across_an_outage() {
    let mut simulation = Simulation::new(0, |_, millis| match millis {
        1000..4000 => (5, Health::Unreachable),
        _ => (5, Health::Well),
    });
    simulation.target = json!({ "kafka": { "topic": "t", "key": "${ .schedule }" } });
    for _ in 0..30 {
        simulation.add(TICK, 99);
        simulation.run_for(1);
    }
    assert_eq!(Vec::from_iter(simulation.started.iter().map(|start| start.1)), Vec::from_iter(0..3000));
    assert!(simulation.most_out >= 100);
    assert!(simulation.queue.sequences.is_empty());
}

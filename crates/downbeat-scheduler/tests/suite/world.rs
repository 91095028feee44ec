//! One node on one store, and the verbs that the tests are written in.

use std::time::Duration;

use downbeat_core::Time;
use downbeat_core::event::Event;
use downbeat_core::run::{Run, RunState};
use downbeat_scheduler::{Batch, ChangeKind, Report, Scheduler, SchedulerSettings};
use downbeat_store::Refusal;
use downbeat_store::query::StoredSchedule;
use serde_json::Value;

use crate::database::Database;
use crate::inputs::at;
use crate::node::TestNode;

pub struct World {
    pub database: Database,
    node: Option<TestNode>,
    pub configure: fn(&mut SchedulerSettings),
    /// Whether runs succeed as soon as they are due. Otherwise they stay open until the test ends them.
    pub succeeding: bool,
    /// Every run that was sent, in order.
    pub sent: Vec<Run>,
}

pub fn times(texts: &[&str]) -> Vec<Time> {
    texts.iter().map(|text| at(text)).collect()
}

impl World {
    pub fn on(database: Database) -> World {
        World { database, node: None, configure: |_| {}, succeeding: true, sent: Vec::new() }
    }

    /// Starts the node, after stopping it as a crash would if it is running.
    pub fn start(&mut self, time: &str) {
        self.crash();
        self.database.set_time(at(time));
        let mut node = TestNode::start(&self.database, self.configure);
        node.keep_lease();
        self.node = Some(node);
        self.work();
    }

    pub fn crash(&mut self) {
        self.node.take().into_iter().for_each(|mut node| node.lease.leave().unwrap());
    }

    pub fn node(&mut self) -> &mut TestNode {
        self.node.as_mut().unwrap()
    }

    pub fn work(&mut self) {
        loop {
            self.node().work().unwrap();
            let (now, node) = (self.database.now(), self.node.as_ref().unwrap());
            let is_due = |run: &&Run| run.state == RunState::Pending && run.due_at.is_some_and(|due| due <= now);
            let due: Vec<Run> = node.unfinished.values().map(|update| &update.run).filter(is_due).cloned().collect();
            if due.is_empty() || node.scheduler.is_on_hold() {
                return;
            }
            let succeeding = self.succeeding;
            self.report(&due, |run| {
                assert!(run.scheduled_at <= now, "a run was sent early");
                run.start(now);
                if succeeding { run.end(RunState::Succeeded, None, now) } else { run.due_at = Some(Time::MAX) }
            });
            self.sent.extend(due);
        }
    }

    fn report(&mut self, runs: &[Run], change: impl Fn(&mut Run)) {
        let node = self.node();
        let updates = runs.iter().map(|run| node.unfinished.remove(&run.id.number).expect("the run is open"));
        let mut reports: Vec<Report> = updates.map(|update| Report::new(update.run, update.revision)).collect();
        reports.iter_mut().for_each(|report| change(&mut report.run));
        node.scheduler.report(&reports).unwrap();
    }

    /// Ends the `index`th run that was sent.
    pub fn end(&mut self, index: usize, state: RunState) {
        self.end_with(index, state, "null");
    }

    pub fn end_with(&mut self, index: usize, state: RunState, output: &str) {
        let now = self.database.now();
        let sent = self.sent[index].clone();
        let after = self.node().unfinished[&sent.id.number].revision.schedule.after.clone();
        self.report(&[sent], |run| {
            run.detail_mut().output = serde_json::from_str(output).unwrap();
            run.detail_mut().delay = after.as_ref().map(|after| after.after(run.output()));
            run.end(state, Some("as the test said"), now);
        });
        self.work();
    }

    /// Lets time pass, waking whenever the node has asked to be.
    pub fn until(&mut self, time: &str) {
        self.pass(at(time).since(self.database.now()));
    }

    pub fn pass(&mut self, span: Duration) {
        let end = self.database.now() + span;
        while self.database.now() < end {
            let (now, node) = (self.database.now(), self.node());
            let wanted =
                node.wakes.values().copied().chain(node.unfinished.values().filter_map(|update| update.run.due_at));
            let next = wanted.filter(|&wake| wake > now).min().unwrap_or(end).min(end);
            self.database.set_time(next);
            self.work();
        }
    }

    /// Moves the clock without waking the node, as when it is busy.
    pub fn jump(&mut self, time: &str) {
        self.database.set_time(at(time));
    }

    /// Moves the clock, and tells the node as its watcher would.
    pub fn step_clock(&mut self, time: &str) {
        self.jump(time);
        self.node().scheduler.note_downtime(at(time));
        self.work();
    }

    pub fn apply(&mut self, definition: Value) -> ChangeKind {
        let changes = self.node().apply(&definition.to_string()).unwrap();
        self.work();
        changes[0].kind
    }

    pub fn change<T>(&mut self, change: impl FnOnce(&mut Scheduler) -> Result<T, Refusal>) -> Result<T, Refusal> {
        let result = change(&mut self.node().scheduler);
        self.work();
        result
    }

    pub fn set_paused(&mut self, name: &str, paused: bool) {
        self.change(|scheduler| scheduler.set_paused("test", &[name.into()], paused, Some("testing"))?.remove(0))
            .unwrap();
    }

    pub fn publish(&mut self, events: &[Event]) {
        let batch = self.node().batch(events);
        self.intake(batch);
    }

    pub fn intake(&mut self, batch: Batch) {
        self.node().intake(batch).unwrap();
        self.work();
    }

    pub fn prune(&mut self) {
        self.node().prune();
    }

    pub fn schedule(&mut self, name: &str) -> StoredSchedule {
        self.node().store.read(|reader| reader.schedule(name)).unwrap().unwrap()
    }

    /// All of history, oldest first.
    pub fn runs(&mut self) -> Vec<Run> {
        let numbers = self.database.sql("SELECT id FROM runs");
        self.node()
            .store
            .read(|reader| reader.runs_by_number(numbers))
            .unwrap()
            .into_iter()
            .map(|stored| stored.run)
            .collect()
    }

    pub fn states(&mut self) -> Vec<RunState> {
        self.runs().iter().map(|run| run.state).collect()
    }

    pub fn runs_in(&mut self, state: RunState) -> Vec<Run> {
        self.runs().into_iter().filter(|run| run.state == state).collect()
    }

    pub fn sent_slots(&self) -> Vec<Time> {
        self.sent.iter().map(|run| run.scheduled_at).collect()
    }
}

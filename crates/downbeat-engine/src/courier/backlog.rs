//! Every unfinished run of this node's shards: asleep until it is due, queued in its lane, out, or reported.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use downbeat_core::Time;
use downbeat_core::key::{ScheduleKey, Shard};
use downbeat_store::ledger::{Origin, Report, Ticket};
use rustc_hash::{FxHashMap, FxHashSet};

use super::attempt::{Attempt, Finished, Result as AttemptResult};
use super::lane::{ENDINGS_LANE, Lane};
use super::parcel::{Class, Parcel, Stage, Stub};
use super::{CourierHandle, Letter};
use crate::node::Node;
use crate::targets::{Destination, Targets};

/// Past this, or with long to wait, a run is left on disk and read when its turn comes.
const MOST_BYTES: usize = 192 << 20;
const LONGEST_KEPT_ASLEEP: Duration = Duration::from_secs(2);
const SURVEY_EVERY: Duration = Duration::from_secs(1);
const REST_AFTER_TROUBLE: Duration = Duration::from_secs(1);

pub struct Backlog {
    node: Arc<Node>,
    targets: Arc<Targets>,
    courier: CourierHandle,
    parcels: FxHashMap<i64, Parcel>,
    lanes: FxHashMap<Arc<str>, Lane>,
    /// Lanes where something has changed, or that a limit keeps waiting for time to pass.
    stirred: FxHashSet<Arc<str>>,
    asleep: BinaryHeap<Reverse<(Time, Stub)>>,
    /// For each catch-up that has a run out, those that stepped aside for it.
    in_order: FxHashMap<ScheduleKey, Vec<Stub>>,
    reports: Vec<Report>,
    offers: u64,
    bytes: usize,
    surveyed_at: Duration,
}

impl Backlog {
    pub fn new(node: Arc<Node>, targets: Arc<Targets>, courier: CourierHandle) -> Backlog {
        node.full_lanes.clear();
        let (parcels, lanes, stirred, asleep, in_order, reports, offers, bytes, surveyed_at) = Default::default();
        Backlog {
            node,
            targets,
            courier,
            parcels,
            lanes,
            stirred,
            asleep,
            in_order,
            reports,
            offers,
            bytes,
            surveyed_at,
        }
    }

    pub(super) fn read(&mut self, letter: Letter) {
        match letter {
            Letter::Deliver(reported, tickets) => {
                reported.into_iter().for_each(|number| drop(self.remove(number)));
                let now = self.node.clock.now();
                tickets.into_iter().for_each(|ticket| self.offer(ticket, now));
            }
            Letter::Finished(finished) => self.finish(finished),
            Letter::Drop(shards, told) => {
                let in_flight = self.drop_shards(&shards, told.is_none());
                told.map(|told| told.send(in_flight));
            }
            Letter::ForgetReported => self.parcels.retain(|_, parcel| !matches!(parcel.stage, Stage::Reported)),
        }
    }

    /// Sends what can be sent. Returns how long until more can be.
    pub fn work(&mut self) -> Duration {
        if !self.reports.is_empty() {
            self.node.mailbox.report(self.reports.drain(..));
        }
        let (now, monotonic) = (self.node.clock.now(), self.node.clock.monotonic());
        while let Some(&Reverse((_, stub))) = self.asleep.peek().filter(|Reverse((due, _))| *due <= now) {
            self.asleep.pop();
            self.enqueue(stub, now);
        }
        if monotonic >= self.surveyed_at + SURVEY_EVERY {
            self.survey(now, monotonic);
        }
        self.node.unfinished_runs.store(self.parcels.len(), SeqCst);
        let mut pause = self.asleep.peek().map_or(Duration::MAX, |Reverse((due, _))| due.since(now));
        if !self.node.may_send() || self.node.on_hold.load(SeqCst) {
            return Duration::MAX;
        }
        for name in self.stirred.drain().collect::<Vec<_>>() {
            self.send_from(&name, monotonic);
            let lane = self.lane(&name);
            let rate_wait = lane.rate_wait(monotonic);
            if lane.has_queued() && (rate_wait.is_some() || lane.breaker.is_open()) {
                pause = pause.min(rate_wait.unwrap_or(Duration::MAX));
                self.stirred.insert(name);
            }
        }
        pause
    }

    fn lane(&mut self, name: &Arc<str>) -> &mut Lane {
        if !self.lanes.contains_key(name) {
            self.lanes.insert(name.clone(), Lane::new(name, &self.node.settings));
        }
        self.lanes.get_mut(name).expect("it has just been added")
    }

    fn waiting(&mut self, stub: Stub) -> Option<&mut Parcel> {
        self.parcels
            .get_mut(&stub.number)
            .filter(|parcel| parcel.offer == stub.offer && matches!(parcel.stage, Stage::Waiting))
    }

    fn offer(&mut self, ticket: Ticket, now: Time) {
        let (number, has_ended) = (ticket.run.id.number, ticket.run.state.has_ended());
        let destination = Destination::of(&ticket.revision.schedule, self.node.settings.conductor.is_some());
        let mut was_inherited = false;
        if let Some(known) = self.parcels.get(&number) {
            match &known.stage {
                Stage::Waiting if ticket.origin == Origin::Announced || has_ended => {}
                Stage::Out(attempt) if has_ended && matches!(destination, Destination::Workflow(_)) => {
                    return attempt.abort();
                }
                // An attempt's report brings a fresh ticket, so nothing is lost by passing over this one.
                _ => return,
            }
            was_inherited = self.remove(number).is_some_and(|old| old.inherited);
        }
        if has_ended || ticket.run.is_queued() {
            return;
        }
        let name = destination.lane();
        let lane = self.lanes.get_key_value(&*name).map_or_else(|| Arc::from(&*name), |(known, _)| known.clone());
        self.offers += 1;
        let (stub, mut parcel) =
            (Stub { number, offer: self.offers }, Parcel::new(ticket, self.offers, lane, was_inherited));
        if parcel.due > now + LONGEST_KEPT_ASLEEP || self.bytes > MOST_BYTES {
            parcel.run = None;
        }
        self.bytes += parcel.weight();
        if parcel.pending_since.is_some() {
            self.count_pending(&parcel.lane, 1);
        }
        let due = parcel.due;
        self.parcels.insert(number, parcel);
        if due <= now { self.enqueue(stub, now) } else { self.asleep.push(Reverse((due, stub))) }
    }

    fn count_pending(&mut self, name: &Arc<str>, change: isize) {
        let most = self.node.settings.most_pending;
        let lane = self.lane(name);
        let was_full = lane.pending >= most;
        lane.pending = lane.pending.saturating_add_signed(change);
        if was_full != (lane.pending >= most) {
            self.node.full_lanes.set(name, !was_full);
        }
    }

    fn remove(&mut self, number: i64) -> Option<Parcel> {
        let parcel = self.parcels.remove(&number)?;
        self.bytes -= parcel.weight();
        if parcel.pending_since.is_some() {
            self.count_pending(&parcel.lane, -1);
        }
        Some(parcel)
    }

    fn enqueue(&mut self, stub: Stub, now: Time) {
        let Some(parcel) = self.waiting(stub) else { return };
        let (name, class, deadline) = match parcel.deadline <= now || parcel.needs_no_target {
            true => (Arc::from(ENDINGS_LANE), Class::Live, Time::MAX),
            false => (parcel.lane.clone(), parcel.class, parcel.deadline),
        };
        let lane = self.lane(&name);
        lane.queues[class as usize].push_back(stub);
        lane.first_deadline = lane.first_deadline.min(deadline);
        self.stirred.insert(name);
    }

    fn send_from(&mut self, name: &Arc<str>, monotonic: Duration) {
        while let Some(stub) = self.lane(name).next(monotonic) {
            let Some(parcel) = self.waiting(stub) else { continue };
            let (class, turn) = (parcel.class, Some(parcel.schedule()).filter(|_| parcel.in_order && !name.is_empty()));
            if let Some(behind) = turn.and_then(|key| self.in_order.get_mut(&key)) {
                behind.push(stub);
                continue;
            }
            self.in_order.extend(turn.map(|key| (key, Vec::new())));
            self.lane(name).note_sent(class, monotonic);
            let parcel = self.parcels.get_mut(&stub.number).expect("it is waiting");
            self.bytes -= parcel.weight();
            let (run, revision, inherited) = (parcel.run.take(), parcel.revision.clone(), parcel.inherited);
            let finished = Finished::unless_told(stub.number, name.clone(), class, turn);
            parcel.stage =
                Stage::Out(Attempt { run, revision, inherited, finished }.spawn(&self.targets, self.courier.clone()));
        }
    }

    fn finish(&mut self, Finished { number, lane: name, class, turn, health, result }: Finished) {
        let monotonic = self.node.clock.monotonic();
        let behind = turn.and_then(|key| self.in_order.remove(&key)).unwrap_or_default();
        let lane = self.lane(&name);
        lane.out = lane.out.saturating_sub(1);
        lane.replays_out = lane.replays_out.saturating_sub(usize::from(class == Class::Replay));
        behind.into_iter().rev().for_each(|stub| lane.queues[Class::Replay as usize].push_front(stub));
        if &*name != ENDINGS_LANE {
            let was_open = lane.breaker.is_open();
            lane.breaker.record(health, monotonic);
            match (was_open, lane.breaker.is_open()) {
                (false, true) => {
                    tracing::warn!(target = &*name, "the target is failing; its runs wait while it is probed")
                }
                (true, false) => tracing::info!(target = &*name, "the target is back"),
                _ => {}
            }
        }
        self.stirred.insert(name);
        let Some(parcel) = self.parcels.get_mut(&number).filter(|parcel| matches!(parcel.stage, Stage::Out(_))) else {
            return;
        };
        parcel.stage = Stage::Reported;
        match result {
            AttemptResult::Report(report) => {
                if parcel.pending_since.take().is_some() {
                    let name = parcel.lane.clone();
                    self.count_pending(&name, -1);
                }
                self.reports.push(*report);
            }
            AttemptResult::Reread => self.node.mailbox.reread(parcel.shard, number),
            AttemptResult::Trouble if !self.node.leaving.load(SeqCst) => {
                (parcel.stage, parcel.inherited) = (Stage::Waiting, true);
                self.asleep
                    .push(Reverse((self.node.clock.now() + REST_AFTER_TROUBLE, Stub { number, offer: parcel.offer })));
            }
            AttemptResult::Trouble => self.node.mailbox.reread(parcel.shard, number),
        }
    }

    fn drop_shards(&mut self, shards: &[Shard], cut_off: bool) -> Vec<i64> {
        let shards: FxHashSet<Shard> = shards.iter().copied().collect();
        let (mut in_flight, mut waiting) = (Vec::new(), Vec::new());
        for (&number, parcel) in self.parcels.iter().filter(|(_, parcel)| shards.contains(&parcel.shard)) {
            match &parcel.stage {
                Stage::Waiting => waiting.push(number),
                Stage::Out(attempt) if cut_off => attempt.abort(),
                _ => in_flight.push(number),
            }
        }
        waiting.into_iter().for_each(|number| drop(self.remove(number)));
        in_flight
    }

    /// Ends runs whose deadline passed in a queue, lets go of what is unused, and takes the measurements.
    fn survey(&mut self, now: Time, monotonic: Duration) {
        let began = std::time::Instant::now();
        let overdue: Vec<_> = self.lanes.values_mut().filter(|lane| lane.first_deadline <= now).collect();
        let stubs: Vec<Stub> = overdue
            .into_iter()
            .flat_map(|lane| {
                lane.first_deadline = Time::MAX;
                std::mem::take(&mut lane.queues).into_iter().flatten()
            })
            .collect();
        stubs.into_iter().for_each(|stub| self.enqueue(stub, now));
        self.lanes.retain(|_, lane| !lane.is_unused(monotonic));
        if self.asleep.len() > 2 * self.parcels.len() + 1024 {
            self.asleep.retain(|Reverse((_, stub))| {
                self.parcels.get(&stub.number).is_some_and(|parcel| parcel.offer == stub.offer)
            });
        }
        if self.parcels.capacity() > 8 * self.parcels.len() + 4096 {
            self.parcels.shrink_to_fit();
        }
        let metrics = &self.node.metrics;
        let oldest = self.parcels.values().filter_map(|parcel| parcel.pending_since).min();
        metrics.backlog_age.set(oldest.map_or(0.0, |oldest| now.since(oldest).as_secs_f64()));
        metrics.backlog.set(self.lanes.values().map(|lane| lane.pending).sum::<usize>() as i64);
        metrics.open_breakers.set(self.lanes.values().filter(|lane| lane.breaker.is_open()).count() as i64);
        // With a huge backlog a survey is slow, and so it is made less often.
        self.surveyed_at = monotonic + began.elapsed() * 100;
    }
}

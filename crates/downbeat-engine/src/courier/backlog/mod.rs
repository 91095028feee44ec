//! Every unfinished run of this node's shards: asleep until it is due, queued in its lane, out, or reported.

mod sending;
mod survey;

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use downbeat_core::Time;
use downbeat_core::key::Shard;
use downbeat_store::ledger::{Origin, Report, Ticket};
use rustc_hash::{FxHashMap, FxHashSet};

use super::lane::{ENDINGS_LANE, Lane};
use super::parcel::{Class, Parcel, Stage, Stub};
use super::{CourierHandle, Letter};
use crate::node::Node;
use crate::targets::{Destination, Targets};

/// Past this, or with long to wait, a run is left on disk and read when its turn comes.
const MOST_BYTES: usize = 192 << 20;
const LONGEST_KEPT_ASLEEP: Duration = Duration::from_secs(2);
const SURVEY_EVERY: Duration = Duration::from_secs(1);

pub struct Backlog {
    node: Arc<Node>,
    targets: Arc<Targets>,
    courier: CourierHandle,
    parcels: FxHashMap<i64, Parcel>,
    lanes: FxHashMap<Arc<str>, Lane>,
    /// Lanes where something has changed, or that a limit keeps waiting for time to pass.
    stirred: FxHashSet<Arc<str>>,
    asleep: BinaryHeap<Reverse<(Time, Stub)>>,
    /// For each schedule whose attempts take turns and that has one out, the runs that stepped aside for it.
    in_order: FxHashMap<Box<str>, Vec<Stub>>,
    reports: Vec<Report>,
    offers: u64,
    bytes: usize,
    /// Lanes that fell below their limit, perhaps only while a run was taken out and put back.
    eased: Vec<Arc<str>>,
    surveyed_at: Duration,
}

impl Backlog {
    pub fn new(node: Arc<Node>, targets: Arc<Targets>, courier: CourierHandle) -> Backlog {
        node.full_lanes.clear();
        Backlog {
            node,
            targets,
            courier,
            parcels: FxHashMap::default(),
            lanes: FxHashMap::default(),
            stirred: FxHashSet::default(),
            asleep: BinaryHeap::new(),
            in_order: FxHashMap::default(),
            reports: Vec::new(),
            offers: 0,
            bytes: 0,
            eased: Vec::new(),
            surveyed_at: Duration::ZERO,
        }
    }

    pub(super) fn read(&mut self, letter: Letter) {
        match letter {
            Letter::Deliver(reported, tickets) => {
                for number in reported {
                    self.remove(number);
                }
                let now = self.node.clock.now();
                tickets.into_iter().for_each(|ticket| self.offer(ticket, now));
            }
            Letter::Finished(finished) => self.finish(finished),
            Letter::Abandon(shards) => {
                self.drop_shards(&shards, true);
            }
            Letter::HandOver(shards, in_flight) => {
                let _ = in_flight.send(self.drop_shards(&shards, false));
            }
            Letter::ForgetReported => {
                let reported = self.parcels.iter().filter(|(_, parcel)| matches!(parcel.stage, Stage::Reported));
                for number in reported.map(|(&number, _)| number).collect::<Vec<_>>() {
                    self.remove(number);
                }
            }
        }
    }

    /// Sends what can be sent. Returns how long until more can be.
    pub fn work(&mut self) -> Duration {
        for name in self.eased.drain(..) {
            let pending = self.lanes.get(&name).map_or(0, |lane| lane.pending);
            self.node.full_lanes.set(&name, pending >= self.node.settings.most_pending);
        }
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
        if !self.node.may_send() {
            return Duration::MAX;
        }
        if self.node.on_hold.load(SeqCst) {
            if let Some(endings) = self.stirred.take(ENDINGS_LANE) {
                self.send_from(&endings, monotonic);
            }
            return Duration::MAX;
        }
        for name in self.stirred.drain().collect::<Vec<_>>() {
            self.send_from(&name, monotonic);
            let lane = self.lane(&name);
            let rate_wait = lane.rate_wait(monotonic);
            if lane.has_queued() && (rate_wait.is_some() || lane.is_held_back()) {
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
        let stub = Stub { number, offer: self.offers };
        let mut parcel = Parcel::new(ticket, self.offers, lane, was_inherited);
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
        match (was_full, lane.pending >= most) {
            (false, true) => self.node.full_lanes.set(name, true),
            (true, false) => self.eased.push(name.clone()),
            _ => {}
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
        // A hold stops time-outs, but a cancel still takes effect.
        let may_expire = !self.node.on_hold.load(SeqCst);
        let Some(parcel) = self.waiting(stub) else { return };
        let (name, class, deadline) = match (may_expire && parcel.deadline <= now) || parcel.needs_no_target {
            true => (Arc::from(ENDINGS_LANE), Class::Live, Time::MAX),
            false => (parcel.lane.clone(), parcel.class, parcel.deadline),
        };
        let lane = self.lane(&name);
        lane.queues[class as usize].push_back(stub);
        lane.first_deadline = lane.first_deadline.min(deadline);
        self.stirred.insert(name);
    }

    fn drop_shards(&mut self, shards: &[Shard], cut_off: bool) -> Vec<(i64, Shard)> {
        let shards: FxHashSet<Shard> = shards.iter().copied().collect();
        let (mut in_flight, mut waiting) = (Vec::new(), Vec::new());
        for (&number, parcel) in self.parcels.iter_mut().filter(|(_, parcel)| shards.contains(&parcel.shard)) {
            match &parcel.stage {
                Stage::Waiting => waiting.push(number),
                Stage::Out(attempt) if cut_off => attempt.abort(),
                _ => {
                    parcel.is_handed_over = true;
                    in_flight.push((number, parcel.shard));
                }
            }
        }
        for number in waiting {
            self.remove(number);
        }
        in_flight
    }
}

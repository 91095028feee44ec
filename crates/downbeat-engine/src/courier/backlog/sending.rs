//! Lets runs out of their lanes as attempts, and takes each back when its attempt is over.

use std::cmp::Reverse;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use downbeat_core::run::RunState;

use super::Backlog;
use crate::courier::attempt::{Attempt, Finished, Outcome};
use crate::courier::lane::ENDINGS_LANE;
use crate::courier::parcel::{Class, Stage, Stub};

const REST_AFTER_TROUBLE: Duration = Duration::from_secs(1);

impl Backlog {
    pub(super) fn send_from(&mut self, name: &Arc<str>, monotonic: Duration) {
        while let Some(stub) = self.lane(name).next(monotonic) {
            let Some(parcel) = self.waiting(stub) else { continue };
            let class = parcel.class;
            let turn = parcel.turn().filter(|_| &**name != ENDINGS_LANE);
            if let Some(behind) = turn.as_ref().and_then(|schedule| self.in_order.get_mut(schedule)) {
                behind.push(stub);
                continue;
            }
            if let Some(schedule) = &turn {
                self.in_order.insert(schedule.clone(), Vec::new());
            }
            self.lane(name).note_sent(class, monotonic);
            let parcel = self.parcels.get_mut(&stub.number).expect("it is waiting");
            self.bytes -= parcel.weight();
            let (run, revision, inherited) = (parcel.run.take(), parcel.revision.clone(), parcel.inherited);
            let finished = Finished::unless_told(stub.number, name.clone(), class, turn);
            parcel.stage =
                Stage::Out(Attempt { run, revision, inherited, finished }.spawn(&self.targets, self.courier.clone()));
        }
    }

    pub(super) fn finish(&mut self, Finished { number, lane: name, class, turn, health, outcome }: Finished) {
        let monotonic = self.node.clock.monotonic();
        let behind = turn.and_then(|schedule| self.in_order.remove(&schedule)).unwrap_or_default();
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
        match outcome {
            Outcome::Report(report) => {
                // A run that will be tried again keeps its place in the backlog meanwhile.
                if parcel.pending_since.take_if(|_| report.run.state != RunState::Pending).is_some() {
                    let name = parcel.lane.clone();
                    self.count_pending(&name, -1);
                }
                self.reports.push(*report);
            }
            Outcome::Reread => self.node.mailbox.reread(parcel.shard, number),
            Outcome::Trouble if !parcel.is_handed_over && !self.node.leaving.load(SeqCst) => {
                parcel.stage = Stage::Waiting;
                parcel.inherited = true;
                self.asleep
                    .push(Reverse((self.node.clock.now() + REST_AFTER_TROUBLE, Stub { number, offer: parcel.offer })));
            }
            Outcome::Trouble => self.node.mailbox.reread(parcel.shard, number),
        }
    }
}

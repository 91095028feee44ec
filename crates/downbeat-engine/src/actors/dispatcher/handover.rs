//! Runs whose shard changes hands while an attempt is out. The attempt finishes where it began, and the run names
//! that node as its sender. The next holder leaves it alone until the sender reports, lets go of it, or is gone.

use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use downbeat_core::key::Shard;
use downbeat_store::ledger::{Report, Ticket};
use rustc_hash::{FxHashMap, FxHashSet};

use super::{Dispatcher, Step};

const BETWEEN_CHECKS: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct Handovers {
    /// Out from this node, in shards that it has released.
    sent_here: FxHashMap<i64, Shard>,
    /// In this node's shards, and out from another.
    sent_elsewhere: FxHashSet<i64>,
    checked_at: Option<Instant>,
}

impl Handovers {
    /// Takes note of the runs that were `reported`, and keeps from the courier those that another node is sending.
    pub fn sift(&mut self, node: i64, reported: &[i64], tickets: &mut Vec<Ticket>) {
        if !self.sent_here.is_empty() {
            reported.iter().for_each(|number| _ = self.sent_here.remove(number));
        }
        let is_elsewhere = |ticket: &mut Ticket| ticket.run.sender().is_some_and(|sender| sender != node);
        self.sent_elsewhere.extend(tickets.extract_if(.., is_elsewhere).map(|ticket| ticket.run.id.number));
    }
}

impl Dispatcher {
    pub(super) fn hand_over(&mut self) -> Step {
        let in_flight = self.courier.hand_over(self.share.surplus.clone());
        self.handovers.sent_here.extend(in_flight.iter().copied());
        let numbers: Vec<i64> = in_flight.into_iter().map(|(number, _)| number).collect();
        self.ledger.release(&self.share.surplus, &numbers)?;
        self.node.metrics.shards_held.set(self.share.keep.len() as i64);
        Ok(true)
    }

    /// After a panic their reports may never come, and the next holder must not wait for them.
    pub(super) fn let_go_of_handed_over(&mut self) {
        self.handovers.sent_here.drain().for_each(|(number, shard)| self.node.mailbox.reread(shard, number));
    }

    /// A node that is leaving passes a workflow on at its next checkpoint, so that no further call is cut off.
    pub(super) fn is_passed_on(&self, report: &Report) -> bool {
        self.node.leaving.load(SeqCst)
            && self.handovers.sent_here.contains_key(&report.run.id.number)
            && report.run.detail().is_some_and(|detail| detail.checkpoint.is_some())
    }

    pub(super) fn reclaim_runs(&mut self) -> Step {
        let Handovers { sent_elsewhere, checked_at, .. } = &mut self.handovers;
        if sent_elsewhere.is_empty() || checked_at.is_some_and(|at| at.elapsed() < BETWEEN_CHECKS) {
            return Ok(false);
        }
        *sent_elsewhere = self.ledger.reclaim(&Vec::from_iter(sent_elsewhere.iter().copied()))?.into_iter().collect();
        *checked_at = Some(Instant::now());
        Ok(true)
    }
}

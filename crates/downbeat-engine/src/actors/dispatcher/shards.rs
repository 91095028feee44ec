//! Taking shards on, keeping up with them, and handing them over.
//!
//! When a shard changes hands while an attempt is out, the attempt finishes where it began, and the run names that node
//! as its sender. The next owner leaves the run alone until the sender reports, lets go of it, or is gone.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use downbeat_core::key::Shard;
use downbeat_scheduler::{OwnedShards, Report, RunUpdate, ShardLoader};
use downbeat_store::Share;
use rustc_hash::{FxHashMap, FxHashSet};

use super::{Worked, Writer};
use crate::actors::registry::ToRegistry;
use crate::mailbox::ToCorrelator;
use crate::node::Node;

/// A correlator that takes longer to finish with a shard has its last changes refused, and decides them again.
const WAIT_FOR_CORRELATOR: Duration = Duration::from_millis(200);
const BETWEEN_RECLAIMS: Duration = Duration::from_millis(250);
const BETWEEN_SWEEPS: Duration = Duration::from_secs(1);
/// Sweeps take one part in so many of the time at most.
const SWEEP_SHARE: u32 = 200;

/// Its times are monotonic.
#[derive(Default)]
pub struct Shards {
    share: Share,
    loader: ShardLoader,
    is_announced: bool,
    has_notices: bool,
    /// What the correlator was last told, how often it has been told, and how often it has answered.
    told: OwnedShards,
    told_serial: u64,
    answered_serial: u64,
    /// Set while the share's surplus has yet to be released.
    release_by: Option<Duration>,
    /// Runs that are out from this node, in shards that it has given up.
    sent_here: FxHashMap<i64, Shard>,
    /// Runs in this node's shards that are out from another.
    sent_elsewhere: FxHashSet<i64>,
    reclaim_at: Duration,
    sweep_at: Duration,
}

impl Shards {
    pub fn follow(&mut self, writer: &mut Writer, share: Share) {
        let is_kept = |shard: &Shard| share.node == self.share.node && share.keep.contains(shard);
        let gone: Vec<Shard> = self.share.keep.iter().copied().filter(|shard| !is_kept(shard)).collect();
        let taken: Vec<Shard> = gone.iter().copied().filter(|shard| !share.surplus.contains(shard)).collect();
        if !gone.is_empty() || share.keep.len() != self.share.keep.len() {
            let (shards, handed_over, lost) = (share.keep.len(), share.surplus.len(), taken.len());
            tracing::info!(shards, handed_over, lost, "the node's share changed");
        }
        writer.scheduler.follow_lease(&share);
        self.tell_correlator(writer);
        if !gone.is_empty() {
            writer.outputs.tell_registry(ToRegistry::Lost(gone));
        }
        if !taken.is_empty() {
            writer.outputs.abandon(taken);
        }
        writer.node.lease.working_as.store(share.node, SeqCst);
        if share.surplus.is_empty() {
            self.release_by = None;
            writer.node.shards_owned.store(share.keep.len(), SeqCst);
        } else {
            self.sent_here.extend(writer.outputs.hand_over(share.surplus.clone()));
            self.release_by.get_or_insert(writer.node.clock.monotonic() + WAIT_FOR_CORRELATOR);
        }
        self.share = share;
    }

    /// After a panic anywhere. Reports may have been lost, and the next owner of a shard must not wait for them.
    pub fn reload(&mut self, writer: &mut Writer) {
        writer.outputs.forget_reported();
        self.sent_here.drain().for_each(|(number, shard)| writer.node.dispatcher.reread(shard, number));
        writer.scheduler.recover();
    }

    pub fn tell_correlator(&mut self, Writer { node, scheduler, .. }: &Writer) {
        if self.told != *scheduler.owned_shards() {
            (self.told, self.told_serial) = (scheduler.owned_shards().clone(), self.told_serial + 1);
            node.correlator.send(ToCorrelator::Own(self.told.clone(), self.told_serial));
        }
    }

    /// All that the correlator decided before it was told this is committed.
    pub fn note_answer(&mut self, serial: u64) {
        self.answered_serial = serial;
    }

    pub fn note_notices(&mut self) {
        self.has_notices = true;
    }

    /// Takes note of the runs that were `reported`, and keeps from delivery those that another node is sending.
    pub fn hold_back_runs(&mut self, reported: &[i64], updates: &mut Vec<RunUpdate>) {
        if !self.sent_here.is_empty() {
            reported.iter().for_each(|number| _ = self.sent_here.remove(number));
        }
        let is_elsewhere = |update: &mut RunUpdate| update.run.sender().is_some_and(|sender| sender != self.share.node);
        self.sent_elsewhere.extend(updates.extract_if(.., is_elsewhere).map(|update| update.run.id.number));
    }

    /// A node that is leaving passes a workflow on at its next checkpoint, so that no further call is cut off.
    pub fn is_passed_on(&self, node: &Node, report: &Report) -> bool {
        node.leaving.load(SeqCst)
            && self.sent_here.contains_key(&report.run.id.number)
            && report.run.detail().is_some_and(|detail| detail.checkpoint.is_some())
    }

    pub fn release(&mut self, Writer { node, scheduler, .. }: &mut Writer) -> Worked {
        let is_answered = self.answered_serial == self.told_serial;
        if !self.release_by.is_some_and(|deadline| is_answered || deadline <= node.clock.monotonic()) {
            return Ok(false);
        }
        let in_flight = self.sent_here.iter().filter(|(_, shard)| self.share.surplus.contains(shard));
        scheduler.release(&self.share.surplus, &in_flight.map(|(&number, _)| number).collect::<Vec<_>>())?;
        node.shards_owned.store(self.share.keep.len(), SeqCst);
        self.release_by = None;
        Ok(true)
    }

    pub fn load(&mut self, Writer { node, scheduler, outputs }: &mut Writer) -> Worked {
        if self.loader.is_loading(scheduler) {
            return self.loader.step(scheduler).map(|()| true);
        }
        let takes_events = self.answered_serial == self.told_serial && node.takes_events.load(SeqCst);
        // With no other node, an apply that is under way now was interrupted, and is finished first.
        if !self.is_announced
            && self.share.complete
            && takes_events
            && !(node.store.is_exclusive() && scheduler.is_applying()?)
        {
            self.is_announced = true;
            outputs.tell_registry(ToRegistry::AllArmed);
        }
        Ok(false)
    }

    pub fn take_notices(&mut self, writer: &mut Writer) -> Worked {
        if !self.has_notices {
            return Ok(false);
        }
        self.has_notices = writer.scheduler.take_notices()?;
        Ok(true)
    }

    pub fn reclaim(&mut self, Writer { node, scheduler, .. }: &mut Writer) -> Worked {
        if self.sent_elsewhere.is_empty() || node.clock.monotonic() < self.reclaim_at {
            return Ok(false);
        }
        self.sent_elsewhere =
            scheduler.reclaim(&Vec::from_iter(self.sent_elsewhere.iter().copied()))?.into_iter().collect();
        self.reclaim_at = node.clock.monotonic() + BETWEEN_RECLAIMS;
        Ok(true)
    }

    /// A sweep is a small load, and the next waits the longer, the longer that took.
    pub fn sweep(&mut self, Writer { node, scheduler, .. }: &mut Writer) -> Worked {
        let began = node.clock.monotonic();
        if began < self.sweep_at || self.loader.is_loading(scheduler) {
            return Ok(false);
        }
        self.loader.sweep(scheduler);
        let stepped = self.loader.step(scheduler);
        self.sweep_at = began + BETWEEN_SWEEPS.max((node.clock.monotonic() - began) * SWEEP_SHARE);
        stepped.map(|()| true)
    }
}

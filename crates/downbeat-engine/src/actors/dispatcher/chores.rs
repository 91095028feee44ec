//! The dispatcher's work that nobody asks for: following the lease, loading shards, the inbox and expiry.

use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use downbeat_core::key::Shard;

use super::{Dispatcher, Notice, Step};

/// Sweeps come no more often than this.
const SWEEP_PAUSE: Duration = Duration::from_secs(1);
/// They take one part in so many of the time at most.
const SWEEP_SHARE: u32 = 200;

/// Loading takes hundreds of small steps, and on a busy node must not wait a whole cycle for each.
const LOADING_SLICE: Duration = Duration::from_millis(25);

pub struct Chores {
    poll: bool,
    advance_joins: bool,
    sweep_at: Instant,
    announced_armed: bool,
}

impl Chores {
    pub fn new() -> Chores {
        Chores { poll: true, advance_joins: true, sweep_at: Instant::now() + SWEEP_PAUSE, announced_armed: false }
    }
}

impl Dispatcher {
    pub(super) fn follow_lease(&mut self) -> Step {
        let mut queues = self.node.mailbox.queues();
        let share = queues.share.take();
        let reload = std::mem::take(&mut queues.reload);
        let beat = std::mem::take(&mut queues.beat);
        drop(queues);
        if beat {
            self.chores.poll = true;
            self.chores.advance_joins = true;
            self.upkeep.want_pruning();
        }
        if reload {
            self.courier.forget_reported();
            self.let_go_of_handed_over();
            self.ledger.recover();
        }
        let Some(share) = share else { return Ok(false) };
        let is_kept = |shard: &Shard| share.node == self.share.node && share.keep.contains(shard);
        let gone: Vec<Shard> = self.share.keep.iter().copied().filter(|shard| !is_kept(shard)).collect();
        let taken: Vec<Shard> = gone.iter().copied().filter(|shard| !share.surplus.contains(shard)).collect();
        if !gone.is_empty() || share.keep.len() != self.share.keep.len() {
            tracing::info!(
                shards = share.keep.len(),
                handed_over = share.surplus.len(),
                lost = taken.len(),
                "the node's share changed"
            );
        }
        self.ledger.hold(&share);
        if !gone.is_empty() {
            self.registry.do_send(Notice::Lost(gone));
        }
        if !taken.is_empty() {
            self.courier.abandon(taken);
        }
        self.node.tenure.working_as.store(share.node, SeqCst);
        self.share = share;
        if self.share.surplus.is_empty() {
            self.node.metrics.shards_held.set(self.share.keep.len() as i64);
            return Ok(false);
        }
        self.hand_over()
    }

    pub(super) fn load_shards(&mut self) -> Step {
        if self.ledger.is_loading() {
            let began = Instant::now();
            while self.ledger.is_loading() && began.elapsed() < LOADING_SLICE {
                self.ledger.load_some()?;
            }
            return Ok(true);
        }
        if self.share.complete && !std::mem::replace(&mut self.chores.announced_armed, true) {
            self.registry.do_send(Notice::AllArmed);
        }
        Ok(false)
    }

    pub(super) fn read_inbox(&mut self) -> Step {
        if !(std::mem::take(&mut self.chores.poll) || self.ledger.has_own_mail()) {
            return Ok(false);
        }
        self.chores.poll = self.ledger.poll()?;
        Ok(true)
    }

    pub(super) fn do_chores(&mut self) -> Step {
        let (chores, ledger, metrics) = (&mut self.chores, &mut self.ledger, &self.node.metrics);
        let worked = chores.advance_joins;
        if std::mem::take(&mut chores.advance_joins) {
            chores.advance_joins = ledger.advance_joins()?;
            metrics.waiting_events.set(ledger.waiting_events() as i64);
            metrics.duplicate_window.set(ledger.duplicate_window().as_secs_f64());
        }
        let began = Instant::now();
        if worked && began >= chores.sweep_at && !ledger.is_loading() {
            ledger.sweep()?;
            chores.sweep_at = began + SWEEP_PAUSE.max(began.elapsed() * SWEEP_SHARE);
        }
        Ok(worked)
    }
}

//! Sends committed runs, and wakes those that wait. Each target has its own [`lane::Lane`], so a dead one holds up
//! no other. What the courier knows is a copy: a run that it forgets, the store gives again.

mod attempt;
mod backlog;
mod breaker;
mod lane;
mod parcel;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use downbeat_core::key::Shard;
use downbeat_store::ledger::Ticket;
use tokio::sync::{mpsc, oneshot};

use self::attempt::Finished;
use self::backlog::Backlog;
pub use self::breaker::Health;
pub use self::lane::FullLanes;
use crate::node::Node;
use crate::targets::Targets;

/// The courier looks round at least this often, which is how it notices a fresh lease or a step of the clock.
const BEAT: Duration = Duration::from_millis(100);
const LETTERS_AT_ONCE: usize = 256;

enum Letter {
    /// The runs whose reports are now stored, and then what the store says of runs.
    Deliver(Vec<i64>, Vec<Ticket>),
    Finished(Finished),
    /// Stop sending these shards' runs, and cut off those that are out.
    Abandon(Vec<Shard>),
    /// Stop sending these shards' runs, and say which are out.
    HandOver(Vec<Shard>, oneshot::Sender<Vec<(i64, Shard)>>),
    ForgetReported,
}

/// Its channel needs no bound of its own: letters follow commits and attempts, and both are bounded.
#[derive(Clone)]
pub struct CourierHandle(mpsc::UnboundedSender<Letter>);

impl CourierHandle {
    pub fn start(node: Arc<Node>, targets: Arc<Targets>, runtime: &tokio::runtime::Handle) -> CourierHandle {
        let (sender, letters) = mpsc::unbounded_channel();
        let handle = CourierHandle(sender);
        runtime.spawn(run(node, targets, handle.clone(), letters));
        handle
    }

    /// Fails only once the node has stopped.
    fn send(&self, letter: Letter) {
        let _ = self.0.send(letter);
    }

    pub fn deliver(&self, reported: Vec<i64>, tickets: Vec<Ticket>) {
        self.send(Letter::Deliver(reported, tickets));
    }

    /// For shards that another node has taken.
    pub fn abandon(&self, shards: Vec<Shard>) {
        self.send(Letter::Abandon(shards));
    }

    /// Blocks until no new attempt can begin in these shards. Returns the runs that are out, or not yet reported.
    pub fn hand_over(&self, shards: Vec<Shard>) -> Vec<(i64, Shard)> {
        let (sender, in_flight) = oneshot::channel();
        self.send(Letter::HandOver(shards, sender));
        in_flight.blocking_recv().unwrap_or_default()
    }

    /// After a panic that may have lost reports.
    pub fn forget_reported(&self) {
        self.send(Letter::ForgetReported);
    }
}

async fn run(node: Arc<Node>, targets: Arc<Targets>, handle: CourierHandle, mut mail: mpsc::UnboundedReceiver<Letter>) {
    let new_backlog = || Backlog::new(node.clone(), targets.clone(), handle.clone());
    let (mut backlog, mut letters, mut pause) = (new_backlog(), Vec::new(), BEAT);
    loop {
        let _ = tokio::time::timeout(pause, mail.recv_many(&mut letters, LETTERS_AT_ONCE)).await;
        let worked = catch_unwind(AssertUnwindSafe(|| {
            letters.drain(..).for_each(|letter| backlog.read(letter));
            backlog.work()
        }));
        pause = worked.unwrap_or_else(|_| {
            tracing::error!("the courier panicked, and comes back from the store");
            node.metrics.actor_restarts.inc();
            backlog = new_backlog();
            node.mailbox.reload();
            BEAT
        });
        pause = pause.min(BEAT);
    }
}

//! Sends committed runs to their targets, and wakes those that wait. The [`queue::Queue`] decides what goes when, and
//! this module carries that out. The queue is only a copy: a run that it loses, the store gives again.

mod attempt;
mod breaker;
mod destination;
mod limits;
pub mod queue;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use downbeat_core::key::{ScheduleKey, Shard};
use downbeat_scheduler::RunUpdate;
use futures::future::BoxFuture;
use rustc_hash::FxHashMap;
use tokio::sync::{mpsc, oneshot};
use tokio::task::AbortHandle;

use self::queue::{Action, Attempt, Finished, Mode, Now, Queue, SequenceKey};
use crate::node::Node;
use crate::targets::{CallLimits, OrderLink, Targets};

/// The queue is polled at least this often, which is how a fresh lease or a step of the clock is noticed.
const LONGEST_PAUSE: Duration = Duration::from_millis(100);
const MESSAGES_AT_ONCE: usize = 256;

enum Message {
    /// The runs whose reports are now stored, and then what the store says of runs.
    Deliver(Vec<i64>, Vec<RunUpdate>),
    Finished(Finished),
    /// Stop sending these shards' runs, and abort the attempts that are out.
    Abandon(Vec<Shard>),
    /// Stop sending these shards' runs, and say which are out.
    HandOver(Vec<Shard>, oneshot::Sender<Vec<(i64, Shard)>>),
    ForgetReported,
    RequestCall {
        id: u64,
        host: String,
        schedule: ScheduleKey,
        granted: oneshot::Sender<()>,
    },
    EndCall(u64),
}

/// Its channel needs no bound of its own: messages follow commits and attempts, and both are bounded.
#[derive(Clone)]
pub struct DeliveryHandle(mpsc::UnboundedSender<Message>);

impl DeliveryHandle {
    pub fn start(node: Arc<Node>, targets: Arc<Targets>, runtime: &tokio::runtime::Handle) -> DeliveryHandle {
        let (sender, messages) = mpsc::unbounded_channel();
        let handle = DeliveryHandle(sender);
        runtime.spawn(Delivery::new(node, targets, handle.clone()).run(messages));
        handle
    }

    /// Fails only once the node has stopped.
    fn send(&self, message: Message) {
        let _ = self.0.send(message);
    }

    pub fn deliver(&self, reported: Vec<i64>, updates: Vec<RunUpdate>) {
        self.send(Message::Deliver(reported, updates));
    }

    /// For shards that another node has taken.
    pub fn abandon(&self, shards: Vec<Shard>) {
        self.send(Message::Abandon(shards));
    }

    /// Blocks until no new attempt can begin in these shards. Returns the runs that are out, or not yet reported.
    pub fn hand_over(&self, shards: Vec<Shard>) -> Vec<(i64, Shard)> {
        let (sender, in_flight) = oneshot::channel();
        self.send(Message::HandOver(shards, sender));
        in_flight.blocking_recv().unwrap_or_default()
    }

    /// After a panic that may have lost reports.
    pub fn forget_reported(&self) {
        self.send(Message::ForgetReported);
    }
}

/// Dropping it ends a workflow's call, or withdraws its request for one.
struct CallGuard(u64, DeliveryHandle);

impl Drop for CallGuard {
    fn drop(&mut self) {
        self.1.send(Message::EndCall(self.0));
    }
}

impl CallLimits for DeliveryHandle {
    fn acquire(&self, host: String, schedule: ScheduleKey) -> BoxFuture<'_, Box<dyn Send>> {
        static IDS: AtomicU64 = AtomicU64::new(0);
        Box::pin(async move {
            // A queue that restarts after a panic drops the requests that it had.
            loop {
                let (id, (granted, grant)) = (IDS.fetch_add(1, SeqCst), oneshot::channel());
                let guard = CallGuard(id, self.clone());
                self.send(Message::RequestCall { id, host: host.clone(), schedule, granted });
                if grant.await.is_ok() {
                    return Box::new(guard) as Box<dyn Send>;
                }
                tokio::time::sleep(LONGEST_PAUSE).await;
            }
        })
    }
}

struct Delivery {
    node: Arc<Node>,
    targets: Arc<Targets>,
    handle: DeliveryHandle,
    queue: Queue,
    tasks: FxHashMap<i64, AbortHandle>,
    waiting_calls: FxHashMap<u64, oneshot::Sender<()>>,
    /// For each sequence, what its next attempt has to wait for.
    last_links: FxHashMap<SequenceKey, oneshot::Receiver<()>>,
}

impl Delivery {
    fn new(node: Arc<Node>, targets: Arc<Targets>, handle: DeliveryHandle) -> Delivery {
        node.full_destinations.clear();
        Delivery {
            queue: Queue::new(node.settings.clone()),
            node,
            targets,
            handle,
            tasks: FxHashMap::default(),
            waiting_calls: FxHashMap::default(),
            last_links: FxHashMap::default(),
        }
    }

    async fn run(mut self, mut receiver: mpsc::UnboundedReceiver<Message>) {
        let (mut messages, mut pause) = (Vec::new(), LONGEST_PAUSE);
        loop {
            let _ = tokio::time::timeout(pause, receiver.recv_many(&mut messages, MESSAGES_AT_ONCE)).await;
            pause = catch_unwind(AssertUnwindSafe(|| self.step(&mut messages))).unwrap_or_else(|_| {
                tracing::error!("delivery panicked, and reloads its runs from the store");
                self.node.metrics.actor_restarts.inc();
                self = Delivery::new(self.node.clone(), self.targets.clone(), self.handle.clone());
                self.node.dispatcher.reload();
                LONGEST_PAUSE
            });
        }
    }

    /// Returns how long to wait for the next message.
    fn step(&mut self, messages: &mut Vec<Message>) -> Duration {
        let node = self.node.clone();
        let now = Now { wall: node.clock.now(), monotonic: node.clock.monotonic() };
        self.queue.set_mode(Mode {
            may_send: node.may_send(),
            on_hold: node.on_hold.load(SeqCst),
            leaving: node.leaving.load(SeqCst),
        });
        messages.drain(..).for_each(|message| self.handle(message, now));
        if let Some(statistics) = self.queue.maintain(now) {
            node.metrics.backlog.set(statistics.pending as i64);
            node.metrics.backlog_age.set(statistics.oldest_wait.as_secs_f64());
            node.metrics.open_breakers.set(statistics.open_breakers as i64);
            self.last_links.retain(|&key, _| self.queue.has_sequence(key));
        }
        let pause = self.queue.poll(now);
        let mut reports = Vec::new();
        for action in self.queue.take_actions() {
            match action {
                Action::Attempt(attempt) => self.spawn(attempt),
                Action::Abort(number) => self.tasks.get(&number).into_iter().for_each(AbortHandle::abort),
                Action::GrantCall(id) => _ = self.waiting_calls.remove(&id).map(|granted| granted.send(())),
                Action::Report(report) => reports.push(*report),
                Action::Reread(shard, number) => node.dispatcher.reread(shard, number),
                Action::SetFull(destination, is_full) => node.full_destinations.set(destination, is_full),
            }
        }
        if !reports.is_empty() {
            node.dispatcher.report(reports, now.monotonic);
        }
        node.unfinished_runs.store(self.queue.run_count(), SeqCst);
        pause.min(LONGEST_PAUSE)
    }

    fn handle(&mut self, message: Message, now: Now) {
        match message {
            Message::Deliver(reported, updates) => self.queue.deliver(reported, updates, now),
            Message::Finished(finished) => {
                self.tasks.remove(&finished.claim.number());
                self.queue.finish(finished, now);
            }
            Message::Abandon(shards) => self.queue.abandon(&shards),
            Message::HandOver(shards, in_flight) => _ = in_flight.send(self.queue.hand_over(&shards)),
            Message::ForgetReported => self.queue.forget_reported(),
            Message::RequestCall { id, host, schedule, granted } => {
                self.waiting_calls.insert(id, granted);
                self.queue.request_call(id, &host, schedule);
            }
            Message::EndCall(id) => {
                self.waiting_calls.remove(&id);
                self.queue.end_call(id, now);
            }
        }
    }

    fn spawn(&mut self, attempt: Attempt) {
        let link = attempt.claim.sequence().map_or_else(OrderLink::default, |key| {
            let (next, last) = oneshot::channel();
            OrderLink::new(self.last_links.insert(key, last).filter(|_| attempt.follows_another), next)
        });
        let (number, handle) = (attempt.claim.number(), self.handle.clone());
        let on_end = move |finished| handle.send(Message::Finished(finished));
        self.tasks.insert(number, attempt::spawn(attempt, link, &self.targets, self.handle.clone(), on_end));
    }
}

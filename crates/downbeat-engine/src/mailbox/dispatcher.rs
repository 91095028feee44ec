//! The dispatcher's work, sorted by kind so that each kind can be committed in groups.
//!
//! A schedule is due here once at most, a run has one report at most, and requests past a limit are refused.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use downbeat_core::key::{ScheduleKey, Shard};
use downbeat_scheduler::{Change, Changes, Completion, Report, SaveRequest, Scheduler};
use downbeat_store::{Refusal, Share, StoreError, StoredRun};
use tokio::sync::oneshot;

use super::{Mailbox, Reply, tell};

const MOST_REQUESTS: usize = 10_000;

type Asked<Request, T> = VecDeque<(Request, oneshot::Sender<Result<T, Refusal>>)>;
/// Is handed the scheduler, or why there is no point in trying it.
type Request = Box<dyn FnOnce(Result<&mut Scheduler, StoreError>) -> SendReply + Send>;
/// Returns how the store failed, if it did.
type SendReply = Box<dyn FnOnce() -> Option<StoreError>>;

pub enum FromCorrelator {
    Changes(Arc<Changes>),
    /// It has been told which shards it owns so many times, and decides nothing more for the others.
    Owns(u64),
}

#[derive(Default)]
pub struct Queues {
    pub heartbeat: bool,
    pub reload: bool,
    pub share: Option<Share>,
    pub due: BTreeSet<ScheduleKey>,
    /// Reports that something waits for. A runner waits to be told whether it may go on.
    pub reports: VecDeque<(Report, Option<oneshot::Sender<bool>>)>,
    /// Endings that change nothing else, and can wait while runs are starting. Each has the monotonic time it came.
    pub plain_endings: VecDeque<(Duration, Report)>,
    pub rereads: VecDeque<(Shard, i64)>,
    pub events: VecDeque<FromCorrelator>,
    pub saves: Asked<SaveRequest, Vec<Change>>,
    pub completions: Asked<Completion, StoredRun>,
    pub requests: VecDeque<Request>,
}

pub type DispatcherMailbox = Mailbox<Queues>;

fn overloaded() -> StoreError {
    StoreError::Unavailable("too many requests are waiting for it".into())
}

impl DispatcherMailbox {
    pub fn heartbeat(&self) {
        self.post(|queues| queues.heartbeat = true);
    }

    /// Asks for everything in memory to be read from the store again.
    pub fn reload(&self) {
        self.post(|queues| queues.reload = true);
    }

    pub fn share(&self, share: Share) {
        self.post(|queues| queues.share = Some(share));
    }

    pub fn due(&self, key: ScheduleKey) {
        self.post(|queues| {
            queues.due.insert(key);
        });
    }

    pub fn report(&self, reports: impl IntoIterator<Item = Report>, now: Duration) {
        let mut queues = self.queues();
        // Plain endings that join others wait with them, for the next heartbeat at most.
        let mut is_news = queues.plain_endings.is_empty();
        for report in reports {
            if report.run.state.has_ended() && !report.run.tracked && report.emits.is_empty() {
                queues.plain_endings.push_back((now, report));
            } else {
                queues.reports.push_back((report, None));
                is_news = true;
            }
        }
        drop(queues);
        if is_news {
            self.post(|_| {});
        }
    }

    /// Resolves once the checkpoint is stored, to whether the run may go on.
    pub fn checkpoint(&self, report: Report) -> oneshot::Receiver<bool> {
        let (sender, receiver) = oneshot::channel();
        self.post(|queues| queues.reports.push_back((report, Some(sender))));
        receiver
    }

    pub fn reread(&self, shard: Shard, number: i64) {
        self.post(|queues| queues.rereads.push_back((shard, number)));
    }

    pub fn signal(&self, signal: FromCorrelator) {
        self.post(|queues| queues.events.push_back(signal));
    }

    pub fn save(&self, request: SaveRequest) -> Reply<Vec<Change>> {
        self.ask(|queues| &mut queues.saves, request)
    }

    pub fn complete(&self, completion: Completion) -> Reply<StoredRun> {
        self.ask(|queues| &mut queues.completions, completion)
    }

    /// Runs `change` between the node's own transactions.
    pub fn run<T: Send + 'static>(
        &self,
        change: impl FnOnce(&mut Scheduler) -> Result<T, Refusal> + Send + 'static,
    ) -> Reply<T> {
        let (sender, receiver) = oneshot::channel();
        let request: Request = Box::new(|scheduler| {
            let result = scheduler.map_err(Refusal::from).and_then(change);
            let failure = if let Err(Refusal::Store(error)) = &result { Some(error.clone()) } else { None };
            Box::new(|| {
                tell(sender, result);
                failure
            })
        });
        self.post(|queues| match &mut queues.requests {
            queue if queue.len() < MOST_REQUESTS => queue.push_back(request),
            _ => drop(request(Err(overloaded()))()),
        });
        receiver
    }

    fn ask<Request, T>(&self, queue: fn(&mut Queues) -> &mut Asked<Request, T>, request: Request) -> Reply<T> {
        let (sender, receiver) = oneshot::channel();
        self.post(|queues| match queue(queues) {
            queue if queue.len() < MOST_REQUESTS => queue.push_back((request, sender)),
            _ => tell(sender, Err(overloaded().into())),
        });
        receiver
    }

    /// Whether every report has been taken up.
    pub fn is_drained(&self) -> bool {
        let queues = self.queues();
        queues.reports.is_empty() && queues.plain_endings.is_empty() && queues.rereads.is_empty()
    }
}

impl Queues {
    /// Answers every waiting request at once, so that none waits its turn for a store that is away.
    /// Returns the correlator's changes, which are to be refused too.
    pub fn refuse_requests(&mut self, error: &StoreError) -> Vec<Arc<Changes>> {
        self.saves.drain(..).for_each(|(_, reply)| tell(reply, Err(error.clone().into())));
        self.completions.drain(..).for_each(|(_, reply)| tell(reply, Err(error.clone().into())));
        self.requests.drain(..).for_each(|request| drop(request(Err(error.clone()))()));
        let mut refused = Vec::new();
        self.events.retain(|signal| {
            let FromCorrelator::Changes(changes) = signal else { return true };
            refused.push(changes.clone());
            false
        });
        refused
    }
}

//! The dispatcher's work, sorted by kind so that each kind can be committed in groups.
//!
//! Actix's `do_send` ignores capacity, so work waits here, where it is bounded, and the message only says "wake up".
//! A schedule is due here once at most, a run has one report at most, and requests past a limit are refused.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use actix::{Addr, Message};
use downbeat_core::key::{ScheduleKey, Shard};
use downbeat_store::ledger::{Batch, Change, Completion, Report, SaveRequest};
use downbeat_store::{Ledger, Refusal, Share, StoreError, StoredRun};
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::oneshot;

use super::Dispatcher;

const MOST_REQUESTS: usize = 10_000;

pub type Reply<T, E = Refusal> = oneshot::Receiver<Result<T, E>>;
pub type Asked<Request, T, E = Refusal> = VecDeque<(Request, oneshot::Sender<Result<T, E>>)>;
/// Is handed the ledger, or why there is no point in trying it.
pub type Job = Box<dyn FnOnce(Result<&mut Ledger, StoreError>) + Send>;

#[derive(Message)]
#[rtype("()")]
pub struct Wake;

/// With the runner's wish to know whether it may go on.
pub type Reported = (Report, Option<oneshot::Sender<bool>>);

#[derive(Default)]
pub struct Queues {
    dispatcher: Option<Addr<Dispatcher>>,
    closed: bool,
    /// A wake-up is on its way, or the dispatcher has yet to find the queues empty.
    pub awake: bool,
    /// Whether anything has come since the dispatcher last cleared this.
    pub news: bool,
    pub beat: bool,
    pub reload: bool,
    pub share: Option<Share>,
    pub due: BTreeSet<ScheduleKey>,
    /// Reports that something waits for.
    pub reports: VecDeque<Reported>,
    /// Endings that change nothing else, and can wait while runs are starting.
    pub plain_endings: VecDeque<(Instant, Report)>,
    pub rereads: Vec<(Shard, i64)>,
    pub intake: Asked<Arc<Batch>, (), StoreError>,
    pub saves: Asked<SaveRequest, Vec<Change>>,
    pub completions: Asked<Completion, StoredRun>,
    pub jobs: VecDeque<Job>,
}

#[derive(Default)]
pub struct Mailbox {
    queues: Mutex<Queues>,
}

/// Whoever asked may have stopped waiting, and that is no error.
pub fn tell<T>(asker: oneshot::Sender<T>, answer: T) {
    let _ = asker.send(answer);
}

fn overloaded() -> StoreError {
    StoreError::Unavailable("too many requests are waiting for it".into())
}

impl Mailbox {
    pub fn connect(&self, dispatcher: Addr<Dispatcher>) {
        self.queues().dispatcher.insert(dispatcher).do_send(Wake);
    }

    /// Lets the dispatcher go, and with it the store. Requests from now on are cut short.
    pub fn close(&self) {
        *self.queues() = Queues { closed: true, ..Queues::default() };
    }

    pub(super) fn queues(&self) -> MutexGuard<'_, Queues> {
        self.queues.lock()
    }

    fn post(&self, add: impl FnOnce(&mut Queues)) {
        let mut queues = self.queues();
        if queues.closed {
            return;
        }
        add(&mut queues);
        queues.news = true;
        let was_awake = std::mem::replace(&mut queues.awake, true);
        if !was_awake && let Some(dispatcher) = &queues.dispatcher {
            dispatcher.do_send(Wake);
        }
    }

    pub fn beat(&self) {
        self.post(|queues| queues.beat = true);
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

    pub fn report(&self, reports: impl IntoIterator<Item = Report>) {
        let (now, mut queues) = (Instant::now(), self.queues());
        // Plain endings that join others wait with them, for the next beat at most.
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
        self.post(|queues| queues.rereads.push((shard, number)));
    }

    pub fn intake(&self, batch: Arc<Batch>) -> Reply<(), StoreError> {
        self.ask(|queues| &mut queues.intake, batch)
    }

    pub fn save(&self, request: SaveRequest) -> Reply<Vec<Change>> {
        self.ask(|queues| &mut queues.saves, request)
    }

    pub fn complete(&self, completion: Completion) -> Reply<StoredRun> {
        self.ask(|queues| &mut queues.completions, completion)
    }

    /// Runs `job` on the ledger, between the node's own transactions.
    pub fn run<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut Ledger) -> Result<T, Refusal> + Send + 'static,
    ) -> Reply<T> {
        let (sender, receiver) = oneshot::channel();
        let job: Job = Box::new(|ledger| tell(sender, ledger.map_err(Refusal::from).and_then(job)));
        self.post(
            |queues| {
                if queues.jobs.len() < MOST_REQUESTS { queues.jobs.push_back(job) } else { job(Err(overloaded())) }
            },
        );
        receiver
    }

    fn ask<Request, T, E: From<StoreError>>(
        &self,
        queue: fn(&mut Queues) -> &mut Asked<Request, T, E>,
        request: Request,
    ) -> Reply<T, E> {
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
    pub fn refuse_requests(&mut self, error: &StoreError) {
        self.intake.drain(..).for_each(|(_, reply)| tell(reply, Err(error.clone())));
        self.saves.drain(..).for_each(|(_, reply)| tell(reply, Err(error.clone().into())));
        self.completions.drain(..).for_each(|(_, reply)| tell(reply, Err(error.clone().into())));
        self.jobs.drain(..).for_each(|job| job(Err(error.clone())));
    }
}

//! What every kind of target does, and the values in which it says what happened.

use std::time::Duration;

use downbeat_core::Time;
use downbeat_core::key::ScheduleKey;
use downbeat_core::run::Transition;
use futures::future::BoxFuture;
use tokio::sync::oneshot;

use super::Attempt;
use crate::settings::Settings;

pub type Sending<'a> = BoxFuture<'a, Result<Outcome, NoReport>>;

pub trait Target: Send + Sync {
    /// Its label in metrics.
    fn kind(&self) -> &'static str;

    /// How many attempts may be out at one destination that `--limits` does not name.
    fn default_concurrency(&self, settings: &Settings) -> usize;

    /// Whether it runs a user's code, which must not keep other sends waiting.
    fn computes(&self) -> bool;

    fn start<'a>(&'a self, attempt: &'a mut Attempt<'_>) -> Sending<'a>;

    /// Goes on with a run that has started, or may have. By default only a callback or the deadline ends it.
    fn follow<'a>(&'a self, attempt: &'a mut Attempt<'_>) -> Sending<'a> {
        let at = attempt.report.run.deadline(&attempt.schedule.policies);
        Box::pin(async move { Ok(Outcome(Transition::AskAgain { at }, Health::Unknown)) })
    }
}

/// What happened to the run, and what that showed of its target.
pub struct Outcome(pub Transition, pub Health);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Health {
    /// It answered, and did not ask for less.
    Well,
    /// It answered 429, 502, 503 or 504, or dropped the connection. This counts against the one schedule.
    Refusing,
    /// No connection could be made. This counts against the whole destination.
    Unreachable,
    /// Nothing was sent, or the call was only slow.
    Unknown,
}

/// Why an attempt has nothing to store.
#[derive(Clone, Copy, Debug)]
pub enum NoReport {
    /// Another node, a cancel or a shutdown got to the run first.
    Overtaken,
    /// The store could not be read, the attempt panicked, or one that had to go first did not.
    TryAgain,
}

/// Why a call did not succeed.
#[derive(Debug)]
pub struct Failure {
    pub reason: String,
    pub health: Health,
    /// The least wait before another attempt. Nothing if there is no point in one.
    pub retry: Option<Duration>,
}

impl Failure {
    pub fn lasting(reason: impl ToString) -> Failure {
        Failure { reason: reason.to_string(), health: Health::Unknown, retry: None }
    }

    pub fn passing(reason: impl ToString, health: Health) -> Failure {
        Failure { reason: reason.to_string(), health, retry: Some(Duration::ZERO) }
    }

    pub fn of_start(self, may_have_started: bool) -> Outcome {
        Outcome(Transition::Failed { reason: self.reason, retry: self.retry, may_have_started }, self.health)
    }

    pub fn of_query(self, asked_at: Time) -> Outcome {
        let is_lasting = self.retry.is_none();
        Outcome(Transition::QueryFailed { asked_at, reason: self.reason, is_lasting }, self.health)
    }
}

impl From<String> for Failure {
    fn from(reason: String) -> Failure {
        Failure::lasting(reason)
    }
}

/// Holds workflows' calls to the limits of their hosts.
pub trait CallLimits: Send + Sync {
    /// Waits until a call may go to `host:port`. Keep the result until the call is over.
    fn acquire(&self, host: String, schedule: ScheduleKey) -> BoxFuture<'_, Box<dyn Send>>;
}

/// An attempt's place in a chain of attempts that send in order. Dropping it unreleased stops those behind it.
#[derive(Default)]
pub struct OrderLink {
    previous: Option<oneshot::Receiver<()>>,
    next: Option<oneshot::Sender<()>>,
}

impl OrderLink {
    pub fn new(previous: Option<oneshot::Receiver<()>>, next: oneshot::Sender<()>) -> OrderLink {
        OrderLink { previous, next: Some(next) }
    }

    /// Waits until the attempt before this one has sent.
    pub async fn wait(&mut self) -> Result<(), NoReport> {
        let Some(previous) = self.previous.take() else { return Ok(()) };
        previous.await.map_err(|_| NoReport::TryAgain)
    }

    pub fn release(&mut self) {
        let _ = self.next.take().map(|next| next.send(()));
    }
}

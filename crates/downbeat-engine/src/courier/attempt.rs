//! One task for one run that is due. However it ends, even by a panic or by being cut off, the courier hears of it.

use std::sync::Arc;

use downbeat_core::run::{Run, RunState};
use downbeat_core::schedule::Revision;
use downbeat_store::ledger::Report;
use tokio::task::AbortHandle;

use super::breaker::Health;
use super::parcel::Class;
use super::{CourierHandle, Letter};
use crate::targets::{Attended, Targets};

pub struct Finished {
    pub number: i64,
    pub lane: Arc<str>,
    pub class: Class,
    /// The schedule whose turn it had.
    pub turn: Option<Box<str>>,
    pub health: Health,
    pub outcome: Outcome,
}

pub enum Outcome {
    Report(Box<Report>),
    /// It was cut off, or the run is no longer as the courier knew it: the store must say what is next.
    Reread,
    /// The store could not be read, or the attempt panicked. It is tried again after a rest.
    Trouble,
}

impl Finished {
    /// What the courier hears if the attempt says nothing else.
    pub fn unless_told(number: i64, lane: Arc<str>, class: Class, turn: Option<Box<str>>) -> Finished {
        Finished { number, lane, class, turn, health: Health::Unknown, outcome: Outcome::Reread }
    }
}

struct SentOnDrop(Option<Finished>, CourierHandle);

impl Drop for SentOnDrop {
    fn drop(&mut self) {
        if let Some(mut finished) = self.0.take() {
            if std::thread::panicking() {
                finished.outcome = Outcome::Trouble;
            }
            self.1.send(Letter::Finished(finished));
        }
    }
}

pub struct Attempt {
    /// Nothing if it has to be read first.
    pub run: Option<Box<Run>>,
    pub revision: Arc<Revision>,
    pub inherited: bool,
    pub finished: Finished,
}

impl Attempt {
    pub fn spawn(self, targets: &Arc<Targets>, courier: CourierHandle) -> AbortHandle {
        let Attempt { run, revision, inherited, finished } = self;
        let (runtime, targets, number) = (targets.runtime_for(&revision.schedule), targets.clone(), finished.number);
        let mut letter = SentOnDrop(Some(finished), courier);
        // Boxed, since the runtime moves what it is given several times, and the future is large.
        let task = runtime.spawn(Box::pin(async move {
            let (health, outcome) = attend(&targets, number, run, revision, inherited).await;
            let letter = &mut letter;
            if let Some(finished) = &mut letter.0 {
                finished.health = health;
                finished.outcome = outcome;
            }
        }));
        task.abort_handle()
    }
}

async fn attend(
    targets: &Targets,
    number: i64,
    run: Option<Box<Run>>,
    revision: Arc<Revision>,
    inherited: bool,
) -> (Health, Outcome) {
    let run = match run {
        Some(run) => *run,
        None => {
            match targets.node.read(move |reader| reader.runs_by_number([number])).await.map(|mut found| found.pop()) {
                Ok(Some(stored))
                    if stored.run.due_at.is_some_and(|due| due <= targets.node.clock.now())
                        && !stored.run.state.has_ended() =>
                {
                    stored.run
                }
                Ok(_) => return (Health::Unknown, Outcome::Reread),
                Err(_) => return (Health::Unknown, Outcome::Trouble),
            }
        }
    };
    let inherited = inherited && run.state == RunState::Pending;
    let mut report = Box::new(Report::new(run, revision));
    match targets.attend(&mut report, inherited).await {
        Attended::Report(health) => {
            report.run.events = None;
            if report.run.sender().is_some() {
                report.run.detail_mut().sender = None;
            }
            (health, Outcome::Report(report))
        }
        Attended::Overtaken => (Health::Unknown, Outcome::Reread),
        Attended::StoreAway => (Health::Unknown, Outcome::Trouble),
    }
}

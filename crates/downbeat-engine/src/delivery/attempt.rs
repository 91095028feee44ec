//! One task for one run that is due. However it ends, even by a panic or an abort, the queue is told.

use std::sync::Arc;

use downbeat_core::run::{Run, RunState};
use downbeat_core::schedule::Revision;
use downbeat_scheduler::Report;
use tokio::task::AbortHandle;

use super::queue::{Attempt, Finished};
use crate::targets::{CallLimits, Health, NoReport, OrderLink, Targets};

struct OnDrop<F: FnMut(Finished)>(Option<Finished>, F);

impl<F: FnMut(Finished)> Drop for OnDrop<F> {
    fn drop(&mut self) {
        if let Some(mut finished) = self.0.take() {
            if std::thread::panicking() {
                finished.result = Err(NoReport::TryAgain);
            }
            self.1(finished);
        }
    }
}

pub fn spawn(
    Attempt { run, revision, inherited, claim, .. }: Attempt,
    mut link: OrderLink,
    targets: &Arc<Targets>,
    calls: impl CallLimits + 'static,
    on_end: impl FnMut(Finished) + Send + 'static,
) -> AbortHandle {
    let (runtime, targets, number) = (targets.runtime_for(&revision.schedule), targets.clone(), claim.number());
    let mut guard = OnDrop(Some(Finished { claim, result: Err(NoReport::Overtaken) }), on_end);
    // Boxed, since the runtime moves what it is given several times, and the future is large.
    let task = runtime.spawn(Box::pin(async move {
        let result = make(&targets, number, run, revision, inherited, &calls, &mut link).await;
        // A run that sent nothing, and will not be back, does not stop those behind it.
        if !matches!(result, Err(NoReport::TryAgain)) && link.wait().await.is_ok() {
            link.release();
        }
        let guard = &mut guard;
        if let Some(finished) = &mut guard.0 {
            finished.result = result;
        }
    }));
    task.abort_handle()
}

async fn make(
    targets: &Targets,
    number: i64,
    run: Option<Box<Run>>,
    revision: Arc<Revision>,
    inherited: bool,
    calls: &dyn CallLimits,
    link: &mut OrderLink,
) -> Result<(Box<Report>, Health), NoReport> {
    let run = match run {
        Some(run) => *run,
        None => Some(targets.read_unfinished(number).await?.run)
            .filter(|run| run.due_at.is_some_and(|due| due <= targets.node.clock.now()))
            .ok_or(NoReport::Overtaken)?,
    };
    let inherited = inherited && run.state == RunState::Pending;
    let mut report = Box::new(Report::new(run, revision));
    let health = targets.advance(&mut report, inherited, calls, link).await?;
    report.run.events = None;
    if report.run.sender().is_some() {
        report.run.detail_mut().sender = None;
    }
    Ok((report, health))
}

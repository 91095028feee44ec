//! How each kind of work is cut into groups for one commit each. A group is whatever came while the last committed.

use std::collections::VecDeque;
use std::sync::Arc;

use downbeat_core::key::ScheduleKey;
use downbeat_scheduler::{Changes, MOST_SAVED, Report, Scheduler};
use downbeat_store::{Refusal, StoreError};
use tokio::sync::oneshot;

use super::{Dispatcher, Worked, Writer};
use crate::mailbox::{FromCorrelator, ToCorrelator, tell};
use crate::node::Node;

pub(super) const GROUP: usize = 4000;
/// A burst of slots begins with small groups, so that its first starts go out while the rest are being recorded.
const FIRST_GROUP: usize = 500;

#[derive(Default)]
pub struct Groups {
    /// Where in the order of keys the next group of due schedules begins, so that none is passed over for ever.
    next_due: i64,
    settled_in_a_row: usize,
    /// The correlator must hear what became of these, even after a panic.
    committing: Option<Arc<Changes>>,
}

/// Takes items from the front until they weigh `most`.
fn take_group<T>(queue: &mut VecDeque<T>, most: usize, weight: impl Fn(&T) -> usize) -> Vec<T> {
    let (mut count, mut total) = (0, 0);
    while count < queue.len() && total < most {
        total += weight(&queue[count]);
        count += 1;
    }
    queue.drain(..count).collect()
}

/// Commits `items` together, or one by one if a damaged row among them would hold up the rest. Gives nothing for such a row.
fn around_damage<I, T>(
    scheduler: &mut Scheduler,
    items: &[I],
    commit: impl Fn(&mut Scheduler, &[I]) -> Result<Vec<T>, StoreError>,
) -> Result<Vec<Option<T>>, StoreError> {
    match commit(scheduler, items) {
        Err(StoreError::Damaged(_)) if items.len() > 1 => {}
        result => return Ok(result?.into_iter().map(Some).collect()),
    }
    let singly: Vec<_> = items.chunks(1).map(|item| commit(scheduler, item).map(|mut results| results.pop())).collect();
    if singly.iter().all(Result::is_err) {
        return singly.into_iter().collect();
    }
    for error in singly.iter().filter_map(|result| result.as_ref().err()) {
        tracing::error!(%error, "passing over a row");
    }
    Ok(singly.into_iter().map(Result::unwrap_or_default).collect())
}

fn timed<T>(node: &Node, commit: impl FnOnce() -> T) -> T {
    let (began, result) = (node.clock.monotonic(), commit());
    node.metrics.commits.observe((node.clock.monotonic() - began).as_secs_f64());
    result
}

impl Groups {
    /// Schedules go in the order of their keys, which keeps each commit to a few pages of the store.
    pub fn settle_due(&mut self, Writer { node, scheduler, .. }: &mut Writer) -> Worked {
        let (mut queues, next) = (node.dispatcher.queues(), ScheduleKey(self.next_due));
        if queues.due.is_empty() || scheduler.is_on_hold() {
            self.settled_in_a_row = 0;
            return Ok(false);
        }
        let in_turn = queues.due.range(next..).chain(queues.due.range(..next));
        let keys: Vec<_> = in_turn.take((self.settled_in_a_row / 2).clamp(FIRST_GROUP, GROUP)).copied().collect();
        keys.iter().for_each(|key| _ = queues.due.remove(key));
        drop(queues);
        self.settled_in_a_row += keys.len();
        self.next_due = keys.last().map_or(self.next_due, |last| last.0 + 1);
        let settled =
            timed(node, || around_damage(scheduler, &keys, |scheduler, keys| Ok(vec![scheduler.settle(keys)?])));
        if !settled.as_ref().is_ok_and(|settled| !settled.contains(&Some(false))) {
            node.dispatcher.queues().due.extend(keys);
        }
        settled.map(|_| true)
    }

    pub fn give_back_changes(&mut self, node: &Node, error: &StoreError) {
        if let Some(changes) = self.committing.take() {
            node.correlator.refuse(changes, error);
        }
    }
}

impl Dispatcher {
    pub(super) fn store_reports(&mut self) -> Worked {
        let node = self.writer.node.clone();
        let mut queues = node.dispatcher.queues();
        let (reports, waiting): (Vec<_>, Vec<_>) =
            take_group(&mut queues.reports, GROUP, |(report, _)| report.weight()).into_iter().unzip();
        let rereads = take_group(&mut queues.rereads, GROUP, |_| 1);
        drop(queues);
        if reports.is_empty() && rereads.is_empty() {
            return Ok(false);
        }
        let reread = if rereads.is_empty() { Ok(()) } else { self.writer.scheduler.reread(&rereads) };
        match &reread {
            Ok(()) => self.pass_on(rereads.into_iter().map(|(_, number)| number).collect()),
            Err(_) => node.dispatcher.queues().rereads.extend(rereads),
        }
        match reread.and_then(|()| self.commit_reports(&reports)) {
            Ok(continues) => {
                for ((runner, continues), report) in waiting.into_iter().zip(continues).zip(&reports) {
                    if let Some(runner) = runner {
                        tell(runner, continues == Some(true) && !self.shards.is_passed_on(&node, report));
                    }
                }
                Ok(true)
            }
            Err(error) => {
                let mut queues = node.dispatcher.queues();
                reports.into_iter().zip(waiting).rev().for_each(|reported| queues.reports.push_front(reported));
                Err(error)
            }
        }
    }

    pub(super) fn store_plain_endings(&mut self) -> Worked {
        let node = self.writer.node.clone();
        let Some(most) = self.maintenance.endings_to_store(&node) else { return Ok(false) };
        let taken = take_group(&mut node.dispatcher.queues().plain_endings, most, |(_, report)| report.weight());
        let (times, reports): (Vec<_>, Vec<_>) = taken.into_iter().unzip();
        let committed = self.commit_reports(&reports);
        self.maintenance.note_endings_stored(&node);
        if committed.is_err() {
            let mut queues = node.dispatcher.queues();
            times.into_iter().zip(reports).rev().for_each(|ending| queues.plain_endings.push_front(ending));
        }
        committed.map(|_| true)
    }

    fn commit_reports(&mut self, reports: &[Report]) -> Result<Vec<Option<bool>>, StoreError> {
        if reports.is_empty() {
            return Ok(Vec::new());
        }
        let continues = around_damage(&mut self.writer.scheduler, reports, Scheduler::report)?;
        self.pass_on(reports.iter().filter(|report| !report.continuing).map(|report| report.run.id.number).collect());
        Ok(continues)
    }

    pub(super) fn commit_events(&mut self) -> Worked {
        let node = self.writer.node.clone();
        if self.maintenance.holds_events_back(&node) {
            return Ok(true);
        }
        let signal = node.dispatcher.queues().events.pop_front();
        match signal {
            None => return Ok(false),
            Some(FromCorrelator::Owns(serial)) => self.shards.note_answer(serial),
            Some(FromCorrelator::Changes(changes)) => {
                self.groups.committing = Some(changes.clone());
                let receipt = timed(&node, || self.writer.scheduler.commit(&changes));
                let failure = receipt.error().cloned();
                self.pass_on(Vec::new());
                self.groups.committing = None;
                self.maintenance.note_event_runs(&node, changes.starts());
                node.correlator.send(ToCorrelator::Receipt(receipt, changes));
                self.note_refusal(failure.as_ref());
            }
        }
        Ok(true)
    }

    pub(super) fn save(&mut self) -> Worked {
        let mut queues = self.writer.node.dispatcher.queues();
        let sharing = queues.saves.iter().take_while(|(request, _)| request.can_share()).count();
        let together = sharing.max(1).min(queues.saves.len());
        let mut later = queues.saves.split_off(together);
        let taken = take_group(&mut queues.saves, MOST_SAVED, |(request, _)| request.weight());
        queues.saves.append(&mut later);
        drop(queues);
        let (requests, replies): (Vec<_>, Vec<_>) = taken.into_iter().unzip();
        if requests.is_empty() {
            return Ok(false);
        }
        let results = self.writer.scheduler.save(&requests);
        self.answer(replies, results)
    }

    pub(super) fn complete(&mut self) -> Worked {
        let taken = take_group(&mut self.writer.node.dispatcher.queues().completions, GROUP, |_| 1);
        let (completions, replies): (Vec<_>, Vec<_>) = taken.into_iter().unzip();
        if completions.is_empty() {
            return Ok(false);
        }
        let results = self.writer.scheduler.complete(&completions);
        self.answer(replies, results.unwrap_or_else(|refusal| vec![Err(refusal); completions.len()]))
    }

    pub(super) fn run_request(&mut self) -> Worked {
        let Some(request) = self.writer.node.dispatcher.queues().requests.pop_front() else { return Ok(false) };
        let reply = request(Ok(&mut self.writer.scheduler));
        self.pass_on(Vec::new());
        self.note_refusal(reply().as_ref());
        Ok(true)
    }

    fn answer<T>(
        &mut self,
        replies: Vec<oneshot::Sender<Result<T, Refusal>>>,
        results: Vec<Result<T, Refusal>>,
    ) -> Worked {
        let failure = if let Some(Err(Refusal::Store(error))) = results.first() { Some(error.clone()) } else { None };
        self.pass_on(Vec::new());
        replies.into_iter().zip(results).for_each(|(reply, result)| tell(reply, result));
        self.note_refusal(failure.as_ref());
        Ok(true)
    }

    /// Whoever asked has been told, and may ask again, so the step does not back off.
    fn note_refusal(&mut self, failure: Option<&StoreError>) {
        if let Some(error) = failure.filter(|error| !matches!(error, StoreError::Contended(_))) {
            tracing::warn!(%error, "a change could not be stored");
            self.check_store();
        }
    }
}

//! How each kind of work is cut into groups for one commit each. A group is whatever came while the last committed.

use std::collections::VecDeque;
use std::time::Instant;

use downbeat_core::key::ScheduleKey;
use downbeat_store::ledger::Report;
use downbeat_store::{Ledger, Refusal, StoreError};
use tokio::sync::oneshot;

use super::{Dispatcher, Step};
use crate::actors::mailbox::tell;

pub(super) const GROUP: usize = 4000;
/// A burst of slots begins with small groups, so that its first starts go out while the rest are being recorded.
const FIRST_GROUP: usize = 500;

/// Takes items from the front until they weigh a group.
fn take_group<T>(queue: &mut VecDeque<T>, weight: impl Fn(&T) -> usize) -> Vec<T> {
    let (mut count, mut total) = (0, 0);
    while count < queue.len() && total < GROUP {
        total += weight(&queue[count]);
        count += 1;
    }
    queue.drain(..count).collect()
}

/// Commits `items` together, or one by one if a damaged row among them would hold up the rest. Gives nothing for such a row.
fn around_damage<I, T>(
    ledger: &mut Ledger,
    items: &[I],
    commit: impl Fn(&mut Ledger, &[I]) -> Result<Vec<T>, StoreError>,
) -> Result<Vec<Option<T>>, StoreError> {
    match commit(ledger, items) {
        Err(StoreError::Damaged(_)) if items.len() > 1 => {}
        result => return Ok(result?.into_iter().map(Some).collect()),
    }
    let singly: Vec<_> = items.chunks(1).map(|item| commit(ledger, item).map(|mut results| results.pop())).collect();
    if singly.iter().all(Result::is_err) {
        return singly.into_iter().collect();
    }
    for error in singly.iter().filter_map(|result| result.as_ref().err()) {
        tracing::error!(%error, "passing over a row");
    }
    Ok(singly.into_iter().map(Result::unwrap_or_default).collect())
}

impl Dispatcher {
    /// Schedules go in the order of their keys, which keeps each commit to a few pages of the store.
    pub(super) fn settle_due(&mut self) -> Step {
        let mut queues = self.node.mailbox.queues();
        if queues.due.is_empty() || self.ledger.is_on_hold() {
            self.settled_in_a_row = 0;
            return Ok(false);
        }
        let in_turn = queues.due.range(self.next_due..).chain(queues.due.range(..self.next_due));
        let keys: Vec<ScheduleKey> =
            in_turn.take((self.settled_in_a_row / 2).clamp(FIRST_GROUP, GROUP)).copied().collect();
        self.settled_in_a_row += keys.len();
        for key in &keys {
            queues.due.remove(key);
        }
        drop(queues);
        self.next_due = keys.last().map_or(self.next_due, |last| ScheduleKey(last.0 + 1));
        let began = Instant::now();
        let settled = around_damage(&mut self.ledger, &keys, |ledger, keys| Ok(vec![ledger.settle(keys)?]));
        self.node.metrics.commits.observe(began.elapsed().as_secs_f64());
        if !settled.as_ref().is_ok_and(|settled| !settled.contains(&Some(false))) {
            self.node.mailbox.queues().due.extend(keys);
        }
        settled.map(|_| true)
    }

    pub(super) fn store_reports(&mut self) -> Step {
        let mut queues = self.node.mailbox.queues();
        let (reports, waiting): (Vec<_>, Vec<_>) = take_group(&mut queues.reports, |_| 1).into_iter().unzip();
        let rereads = std::mem::take(&mut queues.rereads);
        drop(queues);
        if reports.is_empty() && rereads.is_empty() {
            return Ok(false);
        }
        let reread = if rereads.is_empty() { Ok(()) } else { self.ledger.reread(&rereads) };
        match &reread {
            Ok(()) => _ = self.pass_on(rereads.into_iter().map(|(_, number)| number).collect()),
            Err(_) => self.node.mailbox.queues().rereads.extend(rereads),
        }
        match reread.and_then(|()| self.commit_reports(&reports)) {
            Ok(continues) => {
                for ((runner, continues), report) in waiting.into_iter().zip(continues).zip(&reports) {
                    if let Some(runner) = runner {
                        tell(runner, continues == Some(true) && !self.is_passed_on(report));
                    }
                }
                Ok(true)
            }
            Err(error) => {
                let mut queues = self.node.mailbox.queues();
                reports.into_iter().zip(waiting).rev().for_each(|reported| queues.reports.push_front(reported));
                Err(error)
            }
        }
    }

    pub(super) fn commit_reports(&mut self, reports: &[Report]) -> Result<Vec<Option<bool>>, StoreError> {
        if reports.is_empty() {
            return Ok(Vec::new());
        }
        let continues = around_damage(&mut self.ledger, reports, Ledger::report)?;
        self.pass_on(reports.iter().filter(|report| !report.continuing).map(|report| report.run.id.number).collect());
        Ok(continues)
    }

    pub(super) fn take_events(&mut self) -> Step {
        if self.yields_to_upkeep() {
            return Ok(true);
        }
        let taken = take_group(&mut self.node.mailbox.queues().intake, |(batch, _)| batch.events.len().max(1));
        let (batches, replies): (Vec<_>, Vec<_>) = taken.into_iter().unzip();
        if batches.is_empty() {
            return Ok(false);
        }
        let began = Instant::now();
        let result = self.ledger.intake(&batches);
        self.node.metrics.commits.observe(began.elapsed().as_secs_f64());
        let runs = self.pass_on(Vec::new());
        self.upkeep.owe_for(runs);
        // A consumer keeps its batch until it is answered, so that freeing it is not the writer's work.
        drop(batches);
        replies.into_iter().for_each(|reply| tell(reply, result.clone()));
        result.map(|()| true)
    }

    pub(super) fn save(&mut self) -> Step {
        let mut queues = self.node.mailbox.queues();
        let sharing = queues.saves.iter().take_while(|(request, _)| request.can_share()).count();
        let together = sharing.max(1).min(queues.saves.len());
        let mut later = queues.saves.split_off(together);
        let (requests, replies): (Vec<_>, Vec<_>) =
            take_group(&mut queues.saves, |(request, _)| request.weight()).into_iter().unzip();
        queues.saves.append(&mut later);
        drop(queues);
        if requests.is_empty() {
            return Ok(false);
        }
        let results = self.ledger.save(&requests);
        self.answer(replies, results)
    }

    pub(super) fn complete(&mut self) -> Step {
        let (completions, replies): (Vec<_>, Vec<_>) =
            take_group(&mut self.node.mailbox.queues().completions, |_| 1).into_iter().unzip();
        if completions.is_empty() {
            return Ok(false);
        }
        let results =
            self.ledger.complete(&completions).unwrap_or_else(|refusal| vec![Err(refusal); completions.len()]);
        self.answer(replies, results)
    }

    pub(super) fn run_job(&mut self) -> Step {
        let Some(job) = self.node.mailbox.queues().jobs.pop_front() else { return Ok(false) };
        job(Ok(&mut self.ledger));
        Ok(true)
    }

    fn answer<T>(
        &mut self,
        replies: Vec<oneshot::Sender<Result<T, Refusal>>>,
        results: Vec<Result<T, Refusal>>,
    ) -> Step {
        let failure =
            if let Some(Err(Refusal::Store(error))) = results.first() { Err(error.clone()) } else { Ok(true) };
        self.pass_on(Vec::new());
        replies.into_iter().zip(results).for_each(|(reply, result)| tell(reply, result));
        failure
    }
}

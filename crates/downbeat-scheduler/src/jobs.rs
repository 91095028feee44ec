//! Carries out one page of one [`Job`] in each transaction. Jobs take turns.

use downbeat_store::Result;
use downbeat_store::tables::jobs::{self, JobRow};

use crate::job::Job;
use crate::scheduler::Scheduler;
use crate::transaction::Transaction;
use crate::{definitions, kept};

impl Scheduler {
    /// Returns false if there was none for this node.
    pub fn continue_job(&mut self) -> Result<bool> {
        self.fire(|tx| {
            let (node, now) = (tx.node_id(), tx.now());
            let Some(row) = jobs::lock_next(tx.sql(), node, now)? else { return Ok(false) };
            let job = serde_json::from_str(&row.json)
                .inspect_err(|error| tracing::error!(%error, job = row.json, "a damaged job is dropped"));
            match job.map_or(Ok(None), |job| step(tx, row.id, job))? {
                Some(rest) => jobs::upsert(tx.sql(), JobRow { due_at: now, node: None, json: rest.to_json(), ..row })?,
                None => jobs::delete(tx.sql(), row.id)?,
            }
            Ok(true)
        })
    }
}

/// Returns what is left of the job.
fn step(tx: &mut Transaction, id: i64, job: Job) -> Result<Option<Job>> {
    match job {
        // Every transaction releases what the schedules that it has locked have room for.
        Job::Release(key) => tx.lock_schedules([key]).map(|()| None),
        Job::DeleteKept { schedule, before } => kept::delete_page(tx, schedule, before),
        Job::CancelPending { schedules, after } => definitions::cancel_pending(tx, schedules, after),
        Job::Apply(committed) => {
            Ok(definitions::apply_stored_page(tx, id, committed.as_ref())?.then_some(Job::Apply(committed)))
        }
    }
}

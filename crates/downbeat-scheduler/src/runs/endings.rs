//! What follows, in the same transaction, when a run ends.

use downbeat_core::run::{Run, storable_reason};
use downbeat_core::schedule::Revision;
use downbeat_core::target::Target;
use downbeat_store::tables::runs;
use downbeat_store::{Result, StoredRun};

use crate::effects::Origin;
use crate::job::Job;
use crate::transaction::Transaction;

/// When a schedule loses its overlap rule, one transaction releases this many of its queued runs.
const MOST_RELEASED: u32 = 500;

/// For the ending of a run that was stored unfinished, once that ending is stored too.
pub fn follow_ending(tx: &mut Transaction, run: &Run, revision: &Revision) -> Result<()> {
    tx.note_ending(run, revision);
    if run.tracked {
        tx.lock_schedules([run.schedule])?;
        if tx.schedule(run.schedule).is_some() {
            tx.decide(run.schedule, |decider| decider.run_ended(run))?;
        }
    }
    Ok(())
}

/// Stores runs that were locked and then ended, and tells their owners.
pub fn store_endings(tx: &mut Transaction, ended: &[StoredRun]) -> Result<()> {
    runs::advance(tx.sql(), ended.iter().map(|stored| &stored.run))?;
    for stored in ended {
        tx.announce_ending(stored.clone());
        follow_ending(tx, &stored.run, &stored.revision)?;
    }
    Ok(())
}

/// Cancels locked runs. One that its target may be at work on is only marked, and its owner ends it.
pub fn cancel(tx: &mut Transaction, locked: Vec<Run>, reason: impl Fn(&Run) -> String) -> Result<Vec<StoredRun>> {
    let (unfinished, now) =
        (tx.with_revisions(locked.into_iter().filter(|run| !run.state.has_ended()).collect())?, tx.now());
    let (mut marked, mut ended): (Vec<_>, Vec<_>) =
        unfinished.into_iter().partition(|stored| must_outlast_cancel(tx, stored));
    for StoredRun { run, .. } in &mut marked {
        run.stop = Some(storable_reason(&reason(run)));
        tx.reread(run.shard, run.id.number, Origin::Announced);
    }
    runs::store_stops(tx.sql(), marked.iter().map(|stored| &stored.run), now)?;
    for StoredRun { run, revision } in &mut ended {
        run.cancel(&reason(run), &revision.schedule, now);
    }
    store_endings(tx, &ended)?;
    ended.append(&mut marked);
    Ok(ended)
}

/// Conductor has to be told. An HTTP call cannot be stopped, so its run keeps its turn until the call is over.
fn must_outlast_cancel(tx: &Transaction, StoredRun { run, revision }: &StoredRun) -> bool {
    if matches!(revision.schedule.target, Target::Http(_)) {
        let current = tx.schedule(run.schedule).map_or(revision, |current| &current.revision);
        return current.schedule.is_exclusive() && run.may_be_starting(tx.now());
    }
    tx.settings().goes_to_conductor(&revision.schedule) && !run.is_queued()
}

/// Carries out `overlap: replace`, and starts the oldest queued runs of the locked schedules that have a turn free.
pub fn release_queued(tx: &mut Transaction) -> Result<()> {
    loop {
        let replaced = tx.take_replaced();
        if replaced.is_empty() {
            break;
        }
        tx.insert_runs()?;
        let mut locked = runs::lock(tx.sql(), replaced.keys().map(|id| id.number))?;
        locked.retain(|run| run.stop.is_none());
        cancel(tx, locked, |run| format!("replaced by run {}", replaced[&run.id]))?;
    }
    let free = tx.locked_schedules().map(|(it, _)| (it.revision.key, it.state.free_turns(&it.revision.schedule)));
    for (key, turns) in free.filter(|&(_, turns)| turns > 0).collect::<Vec<_>>() {
        tx.insert_runs()?;
        let wanted = turns.min(MOST_RELEASED);
        let mut queued = runs::lock_queued(tx.sql(), key, wanted)?;
        let is_empty = queued.len() < wanted as usize;
        tx.decide(key, |decider| {
            queued.iter_mut().for_each(|run| decider.dequeue(run));
            // The rows are the truth: a count with no run behind it must not block the schedule.
            if is_empty {
                decider.state.details.queued = 0;
                decider.state.details.newest_queued = None;
            }
        })?;
        runs::advance(tx.sql(), &queued)?;
        queued.iter().for_each(|run| tx.reread(run.shard, run.id.number, Origin::Announced));
        if turns > wanted && !is_empty {
            tx.add_job(key.shard(), &Job::Release(key))?;
        }
    }
    Ok(())
}

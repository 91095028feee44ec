//! What an operator, or a target's callback, does to runs.

use std::collections::{BTreeMap, BTreeSet};

use downbeat_core::Time;
use downbeat_core::key::ScheduleKey;
use downbeat_core::period::Period;
use downbeat_core::run::{Cause, Run, RunState};
use downbeat_core::run_id::RunId;
use downbeat_store::tables::runs::{self, history};
use downbeat_store::{Refusal, Result, Sql, StoredRun};
use serde_json::value::RawValue;

use super::endings::{cancel, store_endings};
use crate::operations::start_by_hand;
use crate::scheduler::Scheduler;
use crate::transaction::Transaction;

/// A target's word that a run has ended.
#[derive(Clone, Debug)]
pub struct Completion {
    pub id: RunId,
    pub succeeded: bool,
    pub reason: Option<String>,
    pub output: Option<Box<RawValue>>,
    /// What the schedule's `after` makes of the output, or why it fails. No transaction evaluates that.
    pub delay: Option<Result<Period, String>>,
}

/// One result for each run asked about, unless the store failed.
type Each<T> = Result<Vec<Result<T, Refusal>>, Refusal>;

/// For a schedule and a slot, the latest run that was made for it again.
type Repeats = BTreeMap<(ScheduleKey, Time), RunId>;

impl Scheduler {
    /// A callback may come before the start's own reply, and the first ending wins. Saying the same again is no error.
    pub fn complete(&mut self, completions: &[Completion]) -> Each<StoredRun> {
        self.change(|tx| {
            let mut locked = lock_runs(tx, completions.iter().map(|completion| completion.id))?;
            let (mut ended, now) = (Vec::new(), tx.now());
            let complete = |Completion { id, succeeded, reason, output, delay }: &Completion| {
                let stored = find(&mut locked, *id)?;
                let (run, state) = (&mut stored.run, if *succeeded { RunState::Succeeded } else { RunState::Failed });
                if !stored.revision.schedule.target.ends_by_callback() {
                    return Err(Refusal::Conflict(format!("run {id} does not end by callback")));
                }
                if run.state.has_ended() {
                    return if run.state == state { Ok(stored.clone()) } else { Err(already_ended(run)) };
                }
                if output.is_some() {
                    run.detail_mut().output = output.clone();
                    run.detail_mut().delay = delay.clone();
                }
                run.complete(state, reason.as_deref().or((!succeeded).then_some("the target reported a failure")), now);
                ended.push(stored.clone());
                Ok(stored.clone())
            };
            let results = completions.iter().map(complete).collect();
            store_endings(tx, &ended)?;
            Ok(results)
        })
    }

    /// A run comes back unfinished if Conductor has yet to terminate it, or if it keeps its turn until a call is over.
    pub fn cancel(&mut self, actor: &str, ids: &[RunId]) -> Each<StoredRun> {
        self.change(|tx| {
            let mut locked = lock_runs(tx, ids.iter().copied())?;
            let asked = locked.iter().map(|stored| stored.run.clone()).filter(|run| ids.contains(&run.id)).collect();
            let mut cancelled = cancel(tx, asked, |_| format!("cancelled by {actor}"))?;
            cancelled.sort_unstable_by_key(|stored| stored.run.id);
            for StoredRun { run, revision } in &cancelled {
                tx.audit(actor, "cancel run", &revision.schedule.name, Some(run.id.to_string()));
            }
            let result = |&id: &RunId| {
                find(&mut cancelled, id).cloned().or_else(|_| Err(already_ended(&find(&mut locked, id)?.run)))
            };
            Ok(ids.iter().map(result).collect())
        })
    }

    /// Makes a new run of each, with the same slot and events, under its schedule's current definition.
    /// A run is retried once, so that repeating the request doubles nothing. Under an overlap rule, retries queue.
    pub fn retry(&mut self, actor: &str, ids: &[RunId]) -> Each<RunId> {
        self.change(|tx| {
            let mut locked = lock_with(tx, ids.iter().copied(), runs::lock_with_events)?;
            tx.lock_schedules(locked.iter().map(|stored| stored.run.schedule))?;
            let (mut results, mut repeats) = (Vec::new(), repeats_of(tx, &locked)?);
            for &id in ids {
                match find(&mut locked, id).and_then(|stored| retry(tx, actor, stored, &mut repeats)) {
                    Err(Refusal::Store(error)) => return Err(error.into()),
                    result => results.push(result),
                }
            }
            Ok(results)
        })
    }
}

fn lock_runs(tx: &mut Transaction, ids: impl Iterator<Item = RunId>) -> Result<Vec<StoredRun>> {
    lock_with(tx, ids, runs::lock)
}

/// Locks the schedules of tracked runs before the runs, in the order that every other transaction takes.
fn lock_with(
    tx: &mut Transaction,
    ids: impl Iterator<Item = RunId>,
    lock: impl FnOnce(&mut Sql, BTreeSet<i64>) -> Result<Vec<Run>>,
) -> Result<Vec<StoredRun>> {
    let numbers: BTreeSet<i64> = ids.map(|id| id.number).collect();
    let schedules = runs::tracked_schedules(tx.sql(), numbers.iter().copied())?;
    tx.lock_schedules(schedules)?;
    let locked = lock(tx.sql(), numbers)?;
    tx.with_revisions(locked)
}

/// The backfills and retries of these runs' slots.
fn repeats_of(tx: &mut Transaction, stored: &[StoredRun]) -> Result<Repeats> {
    let mut spans: BTreeMap<ScheduleKey, (i64, Time, Time)> = BTreeMap::new();
    for run in stored.iter().map(|stored| &stored.run).filter(|run| run.events.is_none()) {
        let (after, from, to) = spans.entry(run.schedule).or_insert((i64::MAX, Time::MAX, Time::MIN));
        (*after, *from, *to) = (run.id.number.min(*after), run.scheduled_at.min(*from), run.scheduled_at.max(*to));
    }
    let mut found = history::repeats(tx.sql(), spans.into_iter())?;
    found.sort_unstable();
    Ok(found.into_iter().collect())
}

fn retry(tx: &mut Transaction, actor: &str, stored: &mut StoredRun, repeats: &mut Repeats) -> Result<RunId, Refusal> {
    let StoredRun { run: old, revision } = stored;
    let (id, detail) = (old.id, old.detail().cloned().unwrap_or_default());
    let slot = old.events.is_none().then_some((old.schedule, old.scheduled_at));
    let obstacle = match (old.state, detail.retried_as, detail.missed) {
        (RunState::Pending | RunState::Running, ..) => Some("it has not ended".to_owned()),
        (RunState::Succeeded, ..) => Some("it succeeded; use run now, or a backfill with rerun".to_owned()),
        (_, Some(retry), _) => Some(format!("it was already retried as run {retry}")),
        (.., Some(missed)) if missed.count > 1 => {
            Some(format!("it stands for many slots; backfill {} to {}", missed.from, missed.to))
        }
        _ if tx.schedule(old.schedule).is_none() => Some("its schedule was deleted".to_owned()),
        _ => slot.and_then(|slot| slot_taken(tx, slot, id, repeats)),
    };
    if let Some(obstacle) = obstacle {
        return Err(Refusal::Conflict(format!("run {id} cannot be retried: {obstacle}")));
    }
    let retry = start_by_hand(tx, old.schedule, |decider| {
        if decider.state.details.queued >= decider.world.most_queued {
            return Err(Refusal::Full(revision.schedule.name.to_string()));
        }
        let mut run = decider.new_run(Cause::Retry, old.scheduled_at);
        run.previous_slot = old.previous_slot;
        run.events = old.events.clone();
        let new = run.detail_mut();
        new.retry_of = Some(id);
        new.timer = detail.timer;
        new.chain = detail.chain;
        new.traceparent = detail.traceparent;
        let retry = run.id;
        decider.enqueue(run);
        Ok(retry)
    })?;
    repeats.extend(slot.map(|slot| (slot, retry)));
    old.detail_mut().retried_as = Some(retry);
    runs::store_detail(tx.sql(), [&*old])?;
    tx.audit(actor, "retry run", &revision.schedule.name, Some(format!("{id} as {retry}")));
    Ok(retry)
}

/// Why a retry of the run `id` would double its slot.
fn slot_taken(tx: &Transaction, slot @ (key, at): (ScheduleKey, Time), id: RunId, repeats: &Repeats) -> Option<String> {
    let later = repeats.get(&slot).filter(|&&later| later > id);
    let replays = &tx.locked(key).state.details.replays;
    let coming = || replays.iter().find(|replay| replay.will_reach(at));
    later
        .map(|later| format!("its slot was run again, as run {later}"))
        .or_else(|| coming().map(|replay| format!("the {} {} will run its slot", replay.cause.name(), replay.id)))
}

/// `sorted` is in order of id.
fn find(sorted: &mut [StoredRun], id: RunId) -> Result<&mut StoredRun, Refusal> {
    let index = sorted.binary_search_by_key(&id, |stored| stored.run.id).map_err(|_| Refusal::no_run(id))?;
    Ok(&mut sorted[index])
}

fn already_ended(run: &Run) -> Refusal {
    Refusal::Conflict(format!("run {} has already ended as {}", run.id, run.state.name()))
}

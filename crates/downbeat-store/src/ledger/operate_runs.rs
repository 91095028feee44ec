//! What an operator, or a target's callback, does to runs.

use std::collections::{BTreeMap, BTreeSet};

use downbeat_core::Time;
use downbeat_core::key::ScheduleKey;
use downbeat_core::run::{Cause, Run, RunState};
use downbeat_core::run_id::RunId;
use serde_json::value::RawValue;

use super::work::Work;
use super::{Ledger, Mode};
use crate::error::{Refusal, Result};
use crate::sql::params;
use crate::tables::run_states::FAILED;
use crate::tables::runs::{self, Repeats, StoredRun};

/// A target's word that a run has ended.
#[derive(Clone, Debug)]
pub struct Completion {
    pub id: RunId,
    pub succeeded: bool,
    pub reason: Option<String>,
    pub output: Option<Box<RawValue>>,
}

/// One result for each run asked about, unless the store failed.
type Each<T> = Result<Vec<Result<T, Refusal>>, Refusal>;

impl Ledger {
    /// A callback may come before the start's own reply, and the first ending wins. Saying the same again is no error.
    pub fn complete(&mut self, completions: &[Completion]) -> Each<StoredRun> {
        self.write(Mode::Changing, |work, _| {
            let mut locked = work.lock_runs(completions.iter().map(|completion| completion.id))?;
            let (mut ended, now) = (Vec::new(), work.now);
            let complete = |Completion { id, succeeded, reason, output }: &Completion| {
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
                }
                run.complete(state, reason.as_deref().or((!succeeded).then_some("the target reported a failure")), now);
                ended.push(stored.clone());
                Ok(stored.clone())
            };
            let results = completions.iter().map(complete).collect();
            work.store_endings(&ended)?;
            Ok(results)
        })
    }

    /// A run comes back unfinished if Conductor has yet to terminate it, or if it keeps its turn until a call is over.
    pub fn cancel(&mut self, actor: &str, ids: &[RunId]) -> Each<StoredRun> {
        self.write(Mode::Changing, |work, _| {
            let mut locked = work.lock_runs(ids.iter().copied())?;
            let asked = locked.iter().map(|stored| stored.run.clone()).filter(|run| ids.contains(&run.id)).collect();
            let mut cancelled = work.cancel(asked, |_| format!("cancelled by {actor}"))?;
            cancelled.sort_unstable_by_key(|stored| stored.run.id);
            for StoredRun { run, revision } in &cancelled {
                work.audit(actor, "cancel run", &revision.schedule.name, Some(run.id.to_string()));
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
        self.write(Mode::Changing, |work, _| {
            let mut locked = work.lock_runs(ids.iter().copied())?;
            work.open(locked.iter().map(|stored| stored.run.schedule))?;
            let (mut results, mut repeats) = (Vec::new(), work.repeats_of(&locked)?);
            for &id in ids {
                match find(&mut locked, id).and_then(|stored| work.retry(actor, stored, &mut repeats)) {
                    Err(Refusal::Store(error)) => return Err(error.into()),
                    result => results.push(result),
                }
            }
            Ok(results)
        })
    }
}

impl Work<'_> {
    /// Locks the schedules of tracked runs before the runs, in the order that every other transaction takes.
    fn lock_runs(&mut self, ids: impl Iterator<Item = RunId>) -> Result<Vec<StoredRun>> {
        let numbers: BTreeSet<i64> = ids.map(|id| id.number).collect();
        let tracked = "SELECT schedule FROM runs {and rows} WHERE id = $1 AND tracked = 1";
        let schedules = self.sql.bulk_query(tracked, numbers.iter().map(|&number| params![number]), |row| row.get())?;
        self.open(schedules)?;
        let locked = runs::by_number(self.sql, numbers, runs::LOCK)?;
        runs::with_revisions(self.sql, self.books.store.catalog(), locked)
    }

    /// The backfills and retries of these runs' slots.
    fn repeats_of(&mut self, stored: &[StoredRun]) -> Result<Repeats> {
        let mut spans: BTreeMap<ScheduleKey, (i64, Time, Time)> = BTreeMap::new();
        for run in stored.iter().map(|stored| &stored.run).filter(|run| run.events.is_none()) {
            let (after, from, to) = spans.entry(run.schedule).or_insert((i64::MAX, Time::MAX, Time::MIN));
            (*after, *from, *to) = (run.id.number.min(*after), run.scheduled_at.min(*from), run.scheduled_at.max(*to));
        }
        let select = format!(
            "SELECT schedule, scheduled_at, id, salt FROM runs {{and rows}} WHERE schedule = $1 AND id > $2 \
             AND scheduled_at BETWEEN $3 AND $4 AND state + 0 <= {FAILED} AND cause IN ({}, {}) AND events IS NULL",
            Cause::Backfill as u8,
            Cause::Retry as u8
        );
        let rows = spans.into_iter().map(|(key, (after, from, to))| params![key, after, from, to]);
        let mut found = self.sql.bulk_query(&select, rows, |row| {
            Ok(((row.get()?, row.get()?), RunId { number: row.get()?, salt: row.get()? }))
        })?;
        found.sort_unstable();
        Ok(found.into_iter().collect())
    }

    fn retry(&mut self, actor: &str, stored: &mut StoredRun, repeats: &mut Repeats) -> Result<RunId, Refusal> {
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
            _ if !self.accounts.contains_key(&old.schedule) => Some("its schedule was deleted".to_owned()),
            _ => slot.and_then(|slot| self.slot_taken(slot, id, repeats)),
        };
        if let Some(obstacle) = obstacle {
            return Err(Refusal::Conflict(format!("run {id} cannot be retried: {obstacle}")));
        }
        let retry = self.start_by_hand(old.schedule, |decider| {
            if decider.state.extra.queued >= decider.world.most_queued {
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
        self.sql.execute("UPDATE runs SET detail = $2 WHERE id = $1", &params![id.number, runs::detail(old)])?;
        self.audit(actor, "retry run", &revision.schedule.name, Some(format!("{id} as {retry}")));
        Ok(retry)
    }

    /// Why a retry of the run `id` would double its slot.
    fn slot_taken(&self, slot @ (key, at): (ScheduleKey, Time), id: RunId, repeats: &Repeats) -> Option<String> {
        let later = repeats.get(&slot).filter(|&&later| later > id);
        let replays = &self.accounts[&key].standing.state.extra.replays;
        let coming = || replays.iter().find(|replay| replay.will_reach(at));
        later
            .map(|later| format!("its slot was run again, as run {later}"))
            .or_else(|| coming().map(|replay| format!("the {} {} will run its slot", replay.cause.name(), replay.id)))
    }
}

/// `sorted` is in order of id.
fn find(sorted: &mut [StoredRun], id: RunId) -> Result<&mut StoredRun, Refusal> {
    let index = sorted.binary_search_by_key(&id, |stored| stored.run.id).map_err(|_| Refusal::no_run(id))?;
    Ok(&mut sorted[index])
}

fn already_ended(run: &Run) -> Refusal {
    Refusal::Conflict(format!("run {} has already ended as {}", run.id, run.state.name()))
}

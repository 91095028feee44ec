//! Keeps every table bounded, a page at a time.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use downbeat_core::Time;
use downbeat_core::key::{RevisionId, ScheduleKey, Shard};
use downbeat_core::run::{Cause, Run, RunState};
use downbeat_core::run_id::RunId;
use downbeat_store::tables::runs::history::{self, DeletedRun};
use downbeat_store::tables::{
    ROWS_PER_PAGE, audit, journal, one_offs, revisions, runs, schedules, set_aside, settings,
};
use downbeat_store::{AsideKind, Result};

use crate::scheduler::Scheduler;
use crate::transaction::Transaction;

const SCHEDULES_PER_STEP: usize = 50;
/// Each is a round trip.
const TRIMMED_PER_STEP: usize = 10;
const REVISIONS_PER_STEP: usize = 200;
/// Set-aside events can be large, and their sizes are not asked for.
const SET_ASIDE_PER_STEP: usize = 500;
/// Time for a transaction that still counts on a revision to commit its runs.
const REVISION_GRACE: Duration = Duration::from_secs(60);
const REVISION_RECHECK: Duration = Duration::from_hours(6);
const SAMPLE_AGE: Duration = Duration::from_hours(24);
/// A node that is further behind loads every subscription again.
const SUBSCRIPTION_LOG_AGE: Duration = Duration::from_mins(10);
/// For the audit log, and for set-aside events.
const MOST_RECORDS: usize = 1_000_000;
/// How often the store-wide limits are looked at while they hold.
const CHECK_EVERY: Duration = Duration::from_secs(5);
/// How often old unfinished runs are looked at again, and the records are counted.
const RECOUNT_EVERY: Duration = Duration::from_mins(10);

#[derive(Default)]
pub struct Pruner {
    /// Schedules whose history may be over its limit, each with its newest run that is known to have ended.
    to_check: BTreeMap<ScheduleKey, i64>,
    /// Those that are over it, each with its newest run that is to go.
    to_trim: Vec<(ScheduleKey, i64)>,
    store_wide: StoreWide,
    check_at: Time,
}

/// How far the limits on the whole store have been followed.
#[derive(Clone, Copy, Default)]
struct StoreWide {
    /// Runs up to here have been looked at, and the ones left must stay for now.
    floor: i64,
    /// The newest ids past the limit on the number of records.
    last_audit: i64,
    last_set_aside: i64,
    recount_at: Time,
}

impl Pruner {
    /// Takes [`crate::Effects::to_trim`].
    pub fn note_endings(&mut self, endings: Vec<(ScheduleKey, i64)>) {
        for (key, number) in endings {
            self.to_check.entry(key).and_modify(|newest| *newest = number.max(*newest)).or_insert(number);
        }
    }

    /// Deletes a page of what is past its limit. No duplicate key from before `horizon` counts any more.
    /// Returns whether more is waiting.
    pub fn step(&mut self, scheduler: &mut Scheduler, horizon: Time) -> Result<bool> {
        let (now, mut has_more) = ((scheduler.settings().node_clock)(), self.trim(scheduler)?);
        if now >= self.check_at || now + CHECK_EVERY < self.check_at {
            let (store_wide, unfinished) = scheduler.fire(|tx| {
                let (mut store_wide, node) = (self.store_wide, tx.node_id());
                // The owner of the first shard looks after what belongs to no shard.
                let has_more = tx.node().ownership().owns(Shard(0)) && store_wide.step(tx)?;
                let before = RunId::first_number_at(horizon.min(tx.now()));
                Ok((store_wide, journal::delete_before(tx.sql(), node, before, ROWS_PER_PAGE)? || has_more))
            })?;
            self.store_wide = store_wide;
            self.check_at = if unfinished { now } else { now + CHECK_EVERY };
            has_more |= unfinished;
        }
        Ok(has_more)
    }

    /// Cuts schedules' histories to their limit.
    fn trim(&mut self, scheduler: &mut Scheduler) -> Result<bool> {
        if self.to_trim.is_empty() && !self.to_check.is_empty() {
            let batch: Vec<_> =
                self.to_check.iter().take(SCHEDULES_PER_STEP).map(|(&key, &newest)| (key, newest)).collect();
            let kept = scheduler.settings().history.per_schedule;
            self.to_trim = scheduler.read(|sql, _| history::newest_beyond(sql, &batch, kept))?;
            batch.iter().for_each(|(key, _)| _ = self.to_check.remove(key));
        }
        if !self.to_trim.is_empty() {
            self.to_trim = scheduler.fire(|tx| {
                let (mut left, mut numbers, mut unfinished) = (self.to_trim.clone(), Vec::new(), None);
                for _ in 0..TRIMMED_PER_STEP {
                    let Some((key, through)) = left.pop() else { break };
                    let (page, last) = history::page_through(tx.sql(), key, through)?;
                    numbers.extend(page);
                    unfinished = last.map(|last| (key, last - 1));
                    if unfinished.is_some() || numbers.len() >= ROWS_PER_PAGE {
                        break;
                    }
                }
                // If nothing of a full page could go, the rest is recent failures too, and leaves by age.
                let deleted = delete_runs(tx, numbers, Time::MAX)?;
                left.extend(unfinished.filter(|_| deleted > 0));
                Ok(left)
            })?;
        }
        Ok(!(self.to_trim.is_empty() && self.to_check.is_empty()))
    }
}

impl StoreWide {
    fn step(&mut self, tx: &mut Transaction) -> Result<bool> {
        let (now, age) = (tx.now(), tx.settings().history.age);
        if now >= self.recount_at {
            let (last_audit, last_set_aside) =
                (audit::id_beyond(tx.sql(), MOST_RECORDS)?, set_aside::id_beyond(tx.sql(), MOST_RECORDS)?);
            *self = StoreWide { floor: 0, last_audit, last_set_aside, recount_at: now + RECOUNT_EVERY };
        }
        let has_more = self.prune_runs(tx)? | prune_revisions(tx)?;
        let (sql, aged, old_samples) =
            (tx.sql(), RunId::first_number_at(now - age), RunId::first_number_at(now - SAMPLE_AGE));
        Ok(has_more
            | audit::delete_through(sql, aged.max(self.last_audit), ROWS_PER_PAGE)?
            | set_aside::delete_through(sql, None, aged.max(self.last_set_aside), SET_ASIDE_PER_STEP)?
            | set_aside::delete_through(sql, Some(AsideKind::Unmatched), old_samples, SET_ASIDE_PER_STEP)?
            | one_offs::delete_expired(sql, now, ROWS_PER_PAGE)?
            | settings::delete_subscription_changes(sql, now - SUBSCRIPTION_LOG_AGE, ROWS_PER_PAGE)?)
    }

    /// Deletes the oldest runs that are past their age, or that make the store hold too many.
    fn prune_runs(&mut self, tx: &mut Transaction) -> Result<bool> {
        let history = tx.settings().history;
        let excess = usize::try_from(settings::total_runs(tx.sql())?).unwrap_or(0).saturating_sub(history.total);
        let ended_before = if excess == 0 { tx.now() - history.age } else { Time::MAX };
        let (mut oldest, last) = history::page_between(tx.sql(), self.floor, RunId::first_number_at(ended_before))?;
        let has_more = last.is_some() || (1..=oldest.len()).contains(&excess);
        if excess > 0 {
            oldest.truncate(excess);
        }
        self.floor = oldest.last().copied().unwrap_or(self.floor);
        delete_runs(tx, oldest, ended_before)?;
        Ok(has_more)
    }
}

/// Deletes old definitions that no run, catch-up or backfill refers to.
fn prune_revisions(tx: &mut Transaction) -> Result<bool> {
    let (now, store) = (tx.now(), tx.node().store().clone());
    let due = revisions::to_check(tx.sql(), now, REVISIONS_PER_STEP)?;
    let mut keys: Vec<_> = due.iter().map(|&(_, key)| key).collect();
    keys.sort_unstable();
    keys.dedup();
    let current = schedules::by_key(tx.sql(), store.catalog(), &keys)?;
    let replayed: Vec<_> =
        current.iter().flat_map(|it| &it.state.details.replays).map(|replay| replay.revision).collect();
    let ids = || due.iter().map(|&(id, _)| id);
    revisions::delete_unless_run(tx.sql(), ids().filter(|id| !replayed.contains(id)))?;
    revisions::check_at(tx.sql(), ids(), now + REVISION_RECHECK)?;
    Ok(due.len() == REVISIONS_PER_STEP)
}

/// Lets revisions that are no longer current be pruned.
pub fn retire(tx: &mut Transaction, ids: &[RevisionId]) -> Result<()> {
    let at = tx.now() + REVISION_GRACE;
    revisions::check_at(tx.sql(), ids.iter().copied(), at)
}

/// Spares runs that are unfinished or failed recently. Returns how many went.
fn delete_runs(tx: &mut Transaction, mut numbers: Vec<i64>, ended_before: Time) -> Result<usize> {
    numbers.sort_unstable();
    let failed_before = tx.now() - tx.settings().history.failed_age;
    let deleted = history::delete_ended(tx.sql(), &numbers, ended_before, failed_before)?;
    note_deleted(tx, &deleted).map(|()| deleted.len())
}

/// Of runs that are being reported on, takes out the successes that come with enough later ones of their schedule to
/// fill its history. They are deleted now, where they would be updated and then pruned.
/// Returns the number of each whose report was accepted, and whether it was tracked.
pub fn delete_outgrown(tx: &mut Transaction, reported: &mut Vec<&Run>) -> Result<Vec<(i64, bool)>> {
    let kept = tx.settings().history.per_schedule;
    let mut successes: Vec<&Run> =
        reported.iter().copied().filter(|run| run.state == RunState::Succeeded && run.stop.is_none()).collect();
    successes.sort_unstable_by_key(|run| (run.schedule, Reverse(run.id)));
    let histories = successes.chunk_by(|a, b| a.schedule == b.schedule);
    let mut outgrown: Vec<&Run> = histories.flat_map(|runs| runs.iter().skip(kept)).copied().collect();
    outgrown.sort_unstable_by_key(|run| run.id);
    reported.retain(|run| outgrown.binary_search_by_key(&run.id, |old| old.id).is_err());
    let deleted = history::delete_reported(tx.sql(), &outgrown)?;
    note_deleted(tx, &deleted)?;
    Ok(deleted.iter().map(|run| (run.number, run.tracked)).collect())
}

/// Remembers which slots are no longer on record.
/// For each schedule, the first and last slot among `runs`.
fn spans<'a>(runs: impl Iterator<Item = &'a DeletedRun>) -> impl Iterator<Item = (ScheduleKey, (Time, Time))> {
    let mut spans = BTreeMap::new();
    for &DeletedRun { schedule, slot, .. } in runs {
        let (from, to) = spans.entry(schedule).or_insert((slot, slot));
        (*from, *to) = (slot.min(*from), slot.max(*to));
    }
    spans.into_iter()
}

fn note_deleted(tx: &mut Transaction, deleted: &[DeletedRun]) -> Result<()> {
    tx.count_deleted_runs(deleted.len());
    schedules::widen_pruned_spans(tx.sql(), spans(deleted.iter().filter(|run| run.cause.is_slot())))?;

    // A failed run outlasts the run that repeated its slot, and must then still not be retried.
    let repeats = || deleted.iter().filter(|run| run.took_slot && matches!(run.cause, Cause::Backfill | Cause::Retry));
    let mut earlier = history::unsuccessful(tx.sql(), spans(repeats()))?;
    let ids = repeats().map(|run| ((run.schedule, run.slot), RunId { number: run.number, salt: run.salt }));
    let repeats = BTreeMap::from_iter(ids);
    earlier.retain_mut(|run| {
        let repeat = repeats.get(&(run.schedule, run.scheduled_at)).filter(|&&repeat| repeat > run.id);
        repeat.is_some_and(|&repeat| *run.detail_mut().retried_as.get_or_insert(repeat) == repeat)
    });
    runs::store_detail(tx.sql(), &earlier)
}

//! Keeps every table bounded, a small batch at a time.

use std::collections::BTreeMap;
use std::time::Duration;

use downbeat_core::Time;
use downbeat_core::key::{RevisionId, ScheduleKey, Shard};
use downbeat_core::run_id::RunId;

use super::Ledger;
use super::work::Work;
use crate::error::Result;
use crate::sql::params;
use crate::tables::run_states::{NOT_SUCCEEDED, RUNNING};
use crate::tables::set_aside::AsideKind;

const BATCH: usize = 2000;
const SCHEDULES_PER_BATCH: usize = 50;
const REVISIONS_PER_BATCH: usize = 200;
/// Time for a transaction that still counts on a revision to commit its runs.
const REVISION_GRACE: Duration = Duration::from_secs(60);
const REVISION_RECHECK: Duration = Duration::from_secs(6 * 3600);
const SAMPLE_AGE: Duration = Duration::from_secs(24 * 3600);
/// For the audit log, and for set-aside events.
const MOST_RECORDS: usize = 1_000_000;
/// How often the store-wide limits are looked at while they hold.
const SURVEY_EVERY: Duration = Duration::from_secs(5);
/// How often old unfinished runs are looked at again, and the records are counted.
const RECOUNT_EVERY: Duration = Duration::from_secs(600);

#[derive(Clone, Default)]
pub struct Pruner {
    /// Schedules to trim, each with its newest run that is known to have ended.
    to_trim: BTreeMap<ScheduleKey, i64>,
    /// Runs up to here have been looked at, and the ones left must stay for now.
    floor: i64,
    /// For `audit` and `set_aside`, the newest id past the limit on their size.
    surplus: [i64; 2],
    survey_at: Time,
    recount_at: Time,
}

impl Pruner {
    pub fn note_endings(&mut self, endings: Vec<(ScheduleKey, i64)>) {
        for (key, number) in endings {
            self.to_trim.entry(key).and_modify(|newest| *newest = number.max(*newest)).or_insert(number);
        }
    }
}

impl Ledger {
    /// Deletes one batch of what is past its limit. Returns whether more is waiting.
    pub fn prune(&mut self) -> Result<bool> {
        let now = (self.books.settings.node_clock)();
        let horizon = self.joins.age_duplicate_keys(self.books.last_write, &self.books.settings);
        let batch: Vec<_> =
            self.pruner.to_trim.iter().take(SCHEDULES_PER_BATCH).map(|(&key, &newest)| (key, newest)).collect();
        if !batch.is_empty() {
            let finished = self.fire(|work, _| work.trim(&batch))?;
            self.pruner.to_trim.retain(|key, _| !finished.contains(key));
        }
        let mut more = !self.pruner.to_trim.is_empty();
        if now >= self.pruner.survey_at || now + SURVEY_EVERY < self.pruner.survey_at {
            let progress = Pruner { to_trim: BTreeMap::new(), ..self.pruner };
            let (progress, unfinished) = self.fire(|work, _| {
                let mut progress = progress.clone();
                // One node, whichever holds the first shard, looks after what belongs to no shard.
                let shared = work.books.holding(Shard(0)).is_some() && work.prune_shared(&mut progress)?;
                Ok((progress, work.prune_journal(horizon)? || shared))
            })?;
            let survey_at = if unfinished { now } else { now + SURVEY_EVERY };
            self.pruner = Pruner { to_trim: std::mem::take(&mut self.pruner.to_trim), survey_at, ..progress };
            more |= unfinished;
        }
        Ok(more)
    }
}

impl Work<'_> {
    /// Cuts schedules' histories to their limit. Returns those that it is done with.
    fn trim(&mut self, batch: &[(ScheduleKey, i64)]) -> Result<Vec<ScheduleKey>> {
        let of_schedule = self.sql.dialect().equals("schedule", "$1");
        let select = format!(
            "SELECT id FROM runs WHERE {of_schedule} AND id <= $2 ORDER BY schedule DESC, id DESC LIMIT $3 OFFSET $4"
        );
        let (mut doomed, mut finished, mut cut_short) = (Vec::new(), Vec::new(), None);
        for &(key, newest) in batch {
            let room = BATCH - doomed.len();
            doomed.extend(
                self.sql
                    .column::<i64>(&select, &params![key, newest, room, self.books.settings.history.per_schedule])?,
            );
            if doomed.len() == BATCH {
                cut_short = Some(key);
                break;
            }
            finished.push(key);
        }
        // If nothing of a full batch could go, the rest is recent failures too, and leaves by age.
        if self.delete_runs(doomed, Time::MAX)? == 0 {
            finished.extend(cut_short);
        }
        Ok(finished)
    }

    fn prune_shared(&mut self, progress: &mut Pruner) -> Result<bool> {
        let recount = self.now >= progress.recount_at;
        if recount {
            progress.floor = 0;
            progress.recount_at = self.now + RECOUNT_EVERY;
        }
        let mut more = self.prune_runs(&mut progress.floor)? | self.prune_revisions()?;
        let aged = RunId::first_number_at(self.now - self.books.settings.history.age);
        for (table, surplus) in ["audit", "set_aside"].into_iter().zip(&mut progress.surplus) {
            if recount {
                let newest_surplus = format!("SELECT id FROM {table} ORDER BY id DESC LIMIT 1 OFFSET $1");
                *surplus = self.sql.value(&newest_surplus, &params![MOST_RECORDS])?.unwrap_or(0);
            }
            more |= self.delete_oldest(table, "id <= $1", aged.max(*surplus))?;
        }
        more |= self.delete_oldest("past_one_offs", "expires_at < $1", self.now.millis())?;
        let samples = format!("kind = '{}' AND id < $1", AsideKind::Unmatched.name());
        Ok(self.delete_oldest("set_aside", &samples, RunId::first_number_at(self.now - SAMPLE_AGE))? || more)
    }

    fn prune_journal(&mut self, horizon: Time) -> Result<bool> {
        let ours = format!("id < $1 AND shard IN (SELECT shard FROM shards WHERE node = {})", self.books.node);
        self.delete_oldest("journal", &ours, RunId::first_number_at(horizon))
    }

    fn delete_oldest(&mut self, table: &str, condition: &str, bound: i64) -> Result<bool> {
        let delete = format!(
            "DELETE FROM {table} WHERE id IN (SELECT id FROM {table} WHERE {condition} ORDER BY id LIMIT $2) RETURNING id"
        );
        Ok(self.sql.column::<i64>(&delete, &params![bound, BATCH])?.len() == BATCH)
    }

    /// Deletes the oldest runs that are past their age, or that make the store hold too many.
    fn prune_runs(&mut self, floor: &mut i64) -> Result<bool> {
        let history = self.books.settings.history;
        let total: i64 = self.sql.column::<i64>("SELECT runs FROM tallies", &[])?.into_iter().sum();
        let (ended_before, limit) = match usize::try_from(total).unwrap_or(0).saturating_sub(history.total) {
            0 => (self.now - history.age, BATCH),
            excess => (Time::MAX, excess.min(BATCH)),
        };
        let select = "SELECT id FROM runs WHERE id > $1 AND id < $2 ORDER BY id LIMIT $3";
        let oldest: Vec<i64> =
            self.sql.column(select, &params![*floor, RunId::first_number_at(ended_before), limit])?;
        let more = oldest.len() == limit;
        *floor = oldest.last().copied().unwrap_or(*floor);
        self.delete_runs(oldest, ended_before)?;
        Ok(more)
    }

    /// Deletes old definitions that no run, replay or running workflow refers to.
    fn prune_revisions(&mut self) -> Result<bool> {
        let due = "SELECT id FROM revisions WHERE check_at <= $1 ORDER BY check_at LIMIT $2";
        let due: Vec<RevisionId> = self.sql.column(due, &params![self.now, REVISIONS_PER_BATCH])?;
        let delete = format!(
            "DELETE FROM revisions AS v {{using rows}} WHERE v.id = $1 \
            AND NOT EXISTS (SELECT 1 FROM runs r WHERE r.schedule = v.schedule AND r.revision = v.id) \
            AND NOT EXISTS (SELECT 1 FROM schedules s WHERE s.key = v.schedule AND s.extra LIKE '%\"revision\":' || v.id || '%') \
            AND (v.json NOT LIKE '%\"do\":%' OR NOT EXISTS \
                (SELECT 1 FROM runs r WHERE r.{NOT_SUCCEEDED} AND r.state = {RUNNING} AND r.detail LIKE '%\"program\":' || v.id || '%'))"
        );
        self.sql.bulk(&delete, due.iter().map(|&id| params![id]))?;
        self.check_revisions_after(&due, REVISION_RECHECK)?;
        Ok(due.len() == REVISIONS_PER_BATCH)
    }

    /// Lets revisions that are no longer current be pruned.
    pub fn retire(&mut self, revisions: &[RevisionId]) -> Result<()> {
        self.check_revisions_after(revisions, REVISION_GRACE)
    }

    fn check_revisions_after(&mut self, revisions: &[RevisionId], delay: Duration) -> Result<()> {
        let rows = revisions.iter().map(|&id| params![id, self.now + delay]);
        self.sql.bulk("UPDATE revisions SET check_at = $2 {from rows} WHERE id = $1", rows)
    }
}

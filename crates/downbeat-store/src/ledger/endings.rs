//! What follows, in the same transaction, when a run ends.

use std::collections::BTreeMap;
use std::sync::Arc;

use downbeat_core::own_event;
use downbeat_core::run::{Run, storable_reason};
use downbeat_core::schedule::Revision;
use downbeat_core::target::Target;

use super::effects::Origin;
use super::work::Work;
use crate::error::Result;
use crate::sql::params;
use crate::tables::run_states::QUEUED;
use crate::tables::runs::{self, StoredRun};

impl Work<'_> {
    /// For every ending, also of a run that is recorded as skipped or missed.
    pub fn note_ending(&mut self, run: &Run, revision: &Revision) {
        self.outcome.effects.endings[run.state as usize] += 1;
        let (schedule, id) = (&*revision.schedule.name, run.id);
        self.books.run_log.note(run, schedule, self.now);
        self.raise(run.shard, || own_event::run_ended(run, schedule));
        // A run's salt is random, so this picks one ending in so many without counting any.
        let one_in = (self.books.settings.history.per_schedule / 10).clamp(1, 200) as i64;
        if id.salt % one_in == 0 {
            self.outcome.to_trim.push((run.schedule, id.number));
        }
    }

    /// For the ending of a run that was stored unfinished, once that ending is stored too.
    pub fn after_ending(&mut self, run: &Run, revision: &Arc<Revision>) -> Result<()> {
        self.note_ending(run, revision);
        if run.tracked && !self.removed.contains(&run.schedule) {
            self.open([run.schedule])?;
            if self.accounts.contains_key(&run.schedule) {
                self.decide(run.schedule, |decider| decider.run_ended(run))?;
            }
        }
        Ok(())
    }

    /// Stores runs that were locked and then ended, and tells their holders to let go of them.
    pub fn store_endings(&mut self, ended: &[StoredRun]) -> Result<()> {
        runs::advance(self.sql, ended.iter().map(|stored| &stored.run))?;
        for StoredRun { run, revision } in ended {
            self.changed_runs.push((run.shard, run.id.number, Origin::Announced));
            self.after_ending(run, revision)?;
        }
        Ok(())
    }

    /// Cancels locked runs. One that its target may be at work on is only marked, and its holder ends it.
    pub fn cancel(&mut self, locked: Vec<Run>, reason: impl Fn(&Run) -> String) -> Result<Vec<StoredRun>> {
        let open = locked.into_iter().filter(|run| !run.state.has_ended()).collect();
        let open = runs::with_revisions(self.sql, self.books.store.catalog(), open)?;
        let (mut marked, mut ended): (Vec<_>, Vec<_>) =
            open.into_iter().partition(|stored| self.must_outlast_cancel(stored));
        for StoredRun { run, .. } in &mut marked {
            run.stop = Some(storable_reason(&reason(run)));
            self.changed_runs.push((run.shard, run.id.number, Origin::Announced));
        }
        let marks = marked.iter().map(|StoredRun { run, .. }| params![run.id.number, run.stop.as_deref(), self.now]);
        self.sql.bulk("UPDATE runs SET stop = $2, due_at = $3 {from rows} WHERE id = $1", marks)?;
        for StoredRun { run, revision } in &mut ended {
            run.cancel(&reason(run), &revision.schedule, self.now);
        }
        self.store_endings(&ended)?;
        ended.append(&mut marked);
        Ok(ended)
    }

    /// Conductor has to be told. An HTTP call cannot be stopped, so its run keeps its turn until the call is over.
    fn must_outlast_cancel(&self, StoredRun { run, revision }: &StoredRun) -> bool {
        let schedule = &revision.schedule;
        if matches!(schedule.target, Target::Http(_)) {
            let current = self.accounts.get(&run.schedule).map_or(revision, |account| &account.standing.revision);
            return current.schedule.is_exclusive() && run.may_be_starting(self.now);
        }
        self.books.settings.goes_to_conductor(schedule) && !run.is_queued()
    }

    /// Carries out `overlap: replace`. Returns whether there was anything to do.
    pub fn cancel_replaced(&mut self) -> Result<bool> {
        let replaced: BTreeMap<_, _> = self.replaced.drain(..).collect();
        let mut locked = runs::by_number(self.sql, replaced.keys().map(|id| id.number), runs::LOCK)?;
        locked.retain(|run| run.stop.is_none());
        self.cancel(locked, |run| format!("replaced by run {}", replaced[&run.id]))?;
        Ok(!replaced.is_empty())
    }

    /// Starts the oldest queued runs of schedules that have a turn free. Returns whether there were any such schedules.
    pub fn give_turns(&mut self) -> Result<bool> {
        let standings = self.accounts.iter().map(|(&key, account)| (key, &account.standing));
        let free: Vec<_> = standings
            .map(|(key, standing)| (key, standing.state.free_turns(&standing.revision.schedule)))
            .filter(|&(_, turns)| turns > 0)
            .collect();
        for &(key, turns) in &free {
            let oldest = format!("WHERE r.schedule = $1 AND {QUEUED} ORDER BY r.id LIMIT $2 {}", runs::LOCK);
            let mut queued = runs::select(self.sql, &oldest, &params![key, turns])?;
            self.decide(key, |decider| {
                queued.iter_mut().for_each(|run| decider.dequeue(run));
                // The rows are the truth: a count with no run behind it must not block the schedule.
                if queued.is_empty() {
                    decider.state.extra.queued = 0;
                    decider.state.extra.newest_queued = None;
                }
            })?;
            runs::advance(self.sql, &queued)?;
            self.changed_runs.extend(queued.iter().map(|run| (run.shard, run.id.number, Origin::Announced)));
        }
        Ok(!free.is_empty())
    }
}

//! Stores what became of attempts: starts, failures, endings and the runner's checkpoints.

use std::sync::Arc;

use downbeat_core::key::Shard;
use downbeat_core::own_event;
use downbeat_core::run::{Run, RunState};
use downbeat_core::schedule::Revision;
use rustc_hash::{FxHashMap, FxHashSet};

use super::work::Work;
use super::{Ledger, Origin};
use crate::error::Result;
use crate::sql::params;
use crate::tables::runs;

#[derive(Debug)]
pub struct Report {
    /// As it is to be stored, with the version that it was read at.
    pub run: Run,
    pub revision: Arc<Revision>,
    /// A JSON array of the runner's steps since the last report.
    pub steps: Option<String>,
    /// Events that the runner emitted, in structured mode.
    pub emits: Vec<String>,
    /// The sender goes on with the run, so it needs no new ticket.
    pub continuing: bool,
}

impl Report {
    pub fn new(run: Run, revision: Arc<Revision>) -> Report {
        Report { run, revision, steps: None, emits: Vec::new(), continuing: false }
    }

    fn starts_kept_run(&self) -> bool {
        self.run.was_kept() && self.run.state == RunState::Running && !self.continuing
    }
}

impl Ledger {
    /// A report is refused if the run has ended, or another has come first. Unless the sender is continuing, a run
    /// that is still unfinished comes back as a ticket. Returns, for each report, whether its sender may continue.
    pub fn report(&mut self, reports: &[Report]) -> Result<Vec<bool>> {
        // A runner that timed out or was stopped leaves its checkpoint behind, so a run may be here twice.
        let mut checkpointed = FxHashSet::default();
        let repeats = |Report { run, continuing, .. }: &Report| match continuing {
            true => !checkpointed.insert(run.id.number),
            false => checkpointed.contains(&run.id.number),
        };
        let (first, later) = reports.split_at(reports.iter().position(repeats).unwrap_or(reports.len()));
        let mut continues = self.report_distinct(first)?;
        if !later.is_empty() {
            continues.extend(self.report(later)?);
        }
        Ok(continues)
    }

    fn report_distinct(&mut self, reports: &[Report]) -> Result<Vec<bool>> {
        self.fire(|work, _| {
            let changes_schedule =
                |report: &&Report| (report.run.tracked && report.run.state.has_ended()) || report.starts_kept_run();
            work.open(reports.iter().filter(changes_schedule).map(|report| report.run.schedule))?;
            let handed_over = work.handed_over(reports)?;
            let mut reported: Vec<&Run> = reports.iter().map(|report| &report.run).collect();
            let outgrown = work.delete_outgrown(&mut reported)?;
            let mut accepted: FxHashMap<i64, bool> = runs::advance(work.sql, reported)?.into_iter().collect();
            let steps = reports
                .iter()
                .filter(|report| accepted.contains_key(&report.run.id.number))
                .filter_map(|report| Some(params![report.run.id.number, report.run.version, report.steps.as_deref()?]));
            work.sql.bulk("INSERT INTO steps {values $1, $2, $3}", steps)?;
            accepted.extend(outgrown);
            let refused = reports.iter().map(|report| &report.run).filter(|run| !accepted.contains_key(&run.id.number));
            let stopped = work.meet_stops(refused.collect())?;
            accepted.extend(runs::advance(work.sql, stopped.values())?);
            work.sign_as_sender(handed_over.iter().copied().filter(|number| accepted.contains_key(number)))?;
            work.let_go(
                reports.iter().map(|report| report.run.id.number).filter(|number| !accepted.contains_key(number)),
            )?;
            work.lock_shards(reports.iter().filter(|report| report.continuing).map(|report| report.run.shard))?;
            let follow_up = |report: &Report| {
                let number = report.run.id.number;
                let (run, tracked) = (stopped.get(&number).unwrap_or(&report.run), accepted.get(&number).copied());
                let continues = report.continuing && (work.holds(run.shard) || handed_over.contains(&number));
                work.follow_up(run, report, tracked, continues)?;
                Ok(continues && tracked.is_some())
            };
            reports.iter().map(follow_up).collect()
        })
    }

    /// Gives fresh tickets for runs that the engine has lost track of.
    pub fn reread(&mut self, runs: &[(Shard, i64)]) -> Result<()> {
        self.fire(|work, _| {
            work.let_go(runs.iter().map(|&(_, number)| number))?;
            work.changed_runs.extend(runs.iter().map(|&(shard, number)| (shard, number, Origin::Announced)));
            Ok(())
        })
    }
}

impl Work<'_> {
    /// The workflows that go on here although their shard was released, since a call of theirs may be out.
    fn handed_over(&mut self, reports: &[Report]) -> Result<FxHashSet<i64>> {
        let unheld =
            reports.iter().filter(|report| report.continuing && self.books.holding(report.run.shard).is_none());
        let stored = runs::by_number(self.sql, unheld.map(|report| report.run.id.number), runs::LOCK)?;
        Ok(stored.iter().filter(|run| run.sender() == Some(self.books.node)).map(|run| run.id.number).collect())
    }

    fn let_go(&mut self, numbers: impl Iterator<Item = i64>) -> Result<()> {
        let node = self.books.node;
        self.clear_sender(numbers, |sender| sender == node)
    }

    /// Of runs whose reports were refused, those that only a cancel had got to first, as they are now to be stored.
    fn meet_stops(&mut self, refused: Vec<&Run>) -> Result<FxHashMap<i64, Run>> {
        let stored = runs::by_number(self.sql, refused.iter().map(|run| run.id.number), runs::LOCK)?;
        let met = refused.into_iter().filter_map(|reported| {
            let stored = &stored[stored.binary_search_by_key(&reported.id, |run| run.id).ok()?];
            let stop = stored.stop.clone().filter(|_| stored.version == reported.version)?;
            let mut run = reported.clone();
            run.meet_stop(stop, self.now);
            Some((run.id.number, run))
        });
        Ok(met.collect())
    }

    /// `run` is as it was stored. `tracked` is nothing if the report was refused.
    fn follow_up(
        &mut self,
        run: &Run,
        report @ Report { revision, emits, .. }: &Report,
        tracked: Option<bool>,
        continues: bool,
    ) -> Result<()> {
        let Some(tracked) = tracked else {
            self.changed_runs.push((run.shard, run.id.number, Origin::Found));
            return Ok(());
        };
        for event in emits {
            self.mail.entry(run.shard).or_default().events.push(own_event::emitted_by(run, event));
        }
        if report.starts_kept_run() && self.accounts.contains_key(&run.schedule) {
            self.decide(run.schedule, |decider| decider.kept_run_moved_on(run))?;
        }
        if !run.state.has_ended() {
            if !continues {
                self.changed_runs.push((run.shard, run.id.number, Origin::Announced));
            }
        } else if tracked == run.tracked {
            self.after_ending(run, revision)?;
        } else {
            // A save gave the schedule an overlap policy while the run was out.
            let mut run = run.clone();
            run.tracked = tracked;
            self.after_ending(&run, revision)?;
        }
        Ok(())
    }
}

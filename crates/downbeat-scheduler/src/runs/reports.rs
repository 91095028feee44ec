//! Stores what became of attempts: starts, failures, endings and the runner's checkpoints.

use std::sync::Arc;

use downbeat_core::key::{Shard, ShardSet};
use downbeat_core::own_event;
use downbeat_core::run::{Run, RunState};
use downbeat_core::schedule::Revision;
use downbeat_store::Result;
use downbeat_store::tables::runs;
use rustc_hash::{FxHashMap, FxHashSet};

use super::endings::follow_ending;
use super::senders;
use crate::effects::Origin;
use crate::retention;
use crate::scheduler::Scheduler;
use crate::subscriptions::weight_of;
use crate::transaction::Transaction;

#[derive(Debug)]
pub struct Report {
    /// As it is to be stored, with the version that it was read at.
    pub run: Run,
    pub revision: Arc<Revision>,
    /// A JSON array of the runner's steps since the last report.
    pub steps: Option<String>,
    /// Events that the runner emitted, in structured mode.
    pub emits: Vec<String>,
    /// The sender goes on with the run, so it needs no update.
    pub continuing: bool,
}

impl Report {
    /// What storing it costs, in small reports.
    pub fn weight(&self) -> usize {
        let checkpoint = self.run.detail().and_then(|detail| detail.checkpoint.as_deref());
        let texts = [checkpoint, self.steps.as_deref(), self.run.output().map(|output| output.get())];
        weight_of(texts.into_iter().flatten().chain(self.emits.iter().map(String::as_str)).map(str::len).sum())
    }

    pub fn new(run: Run, revision: Arc<Revision>) -> Report {
        Report { run, revision, steps: None, emits: Vec::new(), continuing: false }
    }

    fn starts_kept_run(&self) -> bool {
        self.run.was_kept() && self.run.state == RunState::Running && !self.continuing
    }
}

impl Scheduler {
    /// A report is refused if the run has ended, or another has come first. Unless the sender is continuing, a run
    /// that is still unfinished comes back as an update. Returns, for each report, whether its sender may continue.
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
        let unfinished = reports.iter().filter(|report| !report.run.state.has_ended());
        let shards: ShardSet = unfinished.map(|report| report.run.shard).collect();
        self.fire_in(shards, |tx| {
            let changes_schedule =
                |report: &&Report| (report.run.tracked && report.run.state.has_ended()) || report.starts_kept_run();
            tx.lock_schedules(reports.iter().filter(changes_schedule).map(|report| report.run.schedule))?;
            let handed_over = handed_over(tx, reports)?;
            let mut reported: Vec<&Run> = reports.iter().map(|report| &report.run).collect();
            let outgrown = retention::delete_outgrown(tx, &mut reported)?;
            let mut accepted: FxHashMap<i64, bool> = runs::advance(tx.sql(), reported)?.into_iter().collect();
            let steps = reports.iter().filter(|report| accepted.contains_key(&report.run.id.number));
            runs::insert_steps(tx.sql(), steps.filter_map(|report| Some((&report.run, report.steps.as_deref()?))))?;
            accepted.extend(outgrown);

            let refused = reports.iter().map(|report| &report.run).filter(|run| !accepted.contains_key(&run.id.number));
            let stopped = meet_stops(tx, refused.collect())?;
            accepted.extend(runs::advance(tx.sql(), stopped.values())?);
            senders::sign(tx, handed_over.iter().copied().filter(|number| accepted.contains_key(number)))?;
            senders::resign(
                tx,
                reports.iter().map(|it| it.run.id.number).filter(|number| !accepted.contains_key(number)),
            )?;

            let follow = |report: &Report| {
                let number = report.run.id.number;
                let run = stopped.get(&number).unwrap_or(&report.run);
                let Some(&tracked) = accepted.get(&number) else {
                    tx.reread(run.shard, number, Origin::Found);
                    return Ok(false);
                };
                let continues = report.continuing && (tx.owns(run.shard) || handed_over.contains(&number));
                follow_report(tx, run, report, tracked, continues).map(|()| continues)
            };
            reports.iter().map(follow).collect()
        })
    }

    /// Gives updates for runs that the engine has lost track of.
    pub fn reread(&mut self, wanted: &[(Shard, i64)]) -> Result<()> {
        self.fire_in(wanted.iter().map(|&(shard, _)| shard).collect(), |tx| {
            senders::resign(tx, wanted.iter().map(|&(_, number)| number))?;
            wanted.iter().for_each(|&(shard, number)| tx.reread(shard, number, Origin::Announced));
            Ok(())
        })
    }
}

/// The workflows that go on here although their shard was released, since a call of theirs may be out.
fn handed_over(tx: &mut Transaction, reports: &[Report]) -> Result<FxHashSet<i64>> {
    let unowned = reports.iter().filter(|report| report.continuing && !tx.node().ownership().owns(report.run.shard));
    let numbers: Vec<i64> = unowned.map(|report| report.run.id.number).collect();
    let stored = runs::lock(tx.sql(), numbers)?;
    Ok(stored.iter().filter(|run| run.sender() == Some(tx.node_id())).map(|run| run.id.number).collect())
}

/// Of runs whose reports were refused, those that only a cancel had got to first, as they are now to be stored.
fn meet_stops(tx: &mut Transaction, refused: Vec<&Run>) -> Result<FxHashMap<i64, Run>> {
    let stored = runs::lock(tx.sql(), refused.iter().map(|run| run.id.number))?;
    let met = refused.into_iter().filter_map(|reported| {
        let stored = &stored[stored.binary_search_by_key(&reported.id, |run| run.id).ok()?];
        let stop = stored.stop.clone().filter(|_| stored.version == reported.version)?;
        let mut run = reported.clone();
        run.meet_stop(stop, tx.now());
        Some((run.id.number, run))
    });
    Ok(met.collect())
}

/// For a report that was accepted. `run` is as it was stored, and `tracked` is what its row says.
fn follow_report(tx: &mut Transaction, run: &Run, report: &Report, tracked: bool, continues: bool) -> Result<()> {
    for event in &report.emits {
        tx.inbox_of(run.shard).events.push(own_event::emitted_by(run, event));
    }
    if report.starts_kept_run() && tx.schedule(run.schedule).is_some() {
        tx.decide(run.schedule, |decider| decider.kept_run_moved_on(run))?;
    }
    if !run.state.has_ended() {
        if !continues {
            tx.reread(run.shard, run.id.number, Origin::Announced);
        }
        return Ok(());
    }
    if tracked == run.tracked {
        return follow_ending(tx, run, &report.revision);
    }
    // A save gave the schedule an overlap rule while the run was out.
    let mut run = run.clone();
    run.tracked = tracked;
    follow_ending(tx, &run, &report.revision)
}

//! How an operator steers schedules: pausing, running, backfilling and holding.
//! `actor` names the operator in the audit log.

use std::time::Duration;

use downbeat_core::Time;
use downbeat_core::firing::Decider;
use downbeat_core::key::ScheduleKey;
use downbeat_core::run::Cause;
use downbeat_core::run_id::RunId;
use downbeat_core::state::Replay;

use super::work::Work;
use super::{Ledger, Mode};
use crate::error::{Refusal, Result};
use crate::sql::params;
use crate::tables::run_states::FAILED;
use crate::tables::schedules;

impl Ledger {
    /// Pauses or resumes each schedule. Doing so twice is no error.
    pub fn set_paused(
        &mut self,
        actor: &str,
        names: &[String],
        paused: bool,
        reason: Option<&str>,
    ) -> Result<Vec<Result<(), Refusal>>, Refusal> {
        self.write(Mode::Changing, |work, _| {
            let keys = names.iter().map(|name| schedules::key_of(work.sql, name)).collect::<Result<Vec<_>>>()?;
            work.open(keys.iter().flatten().copied())?;
            let mut results = Vec::new();
            for (name, key) in names.iter().zip(keys) {
                let Some(key) = key.filter(|key| work.accounts.contains_key(key)) else {
                    results.push(Err(Refusal::no_schedule(name)));
                    continue;
                };
                work.set_paused(key, paused, reason)?;
                work.audit(actor, if paused { "pause" } else { "resume" }, name, reason.map(str::to_owned));
                results.push(Ok(()));
            }
            Ok(results)
        })
    }

    /// `discard` drops the starts and the `at` that the schedule has kept. With `last_slot`, another scheduler ran it until then,
    /// and every later slot runs here, once.
    pub fn resume(&mut self, actor: &str, name: &str, last_slot: Option<Time>, discard: bool) -> Result<(), Refusal> {
        self.write(Mode::Changing, |work, _| {
            let key = work.open_named(name)?;
            if discard {
                work.decide(key, |decider| decider.discard_one_off())?;
                let discarded = work.discard_kept(key)?;
                work.audit(actor, "discard", name, Some(format!("kept starts: {discarded}")));
            }
            let Some(last_slot) = last_slot else {
                work.audit(actor, "resume", name, None);
                return Ok(work.set_paused(key, false, None)?);
            };
            if !work.accounts[&key].standing.state.paused {
                return Err(Refusal::Conflict(format!("{name:?} is not paused, so it has already taken over")));
            }
            work.decide(key, |decider| {
                decider.resume();
                decider.state.cursor = decider.state.cursor.max(last_slot);
            })?;
            if last_slot < work.now {
                work.backfill(key, last_slot + Duration::from_millis(1), work.now, false)?;
            }
            work.audit(actor, "resume", name, Some(format!("carrying on after {last_slot}")));
            Ok(())
        })
    }

    /// Starts a run now, paused or not. It obeys the overlap policy, so it may come back queued or skipped.
    pub fn run_now(&mut self, actor: &str, name: &str) -> Result<RunId, Refusal> {
        self.write(Mode::Changing, |work, _| {
            let key = work.open_named(name)?;
            work.audit(actor, "run", name, None);
            work.start_by_hand(key, |decider| {
                let run = decider.new_run(Cause::Manual, decider.world.now);
                let id = run.id;
                decider.admit(run, decider.world.now);
                Ok(id)
            })
        })
    }

    /// Runs the slots from `from` to `to`, inclusive; those that already ran only with `rerun`.
    pub fn backfill(&mut self, actor: &str, name: &str, from: Time, to: Time, rerun: bool) -> Result<Replay, Refusal> {
        self.write(Mode::Changing, |work, _| {
            let key = work.open_named(name)?;
            work.audit(
                actor,
                "backfill",
                name,
                Some(format!("{from} to {to}{}", if rerun { ", with rerun" } else { "" })),
            );
            work.backfill(key, from, to, rerun)
        })
    }

    /// Stops a backfill or a catch-up.
    pub fn cancel_replay(&mut self, actor: &str, name: &str, id: RunId) -> Result<(), Refusal> {
        self.write(Mode::Changing, |work, _| {
            let key = work.open_named(name)?;
            work.audit(actor, "cancel backfill", name, Some(id.to_string()));
            match work.decide(key, |decider| decider.cancel_replay(id))? {
                true => Ok(()),
                false => Err(Refusal::NotFound(format!("{name:?} has no backfill {id} under way"))),
            }
        })
    }

    /// Holds every start on every node, or lets them go again. The time between counts as downtime.
    pub fn set_hold(&mut self, actor: &str, hold: bool) -> Result<(), Refusal> {
        self.write(Mode::Changing, |work, _| {
            work.audit(actor, if hold { "hold" } else { "release" }, "", None);
            let released_at = (!hold && work.books.on_hold).then_some(work.now);
            Ok(work.sql.execute(
                "UPDATE settings SET held = $1, released_at = coalesce($2, released_at)",
                &params![hold, released_at],
            )?)
        })?;
        Ok(self.books.refresh(&mut self.sql, &mut self.joins)?)
    }

    /// The first node to start on a backup holds every start, and notes when it did.
    pub(super) fn hold_if_backup(&mut self) -> Result<()> {
        if self.sql.value("SELECT is_backup FROM settings", &[])? != Some(true) {
            return Ok(());
        }
        self.fire(|work, _| {
            let restore =
                "UPDATE settings SET is_backup = 0, held = 1, restored_at = $1 WHERE is_backup = 1 RETURNING id";
            let now = work.sql.0.now()?;
            if work.sql.value::<i64>(restore, &params![now])?.is_some() {
                work.audit("downbeat", "hold", "", Some("the store was restored from a backup".into()));
            }
            Ok(())
        })?;
        tracing::warn!("the store was restored from a backup, so every start is on hold until `downbeat release`");
        self.books.refresh(&mut self.sql, &mut self.joins)
    }

    /// The first start of a store that was made from a backup.
    pub fn restored_at(&self) -> Option<Time> {
        Some(self.books.restored_at).filter(|&at| at > Time::MIN)
    }
}

impl Work<'_> {
    pub fn set_paused(&mut self, key: ScheduleKey, paused: bool, reason: Option<&str>) -> Result<()> {
        self.decide(key, |decider| if paused { decider.pause(reason) } else { decider.resume() })
    }

    /// Lets `start` record a run that an operator asked for, after the slots that are due before it.
    pub fn start_by_hand(
        &mut self,
        key: ScheduleKey,
        start: impl FnOnce(&mut Decider) -> Result<RunId, Refusal>,
    ) -> Result<RunId, Refusal> {
        self.decide(key, |decider| {
            if decider.world.backlog_full {
                return Err(Refusal::Full(decider.revision.schedule.name.to_string()));
            }
            decider.settle();
            start(decider)
        })?
    }

    fn backfill(&mut self, key: ScheduleKey, from: Time, to: Time, rerun: bool) -> Result<Replay, Refusal> {
        self.decide(key, |decider| decider.settle_fully())?;
        let mut ran = Vec::new();
        if !rerun {
            let pruned =
                "SELECT pruned_from, pruned_to FROM schedules WHERE key = $1 AND pruned_from <= $3 AND pruned_to >= $2";
            let range = params![key, from, to];
            if let Some((first, last)) =
                self.sql.first(pruned, &range, |row| Ok((row.get::<Time>()?, row.get::<Time>()?)))?
            {
                return Err(Refusal::Conflict(format!(
                    "history from {first} to {last} has been pruned, so it is not known which of those slots ran; \
                     start after it, or ask for a rerun to run them all"
                )));
            }
            self.insert_runs()?;
            let select = format!(
                "SELECT scheduled_at FROM runs WHERE schedule = $1 AND scheduled_at BETWEEN $2 AND $3 AND state + 0 <= {FAILED} \
                 AND (cause <= {} OR cause = {})",
                Cause::Backfill as u8,
                Cause::Retry as u8
            );
            ran = self.sql.column(&select, &range)?;
        }
        Ok(self.decide(key, |decider| decider.backfill(from, to, ran))??)
    }
}

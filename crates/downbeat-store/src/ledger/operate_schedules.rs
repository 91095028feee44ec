//! What an operator does to schedules and calendars. `actor` names the operator in the audit log.

use downbeat_core::Time;
use downbeat_core::calendar::Calendar;
use downbeat_core::definition::Parsed;
use downbeat_core::key::ScheduleKey;
use downbeat_core::run::{Cause, Run, RunState};
use downbeat_core::run_id::RunId;
use downbeat_core::state::Replay;
use rustc_hash::FxHashSet;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::work::Work;
use super::{Change, ChangeKind, Ledger, Mode};
use crate::error::{Refusal, Result};
use crate::sql::params;
use crate::tables::{runs, schedules};

const RUNS_PER_PAGE: usize = 2000;
const MOST_TAGS: usize = 100;

/// A label on a schedule, as Conductor's clients send it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
pub struct Tag {
    pub key: String,
    pub value: String,
    #[serde(rename = "type", default, skip_serializing_if = "Option::is_none")]
    pub kind: Option<String>,
}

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
                let key = key.filter(|key| work.accounts.contains_key(key));
                if let Some(key) = key {
                    work.set_paused(key, paused, reason)?;
                    work.audit(actor, if paused { "pause" } else { "resume" }, name, reason.map(str::to_owned));
                }
                results.push(key.map(drop).ok_or_else(|| Refusal::no_schedule(name)));
            }
            Ok(results)
        })
    }

    /// Resumes a schedule that another scheduler ran until `last_slot`: every later slot runs here, once.
    pub fn take_over(&mut self, actor: &str, name: &str, last_slot: Time) -> Result<(), Refusal> {
        self.write(Mode::Changing, |work, _| {
            let key = work.open_named(name)?;
            if !work.accounts[&key].standing.state.paused {
                return Err(Refusal::Conflict(format!("{name:?} is not paused, so it has already taken over")));
            }
            work.decide(key, |decider| {
                decider.resume();
                decider.state.cursor = decider.state.cursor.max(last_slot);
            })?;
            if last_slot < work.now {
                work.backfill(key, last_slot + std::time::Duration::from_millis(1), work.now, false)?;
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
            work.start_by_hand(key, |decider| decider.new_run(Cause::Manual, decider.world.now))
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

    pub fn delete(&mut self, actor: &str, name: &str) -> Result<(), Refusal> {
        self.write(Mode::Changing, |work, _| {
            work.take_serials(0)?;
            let key = schedules::key_of(work.sql, name)?.ok_or_else(|| Refusal::no_schedule(name))?;
            Ok(work.delete(actor, name, key)?)
        })
    }

    /// Adds tags, or removes them.
    pub fn tag(&mut self, actor: &str, name: &str, tags: &[Tag], add: bool) -> Result<(), Refusal> {
        self.write(Mode::Changing, |work, _| {
            work.open_named(name)?;
            let stored = work.sql.first("SELECT tags FROM names WHERE name = $1", &params![name], |row| row.json())?;
            let mut kept: Vec<Tag> = stored.flatten().unwrap_or_default();
            for tag in tags {
                kept.retain(|other| (&other.key, &other.value) != (&tag.key, &tag.value));
                kept.extend(add.then(|| tag.clone()));
                if kept.len() > MOST_TAGS {
                    return Err(downbeat_core::Invalid::new(format!("a schedule can have {MOST_TAGS} tags at most"))
                        .about(name)
                        .into());
                }
            }
            let json = (!kept.is_empty()).then(|| serde_json::to_string(&kept).expect("tags are plain text"));
            work.audit(actor, "tag", name, json.clone());
            Ok(work.sql.execute("UPDATE names SET tags = $2 WHERE name = $1", &params![name, json])?)
        })
    }

    pub fn delete_calendar(&mut self, actor: &str, name: &str) -> Result<(), Refusal> {
        self.write(Mode::Changing, |work, _| {
            work.take_serials(0)?;
            work.delete_calendar(actor, name)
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
}

impl Work<'_> {
    pub fn set_paused(&mut self, key: ScheduleKey, paused: bool, reason: Option<&str>) -> Result<()> {
        self.decide(key, |decider| if paused { decider.pause(reason) } else { decider.resume() })
    }

    /// Admits a run that an operator asked for, after the slots that are due before it.
    pub fn start_by_hand(
        &mut self,
        key: ScheduleKey,
        make: impl FnOnce(&mut downbeat_core::firing::Decider) -> Run,
    ) -> Result<RunId, Refusal> {
        self.decide(key, |decider| {
            if decider.world.backlog_full {
                return Err(Refusal::Full(decider.revision.schedule.name.to_string()));
            }
            decider.settle();
            let run = make(decider);
            let id = run.id;
            decider.admit(run, decider.world.now);
            Ok(id)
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
                "SELECT scheduled_at FROM runs WHERE schedule = $1 AND scheduled_at BETWEEN $2 AND $3 AND state + 0 <= {} \
                 AND (cause <= {} OR cause = {})",
                RunState::Failed as u8,
                Cause::Backfill as u8,
                Cause::Retry as u8
            );
            ran = self.sql.column(&select, &range)?;
        }
        Ok(self.decide(key, |decider| decider.backfill(from, to, ran))??)
    }

    /// Cancels the schedule's pending runs. Its history stays until it is pruned, and its holders drop its waiting events.
    fn delete(&mut self, actor: &str, name: &str, key: ScheduleKey) -> Result<()> {
        self.open([key])?;
        if self.accounts.contains_key(&key) {
            self.decide(key, |decider| {
                decider.pause(None);
                while let Some(id) = decider.state.extra.replays.first().map(|replay| replay.id) {
                    decider.cancel_replay(id);
                }
            })?;
        }
        self.accounts.remove(&key);
        self.removed.push(key);
        self.insert_runs()?;
        let mut after = 0;
        loop {
            let mut page = runs::open_of(self.sql, key, after, RUNS_PER_PAGE)?;
            let Some(last) = page.last() else { break };
            after = last.id.number;
            page.retain(|run| run.state == RunState::Pending);
            self.cancel(page, |_| "its schedule was deleted".into())?;
        }
        let revisions = self.sql.column("DELETE FROM schedules WHERE key = $1 RETURNING revision", &params![key])?;
        self.retire(&revisions)?;
        self.schedules_added -= 1;
        self.audit(actor, "delete", name, None);
        let listened = self.sql.value("DELETE FROM names WHERE name = $1 RETURNING listens", &params![name])?;
        if listened == Some(true) { self.change_filters() } else { Ok(()) }
    }

    /// Deletes the members of a set that were not in `parsed`.
    pub fn prune_set(&mut self, actor: &str, set: &str, parsed: &Parsed) -> Result<Vec<Change>, Refusal> {
        let kept: FxHashSet<&str> = parsed.definitions.iter().map(|definition| &*definition.schedule.name).collect();
        let select = "SELECT name, schedule FROM names WHERE set_name = $1 ORDER BY name";
        let members = self.sql.query(select, &params![set], |row| Ok((row.get::<String>()?, row.get()?)))?;
        let mut changes = Vec::new();
        for (name, key) in members.iter().filter(|(name, _)| !kept.contains(&**name)) {
            self.delete(actor, name, *key)?;
            changes.push(Change::new(name, ChangeKind::Deleted));
        }
        let calendars: Vec<String> =
            self.sql.column("SELECT name FROM calendars WHERE set_name = $1 ORDER BY name", &params![set])?;
        for name in calendars.iter().filter(|&name| parsed.calendars.iter().all(|calendar| calendar.name != *name)) {
            self.delete_calendar(actor, name)?;
            changes.push(Change { is_calendar: true, ..Change::new(name, ChangeKind::Deleted) });
        }
        Ok(changes)
    }

    pub fn put_calendar(&mut self, actor: &str, calendar: &Calendar, set: Option<&str>) -> Result<Change> {
        let name = &*calendar.name;
        let kind = match self.sql.value::<String>("SELECT json FROM calendars WHERE name = $1", &params![name])? {
            None => ChangeKind::Created,
            Some(json) if json == calendar.json() => ChangeKind::Unchanged,
            Some(_) => ChangeKind::Updated,
        };
        let upsert = "INSERT INTO calendars VALUES ($1, $2, $3, $4) ON CONFLICT (name) DO UPDATE SET json = excluded.json, \
            set_name = coalesce(excluded.set_name, calendars.set_name), updated_at = excluded.updated_at";
        self.sql.execute(upsert, &params![name, calendar.json(), set, self.now])?;
        if kind != ChangeKind::Unchanged {
            self.audit(actor, "save calendar", name, None);
        }
        Ok(Change { is_calendar: true, ..Change::new(name, kind) })
    }

    fn delete_calendar(&mut self, actor: &str, name: &str) -> Result<(), Refusal> {
        let (quoted, name) = (Value::from(name).to_string(), name.replace('\0', "\u{fffd}"));
        let user =
            "SELECT name FROM names WHERE calendars IS NOT NULL AND replace(calendars, $1, '') <> calendars LIMIT 1";
        if let Some(user) = self.sql.value::<String>(user, &params![quoted])? {
            return Err(Refusal::Conflict(format!("the schedule {user:?} still excludes the calendar {name:?}")));
        }
        self.audit(actor, "delete calendar", &name, None);
        let deleted =
            self.sql.value::<String>("DELETE FROM calendars WHERE name = $1 RETURNING name", &params![&*name])?;
        deleted.map(drop).ok_or_else(|| Refusal::NotFound(format!("there is no calendar named {name:?}")))
    }
}

//! Deleting schedules, by name or because they have left their set.

use downbeat_core::definition::Parsed;
use downbeat_core::key::ScheduleKey;
use downbeat_core::run::SCHEDULE_DELETED;
use rustc_hash::FxHashSet;

use super::work::Work;
use super::{Change, ChangeKind, Ledger, Mode};
use crate::error::{Refusal, Result};
use crate::sql::params;
use crate::tables::{runs, schedules};

const RUNS_PER_PAGE: usize = 2000;

impl Ledger {
    pub fn delete(&mut self, actor: &str, name: &str) -> Result<(), Refusal> {
        self.write(Mode::Changing, |work, _| {
            work.lock_saves()?;
            let key = schedules::key_of(work.sql, name)?.ok_or_else(|| Refusal::no_schedule(name))?;
            Ok(work.delete(actor, name, key)?)
        })
    }
}

impl Work<'_> {
    /// Cancels the runs that await an attempt. Its history stays until it is pruned, and its waiting events are dropped.
    fn delete(&mut self, actor: &str, name: &str, key: ScheduleKey) -> Result<()> {
        self.open([key])?;
        if self.accounts.contains_key(&key) {
            self.decide(key, |decider| {
                decider.pause(None);
                while let Some(id) = decider.state.extra.replays.first().map(|replay| replay.id) {
                    decider.cancel_replay(id);
                }
            })?;
            self.remember_one_off(key)?;
        }
        self.delete_kept(key, i64::MAX)?;
        self.accounts.remove(&key);
        self.removed.push(key);
        self.insert_runs()?;
        let mut after = 0;
        loop {
            let mut page = runs::open_of(self.sql, key, after, RUNS_PER_PAGE)?;
            let Some(last) = page.last() else { break };
            after = last.id.number;
            page.retain(|run| run.awaits_attempt(self.now));
            self.cancel(page, |_| SCHEDULE_DELETED.into())?;
        }
        let revisions = self.sql.column("DELETE FROM schedules WHERE key = $1 RETURNING revision", &params![key])?;
        self.retire(&revisions)?;
        self.schedules_added -= 1;
        self.audit(actor, "delete", name, None);
        let remember = "INSERT INTO deleted_served SELECT name, served FROM names WHERE name = $1 AND served <> 0 \
            ON CONFLICT (name) DO UPDATE SET served = excluded.served";
        self.sql.execute(remember, &params![name])?;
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
}

//! Saving and deleting the calendars that schedules exclude.

use downbeat_core::calendar::Calendar;
use serde_json::Value;

use super::work::Work;
use super::{Change, ChangeKind, Ledger, Mode};
use crate::error::{Refusal, Result};
use crate::query::calendars_named;
use crate::sql::params;

impl Ledger {
    pub fn delete_calendar(&mut self, actor: &str, name: &str) -> Result<(), Refusal> {
        self.write(Mode::Changing, |work, _| {
            work.lock_saves()?;
            work.delete_calendar(actor, name)
        })
    }
}

impl Work<'_> {
    pub fn put_calendar(&mut self, actor: &str, calendar: &Calendar, set: Option<&str>) -> Result<Change> {
        let name = &*calendar.name;
        let kind = match calendars_named(self.sql, [&calendar.name])?.pop() {
            None => ChangeKind::Created,
            Some(stored) if stored.json() == calendar.json() => ChangeKind::Unchanged,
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

    pub fn delete_calendar(&mut self, actor: &str, name: &str) -> Result<(), Refusal> {
        let (quoted, name) = (Value::from(name).to_string(), name.replace('\0', "\u{fffd}"));
        let user =
            "SELECT name FROM names WHERE calendars IS NOT NULL AND replace(calendars, $1, '') <> calendars LIMIT 1";
        if let Some(user) = self.sql.value::<String>(user, &params![quoted])? {
            return Err(Refusal::Conflict(format!("the schedule {user:?} still excludes the calendar {name:?}")));
        }
        self.audit(actor, "delete calendar", &name, None);
        let deleted =
            self.sql.value::<String>("DELETE FROM calendars WHERE name = $1 RETURNING name", &params![&*name])?;
        match deleted {
            Some(_) => Ok(()),
            None => Err(Refusal::NotFound(format!("there is no calendar named {name:?}"))),
        }
    }
}

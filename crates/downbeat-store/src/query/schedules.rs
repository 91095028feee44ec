//! Schedules and calendars.

use downbeat_core::Time;
use downbeat_core::calendar::Calendar;
use downbeat_core::key::{RevisionId, ScheduleKey};

use super::Reader;
use crate::error::Result;
use crate::ledger::Tag;
use crate::sql::{Row, Sql, params};
use crate::tables::kept;
use crate::tables::schedules::{self, Standing};

/// A schedule with all that its users gave it.
#[derive(Clone, Debug)]
pub struct StoredSchedule {
    pub standing: Standing,
    pub json: String,
    /// As it was written, where that is not `json`.
    pub source: Option<String>,
    pub set: Option<String>,
    pub tags: Vec<Tag>,
    pub created_at: Time,
    pub updated_at: Time,
}

impl Reader<'_> {
    pub fn schedule(&mut self, name: &str) -> Result<Option<StoredSchedule>> {
        Ok(self.schedules_named(&[name])?.pop())
    }

    /// The current revision of a schedule, without reading its definition.
    pub fn revision_of(&mut self, name: &str) -> Result<Option<RevisionId>> {
        self.sql.value(
            "SELECT s.revision FROM names n JOIN schedules s ON s.key = n.schedule WHERE n.name = $1",
            &params![name],
        )
    }

    /// How many of its kept starts will be set aside, since they may have run before a restore.
    pub fn kept_before_restore(&mut self, Standing { revision, state }: &Standing) -> Result<u64> {
        kept::count_before_restore(self.sql, revision.key, &state.extra.kept)
    }

    pub fn was_deleted(&mut self, key: ScheduleKey) -> Result<bool> {
        Ok(self.sql.value::<ScheduleKey>("SELECT key FROM schedules WHERE key = $1", &params![key])?.is_none())
    }

    pub fn definition_json(&mut self, revision: RevisionId) -> Result<Option<String>> {
        self.sql.value("SELECT json FROM revisions WHERE id = $1", &params![revision])
    }

    pub fn calendars(&mut self) -> Result<Vec<Calendar>> {
        self.sql.query("SELECT name, json FROM calendars ORDER BY name", &[], read_calendar)
    }

    pub fn calendars_named(&mut self, names: &[String]) -> Result<Vec<Calendar>> {
        calendars_named(self.sql, names)
    }

    /// Those that exist, in order of name.
    pub fn schedules_named(&mut self, names: &[impl AsRef<str>]) -> Result<Vec<StoredSchedule>> {
        let select = format!(
            "SELECT {}, v.json, v.source, n.set_name, n.tags, n.created_at, n.updated_at \
             FROM names n JOIN schedules s ON s.key = n.schedule JOIN revisions v ON v.id = s.revision \
             {{and rows}} WHERE n.name = $1",
            schedules::COLUMNS
        );
        let names = names.iter().map(AsRef::as_ref).filter(|name| !name.contains('\0'));
        let rows = self.sql.bulk_query(&select, names.map(|name| params![name]), |row| {
            Ok((
                schedules::read(row)?,
                row.get()?,
                row.get()?,
                row.get()?,
                row.json()?.unwrap_or_default(),
                row.get()?,
                row.get()?,
            ))
        })?;
        let mut revisions = self.catalog.get(self.sql, rows.iter().map(|((id, _), ..)| *id))?;
        let stored = rows.into_iter().filter_map(|((id, state), json, source, set, tags, created_at, updated_at)| {
            let standing = Standing { revision: revisions.remove(&id)?, state };
            Some(StoredSchedule { standing, json, source, set, tags, created_at, updated_at })
        });
        let mut stored: Vec<_> = stored.collect();
        stored.sort_by(|a, b| a.standing.revision.schedule.name.cmp(&b.standing.revision.schedule.name));
        Ok(stored)
    }
}

pub fn calendars_named<'a>(sql: &mut Sql, names: impl IntoIterator<Item = &'a String>) -> Result<Vec<Calendar>> {
    sql.bulk_query(
        "SELECT name, json FROM calendars {and rows} WHERE name = $1",
        names.into_iter().map(|name| params![&**name]),
        read_calendar,
    )
}

fn read_calendar(row: &mut Row) -> Result<Calendar> {
    let name: String = row.get()?;
    Ok(Calendar::from_json(row.text().unwrap_or_default().unwrap_or_default()).unwrap_or_else(|invalid| {
        tracing::error!(calendar = name, %invalid, "a stored calendar is damaged, and excludes every day");
        Calendar::damaged(&name)
    }))
}

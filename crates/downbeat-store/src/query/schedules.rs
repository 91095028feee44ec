//! Schedules and calendars.

use downbeat_core::Time;
use downbeat_core::calendar::Calendar;
use downbeat_core::key::{RevisionId, ScheduleKey};

use super::Reader;
use crate::error::Result;
use crate::sql::params;
use crate::tables::names::Tag;
use crate::tables::schedules::{self, CurrentSchedule};
use crate::tables::{calendars, kept};

/// A schedule with all that its users gave it.
#[derive(Clone, Debug)]
pub struct StoredSchedule {
    pub current: CurrentSchedule,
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
    pub fn kept_before_restore(&mut self, CurrentSchedule { revision, state }: &CurrentSchedule) -> Result<u64> {
        kept::count_before_restore(self.sql, revision.key, &state.details.kept)
    }

    pub fn was_deleted(&mut self, key: ScheduleKey) -> Result<bool> {
        Ok(schedules::existing(self.sql, [key].into_iter())?.is_empty())
    }

    pub fn definition_json(&mut self, revision: RevisionId) -> Result<Option<String>> {
        self.sql.value("SELECT json FROM revisions WHERE id = $1", &params![revision])
    }

    pub fn calendars(&mut self) -> Result<Vec<Calendar>> {
        self.sql.query("SELECT name, json FROM calendars ORDER BY name", &[], calendars::read)
    }

    pub fn calendars_named(&mut self, names: &[String]) -> Result<Vec<Calendar>> {
        calendars::named(self.sql, names)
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
            let current = CurrentSchedule { revision: revisions.remove(&id)?, state };
            Some(StoredSchedule { current, json, source, set, tags, created_at, updated_at })
        });
        let mut stored: Vec<_> = stored.collect();
        stored.sort_by(|a, b| a.current.revision.schedule.name.cmp(&b.current.revision.schedule.name));
        Ok(stored)
    }
}

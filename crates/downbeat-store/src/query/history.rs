//! Lists of runs, and the audit log. Both are newest first, and their cursor is the id to carry on below.

use downbeat_core::Time;
use downbeat_core::key::ScheduleKey;
use downbeat_core::run::RunState;
use downbeat_core::run_id::RunId;
use serde::{Deserialize, Serialize};

use super::paging::{Walk, bind};
use super::{Page, Reader, Scope};
use crate::error::Result;
use crate::sql::params;
use crate::tables::run_states::NOT_SUCCEEDED;
use crate::tables::runs::StoredRun;

#[derive(Clone, Debug, Default)]
pub struct RunFilter {
    /// Also covers deleted schedules of this name.
    pub schedule: Option<String>,
    pub state: Option<RunState>,
    /// Inclusive bounds on when the run was recorded.
    pub from: Option<Time>,
    pub to: Option<Time>,
    pub scope: Scope,
}

#[derive(Clone, Debug, Serialize, Deserialize, utoipa::ToSchema)]
pub struct AuditEntry {
    pub at: Time,
    pub actor: String,
    pub action: String,
    /// A schedule or calendar. Empty for what concerns them all.
    pub subject: String,
    pub note: Option<String>,
}

impl Reader<'_> {
    pub fn runs(&mut self, filter: &RunFilter, before: Option<i64>, limit: usize) -> Result<Page<StoredRun>> {
        let end = filter.to.map(|to| RunId::first_number_at(Time::from_millis(to.millis() + 1)));
        let ids =
            filter.from.map_or(0, RunId::first_number_at)..end.into_iter().chain(before).min().unwrap_or(i64::MAX);
        let mut page = Page { items: Vec::new(), next: None };
        for walk in self.run_walks(filter)? {
            if page.items.len() == limit {
                page.next = page.items.last().copied();
            } else {
                let found = self.walk(&walk, ids.clone(), limit - page.items.len())?;
                page.items.extend(found.items);
                page.next = found.next;
            }
            if page.next.is_some() {
                break;
            }
        }
        let mut items = self.runs_by_number(page.items)?;
        items.reverse();
        // A run may have moved on since its id was picked.
        items.retain(|stored| filter.state.is_none_or(|state| state == stored.run.state));
        Ok(Page { items, next: page.next })
    }

    /// Newest first. Schedules that had the same name had it one after another, so their runs do not interleave.
    fn run_walks<'a>(&mut self, filter: &'a RunFilter) -> Result<Vec<Walk<'a>>> {
        let mut walk = Walk { table: "runs", ..Walk::default() };
        match filter.state {
            Some(state) if state == RunState::Succeeded || filter.schedule.is_some() => {
                walk.tests.push(format!("r.state + 0 = {}", state as u8));
            }
            Some(state) => {
                walk.leading = Some(("state", (state as u8).to_string()));
                walk.partial = Some(NOT_SUCCEEDED);
            }
            None => {}
        }
        let Some(name) = &filter.schedule else {
            let name = "(SELECT v.name FROM revisions v WHERE v.id = r.revision)";
            walk.tests.extend(filter.scope.condition(name, &mut walk.params));
            return Ok(vec![walk]);
        };
        if name.contains('\0') || !filter.scope.covers(name) {
            return Ok(Vec::new());
        }
        let select = "SELECT schedule FROM names WHERE name = $1 \
            UNION SELECT schedule FROM revisions WHERE name = $1 AND check_at IS NOT NULL ORDER BY 1 DESC";
        let keys: Vec<ScheduleKey> = self.sql.column(select, &params![&**name])?;
        Ok(keys
            .into_iter()
            .map(|key| Walk { leading: Some(("schedule", key.0.to_string())), ..walk.clone() })
            .collect())
    }

    pub fn audit(
        &mut self,
        subject: Option<&str>,
        scope: &Scope,
        before: Option<i64>,
        limit: usize,
    ) -> Result<Page<AuditEntry>> {
        let mut walk = Walk { table: "audit", ..Walk::default() };
        let subject = subject.map(|subject| bind(&mut walk.params, subject.replace('\0', "\u{fffd}")));
        walk.tests.extend(subject.map(|subject| format!("r.subject = {subject}")));
        walk.tests.extend(scope.condition("r.subject", &mut walk.params));
        let Page { items: ids, next } = self.walk(&walk, 0..before.unwrap_or(i64::MAX), limit)?;
        let select = "SELECT id, at, actor, action, subject, note FROM audit {and rows} WHERE id = $1";
        let mut rows = self.sql.bulk_query(select, ids.into_iter().map(|id| params![id]), |row| {
            let (id, at, actor): (i64, _, _) = (row.get()?, row.get()?, row.get()?);
            Ok((id, AuditEntry { at, actor, action: row.get()?, subject: row.get()?, note: row.get()? }))
        })?;
        rows.sort_unstable_by_key(|&(id, _)| std::cmp::Reverse(id));
        Ok(Page { items: rows.into_iter().map(|(_, entry)| entry).collect(), next })
    }
}

//! Finding schedules, in order of name.

use std::collections::BTreeSet;
use std::time::Instant;

use downbeat_core::key::ScheduleKey;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::paging::{EFFORT, bind};
use super::{Page, Reader, Scope, StoredSchedule};
use crate::error::Result;
use crate::sql::{Dialect, Param, params};
use crate::tables::run_states::{FAILED, NOT_SUCCEEDED, PENDING, RUNNING, SUCCEEDED};
use crate::tables::runs::StoredRun;
use crate::tables::schedules::CurrentSchedule;

/// Up to this many paused schedules or troubled runs, it is quicker to start from them than from the names.
const FEW: usize = 2000;
const NAMES_PER_WINDOW: usize = 20_000;
/// Where each name costs a look-up in another table.
const LOOK_UPS_PER_WINDOW: usize = 500;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "camelCase")]
pub enum ScheduleStatus {
    Active,
    Paused,
    /// Its timers have no slot left.
    Finished,
    /// It has no trigger, and runs only on request or as another schedule's target.
    Manual,
}

impl CurrentSchedule {
    pub fn status(&self) -> ScheduleStatus {
        let schedule = &self.revision.schedule;
        if self.state.paused {
            ScheduleStatus::Paused
        } else if schedule.on.is_some() || schedule.after.is_some() || self.state.next_slot(schedule).is_some() {
            ScheduleStatus::Active
        } else if schedule.timers.is_empty() {
            ScheduleStatus::Manual
        } else {
            ScheduleStatus::Finished
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct ScheduleFilter {
    /// Part of the name, in any case.
    pub search: String,
    pub state: Option<ScheduleStatus>,
    pub paused: Option<bool>,
    pub failing: Option<bool>,
    pub scope: Scope,
}

#[derive(Clone, Debug)]
pub struct ListedSchedule {
    pub stored: StoredSchedule,
    pub last_run: Option<StoredRun>,
    /// The newest run that was tried has failed, or is being tried again.
    pub failing: bool,
}

/// A query for the newest runs of the schedule `n.schedule`, in a form that keeps each database on the right index.
fn newest_runs(dialect: Dialect, columns: &str, limit: usize) -> String {
    let schedule = if dialect == Dialect::Sqlite { "n.schedule" } else { "ANY(ARRAY[n.schedule])" };
    format!(
        "SELECT {columns} FROM runs r WHERE r.schedule = {schedule} ORDER BY r.schedule DESC, r.id DESC LIMIT {limit}"
    )
}

/// 1 or 0.
fn failing(dialect: Dialect) -> String {
    let newest = newest_runs(dialect, "r.state, r.attempts", 1000);
    let tried = format!(
        "SELECT t.state FROM ({newest}) t WHERE t.state IN ({RUNNING}, {SUCCEEDED}, {FAILED}) \
         OR (t.state = {PENDING} AND t.attempts > 0) LIMIT 1"
    );
    format!("CAST(CASE WHEN ({tried}) IN ({PENDING}, {FAILED}) THEN 1 ELSE 0 END AS BIGINT)")
}

impl ScheduleFilter {
    /// Conditions on `names n` that look into other tables, each after an `AND`.
    fn look_ups(&self, dialect: Dialect) -> String {
        let paused =
            self.paused.map(|paused| ("(SELECT s.paused FROM schedules s WHERE s.key = n.schedule)".into(), paused));
        let tests = paused.into_iter().chain(self.failing.map(|wanted| (failing(dialect), wanted)));
        tests.map(|(value, wanted)| format!(" AND {value} = {}", u8::from(wanted))).collect()
    }
}

impl Reader<'_> {
    /// The page that follows the name `after`.
    pub fn schedules(
        &mut self,
        filter: &ScheduleFilter,
        after: &str,
        limit: usize,
    ) -> Result<Page<ListedSchedule, String>> {
        if after.contains('\0') || filter.search.contains('\0') {
            return Ok(Page { items: Vec::new(), next: None });
        }
        let Page { items: names, next } = match filter.state {
            Some(state) => self.names_in_state(state, filter, after, limit)?,
            None => self.names(filter, after, limit)?,
        };
        Ok(Page { items: self.listed(&names)?, next })
    }

    /// By all of the filter but its `state`.
    fn names(&mut self, filter: &ScheduleFilter, after: &str, limit: usize) -> Result<Page<String, String>> {
        let found = match self.few_candidates(filter)? {
            Some(keys) => Page { items: self.names_among(keys, filter, after)?, next: None },
            None => self.walk_names(filter, after, limit)?,
        };
        Ok(cut_to(found, limit))
    }

    /// A state follows from the definition, which SQL cannot read, so schedules are loaded a window at a time.
    fn names_in_state(
        &mut self,
        state: ScheduleStatus,
        filter: &ScheduleFilter,
        after: &str,
        limit: usize,
    ) -> Result<Page<String, String>> {
        let paused = filter.paused.or((state == ScheduleStatus::Paused).then_some(true));
        let filter = ScheduleFilter { paused, ..filter.clone() };
        let (began, mut items, mut reached) = (Instant::now(), Vec::new(), after.to_owned());
        loop {
            let Page { items: names, next } = self.names(&filter, &reached, LOOK_UPS_PER_WINDOW)?;
            let found = self.schedules_named(&names)?.into_iter().filter(|stored| stored.current.status() == state);
            items.extend(found.map(|stored| stored.current.revision.schedule.name.to_string()));
            match next {
                Some(next) if items.len() <= limit && began.elapsed() <= EFFORT => reached = next,
                next => return Ok(cut_to(Page { items, next }, limit)),
            }
        }
    }

    pub fn listed_schedule(&mut self, name: &str) -> Result<Option<ListedSchedule>> {
        if name.contains('\0') { Ok(None) } else { Ok(self.listed(&[name.to_owned()])?.pop()) }
    }

    fn listed(&mut self, names: &[String]) -> Result<Vec<ListedSchedule>> {
        let dialect = self.sql.dialect();
        let (last, failing) = (newest_runs(dialect, "r.id", 1), failing(dialect));
        let select = format!("SELECT n.schedule, ({last}), {failing} FROM names n {{and rows}} WHERE n.name = $1");
        let rows = names.iter().map(|name| params![&**name]);
        let health = self.sql.bulk_query(&select, rows, |row| Ok((row.get()?, (row.get()?, row.get()?))))?;
        let health: FxHashMap<ScheduleKey, (Option<i64>, bool)> = health.into_iter().collect();
        let last_runs = self.runs_by_number(health.values().filter_map(|(last, _)| *last))?;
        let mut last_runs: FxHashMap<_, _> = last_runs.into_iter().map(|last| (last.run.schedule, last)).collect();
        let listed = self.schedules_named(names)?.into_iter().map(|stored| {
            let key = stored.current.revision.key;
            let failing = health.get(&key).is_some_and(|&(_, failing)| failing);
            ListedSchedule { last_run: last_runs.remove(&key), failing, stored }
        });
        Ok(listed.collect())
    }

    /// All the schedules that could match, where an index shows that they are few.
    fn few_candidates(&mut self, filter: &ScheduleFilter) -> Result<Option<BTreeSet<ScheduleKey>>> {
        let paused = "SELECT key FROM schedules WHERE paused = 1 ORDER BY key LIMIT $1";
        let troubled = format!(
            "SELECT schedule FROM runs WHERE {NOT_SUCCEEDED} AND state IN ({PENDING}, {FAILED}) ORDER BY state, id LIMIT $1"
        );
        for (wanted, select) in [(filter.paused, paused), (filter.failing, &troubled)] {
            if wanted == Some(true) {
                let keys = self.by_index(|reader| reader.sql.column(select, &params![FEW]))?;
                if keys.len() < FEW {
                    return Ok(Some(keys.into_iter().collect()));
                }
            }
        }
        Ok(None)
    }

    fn names_among(
        &mut self,
        keys: BTreeSet<ScheduleKey>,
        filter: &ScheduleFilter,
        after: &str,
    ) -> Result<Vec<String>> {
        // A revision has the two columns of `names` that are needed, and can be reached from a key.
        let select = format!(
            "SELECT n.name FROM schedules c JOIN revisions n ON n.id = c.revision {{and rows}} WHERE c.key = $1{}",
            filter.look_ups(self.sql.dialect())
        );
        let mut names: Vec<String> =
            self.sql.bulk_query(&select, keys.into_iter().map(|key| params![key]), |row| row.get())?;
        let search = filter.search.to_lowercase();
        names.retain(|name| **name > *after && filter.scope.covers(name) && name.to_lowercase().contains(&search));
        names.sort_unstable();
        Ok(names)
    }

    /// Gives more than `limit` names where it can, to show that there is another page.
    fn walk_names(&mut self, filter: &ScheduleFilter, after: &str, limit: usize) -> Result<Page<String, String>> {
        let (dialect, began, mut items) = (self.sql.dialect(), Instant::now(), Vec::new());
        let (look_ups, search) = (filter.look_ups(dialect), filter.search.to_lowercase());
        let find = if dialect == Dialect::Sqlite { "instr" } else { "strpos" };
        let window = match (look_ups.is_empty(), search.is_empty()) {
            (true, true) => limit,
            (true, false) => NAMES_PER_WINDOW,
            (false, _) => LOOK_UPS_PER_WINDOW,
        };
        let everything = [String::new()];
        for prefix in if filter.scope.is_everything() { &everything } else { filter.scope.prefixes() } {
            let mut reached = after.to_owned();
            loop {
                let (comparison, low) = if *prefix > reached { (">=", prefix.clone()) } else { (">", reached) };
                let mut params: Vec<Param> = vec![low.into()];
                let mut range = format!("FROM names n WHERE n.name {comparison} $1");
                range.extend(beyond(prefix).map(|beyond| format!(" AND n.name < {}", bind(&mut params, beyond))));
                let far_end = format!("SELECT n.name {range} ORDER BY n.name LIMIT 1 OFFSET {window}");
                let edge: Option<String> = self.sql.value(&far_end, &params)?;
                range.extend(edge.clone().map(|edge| format!(" AND n.name <= {}", bind(&mut params, edge))));
                let (search, wanted) = (bind(&mut params, &*search), bind(&mut params, limit + 1 - items.len()));
                let select = format!(
                    "SELECT n.name {range} AND {find}(n.folded, {search}) > 0{look_ups} ORDER BY n.name LIMIT {wanted}"
                );
                items.extend(self.sql.column::<String>(&select, &params)?);
                if items.len() > limit || (edge.is_some() && began.elapsed() > EFFORT) {
                    return Ok(Page { items, next: edge });
                }
                let Some(edge) = edge else { break };
                reached = edge;
            }
        }
        Ok(Page { items, next: None })
    }
}

fn cut_to(mut page: Page<String, String>, limit: usize) -> Page<String, String> {
    if page.items.len() > limit {
        page.items.truncate(limit);
        page.next = page.items.last().cloned();
    }
    page
}

/// The first text that sorts after all that start with `prefix`.
fn beyond(prefix: &str) -> Option<String> {
    let mut stem = prefix.trim_end_matches(char::MAX).to_owned();
    let following = (stem.pop()?..=char::MAX).nth(1)?;
    Some(format!("{stem}{following}"))
}

//! Conductor's search of history. It counts, sorts and pages a window of matches, which indexes find, so that its cost
//! does not grow with the store.

use std::cmp::Ordering;
use std::time::Duration;

use downbeat_core::Time;
use downbeat_core::key::{RevisionId, ScheduleKey};
use downbeat_core::run::RunState;
use downbeat_core::run_id::RunId;
use downbeat_core::schedule::Schedule;
use rustc_hash::{FxHashMap, FxHashSet};

use super::Reader;
use super::wanted::{Hits, Slice, Wanted};
use crate::error::Result;
use crate::sql::params;
use crate::tables::run_states::NOT_SUCCEEDED;
use crate::tables::runs::StoredRun;

/// How many matches a search covers: the last recorded, or the first if it is sorted from the oldest.
const WINDOW: usize = 10_000;
/// With more schedules than this to look under, the window is taken from all runs and sifted.
const MOST_SCHEDULES: usize = 2000;
/// Up to so many schedules, their runs are fewer than the failures of a whole store are likely to be.
const FEW_SCHEDULES: usize = 20;
/// The condition of the index `runs_late`: recorded more than [`LATE`] after the slot.
const IS_LATE: &str = "id / 2097152 - scheduled_at > 10000";
const LATE: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, Default)]
pub struct ExecutionSearch {
    pub schedules: Wanted,
    /// Each state, and whether the run must have started, or must not have.
    pub states: Option<Vec<(RunState, Option<bool>)>>,
    pub id: Option<RunId>,
    /// Exclusive bounds on the slot.
    pub after: Option<Time>,
    pub before: Option<Time>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExecutionSort {
    Slot,
    Start,
    Schedule,
    Workflow,
    /// Started, then ended without a start, then waiting for one.
    Outcome,
}

struct Candidate {
    number: i64,
    revision: RevisionId,
    slot: Time,
    started_at: Option<Time>,
    state: RunState,
}

impl Reader<'_> {
    pub fn search_executions(
        &mut self,
        search: &ExecutionSearch,
        slice: &Slice<ExecutionSort>,
    ) -> Result<Hits<StoredRun>> {
        if let Some(id) = search.id
            && self.run(id)?.is_none()
        {
            return Ok(Hits { total: 0, truncated: false, items: Vec::new() });
        }
        let from_oldest = matches!(slice.sort.first(), Some((ExecutionSort::Slot | ExecutionSort::Start, false)));
        let mut window = self.window(search, from_oldest)?;
        let truncated = window.len() > WINDOW;
        window.truncate(WINDOW);

        let sorts_by_name =
            slice.sort.iter().any(|(by, _)| matches!(by, ExecutionSort::Schedule | ExecutionSort::Workflow));
        let needs_names = sorts_by_name || !search.schedules.is_any();
        let revisions = self.catalog.get(self.sql, window.iter().filter(|_| needs_names).map(|run| run.revision))?;
        let schedule = |run: &Candidate| revisions.get(&run.revision).map(|revision| &revision.schedule);
        if needs_names {
            let wanted = revisions.values().filter(|revision| search.schedules.holds(&revision.schedule));
            let wanted: FxHashSet<RevisionId> = wanted.map(|revision| revision.id).collect();
            window.retain(|run| wanted.contains(&run.revision));
        }
        window.sort_by(|a, b| slice.compare(|by| compare(by, (a, schedule(a)), (b, schedule(b)))));

        let numbers: Vec<i64> = window.iter().skip(slice.start).take(slice.size).map(|run| run.number).collect();
        let mut items = self.runs_by_number(numbers.iter().copied())?;
        let places: FxHashMap<i64, usize> = numbers.into_iter().zip(0..).collect();
        items.sort_unstable_by_key(|stored| places[&stored.run.id.number]);
        Ok(Hits { total: window.len(), truncated, items })
    }

    pub fn definitions_json(
        &mut self,
        revisions: impl Iterator<Item = RevisionId>,
    ) -> Result<Vec<(RevisionId, String)>> {
        let select = "SELECT id, json FROM revisions {and rows} WHERE id = $1";
        self.sql.bulk_query(select, revisions.map(|id| params![id]), |row| Ok((row.get()?, row.get()?)))
    }

    /// One more than [`WINDOW`] if there are more, in the order recorded or its reverse.
    fn window(&mut self, search: &ExecutionSearch, from_oldest: bool) -> Result<Vec<Candidate>> {
        let narrows = !search.schedules.is_any() && search.id.is_none();
        let keys = if narrows { self.keys_with_history(&search.schedules, MOST_SCHEDULES)? } else { None };
        let direction = if from_oldest { "ASC" } else { "DESC" };
        let mut window = Vec::new();
        for rest in self.scans(search, keys, direction)? {
            let select = format!(
                "SELECT id, revision, scheduled_at, started_at, state FROM runs WHERE {rest} {direction} LIMIT {}",
                WINDOW + 1
            );
            window.extend(self.sql.query(&select, &[], |row| {
                let (number, revision, slot) = (row.get()?, row.get()?, row.get()?);
                Ok(Candidate { number, revision, slot, started_at: row.get()?, state: row.get()? })
            })?);
        }
        window.sort_by_key(|run| if from_oldest { run.number } else { -run.number });
        Ok(window)
    }

    /// Conditions with their `ORDER BY`, which hold only numbers, and which share the matches out so that each has
    /// an index. `+ 0` keeps a database from choosing another.
    fn scans(
        &mut self,
        search: &ExecutionSearch,
        keys: Option<Vec<ScheduleKey>>,
        direction: &str,
    ) -> Result<Vec<String>> {
        let mut all = search.condition();
        let asks_for = |state| search.states.as_ref().is_none_or(|states| states.iter().any(|(one, _)| *one == state));
        if let Some(keys) = keys {
            if keys.is_empty() {
                return Ok(Vec::new());
            }
            let list = keys.iter().map(|key| key.0.to_string()).collect::<Vec<_>>().join(", ");
            if asks_for(RunState::Succeeded) || keys.len() <= FEW_SCHEDULES {
                if let Some(edge) = self.edge(keys, &all, direction)? {
                    all += &format!(" AND id {} {edge}", if direction == "ASC" { "<=" } else { ">=" });
                }
                return Ok(vec![format!("schedule IN ({list}) AND {all} ORDER BY id + 0")]);
            }
            all += &format!(" AND schedule + 0 IN ({list})");
        }
        // A run is recorded soon after its slot, or else is in the index of late ones.
        let ceiling = search.before.map(|before| RunId::first_number_at(before + LATE + Duration::from_millis(1)));
        let mut scans =
            Vec::from_iter(ceiling.map(|ceiling| format!("{all} AND id >= {ceiling} AND {IS_LATE} ORDER BY id")));
        all.extend(ceiling.map(|ceiling| format!(" AND id < {ceiling}")));
        if asks_for(RunState::Succeeded) {
            scans.push(format!("{all} ORDER BY id"));
        } else {
            let states = RunState::ALL.into_iter().filter(|&state| asks_for(state));
            scans.extend(
                states.map(|state| format!("{NOT_SUCCEEDED} AND state = {} AND {all} ORDER BY id", state as u8)),
            );
        }
        Ok(scans)
    }

    /// An id that has more than a window of the schedules' matches on its near side, found by stepping only a short
    /// way into the history of each. Nothing if they have few matches in all.
    fn edge(&mut self, mut keys: Vec<ScheduleKey>, condition: &str, direction: &str) -> Result<Option<i64>> {
        while !keys.is_empty() {
            let share = WINDOW * 5 / 4 / keys.len() + 1;
            let select = format!(
                "SELECT $1, (SELECT id FROM runs WHERE schedule >= $1 AND schedule <= $1 AND {condition} \
                 ORDER BY schedule {direction}, id {direction} LIMIT 1 OFFSET {}) {{from rows}}",
                share - 1
            );
            let marks = self.sql.bulk_query(&select, keys.iter().map(|&key| params![key]), |row| {
                let key: ScheduleKey = row.get()?;
                Ok(row.get::<Option<i64>>()?.map(|mark| (mark, key)))
            })?;
            let mut marks: Vec<_> = marks.into_iter().flatten().collect();
            marks.sort_unstable_by_key(|&(mark, _)| if direction == "ASC" { mark } else { -mark });
            if let Some(&(edge, _)) = marks.get(WINDOW / share) {
                return Ok(Some(edge));
            }
            keys = marks.into_iter().map(|(_, key)| key).collect();
        }
        Ok(None)
    }
}

impl ExecutionSearch {
    /// All but the schedules.
    fn condition(&self) -> String {
        let mut parts = vec!["1 = 1".to_owned()];
        parts.extend(self.id.map(|id| format!("id = {}", id.number)));
        parts.extend(
            self.after.map(|at| format!("scheduled_at > {} AND id >= {}", at.millis(), RunId::first_number_at(at))),
        );
        parts.extend(self.before.map(|at| format!("scheduled_at < {}", at.millis())));
        if let Some(states) = &self.states {
            let one = |&(state, started): &(RunState, Option<bool>)| {
                let start = started
                    .map_or("", |yes| if yes { " AND started_at IS NOT NULL" } else { " AND started_at IS NULL" });
                format!(" OR (state + 0 = {}{start})", state as u8)
            };
            parts.push(format!("(1 = 0{})", states.iter().map(one).collect::<String>()));
        }
        parts.join(" AND ")
    }
}

fn compare(
    by: ExecutionSort,
    (a, of_a): (&Candidate, Option<&Schedule>),
    (b, of_b): (&Candidate, Option<&Schedule>),
) -> Ordering {
    let start = |run: &Candidate| run.started_at.unwrap_or(RunId { number: run.number, salt: 0 }.created_at());
    let outcome = |run: &Candidate| (run.started_at.is_none(), run.state == RunState::Pending);
    match by {
        ExecutionSort::Slot => a.slot.cmp(&b.slot),
        ExecutionSort::Start => start(a).cmp(&start(b)),
        ExecutionSort::Schedule => of_a.map(|of| &of.name).cmp(&of_b.map(|of| &of.name)),
        ExecutionSort::Workflow => of_a.map(Schedule::workflow_or_name).cmp(&of_b.map(Schedule::workflow_or_name)),
        ExecutionSort::Outcome => outcome(a).cmp(&outcome(b)),
    }
}

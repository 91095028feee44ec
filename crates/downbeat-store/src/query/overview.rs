//! The state of things at a glance. Each answer reads a bounded number of rows, however large the store is, and
//! covers only the schedules within its scope. Ask inside [`Reader::by_index`].

use std::time::Duration;

use downbeat_core::Time;
use downbeat_core::cron::Dst;
use downbeat_core::key::ScheduleKey;
use downbeat_core::run::{Cause, Detail, RunState};
use downbeat_core::run_id::RunId;
use downbeat_core::schedule::Timer;
use downbeat_core::time::millis;
use downbeat_core::timetable::Timetable;
use rustc_hash::FxHashMap;

use super::slot::{missed_detail, read_missed};
use super::{Reader, Scope};
use crate::error::Result;
use crate::sql::params;
use crate::tables::run_states::NOT_SUCCEEDED;
use crate::tables::runs::StoredRun;
use crate::tables::schedules::{self, CurrentSchedule};

/// One whole shard of a million schedules fits.
const MOST_SAMPLED: usize = 4200;
/// How many runs are read to find those in trouble, or to tell how late starts are.
const RUNS_EXAMINED: usize = 2000;
/// The effort spent on the load, in hours that a schedule has a slot in. It is checked after each of the passes.
const MOST_HOURS_COUNTED: usize = 6000;
const PASSES: usize = 16;
const MOST_TROUBLES: usize = 12;
const HOUR: Duration = Duration::from_secs(3600);
const DAY: Duration = Duration::from_secs(24 * 3600);
/// A slot without a run, or a run without an attempt, is overdue after this long.
pub const OVERDUE_AFTER: Duration = Duration::from_secs(10);

/// All the schedules if there are few, or else a fair sample.
#[derive(Clone, Debug)]
pub struct Sample {
    pub schedules: Vec<CurrentSchedule>,
    /// How many were read, with those outside the scope.
    pub size: usize,
    /// How many schedules each stands for; nothing if they are all here.
    pub scale: Option<f64>,
}

/// How many slots come due in each of 24 hours.
#[derive(Clone, Copy, Debug)]
pub struct Load {
    pub start: Time,
    pub hours: [u64; 24],
    pub is_estimate: bool,
}

/// The runs of one schedule that went wrong in one way.
#[derive(Clone, Debug)]
pub struct Trouble {
    pub newest: StoredRun,
    /// A record of missed slots counts as that many.
    pub count: u64,
    /// A later run of the schedule is its latest to end, and succeeded.
    pub recovered: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Troubles {
    /// Newest first.
    pub latest: Vec<Trouble>,
    pub schedules: usize,
    pub runs: u64,
    /// There may be more than were counted.
    pub cut_short: bool,
}

impl CurrentSchedule {
    /// The slot that should have become a run by now.
    pub fn overdue_slot(&self, now: Time) -> Option<Time> {
        self.state.next_slot(&self.revision.schedule).filter(|&slot| slot + OVERDUE_AFTER < now)
    }
}

impl Sample {
    /// What a count within the sample comes to in the whole.
    pub fn scaled(&self, count: u64) -> u64 {
        self.scale.map_or(count, |scale| (count as f64 * scale).round() as u64)
    }

    /// The slots after `now`. Where the schedules are many, busy and unalike, only some passes over them are made.
    pub fn load(&self, now: Time) -> Load {
        let start = now - Duration::from_millis(now.millis().unsigned_abs() % millis(HOUR).unsigned_abs());
        let (mut total, mut by_cron) = ([0; 24], FxHashMap::default());
        let (mut passes, mut counted, mut effort) = (0, 0, 0);
        while passes < PASSES && effort < MOST_HOURS_COUNTED {
            for CurrentSchedule { revision, state } in self.schedules.iter().skip(passes).step_by(PASSES) {
                let schedule = &revision.schedule;
                let mut count = || {
                    let hours = slots_by_hour(state.timetable(schedule), start, now);
                    effort += hours.iter().filter(|&&slots| slots > 0).count();
                    hours
                };
                let hours = match (&*schedule.timers, schedule.start.or(schedule.end), schedule.policies.dst) {
                    _ if state.paused => [0; 24],
                    ([Timer::Cron(cron, zone)], None, Dst { gap, repeat }) => {
                        *by_cron.entry((cron.text(), zone.name(), gap as u8, repeat as u8)).or_insert_with(count)
                    }
                    _ => count(),
                };
                total.iter_mut().zip(hours).for_each(|(sum, slots)| *sum += slots);
                counted += 1;
            }
            passes += 1;
        }
        let all = self.schedules.len() as u64;
        let hours = total.map(|slots| self.scaled(slots * all / counted.max(1)));
        Load { start, hours, is_estimate: self.scale.is_some() || counted < all }
    }
}

fn slots_by_hour(timetable: Timetable, start: Time, mut after: Time) -> [u64; 24] {
    let mut hours = [0; 24];
    while let Some(slot) = timetable.first(after, (start + DAY).just_before()) {
        let hour = slot.at.since(start).as_secs() / HOUR.as_secs();
        after = (start + HOUR * (hour as u32 + 1)).just_before();
        hours[hour as usize] = timetable.count(slot.at.just_before(), after).0;
    }
    hours
}

/// The name of the schedule of `runs r`, which costs a look-up and so is left empty when nothing will ask.
fn name_column(scope: &Scope) -> &'static str {
    if scope.is_everything() { "''" } else { "coalesce((SELECT v.name FROM revisions v WHERE v.id = r.revision), '')" }
}

impl Reader<'_> {
    /// A shard is a hash of the name, so whole shards are a fair sample, and they are one range of the primary key.
    pub fn sample(&mut self, scope: &Scope) -> Result<Sample> {
        if let Some(keys) = self.few_keys_within(scope)? {
            return Ok(Sample {
                size: keys.len(),
                schedules: schedules::by_key(self.sql, self.catalog, &keys)?,
                scale: None,
            });
        }
        let mut schedules =
            schedules::select(self.sql, self.catalog, "ORDER BY s.key LIMIT $1", &params![MOST_SAMPLED])?;
        let mut scale = None;
        if schedules.len() == MOST_SAMPLED {
            let partial = schedules[MOST_SAMPLED - 1].revision.key.shard();
            if schedules[0].revision.key.shard() != partial {
                schedules.retain(|current| current.revision.key.shard() != partial);
            }
            scale = Some(self.totals()?.schedules as f64 / schedules.len() as f64);
        }
        let size = schedules.len();
        schedules.retain(|current| scope.covers(&current.revision.schedule.name));
        Ok(Sample { schedules, size, scale })
    }

    /// The schedules within a narrow scope, unless there are too many to read.
    fn few_keys_within(&mut self, scope: &Scope) -> Result<Option<Vec<ScheduleKey>>> {
        let select = "SELECT schedule FROM names WHERE name >= $1 AND name < $2 ORDER BY name LIMIT $3";
        let mut keys = Vec::new();
        for prefix in scope.prefixes() {
            let range = params![&**prefix, format!("{prefix}{}", char::MAX), MOST_SAMPLED - keys.len()];
            keys.extend(self.sql.column::<ScheduleKey>(select, &range)?);
        }
        let are_all = !scope.is_everything() && keys.len() < MOST_SAMPLED;
        keys.sort_unstable();
        Ok(are_all.then_some(keys))
    }

    /// Runs of the last day that ended as `state`, which is not `Succeeded`: those have no index.
    pub fn ended_as(&mut self, state: RunState, scope: &Scope, now: Time) -> Result<Troubles> {
        let since = RunId::first_number_at(now - DAY);
        self.troubles(
            &format!("{} AND r.id >= {since} ORDER BY r.state DESC, r.id DESC", self.is_in(state)),
            "1 = 1",
            scope,
        )
    }

    /// Among the oldest pending runs, those whose target has not taken them or that nobody has tried in time.
    pub fn stuck(&mut self, scope: &Scope, now: Time) -> Result<Troubles> {
        let is_stuck = format!("r.attempts > 0 OR r.due_at < {}", (now - OVERDUE_AFTER).millis());
        self.troubles(&format!("{} ORDER BY r.state, r.id", self.is_in(RunState::Pending)), &is_stuck, scope)
    }

    fn is_in(&self, state: RunState) -> String {
        self.sql.dialect().equals("r.state", state as u8)
    }

    fn troubles(&mut self, range: &str, condition: &str, scope: &Scope) -> Result<Troubles> {
        let select = format!(
            "SELECT r.id, r.schedule, {}, CASE WHEN {condition} THEN {} END \
             FROM runs r WHERE r.{NOT_SUCCEEDED} AND {range} LIMIT {RUNS_EXAMINED}",
            missed_detail(),
            name_column(scope)
        );
        let mut by_schedule = FxHashMap::<ScheduleKey, (i64, u64)>::default();
        let rows = self.sql.query(&select, &[], |row| {
            let (number, key, missed): (i64, _, _) = (row.get()?, row.get()?, read_missed(row)?);
            if row.text()?.is_some_and(|name| scope.covers(name)) {
                let (newest, count) = by_schedule.entry(key).or_default();
                *newest = number.max(*newest);
                *count += missed.map_or(1, |missed| missed.count);
            }
            Ok(())
        })?;
        let existing = "SELECT s.key FROM schedules s {and rows} WHERE s.key = $1";
        let existing = self.sql.bulk_query(existing, by_schedule.keys().map(|&key| params![key]), |row| row.get())?;
        let mut groups: Vec<(i64, u64)> = existing.iter().map(|key| by_schedule[key]).collect();
        groups.sort_unstable_by(|a, b| b.cmp(a));

        let mut latest = Vec::new();
        for newest in
            self.runs_by_number(groups.iter().take(MOST_TROUBLES).map(|&(number, _)| number))?.into_iter().rev()
        {
            let (count, recovered) = (by_schedule[&newest.run.schedule].1, self.has_recovered(&newest)?);
            latest.push(Trouble { newest, count, recovered });
        }
        let runs = groups.iter().map(|(_, count)| count).sum();
        Ok(Troubles { latest, schedules: groups.len(), runs, cut_short: rows.len() == RUNS_EXAMINED })
    }

    fn has_recovered(&mut self, StoredRun { run, .. }: &StoredRun) -> Result<bool> {
        let of_schedule = self.sql.dialect().equals("schedule", run.schedule.0);
        let select =
            format!("SELECT state FROM runs WHERE {of_schedule} AND id > $1 ORDER BY schedule DESC, id DESC LIMIT 10");
        let later = self.sql.column::<RunState>(&select, &params![run.id.number])?;
        Ok(run.state.has_ended() && later.into_iter().find(|state| state.has_ended()) == Some(RunState::Succeeded))
    }

    /// When each of the last day's latest runs started, and how long that was after it was free to. Runs for the past
    /// (catch-ups, backfills and retries) are left out.
    pub fn lateness(&mut self, scope: &Scope, now: Time) -> Result<Vec<(Time, Duration)>> {
        // A detail may hold a large output. `releasedAt` comes early in it, if at all.
        let select = format!(
            "SELECT r.cause, r.scheduled_at, r.started_at, \
             CASE WHEN substr(r.detail, 1, 32) LIKE '%releasedAt%' THEN r.detail END, {} \
             FROM runs r WHERE r.id >= $1 ORDER BY r.id DESC LIMIT {RUNS_EXAMINED}",
            name_column(scope)
        );
        let starts = self.sql.query(&select, &params![RunId::first_number_at(now - DAY)], |row| {
            let (cause, slot, started): (Cause, Time, Option<Time>) = (row.get()?, row.get()?, row.get()?);
            let free_at = row.json::<Detail>()?.and_then(|detail| detail.released_at).unwrap_or(slot);
            let counts = !cause.is_replay() && cause != Cause::Retry && scope.covers(row.text()?.unwrap_or_default());
            Ok(started.filter(|_| counts).map(|started| (started, started.since(free_at))))
        })?;
        Ok(starts.into_iter().flatten().collect())
    }
}

//! The search of history finds what reading every run would, however it shares the work out among the indexes.

use downbeat_core::Time;
use downbeat_core::run::RunState;
use downbeat_core::run_id::RunId;
use downbeat_store::query::{ExecutionSearch, ExecutionSort, Slice, Wanted};
use serde_json::Value;

use crate::inputs::{at, cron};
use crate::world::World;

on_both_stores!(a_search_covers_its_window_of_matches);

const RUNS: i64 = 24_000;
const WINDOW: usize = 10_000;
const SCHEDULES: i64 = 30;

/// Run `n` is recorded `n` seconds in. Every 7th has failed, and every 100th is for a slot two hours before.
fn slot(n: i64) -> i64 {
    at("00:00:00").millis() + n * 1000 - if n % 100 == 0 { 7_200_500 } else { 0 }
}

fn name(n: i64) -> String {
    format!("{}-{:02}", if n % SCHEDULES < 25 { "Many" } else { "few" }, n % SCHEDULES)
}

fn a_search_covers_its_window_of_matches(mut world: World) {
    world.start("12:00:00");
    world.apply((0..SCHEDULES).map(|n| cron(&name(n), "@yearly", Value::Null)).collect());
    let (start, first) = (at("00:00:00").millis(), RunId::first_number_at(at("00:00:00")));
    world.database.sql(&format!(
        "WITH RECURSIVE counter(n) AS (SELECT CAST(0 AS BIGINT) UNION ALL SELECT n + 1 FROM counter WHERE n + 1 < {RUNS}) \
         INSERT INTO runs (id, salt, schedule, revision, shard, cause, scheduled_at, state, attempts, version, tracked) \
         SELECT {first} + n * 2097152000, n, v.schedule, v.id, 0, 0, \
           {start} + n * 1000 - CASE WHEN n % 100 = 0 THEN 7200500 ELSE 0 END, CASE WHEN n % 7 = 0 THEN 3 ELSE 2 END, 1, 1, 0 \
         FROM counter JOIN revisions v ON CAST(substr(v.name, length(v.name) - 1) AS BIGINT) = n % {SCHEDULES}"
    ));

    let (low, high) = (slot(3001), slot(9001));
    for part in [None, Some("many"), Some("few"), Some("y-07")] {
        for (only_failed, after, before, descends) in [
            (false, None, None, true),
            (false, None, None, false),
            (true, None, None, true),
            (false, Some(low), Some(high), true),
            (true, None, Some(high), false),
        ] {
            let mut expected: Vec<i64> = (0..RUNS)
                .filter(|&n| {
                    part.is_none_or(|part| name(n).to_lowercase().contains(part)) && (!only_failed || n % 7 == 0)
                })
                .filter(|&n| after.is_none_or(|after| slot(n) > after) && before.is_none_or(|before| slot(n) < before))
                .collect();
            if descends {
                expected.reverse();
            }
            let truncated = expected.len() > WINDOW;
            expected.truncate(WINDOW);
            expected.sort_by_key(|&n| if descends { -slot(n) } else { slot(n) });

            let search = ExecutionSearch {
                schedules: Wanted { either_part: part.map(str::to_owned), ..Wanted::default() },
                states: only_failed.then(|| vec![(RunState::Failed, Some(false)), (RunState::Missed, None)]),
                after: after.map(Time::from_millis),
                before: before.map(Time::from_millis),
                id: None,
            };
            let slice = Slice { start: expected.len() - 20, size: 50, sort: vec![(ExecutionSort::Slot, descends)] };
            let hits = world.node().store.read(|reader| reader.search_executions(&search, &slice)).unwrap();
            let found: Vec<i64> = hits.items.iter().map(|stored| stored.run.id.salt).collect();
            assert_eq!(
                (hits.total, hits.truncated, &*found),
                (expected.len(), truncated, &expected[slice.start..]),
                "{search:?}"
            );
        }
    }
}

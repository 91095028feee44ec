//! Nothing grows without bound, and a store can be moved whole.

use std::time::Duration;

use downbeat_core::run::RunState;
use downbeat_store::{Refusal, Store, StoreError};
use serde_json::json;

use crate::database::Database;
use crate::inputs::{at, cron, document, event, event_ids};
use crate::world::{World, times};

on_both_stores!(
    a_schedules_history_levels_off_and_old_slots_stay_settled,
    endings_that_fill_a_history_between_them_leave_only_the_newest,
    old_runs_go_but_unfinished_and_recently_failed_ones_stay,
    the_store_wide_limit_takes_the_oldest,
    unused_revisions_go,
    a_store_moves_with_its_cursors_waiting_events_and_history,
    a_backup_is_a_store,
    a_newer_schema_is_refused,
);

const DAY: Duration = Duration::from_secs(24 * 3600);

fn a_schedules_history_levels_off_and_old_slots_stay_settled(mut world: World) {
    world.configure = |settings| settings.history.per_schedule = 100;
    world.start("00:00:00");
    world.apply(cron("secondly", "* * * * * *", json!({ "catchup": "all" })));
    for minute in 1..=50 {
        world.database.set_time(at("00:00:00") + Duration::from_secs(minute * 60));
        world.work();
        world.prune();
        assert!(world.database.count("runs") < 300, "after {minute} minutes");
    }
    assert!(world.database.count("runs") >= 100);
    assert_eq!(world.node().store.read(|reader| reader.totals()).unwrap().runs, world.database.count("runs"));
    world.start("00:50:00");
    assert_eq!(world.sent.len(), 3000);
    let backfill = |world: &mut World, rerun| {
        world.change(|scheduler| scheduler.backfill("test", "secondly", at("00:00:05"), at("00:00:06"), rerun))
    };
    assert!(matches!(backfill(&mut world, false), Err(Refusal::Conflict(why)) if why.contains("pruned")));
    assert_eq!(backfill(&mut world, true).unwrap().total, 2);
}

fn endings_that_fill_a_history_between_them_leave_only_the_newest(mut world: World) {
    world.configure = |settings| settings.history.per_schedule = 3;
    world.start("00:00:00");
    world.apply(cron("secondly", "* * * * * *", json!({})));
    world.apply(cron("rarely", "1 * * * * *", json!({})));
    world.jump("00:00:10");
    world.work();
    let mut slots: Vec<_> = world.runs_in(RunState::Succeeded).iter().map(|run| run.scheduled_at).collect();
    slots.sort();
    assert_eq!(slots, times(&["00:00:01", "00:00:08", "00:00:09", "00:00:10"]));
    assert_eq!(world.node().store.read(|reader| reader.totals()).unwrap().runs, 4);
    let backfill =
        world.change(|scheduler| scheduler.backfill("test", "secondly", at("00:00:07"), at("00:00:07"), false));
    assert!(matches!(backfill, Err(Refusal::Conflict(why)) if why.contains("pruned")));
    world.start("00:00:10");
    assert_eq!(world.sent.len(), 11);
}

/// One run that succeeded, one that failed and one that is still going.
fn three_runs(world: &mut World) {
    world.start("10:00:00");
    world.succeeding = false;
    world.apply(cron("job", "@yearly", json!({})));
    for _ in 0..3 {
        world.change(|scheduler| scheduler.run_now("test", "job")).unwrap();
    }
    world.end(0, RunState::Succeeded);
    world.end(1, RunState::Failed);
}

fn old_runs_go_but_unfinished_and_recently_failed_ones_stay(mut world: World) {
    world.configure = |settings| settings.history.age = DAY * 2;
    three_runs(&mut world);
    for (days, left) in [(1, 3), (2, 2), (5, 1), (100, 1)] {
        world.pass(DAY * days);
        world.prune();
        assert_eq!(world.database.count("runs"), left);
    }
    assert_eq!(world.states(), [RunState::Running]);
    assert_eq!(world.database.count("audit"), 0);
}

fn the_store_wide_limit_takes_the_oldest(mut world: World) {
    world.configure = |settings| settings.history.total = 5;
    three_runs(&mut world);
    world.succeeding = true;
    for _ in 0..6 {
        world.change(|scheduler| scheduler.run_now("test", "job")).unwrap();
    }
    world.prune();
    let kept: Vec<_> = world.runs().iter().map(|run| run.id).collect();
    assert_eq!(kept, [1, 2, 6, 7, 8].map(|index| world.sent[index].id));
}

fn unused_revisions_go(mut world: World) {
    world.start("10:00:00");
    world.apply(cron("job", "0 0 0 1 1 *", json!({})));
    world.change(|scheduler| scheduler.run_now("test", "job")).unwrap();
    for day in 2..10 {
        world.apply(cron("job", &format!("0 0 0 {day} 1 *"), json!({})));
    }
    world.until("10:05:00");
    world.prune();
    assert_eq!(world.database.count("revisions"), 2);
    world.change(|scheduler| scheduler.delete("test", "job")).unwrap();
    world.pass(DAY * 31);
    world.prune();
    assert_eq!([world.database.count("revisions"), world.database.count("runs")], [0, 0]);
}

fn populate(world: &mut World) {
    let side = |kind| json!({ "with": { "type": kind }, "correlate": { "order": { "from": ".data.order" } } });
    world.start("10:00:30");
    world.apply(json!([
        cron("job", "0 * * * * *", json!({ "catchup": "all" })),
        document("join", json!({ "on": { "all": [side("paid"), side("shipped")] } }), json!({}))
    ]));
    world.publish(&[event("paid", "p", json!({ "order": 1 }))]);
    world.until("10:02:30");
}

/// Gives the slots that it started.
fn carry_on(mut moved: World) -> Vec<downbeat_core::Time> {
    moved.start("10:04:30");
    moved.change(|scheduler| scheduler.set_hold("test", false)).unwrap();
    moved.publish(&[event("paid", "p", json!({ "order": 1 })), event("shipped", "s", json!({ "order": 1 }))]);
    assert_eq!(event_ids(moved.sent.last().unwrap()), ["p", "s"]);
    assert_eq!((moved.runs()[1].scheduled_at, moved.database.count("waiting")), (at("10:02:00"), 0));
    moved.sent_slots()
}

fn a_store_moves_with_its_cursors_waiting_events_and_history(destination: World) {
    let mut source = World::on(Database::sqlite());
    populate(&mut source);
    source.crash();
    let copy =
        || downbeat_store::copy(&source.database.location, &destination.database.location, source.database.clock());
    assert!(copy().unwrap() > 10);
    assert!(matches!(copy(), Err(StoreError::Unusable(why)) if why.contains("not empty")));
    assert_eq!(carry_on(destination), [at("10:03:00"), at("10:04:00"), at("10:04:30")]);
}

fn a_backup_is_a_store(mut world: World) {
    populate(&mut world);
    let restored = World::on(Database::sqlite());
    downbeat_store::backup(&world.database.location, restored.database.location.as_ref(), world.database.clock())
        .unwrap();
    assert_eq!(carry_on(restored), [at("10:04:30")]);
}

fn a_newer_schema_is_refused(mut world: World) {
    world.start("10:00:00");
    world.crash();
    world.database.sql("INSERT INTO downbeat_schema VALUES (999, 0)");
    let opened = Store::open(&world.database.location, None, world.database.clock());
    assert!(matches!(opened, Err(StoreError::Unusable(why)) if why.contains("newer release")));
}

#[test]
fn a_file_serves_one_process_at_a_time() {
    let database = Database::sqlite();
    let open = || Store::open(&database.location, None, database.clock());
    let first = open().unwrap();
    assert!(matches!(open(), Err(StoreError::Unusable(why)) if why.contains("in use")));
    drop(first);
    assert!(open().is_ok());
}

//! An `at` runs once, however late, and a slot is never run again behind an operator's back.

use downbeat_core::run::RunState::{Failed, Missed, Pending, Running, Succeeded};
use serde_json::{Value, json};

use crate::inputs::{at, cron, document};
use crate::world::{World, times};

on_both_stores!(
    it_runs_late_after_an_outage_a_hold_or_a_pause,
    catchup_none_misses_it,
    it_runs_late_beside_a_cron_that_does_not,
    one_that_is_saved_late_runs_within_grace,
    saving_it_again_starts_nothing,
    one_that_is_moved_or_backfilled_during_a_pause_does_not_run_on_resume,
    a_slot_that_was_backfilled_is_not_retried,
    retries_queue_under_every_overlap_rule,
);

fn once(name: &str, time: &str, mut block: Value) -> Value {
    block["schedule"] = json!({ "at": at(time) });
    json!({ "name": name, "startWorkflowRequest": { "name": "work" }, "downbeat": block })
}

fn it_runs_late_after_an_outage_a_hold_or_a_pause(mut world: World) {
    world.start("10:00:00");
    let mut late = document("late", json!({}), json!({ "schedule": { "at": at("10:11:00") } }));
    late.as_object_mut().unwrap().remove("schedule");
    let plain = |name, time| once(name, time, json!({}));
    world.apply(json!([plain("down", "10:10:00"), late, plain("held", "11:10:00"), plain("paused", "12:10:00")]));
    world.start("11:00:00");
    world.change(|scheduler| scheduler.set_hold("test", true)).unwrap();
    world.until("12:00:00");
    world.change(|scheduler| scheduler.set_hold("test", false)).unwrap();
    world.set_paused("paused", true);
    world.until("13:00:00");
    world.apply(once("paused", "12:10:00", json!({ "timeout": "PT1H" })));
    world.start("14:00:00");
    assert_eq!(world.sent.len(), 3);
    for paused in [false, true, false] {
        world.set_paused("paused", paused);
    }
    world.start("15:00:00");
    let mut slots = world.sent_slots();
    slots.sort();
    assert_eq!(slots, times(&["10:10:00", "10:11:00", "11:10:00", "12:10:00"]));
    assert_eq!(world.states(), [Succeeded; 4]);
}

fn catchup_none_misses_it(mut world: World) {
    world.start("10:00:00");
    let none = |name, time| once(name, time, json!({ "catchup": "none" }));
    world.apply(json!([none("down", "10:10:00"), none("paused", "10:20:00"), none("brief", "10:59:30")]));
    ["paused", "brief"].into_iter().for_each(|name| world.set_paused(name, true));
    world.start("11:00:00");
    ["paused", "brief"].into_iter().for_each(|name| world.set_paused(name, false));
    assert_eq!(world.states(), [Missed, Missed, Succeeded]);
}

fn it_runs_late_beside_a_cron_that_does_not(mut world: World) {
    world.start("10:00:00");
    world.apply(cron("both", "@daily", json!({ "schedule": { "cron": "*/10 * * * *", "at": at("10:25:00") } })));
    world.start("10:55:00");
    let missed = world.runs_in(Missed).into_iter().map(|run| run.detail().unwrap().missed.unwrap().count);
    assert_eq!((missed.collect(), world.sent_slots()), (vec![2, 3], times(&["10:25:00"])));
}

fn one_that_is_saved_late_runs_within_grace(mut world: World) {
    world.start("10:00:00");
    let saved = world.node().apply(&once("a", "09:59:59", json!({})).to_string()).unwrap();
    assert!(saved[0].warnings.is_empty(), "{saved:?}");
    world.apply(once("b", "09:58:00", json!({})));
    world.apply(once("c", "09:58:00", json!({ "grace": "PT5M" })));
    world.apply(once("b", "09:59:58", json!({})));
    let mut paused = once("d", "09:59:57", json!({}));
    paused["paused"] = true.into();
    world.apply(paused);
    assert_eq!(world.states(), [Succeeded, Missed, Succeeded, Succeeded]);
    world.until("11:00:00");
    world.set_paused("d", false);
    assert_eq!(world.sent_slots(), times(&["09:59:59", "09:58:00", "09:59:58", "09:59:57"]));
}

fn saving_it_again_starts_nothing(mut world: World) {
    world.start("10:00:00");
    let job = |time| once("job", time, json!({}));
    world.apply(job("10:00:01"));
    world.until("10:00:02");
    world.apply(once("job", "10:00:01", json!({ "timeout": "PT1H" })));
    world.apply(job("12:00:00"));
    world.apply(job("10:00:01"));
    world.change(|scheduler| scheduler.delete("test", "job")).unwrap();
    world.start("10:00:20");
    world.prune();
    world.apply(job("10:00:01"));
    assert_eq!(world.states(), [Succeeded]);

    world.until("2027-03-03T00:00:00Z");
    world.prune();
    assert_eq!(world.database.count("past_one_offs"), 0);
}

fn one_that_is_moved_or_backfilled_during_a_pause_does_not_run_on_resume(mut world: World) {
    world.start("10:00:00");
    world.apply(json!([once("moved", "10:10:00", json!({})), once("filled", "10:20:00", json!({}))]));
    ["moved", "filled"].into_iter().for_each(|name| world.set_paused(name, true));
    world.until("10:30:00");
    world.apply(once("moved", "10:40:00", json!({})));
    world.change(|scheduler| scheduler.backfill("test", "filled", at("10:00:00"), at("10:30:00"), false)).unwrap();
    ["moved", "filled"].into_iter().for_each(|name| world.set_paused(name, false));
    world.until("11:00:00");
    assert_eq!(world.sent_slots(), times(&["10:20:00", "10:40:00"]));
    assert_eq!(world.runs_in(Missed)[0].scheduled_at, at("10:10:00"));
}

fn a_slot_that_was_backfilled_is_not_retried(mut world: World) {
    world.start("10:00:30");
    world.succeeding = false;
    world.apply(cron("job", "0 0 * * * *", json!({ "overlap": "skip" })));
    world.start("11:30:00");
    let missed = world.runs_in(Missed)[0].id;
    let refusal = |world: &mut World| {
        world.change(|scheduler| scheduler.retry("test", &[missed])).unwrap().remove(0).unwrap_err().to_string()
    };
    world.change(|scheduler| scheduler.backfill("test", "job", at("10:00:00"), at("11:00:00"), false)).unwrap();
    assert!(refusal(&mut world).contains("will run its slot"));
    world.end(0, Succeeded);
    assert!(refusal(&mut world).contains("was run again"));
    world.end(1, Succeeded);
    assert!(refusal(&mut world).contains("was run again"));
    assert_eq!(world.sent_slots(), times(&["10:00:00", "11:00:00"]));
}

fn retries_queue_under_every_overlap_rule(mut world: World) {
    world.start("10:00:00");
    world.succeeding = false;
    for overlap in ["skip", "bufferOne", "bufferAll", "replace"] {
        world.apply(cron(overlap, "@yearly", json!({ "overlap": overlap })));
        let first = world.sent.len();
        for index in first..first + 4 {
            world.jump(&format!("10:{index:02}:30"));
            world.change(|scheduler| scheduler.run_now("test", overlap)).unwrap();
            world.end(index, Failed);
        }
        let failed: Vec<_> = world.sent[first..].iter().map(|run| run.id).collect();
        world.change(|scheduler| scheduler.retry("test", &failed)).unwrap();
        assert_eq!(world.states()[first + 4..], [Running, Pending, Pending, Pending], "{overlap}");
        (first + 4..first + 8).for_each(|index| world.end(index, Succeeded));
        let retried = world.sent[first + 4..].iter().map(|run| run.detail().unwrap().retry_of.unwrap());
        assert_eq!(retried.collect::<Vec<_>>(), failed, "{overlap}");
    }
}

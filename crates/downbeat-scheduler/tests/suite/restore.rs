//! A store that was made from a backup repeats nothing that the original may have done since.

use downbeat_core::run::Cause;
use downbeat_core::run::RunState::{Missed, Succeeded};
use downbeat_store::AsideKind;
use serde_json::json;

use crate::events::{aside, half, join, on_one, replay_all, started};
use crate::inputs::{at, cron, document};
use crate::world::{World, times};

on_both_stores!(slots_until_its_first_start_are_missed, starts_and_deadlines_until_then_are_set_aside);

fn restore(world: &mut World, time: &str) {
    world.crash();
    world.database.sql("UPDATE settings SET is_backup = 1");
    world.sent.clear();
    world.start(time);
    assert!(world.node().scheduler.is_on_hold());
}

fn release(world: &mut World) {
    world.change(|scheduler| scheduler.set_hold("test", false)).unwrap();
}

fn slots_until_its_first_start_are_missed(mut world: World) {
    world.start("10:00:30");
    world.apply(json!([
        cron("all", "0 0 * * * *", json!({ "catchup": "all" })),
        cron("once", "@daily", json!({ "schedule": { "at": at("11:15:00") } })),
        document("chain", json!({ "after": "PT2H" }), json!({})),
        cron("filling", "0 0 1 * * *", json!({ "overlap": "skip" })),
    ]));
    world.succeeding = false;
    let february = at("2027-02-20T00:00:00Z");
    world.node().scheduler.backfill("test", "filling", february, at("00:00:00"), false).unwrap();
    let unfinished = world.runs().last().unwrap().id;
    world.succeeding = true;

    restore(&mut world, "12:30:00");
    world.start("13:30:00");
    assert!(world.node().scheduler.is_on_hold());
    release(&mut world);
    let mut missed = world.runs_in(Missed);
    missed.sort_by_key(|run| run.scheduled_at);
    let spans = missed.iter().map(|run| (run.cause, run.detail().and_then(|it| it.missed).map_or(1, |it| it.count)));
    assert_eq!(Vec::from_iter(spans), [(Cause::Cron, 8), (Cause::Cron, 2), (Cause::At, 1), (Cause::After, 1)]);
    assert!(missed.iter().all(|run| run.reason.as_ref().unwrap().contains("may have run")));
    assert_eq!((world.sent[0].id, &world.sent_slots()[1..]), (unfinished, &times(&["13:00:00"])[..]));

    world.until("15:30:00");
    assert!(world.runs_in(Succeeded).iter().any(|run| (run.cause, run.scheduled_at) == (Cause::After, at("15:30:00"))));
}

fn starts_and_deadlines_until_then_are_set_aside(mut world: World) {
    world.start("10:00:00");
    let calm = |name, quiet| on_one(name, json!({ "type": name }), json!({ "events": { "debounce": quiet } }));
    let kept = on_one("kept", json!({ "type": "kept" }), json!({}));
    world.apply(json!([calm("soon", "PT1M"), calm("later", "PT2H"), kept, join("order", json!({}))]));
    world.set_paused("test.kept", true);
    world.publish(&[half("soon", 1), half("later", 1), half("kept", 1), half("paid", 1), half("paid", 2)]);

    restore(&mut world, "11:00:00");
    let mut batch = world.node().batch(&[half("shipped", 1), half("paid", 3)]);
    batch.events.iter_mut().for_each(|record| record.arrived_at = Some(at("10:30:00")));
    world.intake(batch);
    release(&mut world);
    world.set_paused("test.kept", false);
    world.publish(&[half("shipped", 2), half("shipped", 3)]);
    world.until("12:00:00");
    assert_eq!(started(&world), [&["paid-2", "shipped-2"][..], &["paid-3", "shipped-3"], &["later-1"]]);
    let doubtful = aside(&mut world, AsideKind::Refused);
    assert!(doubtful.iter().all(|record| record.reason.contains("may have run")));

    replay_all(&mut world, AsideKind::Refused);
    world.until("12:01:00");
    assert_eq!(started(&world)[3..], [&["paid-1", "shipped-1"][..], &["kept-1"], &["soon-1"]]);
}

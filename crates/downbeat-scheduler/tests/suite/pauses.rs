//! A pause loses no event, and starts no run.

use downbeat_core::run::RunState::{Failed, Succeeded};
use downbeat_store::{AsideKind, Fate};
use serde_json::{Value, json};

use crate::events::{aside, fates, half, join, on_one, outlast_the_window, replay_all, started};
use crate::inputs::{at, document, side};
use crate::world::World;

on_both_stores!(
    starts_are_kept_and_go_in_order_under_the_definition_of_the_resume,
    kept_starts_queue_under_every_overlap_rule,
    buffer_all_puts_new_events_behind_the_kept_ones,
    a_new_pause_keeps_the_rest,
    past_the_limit_starts_are_set_aside_whole,
    a_discard_or_a_delete_drops_them_in_steps,
    a_replay_or_a_save_starts_nothing_during_a_pause,
    starts_that_the_schedule_can_no_longer_take_are_set_aside,
    a_damaged_state_finds_its_kept_starts_again,
);

const EACH: &str = "test.each";

fn each(block: Value) -> Value {
    on_one("each", json!({ "type": "paid" }), block)
}

fn pay(world: &mut World, orders: std::ops::Range<u32>) {
    world.publish(&Vec::from_iter(orders.map(|order| half("paid", order))));
}

fn paid(orders: std::ops::Range<u32>) -> Vec<Vec<String>> {
    orders.map(|order| vec![format!("paid-{order}")]).collect()
}

fn paused_with(world: &mut World, block: Value, orders: u32) {
    world.start("10:00:00");
    world.apply(each(block));
    world.set_paused(EACH, true);
    pay(world, 0..orders);
}

fn kept(world: &mut World, name: &str) -> u64 {
    world.schedule(name).current.state.details.kept.starts()
}

fn starts_are_kept_and_go_in_order_under_the_definition_of_the_resume(mut world: World) {
    paused_with(&mut world, json!({}), 300);
    pay(&mut world, 0..300);
    assert_eq!(fates(&mut world, "paid-7"), [Fate::Kept, Fate::Duplicate]);
    world.start("2027-04-01T00:00:00Z");
    outlast_the_window(&mut world);
    assert_eq!((world.runs().len(), kept(&mut world, EACH), fates(&mut world, "paid-7")), (0, 300, vec![Fate::Kept]));

    world.apply(each(json!({ "timeout": "PT1M" })));
    world.set_paused(EACH, false);
    assert_eq!((started(&world), fates(&mut world, "paid-7")), (paid(0..300), vec![Fate::Started]));
    let revision = world.schedule(EACH).current.revision.id;
    assert!(world.sent.iter().all(|run| (run.revision, run.scheduled_at) == (revision, at("10:00:00"))));
    assert_eq!(world.database.count("kept_starts"), 0);
}

fn kept_starts_queue_under_every_overlap_rule(mut world: World) {
    world.succeeding = false;
    world.start("10:00:00");
    for (round, overlap) in (0..).zip(["skip", "bufferOne", "bufferAll", "replace"]) {
        world.apply(each(json!({ "overlap": overlap })));
        pay(&mut world, round * 4..round * 4 + 1);
        world.set_paused(EACH, true);
        pay(&mut world, round * 4 + 1..round * 4 + 4);
        world.set_paused(EACH, false);
        for order in round * 4..round * 4 + 4 {
            assert_eq!(started(&world), paid(0..order + 1), "{overlap}");
            world.end(order as usize, Succeeded);
        }
    }
    assert_eq!(world.states(), [Succeeded; 16]);
}

fn buffer_all_puts_new_events_behind_the_kept_ones(mut world: World) {
    world.succeeding = false;
    paused_with(&mut world, json!({ "overlap": "bufferAll" }), 3);
    world.set_paused(EACH, false);
    for order in 0..6 {
        pay(&mut world, order + 3..order + 4);
        world.end(order as usize, Succeeded);
    }
    assert_eq!(started(&world), paid(0..7));
}

fn a_new_pause_keeps_the_rest(mut world: World) {
    world.succeeding = false;
    paused_with(&mut world, json!({ "overlap": "skip", "pauseAfterFailures": 2 }), 10);
    world.set_paused(EACH, false);
    (0..2).for_each(|index| world.end(index, Failed));
    assert_eq!((world.runs().len(), kept(&mut world, EACH)), (2, 8));
    world.succeeding = true;
    world.set_paused(EACH, false);
    assert_eq!(started(&world), paid(0..10));
}

fn past_the_limit_starts_are_set_aside_whole(mut world: World) {
    world.configure = |settings| settings.most_waiting = 5;
    world.start("10:00:00");
    world.apply(join("order", json!({})));
    world.set_paused("test.join", true);
    (0..3).for_each(|order| world.publish(&[half("paid", order), half("shipped", order)]));
    assert_eq!((kept(&mut world, "test.join"), aside(&mut world, AsideKind::Refused).len()), (2, 2));
    world.set_paused("test.join", false);
    replay_all(&mut world, AsideKind::Refused);
    assert_eq!(started(&world), [["paid-0", "shipped-0"], ["paid-1", "shipped-1"], ["paid-2", "shipped-2"]]);
}

fn a_discard_or_a_delete_drops_them_in_steps(mut world: World) {
    paused_with(&mut world, json!({}), 4500);
    world.node().scheduler.resume("test", EACH, None, true).unwrap();
    assert_eq!(world.database.count("kept_starts"), 2500);
    world.node().scheduler.set_paused("test", &[EACH.into()], true, None).unwrap();
    pay(&mut world, 4499..4502);
    world.set_paused(EACH, false);
    assert_eq!((started(&world), world.database.count("kept_starts")), (paid(4500..4502), 0));
    assert_eq!(fates(&mut world, "paid-4000"), [Fate::Kept, Fate::Discarded]);

    world.set_paused(EACH, true);
    pay(&mut world, 5000..7500);
    world.change(|scheduler| scheduler.delete("test", EACH)).unwrap();
    assert_eq!((world.sent.len(), world.database.count("kept_starts")), (2, 0));
}

fn a_replay_or_a_save_starts_nothing_during_a_pause(mut world: World) {
    let block = json!({ "events": { "expire": "PT1H", "whilePaused": "skip" } });
    world.start("10:00:00");
    world.apply(join("order", block.clone()));
    pay(&mut world, 0..1);
    world.until("11:00:00");
    pay(&mut world, 1..2);
    world.set_paused("test.join", true);
    world.apply(document("join", json!({ "on": { "any": [side("paid", "order")] } }), block));
    replay_all(&mut world, AsideKind::Expired);
    assert!(world.runs().is_empty());
    world.set_paused("test.join", false);
    assert_eq!(started(&world), [["paid-1"], ["paid-0"]]);
}

fn starts_that_the_schedule_can_no_longer_take_are_set_aside(mut world: World) {
    paused_with(&mut world, json!({}), 250);
    world.apply(document("each", json!({ "every": "P1D" }), json!({})));
    world.set_paused(EACH, false);
    assert_eq!((world.runs().len(), kept(&mut world, EACH), world.database.count("set_aside")), (0, 0, 250));
}

fn a_damaged_state_finds_its_kept_starts_again(mut world: World) {
    paused_with(&mut world, json!({}), 2);
    for more in [2..3, 3..3] {
        world.database.sql("UPDATE schedules SET extra = '{'");
        pay(&mut world, more);
    }
    world.set_paused(EACH, false);
    assert_eq!(started(&world), paid(0..3));
}

//! The correlator works in bounded steps, and decides ahead of the commits without losing or doubling an event.

use std::ops::Range;

use downbeat_core::event::Event;
use downbeat_scheduler::{Batch, MOST_WEIGHT};
use downbeat_store::StoreError;
use serde_json::json;

use crate::events::{half, join, on_one, position, positions_after, started};
use crate::inputs::{document, event};
use crate::world::World;

on_both_stores!(
    a_heavy_batch_is_stored_in_parts_with_its_position_in_the_last,
    a_heavy_batch_that_is_cut_short_can_be_sent_again,
    changes_behind_a_failed_commit_are_decided_again,
    changes_behind_a_commit_whose_reply_was_lost_double_nothing,
    changes_that_an_edit_overtakes_are_decided_again,
    a_deferred_condition_gives_the_same_runs,
    a_deferred_condition_gives_the_same_runs_across_restarts,
    halves_that_expire_together_go_in_bounded_steps,
);

/// One transaction's weight is not a multiple of this, so a part ends in the middle of an event.
const LISTENERS: usize = 7;
const HEAVY: usize = MOST_WEIGHT / LISTENERS + 100;

fn halves(kind: &str, orders: Range<usize>) -> Vec<Event> {
    orders.map(|order| half(kind, order as u32)).collect()
}

fn commit_one_step(world: &mut World) {
    let changes = world.node().decide().unwrap().expect("there is something to decide");
    assert!(world.node().commit(&changes));
}

fn start_listeners(world: &mut World) {
    world.start("10:00:00");
    world.apply((0..LISTENERS).map(|n| on_one(&format!("each{n}"), json!({ "type": "paid" }), json!({}))).collect());
}

fn heavy_batch(world: &mut World) -> Batch {
    Batch { positions: vec![position(9, None)], ..world.node().batch(&halves("paid", 0..HEAVY)) }
}

fn assert_heavy_batch_ran_once(world: &mut World) {
    let mut starts: Vec<_> = world.sent.iter().map(|run| run.schedule).zip(started(world)).collect();
    starts.sort();
    starts.dedup();
    assert_eq!((starts.len(), world.sent.len()), (LISTENERS * HEAVY, LISTENERS * HEAVY));
    assert_eq!(positions_after(world, []), [position(9, None)]);
}

fn a_heavy_batch_is_stored_in_parts_with_its_position_in_the_last(mut world: World) {
    start_listeners(&mut world);
    let batch = heavy_batch(&mut world);
    let reply = world.node().submit(batch);
    commit_one_step(&mut world);
    assert_eq!((world.database.count("runs"), world.database.count("positions")), (MOST_WEIGHT as i64, 0));
    assert!(reply.try_recv().is_err());
    commit_one_step(&mut world);
    reply.try_recv().unwrap().unwrap();
    world.work();
    assert_heavy_batch_ran_once(&mut world);
}

fn a_heavy_batch_that_is_cut_short_can_be_sent_again(mut world: World) {
    start_listeners(&mut world);
    let batch = heavy_batch(&mut world);
    let _reply = world.node().submit(batch);
    commit_one_step(&mut world);
    world.start("10:00:10");
    let batch = heavy_batch(&mut world);
    world.intake(batch);
    assert_heavy_batch_ran_once(&mut world);
}

/// Two batches are decided, and the second builds on the first. `disturb` deals with the first one's changes.
fn with_two_unsettled(mut world: World, disturb: fn(&mut World, &downbeat_scheduler::Changes)) {
    world.start("10:00:00");
    world.apply(join("order", json!({})));
    world.publish(&[half("paid", 0)]);
    let batches = [
        [half("shipped", 0), half("paid", 1), half("paid", 2)],
        [half("shipped", 1), half("paid", 2), half("paid", 3)],
    ];
    let node = world.node();
    let [(first_reply, first), (second_reply, second)] =
        batches.each_ref().map(|events| (node.submit(node.batch(events)), node.decide().unwrap().unwrap()));
    disturb(&mut world, &first);
    assert!(!world.node().commit(&second));
    world.work();
    for (reply, events) in [first_reply, second_reply].into_iter().zip(batches) {
        if reply.try_recv().unwrap().is_err() {
            world.publish(&events);
        }
    }
    world.publish(&halves("shipped", 0..4));
    let mut runs = started(&world);
    runs.sort();
    assert_eq!(runs, Vec::from_iter((0..4).map(|n| [format!("paid-{n}"), format!("shipped-{n}")])));
    assert_eq!((world.database.count("waiting"), world.node().correlator.status().waiting), (0, 0));
}

fn changes_behind_a_failed_commit_are_decided_again(world: World) {
    with_two_unsettled(world, |world, first| {
        world.node().correlator.settle(first.failure(StoreError::Contended("an injected fault".into())));
    });
}

fn changes_behind_a_commit_whose_reply_was_lost_double_nothing(world: World) {
    with_two_unsettled(world, |world, first| {
        let node = world.node();
        assert!(node.scheduler.commit(first).error().is_none());
        node.scheduler.take_effects();
        node.scheduler.recover();
        node.correlator.settle(first.failure(StoreError::Unavailable("an injected fault".into())));
    });
}

fn changes_that_an_edit_overtakes_are_decided_again(world: World) {
    with_two_unsettled(world, |world, first| {
        world.node().apply(&join("order", json!({ "overlap": "bufferAll" })).to_string()).unwrap();
        assert!(!world.node().commit(first));
    });
}

const COLLECTED: usize = 40;
const PAYMENTS: usize = 3 * COLLECTED + 5;

/// Stores more events for a slow condition than one step evaluates.
fn defer_payments(world: &mut World) {
    let until = format!("${{ ([range(2000)] | length) > 0 and (map(.data.amount) | add) >= {COLLECTED} }}");
    world.start("10:00:00");
    world.apply(document(
        "sum",
        json!({ "on": { "any": [{ "with": { "type": "pay" } }], "until": until } }),
        json!({}),
    ));
    let events: Vec<_> = (0..PAYMENTS).map(|n| event("pay", &n.to_string(), json!({ "amount": 1 }))).collect();
    let batch = world.node().batch(&events);
    let reply = world.node().submit(batch);
    commit_one_step(world);
    reply.try_recv().unwrap().unwrap();
    assert!(world.database.count("waiting WHERE deferred = 1") > 0);
}

fn assert_payments_collected(world: &World) {
    let ids: Vec<_> = (0..PAYMENTS).map(|n| n.to_string()).collect();
    assert_eq!(started(world), Vec::from_iter(ids.chunks_exact(COLLECTED)));
    assert_eq!((world.database.count("waiting"), world.database.count("waiting WHERE deferred = 1")), (5, 0));
}

fn a_deferred_condition_gives_the_same_runs(mut world: World) {
    defer_payments(&mut world);
    world.work();
    assert_payments_collected(&world);
}

fn a_deferred_condition_gives_the_same_runs_across_restarts(mut world: World) {
    defer_payments(&mut world);
    commit_one_step(&mut world);
    world.start("10:00:10");
    world.start("10:00:20");
    assert_payments_collected(&world);
}

fn halves_that_expire_together_go_in_bounded_steps(mut world: World) {
    const HALVES: usize = 2 * MOST_WEIGHT + 500;
    world.start("10:00:00");
    world.apply(join("order", json!({ "events": { "expire": "PT1H" } })));
    world.publish(&halves("paid", 0..HALVES));
    world.jump("11:00:00");
    let mut waiting = HALVES;
    while waiting > 0 {
        commit_one_step(&mut world);
        let before = std::mem::replace(&mut waiting, world.database.count("waiting") as usize);
        assert!((1..=2 * MOST_WEIGHT).contains(&(before - waiting)), "from {before} to {waiting}");
    }
    assert_eq!(world.database.count("set_aside WHERE kind = 'expired'"), HALVES as i64);
    assert_eq!(world.node().correlator.status().waiting, 0);
}

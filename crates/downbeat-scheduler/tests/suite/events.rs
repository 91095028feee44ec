//! An acknowledged event is never lost, and a redelivered one never starts a second run.

use std::time::Duration;

use downbeat_core::event::Event;
use downbeat_core::run::RunState;
use downbeat_scheduler::{Batch, Gap};
use downbeat_store::{AsideKind, Fate, Position, SetAside};
use serde_json::{Value, json};

use crate::inputs::{cron, document, event, event_ids, side};
use crate::world::World;

on_both_stores!(
    a_join_keeps_its_keys_apart_across_a_restart,
    a_duplicate_starts_nothing_until_the_window_has_passed,
    too_many_keys_shorten_the_window,
    an_expired_event_is_recorded_and_can_be_replayed_once,
    a_refused_event_runs_once_however_often_it_is_sent_and_replayed,
    an_expired_event_that_was_sent_again_and_ran_is_not_replayed,
    an_event_can_be_traced_for_as_long_as_it_waits,
    a_changed_trigger_matches_waiting_events_again,
    an_event_matched_under_old_filters_is_matched_again,
    a_pause_can_skip_events_and_delete_drops_what_waits,
    debounce_and_batch_survive_a_restart,
    past_the_limit_the_oldest_waiting_events_are_set_aside,
    one_run_starts_another_but_never_itself,
    event_runs_obey_overlap,
    positions_only_move_forward,
    a_stale_consumer_neither_undoes_nor_repeats_a_gap,
    the_first_node_to_begin_a_partition_decides_where,
);

pub fn join(key: &str, block: Value) -> Value {
    document("join", json!({ "on": { "all": [side("paid", key), side("shipped", key)] } }), block)
}

pub fn on_one(name: &str, with: Value, block: Value) -> Value {
    document(name, json!({ "on": { "one": { "with": with } } }), block)
}

pub fn half(kind: &str, order: u32) -> Event {
    event(kind, &format!("{kind}-{order}"), json!({ "order": order, "customer": 1 }))
}

pub fn started(world: &World) -> Vec<Vec<String>> {
    world.sent.iter().map(event_ids).collect()
}

pub fn aside(world: &mut World, kind: AsideKind) -> Vec<SetAside> {
    world.node().store.read(|reader| reader.set_aside_page(Some(kind), &Default::default(), None, 100)).unwrap().items
}

pub fn fates(world: &mut World, id: &str) -> Vec<Fate> {
    world
        .node()
        .store
        .read(|reader| reader.trace(id, Some("/test")))
        .unwrap()
        .0
        .iter()
        .map(|entry| entry.fate)
        .collect()
}

fn a_join_keeps_its_keys_apart_across_a_restart(mut world: World) {
    world.start("10:00:00");
    world.apply(join("order", json!({})));
    [half("paid", 1), half("paid", 2), half("shipped", 2)].into_iter().for_each(|event| world.publish(&[event]));
    world.start("10:00:10");
    let waiting =
        world.node().store.read(|reader| reader.waiting_page(None, &Default::default(), None, 10)).unwrap().items;
    assert_eq!((waiting.len(), waiting[0].event.id()), (1, "paid-1"));
    assert!(waiting[0].awaiting.as_ref().unwrap().waits_for[0].contains("shipped"));
    world.publish(&[half("shipped", 1), half("paid", 1)]);
    assert_eq!(started(&world), [["paid-2", "shipped-2"], ["paid-1", "shipped-1"]]);
    assert_eq!(fates(&mut world, "paid-1"), [Fate::Waiting, Fate::Duplicate, Fate::Started]);
}

fn a_duplicate_starts_nothing_until_the_window_has_passed(mut world: World) {
    world.start("10:00:00");
    world.apply(on_one("each", json!({ "type": "paid" }), json!({})));
    world.publish(&[half("paid", 1), half("paid", 1), event("paid", "paid-1", json!("other data")), half("other", 1)]);
    world.start("2027-03-02T09:59:00Z");
    world.prune();
    world.publish(&[half("paid", 1)]);
    assert_eq!((world.sent.len(), aside(&mut world, AsideKind::Unmatched).len()), (2, 1));
    world.until("2027-03-03T10:01:00Z");
    (0..2).for_each(|_| (world.pass(Duration::from_secs(10)), world.prune()).1);
    assert_eq!(world.database.count("journal"), 0);
    world.publish(&[half("paid", 1)]);
    assert_eq!(world.sent.len(), 3);
}

fn too_many_keys_shorten_the_window(mut world: World) {
    world.configure = |settings| settings.most_duplicate_keys = 3;
    world.start("10:00:00");
    world.apply(on_one("each", json!({ "type": "paid" }), json!({})));
    for order in 0..5 {
        world.pass(Duration::from_secs(10));
        world.publish(&[half("paid", order)]);
        world.prune();
    }
    assert_eq!(world.node().correlator.status().duplicate_window, Duration::from_secs(29));
    world.publish(&[half("paid", 2), half("paid", 1)]);
    assert_eq!(started(&world)[5..], [["paid-1"]]);
}

fn an_expired_event_is_recorded_and_can_be_replayed_once(mut world: World) {
    world.start("10:00:00");
    world.apply(join("order", json!({ "events": { "expire": "PT1H" } })));
    world.publish(&[half("paid", 1), event("paid", "keyless", json!({}))]);
    world.start("11:00:00");
    world.publish(&[half("shipped", 1)]);
    assert_eq!((world.sent.len(), aside(&mut world, AsideKind::Refused).len()), (0, 1));
    let id = aside(&mut world, AsideKind::Expired)[0].id;
    world.change(|scheduler| scheduler.replay_event("test", id, None)).unwrap();
    assert!(world.change(|scheduler| scheduler.replay_event("test", id, None)).is_err());
    assert_eq!(started(&world), [["paid-1", "shipped-1"]]);
}

pub fn replay_all(world: &mut World, kind: AsideKind) {
    for record in aside(world, kind).into_iter().rev().filter(|record| record.replayed_at.is_none()) {
        world.change(|scheduler| scheduler.replay_event("test", record.id, None)).unwrap();
    }
}

/// Lets the duplicate window pass, and the journal with it.
pub fn outlast_the_window(world: &mut World) {
    world.pass(Duration::from_hours(25));
    (0..2).for_each(|_| (world.pass(Duration::from_secs(10)), world.prune()).1);
    assert_eq!(world.database.count("journal"), 0);
}

fn a_refused_event_runs_once_however_often_it_is_sent_and_replayed(mut world: World) {
    let keyed_by = |key| document("each", json!({ "on": { "one": side("paid", key) } }), json!({}));
    world.start("10:00:00");
    world.apply(keyed_by("order"));
    world.publish(&[half("paid", 1)]);
    world.apply(keyed_by("missing"));
    (0..2).for_each(|_| world.publish(&[half("paid", 1), half("paid", 2), half("paid", 3)]));
    replay_all(&mut world, AsideKind::Refused);
    assert_eq!(aside(&mut world, AsideKind::Refused).len(), 12);

    world.apply(keyed_by("order"));
    world.publish(&[half("paid", 2)]);
    replay_all(&mut world, AsideKind::Refused);
    world.start("10:01:00");
    world.publish(&[half("paid", 3)]);
    assert_eq!(started(&world), [["paid-1"], ["paid-2"], ["paid-3"]]);
}

fn an_expired_event_that_was_sent_again_and_ran_is_not_replayed(mut world: World) {
    world.start("10:00:00");
    world.apply(join("order", json!({ "events": { "expire": "PT1H" } })));
    world.publish(&[half("paid", 1), half("paid", 2)]);
    outlast_the_window(&mut world);
    world.publish(&[half("paid", 1), half("shipped", 1)]);
    replay_all(&mut world, AsideKind::Expired);
    world.start("2027-03-02T11:10:00Z");
    world.publish(&[half("paid", 2)]);
    assert_eq!(fates(&mut world, "paid-1"), [Fate::Started, Fate::Duplicate]);
    assert_eq!(fates(&mut world, "paid-2"), [Fate::Waiting, Fate::Duplicate]);
}

fn an_event_can_be_traced_for_as_long_as_it_waits(mut world: World) {
    world.start("10:00:00");
    world.apply(join("order", json!({})));
    world.publish(&[half("paid", 1), half("paid", 2)]);
    assert_eq!(fates(&mut world, "paid-1"), [Fate::Waiting]);
    outlast_the_window(&mut world);
    // As format 1 stored it.
    world.database.sql("UPDATE waiting SET id_hash = NULL WHERE event LIKE '%paid-2%'");
    for id in ["paid-1", "paid-2"] {
        let (trace, _) = world.node().store.read(|reader| reader.trace(id, None)).unwrap();
        assert_eq!(Vec::from_iter(trace.iter().map(|entry| entry.waiting.as_ref().unwrap().event.id())), [id]);
    }
    assert!(world.node().store.read(|reader| reader.trace("paid-1", Some("/other"))).unwrap().0.is_empty());
}

fn a_changed_trigger_matches_waiting_events_again(mut world: World) {
    world.start("10:00:00");
    world.apply(join("order", json!({})));
    world.publish(&[half("paid", 1), half("paid", 2), event("paid", "no-customer", json!({ "order": 3 }))]);
    world.apply(join("order", json!({ "timeout": "PT1H" })));
    assert_eq!(world.node().correlator.status().waiting, 3);
    world.apply(join("customer", json!({})));
    world.publish(&[half("paid", 1), half("shipped", 7), half("shipped", 8), half("shipped", 9)]);
    assert_eq!((world.sent.len(), world.node().correlator.status().waiting), (2, 1));
    assert_eq!(aside(&mut world, AsideKind::Refused).len(), 1);
}

fn an_event_matched_under_old_filters_is_matched_again(mut world: World) {
    world.start("10:00:00");
    let stale = world.node().batch(&[half("paid", 1)]);
    world.apply(on_one("each", json!({ "type": "paid" }), json!({})));
    world.intake(stale);
    assert_eq!(started(&world), [["paid-1"]]);
}

fn a_pause_can_skip_events_and_delete_drops_what_waits(mut world: World) {
    world.start("10:00:00");
    world.apply(join("order", json!({ "events": { "whilePaused": "skip" } })));
    world.publish(&[half("paid", 1), half("paid", 2)]);
    world.set_paused("test.join", true);
    world.publish(&[half("shipped", 1)]);
    world.set_paused("test.join", false);
    world.publish(&[half("shipped", 2)]);
    assert_eq!(
        (started(&world), fates(&mut world, "shipped-1")),
        (vec![vec!["paid-2".to_owned(), "shipped-2".into()]], vec![Fate::Skipped])
    );
    world.change(|scheduler| scheduler.delete("test", "test.join")).unwrap();
    assert_eq!((world.database.count("waiting"), world.node().correlator.status().waiting), (0, 0));
}

fn debounce_and_batch_survive_a_restart(mut world: World) {
    world.start("10:00:00");
    world.apply(on_one("calm", json!({ "type": "paid" }), json!({ "events": { "debounce": "PT10S" } })));
    world.apply(on_one(
        "bulk",
        json!({ "type": "shipped" }),
        json!({ "events": { "batch": { "size": 3, "wait": "PT1M" } } }),
    ));
    world.publish(&[half("paid", 1), half("shipped", 1), half("shipped", 2)]);
    world.start("10:00:05");
    world.publish(&[half("paid", 2), half("shipped", 3), half("shipped", 4)]);
    for (time, runs) in [("10:00:14", 1), ("10:00:15", 2), ("10:01:04", 2), ("10:01:05", 3)] {
        world.until(time);
        assert_eq!(world.sent.len(), runs, "at {time}");
    }
    assert_eq!(started(&world), [&["shipped-1", "shipped-2", "shipped-3"][..], &["paid-2"], &["shipped-4"]]);
}

fn past_the_limit_the_oldest_waiting_events_are_set_aside(mut world: World) {
    world.configure = |settings| settings.most_waiting = 3;
    world.start("10:00:00");
    world.apply(join("customer", json!({})));
    for order in 0..5 {
        world.pass(Duration::from_secs(1));
        world.publish(&[half("paid", order)]);
    }
    world.publish(&[half("shipped", 9)]);
    assert_eq!((started(&world)[0][0].as_str(), aside(&mut world, AsideKind::Refused).len()), ("paid-2", 2));
}

fn one_run_starts_another_but_never_itself(mut world: World) {
    world.start("10:00:30");
    let after =
        |name, subject| on_one(name, json!({ "type": "downbeat.run.succeeded", "subject": subject }), json!({}));
    let everything = document("everything", json!({ "on": { "any": [] } }), json!({}));
    world.apply(json!([
        cron("a", "0 1 10 * * *", json!({})),
        after("b", "a|test\\.c"),
        after("c", "test.b"),
        everything
    ]));
    world.until("10:05:00");
    assert_eq!(world.sent.len(), 3);
    assert!(aside(&mut world, AsideKind::Refused)[0].reason.contains("loop"));
    world.apply(on_one("alert", json!({ "type": "downbeat.run.missed" }), json!({})));
    world.start("2027-03-02T12:00:00Z");
    let alert: Value = serde_json::from_str(world.sent[3].events.as_deref().unwrap()).unwrap();
    assert_eq!(
        (&alert[0]["data"]["schedule"], &alert[0]["data"]["reason"]),
        (&json!("a"), &json!("1 slot came due during downtime"))
    );
}

fn event_runs_obey_overlap(mut world: World) {
    world.start("10:00:00");
    world.succeeding = false;
    world.apply(on_one("serial", json!({ "type": "paid" }), json!({ "overlap": "bufferAll" })));
    world.publish(&[half("paid", 1), half("paid", 2), half("paid", 3)]);
    world.end(0, RunState::Succeeded);
    assert_eq!(started(&world), [["paid-1"], ["paid-2"]]);
}

pub fn position(next: i64, epoch: Option<i32>) -> Position {
    Position { topic: "events".into(), partition: 2, next, epoch }
}

fn moving_to(position: Position) -> Batch {
    Batch { positions: vec![position], ..Batch::default() }
}

pub fn positions_after(world: &mut World, batches: impl IntoIterator<Item = Batch>) -> Vec<Position> {
    for batch in batches {
        world.node().intake(batch).unwrap();
    }
    world.node().store.read(|reader| reader.positions()).unwrap()
}

fn positions_only_move_forward(mut world: World) {
    world.start("10:00:00");
    let batches = [5, 9, 7].map(|next| moving_to(position(next, None)));
    assert_eq!(positions_after(&mut world, batches), [position(9, None)]);
    let batches = [(9, 1), (8, 2)].map(|(next, epoch)| moving_to(position(next, Some(epoch))));
    assert_eq!(positions_after(&mut world, batches), [position(9, Some(1))]);
}

fn a_stale_consumer_neither_undoes_nor_repeats_a_gap(mut world: World) {
    world.start("10:00:00");
    let (from, to) = (position(9, Some(0)), position(4, Some(2)));
    let gap = Gap { origin: "events/2/4".into(), reason: "lost".into(), from: from.clone(), to: to.clone() };
    let rewind = || Batch { gaps: vec![gap.clone()], ..Batch::default() };

    assert_eq!(positions_after(&mut world, [moving_to(from), rewind(), moving_to(position(12, Some(0)))]), [to]);
    assert_eq!(positions_after(&mut world, [moving_to(position(9, Some(2))), rewind()]), [position(9, Some(2))]);
    assert_eq!(aside(&mut world, AsideKind::Gap).len(), 1);
}

fn the_first_node_to_begin_a_partition_decides_where(mut world: World) {
    world.start("10:00:00");
    let batches = [5, 9].map(|end| Batch { first_positions: vec![position(end, Some(0))], ..Batch::default() });
    assert_eq!(positions_after(&mut world, batches), [position(5, Some(0))]);
}

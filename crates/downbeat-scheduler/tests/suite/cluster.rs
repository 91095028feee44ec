//! Several nodes on one store are one scheduler.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use downbeat_core::run::RunState;
use downbeat_scheduler::Report;
use downbeat_store::Lease;
use serde_json::json;

use crate::inputs::{at, cron, document, event, side};
use crate::node::{LEASE, TestNode};
use crate::world::World;

on_both_stores!(
    shards_spread_evenly_and_as_few_as_possible_move,
    a_handover_is_not_downtime_but_a_death_is,
    a_handover_from_a_node_with_a_slow_clock_is_not_downtime,
    a_run_in_flight_is_left_to_its_old_holder_until_that_is_gone,
    a_thawed_node_doubles_nothing,
    a_backlog_of_large_events_leaves_the_inbox_a_part_at_a_time,
    a_run_reported_twice_in_one_group_is_not_forgotten,
    a_clock_that_is_ahead_starts_nothing_early,
    halves_and_copies_at_different_nodes_join_once,
    a_redelivery_after_a_change_of_key_is_still_a_duplicate,
    nodes_that_start_together_migrate_once,
    a_holder_that_falls_behind_stops_the_intake_until_it_catches_up,
    nodes_that_join_together_get_different_numbers,
);

fn cluster(world: &World, size: usize) -> Vec<TestNode> {
    world.database.set_time(at("10:00:00"));
    let mut nodes: Vec<_> = (0..size).map(|_| TestNode::start(&world.database, |_| {})).collect();
    settle_down(&mut nodes);
    nodes
}

fn settle_down(nodes: &mut [TestNode]) {
    (0..3).for_each(|_| nodes.iter_mut().for_each(TestNode::keep_lease));
    (0..2).for_each(|_| nodes.iter_mut().for_each(|node| node.work().unwrap()));
}

fn unfinished(nodes: &[TestNode]) -> usize {
    nodes.iter().map(|node| node.unfinished.len()).sum()
}

fn shards_spread_evenly_and_as_few_as_possible_move(world: World) {
    let mut nodes = cluster(&world, 3);
    let before: Vec<_> = nodes.iter().map(|node| node.share.keep.clone()).collect();
    let mut sizes: Vec<_> = before.iter().map(Vec::len).collect();
    sizes.sort();
    assert_eq!(sizes, [85, 85, 86]);
    nodes.push(TestNode::start(&world.database, |_| {}));
    settle_down(&mut nodes);
    assert!(nodes.iter().all(|node| node.share.keep.len() == 64));
    assert!(nodes.iter().zip(&before).all(|(node, before)| node.share.keep.iter().all(|shard| before.contains(shard))));
}

/// The node that takes over a job for every second, three seconds after a node with this skew has left.
fn successor(world: &World, skew: i64) -> Vec<TestNode> {
    let mut nodes = cluster(world, 1);
    nodes[0].apply(&cron("job", "* * * * * *", json!({})).to_string()).unwrap();
    nodes[0].skew.store(skew, SeqCst);
    nodes[0].lease.prepare_to_leave();
    nodes[0].keep_lease();
    world.database.set_time(at("10:00:03"));
    nodes[0] = TestNode::start(&world.database, |_| {});
    settle_down(&mut nodes);
    nodes
}

fn a_handover_is_not_downtime_but_a_death_is(world: World) {
    let mut nodes = successor(&world, 0);
    assert_eq!(unfinished(&nodes), 3);
    world.database.set_time(at("10:00:08"));
    nodes[0] = TestNode::start(&world.database, |_| {});
    settle_down(&mut nodes);
    assert_eq!(
        (unfinished(&nodes), world.database.count(&format!("runs WHERE state = {}", RunState::Missed as u8))),
        (4, 1)
    );
}

fn a_handover_from_a_node_with_a_slow_clock_is_not_downtime(world: World) {
    assert_eq!(unfinished(&successor(&world, -10_000)), 3);
}

fn a_run_in_flight_is_left_to_its_old_holder_until_that_is_gone(world: World) {
    let mut old = cluster(&world, 1).remove(0);
    old.apply(&cron("job", "0 0 0 1 1 *", json!({})).to_string()).unwrap();
    let in_flight = [old.scheduler.run_now("test", "job").unwrap().number];
    old.lease.prepare_to_leave();
    old.scheduler.release(&old.share.keep, &in_flight).unwrap();
    old.keep_lease();
    let mut heir = cluster(&world, 1).remove(0);
    assert_eq!(heir.scheduler.reclaim(&in_flight).unwrap(), in_flight);
    old.lease.leave().unwrap();
    assert!(heir.scheduler.reclaim(&in_flight).unwrap().is_empty());
    heir.absorb();
    assert_eq!(heir.unfinished[&in_flight[0]].run.sender(), None);
}

fn a_thawed_node_doubles_nothing(world: World) {
    let mut frozen = cluster(&world, 1).remove(0);
    frozen.apply(&cron("job", "* * * * * *", json!({ "catchup": "all" })).to_string()).unwrap();
    frozen.work().unwrap();
    world.database.set_time(at("10:00:01") + LEASE);
    let mut heir = [TestNode::start(&world.database, |_| {})];
    settle_down(&mut heir);
    world.database.set_time(at("10:00:02") + LEASE);
    frozen.work().unwrap();
    heir[0].work().unwrap();
    assert_eq!((frozen.unfinished.len(), heir[0].unfinished.len(), world.database.count("runs")), (0, 6, 6));
}

fn a_run_reported_twice_in_one_group_is_not_forgotten(world: World) {
    let mut node = cluster(&world, 1).remove(0);
    node.apply(&document("job", json!({ "every": "PT1H" }), json!({})).to_string()).unwrap();
    node.scheduler.run_now("test", "test.job").unwrap();
    node.absorb();
    let (number, mut update) = node.unfinished.pop_first().unwrap();
    update.run.start(node.now());
    let checkpoint = Report { continuing: true, ..Report::new(update.run.clone(), update.revision.clone()) };
    update.run.end(RunState::Failed, Some("it timed out"), node.now());
    node.scheduler.report(&[checkpoint, Report::new(update.run, update.revision)]).unwrap();
    node.absorb();
    assert_eq!(node.unfinished[&number].run.state, RunState::Running);
}

fn a_backlog_of_large_events_leaves_the_inbox_a_part_at_a_time(world: World) {
    let mut holder = cluster(&world, 1).remove(0);
    let trigger = json!({ "on": { "one": { "with": { "type": "scan" } } } });
    holder.apply(&document("each", trigger, json!({})).to_string()).unwrap();
    let mut newcomer = TestNode::start(&world.database, |_| {});
    for n in 0..20 {
        let batch = newcomer.batch(&[event("scan", &n.to_string(), json!("x".repeat(1_000_000)))]);
        newcomer.intake(batch).unwrap();
    }
    holder.correlator.check_inbox();
    let first_part = holder.decide().unwrap().unwrap();
    assert!(holder.commit(&first_part));
    assert!((1..20).contains(&world.database.count("inbox")));
    holder.work().unwrap();
    assert_eq!(world.database.count("runs"), 20);
}

fn a_clock_that_is_ahead_starts_nothing_early(world: World) {
    let mut nodes = cluster(&world, 1);
    nodes[0].skew.store(600_000, SeqCst);
    nodes[0].apply(&cron("job", "0 * * * * *", json!({})).to_string()).unwrap();
    settle_down(&mut nodes);
    assert_eq!(unfinished(&nodes), 0);
    assert_eq!(nodes[0].store.read(|reader| reader.cluster()).unwrap().nodes[0].skew_ms, 600_000);
    world.database.set_time(at("10:01:00"));
    nodes[0].work().unwrap();
    assert_eq!(
        nodes[0].unfinished.values().map(|update| update.run.scheduled_at).collect::<Vec<_>>(),
        [at("10:01:00")]
    );
}

fn halves_and_copies_at_different_nodes_join_once(world: World) {
    let mut nodes = cluster(&world, 3);
    nodes[0]
        .apply(
            &document("join", json!({ "on": { "all": [side("paid", "n"), side("shipped", "n")] } }), json!({}))
                .to_string(),
        )
        .unwrap();
    std::thread::scope(|threads| {
        for (node, kind) in nodes.iter_mut().zip(["paid", "shipped", "paid"]) {
            threads.spawn(move || {
                for n in 0..40 {
                    let batch = node.batch(&[event(kind, &format!("{kind}{n}"), json!({ "n": n }))]);
                    node.intake(batch).unwrap();
                    node.work().unwrap();
                }
            });
        }
    });
    settle_down(&mut nodes);
    assert_eq!((unfinished(&nodes), world.database.count("waiting"), world.database.count("inbox")), (40, 0, 0));
    assert!(nodes.iter().all(|node| !node.unfinished.is_empty()));
}

fn a_redelivery_after_a_change_of_key_is_still_a_duplicate(world: World) {
    let mut nodes = cluster(&world, 3);
    let events: Vec<_> = (0..30).map(|n| event("paid", &n.to_string(), json!({}))).collect();
    for overlap in ["allow", "bufferAll"] {
        nodes[0]
            .apply(
                &document(
                    "each",
                    json!({ "on": { "one": { "with": { "type": "paid" } } } }),
                    json!({ "overlap": overlap }),
                )
                .to_string(),
            )
            .unwrap();
        let batch = nodes[1].batch(&events);
        nodes[1].intake(batch).unwrap();
        settle_down(&mut nodes);
        world.database.set_time(world.database.now() + Duration::from_secs(1));
    }
    assert_eq!(world.database.count("runs"), 30);
}

fn nodes_that_start_together_migrate_once(world: World) {
    let (location, clock) = (&world.database.location, world.database.clock());
    let open = || downbeat_store::Store::open(location, None, clock.clone()).map(|store| store.id().to_owned());
    let results: Vec<_> =
        std::thread::scope(|threads| [(); 4].map(|()| threads.spawn(open)).map(|thread| thread.join().unwrap()).into());
    // On a file, the nodes that find it in use are refused.
    let ids: Vec<&String> = results.iter().filter_map(|result| result.as_ref().ok()).collect();
    assert!(ids.len() == 4 || (!ids.is_empty() && !location.starts_with("postgres")), "{results:?}");
    assert!(ids.iter().all(|id| *id == ids[0]));
    assert_eq!(world.database.sql("SELECT count(*) - max(version) FROM downbeat_schema"), [0]);
    assert_eq!(world.database.count("shards"), 256);
}

fn nodes_that_join_together_get_different_numbers(world: World) {
    let store = world.database.open();
    // With only four numbers free, nodes that choose at once are likely to choose alike.
    world.database.sql("INSERT INTO nodes SELECT shard + 1, shard, '', '', 0, 0, 0, 0, 0 FROM shards WHERE shard >= 4");
    for _ in 0..5 {
        let join = || Lease::join(&store, "test", LEASE * 10).unwrap();
        let mut leases =
            std::thread::scope(|threads| [(); 4].map(|()| threads.spawn(join)).map(|thread| thread.join().unwrap()));
        leases.sort_by_key(Lease::number);
        assert_eq!(leases.each_ref().map(Lease::number), [0, 1, 2, 3]);
        leases.iter_mut().for_each(|lease| lease.leave().unwrap());
    }
}

fn a_holder_that_falls_behind_stops_the_intake_until_it_catches_up(world: World) {
    world.database.set_time(at("10:00:00"));
    let mut nodes = [(); 2].map(|()| TestNode::start(&world.database, |settings| settings.most_queued = 20));
    let each = document("each", json!({ "on": { "one": { "with": { "type": "paid" } } } }), json!({}));
    nodes[0].apply(&each.to_string()).unwrap();
    settle_down(&mut nodes);
    let batch = nodes[0].batch(&(0..100).map(|n| event("paid", &n.to_string(), json!({}))).collect::<Vec<_>>());
    nodes[0].intake(batch).unwrap();
    nodes[0].work().unwrap();
    assert!(nodes[0].correlator.status().inbox_is_full);
    nodes[1].work().unwrap();
    world.database.set_time(at("10:00:01"));
    nodes[0].work().unwrap();
    assert_eq!((nodes[0].correlator.status().inbox_is_full, unfinished(&nodes)), (false, 100));
}

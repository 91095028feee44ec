//! A node's subscriptions follow every change, however their levels come to be merged.

use std::collections::{BTreeMap, BTreeSet};

use rand::prelude::*;
use serde_json::{Value, json};

use crate::events::{half, on_one};
use crate::node::TestNode;
use crate::world::World;

on_both_stores!(they_stay_right_through_saves_pauses_and_deletes);

const NAMES: usize = 300;
const KINDS: [&str; 3] = ["paid", "shipped", "returned"];

/// For each schedule, the type that it listens for and whether it is paused.
type Model = BTreeMap<String, (&'static str, bool)>;

fn assert_follows(node: &mut TestNode, model: &Model) {
    // The correlator catches up before it decides on a batch.
    node.intake(Default::default()).unwrap();
    let (subscriptions, mut found) = (node.subscriptions.current(), Vec::new());
    for kind in KINDS {
        let prepared = subscriptions.prepare(half(kind, 1));
        found.extend(
            prepared.schedules().map(|it| (it.schedule.name.to_string(), (kind, subscriptions.is_paused(it.key)))),
        );
    }
    found.sort();
    assert_eq!(found, Vec::from_iter(model.clone()));
}

fn they_stay_right_through_saves_pauses_and_deletes(mut world: World) {
    world.start("10:00:00");
    let (mut random, mut model) = (StdRng::seed_from_u64(1), Model::new());
    let mut other = TestNode::start(&world.database, |_| {});
    for step in 0..400 {
        let (node, existing) = (world.node(), model.keys().choose(&mut random).cloned());
        match (random.random_range(0..10), existing) {
            (0..3, Some(name)) => {
                node.scheduler.delete("test", &name).unwrap();
                model.remove(&name);
            }
            (3..6, Some(name)) => {
                let paused = &mut model.get_mut(&name).unwrap().1;
                *paused = !*paused;
                node.scheduler.set_paused("test", &[name], *paused, None).unwrap().remove(0).unwrap();
            }
            _ => {
                let count = if random.random_bool(0.05) { 100 } else { 1 };
                let numbers: BTreeSet<_> = (0..count).map(|_| random.random_range(0..NAMES)).collect();
                let definitions = numbers.into_iter().map(|n| {
                    let kind = *KINDS.choose(&mut random).unwrap();
                    model.entry(format!("test.s{n}")).or_default().0 = kind;
                    on_one(&format!("s{n}"), json!({ "type": kind }), json!({}))
                });
                node.apply(&Value::from_iter(definitions).to_string()).unwrap();
            }
        }
        assert_follows(node, &model);
        // This one takes many changes at once.
        if step % 37 == 0 {
            assert_follows(&mut other, &model);
        }
    }
    world.start("10:00:10");
    assert_follows(world.node(), &model);
}

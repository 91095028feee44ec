//! Work that is too large for one transaction is decided in one commit, and finished whatever happens next.

use std::ops::Range;

use downbeat_core::run::RunState;
use downbeat_scheduler::{ApplyOptions, LargeApply, MOST_SAVED, Save, SaveRequest};
use downbeat_store::tables::ROWS_PER_PAGE;
use serde_json::{Value, json};

use crate::events::{half, on_one};
use crate::inputs::cron;
use crate::world::World;

on_both_stores!(
    a_large_apply_cut_short_before_its_commit_changes_nothing,
    a_large_apply_cut_short_after_its_commit_is_finished_with_its_prune,
    an_abandoned_apply_is_finished_at_once_and_spares_a_later_save,
    a_large_apply_undoes_no_later_delete_or_rollback,
    a_delete_cancels_pending_runs_a_page_at_a_time_across_a_restart,
);

const OLD: Range<usize> = 0..10;
const NEW: Range<usize> = 5..MOST_SAVED + 50;
/// One takes the turn, and four store the pages: two of definitions, the prune, and an empty last one.
const STEPS_BEFORE_COMMIT: usize = 5;

fn the_set(members: Range<usize>, expression: &str) -> Save {
    let text = Value::from_iter(members.map(|n| cron(&format!("job{n}"), expression, json!({})))).to_string();
    let options = ApplyOptions { set: Some("all".into()), prune: true, ..ApplyOptions::default() };
    Save::Apply(downbeat_core::definition::read(&text).unwrap(), options)
}

/// Makes so many transactions of an apply that replaces the members [`OLD`] with [`NEW`].
fn begin_apply(world: &mut World, steps: usize) -> LargeApply {
    world.start("10:00:00");
    world.node().save(the_set(OLD, "0 0 12 * * *")).unwrap();
    world.until("10:00:01");
    let (node, request) = (world.node(), SaveRequest { actor: "test".into(), save: the_set(NEW, "0 0 13 * * *") });
    let Ok(mut apply) = node.store.read(|reader| LargeApply::new(reader.sql(), request)).unwrap() else {
        panic!("one transaction took it")
    };
    for _ in 0..steps {
        node.store.read(|reader| apply.prepare(reader.sql())).unwrap();
        node.scheduler.continue_apply(&mut apply).unwrap();
    }
    apply
}

/// The apply has left nothing behind, and so many schedules are armed for each of these times.
fn assert_armed(world: &mut World, expected: &[(&str, usize)]) {
    let wakes = &world.node().wakes;
    let armed_for = |time| wakes.values().filter(|&&wake| wake == crate::inputs::at(time)).count();
    assert_eq!(Vec::from_iter(expected.iter().map(|&(time, _)| (time, armed_for(time)))), expected);
    let total = expected.iter().map(|&(_, count)| count as i64).sum();
    assert_eq!(["names", "jobs", "apply_pages"].map(|table| world.database.count(table)), [total, 0, 0]);
}

fn a_large_apply_cut_short_before_its_commit_changes_nothing(mut world: World) {
    begin_apply(&mut world, STEPS_BEFORE_COMMIT);
    assert!(world.node().scheduler.is_applying().unwrap());
    world.start("10:01:00");
    assert_armed(&mut world, &[("12:00:00", OLD.len())]);
}

fn a_large_apply_cut_short_after_its_commit_is_finished_with_its_prune(mut world: World) {
    begin_apply(&mut world, STEPS_BEFORE_COMMIT + 1);
    assert_eq!(world.database.count("names"), OLD.len() as i64);
    world.start("10:01:00");
    assert_armed(&mut world, &[("13:00:00", NEW.len())]);
}

fn an_abandoned_apply_is_finished_at_once_and_spares_a_later_save(mut world: World) {
    let job = begin_apply(&mut world, STEPS_BEFORE_COMMIT + 2).job().unwrap();
    world.until("10:00:02");
    for name in [OLD.start, NEW.end - 1].map(|n| format!("job{n}")) {
        world.apply(cron(&name, "0 0 14 * * *", json!({})));
    }
    assert!(world.node().scheduler.is_applying().unwrap());
    world.change(|scheduler| scheduler.abandon_apply(job)).unwrap();
    assert_armed(&mut world, &[("13:00:00", NEW.len() - 1), ("14:00:00", 2)]);
}

fn a_large_apply_undoes_no_later_delete_or_rollback(mut world: World) {
    let job = begin_apply(&mut world, STEPS_BEFORE_COMMIT + 1).job().unwrap();
    // The apply would prune the first of these, and change the second.
    for name in [OLD.start, OLD.end - 1].map(|n| format!("job{n}")) {
        world.apply(cron(&name, "0 0 12 * * *", json!({})));
    }
    world.node().scheduler.delete("test", &format!("job{}", NEW.start)).unwrap();
    world.change(|scheduler| scheduler.abandon_apply(job)).unwrap();
    assert_armed(&mut world, &[("12:00:00", 2), ("13:00:00", NEW.len() - 2)]);
}

fn a_delete_cancels_pending_runs_a_page_at_a_time_across_a_restart(mut world: World) {
    const RUNS: usize = 2 * ROWS_PER_PAGE + 100;
    let count = |world: &World, state: RunState| world.database.count(&format!("runs WHERE state = {}", state as u8));
    world.start("10:00:00");
    world.apply(on_one("each", json!({ "type": "paid" }), json!({})));
    let node = world.node();
    node.intake(node.batch(&Vec::from_iter((0..RUNS as u32).map(|order| half("paid", order))))).unwrap();
    assert!(node.scheduler.delete("test", "test.each").unwrap().is_some());
    assert_eq!((world.database.count("names"), count(&world, RunState::Cancelled)), (0, ROWS_PER_PAGE as i64));
    assert!(world.node().scheduler.continue_job().unwrap());
    assert_eq!(count(&world, RunState::Pending), 100);
    world.start("10:00:10");
    assert_eq!((count(&world, RunState::Cancelled), world.database.count("jobs")), (RUNS as i64, 0));
    assert!(world.sent.is_empty() && world.node().unfinished.is_empty());
}

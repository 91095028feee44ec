//! Overlap, `after`, run now, backfill, retries, callbacks and the rest of what operators set.

use std::time::Duration;

use downbeat_core::run::RunState::{self, *};
use downbeat_core::run::{Cause, Run};
use downbeat_scheduler::{Completion, Report};
use downbeat_store::Refusal;
use serde_json::{Value, json};

use crate::inputs::{at, cron, document};
use crate::world::{World, times};

on_both_stores!(
    overlap_allow,
    overlap_skip,
    overlap_buffer_one,
    overlap_buffer_all,
    overlap_replace,
    replace_waits_until_conductor_has_been_told,
    a_new_overlap_policy_counts_the_runs_under_way,
    after_runs_at_once_and_then_after_each_ending_of_its_own,
    an_after_expression_reads_the_output_and_keeps_its_last_delay,
    run_now_works_while_paused_and_obeys_overlap,
    backfill_leaves_out_what_ran_and_can_be_cancelled,
    a_takeover_runs_each_slot_after_the_last_one_elsewhere,
    repeated_failures_pause_the_schedule,
    a_one_off_runs_once_and_a_manual_schedule_never,
    a_callback_may_beat_the_reply_and_the_first_ending_wins,
    a_run_is_retried_once_as_a_new_run,
    a_full_backlog_skips_slots_and_says_so,
    a_target_that_is_down_for_an_hour_loses_nothing,
);

/// Three slots come due while the first run goes on, and then it ends.
fn overlapping(world: &mut World, policy: &str) -> Vec<RunState> {
    world.start("10:00:30");
    world.succeeding = false;
    world.apply(document("job", json!({ "cron": "* * * * *" }), json!({ "overlap": policy })));
    world.until("10:03:10");
    world.start("10:03:20");
    if policy != "replace" {
        world.end(0, Succeeded);
    }
    world.states()
}

fn overlap_allow(mut world: World) {
    assert_eq!(overlapping(&mut world, "allow"), [Succeeded, Running, Running]);
}

fn overlap_skip(mut world: World) {
    assert_eq!(overlapping(&mut world, "skip"), [Succeeded, Skipped, Skipped]);
    assert!(world.runs()[1].reason.as_ref().unwrap().contains(&world.sent[0].id.to_string()));
    world.until("10:04:00");
    assert_eq!(world.sent_slots(), times(&["10:01:00", "10:04:00"]));
}

fn overlap_buffer_one(mut world: World) {
    assert_eq!(overlapping(&mut world, "bufferOne"), [Succeeded, Running, Skipped]);
}

fn overlap_buffer_all(mut world: World) {
    assert_eq!(overlapping(&mut world, "bufferAll"), [Succeeded, Running, Pending]);
    world.end(1, Failed);
    assert_eq!(world.sent_slots(), times(&["10:01:00", "10:02:00", "10:03:00"]));
}

fn overlap_replace(mut world: World) {
    assert_eq!(overlapping(&mut world, "replace"), [Cancelled, Cancelled, Running]);
}

fn replace_waits_until_conductor_has_been_told(mut world: World) {
    world.configure = |settings| settings.has_conductor = true;
    world.start("10:00:30");
    world.succeeding = false;
    world.apply(cron("job", "0 * * * * *", json!({ "overlap": "replace" })));
    world.until("10:03:10");
    assert_eq!(world.states(), [Running, Cancelled, Pending]);
    assert!(world.node().unfinished.values().all(|update| update.run.stop.is_some()));
    world.end(0, Cancelled);
    assert_eq!(world.sent_slots(), times(&["10:01:00", "10:03:00"]));
}

fn a_new_overlap_policy_counts_the_runs_under_way(mut world: World) {
    world.start("10:00:30");
    world.succeeding = false;
    let with = |policy| cron("job", "0 * * * * *", json!({ "overlap": policy }));
    world.apply(with("allow"));
    world.until("10:01:30");
    world.apply(with("bufferAll"));
    world.until("10:04:30");
    assert_eq!(world.sent.len(), 1);
    world.end(0, Succeeded);
    assert_eq!(world.sent.len(), 2);
    world.apply(with("allow"));
    assert_eq!(world.sent.len(), 4);
}

fn after_runs_at_once_and_then_after_each_ending_of_its_own(mut world: World) {
    world.start("10:00:00");
    world.succeeding = false;
    world.apply(document("job", json!({ "after": { "seconds": 30 } }), json!({})));
    world.change(|scheduler| scheduler.run_now("test", "test.job")).unwrap();
    world.end(1, Succeeded);
    world.until("10:05:00");
    world.end(0, Failed);
    world.until("10:06:00");
    let id = world.sent[2].id;
    world.change(|scheduler| scheduler.cancel("test", &[id])).unwrap().remove(0).unwrap();
    world.start("11:00:00");
    assert_eq!(world.sent_slots(), times(&["10:00:00", "10:00:00", "10:05:30", "10:06:30"]));
}

fn an_after_expression_reads_the_output_and_keeps_its_last_delay(mut world: World) {
    world.start("10:00:00");
    world.succeeding = false;
    world.apply(document("job", json!({ "after": "${ .wait }" }), json!({})));
    world.end_with(0, Succeeded, "{}");
    assert!(world.schedule("test.job").current.state.details.paused_reason.unwrap().contains("no delay"));
    world.set_paused("test.job", false);
    world.end_with(1, Succeeded, r#"{"wait": "PT2M"}"#);
    world.until("10:03:00");
    world.end_with(2, Succeeded, r#"{"wait": "soon"}"#);
    world.until("10:09:00");
    assert_eq!(world.sent_slots(), times(&["10:00:00", "10:00:00", "10:02:00", "10:05:00"]));
}

fn run_now_works_while_paused_and_obeys_overlap(mut world: World) {
    world.start("10:00:00");
    world.succeeding = false;
    world.apply(cron("job", "@daily", json!({ "overlap": "skip" })));
    world.set_paused("job", true);
    for _ in 0..2 {
        world.change(|scheduler| scheduler.run_now("test", "job")).unwrap();
    }
    assert_eq!(world.states(), [Running, Skipped]);
    assert!(matches!(world.change(|scheduler| scheduler.run_now("test", "nobody")), Err(Refusal::NotFound(_))));
}

fn backfill_leaves_out_what_ran_and_can_be_cancelled(mut world: World) {
    world.start("10:01:30");
    world.apply(cron("job", "0 * * * * *", json!({})));
    world.until("10:03:30");
    let backfill = |world: &mut World, from, rerun| {
        world.change(|scheduler| scheduler.backfill("test", "job", at(from), at("23:00:00"), rerun)).unwrap()
    };
    assert_eq!(backfill(&mut world, "10:00:00", false).total, 2);
    assert_eq!(backfill(&mut world, "10:00:00", false).total, 0);
    assert_eq!(backfill(&mut world, "10:03:00", true).total, 1);
    assert_eq!(world.sent_slots(), times(&["10:02:00", "10:03:00", "10:00:00", "10:01:00", "10:03:00"]));
    world.succeeding = false;
    let long = backfill(&mut world, "00:00:00", false);
    assert_eq!(long.total, 600);
    assert!(
        world.change(|scheduler| scheduler.backfill("test", "job", at("09:00:00"), at("09:30:00"), false)).is_err()
    );
    world.change(|scheduler| scheduler.cancel_replay("test", "job", long.id)).unwrap();
    let sent = world.sent.len();
    world.end(sent - 1, Succeeded);
    assert!(sent < 200 && world.sent.len() == sent);
}

fn a_takeover_runs_each_slot_after_the_last_one_elsewhere(mut world: World) {
    world.start("10:02:59.5");
    for (name, last_slot) in [("behind", "10:00:00"), ("ahead", "10:03:00")] {
        let mut paused = cron(name, "0 * * * * *", json!({}));
        paused["paused"] = true.into();
        world.apply(paused);
        world.change(|scheduler| scheduler.resume("test", name, Some(at(last_slot)), false)).unwrap();
    }
    world.until("10:04:30");
    assert_eq!(world.sent_slots(), times(&["10:01:00", "10:02:00", "10:03:00", "10:04:00", "10:04:00"]));
}

fn repeated_failures_pause_the_schedule(mut world: World) {
    world.start("10:00:30");
    world.succeeding = false;
    world.apply(cron("job", "0 * * * * *", json!({ "pauseAfterFailures": 2 })));
    for (index, state) in [Failed, Succeeded, Failed, Failed].into_iter().enumerate() {
        assert!(!world.schedule("job").current.state.paused);
        world.pass(Duration::from_secs(60));
        world.end(index, state);
    }
    world.until("10:10:00");
    assert_eq!(world.sent.len(), 4);
    assert!(world.schedule("job").current.state.details.paused_reason.unwrap().contains("2 failed runs in a row"));
}

fn a_one_off_runs_once_and_a_manual_schedule_never(mut world: World) {
    world.start("10:00:00");
    let with = |name, schedule: Value| cron(name, "* * * * * *", json!({ "schedule": schedule }));
    world.apply(json!([with("once", json!({ "at": at("10:30:00") })), with("by-hand", json!({ "manual": true }))]));
    let past = world.node().apply(&with("past", json!({ "at": at("09:00:00") })).to_string()).unwrap();
    assert!(past[0].warnings.iter().any(|warning| warning.cause.contains("no slot in the future")));
    world.until("11:00:00");
    world.start("12:00:00");
    assert_eq!(
        world.runs().iter().map(|run| (run.cause, run.scheduled_at)).collect::<Vec<_>>(),
        [(Cause::At, at("09:00:00")), (Cause::At, at("10:30:00"))]
    );
    assert_eq!(world.states(), [RunState::Missed, RunState::Succeeded]);
}

fn a_callback_may_beat_the_reply_and_the_first_ending_wins(mut world: World) {
    world.start("10:00:00");
    world.apply(cron(
        "job",
        "@daily",
        json!({ "target": { "http": { "url": "http://127.0.0.1:9/", "completion": "callback" } } }),
    ));
    let node = world.node();
    let id = node.scheduler.run_now("test", "job").unwrap();
    let mut in_flight = node.scheduler.take_effects().updates.remove(0);
    let said = |succeeded| Completion { id, succeeded, reason: None, output: None, delay: None };
    let results = node.scheduler.complete(&[said(false), said(false), said(true)]).unwrap();
    assert!(matches!(results[..], [Ok(_), Ok(_), Err(Refusal::Conflict(_))]));
    in_flight.run.start(at("10:00:00"));
    node.scheduler.report(&[Report::new(in_flight.run, in_flight.revision)]).unwrap();
    assert_eq!(world.states(), [Failed]);
}

fn a_run_is_retried_once_as_a_new_run(mut world: World) {
    world.start("10:00:30");
    world.succeeding = false;
    world.apply(cron("job", "0 1 10 * * *", json!({})));
    world.until("10:30:00");
    let id = world.sent[0].id;
    let retry = |world: &mut World| world.change(|scheduler| scheduler.retry("test", &[id])?.remove(0));
    assert!(matches!(retry(&mut world), Err(Refusal::Conflict(_))));
    world.end(0, Failed);
    let new = retry(&mut world).unwrap();
    assert!(matches!(retry(&mut world), Err(Refusal::Conflict(_))));
    assert_eq!(
        (world.sent[1].id, world.sent[1].cause, world.sent[1].scheduled_at),
        (new, Cause::Retry, at("10:01:00"))
    );
}

fn a_full_backlog_skips_slots_and_says_so(mut world: World) {
    world.configure = |settings| settings.is_full = std::sync::Arc::new(|schedule| &*schedule.name == "stuck");
    world.start("10:00:30");
    world.apply(json!([cron("stuck", "0 * * * * *", json!({})), cron("well", "0 * * * * *", json!({}))]));
    world.until("10:01:30");
    assert_eq!(world.sent.len(), 1);
    assert_eq!(world.runs_in(Skipped)[0].reason.as_deref(), Some("the target's backlog is full"));
}

fn a_target_that_is_down_for_an_hour_loses_nothing(mut world: World) {
    world.start("10:00:00");
    world.apply(json!([
        cron("patient", "@daily", json!({})),
        cron("brief", "@daily", json!({ "retry": { "maxAge": "PT10M" } }))
    ]));
    let node = world.node();
    for name in ["patient", "brief"] {
        node.scheduler.run_now("test", name).unwrap();
    }
    let mut attempts = Vec::new();
    node.absorb();
    while let Some(update) = world.node().unfinished.values().min_by_key(|update| update.run.due_at).cloned() {
        let (mut run, now): (Run, _) = (update.run.clone(), update.run.due_at.unwrap());
        let policies = &update.revision.schedule.policies;
        world.database.set_time(now);
        if now >= run.deadline(policies) {
            run.expire(policies, now);
        } else if now >= at("11:00:00") {
            run.end(Succeeded, None, now);
        } else {
            run.retry_later("could not connect", Duration::ZERO, policies, now);
            attempts.push(now);
        }
        world.node().unfinished.remove(&run.id.number);
        world.node().scheduler.report(&[Report::new(run, update.revision)]).unwrap();
        world.node().absorb();
    }
    let runs = world.runs();
    assert_eq!((runs[0].state, runs[1].state, runs[1].ended_at), (Succeeded, Failed, Some(at("10:10:00"))));
    assert!(runs[0].ended_at.unwrap() <= at("11:01:00") && attempts.len() < 110, "{} attempts", attempts.len());
    assert!(runs[1].reason.as_ref().unwrap().contains("could not connect"));
}

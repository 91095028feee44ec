//! Saving never runs the past and never drops the present.

use downbeat_core::definition::{ConductorForm, read};
use downbeat_core::run::RunState;
use downbeat_scheduler::{ApplyOptions, ChangeKind, Save};
use downbeat_store::Refusal;
use serde_json::{Value, json};

use crate::inputs::{at, cron, document};
use crate::world::{World, times};

on_both_stores!(
    a_changed_cron_counts_from_the_save,
    a_save_or_a_pause_just_after_a_slot_keeps_that_slot,
    paused_time_is_not_replayed,
    only_a_changed_interval_moves_the_anchor,
    applying_again_never_undoes_a_pause,
    conductors_save_sets_paused_as_sent_and_keeps_the_block,
    a_refused_request_and_a_dry_run_store_nothing,
    prune_removes_only_its_own_set,
    the_version_last_applied_is_scheduled,
    delete_cancels_pending_runs_and_a_new_schedule_starts_afresh,
    a_save_during_a_catchup_neither_drops_nor_changes_its_slots,
);

fn apply_to_set(world: &mut World, definitions: Value, set: &str, dry_run: bool) -> Vec<(String, ChangeKind)> {
    let parsed = read(&definitions.to_string()).unwrap();
    let changes = world
        .node()
        .save(Save::Apply(parsed, ApplyOptions { set: Some(set.into()), prune: true, dry_run, is_serving: false }))
        .unwrap();
    world.work();
    changes.into_iter().map(|change| (change.name, change.kind)).collect()
}

fn a_changed_cron_counts_from_the_save(mut world: World) {
    world.start("07:00:00");
    let both =
        |expression| json!([cron("off", expression, json!({})), cron("on", expression, json!({ "catchup": "all" }))]);
    world.apply(both("0 0 8 * * *"));
    world.until("12:00:00");
    world.apply(both("0 0 10 * * *"));
    world.until("2027-03-02T12:00:00Z");
    assert_eq!(world.sent_slots(), times(&["08:00:00", "08:00:00", "2027-03-02T10:00:00Z", "2027-03-02T10:00:00Z"]));
}

fn a_save_or_a_pause_just_after_a_slot_keeps_that_slot(mut world: World) {
    world.start("07:00:00");
    world.apply(cron("report", "0 0 8 * * *", json!({})));
    let first_revision = world.schedule("report").current.revision.id;
    world.jump("08:00:00.005");
    world.apply(cron("report", "0 0 10 * * *", json!({})));
    world.jump("10:00:00.005");
    world.set_paused("report", true);
    assert_eq!(world.sent_slots(), times(&["08:00:00", "10:00:00"]));
    assert_eq!(world.sent[0].revision, first_revision);
}

fn paused_time_is_not_replayed(mut world: World) {
    world.start("11:31:05");
    world.apply(cron("minutely", "0 * * * * *", json!({ "catchup": "all" })));
    world.until("11:31:10");
    world.set_paused("minutely", true);
    world.start("11:35:10");
    world.set_paused("minutely", false);
    world.set_paused("minutely", false);
    world.until("11:36:30");
    assert_eq!(world.runs().iter().map(|run| run.scheduled_at).collect::<Vec<_>>(), [at("11:36:00")]);
}

fn only_a_changed_interval_moves_the_anchor(mut world: World) {
    world.start("10:00:00");
    world.apply(document("job", json!({ "every": "PT1H" }), json!({})));
    world.until("10:20:00");
    assert_eq!(
        world.apply(document("job", json!({ "every": { "minutes": 60 } }), json!({ "grace": "PT5M" }))),
        ChangeKind::Updated
    );
    world.until("11:10:00");
    world.apply(document("job", json!({ "every": "PT30M" }), json!({})));
    world.until("12:15:00");
    assert_eq!(world.sent_slots(), times(&["11:00:00", "11:40:00", "12:10:00"]));
}

fn applying_again_never_undoes_a_pause(mut world: World) {
    world.start("10:00:00");
    let file = |expression, paused| {
        let mut schedule = cron("job", expression, json!({}));
        schedule["paused"] = Value::Bool(paused);
        schedule
    };
    world.apply(file("@daily", false));
    world.set_paused("job", true);
    assert_eq!(world.apply(file("@daily", false)), ChangeKind::Unchanged);
    world.apply(file("@hourly", false));
    assert_eq!(world.schedule("job").current.state.details.paused_reason.as_deref(), Some("testing"));
    world.apply(file("@hourly", true));
    world.apply(file("@hourly", false));
    assert!(!world.schedule("job").current.state.paused);
}

fn conductors_save_sets_paused_as_sent_and_keeps_the_block(mut world: World) {
    let upsert = |json: Value| Save::Upsert(Box::new(ConductorForm::parse(&json.to_string()).unwrap()));
    world.start("10:00:00");
    world.apply(cron("job", "@daily", json!({ "overlap": "skip" })));
    world.set_paused("job", true);
    world.node().save(upsert(cron("job", "@daily", Value::Null))).unwrap();
    let current = world.schedule("job").current;
    assert!(current.revision.schedule.is_exclusive() && !current.state.paused);
    world.node().save(upsert(cron("job", "@daily", json!({})))).unwrap();
    assert!(!world.schedule("job").current.revision.schedule.is_exclusive());
}

fn a_refused_request_and_a_dry_run_store_nothing(mut world: World) {
    world.start("10:00:00");
    let with_a_fault =
        json!([cron("good", "@daily", json!({})), cron("bad", "@daily", json!({ "exclude": ["nowhere"] }))]);
    let Err(Refusal::Invalid(faults)) = world.node().apply(&with_a_fault.to_string()) else { panic!("it was saved") };
    assert_eq!((faults[0].subject.as_deref(), &*faults[0].field), (Some("bad"), "downbeat.exclude"));
    assert_eq!(
        apply_to_set(&mut world, json!([cron("tried", "* * * * * *", json!({}))]), "a", true),
        [("tried".into(), ChangeKind::Created)]
    );
    world.until("10:00:05");
    assert_eq!(["names", "schedules", "revisions", "runs", "audit"].map(|table| world.database.count(table)), [0; 5]);
}

fn prune_removes_only_its_own_set(mut world: World) {
    world.start("10:00:00");
    let daily = |name| cron(name, "@daily", json!({}));
    world.apply(daily("loose"));
    apply_to_set(&mut world, json!([daily("other")]), "b", false);
    apply_to_set(&mut world, json!([daily("kept"), daily("dropped")]), "a", false);
    let changes = apply_to_set(&mut world, json!([daily("kept")]), "a", false);
    assert_eq!(changes, [("kept".into(), ChangeKind::Unchanged), ("dropped".into(), ChangeKind::Deleted)]);
    assert_eq!(world.node().store.read(|reader| reader.totals()).unwrap().schedules, 3);
    assert_eq!(world.node().wakes.len(), 3);
}

fn the_version_last_applied_is_scheduled(mut world: World) {
    world.start("10:00:00");
    let version = |number: &str, every: &str| {
        let mut definition = document("job", json!({ "every": every }), json!({}));
        definition["document"]["version"] = number.into();
        definition
    };
    assert_eq!(world.apply(json!([version("1.9.0", "PT1M"), version("1.10.0", "PT7M")])), ChangeKind::Superseded);
    world.until("10:08:00");
    assert_eq!(world.apply(version("1.2.0", "PT2M")), ChangeKind::Updated);
    world.until("10:11:00");
    assert_eq!(world.sent_slots(), [at("10:07:00"), at("10:10:00")]);
}

fn delete_cancels_pending_runs_and_a_new_schedule_starts_afresh(mut world: World) {
    world.start("10:00:30");
    world.succeeding = false;
    let definition = cron("job", "0 * * * * *", json!({ "overlap": "bufferAll" }));
    world.apply(definition.clone());
    world.until("10:03:30");
    world.change(|scheduler| scheduler.delete("test", "job")).unwrap();
    assert_eq!(world.states(), [RunState::Running, RunState::Cancelled, RunState::Cancelled]);
    world.apply(definition);
    world.until("10:04:30");
    world.end(0, RunState::Succeeded);
    assert_eq!(world.sent_slots(), times(&["10:01:00", "10:04:00"]));
    assert_ne!(world.sent[0].schedule, world.sent[1].schedule);
}

fn a_save_during_a_catchup_neither_drops_nor_changes_its_slots(mut world: World) {
    world.start("10:00:30");
    let block = json!({ "catchup": "all", "overlap": "skip" });
    world.apply(cron("job", "0 * * * * *", block.clone()));
    world.succeeding = false;
    world.start("10:03:30");
    world.apply(cron("job", "0 0 0 * * *", block));
    world.start("10:06:00");
    world.prune();
    for index in 0..3 {
        assert_eq!(world.sent.len(), index + 1, "under an overlap policy a catch-up goes one run at a time");
        world.end(index, RunState::Succeeded);
    }
    assert_eq!(world.sent_slots(), times(&["10:01:00", "10:02:00", "10:03:00"]));
}

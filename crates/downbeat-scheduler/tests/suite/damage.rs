//! A row that cannot be read hurts only what it belongs to, and says so.

use downbeat_core::run::RunState;
use downbeat_store::AsideKind;
use serde_json::json;

use crate::events::{aside, half, join, on_one, started};
use crate::inputs::cron;
use crate::world::{World, times};

on_both_stores!(
    a_damaged_waiting_event_is_set_aside_and_the_others_still_join,
    damaged_mail_is_set_aside,
    a_schedule_with_a_damaged_state_is_paused_until_it_is_resumed,
    a_damaged_run_is_stopped_and_the_others_are_found,
    a_damaged_calendar_skips_slots_until_it_is_applied_again,
);

fn a_damaged_waiting_event_is_set_aside_and_the_others_still_join(mut world: World) {
    world.start("10:00:00");
    world.apply(join("order", json!({})));
    world.publish(&[half("paid", 1), half("paid", 2)]);
    world.database.sql("UPDATE waiting SET event = 'rotten' WHERE event LIKE '%paid-1%'");
    world.start("10:00:10");
    world.publish(&[half("shipped", 1), half("shipped", 2)]);
    assert_eq!(started(&world), [["paid-2", "shipped-2"]]);
    let kept = aside(&mut world, AsideKind::Unreadable);
    assert_eq!(kept.iter().map(|record| &record.body).collect::<Vec<_>>(), [b"rotten"]);
    assert_eq!(world.database.count("waiting"), 1);
}

fn damaged_mail_is_set_aside(mut world: World) {
    world.start("10:00:00");
    world.apply(on_one("each", json!({ "type": "paid" }), json!({})));
    let sound = json!({ "events": [half("paid", 1).json()] });
    world.database.sql(&format!("INSERT INTO inbox VALUES (1, 7, 1, 'rotten'), (2, 7, 1, '{sound}')"));
    world.work();
    assert_eq!(started(&world), [["paid-1"]]);
    assert_eq!((aside(&mut world, AsideKind::Unreadable)[0].body.len(), world.database.count("inbox")), (6, 0));
}

fn a_schedule_with_a_damaged_state_is_paused_until_it_is_resumed(mut world: World) {
    world.start("10:00:00");
    world.apply(cron("hurt", "0 * * * * *", json!({})));
    world.database.sql("UPDATE schedules SET extra = 'rotten'");
    world.apply(cron("whole", "30 * * * * *", json!({})));
    world.start("10:00:10");
    world.until("10:01:10");
    let state = world.schedule("hurt").current.state;
    assert!(state.paused && state.details.paused_reason.unwrap().contains("damaged"));
    world.set_paused("hurt", false);
    world.until("10:02:10");
    assert_eq!(world.sent_slots(), times(&["10:00:30", "10:01:30", "10:02:00"]));
}

fn a_damaged_run_is_stopped_and_the_others_are_found(mut world: World) {
    world.succeeding = false;
    world.start("10:00:00");
    world.apply(cron("job", "0 * * * * *", json!({})));
    world.until("10:02:10");
    world.database.sql("UPDATE runs SET detail = 'rotten' WHERE id = (SELECT min(id) FROM runs)");
    world.start("10:02:20");
    let found = world.node().unfinished.values().map(|update| (update.run.state, update.run.stop.is_some()));
    assert_eq!(found.collect::<Vec<_>>(), [(RunState::Running, true), (RunState::Running, false)]);
}

fn a_damaged_calendar_skips_slots_until_it_is_applied_again(mut world: World) {
    let calendar = json!({ "calendar": { "name": "holidays", "dates": ["2027-12-25"] } });
    world.start("10:00:00");
    world.apply(calendar.clone());
    world.apply(cron("job", "0 * * * * *", json!({ "exclude": ["holidays"] })));
    world.database.sql("UPDATE calendars SET json = 'rotten'");
    world.until("10:01:10");
    world.apply(calendar);
    world.until("10:02:10");
    assert_eq!(world.states(), [RunState::Skipped, RunState::Succeeded]);
}

//! Every slot is accounted for: through restarts, outages, steps of the clock and daylight saving.

use std::time::Duration;

use downbeat_core::run::{Cause, MissedSlots, RunState};
use rand::prelude::*;
use serde_json::json;

use crate::inputs::{at, cron, document};
use crate::world::{World, times};

on_both_stores!(
    a_night_down_starts_the_newest_slot_and_counts_the_rest,
    catchup_none_starts_nothing_that_is_past_its_grace,
    catchup_latest_starts_the_newest_however_late,
    catchup_all_replays_in_order_while_live_slots_go_on,
    a_busy_node_is_not_down,
    every_keeps_its_anchor_across_restarts,
    a_run_that_was_recorded_and_not_reported_comes_back_with_its_id,
    a_backward_step_repeats_no_slot,
    a_forward_step_is_downtime,
    a_suspend_applies_the_miss_policy_on_waking,
    minutely_slots_go_on_when_the_clocks_go_back,
    a_slot_in_the_spring_gap_shows_in_history_or_runs_at_its_end,
    bounds_are_inclusive_and_hold_through_catchup,
    several_crons_on_one_instant_make_one_run,
    what_fires_is_what_the_preview_said,
    a_hold_is_downtime,
);

fn missed(world: &mut World) -> Vec<MissedSlots> {
    world.runs_in(RunState::Missed).iter().map(|run| run.detail().unwrap().missed.unwrap()).collect()
}

fn a_night_down_starts_the_newest_slot_and_counts_the_rest(mut world: World) {
    world.start("20:00:30");
    world.apply(cron("minutely", "0 * * * * *", json!({})));
    world.start("2027-03-02T08:00:30Z");
    world.until("2027-03-02T08:01:30Z");
    assert_eq!(world.sent_slots(), times(&["2027-03-02T08:00:00Z", "2027-03-02T08:01:00Z"]));
    assert_eq!(missed(&mut world), [MissedSlots { from: at("20:01:00"), to: at("2027-03-02T07:59:00Z"), count: 719 }]);
}

fn catchup_none_starts_nothing_that_is_past_its_grace(mut world: World) {
    world.start("08:30:00");
    world.apply(cron("hourly", "0 0 * * * *", json!({})));
    world.start("11:01:00");
    assert_eq!(world.sent_slots(), []);
    assert_eq!(missed(&mut world), [MissedSlots { from: at("09:00:00"), to: at("11:00:00"), count: 3 }]);
}

fn catchup_latest_starts_the_newest_however_late(mut world: World) {
    world.start("08:30:00");
    world.apply(document("hourly", json!({ "cron": "0 * * * *" }), json!({})));
    world.start("11:45:00");
    assert_eq!(world.sent_slots(), [at("11:00:00")]);
    assert_eq!(world.sent[0].previous_slot, Some(at("10:00:00")));
    assert_eq!(missed(&mut world)[0].count, 2);
}

fn catchup_all_replays_in_order_while_live_slots_go_on(mut world: World) {
    world.start("00:00:30");
    world.apply(cron("minutely", "0 * * * * *", json!({ "catchup": "all" })));
    world.succeeding = false;
    world.start("10:00:30");
    world.until("10:01:00");
    let live = world.sent.last().unwrap().clone();
    assert_eq!((live.cause, live.scheduled_at), (Cause::Cron, at("10:01:00")));
    assert!(world.sent.len() < 200, "a catch-up keeps only some of its runs open");
    world.succeeding = true;
    (0..world.sent.len()).for_each(|index| world.end(index, RunState::Succeeded));
    let replayed: Vec<_> =
        world.sent.iter().filter(|run| run.cause == Cause::Catchup).map(|run| run.scheduled_at).collect();
    assert_eq!(replayed, (1..=600).map(|minute| at("00:00:00") + Duration::from_secs(minute * 60)).collect::<Vec<_>>());
    assert_eq!(world.schedule("minutely").current.state.details.replays, []);
}

fn a_busy_node_is_not_down(mut world: World) {
    world.start("10:00:00");
    world.apply(cron("secondly", "* * * * * *", json!({})));
    world.jump("10:00:05");
    world.work();
    assert_eq!(world.states(), [RunState::Succeeded; 5]);
}

fn every_keeps_its_anchor_across_restarts(mut world: World) {
    let hourly = document("hourly", json!({ "every": { "hours": 1 } }), json!({}));
    world.start("09:00:00");
    world.apply(hourly.clone());
    for (down, up) in [("10:39:00", "10:40:00"), ("11:19:00", "11:20:00")] {
        world.until(down);
        world.start(up);
        world.apply(hourly.clone());
    }
    world.until("12:30:00");
    assert_eq!(world.sent_slots(), times(&["10:00:00", "11:00:00", "12:00:00"]));
}

fn a_run_that_was_recorded_and_not_reported_comes_back_with_its_id(mut world: World) {
    world.start("10:00:30");
    world.apply(cron("minutely", "0 * * * * *", json!({ "catchup": "all" })));
    world.jump("10:01:00");
    world.node().work().unwrap();
    let recorded = world.node().unfinished.values().next().unwrap().run.id;
    world.start("10:01:20");
    assert_eq!(world.sent.iter().map(|run| run.id).collect::<Vec<_>>(), [recorded]);
    assert_eq!(world.states(), [RunState::Succeeded]);
}

fn a_backward_step_repeats_no_slot(mut world: World) {
    world.start("12:01:40");
    world.apply(json!([
        cron("cron", "*/10 * * * * *", json!({})),
        document("every", json!({ "every": "PT10S" }), json!({}))
    ]));
    world.until("12:02:00.5");
    world.step_clock("12:00:00");
    world.until("12:02:15");
    assert_eq!(world.sent_slots(), times(&["12:01:50", "12:01:50", "12:02:00", "12:02:00", "12:02:10", "12:02:10"]));
}

fn a_forward_step_is_downtime(mut world: World) {
    world.start("12:00:30");
    let many = |catchup: &'static str| {
        (0..500).map(move |n| cron(&format!("{catchup}-{n}"), "0 * * * * *", json!({ "catchup": catchup })))
    };
    world.apply(many("none").chain(many("all")).collect());
    world.succeeding = false;
    world.step_clock("2027-03-02T12:00:30Z");
    assert_eq!(world.sent.iter().filter(|run| run.cause == Cause::Cron).count(), 500);
    assert_eq!(missed(&mut world).iter().map(|missed| missed.count).collect::<Vec<_>>(), [1439; 500]);
    let replayed = world.sent.iter().filter(|run| run.cause == Cause::Catchup).count();
    assert!((500..=1500).contains(&replayed), "{replayed} of 720,000 slots were replayed at once");
}

fn a_suspend_applies_the_miss_policy_on_waking(mut world: World) {
    world.start("10:00:00");
    world.apply(cron("daily", "0 30 10 * * *", json!({})));
    world.step_clock("10:20:00");
    world.until("2027-03-02T10:00:00Z");
    world.step_clock("2027-03-02T11:00:00Z");
    assert_eq!(world.sent_slots(), [at("10:30:00")]);
    assert_eq!(missed(&mut world)[0].from, at("2027-03-02T10:30:00Z"));
}

fn minutely_slots_go_on_when_the_clocks_go_back(mut world: World) {
    world.start("2021-11-07T07:59:30Z");
    let mut schedule = cron("minutely", "0 * * * * *", json!({}));
    schedule["zoneId"] = "America/Los_Angeles".into();
    world.apply(schedule);
    world.until("2021-11-07T09:59:30Z");
    assert_eq!(world.sent.len(), 120);
    assert!(world.sent_slots().windows(2).all(|pair| pair[1].since(pair[0]).as_secs() == 60));
}

fn a_slot_in_the_spring_gap_shows_in_history_or_runs_at_its_end(mut world: World) {
    world.start("2022-03-26T12:00:00Z");
    for (name, block) in [("skips", json!({})), ("runs", json!({ "dst": { "gap": "run" } }))] {
        let mut schedule = cron(name, "0 30 2 * * ?", block);
        schedule["zoneId"] = "Europe/Zurich".into();
        world.apply(schedule);
    }
    world.until("2022-03-28T12:00:00Z");
    assert_eq!(world.sent_slots(), times(&["2022-03-27T01:00:00Z", "2022-03-28T00:30:00Z", "2022-03-28T00:30:00Z"]));
    let skipped = world.runs_in(RunState::Skipped);
    assert_eq!(skipped.iter().map(|run| run.scheduled_at).collect::<Vec<_>>(), [at("2022-03-27T01:00:00Z")]);
    assert!(skipped[0].reason.as_ref().unwrap().contains("does not exist"));
}

fn bounds_are_inclusive_and_hold_through_catchup(mut world: World) {
    world.start("10:00:00");
    let mut schedule = cron("bounded", "0 * * * * *", json!({ "catchup": "all" }));
    (schedule["scheduleStartTime"], schedule["scheduleEndTime"]) =
        (at("10:05:00").millis().into(), at("10:08:00").millis().into());
    world.apply(schedule);
    world.until("10:05:30");
    world.start("11:00:00");
    world.until("12:00:00");
    assert_eq!(world.sent_slots(), times(&["10:05:00", "10:06:00", "10:07:00", "10:08:00"]));
}

fn several_crons_on_one_instant_make_one_run(mut world: World) {
    world.start("08:30:00");
    let crons = json!([{ "cronExpression": "0 0 9 * * *" }, { "cronExpression": "0 0 10,11 * * *", "zoneId": "Europe/Berlin" }]);
    world.apply(json!({ "name": "both", "cronSchedules": crons, "startWorkflowRequest": { "name": "work" } }));
    world.until("12:00:00");
    assert_eq!(world.sent_slots(), times(&["09:00:00", "10:00:00"]));
    assert_eq!(world.sent[1].detail().unwrap().timer, Some(1));
    world.start("2027-03-04T12:00:00Z");
    assert_eq!(missed(&mut world)[0].count, 6);
}

fn what_fires_is_what_the_preview_said(mut world: World) {
    let mut random = StdRng::seed_from_u64(7);
    world.start("2027-03-26T12:00:00Z");
    world.apply(json!({ "calendar": { "name": "off", "dates": ["2027-03-29"] } }));
    let mut expected = Vec::new();
    for n in 0..12 {
        let hours = ["2", "1-3", "*/7", "0,2,23"].choose(&mut random).unwrap();
        let block = json!({ "jitter": "PT20M", "exclude": ["off"], "dst": { "gap": *["skip", "run"].choose(&mut random).unwrap() } });
        let mut schedule = cron(&format!("s{n}"), &format!("0 {} {hours} * * *", random.random_range(0..60)), block);
        schedule["zoneId"] =
            (*["Europe/Berlin", "Europe/London", "Asia/Kathmandu"].choose(&mut random).unwrap()).into();
        world.apply(schedule);
        let current = world.schedule(&format!("s{n}")).current;
        let calendars = world.node().store.read(|reader| reader.calendars()).unwrap();
        let preview = current.state.timetable(&current.revision.schedule).preview(current.state.cursor, 40, &calendars);
        let in_range = preview.into_iter().filter(|slot| slot.slot <= at("2027-03-31T00:00:00Z"));
        expected.extend(in_range.map(|slot| (current.revision.key, slot.slot, slot.starts_at, slot.skipped)));
    }
    world.until("2027-03-31T00:00:00Z");
    let mut fired: Vec<_> =
        world.runs().into_iter().map(|run| (run.schedule, run.scheduled_at, run.due_at, run.reason)).collect();
    fired.sort();
    expected.sort();
    assert_eq!(fired, expected);
    assert!(fired.iter().any(|(_, slot, start, _)| start.is_some_and(|start| start > *slot)), "some slot has jitter");
}

fn a_hold_is_downtime(mut world: World) {
    world.start("10:00:30");
    world.apply(cron("minutely", "0 * * * * *", json!({})));
    world.configure = |settings| settings.start_on_hold = true;
    world.start("10:00:40");
    world.until("10:05:10");
    assert_eq!(world.states(), []);
    world.change(|scheduler| scheduler.set_hold("test", false)).unwrap();
    assert_eq!(world.sent_slots(), [at("10:05:00")]);
    assert_eq!(missed(&mut world)[0].count, 4);
}

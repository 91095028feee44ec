//! Settings that are each valid, but cannot work together.

use serde_json::Value;

use super::block::reads_zone;
use super::{Dialect, document};
use crate::fields::{Fields, Report};
use crate::schedule::{Overlap, Schedule, Timer};
use crate::target::Target;

pub(super) fn check(schedule: &Schedule, dialect: Dialect, definition: &Value, report: &mut Report) {
    if schedule.start.zip(schedule.end).is_some_and(|(start, end)| end < start) {
        report.refuse("scheduleEndTime", "the schedule ends before it starts", "swap the bounds, or remove one");
    }
    let (path, block) = match dialect {
        Dialect::Conductor => ("downbeat", &definition["downbeat"]),
        Dialect::Document => (document::BLOCK_PATH, &definition["document"]["metadata"]["downbeat"]),
    };
    if let Some(block) = block.as_object().map(Fields) {
        report.within(path, |report| {
            check_triggers(schedule, block, report);
            check_target(schedule, report);
        });
    }
}

fn check_triggers(schedule: &Schedule, block: Fields, report: &mut Report) {
    const ADD_A_TIME: &str = "remove it, or add cron, every, after or at";
    let policies = &schedule.policies;
    if block.has("events") && schedule.on.is_none() {
        report.refuse("events", "these options are for an on trigger, and there is none", "remove them, or add on");
    }
    if schedule.timers.iter().any(|timer| matches!(timer, Timer::At(at) if !schedule.within_bounds(*at))) {
        report.refuse("schedule.at", "it lies outside the schedule's bounds", "move it, or remove the bounds");
    }
    if !has_slots(schedule) {
        if policies.jitter.is_some() {
            report.refuse("jitter", "it delays time slots, and this schedule has none", ADD_A_TIME);
        }
        if !policies.exclude.is_empty() {
            report.refuse("exclude", "calendars rule out time slots, and this schedule has none", ADD_A_TIME);
        }
        for key in ["catchup", "grace"].into_iter().filter(|key| block.has(key)) {
            report.warn(key, "it has no effect on a schedule without time slots", "remove it");
        }
    }
    if !schedule.timers.iter().any(|timer| matches!(timer, Timer::Cron(..))) {
        const USE_A_CRON: &str = "remove it, or use cron to follow local time";
        if block.has("dst") {
            report.warn("dst", "it has no effect without a cron", USE_A_CRON);
        }
        if block.has("zone") && !reads_zone(block) {
            report.warn("zone", "it has no effect without a cron, a calendar or an expression", USE_A_CRON);
        }
    }
}

fn check_target(schedule: &Schedule, report: &mut Report) {
    if schedule.policies.overlap == Overlap::Replace && !schedule.target.can_cancel() {
        let cause = "replace cancels the earlier run, which an HTTP or Kafka target cannot do";
        report.refuse("overlap", cause, "use skip, bufferOne or bufferAll");
    }
    let forward = match &schedule.target {
        Target::Http(http) if http.forward => "target.http.forward",
        Target::Kafka(kafka) if kafka.forward => "target.kafka.forward",
        _ => return,
    };
    if has_slots(schedule) || !schedule.on.as_ref().is_some_and(|on| on.is_single()) {
        let fix = "use on with one or any, without until, batch or another trigger";
        report.refuse(forward, "it sends the run's event, so every run must have exactly one", fix);
    }
    if schedule.policies.input.is_some() {
        report.refuse("input", "forward sends the event as it came, not an input", "remove one of the two");
    }
}

fn has_slots(schedule: &Schedule) -> bool {
    !schedule.timers.is_empty() || schedule.after.is_some()
}

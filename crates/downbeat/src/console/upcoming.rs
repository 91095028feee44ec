//! A schedule's next slots, with what calendars, jitter and changes of the clocks do to them.

use downbeat_core::Time;
use downbeat_core::schedule::Schedule;
use downbeat_core::timetable::PreviewedSlot;
use downbeat_core::zone::Zone;

use super::words::{length, sentence};

pub const SLOTS_SHOWN: usize = 6;

pub struct Upcoming {
    pub zone: Zone,
    pub slots: Vec<Coming>,
}

pub struct Coming {
    pub at: Time,
    pub is_skipped: bool,
    pub note: Option<String>,
}

impl Upcoming {
    pub fn new(schedule: &Schedule, slots: Vec<PreviewedSlot>) -> Upcoming {
        let coming = |PreviewedSlot { slot, starts_at, skipped }| {
            let (_, mark) = schedule.clock_of(slot);
            let jitter = starts_at.filter(|&start| start > slot);
            let note = (skipped.map(|why| format!("Skipped: {why}")))
                .or(mark.map(sentence))
                .or(jitter.map(|start| format!("Starts {} later, by jitter", length(start.since(slot)))));
            Coming { at: slot, is_skipped: starts_at.is_none(), note }
        };
        Upcoming { zone: schedule.zone().clone(), slots: slots.into_iter().map(coming).collect() }
    }
}

#[cfg(test)]
mod tests {
    use downbeat_core::definition::Definition;
    use downbeat_core::timetable::Timetable;
    use serde_json::json;

    use super::*;

    #[test]
    fn a_change_of_the_clocks_is_noted_only_on_the_slots_of_its_own_zone() {
        let crons =
            json!([{"cronExpression": "0 30 2 * * *", "zoneId": "Europe/Berlin"}, {"cronExpression": "0 45 0 * * *"}]);
        let definition = json!({"name": "n", "cronSchedules": crons, "startWorkflowRequest": {"name": "w"}});
        let schedule = &Definition::from_value(definition).unwrap().schedule;
        let anchor = "2027-10-31T00:00:00Z".parse().unwrap();
        let upcoming = Upcoming::new(schedule, Timetable { schedule, anchor }.preview(anchor, 2, &[]));
        assert_eq!(upcoming.slots.iter().map(|slot| slot.note.is_some()).collect::<Vec<_>>(), [true, false]);
    }
}

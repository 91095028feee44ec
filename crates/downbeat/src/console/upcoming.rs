//! A schedule's next slots, with what calendars, jitter and changes of the clocks do to them.

use downbeat_core::Time;
use downbeat_core::schedule::{Schedule, Timer};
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
            let mark = schedule.timers.iter().find_map(|timer| match timer {
                Timer::Cron(cron, zone) => cron.mark(slot, zone, schedule.policies.dst),
                _ => None,
            });
            let jitter = starts_at.filter(|&start| start > slot);
            let note = (skipped.map(|why| format!("Skipped: {why}")))
                .or(mark.map(sentence))
                .or(jitter.map(|start| format!("Starts {} later, by jitter", length(start.since(slot)))));
            Coming { at: slot, is_skipped: starts_at.is_none(), note }
        };
        Upcoming { zone: schedule.zone().clone(), slots: slots.into_iter().map(coming).collect() }
    }
}

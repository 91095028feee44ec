//! "What is due between my cursor and now?" A punctual tick, a restart and a takeover all ask this.

use super::Decider;
use crate::Time;
use crate::run::{Cause, MissedSlots, Run, RunState};
use crate::schedule::Catchup;
use crate::state::Chain;
use crate::timetable::{GAP_REASON, Slot, Timetable};

/// One wake-up records no more than this, and asks to be woken again at once.
const MOST_SLOTS_AT_ONCE: usize = 1000;
/// How far `catchup: latest` looks back for a slot that no calendar excludes.
const MOST_EXCLUDED_IN_A_ROW: usize = 1000;
const DOWNTIME_REASON: &str = "came due during downtime";

impl Decider<'_> {
    /// Accounts for the slots that are due, or for the first thousand of them. Returns whether none is left.
    pub fn settle(&mut self) -> bool {
        let done = self.state.paused || (self.settle_downtime() && self.settle_live_slots());
        if !self.state.paused {
            self.settle_chain();
        }
        self.continue_replays();
        done
    }

    /// Accounts for everything up to now, as a save or a pause must before it takes effect.
    pub fn settle_fully(&mut self) {
        while !self.settle() {}
        self.state.cursor = self.state.cursor.max(self.world.now);
    }

    /// Leaves the cursor just before the first slot that is to start. Returns false if it has further to go.
    fn settle_downtime(&mut self) -> bool {
        let (now, policies) = (self.world.now, &self.schedule().policies);
        let until = self.world.down_until.min(now).max((now - policies.grace).just_before());
        let timetable = self.state.timetable(self.schedule());
        if until <= self.state.cursor {
            return true;
        }
        let Some(newest) = timetable.last(self.state.cursor, until) else { return true };
        let starting = match policies.catchup {
            Catchup::All => {
                self.record_gaps(timetable, newest.at);
                self.begin_catchup(newest.at);
                return true;
            }
            Catchup::None => Some(newest).filter(|slot| now.since(slot.at) < policies.grace),
            Catchup::Latest => Some(self.newest_not_excluded(timetable, newest)),
        };
        let missed_until = starting.map_or(newest.at, |slot| slot.at.just_before());
        let reached = self.record_missed(timetable, self.state.cursor, missed_until, DOWNTIME_REASON);
        self.record_gaps(timetable, reached);
        self.state.previous_slot =
            timetable.last(self.state.cursor, reached).map(|slot| slot.at).or(self.state.previous_slot);
        self.state.cursor = reached;
        reached == missed_until
    }

    fn newest_not_excluded(&self, timetable: Timetable, newest: Slot) -> Slot {
        std::iter::successors(Some(newest), |slot| timetable.last(self.state.cursor, slot.at.just_before()))
            .take(MOST_EXCLUDED_IN_A_ROW)
            .find(|slot| timetable.exclusion(slot.at, Some(slot.timer), self.world.calendars).is_none())
            .unwrap_or(newest)
    }

    /// One record for the slots in `(after, until]`. Returns how far it reaches.
    pub(super) fn record_missed(&mut self, timetable: Timetable, after: Time, until: Time, why: &str) -> Time {
        let (count, reached) = timetable.count(after, until);
        if let (Some(first), Some(last)) = (timetable.first(after, reached), timetable.last(after, reached)) {
            let reason = match count {
                1 => format!("1 slot {why}"),
                _ => format!("{count} slots from {} to {} {why}", first.at, last.at),
            };
            let mut run = self.run_for(timetable, first);
            run.detail_mut().missed = Some(MissedSlots { from: first.at, to: last.at, count });
            run.end(RunState::Missed, Some(&reason), self.world.now);
            self.decisions.runs.push(run);
        }
        reached
    }

    fn settle_live_slots(&mut self) -> bool {
        let (timetable, now) = (self.state.timetable(self.schedule()), self.world.now);
        for _ in 0..MOST_SLOTS_AT_ONCE {
            let slot = timetable.first(self.state.cursor, now);
            self.record_gaps(timetable, slot.map_or(now, |slot| slot.at));
            let Some(slot) = slot else { return true };
            let run = self.run_for(timetable, slot);
            let excluded = timetable.exclusion(slot.at, Some(slot.timer), self.world.calendars);
            self.admit_on_time(run, excluded, timetable.start_time(slot.at));
            self.state.cursor = slot.at;
            self.state.previous_slot = Some(slot.at);
            if slot.at == now {
                return true;
            }
        }
        false
    }

    /// Records the gaps up to `until`, moving the cursor past one only where no slot lies behind it.
    fn record_gaps(&mut self, timetable: Timetable, until: Time) {
        let mut after = self.state.cursor;
        while let Some(gap) = timetable.first_gap(after, until) {
            let run = self.new_run(Cause::Cron, gap);
            self.skip(run, GAP_REASON);
            if timetable.first(self.state.cursor, gap).is_none() {
                self.state.cursor = gap;
            }
            after = gap;
        }
    }

    /// An `after` run starts however late it is: missing it would end the schedule.
    fn settle_chain(&mut self) {
        let (schedule, now) = (self.schedule(), self.world.now);
        let Some(due) = self.state.chain_due(schedule).filter(|&due| due <= now) else { return };
        let timetable = self.state.timetable(schedule);
        let mut run = self.new_run(Cause::After, due);
        run.tracked = true;
        self.state.extra.chain = Some(Chain::Running(run.id));
        self.state.previous_slot = Some(due);
        let excluded = timetable.exclusion(due, None, self.world.calendars);
        if !self.admit_on_time(run, excluded, timetable.start_time(due)) {
            self.rearm_chain(None);
        }
    }

    /// Returns whether the run is going to start.
    fn admit_on_time(&mut self, run: Run, excluded: Option<String>, start_time: Time) -> bool {
        let full = || self.world.backlog_full.then(|| "the target's backlog is full".to_owned());
        match excluded.or_else(full) {
            Some(reason) => self.skip(run, &reason),
            None => self.admit(run, start_time),
        }
    }

    pub(super) fn run_for(&mut self, timetable: Timetable, slot: Slot) -> Run {
        let mut run = self.new_run(timetable.cause(slot), slot.at);
        if slot.timer > 0 {
            run.detail_mut().timer = Some(slot.timer);
        }
        run
    }
}

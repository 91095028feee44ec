//! "What is due between my cursor and now?" A punctual tick, a restart and a takeover all ask this.

use super::{Decider, MAY_HAVE_RUN};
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
        let done = self.state.paused || {
            self.settle_one_off();
            let done = self.settle_restore() && self.settle_downtime() && self.settle_live_slots();
            self.settle_chain();
            done
        };
        self.continue_replays();
        done
    }

    /// Accounts for everything up to now, as a save or a pause must before it takes effect.
    pub fn settle_fully(&mut self) {
        while !self.settle() {}
        self.move_cursor_to_now();
    }

    /// Passes over the slots of a pause, but for a one-off, which has no later slot to stand in for it.
    pub(super) fn move_cursor_to_now(&mut self) {
        let (cursor, now) = (self.state.cursor, self.world.now);
        self.state.details.one_off_due |= self.schedule().one_off().is_some_and(|at| cursor < at && at <= now);
        self.state.cursor = cursor.max(now);
    }

    /// Accounts for an `at` that the cursor has passed.
    pub(super) fn settle_one_off(&mut self) {
        let (schedule, timetable) = (self.schedule(), self.state.timetable(self.schedule()));
        let at = std::mem::take(&mut self.state.details.one_off_due).then(|| schedule.one_off()).flatten();
        let Some(slot) = at.and_then(|at| timetable.first(at.just_before(), at)) else { return };
        if slot.at <= self.world.restored_at {
            self.record_missed(timetable, slot.at.just_before(), slot.at, MAY_HAVE_RUN);
        } else if schedule.policies.lets_one_off_run(slot.at, self.world.now) {
            self.start_slot(timetable, slot);
        } else {
            self.record_missed(timetable, slot.at.just_before(), slot.at, "came due while the schedule was paused");
        }
    }

    /// A restored store cannot know which slots ran after its backup. Returns false if it has further to go.
    fn settle_restore(&mut self) -> bool {
        let until = self.world.restored_at.min(self.world.now);
        until <= self.state.cursor || self.miss_slots_until(until, MAY_HAVE_RUN)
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
        let one_off = self.schedule().one_off().filter(|&at| policies.one_off_runs_late && self.state.cursor < at);
        let one_off = one_off.filter(|&at| at <= until).and_then(|at| timetable.first(at.just_before(), at));
        let starting = match (policies.catchup, one_off) {
            (Catchup::All, _) => {
                self.record_gaps(timetable, newest.at);
                self.begin_catchup(newest.at);
                return true;
            }
            (_, Some(one_off)) => {
                return self.miss_slots_until(one_off.at.just_before(), DOWNTIME_REASON) && {
                    self.start_slot(timetable, one_off);
                    self.settle_downtime()
                };
            }
            (Catchup::None, _) => Some(newest).filter(|slot| now.since(slot.at) < policies.grace),
            (Catchup::Latest, _) => Some(self.newest_not_excluded(timetable, newest)),
        };
        self.miss_slots_until(starting.map_or(newest.at, |slot| slot.at.just_before()), DOWNTIME_REASON)
    }

    /// Moves the cursor over slots that will not run. Returns false if it has further to go.
    fn miss_slots_until(&mut self, until: Time, why: &str) -> bool {
        let timetable = self.state.timetable(self.schedule());
        let reached = self.record_missed(timetable, self.state.cursor, until, why);
        self.record_gaps(timetable, reached);
        self.state.previous_slot =
            timetable.last(self.state.cursor, reached).map(|slot| slot.at).or(self.state.previous_slot);
        self.state.cursor = reached;
        reached == until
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
            self.start_slot(timetable, slot);
            if slot.at == now {
                return true;
            }
        }
        false
    }

    fn start_slot(&mut self, timetable: Timetable, slot: Slot) {
        let run = self.run_for(timetable, slot);
        let excluded = timetable.exclusion(slot.at, Some(slot.timer), self.world.calendars);
        self.admit_on_time(run, excluded, timetable.start_time(slot.at));
        self.state.cursor = self.state.cursor.max(slot.at);
        self.state.previous_slot = Some(slot.at);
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
        self.state.details.chain = Some(Chain::Running(run.id));
        self.state.previous_slot = Some(due);
        if due < self.world.restored_at {
            run.end(RunState::Missed, Some(&format!("1 slot {MAY_HAVE_RUN}")), now);
            self.decisions.runs.push(run);
            return self.rearm_chain(None);
        }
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

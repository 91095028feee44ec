//! Catch-up and backfill. A replay keeps only a few runs open and records more as they end, so it goes as fast as
//! its target and never crowds out live slots.

use super::{Decider, MAY_HAVE_RUN};
use crate::run::Cause;
use crate::run_id::RunId;
use crate::schedule::Revision;
use crate::state::Replay;
use crate::timetable::Timetable;
use crate::{Invalid, Time};

const MOST_OPEN: u32 = 128;
const MOST_BACKFILLS: usize = 16;

impl<'a> Decider<'a> {
    /// Hands the slots from the cursor to `newest` over to a catch-up.
    pub(super) fn begin_catchup(&mut self, newest: Time) {
        let replay = self.new_replay(Cause::Catchup, self.state.cursor, newest, Vec::new());
        self.state.details.replays.push(Replay { previous_slot: self.state.previous_slot, ..replay });
        self.state.cursor = newest;
        self.state.previous_slot = Some(newest);
    }

    /// Runs the slots from `from` to `to` that lie in the past, but for those in `ran`.
    /// Call [`Decider::settle_fully`] before finding out which ran.
    pub fn backfill(&mut self, from: Time, to: Time, mut ran: Vec<Time>) -> Result<Replay, Invalid> {
        if self.schedule().timers.is_empty() {
            return Err(Invalid::new("the schedule has no cron, `every` or `at`, so it has no slots to backfill"));
        }
        if to < from {
            return Err(Invalid::new(format!("{to} is before the start of the range, {from}")).within("to"));
        }
        if from > self.world.now {
            return Err(
                Invalid::new(format!("{from} is in the future, and no run starts before its slot")).within("from")
            );
        }
        let (to, replays) = (to.min(self.world.now), &self.state.details.replays);
        if let Some(other) = replays.iter().find(|other| other.cursor < other.to.min(to) && from <= other.to) {
            let cause = format!(
                "the {} {} is still working through {} to {}",
                other.cause.name(),
                other.id,
                other.from,
                other.to
            );
            return Err(Invalid::new(cause).fix("wait for it, or cancel it"));
        }
        if replays.iter().filter(|replay| replay.cause == Cause::Backfill).count() >= MOST_BACKFILLS {
            return Err(
                Invalid::new(format!("the schedule already has {MOST_BACKFILLS} backfills")).fix("wait for one to end")
            );
        }
        let timetable = self.state.timetable(self.schedule());
        ran.retain(|&at| (from..=to).contains(&at) && timetable.first(at.just_before(), at).is_some());
        ran.sort_unstable();
        ran.dedup();
        if self.schedule().one_off().is_some_and(|at| (from..=to).contains(&at)) {
            self.state.details.one_off_due = false;
        }
        let replay = self.new_replay(Cause::Backfill, from.just_before(), to, ran);
        self.state.details.replays.push(replay.clone());
        self.continue_replays();
        Ok(replay)
    }

    /// Stops a replay; its runs that are already recorded go on. Returns whether there was one.
    pub fn cancel_replay(&mut self, id: RunId) -> bool {
        let Some(index) = self.state.details.replays.iter().position(|replay| replay.id == id) else { return false };
        let mut replay = self.state.details.replays.remove(index);
        if replay.cause == Cause::Catchup {
            self.miss_the_rest(&mut replay, "left when the catch-up was cancelled");
        }
        true
    }

    fn miss_the_rest(&mut self, replay: &mut Replay, why: &str) {
        let (_, timetable) = self.source_of(replay);
        while replay.cursor < replay.to {
            replay.cursor = self.record_missed(timetable, replay.cursor, replay.to, why);
        }
    }

    fn new_replay(&mut self, cause: Cause, after: Time, to: Time, except: Vec<Time>) -> Replay {
        let timetable = self.state.timetable(self.schedule());
        let (counted, reached) = timetable.count(after, to);
        // Where counting is slow the total is scaled up from a first stretch. It only serves to show progress.
        let total = (counted as f64 * to.since(after).div_duration_f64(reached.since(after))).round() as u64;
        Replay {
            id: self.numbers.run_id(self.world.now),
            cause,
            revision: self.revision.id,
            anchor: self.state.anchor,
            from: timetable.first(after, to).map_or(to, |slot| slot.at),
            to,
            cursor: after,
            previous_slot: None,
            total: total.saturating_sub(except.len() as u64),
            except,
            recorded: 0,
            open: 0,
        }
    }

    pub(super) fn continue_replays(&mut self) {
        // Catch-ups go one after another, so that slots start in order, and wait while the schedule is paused.
        let mut catchups_wait = self.state.paused;
        for mut replay in std::mem::take(&mut self.state.details.replays) {
            let is_catchup = replay.cause == Cause::Catchup;
            if replay.id.created_at() < self.world.restored_at {
                self.miss_the_rest(&mut replay, MAY_HAVE_RUN);
            } else if !(is_catchup && catchups_wait) {
                self.continue_replay(&mut replay);
            }
            if replay.cursor < replay.to || replay.open > 0 {
                catchups_wait |= is_catchup;
                self.state.details.replays.push(replay);
            }
        }
    }

    fn continue_replay(&mut self, replay: &mut Replay) {
        let (revision, timetable) = self.source_of(replay);
        while self.has_room(replay) {
            let Some(slot) = timetable.first(replay.cursor, replay.to) else { break };
            replay.cursor = slot.at;
            let previous_slot = replay.previous_slot.replace(slot.at);
            if replay.except.binary_search(&slot.at).is_ok() {
                continue;
            }
            let mut run = self.run_for(timetable, slot);
            run.revision = revision.id;
            run.cause = replay.cause;
            run.previous_slot = previous_slot;
            run.tracked = true;
            run.detail_mut().replay = Some(replay.id);
            let admitted = match timetable.exclusion(slot.at, Some(slot.timer), self.world.calendars) {
                Some(reason) => self.skip(run, &reason),
                None => self.admit(run, slot.at),
            };
            replay.open += u32::from(admitted);
            replay.recorded += 1;
            self.world.replay_budget = self.world.replay_budget.saturating_sub(1);
        }
        replay.except.retain(|&at| at > replay.cursor);
        if timetable.first(replay.cursor, replay.to).is_none() {
            replay.cursor = replay.to;
        }
    }

    /// A replay with nothing open always has room for one, since only an ending moves it on.
    fn has_room(&self, replay: &Replay) -> bool {
        match self.schedule().is_exclusive() {
            true => self.is_idle(),
            false => {
                replay.open == 0
                    || (replay.open < MOST_OPEN && self.world.replay_budget > 0 && !self.world.backlog_full)
            }
        }
    }

    fn source_of(&self, replay: &Replay) -> (&'a Revision, Timetable<'a>) {
        let older = self.world.older.iter().find(|revision| revision.id == replay.revision);
        let revision = older.map_or(self.revision, |revision| &**revision);
        (revision, Timetable { schedule: &revision.schedule, anchor: replay.anchor })
    }
}

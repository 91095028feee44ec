//! What a schedule remembers between decisions.

use serde::{Deserialize, Serialize};

use crate::Time;
use crate::key::RevisionId;
use crate::period::Period;
use crate::run::Cause;
use crate::run_id::RunId;
use crate::schedule::Schedule;
use crate::timetable::Timetable;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ScheduleState {
    /// Every slot up to and including this instant is accounted for. It never moves back.
    pub cursor: Time,
    /// What `every` counts from.
    pub anchor: Time,
    pub previous_slot: Option<Time>,
    pub paused: bool,
    pub details: Details,
}

/// The part that most schedules leave empty.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Details {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub paused_reason: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub chain: Option<Chain>,
    /// The last delay that an `after` expression gave.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub delay: Option<Period>,
    /// Failed runs in a row, counted only under `pauseAfterFailures`.
    #[serde(skip_serializing_if = "is_zero")]
    pub failures: u32,
    /// Under an overlap policy, the runs that have their turn.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub running: Vec<RunId>,
    /// How many runs wait for their turn, and the newest of them.
    #[serde(skip_serializing_if = "is_zero")]
    pub queued: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub newest_queued: Option<RunId>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub replays: Vec<Replay>,
    /// When a save last changed which shard its events go to.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rerouted_at: Option<Time>,
    /// The cursor has passed the schedule's `at`, which has yet to be accounted for.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub one_off_due: bool,
    #[serde(skip_serializing_if = "Kept::is_unused")]
    pub kept: Kept,
}

/// The queue of starts that events completed while the schedule was paused. The store holds the starts themselves.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Kept {
    /// The starts have the positions `first..next`. No position is used twice.
    pub first: i64,
    pub next: i64,
    /// How many events they hold.
    pub events: usize,
    /// Runs made from the queue that the next ones wait for.
    pub sending: Vec<RunId>,
    /// How many of the latest runs in a row started promptly.
    pub prompt: usize,
}

impl Kept {
    pub fn is_unused(&self) -> bool {
        self.next == 0
    }

    pub fn starts(&self) -> u64 {
        self.next.abs_diff(self.first)
    }
}

fn is_zero(count: &u32) -> bool {
    *count == 0
}

/// Where an `after` schedule stands.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Chain {
    Due(Time),
    Running(RunId),
}

/// A catch-up or a backfill: past slots that become runs a few at a time.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Replay {
    pub id: RunId,
    pub cause: Cause,
    /// The definition, and the anchor, that its slots come from. A later save does not change the past.
    pub revision: RevisionId,
    pub anchor: Time,
    pub from: Time,
    pub to: Time,
    /// Slots up to here have been recorded.
    pub cursor: Time,
    pub previous_slot: Option<Time>,
    /// Slots ahead of the cursor that already ran, in order.
    pub except: Vec<Time>,
    pub total: u64,
    pub recorded: u64,
    /// Its runs that have not ended.
    pub open: u32,
}

impl Replay {
    /// Whether it has yet to record the slot at `at`, if there is one.
    pub fn will_reach(&self, at: Time) -> bool {
        self.cursor < at && at <= self.to && self.except.binary_search(&at).is_err()
    }
}

impl ScheduleState {
    /// The `at` that has come during the present pause.
    pub fn overdue_one_off(&self, schedule: &Schedule, now: Time) -> Option<Time> {
        schedule.one_off().filter(|&at| self.paused && (self.details.one_off_due || (self.cursor < at && at <= now)))
    }

    pub fn timetable<'a>(&self, schedule: &'a Schedule) -> Timetable<'a> {
        Timetable { schedule, anchor: self.anchor }
    }

    /// Without its [`Details`] a schedule could break its overlap policy, so an operator must say that it goes on.
    pub fn pause_for_damage(&mut self) {
        let reason = "its stored state is damaged: it has forgotten its open runs, catch-ups and backfills";
        self.paused = true;
        self.details =
            Details { paused_reason: Some(reason.into()), chain: Some(Chain::Due(self.cursor)), ..Details::default() };
    }

    /// When the `after` chain next starts a run.
    pub fn chain_due(&self, schedule: &Schedule) -> Option<Time> {
        let (Some(Chain::Due(due)), Some(_)) = (self.details.chain, &schedule.after) else { return None };
        Some(due.max(schedule.start.unwrap_or(due))).filter(|&due| schedule.within_bounds(due))
    }

    /// The next slot, whether or not it will be skipped.
    pub fn next_slot(&self, schedule: &Schedule) -> Option<Time> {
        let slot = self.timetable(schedule).next(self.cursor).map(|slot| slot.at);
        slot.into_iter().chain(self.chain_due(schedule)).min().filter(|_| !self.paused)
    }

    /// When there is next something to record.
    pub fn next_wake(&self, schedule: &Schedule) -> Option<Time> {
        let slot = self.next_slot(schedule)?;
        Some(self.timetable(schedule).first_gap(self.cursor, slot).unwrap_or(slot))
    }
}

//! The work that follows every start: storing its plain ending, and pruning an old run in its place.
//!
//! It gives way for a moment to a burst of slots, which will pass. A stream of events may not, so that gives way to it.

use std::time::{Duration, Instant};

use super::groups::GROUP;
use super::{Dispatcher, Step};

/// Plain endings gather for this long, which saves most of their commits.
const ENDINGS_GATHER: Duration = Duration::from_millis(10);
/// While this many plain endings come in a [`BURST_SPAN`], the processor is better spent on the starts behind them.
const BURST: usize = 200;
const BURST_SPAN: Duration = Duration::from_millis(20);
/// A crash sends again what has been delivered but not recorded as such, so even in a burst endings wait no longer.
const LONGEST_WAIT: Duration = Duration::from_secs(2);
/// Events are a stream while groups that start so many runs come so close together.
const STREAM_RUNS: usize = 20;
const STREAM_GAP: Duration = Duration::from_millis(250);
/// A stream's endings are stored in groups as large as its events come in.
const STREAM_GROUP: usize = 12_000;
/// One cycle of the dispatcher does the upkeep of at least this many runs.
const RUNS_PER_CYCLE: usize = 1500;

pub struct Upkeep {
    endings_stored_at: Instant,
    /// Until pruning finds nothing more to do.
    pruning_wanted_since: Option<Instant>,
    events_taken_at: Option<Instant>,
    cycles_owed: usize,
}

impl Upkeep {
    pub fn new() -> Upkeep {
        Upkeep { endings_stored_at: Instant::now(), pruning_wanted_since: None, events_taken_at: None, cycles_owed: 0 }
    }

    pub fn want_pruning(&mut self) {
        self.pruning_wanted_since.get_or_insert_with(Instant::now);
    }

    /// For the runs that the last group of events started.
    pub fn owe_for(&mut self, runs: usize) {
        if runs >= STREAM_RUNS {
            self.events_taken_at = Some(Instant::now());
        }
        self.cycles_owed = runs / RUNS_PER_CYCLE;
    }

    fn is_stream(&self) -> bool {
        self.events_taken_at.is_some_and(|at| at.elapsed() < STREAM_GAP)
    }

    fn group(&self) -> usize {
        if self.is_stream() { STREAM_GROUP } else { GROUP }
    }

    fn is_pruning_overdue(&self) -> bool {
        self.pruning_wanted_since.is_some_and(|since| since.elapsed() >= LONGEST_WAIT)
    }
}

impl Dispatcher {
    /// Whether events sit this cycle out.
    pub(super) fn yields_to_upkeep(&mut self) -> bool {
        let is_behind =
            self.node.mailbox.queues().plain_endings.len() >= STREAM_GROUP || self.upkeep.is_pruning_overdue();
        let yields = is_behind && self.upkeep.cycles_owed > 0;
        self.upkeep.cycles_owed -= usize::from(yields);
        yields
    }

    pub(super) fn store_plain_endings(&mut self) -> Step {
        let waiting = self.node.mailbox.queues().plain_endings.len();
        let is_soon = self.upkeep.endings_stored_at.elapsed() < ENDINGS_GATHER;
        let fills_fast = self.are_endings_rushing_in() || (self.upkeep.is_stream() && waiting >= RUNS_PER_CYCLE);
        let gathering = waiting < self.upkeep.group() && (is_soon || fills_fast);
        if waiting == 0 || ((gathering || self.is_in_burst()) && !self.are_endings_overdue()) {
            return Ok(false);
        }
        let mut queues = self.node.mailbox.queues();
        let count = queues.plain_endings.len().min(self.upkeep.group());
        let (times, reports): (Vec<_>, Vec<_>) = queues.plain_endings.drain(..count).unzip();
        drop(queues);
        let committed = self.commit_reports(&reports);
        self.upkeep.endings_stored_at = Instant::now();
        if committed.is_err() {
            let mut queues = self.node.mailbox.queues();
            times.into_iter().zip(reports).rev().for_each(|ending| queues.plain_endings.push_front(ending));
        }
        committed.map(|results| !results.is_empty())
    }

    pub(super) fn prune(&mut self) -> Step {
        let may_wait = self.is_in_burst() && !self.upkeep.is_pruning_overdue();
        let Some(since) = self.upkeep.pruning_wanted_since.take_if(|_| !may_wait) else { return Ok(false) };
        if self.ledger.prune()? {
            self.upkeep.pruning_wanted_since = Some(since);
        } else if self.is_calm() {
            self.ledger.tidy()?;
        }
        Ok(true)
    }

    fn is_in_burst(&self) -> bool {
        let many_are_due = self.node.mailbox.queues().due.len() > GROUP;
        many_are_due || (self.are_endings_rushing_in() && !self.upkeep.is_stream())
    }

    fn are_endings_rushing_in(&self) -> bool {
        self.node.mailbox.queues().plain_endings.iter().nth_back(BURST).is_some_and(|(at, _)| at.elapsed() < BURST_SPAN)
    }

    fn are_endings_overdue(&self) -> bool {
        self.node.mailbox.queues().plain_endings.front().is_some_and(|(at, _)| at.elapsed() >= LONGEST_WAIT)
    }

    fn is_calm(&self) -> bool {
        let queues = self.node.mailbox.queues();
        queues.due.is_empty() && queues.intake.is_empty() && queues.plain_endings.len() < BURST
    }
}

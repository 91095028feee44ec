//! Jobs, and the work that follows every start: storing its plain ending, and pruning an old run in its place.
//!
//! That work gives way for a moment to a burst of slots, which will pass. A stream of events may not, so that gives way
//! to it.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use downbeat_core::Time;
use downbeat_core::key::ScheduleKey;
use downbeat_scheduler::Pruner;

use super::groups::GROUP;
use super::{Worked, Writer};
use crate::node::Node;

/// Plain endings gather for so many round trips, within these bounds, which saves most of their commits.
const GATHER_ROUND_TRIPS: u32 = 25;
const GATHER_LEAST: Duration = Duration::from_millis(10);
const GATHER_MOST: Duration = Duration::from_millis(250);
/// While this many plain endings come in a [`BURST_SPAN`], the processor is better spent on the starts behind them.
const BURST: usize = 200;
const BURST_SPAN: Duration = Duration::from_millis(20);
/// A crash sends again what has been delivered but not recorded as such, so even in a burst endings wait no longer.
const LONGEST_WAIT: Duration = Duration::from_secs(2);
/// Events are a stream while groups that start so many runs come so close together.
const STREAM_RUNS: usize = 20;
const STREAM_GAP: Duration = Duration::from_millis(250);
const STREAM_GROUP: usize = 2 * GROUP;
/// One cycle of the dispatcher ends and prunes at least this many runs.
const RUNS_PER_CYCLE: usize = 1500;

/// Its times are monotonic.
#[derive(Default)]
pub struct Maintenance {
    pruner: Pruner,
    has_jobs: bool,
    round_trip: Duration,
    endings_stored_at: Duration,
    /// Until pruning finds nothing more to do.
    pruning_wanted_since: Option<Duration>,
    events_taken_at: Option<Duration>,
    cycles_owed: usize,
}

fn age(node: &Node, time: Duration) -> Duration {
    node.clock.monotonic().saturating_sub(time)
}

impl Maintenance {
    pub fn note(&mut self, to_trim: Vec<(ScheduleKey, i64)>, has_jobs: bool) {
        self.pruner.note_endings(to_trim);
        self.has_jobs |= has_jobs;
    }

    pub fn note_round_trip(&mut self, took: Duration) {
        self.round_trip = took;
    }

    pub fn want_pruning(&mut self, node: &Node) {
        self.pruning_wanted_since.get_or_insert(node.clock.monotonic());
    }

    /// For the runs that the last group of events started.
    pub fn note_event_runs(&mut self, node: &Node, runs: usize) {
        if runs >= STREAM_RUNS {
            self.events_taken_at = Some(node.clock.monotonic());
        }
        self.cycles_owed = runs / RUNS_PER_CYCLE;
    }

    /// Whether events sit this cycle out.
    pub fn holds_events_back(&mut self, node: &Node) -> bool {
        let is_behind = node.dispatcher.queues().plain_endings.len() >= STREAM_GROUP || self.is_pruning_overdue(node);
        let holds = is_behind && self.cycles_owed > 0;
        self.cycles_owed -= usize::from(holds);
        holds
    }

    /// The weight of the group of plain endings that is to be stored now, if one is.
    pub fn endings_to_store(&mut self, node: &Node) -> Option<usize> {
        let oldest = node.dispatcher.queues().plain_endings.front().map(|&(at, _)| at);
        let is_overdue = age(node, oldest?) >= LONGEST_WAIT;
        let (waiting, is_stream) = (node.dispatcher.queues().plain_endings.len(), self.is_stream(node));
        let group = if is_stream { STREAM_GROUP } else { GROUP };
        let fills_fast = are_endings_rushing_in(node) || (is_stream && waiting >= RUNS_PER_CYCLE);
        let gather = (self.round_trip * GATHER_ROUND_TRIPS).clamp(GATHER_LEAST, GATHER_MOST);
        let is_gathering = waiting < group && (age(node, self.endings_stored_at) < gather || fills_fast);
        (is_overdue || !(is_gathering || self.is_in_burst(node))).then_some(group)
    }

    pub fn note_endings_stored(&mut self, node: &Node) {
        self.endings_stored_at = node.clock.monotonic();
    }

    pub fn continue_job(&mut self, writer: &mut Writer) -> Worked {
        self.has_jobs = self.has_jobs && writer.scheduler.continue_job()?;
        Ok(self.has_jobs)
    }

    pub fn prune(&mut self, Writer { node, scheduler, .. }: &mut Writer) -> Worked {
        if self.pruning_wanted_since.is_none() || (self.is_in_burst(node) && !self.is_pruning_overdue(node)) {
            return Ok(false);
        }
        let since = self.pruning_wanted_since.take();
        if self.pruner.step(scheduler, Time::from_millis(node.duplicate_horizon.load(SeqCst)))? {
            self.pruning_wanted_since = since;
        } else if is_calm(node) {
            scheduler.checkpoint()?;
        }
        Ok(true)
    }

    fn is_stream(&self, node: &Node) -> bool {
        self.events_taken_at.is_some_and(|at| age(node, at) < STREAM_GAP)
    }

    fn is_pruning_overdue(&self, node: &Node) -> bool {
        self.pruning_wanted_since.is_some_and(|since| age(node, since) >= LONGEST_WAIT)
    }

    fn is_in_burst(&self, node: &Node) -> bool {
        let many_are_due = node.dispatcher.queues().due.len() > GROUP;
        many_are_due || (are_endings_rushing_in(node) && !self.is_stream(node))
    }
}

fn are_endings_rushing_in(node: &Node) -> bool {
    node.dispatcher.queues().plain_endings.iter().nth_back(BURST).is_some_and(|&(at, _)| age(node, at) < BURST_SPAN)
}

fn is_calm(node: &Node) -> bool {
    let queues = node.dispatcher.queues();
    queues.due.is_empty() && queues.events.is_empty() && queues.plain_endings.len() < BURST
}

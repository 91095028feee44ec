//! The index of waiting events: for each schedule a pool in each shard, and a backlog.
//!
//! The backlog holds stored events that have yet to be offered to a pool, in order: after a load, after an edit, or
//! because offering them was too much for one step. While a schedule has a backlog, new events join it and deadlines wait.

use std::collections::{BTreeSet, VecDeque};

use downbeat_core::Time;
use downbeat_core::key::{RevisionId, ScheduleKey, Shard, ShardSet};
use downbeat_core::on::{Dropped, Outcome, Pool};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::subscriptions::{MOST_WEIGHT, Subscription, Subscriptions, weight_of};

#[derive(Default)]
struct Buffer {
    /// The one that its pools were made for.
    revision: Option<RevisionId>,
    pools: FxHashMap<Shard, Pool>,
    backlog: VecDeque<(i64, Shard)>,
    /// Those in the backlog that a debounce held only to remember when a burst began.
    superseded: FxHashSet<i64>,
    /// In its pools and its backlog.
    waiting: usize,
    /// No event of it is larger, in bytes.
    largest: usize,
}

#[derive(Default)]
pub struct Buffers {
    schedules: FxHashMap<ScheduleKey, Buffer>,
    deadlines: BTreeSet<(Time, ScheduleKey, Shard)>,
    /// The schedules with a backlog, in the order in which they are served.
    turns: VecDeque<ScheduleKey>,
    waiting: usize,
}

impl Buffers {
    pub fn waiting(&self) -> usize {
        self.waiting
    }

    pub fn waiting_at(&self, key: ScheduleKey) -> usize {
        self.schedules.get(&key).map_or(0, |buffer| buffer.waiting)
    }

    /// The most that any of a schedule's waiting events weighs.
    pub fn heaviest_at(&self, key: ScheduleKey) -> usize {
        weight_of(self.schedules.get(&key).map_or(0, |buffer| buffer.largest))
    }

    // Pools

    pub fn next_deadline(&self) -> Option<(Time, ScheduleKey, Shard)> {
        self.deadlines.iter().find(|&&(_, key, _)| !self.has_backlog(key)).copied()
    }

    /// Changes one pool, and keeps the counts and deadlines in step. `bytes` is the size of the event that it adds.
    pub fn change<T>(
        &mut self,
        subscription: &Subscription,
        shard: Shard,
        bytes: usize,
        change: impl FnOnce(&mut Pool) -> T,
    ) -> T {
        let key = subscription.revision.key;
        let buffer = self.schedules.entry(key).or_default();
        (buffer.revision, buffer.largest) = (Some(subscription.revision.id), buffer.largest.max(bytes));
        let pool = buffer.pools.entry(shard).or_insert_with(|| Pool::new(subscription.trigger.clone()));
        let (before, old_deadline) = (pool.len(), pool.next_deadline());
        let changed = change(pool);
        let (after, deadline) = (pool.len(), pool.next_deadline());
        if deadline != old_deadline {
            old_deadline.map(|at| self.deadlines.remove(&(at, key, shard)));
            self.deadlines.extend(deadline.map(|at| (at, key, shard)));
        }
        if after == 0 {
            buffer.pools.remove(&shard);
        }
        buffer.waiting = buffer.waiting + after - before;
        self.waiting = self.waiting + after - before;
        if buffer.waiting == 0 {
            self.schedules.remove(&key);
        }
        changed
    }

    // Backlogs

    pub fn has_backlog(&self, key: ScheduleKey) -> bool {
        !self.turns.is_empty() && self.schedules.get(&key).is_some_and(|buffer| !buffer.backlog.is_empty())
    }

    pub fn is_superseded(&self, key: ScheduleKey, id: i64) -> bool {
        self.schedules.get(&key).is_some_and(|buffer| buffer.superseded.contains(&id))
    }

    pub fn has_any_backlog(&self) -> bool {
        !self.turns.is_empty()
    }

    pub fn defer(&mut self, key: ScheduleKey, shard: Shard, id: i64, bytes: usize) {
        let buffer = self.schedules.entry(key).or_default();
        if buffer.backlog.is_empty() {
            self.turns.push_back(key);
        }
        buffer.backlog.push_back((id, shard));
        buffer.largest = buffer.largest.max(bytes);
        buffer.waiting += 1;
        self.waiting += 1;
    }

    /// Puts each backlog in order of arrival, after a load has filled them shard by shard.
    pub fn sort_backlogs(&mut self) {
        for key in &self.turns {
            self.schedules.entry(*key).and_modify(|buffer| buffer.backlog.make_contiguous().sort());
        }
    }

    /// The first events of the backlogs whose turn it is, as many as one step can take. `most_of` limits each.
    pub fn backlog_page(&self, most_of: impl Fn(ScheduleKey) -> usize) -> Vec<(ScheduleKey, Vec<(i64, Shard)>)> {
        let (share, mut weight) = ((MOST_WEIGHT / self.turns.len().max(1)).max(MOST_WEIGHT / 40), 0);
        let page = self.turns.iter().map_while(|&key| {
            let (backlog, each) = (&self.schedules[&key].backlog, self.heaviest_at(key));
            let count = (share / each).max(1).min(most_of(key)).min(backlog.len());
            let has_room = weight < MOST_WEIGHT;
            weight += count * each;
            has_room.then(|| (key, backlog.iter().take(count).copied().collect()))
        });
        page.collect()
    }

    /// Takes the first event off a backlog. Call [`Buffers::end_turn`] after the last.
    pub fn pop_backlog(&mut self, key: ScheduleKey) {
        if let Some(buffer) = self.schedules.get_mut(&key).filter(|buffer| !buffer.backlog.is_empty()) {
            buffer.backlog.pop_front();
            buffer.waiting -= 1;
            self.waiting -= 1;
        }
    }

    /// Ends the turn of the first schedule.
    pub fn end_turn(&mut self) {
        let Some(key) = self.turns.pop_front() else { return };
        match self.schedules.get_mut(&key) {
            Some(buffer) if !buffer.backlog.is_empty() => self.turns.push_back(key),
            Some(buffer) if buffer.waiting > 0 => (buffer.backlog, buffer.superseded) = Default::default(),
            _ => drop(self.schedules.remove(&key)),
        }
    }

    // Changes from outside

    /// Puts the events of each pool whose definition is no longer current back into its schedule's backlog.
    pub fn follow(&mut self, subscriptions: &Subscriptions) {
        for (&key, buffer) in self.schedules.iter_mut().filter(|(_, buffer)| !buffer.pools.is_empty()) {
            if subscriptions.get(key).map(|subscription| subscription.revision.id) == buffer.revision {
                continue;
            }
            if buffer.backlog.is_empty() {
                self.turns.push_back(key);
            }
            for (shard, mut pool) in buffer.pools.drain() {
                pool.next_deadline().map(|at| self.deadlines.remove(&(at, key, shard)));
                let mut all: Vec<Outcome> = Vec::new();
                pool.advance(Time::MAX, &mut all);
                let is_superseded = |it: &&Outcome| matches!(it, Outcome::Drop { reason: Dropped::Superseded, .. });
                buffer.superseded.extend(all.iter().filter(is_superseded).flat_map(Outcome::ids));
                buffer.backlog.extend(all.iter().flat_map(Outcome::ids).map(|&id| (id, shard)));
            }
            buffer.backlog.make_contiguous().sort();
        }
    }

    pub fn forget(&mut self, shards: ShardSet) {
        self.deadlines.retain(|&(.., shard)| !shards.contains(shard));
        self.schedules.retain(|_, buffer| {
            buffer.pools.retain(|&shard, _| !shards.contains(shard));
            buffer.backlog.retain(|&(_, shard)| !shards.contains(shard));
            buffer.waiting = buffer.backlog.len() + buffer.pools.values().map(Pool::len).sum::<usize>();
            buffer.waiting > 0
        });
        self.turns.retain(|key| self.schedules.get(key).is_some_and(|buffer| !buffer.backlog.is_empty()));
        self.waiting = self.schedules.values().map(|buffer| buffer.waiting).sum();
    }
}

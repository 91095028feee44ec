//! The waiting events of one schedule in one shard.
//!
//! Every offered id comes out exactly once. Offering the ids that have not come out to a new pool, in order and with
//! their times, rebuilds the same state and lets nothing out. That is how a restart works, and why nothing here may
//! depend on an event that has left.

use std::sync::Arc;

use smallvec::SmallVec;

use super::bursts::Bursts;
use super::collections::Collections;
use super::groups::{Held, Match};
use super::join::{Join, Plan};
use super::{EventTrigger, Hit};
use crate::Time;

pub type Ids = SmallVec<[i64; 4]>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// A run with these events, in the order of its input.
    Start(Ids),
    Drop {
        id: i64,
        reason: Dropped,
    },
}

/// Why an event left without being in a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
pub enum Dropped {
    #[error("it expired while waiting")]
    Expired,
    #[error("a later event came within the debounce period")]
    Superseded,
    #[error("it closed a collection")]
    Closed,
    #[error("it would have closed a collection, but nothing had been collected")]
    NothingCollected,
    #[error("its collection grew past the limit")]
    OverLimit,
    #[error("with this event added, the `until` condition failed or gave neither true nor false")]
    ConditionFailed,
}

#[derive(Clone, Debug)]
pub struct Pool {
    trigger: Arc<EventTrigger>,
    len: usize,
    /// For `all`, or for an `all` under `until`. No trigger has both.
    join: Join,
    collections: Collections,
    bursts: Bursts,
}

impl Pool {
    pub fn new(trigger: Arc<EventTrigger>) -> Pool {
        Pool { trigger, len: 0, join: Join::default(), collections: Collections::default(), bursts: Bursts::default() }
    }

    pub fn trigger(&self) -> &Arc<EventTrigger> {
        &self.trigger
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The first time at which [`Pool::advance`] has something to do.
    pub fn next_deadline(&self) -> Option<Time> {
        [self.join_deadline(), self.collections.next_deadline(), self.bursts.next_deadline()]
            .into_iter()
            .flatten()
            .min()
    }

    /// Takes an event, after settling what was due by `at`. `id` rises with arrival, `hit` is from this pool's
    /// trigger, and `json` is the event in structured mode.
    pub fn offer(&mut self, id: i64, at: Time, hit: Hit, json: &str, out: &mut Vec<Outcome>) {
        self.add(Held { id, at, bytes: json.len() }, hit, json, true, out);
    }

    /// As [`Pool::offer`], for an event that left an `until` condition false when it was first offered.
    pub fn restore(&mut self, id: i64, at: Time, hit: Hit, json: &str, out: &mut Vec<Outcome>) {
        self.add(Held { id, at, bytes: json.len() }, hit, json, false, out);
    }

    fn add(&mut self, held: Held, hit: Hit, json: &str, evaluates: bool, out: &mut Vec<Outcome>) {
        let Held { id, at, bytes } = held;
        self.advance(at, out);
        let (trigger, before) = (&*self.trigger, out.len());
        let Hit { closes, mut roles, .. } = hit;
        let complete = match &trigger.strategy(closes).join {
            Some(plan) => self.join.offer(plan, held, roles),
            None => roles.pop().map(|role| Match { ids: Ids::from_slice(&[id]), at, bytes, keys: role.keys }),
        };
        match complete {
            None => {}
            Some(closing) if closes => self.collections.close(trigger, &closing, out),
            Some(next) if trigger.until.is_some() => self.collections.collect(trigger, &next, json, evaluates, out),
            Some(next) if trigger.options.groups() => self.bursts.offer(trigger, &next, out),
            Some(next) => out.push(Outcome::Start(next.ids)),
        }
        self.len = self.len + 1 - count(&out[before..]);
    }

    /// Lets out what has expired, gone quiet or waited long enough.
    pub fn advance(&mut self, now: Time, out: &mut Vec<Outcome>) {
        let before = out.len();
        while self.join_deadline().is_some_and(|deadline| deadline <= now)
            && let Some(id) = plan(&self.trigger).and_then(|plan| self.join.remove_oldest(plan))
        {
            out.push(Outcome::Drop { id, reason: Dropped::Expired });
        }
        self.collections.advance(&self.trigger, now, out);
        self.bursts.advance(&self.trigger, now, out);
        self.len -= count(&out[before..]);
    }

    fn join_deadline(&self) -> Option<Time> {
        self.join.oldest().map(|at| at + self.trigger.options.expire)
    }
}

fn plan(trigger: &EventTrigger) -> Option<&Plan> {
    trigger.strategies().find_map(|strategy| strategy.join.as_ref())
}

impl Outcome {
    pub fn ids(&self) -> &[i64] {
        match self {
            Outcome::Start(ids) => ids,
            Outcome::Drop { id, .. } => std::slice::from_ref(id),
        }
    }
}

fn count(outcomes: &[Outcome]) -> usize {
    outcomes.iter().map(|outcome| outcome.ids().len()).sum()
}

//! Debounce and batch: holds matches back, by key, and starts one run for several.

use super::EventTrigger;
use super::groups::{Group, Groups, Match};
use super::keys::Digest;
use super::options::Options;
use super::pool::{Dropped, Outcome};
use crate::Time;

/// A steady stream must not hold a debounced run back for ever.
const MAX_DEBOUNCE_PERIODS: u32 = 10;

#[derive(Clone, Debug, Default)]
pub(super) struct Bursts(Groups);

impl Bursts {
    pub fn next_deadline(&self) -> Option<Time> {
        self.0.next_deadline()
    }

    pub fn offer(&mut self, trigger: &EventTrigger, next: &Match, out: &mut Vec<Outcome>) {
        let (key, width) = (next.group(), trigger.width());
        let mut group = self.0.take(key);
        if let Some(batch) = trigger.options.batch {
            if !group.has_room_for(next) {
                out.push(group.start());
            }
            group.push(next);
            if batch.size.is_some_and(|size| group.held.len() >= size * width) {
                out.push(group.start());
            }
        } else {
            // A rebuilt pool must see the same burst: begun at the same time, and never quiet for a whole period.
            // So an overtaken match goes at once only if its neighbours bridge the gap. That leaves about twenty.
            let count = group.held.len();
            let bridged = |period| count >= 2 * width && next.at < group.held[count - width - 1].at + period;
            if trigger.options.debounce.is_some_and(bridged) {
                group.discard(count - width.., Dropped::Superseded, out);
            }
            group.push(next);
        }
        self.keep(&trigger.options, key, group);
    }

    pub fn advance(&mut self, trigger: &EventTrigger, now: Time, out: &mut Vec<Outcome>) {
        while let Some((key, mut group)) = self.0.take_due(now) {
            if start_time(&trigger.options, &group).is_none() {
                group.discard(..trigger.width(), Dropped::Expired, out);
                self.keep(&trigger.options, key, group);
                continue;
            }
            if trigger.options.batch.is_none() {
                group.discard(..group.held.len() - trigger.width(), Dropped::Superseded, out);
            }
            out.push(group.start());
        }
    }

    fn keep(&mut self, options: &Options, key: Digest, group: Group) {
        if let Some(first) = group.held.front() {
            let deadline = start_time(options, &group).unwrap_or(first.at + options.expire);
            self.0.put(key, group, deadline);
        }
    }
}

/// When the group starts if nothing more comes. Never, for a batch that has only a size.
fn start_time(options: &Options, group: &Group) -> Option<Time> {
    let (first, last) = (group.held.front()?.at, group.held.back()?.at);
    let quiet = options.debounce.map(|period| (last + period).min(first + period.saturating_mul(MAX_DEBOUNCE_PERIODS)));
    let waited = options.batch.and_then(|batch| batch.wait).map(|wait| first + wait);
    quiet.into_iter().chain(waited).min()
}

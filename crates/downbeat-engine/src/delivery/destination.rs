//! What waits for one destination. Its schedules are served in turn, within its limits and circuit breakers.
//! Times are monotonic.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use downbeat_core::key::ScheduleKey;
use rustc_hash::{FxHashMap, FxHashSet};

use super::breaker::Breaker;
use super::limits::{Limits, PROMPT, Place, Priority};
use crate::targets::Health;

/// This many failures to connect in a row open the destination's breaker.
const CONNECTION_FAILURES: u32 = 5;
/// This many refusals in a row open the breaker of the one schedule that got them.
const REFUSALS: u32 = 20;
const SCHEDULE_BREAKER_KEPT: Duration = Duration::from_secs(120);
/// How often schedules that their own breakers hold back are looked at again.
const RECHECK: Duration = Duration::from_millis(100);
/// A prompt answer is remembered for between one and two of these.
const PROMPT_KEPT: Duration = Duration::from_secs(5);
/// A destination counts as shared for this long after it served two schedules.
const SHARED_KEPT: Duration = Duration::from_secs(3600);

/// The first three take turns. Replays get what those leave, and half of the concurrency at most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Class {
    Live,
    /// A call that a workflow makes. Breakers do not hold it back, since the workflow handles its own failures.
    Call,
    /// Retries, polls and cancellations.
    Again,
    Replay,
}

const TAKING_TURNS: [Class; 3] = [Class::Live, Class::Call, Class::Again];
const STARTS: [Class; 3] = [Class::Live, Class::Again, Class::Replay];

/// An item stays queued after what it names has moved on, and is then passed over.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Item {
    Run {
        number: i64,
        generation: u32,
    },
    /// The first run of a schedule whose runs go in order.
    Sequence,
    Call(u64),
}

/// A place at a destination, to be given back when the call is over.
#[derive(Clone, Copy, Debug)]
pub struct Permit {
    schedule: ScheduleKey,
    class: Class,
    place: Place,
    sent_at: Duration,
}

impl Permit {
    pub fn schedule(&self) -> ScheduleKey {
        self.schedule
    }
}

/// One schedule's items of one class. A burst has very many with one item each, which then need no allocation.
#[derive(Default)]
struct Flow {
    first: Option<Item>,
    #[expect(clippy::box_collection, reason = "it keeps a flow small")]
    rest: Option<Box<VecDeque<Item>>>,
    out: u32,
    /// By priority, whether it is in that list of its round robin.
    is_listed: [bool; 3],
}

impl Flow {
    fn pop(&mut self) -> Option<Item> {
        std::mem::replace(&mut self.first, self.rest.as_mut().and_then(|rest| rest.pop_front()))
    }
}

#[derive(Default)]
struct RoundRobin {
    flows: FxHashMap<ScheduleKey, Flow>,
    /// By priority. A flow may have changed since it was listed.
    lists: [VecDeque<ScheduleKey>; 3],
    out: usize,
}

impl RoundRobin {
    /// Lists a flow that has items, and drops one that is unused.
    fn relist(&mut self, schedule: ScheduleKey, is_prompt: bool) {
        let Some(flow) = self.flows.get_mut(&schedule) else { return };
        let priority = match flow.out {
            0 if is_prompt => Priority::Prompt,
            0 => Priority::Idle,
            _ => Priority::Busy,
        };
        if flow.first.is_some() {
            if !std::mem::replace(&mut flow.is_listed[priority as usize], true) {
                self.lists[priority as usize].push_back(schedule);
            }
        } else if flow.out == 0 && flow.is_listed == [false; 3] {
            self.flows.remove(&schedule);
        }
    }
}

pub struct DestinationQueue {
    name: Arc<str>,
    limits: Limits,
    /// By class.
    classes: [RoundRobin; 4],
    /// Where in [`TAKING_TURNS`] the next search begins.
    turn: usize,
    breaker: Breaker,
    /// Only for schedules that were refused lately.
    schedule_breakers: FxHashMap<ScheduleKey, Breaker>,
    backing_off: FxHashSet<ScheduleKey>,
    recheck_at: Duration,
    /// The schedules that got a prompt answer, in this period and in the last.
    prompt: [FxHashSet<ScheduleKey>; 2],
    prompt_period_ends: Duration,
    last_served: Option<ScheduleKey>,
    shared_until: Duration,
    kept_until: Duration,
}

impl DestinationQueue {
    pub fn new(name: Arc<str>, limits: Limits) -> DestinationQueue {
        DestinationQueue {
            name,
            limits,
            classes: Default::default(),
            turn: 0,
            breaker: Breaker::new(CONNECTION_FAILURES, Duration::ZERO),
            schedule_breakers: FxHashMap::default(),
            backing_off: FxHashSet::default(),
            recheck_at: Duration::ZERO,
            prompt: Default::default(),
            prompt_period_ends: Duration::ZERO,
            last_served: None,
            shared_until: Duration::ZERO,
            kept_until: Duration::ZERO,
        }
    }

    pub fn name(&self) -> &Arc<str> {
        &self.name
    }

    pub fn push(&mut self, schedule: ScheduleKey, class: Class, item: Item) {
        let round_robin = &mut self.classes[class as usize];
        let flow = round_robin.flows.entry(schedule).or_default();
        if flow.first.is_some() {
            return flow.rest.get_or_insert_default().push_back(item);
        }
        flow.first = Some(item);
        round_robin.relist(schedule, class != Class::Replay && self.prompt.iter().any(|set| set.contains(&schedule)));
    }

    pub fn push_front(&mut self, schedule: ScheduleKey, class: Class, item: Item) {
        let round_robin = &mut self.classes[class as usize];
        let flow = round_robin.flows.entry(schedule).or_default();
        if let Some(second) = flow.first.replace(item) {
            flow.rest.get_or_insert_default().push_front(second);
        }
        round_robin.relist(schedule, false);
    }

    /// Takes the next item that may go now. One that `accept` gives nothing for is dropped, and uses no place.
    pub fn pop<T>(
        &mut self,
        only_calls: bool,
        now: Duration,
        mut accept: impl FnMut(ScheduleKey, Item) -> Option<T>,
    ) -> Option<(T, Permit)> {
        if !self.backing_off.is_empty() && self.recheck_at <= now {
            self.recheck_at = now + RECHECK;
            std::mem::take(&mut self.backing_off).into_iter().for_each(|schedule| self.relist_starts(schedule));
        }
        loop {
            let (class, priority, place) = self.choose(only_calls, now)?;
            let list = &mut self.classes[class as usize].lists[priority as usize];
            // The schedules that have waited longest at a stuck destination are the likeliest to hang as well.
            let schedule = if place == Place::Overflow { list.pop_back() } else { list.pop_front() }?;
            let is_admitted = class == Class::Call || self.schedule_breaker_admits(schedule, now);
            let round_robin = &mut self.classes[class as usize];
            let flow = round_robin.flows.get_mut(&schedule).expect("a listed flow is kept");
            flow.is_listed[priority as usize] = false;
            if !is_admitted && flow.first.is_some() {
                self.backing_off.insert(schedule);
                continue;
            }
            let may_go = priority == Priority::Busy || flow.out == 0;
            let accepted = std::iter::from_fn(|| may_go.then(|| flow.pop())?).find_map(|item| accept(schedule, item));
            flow.out += u32::from(accepted.is_some());
            round_robin.relist(schedule, false);
            if let Some(accepted) = accepted {
                let permit = Permit { schedule, class, place, sent_at: now };
                self.note_sent(permit, priority);
                return Some((accepted, permit));
            }
        }
    }

    /// The list to serve next.
    fn choose(&mut self, only_calls: bool, now: Duration) -> Option<(Class, Priority, Place)> {
        let out_of = |class: Class| self.classes[class as usize].out;
        let (starts_out, is_shared) = (STARTS.map(out_of).iter().sum::<usize>(), now < self.shared_until);
        let (out, breaker_admits) = (starts_out + out_of(Class::Call), self.breaker.admits(starts_out, now));
        let has_room_for_replay = out_of(Class::Replay) < self.limits.concurrency().div_ceil(2);
        let in_turn = [0, 1, 2].map(|step| TAKING_TURNS[(self.turn + step) % TAKING_TURNS.len()]);
        [Priority::Prompt, Priority::Idle, Priority::Busy].into_iter().find_map(|priority| {
            let place = self.limits.place_for(priority, out, is_shared, now)?;
            let may_start = !only_calls && (breaker_admits || priority == Priority::Prompt && !self.breaker.is_open());
            let may_go = |&class: &Class| match class {
                _ if self.classes[class as usize].lists[priority as usize].is_empty() => false,
                Class::Call => true,
                Class::Live | Class::Again => may_start,
                Class::Replay => may_start && has_room_for_replay && place == Place::Regular,
            };
            Some((in_turn.into_iter().chain([Class::Replay]).find(may_go)?, priority, place))
        })
    }

    fn schedule_breaker_admits(&mut self, schedule: ScheduleKey, now: Duration) -> bool {
        self.schedule_breakers.get_mut(&schedule).is_none_or(|breaker| {
            let flows = STARTS.iter().filter_map(|&class| self.classes[class as usize].flows.get(&schedule));
            breaker.admits(flows.map(|flow| flow.out as usize).sum(), now)
        })
    }

    fn relist_starts(&mut self, schedule: ScheduleKey) {
        STARTS.into_iter().for_each(|class| self.classes[class as usize].relist(schedule, false));
    }

    fn note_sent(&mut self, Permit { schedule, class, place, sent_at: now }: Permit, priority: Priority) {
        self.classes[class as usize].out += 1;
        self.turn = class as usize + 1;
        self.limits.note_sent(priority, place, now);
        self.kept_until = now + 2 * PROMPT_KEPT;
        if self.last_served.replace(schedule).is_some_and(|last| last != schedule) {
            self.shared_until = now + SHARED_KEPT;
        }
        if class != Class::Call {
            self.breaker.note_sent(now);
            self.schedule_breakers.entry(schedule).and_modify(|breaker| breaker.note_sent(now));
        }
    }

    pub fn release(&mut self, Permit { schedule, class, place, sent_at }: Permit, health: Health, now: Duration) {
        let round_robin = &mut self.classes[class as usize];
        // After a panic, attempts from before it still end.
        let Some(flow) = round_robin.flows.get_mut(&schedule).filter(|flow| flow.out > 0) else { return };
        flow.out -= 1;
        round_robin.out -= 1;
        round_robin.relist(schedule, false);
        if now < sent_at + PROMPT && matches!(health, Health::Well | Health::Unknown) {
            self.limits.note_prompt(place, now);
            self.prompt[0].insert(schedule);
        }
        if health != Health::Unknown {
            self.record(schedule, health, now);
        }
        if self.backing_off.remove(&schedule) {
            self.relist_starts(schedule);
        }
    }

    fn record(&mut self, schedule: ScheduleKey, health: Health, now: Duration) {
        let was_open = self.breaker.is_open();
        self.breaker.record(health != Health::Unreachable, now);
        match (was_open, self.breaker.is_open()) {
            (false, true) => {
                tracing::warn!(target = &*self.name, "the target is failing; its runs wait until it is back")
            }
            (true, false) => tracing::info!(target = &*self.name, "the target is back"),
            _ => {}
        }
        let breaker = self.schedule_breakers.entry(schedule);
        match health {
            Health::Refusing => breaker.or_insert_with(|| Breaker::new(REFUSALS, now)).record(false, now),
            Health::Well => _ = breaker.and_modify(|breaker| breaker.record(true, now)),
            Health::Unreachable | Health::Unknown => {}
        }
    }

    /// How long until time alone may let an item go. Nothing if none is queued.
    pub fn next_change(&self, now: Duration) -> Option<Duration> {
        let is_listed = self.classes.iter().flat_map(|class| &class.lists).any(|list| !list.is_empty());
        (is_listed || !self.backing_off.is_empty()).then(|| self.limits.next_change(now))
    }

    pub fn open_breakers(&self) -> usize {
        self.schedule_breakers.values().chain([&self.breaker]).filter(|breaker| breaker.is_open()).count()
    }

    /// Forgets what is out of date. Returns whether the destination is still in use.
    pub fn maintain(&mut self, now: Duration) -> bool {
        if self.prompt_period_ends <= now {
            self.prompt_period_ends = now + PROMPT_KEPT;
            self.prompt[1] = std::mem::take(&mut self.prompt[0]);
        }
        self.schedule_breakers.retain(|_, breaker| breaker.unused_for(now) < SCHEDULE_BREAKER_KEPT);
        for class in self.classes.iter_mut().filter(|class| class.flows.capacity() > 8 * class.flows.len() + 4096) {
            class.flows.shrink_to_fit();
            class.lists.iter_mut().for_each(VecDeque::shrink_to_fit);
        }
        let has_flows = self.classes.iter().any(|class| !class.flows.is_empty());
        has_flows || now < self.kept_until || self.limits.is_rate_limited(now)
    }
}

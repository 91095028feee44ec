//! Every unfinished run of this node's shards: asleep until it is due, queued at its destination, out, or reported.
//!
//! The queue does no I/O and reads no clock. It is told the time and what happened, and answers with [`Action`]s.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap};
use std::sync::Arc;
use std::time::Duration;

use downbeat_core::Time;
use downbeat_core::key::{ScheduleKey, Shard};
use downbeat_core::run::{Cause, Run, RunState};
use downbeat_core::schedule::Revision;
use downbeat_core::target::Destination;
use downbeat_scheduler::{Origin, Report, RunUpdate};
use rustc_hash::{FxHashMap, FxHashSet};

use super::destination::{Class, DestinationQueue, Item, Permit};
use super::limits::Limits;
use crate::settings::Settings;
use crate::targets::{Health, NoReport, target_at};

/// Past this, or with long to wait, a run is left on disk and read when its turn comes.
const MOST_BYTES: usize = 192 << 20;
const LONGEST_KEPT_ASLEEP: Duration = Duration::from_secs(2);
const TRY_AGAIN_AFTER: Duration = Duration::from_secs(1);
/// Maintenance looks at every run, so each run makes it a little rarer.
const BETWEEN_MAINTENANCE: Duration = Duration::from_secs(1);
const MAINTENANCE_DELAY_PER_RUN: Duration = Duration::from_micros(2);
/// Runs that are past their deadline, or not to be sent any more, end here and use none of their target's limits.
const ENDINGS: &str = "";

#[derive(Clone, Copy, Debug)]
pub struct Now {
    pub wall: Time,
    pub monotonic: Duration,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Mode {
    /// The lease is fresh.
    pub may_send: bool,
    pub on_hold: bool,
    pub leaving: bool,
}

pub enum Action {
    /// To be made, and given back to [`Queue::finish`] however it ends.
    Attempt(Attempt),
    Abort(i64),
    GrantCall(u64),
    Report(Box<Report>),
    /// The store must say what is next for this run.
    Reread(Shard, i64),
    /// Whether this destination has as many pending runs as it may.
    SetFull(Arc<str>, bool),
}

pub struct Attempt {
    /// Nothing if it has to be read from the store.
    pub run: Option<Box<Run>>,
    pub revision: Arc<Revision>,
    /// An attempt at it may have been made, and never reported.
    pub inherited: bool,
    /// An earlier attempt of its sequence is still out, and has to reach the target first.
    pub follows_another: bool,
    pub claim: Claim,
}

pub struct Finished {
    pub claim: Claim,
    pub result: Result<(Box<Report>, Health), NoReport>,
}

/// What an attempt occupies while it is out.
pub struct Claim {
    number: i64,
    destination: DestinationId,
    permit: Permit,
    order: Order,
    revision: Arc<Revision>,
}

impl Claim {
    pub fn number(&self) -> i64 {
        self.number
    }

    pub fn sequence(&self) -> Option<SequenceKey> {
        (self.order == Order::Sequence).then_some(SequenceKey(self.destination, self.permit.schedule()))
    }
}

pub struct Statistics {
    pub pending: usize,
    pub oldest_wait: Duration,
    pub open_breakers: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct DestinationId(u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SequenceKey(DestinationId, ScheduleKey);

/// How a run's attempts relate to those of its schedule's other runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Order {
    Any,
    OneAtATime,
    /// Many may be out, but they reach the target in the order of the runs' numbers.
    Sequence,
}

#[derive(Default)]
struct Sequence {
    /// The runs that are due or have failed a send. None goes before the first.
    waiting: BTreeSet<i64>,
    out: usize,
    /// Its destination holds an [`Item::Sequence`] for it.
    is_queued: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    Asleep,
    Queued,
    Out,
    Reported,
}

struct Entry {
    revision: Arc<Revision>,
    /// Nothing while it is left on disk.
    run: Option<Box<Run>>,
    pending_since: Option<Time>,
    /// After this it ends without waiting for its destination.
    deadline: Time,
    /// Tells its current [`Item`] from earlier ones.
    generation: u32,
    destination: DestinationId,
    stage: Stage,
    shard: Shard,
    class: Class,
    order: Order,
    inherited: bool,
    /// Its shard was released while it was out, so it gets no further attempt here.
    is_handed_over: bool,
}

impl Entry {
    fn sequence(&self) -> Option<SequenceKey> {
        (self.order == Order::Sequence).then_some(SequenceKey(self.destination, self.revision.key))
    }

    fn is_waiting(&self) -> bool {
        matches!(self.stage, Stage::Asleep | Stage::Queued)
    }

    /// Roughly how much memory its run takes.
    fn weight(&self) -> usize {
        self.run.as_deref().map_or(0, |run| {
            let detail = run.detail().map_or(0, |detail| 512 + detail.checkpoint.as_ref().map_or(0, String::len));
            size_of::<Run>() + run.events.as_deref().map_or(0, str::len) + detail
        })
    }
}

/// The deadline of a run that is not to be sent any more. Unlike any other, it holds during a hold.
const AT_ONCE: Time = Time::MIN;

struct Known {
    queue: DestinationQueue,
    /// Runs that have yet to start, queued or not.
    pending: usize,
}

/// What a destination has let go.
enum Next {
    Run(i64),
    Call(u64),
}

pub struct Queue {
    settings: Settings,
    mode: Mode,
    entries: FxHashMap<i64, Entry>,
    /// When each is due, with its number and generation.
    asleep: BinaryHeap<Reverse<(Time, i64, u32)>>,
    ids: FxHashMap<Arc<str>, DestinationId>,
    destinations: FxHashMap<DestinationId, Known>,
    /// Destinations that may have something to send.
    active: FxHashSet<DestinationId>,
    /// Destinations whose pending runs have crossed the limit, perhaps only while a run was replaced.
    crossed_limit: FxHashSet<DestinationId>,
    /// For each schedule that sends one at a time and has one out, the runs that wait for it. It goes by name, since
    /// the store's overlap rule forgets a deleted schedule, whose call may still be out when it is created again.
    one_at_a_time: FxHashMap<Box<str>, Vec<(i64, u32)>>,
    sequences: FxHashMap<SequenceKey, Sequence>,
    changed_sequences: FxHashSet<SequenceKey>,
    /// Workflows' calls, with a permit once they are out.
    calls: FxHashMap<u64, (DestinationId, Option<Permit>)>,
    actions: Vec<Action>,
    last_generation: u32,
    last_destination: u32,
    bytes: usize,
    maintenance_at: Duration,
}

impl Queue {
    pub fn new(settings: Settings) -> Queue {
        Queue {
            settings,
            mode: Mode::default(),
            entries: FxHashMap::default(),
            asleep: BinaryHeap::new(),
            ids: FxHashMap::default(),
            destinations: FxHashMap::default(),
            active: FxHashSet::default(),
            crossed_limit: FxHashSet::default(),
            one_at_a_time: FxHashMap::default(),
            sequences: FxHashMap::default(),
            changed_sequences: FxHashSet::default(),
            calls: FxHashMap::default(),
            actions: Vec::new(),
            last_generation: 0,
            last_destination: 0,
            bytes: 0,
            maintenance_at: Duration::ZERO,
        }
    }

    pub fn set_mode(&mut self, mode: Mode) {
        self.mode = mode;
    }

    pub fn run_count(&self) -> usize {
        self.entries.len()
    }

    pub fn has_sequence(&self, key: SequenceKey) -> bool {
        self.sequences.contains_key(&key)
    }

    pub fn take_actions(&mut self) -> Vec<Action> {
        std::mem::take(&mut self.actions)
    }

    /// Forgets the runs whose reports are now stored, and then takes in what the store says of runs.
    pub fn deliver(&mut self, reported: Vec<i64>, updates: Vec<RunUpdate>, now: Now) {
        reported.into_iter().for_each(|number| _ = self.remove(number));
        updates.into_iter().for_each(|update| self.update(update, now.wall));
    }

    pub fn forget_reported(&mut self) {
        self.remove_where(|entry| entry.stage == Stage::Reported);
    }

    /// Drops these shards' waiting runs. Returns those that are out, or not yet reported.
    pub fn hand_over(&mut self, shards: &[Shard]) -> Vec<(i64, Shard)> {
        let shards: FxHashSet<Shard> = shards.iter().copied().collect();
        self.remove_where(|entry| entry.is_waiting() && shards.contains(&entry.shard));
        let in_flight = self.entries.iter_mut().filter(|(_, entry)| shards.contains(&entry.shard));
        let mark = |(&number, entry): (&i64, &mut Entry)| {
            entry.is_handed_over = true;
            (number, entry.shard)
        };
        in_flight.map(mark).collect()
    }

    /// Drops these shards' waiting runs, and aborts their attempts.
    pub fn abandon(&mut self, shards: &[Shard]) {
        let in_flight = self.hand_over(shards);
        self.actions.extend(in_flight.into_iter().map(|(number, _)| Action::Abort(number)));
    }

    /// Queues a workflow's call to `host:port`, beside the starts that go there.
    pub fn request_call(&mut self, id: u64, host: &str, schedule: ScheduleKey) {
        let destination = self.destination_id(host, |settings| settings.concurrency);
        self.calls.insert(id, (destination, None));
        self.activate(destination).push(schedule, Class::Call, Item::Call(id));
    }

    /// The call is over, or is no longer wanted.
    pub fn end_call(&mut self, id: u64, now: Now) {
        if let Some((destination, Some(permit))) = self.calls.remove(&id) {
            self.activate(destination).release(permit, Health::Unknown, now.monotonic);
        }
    }

    pub fn finish(&mut self, Finished { claim, result }: Finished, now: Now) {
        self.release(&claim, result.as_ref().map_or(Health::Unknown, |&(_, health)| health), now.monotonic);
        let number = claim.number;
        let Some(entry) = self.entries.get_mut(&number).filter(|entry| entry.stage == Stage::Out) else { return };
        entry.stage = Stage::Reported;
        let (destination, sequence) = (entry.destination, entry.sequence());
        match result {
            // A run that will be tried again stays in the count of pending runs, and in its sequence.
            Ok((report, _)) if report.run.state == RunState::Pending => self.actions.push(Action::Report(report)),
            Ok((report, _)) => {
                if entry.pending_since.take().is_some() {
                    self.count_pending(destination, -1);
                }
                return self.actions.push(Action::Report(report));
            }
            Err(NoReport::TryAgain) if !entry.is_handed_over && !self.mode.leaving => {
                entry.stage = Stage::Asleep;
                entry.inherited = true;
                self.asleep.push(Reverse((now.wall + TRY_AGAIN_AFTER, number, entry.generation)));
            }
            Err(_) => return self.actions.push(Action::Reread(entry.shard, number)),
        }
        self.set_in_sequence(sequence, number, true);
    }

    /// Lets go what may go now. Returns how long until time alone may let more go.
    pub fn poll(&mut self, now: Now) -> Duration {
        for known in self.crossed_limit.drain().filter_map(|id| self.destinations.get(&id)) {
            self.actions.push(Action::SetFull(known.queue.name().clone(), known.pending >= self.settings.most_pending));
        }
        while let Some(&Reverse((_, number, generation))) = self.asleep.peek().filter(|next| next.0.0 <= now.wall) {
            self.asleep.pop();
            if self.entries.get(&number).is_some_and(|entry| entry.generation == generation) {
                self.enqueue(number, now.wall);
            }
        }
        std::mem::take(&mut self.changed_sequences).into_iter().for_each(|key| self.queue_sequence(key));
        if !self.mode.may_send {
            return Duration::MAX;
        }
        let mut pause = self.asleep.peek().map_or(Duration::MAX, |Reverse((due, ..))| due.since(now.wall));
        for id in Vec::from_iter(self.active.iter().copied()) {
            while self.send_next(id, now.monotonic) {}
            match self.destinations[&id].queue.next_change(now.monotonic) {
                Some(wait) => pause = pause.min(wait),
                None => _ = self.active.remove(&id),
            }
        }
        pause
    }

    /// If it is time to: ends runs whose deadline passed while they were queued, and frees what is unused.
    pub fn maintain(&mut self, now: Now) -> Option<Statistics> {
        if now.monotonic < self.maintenance_at {
            return None;
        }
        self.maintenance_at =
            now.monotonic + BETWEEN_MAINTENANCE + MAINTENANCE_DELAY_PER_RUN * self.entries.len() as u32;
        let (mut overdue, mut oldest) = (Vec::new(), now.wall);
        for (&number, entry) in &self.entries {
            if entry.stage == Stage::Queued && entry.deadline != AT_ONCE && self.must_end(entry, now.wall) {
                overdue.push(number);
            }
            // A first call that takes minutes is the target at work, and no sign of a backlog.
            if entry.stage != Stage::Out || entry.class == Class::Again {
                oldest = entry.pending_since.map_or(oldest, |since| since.min(oldest));
            }
        }
        overdue.sort_unstable();
        overdue.into_iter().for_each(|number| self.enqueue(number, now.wall));
        let mut in_use: FxHashSet<DestinationId> = self.entries.values().map(|entry| entry.destination).collect();
        in_use.extend(self.active.iter().chain(&self.crossed_limit));
        self.destinations.retain(|id, known| known.queue.maintain(now.monotonic) || in_use.contains(id));
        self.ids.retain(|_, id| self.destinations.contains_key(id));
        if self.asleep.len() > 2 * self.entries.len() + 1024 {
            self.asleep.retain(|Reverse((_, number, generation))| {
                self.entries.get(number).is_some_and(|entry| entry.generation == *generation)
            });
        }
        if self.entries.capacity() > 8 * self.entries.len() + 4096 {
            self.entries.shrink_to_fit();
        }
        Some(Statistics {
            pending: self.destinations.values().map(|known| known.pending).sum(),
            oldest_wait: now.wall.since(oldest),
            open_breakers: self.destinations.values().map(|known| known.queue.open_breakers()).sum(),
        })
    }

    fn update(&mut self, RunUpdate { run, revision, origin }: RunUpdate, now: Time) {
        let (number, has_ended, schedule) = (run.id.number, run.state.has_ended(), &revision.schedule);
        let destination = Destination::of(schedule, self.settings.conductor.is_some());
        let mut inherited = origin == Origin::Found;
        if let Some(known) = self.entries.get(&number) {
            if known.stage == Stage::Out && has_ended && matches!(destination, Destination::Workflow(_)) {
                self.actions.push(Action::Abort(number));
            }
            // An attempt's report brings a fresh update, so nothing is lost by passing over this one.
            if !known.is_waiting() || (origin != Origin::Announced && !has_ended) {
                return;
            }
            inherited |= self.remove(number).is_some_and(|old| old.inherited);
        }
        let Some(due) = run.due_at.filter(|_| !has_ended) else { return };
        let (is_pending, is_http) = (run.state == RunState::Pending, matches!(destination, Destination::Http(_)));
        let class = match run.attempts {
            _ if run.stop.is_some() || !is_pending => Class::Again,
            _ if run.is_paced() => Class::Replay,
            0 => Class::Live,
            _ => Class::Again,
        };
        let order = match class {
            Class::Replay if run.cause == Cause::Catchup || run.was_kept() => Order::OneAtATime,
            _ if is_http && schedule.is_exclusive() => Order::OneAtATime,
            Class::Live | Class::Again if is_pending && schedule.target.keeps_order() => Order::Sequence,
            _ => Order::Any,
        };
        let may_be_at_conductor = run.is_in_doubt() || (inherited && !is_http);
        let deadline = match run.last_try(&schedule.policies) {
            _ if run.is_past_sending(schedule) && !may_be_at_conductor => AT_ONCE,
            _ if run.is_paced() && run.is_untried() => Time::MAX,
            last_try => last_try,
        };
        let destination =
            self.destination_id(&destination.name(), |settings| target_at(destination).default_concurrency(settings));
        let (generation, has_failed) = (self.next_generation(), run.attempts > 0);
        let is_kept = due <= now + LONGEST_KEPT_ASLEEP && self.bytes <= MOST_BYTES;
        let entry = Entry {
            revision,
            pending_since: is_pending.then(|| run.released_at()),
            deadline,
            generation,
            destination,
            stage: Stage::Asleep,
            shard: run.shard,
            class,
            order,
            inherited,
            is_handed_over: false,
            run: is_kept.then(|| Box::new(run)),
        };
        self.bytes += entry.weight();
        self.count_pending(destination, isize::from(is_pending));
        self.set_in_sequence(entry.sequence().filter(|_| has_failed), number, true);
        self.entries.insert(number, entry);
        if due <= now { self.enqueue(number, now) } else { self.asleep.push(Reverse((due, number, generation))) }
    }

    fn must_end(&self, entry: &Entry, now: Time) -> bool {
        entry.deadline == AT_ONCE || (entry.deadline <= now && !self.mode.on_hold)
    }

    fn enqueue(&mut self, number: i64, now: Time) {
        let (generation, must_end) = (self.next_generation(), self.must_end(&self.entries[&number], now));
        let entry = self.entries.get_mut(&number).expect("it has just been looked up");
        entry.stage = Stage::Queued;
        entry.generation = generation;
        let (schedule, sequence, item) = (entry.revision.key, entry.sequence(), Item::Run { number, generation });
        let (destination, class) = (entry.destination, entry.class);
        if must_end {
            entry.order = Order::Any;
            entry.deadline = AT_ONCE;
            let endings = self.destination_id(ENDINGS, |settings| settings.concurrency);
            self.activate(endings).push(schedule, Class::Live, item);
        } else if sequence.is_none() {
            self.activate(destination).push(schedule, class, item);
        }
        self.set_in_sequence(sequence, number, !must_end);
    }

    /// Returns whether anything went.
    fn send_next(&mut self, destination: DestinationId, now: Duration) -> bool {
        let Queue { entries, destinations, sequences, one_at_a_time, calls, changed_sequences, .. } = self;
        let queue = &mut destinations.get_mut(&destination).expect("an active destination is kept").queue;
        let accept = |schedule, item| match item {
            Item::Call(id) => calls.contains_key(&id).then_some(Next::Call(id)),
            Item::Sequence => {
                let key = SequenceKey(destination, schedule);
                let sequence = sequences.get_mut(&key)?;
                sequence.is_queued = false;
                if !sequence.is_ready(entries) {
                    changed_sequences.insert(key);
                    return None;
                }
                sequence.waiting.pop_first().map(Next::Run)
            }
            Item::Run { number, generation } => {
                let entry = entries.get(&number).filter(|entry| entry.generation == generation)?;
                let name = &entry.revision.schedule.name;
                if entry.order == Order::OneAtATime {
                    if let Some(behind) = one_at_a_time.get_mut(name) {
                        behind.push((number, generation));
                        return None;
                    }
                    one_at_a_time.insert(name.clone(), Vec::new());
                }
                Some(Next::Run(number))
            }
        };
        match queue.pop(self.mode.on_hold && &**queue.name() != ENDINGS, now, accept) {
            None => return false,
            Some((Next::Run(number), permit)) => self.begin_attempt(number, destination, permit),
            Some((Next::Call(id), permit)) => {
                self.calls.insert(id, (destination, Some(permit)));
                self.actions.push(Action::GrantCall(id));
            }
        }
        true
    }

    fn begin_attempt(&mut self, number: i64, destination: DestinationId, permit: Permit) {
        let entry = self.entries.get_mut(&number).expect("it has just been accepted");
        self.bytes -= entry.weight();
        entry.stage = Stage::Out;
        let (run, revision, inherited) = (entry.run.take(), entry.revision.clone(), entry.inherited);
        let claim = Claim { number, destination, permit, order: entry.order, revision: revision.clone() };
        let follows_another = claim.sequence().is_some_and(|key| {
            let sequence = self.sequences.entry(key).or_default();
            sequence.out += 1;
            let follows_another = sequence.out > 1;
            self.queue_sequence(key);
            follows_another
        });
        self.actions.push(Action::Attempt(Attempt { run, revision, inherited, follows_another, claim }));
    }

    fn release(&mut self, claim: &Claim, health: Health, now: Duration) {
        // After a panic, attempts from before it still end.
        if let Some(Known { queue, .. }) = self.destinations.get_mut(&claim.destination) {
            queue.release(claim.permit, if &**queue.name() == ENDINGS { Health::Unknown } else { health }, now);
            self.active.insert(claim.destination);
        }
        if let Some(key) = claim.sequence() {
            self.sequences.entry(key).and_modify(|sequence| sequence.out = sequence.out.saturating_sub(1));
            self.changed_sequences.insert(key);
        }
        if claim.order == Order::OneAtATime {
            let behind = self.one_at_a_time.remove(&claim.revision.schedule.name).unwrap_or_default();
            for (number, generation) in behind.into_iter().rev() {
                if let Some(entry) = self.entries.get(&number).filter(|entry| entry.generation == generation) {
                    let (schedule, class) = (entry.revision.key, entry.class);
                    self.activate(entry.destination).push_front(schedule, class, Item::Run { number, generation });
                }
            }
        }
    }

    fn set_in_sequence(&mut self, key: Option<SequenceKey>, number: i64, is_in: bool) {
        let Some(key) = key else { return };
        let waiting = &mut self.sequences.entry(key).or_default().waiting;
        _ = if is_in { waiting.insert(number) } else { waiting.remove(&number) };
        self.changed_sequences.insert(key);
    }

    /// Queues a sequence at its destination if its first run may go, and drops one that is unused.
    fn queue_sequence(&mut self, key @ SequenceKey(destination, schedule): SequenceKey) {
        let Some(sequence) = self.sequences.get_mut(&key).filter(|sequence| !sequence.is_queued) else { return };
        if sequence.is_ready(&self.entries) {
            sequence.is_queued = true;
            self.activate(destination).push(schedule, Class::Live, Item::Sequence);
        } else if sequence.waiting.is_empty() && sequence.out == 0 {
            self.sequences.remove(&key);
        }
    }

    fn remove(&mut self, number: i64) -> Option<Entry> {
        let entry = self.entries.remove(&number)?;
        self.bytes -= entry.weight();
        if entry.pending_since.is_some() {
            self.count_pending(entry.destination, -1);
            self.set_in_sequence(entry.sequence(), number, false);
        }
        Some(entry)
    }

    fn remove_where(&mut self, is_removed: impl Fn(&Entry) -> bool) {
        let numbers = self.entries.iter().filter(|(_, entry)| is_removed(entry)).map(|(&number, _)| number);
        Vec::from_iter(numbers).into_iter().for_each(|number| _ = self.remove(number));
    }

    fn count_pending(&mut self, id: DestinationId, change: isize) {
        let known = self.destinations.get_mut(&id).expect("a run's destination is kept");
        let was_full = known.pending >= self.settings.most_pending;
        known.pending = known.pending.saturating_add_signed(change);
        if was_full != (known.pending >= self.settings.most_pending) {
            self.crossed_limit.insert(id);
        }
    }

    fn destination_id(&mut self, name: &str, default_concurrency: impl FnOnce(&Settings) -> usize) -> DestinationId {
        if let Some(&id) = self.ids.get(name) {
            return id;
        }
        self.last_destination = self.last_destination.wrapping_add(1);
        let (id, limit) = (DestinationId(self.last_destination), self.settings.limits.get(name).copied());
        let limits = Limits::new(limit.unwrap_or_default(), default_concurrency(&self.settings));
        let queue = DestinationQueue::new(name.into(), limits);
        self.ids.insert(queue.name().clone(), id);
        self.destinations.insert(id, Known { queue, pending: 0 });
        id
    }

    fn activate(&mut self, id: DestinationId) -> &mut DestinationQueue {
        self.active.insert(id);
        &mut self.destinations.get_mut(&id).expect("a destination in use is kept").queue
    }

    fn next_generation(&mut self) -> u32 {
        self.last_generation = self.last_generation.wrapping_add(1);
        self.last_generation
    }
}

impl Sequence {
    fn is_ready(&self, entries: &FxHashMap<i64, Entry>) -> bool {
        self.waiting.first().and_then(|first| entries.get(first)).is_some_and(|entry| entry.stage == Stage::Queued)
    }
}

#[cfg(test)]
mod tests;

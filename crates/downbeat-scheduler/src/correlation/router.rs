//! One step of the correlator: it routes matches to their shards, deduplicates them, offers them to their pools, and
//! turns what the pools let out into [`Changes`].

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use downbeat_core::event::Event;
use downbeat_core::firing::MAY_HAVE_RUN;
use downbeat_core::key::{ScheduleKey, Shard, ShardSet};
use downbeat_core::on::{Affinity, Dropped, Hit, Outcome, Verdict};
use downbeat_core::run_id::{Numbers, RunId};
use downbeat_core::{Time, own_event};
use downbeat_store::tables::journal::{DuplicateKey, Identity, duplicate_key};
use downbeat_store::tables::{schedules, waiting};
use downbeat_store::{AsideKind, Fate, Result, SetAside, Sql, StoreError};
use rustc_hash::FxHashMap;

use super::arrival::{Arrival, Body};
use super::batch::{Batch, EventCursor, Unreadable};
use super::buffers::Buffers;
use super::changes::{Assumed, Changes, OVER_LIMIT, Start};
use super::dedup::DuplicateKeys;
use super::load::Load;
use super::recent::Recent;
use crate::inbox::{Forwarded, InboxEvents, Matched, Past};
use crate::settings::SchedulerSettings;
use crate::subscriptions::{MOST_WEIGHT, Prepared, Subscription, Subscriptions, weight_of};

/// One step spends about this long on `until` conditions. Further events for them wait in the backlog.
const TIME_FOR_CONDITIONS: Duration = Duration::from_millis(20);
/// Reading more of a backlog than this is wasted if each event takes an evaluation.
const MOST_EVALUATIONS: usize = 500;

/// What the correlator keeps in memory, and can rebuild from the store.
pub struct Memory {
    pub load: Load,
    pub keys: DuplicateKeys,
    pub buffers: Buffers,
    pub recent: Recent,
    /// For waiting rows.
    pub ids: Numbers,
    /// Samples have been kept for the time up to this.
    pub sampled_until: Time,
}

/// What a step has done to [`Memory`], which must be undone if its changes are not committed.
#[derive(Default)]
pub struct Undo {
    pub keys: Vec<DuplicateKey>,
    /// Those whose waiting events changed.
    pub shards: ShardSet,
}

/// An event that a schedule's filter matched.
struct Match<'s> {
    subscription: &'s Subscription,
    hit: Hit,
    body: Body,
    identity: Identity,
    duplicate_key: DuplicateKey,
    past: Past,
}

/// What a pool let out, and the time at which it did.
struct Output<'s> {
    subscription: &'s Subscription,
    outcome: Outcome,
    at: Time,
}

pub struct Router<'a> {
    memory: &'a mut Memory,
    undo: &'a mut Undo,
    subscriptions: &'a Subscriptions,
    settings: &'a SchedulerSettings,
    now: Time,
    restored_at: Time,
    /// The inbox may hold events that were acknowledged before those of this step came.
    is_behind_inbox: bool,
    weight: usize,
    spent_on_conditions: Duration,
    matches: Vec<(Shard, Match<'a>)>,
    /// The waiting events that this step has in hand, by id.
    arrivals: FxHashMap<i64, Arrival>,
    outputs: Vec<Output<'a>>,
    outgoing: BTreeMap<Shard, InboxEvents>,
    changes: Changes,
}

impl<'a> Router<'a> {
    pub fn new(
        memory: &'a mut Memory,
        undo: &'a mut Undo,
        subscriptions: &'a Subscriptions,
        settings: &'a SchedulerSettings,
        restored_at: Time,
    ) -> Router<'a> {
        let now = (settings.node_clock)();
        Router {
            memory,
            undo,
            subscriptions,
            settings,
            now,
            restored_at,
            is_behind_inbox: false,
            weight: 0,
            spent_on_conditions: Duration::ZERO,
            matches: Vec::new(),
            arrivals: FxHashMap::default(),
            outputs: Vec::new(),
            outgoing: BTreeMap::new(),
            changes: Changes { decided_at: now, ..Changes::default() },
        }
    }

    /// Events whose order matters then join the inbox, where they would overtake it.
    pub fn stay_behind_inbox(&mut self) {
        self.is_behind_inbox = true;
    }

    pub fn is_full(&self) -> bool {
        self.weight >= MOST_WEIGHT
    }

    // What a step can start from

    /// Returns where to go on, if there was no room for all of it.
    pub fn take_batch(&mut self, batch: &Batch, from: EventCursor) -> Option<EventCursor> {
        let mut schedule = from.schedule;
        for (event, prepared) in batch.events.iter().enumerate().skip(from.event) {
            if let Some(next) = self.take_event(prepared, schedule.take()) {
                return Some(EventCursor { event, schedule: next });
            }
        }
        for (index, Unreadable { origin, reason, body }) in batch.unreadable.iter().enumerate() {
            let event = batch.events.len() + index;
            if event >= from.event {
                if self.is_full() {
                    return Some(EventCursor { event, schedule: None });
                }
                self.unreadable(origin, reason, body);
            }
        }
        self.changes.gaps.extend_from_slice(&batch.gaps);
        self.changes.first_positions.extend_from_slice(&batch.first_positions);
        self.changes.positions.extend_from_slice(&batch.positions);
        None
    }

    /// Returns where to go on, if there was no room for all of it. Its matches are always taken whole.
    pub fn take_message(&mut self, id: i64, shard: Shard, json: &[u8], from: EventCursor) -> Option<EventCursor> {
        self.changes.shards.insert(shard);
        let message: InboxEvents = serde_json::from_slice(json).unwrap_or_else(|error| {
            self.unreadable("the inbox", &error.to_string(), json);
            InboxEvents::default()
        });
        let before_restore = Some(RunId::time_of(id)).filter(|&at| at < self.restored_at);
        let mut schedule = from.schedule;
        for (index, json) in message.events.iter().enumerate().skip(from.event) {
            let Some(event) = self.parse("emit", json) else { continue };
            let prepared = Prepared { arrived_at: before_restore, ..self.subscriptions.prepare(event) };
            // One of these is raised without evaluating any filter's expression, so it may be for nobody.
            if prepared.matches.is_empty() && prepared.event.source() == own_event::SOURCE {
                continue;
            }
            if let Some(next) = self.take_event(&prepared, schedule.take()) {
                return Some(EventCursor { event: index, schedule: next });
            }
        }
        for forwarded in message.matches {
            let past = forwarded.past();
            self.take_forwarded(forwarded, Past { arrived_at: past.arrived_at.or(before_restore), ..past });
        }
        self.changes.handled_messages.push(id);
        None
    }

    /// Offers the first events of some backlogs to their pools.
    pub fn take_backlogs(&mut self, sql: &mut Sql) -> Result<()> {
        let subscriptions = self.subscriptions;
        let has_condition = |key| subscriptions.get(key).is_some_and(|it| it.trigger.has_condition());
        let page =
            self.memory.buffers.backlog_page(|key| if has_condition(key) { MOST_EVALUATIONS } else { usize::MAX });
        let ids = page.iter().flat_map(|(_, events)| events).map(|&(id, _)| id);
        let rows = waiting::by_id(sql, ids.filter(|&id| self.memory.recent.get(id).is_none()))?;
        let rows: FxHashMap<_, _> = rows.into_iter().map(|row| (row.id, row)).collect();
        let unsubscribed = page.iter().map(|&(key, _)| key).filter(|&key| subscriptions.get(key).is_none());
        let still_there = schedules::existing(sql, unsubscribed)?;

        for (key, events) in page {
            if self.is_full() || self.spent_on_conditions >= TIME_FOR_CONDITIONS {
                break;
            }
            let is_deleted = subscriptions.get(key).is_none() && !still_there.contains(&key);
            for (id, shard) in events {
                self.assume(key, shard);
                self.undo.shards.insert(shard);
                let found = match rows.get(&id).filter(|_| !is_deleted) {
                    Some(row) => Arrival::from_row(row)
                        .inspect_err(|invalid| self.unreadable("a waiting event", &invalid.to_string(), &row.json))
                        .ok(),
                    None => self.memory.recent.get(id).filter(|_| !is_deleted).cloned(),
                };
                let is_taken = match found {
                    Some(arrival) => self.take_waiting(id, arrival),
                    None => self.delete_row(id),
                };
                if !is_taken {
                    break;
                }
                self.memory.buffers.pop_backlog(key);
            }
            self.memory.buffers.end_turn();
        }
        Ok(())
    }

    /// Lets out what has expired, gone quiet or waited long enough.
    pub fn take_deadlines(&mut self) {
        while let Some((at, key, shard)) = self.memory.buffers.next_deadline().filter(|&(at, ..)| at <= self.now) {
            let subscription = self.subscriptions.get(key).expect("pools follow the subscriptions");
            if self.is_full() {
                break;
            }
            self.assume(key, shard);
            self.advance(subscription, shard, at);
        }
    }

    // Routing

    /// A new event, for the schedules from `first` on that match it now. Returns where to go on, if it must.
    fn take_event(&mut self, prepared: &Prepared, first: Option<ScheduleKey>) -> Option<Option<ScheduleKey>> {
        if self.is_full() {
            return Some(first);
        }
        let (arrived_at, is_current) = (prepared.arrived_at, prepared.version == self.subscriptions.version());
        let prepared = if is_current {
            Cow::Borrowed(prepared)
        } else {
            Cow::Owned(self.subscriptions.prepare(prepared.event.clone()))
        };
        let Prepared { event, identity, fingerprint, matches, .. } = &*prepared;
        self.changes.received += u64::from(first.is_none());
        if matches.is_empty() && first.is_none() {
            self.changes.unmatched += 1;
            if self.take_sample() {
                let sample = SetAside::event(
                    AsideKind::Unmatched,
                    Identity::of(event),
                    event.json(),
                    None,
                    "no filter matched it",
                );
                self.changes.samples.push(sample);
            }
        }
        for (revision, verdict) in matches.iter().filter(|(revision, _)| Some(revision.key) >= first) {
            if self.is_full() {
                return Some(Some(revision.key));
            }
            self.judge(
                revision.key,
                verdict.clone(),
                event,
                (*identity, *fingerprint),
                Past { arrived_at, ..Past::default() },
            );
        }
        None
    }

    fn take_sample(&mut self) -> bool {
        let Some(price) = Duration::from_secs(1).checked_div(self.settings.samples_per_second) else { return false };
        let paid_until = self.memory.sampled_until.clamp(self.now - Duration::from_secs(60), self.now) + price;
        if paid_until <= self.now {
            self.memory.sampled_until = paid_until;
        }
        paid_until <= self.now
    }

    fn take_forwarded(&mut self, Forwarded { schedule, event, matched, .. }: Forwarded, past: Past) {
        match (self.subscriptions.get(schedule), matched) {
            (Some(subscription), Some(Matched(routing, hit, identity, duplicate_key)))
                if routing == subscription.routing && subscription.trigger.could_give(&hit) =>
            {
                self.route(Match {
                    subscription,
                    hit,
                    body: Body::Text(event.get().into()),
                    identity,
                    duplicate_key,
                    past,
                });
            }
            (subscription, _) => {
                if let Some(event) = self.parse("the inbox", event.get()) {
                    let verdict = subscription.map_or(Verdict::Miss, |it| it.trigger.test(&event));
                    self.judge(schedule, verdict, &event, (Identity::of(&event), event.fingerprint()), past);
                }
            }
        }
    }

    /// Routes a hit, and sets anything else aside.
    fn judge(
        &mut self,
        key: ScheduleKey,
        verdict: Verdict,
        event: &Event,
        (identity, fingerprint): (Identity, [u8; 16]),
        past: Past,
    ) {
        let subscription = self.subscriptions.get(key);
        let reason = match (verdict, subscription) {
            (Verdict::Hit(_), _) if own_event::chain(event).contains(&key) => {
                "a run of this schedule led to the event, so starting on it would make a loop".into()
            }
            (Verdict::Hit(hit), Some(subscription)) => {
                let (body, duplicate_key) = (Body::Parsed(event.clone()), duplicate_key(fingerprint, key));
                return self.route(Match { subscription, hit, body, identity, duplicate_key, past });
            }
            (Verdict::Fault(reason), _) => reason,
            _ => "the schedule's trigger has changed, and does not match it".into(),
        };
        self.weight += weight_of(event.json().len());
        let record =
            SetAside::event(AsideKind::Refused, identity, event.json(), subscription.map(|it| &*it.revision), &reason);
        self.changes.set_aside.push((
            SetAside { schedule: Some(key), accepted_at: past.accepted_at, ..record },
            past.waiting_since().is_some(),
        ));
    }

    /// Keeps a match for this step, or sends it to the inbox of its shard.
    fn route(&mut self, matched: Match<'a>) {
        let Match { subscription, ref hit, ref body, identity, duplicate_key, past } = matched;
        let (key, shard) = (subscription.revision.key, subscription.shard(hit, identity));
        self.weight += weight_of(body.json().len());
        let would_overtake = self.is_behind_inbox && subscription.trigger.depends_on_order();
        if !would_overtake && self.memory.load.can_take(shard, key, hit.affinity() == Affinity::Stateless) {
            self.matches.push((shard, matched));
        } else {
            let how = Matched(subscription.routing, hit.clone(), identity, duplicate_key);
            self.outgoing.entry(shard).or_default().matches.push(Forwarded::new(key, body.json(), Some(how), past));
        }
    }

    /// For an event from the store, where one that is damaged must not hold up the others.
    fn parse(&mut self, origin: &str, json: &str) -> Option<Event> {
        Event::from_json(json.as_bytes())
            .inspect_err(|why| self.unreadable(origin, &why.to_string(), json.as_bytes()))
            .ok()
    }

    fn unreadable(&mut self, origin: &str, reason: &str, body: &[u8]) {
        self.weight += weight_of(body.len());
        self.changes.set_aside.push((SetAside::unreadable(origin, reason, body.into()), false));
    }

    /// Makes the commit depend on the shard's term and the schedule's trigger.
    fn assume(&mut self, key: ScheduleKey, shard: Shard) {
        self.changes.shards.insert(shard);
        let routing = || self.subscriptions.get(key).map(|it| it.routing);
        self.changes.schedules.entry(key).or_insert_with(|| Assumed { routing: routing(), waiting: 0 });
    }

    // Deduplication

    fn accept_matches(&mut self) {
        let matches = std::mem::take(&mut self.matches);
        // Looking the keys up in one loop lets their cache misses overlap.
        let is_new = |(_, Match { duplicate_key, past, .. }): &(Shard, Match)| {
            past.waiting_since().is_some() || self.memory.keys.insert(*duplicate_key, self.now, past.accepted_at)
        };
        let are_new: Vec<bool> = matches.iter().map(is_new).collect();
        for ((shard, matched), is_new) in matches.into_iter().zip(are_new) {
            self.accept(shard, matched, is_new);
        }
    }

    fn accept(
        &mut self,
        shard: Shard,
        Match { subscription, hit, body, identity, duplicate_key, past }: Match<'a>,
        is_new: bool,
    ) {
        let Subscription { revision, trigger, paused, routing, .. } = subscription;
        let duplicate_key = Some(duplicate_key).filter(|_| is_new && past.waiting_since().is_none());
        self.undo.keys.extend(duplicate_key);
        self.assume(revision.key, shard);
        let mut arrival = Arrival {
            schedule: revision.key,
            shard,
            routing: *routing,
            at: past.waiting_since().or(past.arrived_at).unwrap_or(self.now),
            body,
            identity,
            duplicate_key,
            shared_keys: shared_keys(&hit),
            deferred: false,
            has_row: false,
        };
        if !is_new {
            return self.note(&arrival, Fate::Duplicate);
        }
        let is_unwanted = (*paused && trigger.skips_while_paused()) || !revision.schedule.within_bounds(self.now);
        if is_unwanted && !past.replayed && past.accepted_at.is_none() {
            return self.note(&arrival, Fate::Skipped);
        }
        if let Some(note) = hit.note() {
            self.changes.samples.push(SetAside::event(
                AsideKind::Noted,
                identity,
                arrival.body.json(),
                Some(revision),
                note,
            ));
        }
        if hit.affinity() == Affinity::Stateless {
            let at = arrival.at;
            return self.start(subscription, Start::from_buf([arrival]), at);
        }
        let id = self.memory.ids.number(self.now);
        if self.memory.buffers.has_backlog(revision.key) || !self.offer(subscription, id, &arrival, hit, true) {
            if self.memory.buffers.waiting_at(revision.key) >= self.settings.most_waiting {
                return self.set_aside(subscription, &arrival, AsideKind::Refused, OVER_LIMIT);
            }
            self.undo.shards.insert(shard);
            self.memory.buffers.defer(revision.key, shard, id, arrival.body.json().len());
            arrival.deferred = true;
        }
        self.arrivals.insert(id, arrival);
    }

    // Pools

    /// A stored event: back into its pool, or on to where a changed trigger puts it. Returns false if it must wait.
    fn take_waiting(&mut self, id: i64, mut arrival: Arrival) -> bool {
        let Ok(event) = arrival.body.event() else {
            self.unreadable("a waiting event", "it is not a CloudEvent", arrival.body.json().as_bytes());
            return self.delete_row(id);
        };
        let (key, subscription) = (arrival.schedule, self.subscriptions.get(arrival.schedule));
        if subscription.is_none_or(|it| it.routing != arrival.routing) && self.memory.buffers.is_superseded(key, id) {
            self.note(&arrival, Fate::Superseded);
            return self.delete_row(id);
        }
        let verdict = subscription.map_or(Verdict::Miss, |it| it.trigger.test(&event));
        if let (Some(subscription), Verdict::Hit(hit)) = (subscription, &verdict) {
            let (shard, has_moved) =
                (subscription.shard(hit, arrival.identity), subscription.routing != arrival.routing);
            // Offering it here and now keeps it ahead of the later events in the backlog.
            if !has_moved || self.memory.load.is_loaded(shard) {
                let is_new_to_pool = arrival.deferred || has_moved;
                if has_moved {
                    (arrival.shard, arrival.routing, arrival.shared_keys) =
                        (shard, subscription.routing, shared_keys(hit));
                    self.assume(key, shard);
                }
                if !self.offer(subscription, id, &arrival, hit.clone(), is_new_to_pool) {
                    return false;
                }
                if has_moved {
                    arrival.has_row = false;
                    self.delete_row(id);
                } else if arrival.deferred && subscription.trigger.has_condition() {
                    self.changes.evaluated.push(id);
                }
                self.arrivals.insert(id, Arrival { deferred: false, ..arrival });
                return true;
            }
        }
        let past = Past { accepted_at: Some(arrival.at), ..Past::default() };
        self.judge(key, verdict, &event, (arrival.identity, event.fingerprint()), past);
        self.delete_row(id)
    }

    /// Returns true, as [`Router::take_waiting`] does for an event that it has dealt with.
    fn delete_row(&mut self, id: i64) -> bool {
        self.memory.recent.take(id);
        self.changes.left.push(id);
        true
    }

    /// Returns false, and leaves the event out, if this step has no room or no time for it.
    fn offer(&mut self, subscription: &'a Subscription, id: i64, arrival: &Arrival, hit: Hit, is_new: bool) -> bool {
        let (&Arrival { schedule, shard, at, .. }, json) = (arrival, arrival.body.json());
        let evaluates = is_new && subscription.trigger.has_condition();
        if self.weight >= 2 * MOST_WEIGHT || (evaluates && self.spent_on_conditions >= TIME_FOR_CONDITIONS) {
            return false;
        }
        let is_full =
            self.memory.buffers.waiting_at(schedule) >= self.settings.most_waiting + usize::from(arrival.has_row);
        let heaviest = self.memory.buffers.heaviest_at(schedule);
        let (mut hit, mut outcomes, began) = (Some(hit), Vec::new(), evaluates.then(Instant::now));
        loop {
            self.undo.shards.insert(shard);
            let overdue = self.memory.buffers.change(subscription, shard, json.len(), |pool| {
                let (overdue, before) = (pool.next_deadline().filter(|&deadline| deadline <= at), pool.len());
                match hit.take_if(|_| overdue.is_none()) {
                    Some(hit) if is_new => pool.offer(id, at, hit, json, &mut outcomes),
                    Some(hit) => pool.restore(id, at, hit, json, &mut outcomes),
                    None => return overdue,
                }
                // Past the limit, room is made by letting out now whatever would have come out next.
                if let Some(next) = pool.next_deadline().filter(|_| is_full && pool.len() > before) {
                    let first = outcomes.len();
                    pool.advance(next, &mut outcomes);
                    for outcome in &mut outcomes[first..] {
                        if let Outcome::Drop { reason, .. } = outcome {
                            *reason = Dropped::OverLimit;
                        }
                    }
                }
                None
            });
            let Some(deadline) = overdue else { break };
            self.advance(subscription, shard, deadline);
            if self.weight >= 2 * MOST_WEIGHT {
                return false;
            }
        }
        self.spent_on_conditions += began.map_or(Duration::ZERO, |began| began.elapsed());
        // The event's own weight was counted when it was routed.
        let others =
            outcomes.iter().flat_map(Outcome::ids).filter(|&other| *other != id && !self.arrivals.contains_key(other));
        self.weight += heaviest * others.count();
        self.outputs.extend(outcomes.into_iter().map(|outcome| Output { subscription, outcome, at }));
        true
    }

    /// Takes a pool to one of its deadlines. No more can be due at one time than one step let in.
    fn advance(&mut self, subscription: &'a Subscription, shard: Shard, to: Time) {
        let (heaviest, mut outcomes) = (self.memory.buffers.heaviest_at(subscription.revision.key), Vec::new());
        self.undo.shards.insert(shard);
        self.memory.buffers.change(subscription, shard, 0, |pool| pool.advance(to, &mut outcomes));
        self.weight += heaviest * outcomes.iter().map(|outcome| outcome.ids().len()).sum::<usize>();
        self.outputs.extend(outcomes.into_iter().map(|outcome| Output { subscription, outcome, at: to }));
    }

    // What the pools let out

    fn carry_out_outputs(&mut self, sql: &mut Sql) -> Result<()> {
        let outputs = std::mem::take(&mut self.outputs);
        let mut stored = Vec::new();
        for &id in outputs.iter().flat_map(|output| output.outcome.ids()) {
            match self.arrivals.get(&id) {
                Some(arrival) if !arrival.has_row => {}
                Some(_) => _ = self.delete_row(id),
                None => {
                    self.changes.left.push(id);
                    match self.memory.recent.take(id) {
                        Some(arrival) => drop(self.arrivals.insert(id, arrival)),
                        None => stored.push(id),
                    }
                }
            }
        }
        for row in waiting::by_id(sql, stored.into_iter())? {
            self.arrivals.extend(Arrival::from_row(&row).ok().map(|arrival| (row.id, arrival)));
        }
        for Output { subscription, outcome, at } in outputs {
            // Loading the shard again leaves the event out, or sets it aside.
            let events: Option<Start> = outcome.ids().iter().map(|id| self.arrivals.remove(id)).collect();
            let events = events.ok_or_else(|| StoreError::Contended("a waiting event is gone, or damaged".into()))?;
            match outcome {
                Outcome::Start(_) => self.start(subscription, events, at),
                Outcome::Drop { reason, .. } => self.drop_event(subscription, &events[0], reason, at),
            }
        }
        Ok(())
    }

    /// Whether the store that was backed up may have come to the same end with this event.
    fn may_have_run(&self, arrival: &Arrival, decided_at: Time) -> bool {
        decided_at <= self.restored_at && arrival.at < self.restored_at
    }

    fn start(&mut self, subscription: &Subscription, events: Start, at: Time) {
        if events.iter().all(|arrival| self.may_have_run(arrival, at)) {
            let reason = format!("it {MAY_HAVE_RUN}");
            events.iter().for_each(|arrival| self.set_aside(subscription, arrival, AsideKind::Refused, &reason));
        } else {
            self.changes.starts.push(events);
        }
    }

    fn drop_event(&mut self, subscription: &Subscription, arrival: &Arrival, why: Dropped, at: Time) {
        let (kind, reason) = match why {
            Dropped::Superseded => return self.note(arrival, Fate::Superseded),
            Dropped::Closed => return self.note(arrival, Fate::Closed),
            Dropped::Expired if self.may_have_run(arrival, at) => (AsideKind::Refused, format!("it {MAY_HAVE_RUN}")),
            Dropped::Expired => (AsideKind::Expired, format!("it waited from {} and was never joined", arrival.at)),
            Dropped::OverLimit => (AsideKind::Refused, OVER_LIMIT.into()),
            other => (AsideKind::Refused, other.to_string()),
        };
        self.set_aside(subscription, arrival, kind, &reason);
    }

    fn set_aside(&mut self, subscription: &Subscription, arrival: &Arrival, kind: AsideKind, reason: &str) {
        let record = SetAside::event(kind, arrival.identity, arrival.body.json(), Some(&subscription.revision), reason);
        self.changes.set_aside.push((record, true));
        if arrival.duplicate_key.is_some() {
            self.note(arrival, Fate::Waiting);
        }
    }

    fn note(&mut self, arrival: &Arrival, fate: Fate) {
        self.changes.journal.push((arrival.shard, arrival.entry(fate, 0)));
    }

    /// It reads the events that have come out of pools and are no longer in memory.
    pub fn finish(mut self, sql: &mut Sql) -> Result<Changes> {
        self.accept_matches();
        self.carry_out_outputs(sql)?;
        let mut changes = self.changes;
        for (id, arrival) in self.arrivals {
            self.memory.recent.keep(id, Arrival { duplicate_key: None, has_row: true, ..arrival.clone() });
            changes.waiting.extend((!arrival.has_row).then_some((id, arrival)));
        }
        changes.waiting.sort_unstable_by_key(|&(id, _)| id);
        changes.journal.extend(changes.waiting.iter().map(|(id, it)| (it.shard, it.entry(Fate::Waiting, *id))));
        changes.schedules.iter_mut().for_each(|(&key, assumed)| assumed.waiting = self.memory.buffers.waiting_at(key));
        changes.outgoing.extend(self.outgoing.into_iter().flat_map(|(shard, events)| events.into_messages(shard)));
        Ok(changes)
    }
}

fn shared_keys(hit: &Hit) -> i64 {
    if let Affinity::Keyed(keys) = hit.affinity() { keys.cast_signed() } else { 0 }
}

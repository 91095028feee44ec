//! The events of one transaction, from match to run: here they are routed, deduplicated and offered to
//! their pools, and `outcomes` carries out what the pools decide.

mod outcomes;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use downbeat_core::event::Event;
use downbeat_core::key::{ScheduleKey, Shard};
use downbeat_core::on::{Affinity, Dropped, Hit, Outcome, Verdict};
use downbeat_core::{Time, own_event};
use rustc_hash::FxHashMap;

use super::filters::{Filters, Listener, Prepared};
use super::joins::Joins;
use crate::error::{Result, StoreError};
use crate::ledger::mail::MailedMatch;
use crate::ledger::work::Work;
use crate::sql::params;
use crate::tables::journal::{DuplicateKey, Fate, Identity, duplicate_key};
use crate::tables::set_aside::{AsideKind, SetAside};

/// One transaction wakes pools until this many events have come out of them.
const MOST_WOKEN: usize = 5000;
/// The pools of a paused schedule, or of a shard that has gone, are looked at again after this.
const REST: Duration = Duration::from_secs(1);

/// An event that a schedule's filter matched.
struct Matched {
    key: ScheduleKey,
    shard: Shard,
    hit: Hit,
    event: Event,
    identity: Identity,
    admission: Admission,
}

#[derive(Clone, Copy)]
enum Admission {
    New(DuplicateKey),
    Duplicate,
    /// The schedule accepted it before, at this time, so it is no duplicate.
    Again(Time),
}

/// An event that came in this transaction. If it is used up in it too, it never gets a row.
pub struct Arrival {
    key: ScheduleKey,
    shard: Shard,
    at: Time,
    pub event: Event,
    identity: Identity,
    duplicate_key: Option<DuplicateKey>,
    /// A hash by which an operator's question finds its partners.
    shared_keys: i64,
}

pub struct Round<'r, 'w> {
    work: &'r mut Work<'w>,
    joins: &'r mut Joins,
    filters: Arc<Filters>,
    matched: Vec<Matched>,
    arrivals: FxHashMap<i64, Arrival>,
    outcomes: Vec<(ScheduleKey, Shard, Outcome)>,
    journal: BTreeMap<Shard, Vec<u8>>,
    aside: Vec<SetAside>,
    /// Waiting rows to delete, whose events are already in hand.
    leaving: Vec<i64>,
}

pub fn stored_event(json: Option<&[u8]>) -> Result<Event> {
    Event::from_json(json.unwrap_or_default())
        .map_err(|invalid| StoreError::Damaged(format!("a stored event: {invalid}")))
}

impl<'r, 'w> Round<'r, 'w> {
    pub fn new(work: &'r mut Work<'w>, joins: &'r mut Joins) -> Round<'r, 'w> {
        Round {
            filters: work.books.filters.clone(),
            work,
            joins,
            matched: Vec::new(),
            arrivals: FxHashMap::default(),
            outcomes: Vec::new(),
            journal: BTreeMap::new(),
            aside: Vec::new(),
            leaving: Vec::new(),
        }
    }

    /// A new event, for whichever schedules match it now.
    pub fn take(&mut self, prepared: &Prepared) {
        if prepared.version != self.filters.version {
            return self.take(&self.filters.prepare(prepared.event.clone()));
        }
        self.work.outcome.effects.count_event("received");
        for (revision, verdict) in &prepared.matches {
            let admission = Admission::New(duplicate_key(prepared.fingerprint, revision.key));
            self.route(revision.key, verdict.clone(), prepared.event.clone(), prepared.identity, admission);
        }
        if prepared.matches.is_empty() {
            self.work.outcome.effects.count_event(AsideKind::Unmatched.name());
            if self.work.books.take_sample(self.work.now) {
                self.aside.push(SetAside::event(AsideKind::Unmatched, &prepared.event, None, "no filter matched it"));
            }
        }
    }

    /// An event for one schedule, matched again under its current trigger.
    pub fn take_for(&mut self, key: ScheduleKey, event: Event, accepted_at: Option<Time>) {
        let verdict = self.filters.listener(key).map_or(Verdict::Miss, |listener| listener.trigger.test(&event));
        let admission =
            accepted_at.map_or_else(|| Admission::New(duplicate_key(event.fingerprint(), key)), Admission::Again);
        let identity = Identity::of(&event);
        self.route(key, verdict, event, identity, admission);
    }

    /// A waiting event from the store: back into its pool, or on to where a changed trigger puts it.
    pub fn restore(
        &mut self,
        shard: Shard,
        id: i64,
        key: ScheduleKey,
        routing: i64,
        at: Time,
        json: &[u8],
    ) -> Result<()> {
        let Some(event) = self.read_or_set_aside("a waiting event", json) else {
            self.leaving.push(id);
            return Ok(());
        };
        let filters = self.filters.clone();
        if let Some(listener) = filters.listener(key).filter(|listener| listener.routing() == routing)
            && let Verdict::Hit(hit) = listener.trigger.test(&event)
        {
            self.offer(listener, shard, id, at, hit, &event);
            return Ok(());
        }
        self.leaving.push(id);
        let exists = |work: &mut Work| work.sql.value::<i64>("SELECT key FROM schedules WHERE key = $1", &params![key]);
        if filters.listener(key).is_some() || exists(self.work)?.is_some() {
            self.take_for(key, event, Some(at));
        }
        Ok(())
    }

    /// Wakes the pools whose deadlines have passed.
    pub fn advance(&mut self) -> Result<()> {
        let (filters, now) = (self.filters.clone(), self.work.now);
        let due: Vec<_> = self.joins.due(now).take(MOST_WOKEN).collect();
        self.work.lock_shards(due.iter().map(|&(shard, _)| shard))?;
        for (shard, key) in due {
            let Some(listener) = filters.listener(key).filter(|_| self.outcomes.len() < MOST_WOKEN) else { continue };
            let outcomes = match self.work.holds(shard) && !listener.paused {
                true => self.joins.change(shard, listener, Time::MIN, |pool, outcomes| pool.advance(now, outcomes)),
                false => self.joins.change(shard, listener, now + REST, |_, _| {}),
            };
            self.outcomes.extend(outcomes.into_iter().map(|outcome| (key, shard, outcome)));
        }
        Ok(())
    }

    pub fn set_aside(&mut self, record: SetAside) {
        self.work.outcome.effects.count_event(record.kind.name());
        self.aside.push(record);
    }

    /// For an event from the store, where one that is damaged must not hold up the others.
    pub fn read_or_set_aside(&mut self, origin: &str, json: &[u8]) -> Option<Event> {
        let event = Event::from_json(json);
        event
            .inspect_err(|invalid| self.set_aside(SetAside::unreadable(origin, &invalid.to_string(), json.into())))
            .ok()
    }

    fn refuse(&mut self, key: ScheduleKey, event: &Event, reason: &str) {
        let revision = self.filters.listener(key).map(|listener| &*listener.revision);
        self.set_aside(SetAside::event(AsideKind::Refused, event, revision, reason));
    }

    fn route(&mut self, key: ScheduleKey, verdict: Verdict, event: Event, identity: Identity, admission: Admission) {
        match (verdict, self.filters.listener(key)) {
            (Verdict::Hit(_), _) if own_event::chain(&event).contains(&key) => {
                self.refuse(
                    key,
                    &event,
                    "a run of this schedule led to the event, so starting on it would make a loop",
                );
            }
            (Verdict::Hit(hit), Some(listener)) => {
                self.matched.push(Matched {
                    key,
                    shard: listener.shard(&hit, identity),
                    hit,
                    event,
                    identity,
                    admission,
                });
            }
            (Verdict::Fault(reason), _) => self.refuse(key, &event, &reason),
            _ => self.refuse(key, &event, "the schedule's trigger has changed, and does not match it"),
        }
    }

    pub fn finish(mut self) -> Result<()> {
        let (filters, mut matched) = (self.filters.clone(), std::mem::take(&mut self.matched));
        self.work.lock_shards(matched.iter().map(|matched| matched.shard))?;
        let is_here = |work: &Work, shard| work.books.is_loaded(shard) && work.holds(shard);
        let elsewhere: Vec<_> = matched.extract_if(.., |matched| !is_here(self.work, matched.shard)).collect();
        for Matched { key, shard, event, admission, .. } in elsewhere {
            let accepted_at = if let Admission::Again(at) = admission { Some(at) } else { None };
            self.work.mail.entry(shard).or_default().matches.push(MailedMatch::new(key, &event, accepted_at));
        }
        // In a loop of their own, the lookups wait for memory together.
        for Matched { admission, .. } in &mut matched {
            if matches!(*admission, Admission::New(key) if !self.joins.note_key(key, self.work.now)) {
                *admission = Admission::Duplicate;
            }
        }
        for matched in matched {
            self.accept(filters.listener(matched.key).expect("it was routed by these filters"), matched);
        }
        self.carry_out_outcomes()?;
        self.write()
    }

    fn accept(&mut self, listener: &Listener, Matched { key, shard, hit, event, identity, admission }: Matched) {
        let now = self.work.now;
        let shared_keys = if let Affinity::Keyed(keys) = hit.affinity() { keys.cast_signed() } else { 0 };
        let mut arrival = Arrival { key, shard, at: now, event, identity, duplicate_key: None, shared_keys };
        match admission {
            Admission::Again(at) => arrival.at = at,
            Admission::New(duplicate_key) => {
                arrival.duplicate_key = Some(duplicate_key);
                if listener.paused || !listener.revision.schedule.within_bounds(now) {
                    return self.note(&arrival, Fate::Skipped, 0);
                }
            }
            Admission::Duplicate => return self.note(&arrival, Fate::Duplicate, 0),
        }
        if let Some(note) = hit.note() {
            self.aside.push(SetAside::event(AsideKind::Noted, &arrival.event, Some(&listener.revision), note));
        }
        let id = self.work.books.numbers.number(now);
        self.offer(listener, shard, id, arrival.at, hit, &arrival.event);
        self.arrivals.insert(id, arrival);
    }

    fn offer(&mut self, listener: &Listener, shard: Shard, id: i64, at: Time, hit: Hit, event: &Event) {
        let key = listener.revision.key;
        let is_full = self.joins.waiting_at(key) >= self.work.books.settings.most_waiting;
        let outcomes = self.joins.change(shard, listener, Time::MIN, |pool, outcomes| {
            let before = pool.len();
            pool.offer(id, at, hit, event, outcomes);
            // Past the limit, room is made by letting out now whatever would have come out next.
            if let Some(next) = pool.next_deadline().filter(|_| is_full && pool.len() > before) {
                let mut evicted = Vec::new();
                pool.advance(next, &mut evicted);
                outcomes.extend(evicted.into_iter().map(|outcome| match outcome {
                    Outcome::Drop { id, .. } => Outcome::Drop { id, reason: Dropped::OverLimit },
                    start => start,
                }));
            }
        });
        self.outcomes.extend(outcomes.into_iter().map(|outcome| (key, shard, outcome)));
    }
}

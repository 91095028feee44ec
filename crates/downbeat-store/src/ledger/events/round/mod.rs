//! The events of one transaction, from match to run: here they are routed, deduplicated and offered to
//! their pools, and `outcomes` carries out what the pools decide.

mod outcomes;

use std::sync::Arc;
use std::time::Duration;

use downbeat_core::event::Event;
use downbeat_core::key::{ScheduleKey, Shard};
use downbeat_core::on::{Affinity, Dropped, Hit, Outcome, Pool, Verdict};
use downbeat_core::{Time, own_event};
use rustc_hash::FxHashMap;

pub use self::outcomes::event_run;
use super::filters::{Filters, Listener, Prepared};
use super::joins::Joins;
use crate::error::{Result, StoreError};
use crate::ledger::mail::MailedMatch;
use crate::ledger::work::Work;
use crate::sql::params;
use crate::tables::journal::{DuplicateKey, Fate, Identity, duplicate_key};
use crate::tables::kept::KeptStart;
use crate::tables::set_aside::{AsideKind, SetAside};

/// One transaction wakes pools until this many events have come out of them.
const MOST_WOKEN: usize = 5000;
/// The pools of a shard that has gone are looked at again after this.
const REST: Duration = Duration::from_secs(1);

/// An event that a schedule's filter matched.
struct Matched {
    key: ScheduleKey,
    shard: Shard,
    hit: Hit,
    event: Event,
    identity: Identity,
    duplicate_key: DuplicateKey,
    is_duplicate: bool,
    past: Past,
}

/// What happened to an event before this transaction. For most, nothing did.
#[derive(Clone, Copy, Default)]
pub struct Past {
    /// When the schedule accepted it and noted its duplicate key.
    pub accepted_at: Option<Time>,
    /// It was set aside, and an operator is replaying it.
    pub replayed: bool,
    /// When it counts as having arrived, if that is before a restore.
    pub arrived_at: Option<Time>,
}

impl Past {
    /// When it began to wait, if it still does, and is only on its way to another pool.
    fn waiting_since(self) -> Option<Time> {
        self.accepted_at.filter(|_| !self.replayed)
    }
}

/// What a pool let out.
struct Decided {
    key: ScheduleKey,
    shard: Shard,
    outcome: Outcome,
    /// The pool's time was before a restore, so the store that was backed up may have decided the same.
    before_restore: bool,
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
    outcomes: Vec<Decided>,
    kept: Vec<KeptStart>,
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
            kept: Vec::new(),
            leaving: Vec::new(),
        }
    }

    /// A new event, for whichever schedules match it now.
    pub fn take(&mut self, prepared: &Prepared) {
        if prepared.version != self.filters.version {
            return self
                .take(&Prepared { arrived_at: prepared.arrived_at, ..self.filters.prepare(prepared.event.clone()) });
        }
        self.work.outcome.effects.count_event("received");
        let Prepared { event, identity, fingerprint, arrived_at, .. } = prepared;
        let past = Past { arrived_at: *arrived_at, ..Past::default() };
        for (revision, verdict) in &prepared.matches {
            self.route(revision.key, verdict.clone(), event.clone(), *identity, *fingerprint, past);
        }
        if prepared.matches.is_empty() {
            self.work.outcome.effects.count_event(AsideKind::Unmatched.name());
            if self.work.books.take_sample(self.work.now) {
                self.work.keep_sample(SetAside::event(
                    AsideKind::Unmatched,
                    &prepared.event,
                    None,
                    "no filter matched it",
                ));
            }
        }
    }

    /// An event for one schedule, matched again under its current trigger.
    pub fn take_for(&mut self, key: ScheduleKey, event: Event, past: Past) {
        let verdict = self.filters.listener(key).map_or(Verdict::Miss, |listener| listener.trigger.test(&event));
        let (identity, fingerprint) = (Identity::of(&event), event.fingerprint());
        self.route(key, verdict, event, identity, fingerprint, past);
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
            self.take_for(key, event, Past { accepted_at: Some(at), ..Past::default() });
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
            if self.work.holds(shard) {
                self.change_pool(listener, shard, now, |pool, outcomes| pool.advance(now, outcomes));
            } else {
                self.joins.change(shard, listener, now + REST, |_, _| {});
            }
        }
        Ok(())
    }

    /// For an event from the store, where one that is damaged must not hold up the others.
    pub fn read_or_set_aside(&mut self, origin: &str, json: &[u8]) -> Option<Event> {
        let event = Event::from_json(json);
        event
            .inspect_err(|invalid| self.work.set_aside(SetAside::unreadable(origin, &invalid.to_string(), json.into())))
            .ok()
    }

    fn route(
        &mut self,
        key: ScheduleKey,
        verdict: Verdict,
        event: Event,
        identity: Identity,
        fingerprint: [u8; 16],
        past: Past,
    ) {
        let listener = self.filters.listener(key);
        let reason = match (verdict, listener) {
            (Verdict::Hit(_), _) if own_event::chain(&event).contains(&key) => {
                "a run of this schedule led to the event, so starting on it would make a loop".into()
            }
            (Verdict::Hit(hit), Some(listener)) => {
                let (shard, duplicate_key) = (listener.shard(&hit, identity), duplicate_key(fingerprint, key));
                let matched = Matched { key, shard, hit, event, identity, duplicate_key, is_duplicate: false, past };
                return self.matched.push(matched);
            }
            (Verdict::Fault(reason), _) => reason,
            _ => "the schedule's trigger has changed, and does not match it".into(),
        };
        let record = SetAside::event(AsideKind::Refused, &event, listener.map(|listener| &*listener.revision), &reason);
        self.work.set_aside(SetAside {
            accepted_at: past.waiting_since().map(|_| self.work.now).or(past.accepted_at),
            ..record
        });
    }

    pub fn finish(mut self) -> Result<()> {
        let (filters, mut matched) = (self.filters.clone(), std::mem::take(&mut self.matched));
        self.work.lock_shards(matched.iter().map(|matched| matched.shard))?;
        let is_here = |work: &Work, shard| work.books.is_loaded(shard) && work.holds(shard);
        let elsewhere: Vec<_> = matched.extract_if(.., |matched| !is_here(self.work, matched.shard)).collect();
        for Matched { key, shard, event, past, .. } in elsewhere {
            self.work.mail.entry(shard).or_default().matches.push(MailedMatch::new(key, &event, past));
        }
        // Looking the keys up in one loop lets their cache misses overlap.
        for matched in matched.iter_mut().filter(|matched| matched.past.waiting_since().is_none()) {
            matched.is_duplicate = !self.joins.note_key(matched.duplicate_key, self.work.now, matched.past.accepted_at);
        }
        for matched in matched {
            self.accept(filters.listener(matched.key).expect("it was routed by these filters"), matched);
        }
        self.carry_out_outcomes()?;
        self.write()
    }

    fn accept(&mut self, listener: &Listener, matched: Matched) {
        let Matched { key, shard, hit, event, identity, duplicate_key, is_duplicate, past } = matched;
        let now = self.work.now;
        let shared_keys = if let Affinity::Keyed(keys) = hit.affinity() { keys.cast_signed() } else { 0 };
        let at = past.waiting_since().or(past.arrived_at).unwrap_or(now);
        let duplicate_key = Some(duplicate_key).filter(|_| !is_duplicate && past.waiting_since().is_none());
        let arrival = Arrival { key, shard, at, event, identity, duplicate_key, shared_keys };
        if is_duplicate {
            return self.note(&arrival, Fate::Duplicate, 0);
        }
        let is_unwanted = (listener.paused && listener.trigger.skips_while_paused())
            || !listener.revision.schedule.within_bounds(now);
        if is_unwanted && !past.replayed && past.accepted_at.is_none() {
            return self.note(&arrival, Fate::Skipped, 0);
        }
        if let Some(note) = hit.note() {
            self.work.keep_sample(SetAside::event(AsideKind::Noted, &arrival.event, Some(&listener.revision), note));
        }
        let id = self.work.books.numbers.number(now);
        self.offer(listener, shard, id, arrival.at, hit, &arrival.event);
        self.arrivals.insert(id, arrival);
    }

    fn offer(&mut self, listener: &Listener, shard: Shard, id: i64, at: Time, hit: Hit, event: &Event) {
        let is_full = self.joins.waiting_at(listener.revision.key) >= self.work.books.settings.most_waiting;
        self.change_pool(listener, shard, at, |pool, outcomes| {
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
    }

    /// `change` takes the pool to the time `at`.
    fn change_pool(
        &mut self,
        listener: &Listener,
        shard: Shard,
        at: Time,
        change: impl FnOnce(&mut Pool, &mut Vec<Outcome>),
    ) {
        let (key, restored_at, mut earlier) = (listener.revision.key, self.work.books.restored_at, 0);
        let outcomes = self.joins.change(shard, listener, Time::MIN, |pool, outcomes| {
            if (Time::EPOCH..=at).contains(&restored_at) {
                pool.advance(restored_at, outcomes);
                earlier = outcomes.len();
            }
            change(pool, outcomes);
        });
        let decided =
            |(index, outcome)| Decided { key, shard, outcome, before_restore: index < earlier || at < restored_at };
        self.outcomes.extend(outcomes.into_iter().enumerate().map(decided));
    }
}

//! The events of one transaction, from match to run: route, deduplicate, join, start, and write it all down.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use downbeat_core::event::Event;
use downbeat_core::key::{ScheduleKey, Shard};
use downbeat_core::on::{Affinity, Dropped, Hit, Outcome, Verdict};
use downbeat_core::run::Cause;
use downbeat_core::{Time, own_event};
use rustc_hash::FxHashMap;

use super::filters::{Filters, Listener, Prepared};
use super::joins::Joins;
use crate::error::{Result, StoreError};
use crate::ledger::holding::Loaded;
use crate::ledger::mail::MailedMatch;
use crate::ledger::work::Work;
use crate::sql::params;
use crate::tables::journal::{DuplicateKey, Entry, Fate, Identity, duplicate_key};
use crate::tables::set_aside::{self, AsideKind, SetAside};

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

pub fn stored_event(json: Option<&str>) -> Result<Event> {
    Event::from_json(json.unwrap_or_default().as_bytes())
        .map_err(|invalid| StoreError::Damaged(format!("a stored event: {invalid}")))
}

impl<'r, 'w> Round<'r, 'w> {
    pub fn new(work: &'r mut Work<'w>, joins: &'r mut Joins) -> Round<'r, 'w> {
        let (matched, arrivals, outcomes, journal, aside, leaving) = Default::default();
        Round { filters: work.books.filters.clone(), work, joins, matched, arrivals, outcomes, journal, aside, leaving }
    }

    /// A new event, for whichever schedules match it now.
    pub fn take(&mut self, prepared: &Prepared) {
        if prepared.version != self.filters.version {
            return self.take(&self.filters.prepare(prepared.event.clone()));
        }
        self.work.outcome.effects.count_event("received");
        for (revision, verdict) in &prepared.matches {
            let admission = Admission::New(duplicate_key(prepared.fingerprint, revision.key));
            self.route(revision.key, verdict.clone(), prepared.event.clone(), admission);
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
        self.route(key, verdict, event, admission);
    }

    /// A waiting event from the store: back into its pool, or on to where a changed trigger puts it.
    pub fn restore(
        &mut self,
        shard: Shard,
        id: i64,
        key: ScheduleKey,
        routing: i64,
        at: Time,
        event: Event,
    ) -> Result<()> {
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

    fn refuse(&mut self, key: ScheduleKey, event: &Event, reason: &str) {
        let revision = self.filters.listener(key).map(|listener| &*listener.revision);
        self.set_aside(SetAside::event(AsideKind::Refused, event, revision, reason));
    }

    fn route(&mut self, key: ScheduleKey, verdict: Verdict, event: Event, admission: Admission) {
        match (verdict, self.filters.listener(key)) {
            (Verdict::Hit(_), _) if own_event::chain(&event).contains(&key) => {
                self.refuse(
                    key,
                    &event,
                    "a run of this schedule led to the event, so starting on it would make a loop",
                );
            }
            (Verdict::Hit(hit), Some(listener)) => {
                let identity = Identity::of(&event);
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
        let (filters, matched) = (self.filters.clone(), std::mem::take(&mut self.matched));
        self.work.lock_shards(matched.iter().map(|matched| matched.shard))?;
        for matched in matched {
            let is_loaded = self.work.books.holding(matched.shard).is_some_and(|holding| holding.loaded == Loaded::All);
            match filters.listener(matched.key).filter(|_| is_loaded && self.work.holds(matched.shard)) {
                Some(listener) => self.accept(listener, matched),
                None => {
                    let accepted_at = if let Admission::Again(at) = matched.admission { Some(at) } else { None };
                    self.work.mail.entry(matched.shard).or_default().matches.push(MailedMatch::new(
                        matched.key,
                        &matched.event,
                        accepted_at,
                    ));
                }
            }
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
            Admission::New(duplicate_key) if self.joins.note_key(duplicate_key, now) => {
                arrival.duplicate_key = Some(duplicate_key);
                if listener.paused || !listener.revision.schedule.within_bounds(now) {
                    return self.note(&arrival, Fate::Skipped, 0);
                }
            }
            Admission::New(_) => return self.note(&arrival, Fate::Duplicate, 0),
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

    fn carry_out_outcomes(&mut self) -> Result<()> {
        let (filters, outcomes) = (self.filters.clone(), std::mem::take(&mut self.outcomes));
        let mut stored: Vec<i64> = outcomes
            .iter()
            .flat_map(|(.., outcome)| outcome.ids())
            .copied()
            .filter(|id| !self.arrivals.contains_key(id))
            .collect();
        stored.sort_unstable();
        stored.retain(|&id| {
            let Some(arrival) = self.joins.recent.take(id) else { return true };
            self.arrivals.insert(id, arrival);
            self.leaving.push(id);
            false
        });
        self.work
            .sql
            .bulk("DELETE FROM waiting {using rows} WHERE id = $1", self.leaving.iter().map(|&id| params![id]))?;
        let delete = "DELETE FROM waiting {using rows} WHERE id = $1 {giving id, schedule, shard, arrived_at, event}";
        let taken = self.work.sql.bulk_query(delete, stored.into_iter().map(|id| params![id]), |row| {
            let (id, key, shard, at, event) =
                (row.get()?, row.get()?, row.get()?, row.get()?, stored_event(row.text()?)?);
            Ok((
                id,
                Arrival { key, shard, at, identity: Identity::of(&event), event, duplicate_key: None, shared_keys: 0 },
            ))
        })?;
        self.arrivals.extend(taken);
        let takes_turns = |key: &ScheduleKey| {
            filters.listener(*key).is_some_and(|listener| listener.revision.schedule.is_exclusive())
        };
        self.work.open(outcomes.iter().map(|&(key, ..)| key).filter(takes_turns))?;
        for (key, shard, outcome) in outcomes {
            let listener = filters.listener(key).expect("outcomes come from the pools of these filters");
            let events: Option<Vec<Arrival>> = outcome.ids().iter().map(|id| self.arrivals.remove(id)).collect();
            let events = events.ok_or_else(|| StoreError::Contended("a waiting event was not in the store".into()))?;
            match outcome {
                Outcome::Start(_) => self.start(listener, shard, &events)?,
                Outcome::Drop { reason, .. } => {
                    events.iter().for_each(|arrival| self.drop_event(listener, arrival, reason))
                }
            }
        }
        Ok(())
    }

    fn start(&mut self, listener: &Listener, shard: Shard, arrivals: &[Arrival]) -> Result<()> {
        let bodies: Vec<&str> = arrivals.iter().map(|arrival| arrival.event.json()).collect();
        let input = match listener.revision.schedule.target.forwards() {
            true => format!("[{}]", bodies.join(",")),
            false => listener.trigger.input(&bodies),
        };
        let number = self.work.decide_on(&listener.revision, |decider| {
            let now = decider.world.now;
            let mut run = decider.new_run(Cause::Event, now);
            (run.shard, run.events) = (shard, Some(input.into()));
            arrivals.iter().for_each(|arrival| own_event::inherit(&mut run, &arrival.event));
            let (number, timetable) = (run.id.number, decider.state.timetable(&decider.revision.schedule));
            match timetable.exclusion(now, None, decider.world.calendars) {
                Some(reason) => decider.skip(run, &reason),
                None => decider.admit(run, now),
            };
            number
        })?;
        arrivals.iter().for_each(|arrival| self.note(arrival, Fate::Started, number));
        Ok(())
    }

    fn drop_event(&mut self, listener: &Listener, arrival: &Arrival, why: Dropped) {
        let (kind, reason) = match why {
            Dropped::Superseded => return self.note(arrival, Fate::Superseded, 0),
            Dropped::Closed => return self.note(arrival, Fate::Closed, 0),
            Dropped::Expired => (AsideKind::Expired, format!("it waited from {} and was never joined", arrival.at)),
            Dropped::OverLimit => (AsideKind::Refused, "too many events were waiting with it".into()),
            other => (AsideKind::Refused, other.to_string()),
        };
        self.set_aside(SetAside::event(kind, &arrival.event, Some(&listener.revision), &reason));
        if arrival.duplicate_key.is_some() {
            self.note(arrival, Fate::Waiting, 0);
        }
    }

    fn note(&mut self, arrival: &Arrival, fate: Fate, reference: i64) {
        self.work.outcome.effects.count_event(fate.name());
        let entry =
            Entry { key: arrival.duplicate_key, identity: arrival.identity, schedule: arrival.key, fate, reference };
        entry.append_to(self.journal.entry(arrival.shard).or_default());
    }

    fn write(mut self) -> Result<()> {
        let mut waiting: Vec<(i64, Arrival)> = self.arrivals.drain().collect();
        waiting.sort_unstable_by_key(|&(id, _)| id);
        waiting.iter().for_each(|(id, arrival)| self.note(arrival, Fate::Waiting, *id));
        let (Work { sql, books, now, .. }, filters) = (self.work, self.filters);
        let rows = waiting.iter().map(|(id, Arrival { key, shard, at, event, shared_keys, .. })| {
            params![*id, *shard, *key, filters.listener(*key).map(Listener::routing), *at, event.json(), *shared_keys]
        });
        sql.bulk("INSERT INTO waiting {values $1, $2, $3, $4, $5, $6, $7}", rows)?;
        waiting
            .into_iter()
            .for_each(|(id, arrival)| self.joins.recent.keep(id, Arrival { duplicate_key: None, ..arrival }));
        let rows =
            self.journal.into_iter().map(|(shard, entries)| params![books.numbers.number(*now), shard, *now, entries]);
        sql.bulk("INSERT INTO journal {values $1, $2, $3, $4}", rows)?;
        self.aside.iter_mut().for_each(|record| (record.id, record.at) = (books.numbers.number(*now), *now));
        set_aside::insert(sql, &self.aside)
    }
}

//! The second half of a round: starts runs, sets dropped events aside, and stores the events that go on waiting.

use downbeat_core::event::Event;
use downbeat_core::firing::{Decider, MAY_HAVE_RUN};
use downbeat_core::key::{ScheduleKey, Shard};
use downbeat_core::on::{Dropped, EventTrigger, Outcome};
use downbeat_core::run::{Cause, Run};
use downbeat_core::{Time, own_event};

use super::{Arrival, Decided, Round, stored_event};
use crate::error::{Result, StoreError};
use crate::ledger::events::filters::Listener;
use crate::sql::params;
use crate::tables::journal::{Entry, Fate, Identity};
use crate::tables::kept::{self, KeptStart};
use crate::tables::set_aside::{AsideKind, SetAside};

const OVER_LIMIT: &str = "too many events were waiting with it";

/// The run for `events`, which were complete at `at`.
pub fn event_run<'e>(
    decider: &mut Decider,
    trigger: &EventTrigger,
    at: Time,
    events: impl Iterator<Item = &'e Event> + Clone,
) -> Run {
    let bodies: Vec<&str> = events.clone().map(Event::json).collect();
    let input = if decider.revision.schedule.target.forwards() { json_array(&bodies) } else { trigger.input(&bodies) };
    let mut run = decider.new_run(Cause::Event, at);
    run.events = Some(input.into());
    events.for_each(|event| own_event::inherit(&mut run, event));
    run
}

fn json_array(items: &[&str]) -> String {
    format!("[{}]", items.join(","))
}

impl Round<'_, '_> {
    pub(super) fn carry_out_outcomes(&mut self) -> Result<()> {
        let (filters, outcomes) = (self.filters.clone(), std::mem::take(&mut self.outcomes));
        self.take_waiting(&outcomes)?;
        let needs_state = |key: &ScheduleKey| {
            filters.listener(*key).is_some_and(|listener| listener.paused || listener.revision.schedule.is_exclusive())
        };
        self.work.open(outcomes.iter().map(|decided| decided.key).filter(needs_state))?;
        for Decided { key, shard, outcome, before_restore } in outcomes {
            let listener = filters.listener(key).expect("outcomes come from the pools of these filters");
            let events: Option<Vec<Arrival>> = outcome.ids().iter().map(|id| self.arrivals.remove(id)).collect();
            let events = events.ok_or_else(|| StoreError::Contended("a waiting event was not in the store".into()))?;
            let may_have_run = before_restore && events.iter().all(|arrival| arrival.at < self.work.books.restored_at);
            match outcome {
                Outcome::Start(_) | Outcome::Drop { reason: Dropped::Expired, .. } if may_have_run => {
                    self.set_aside(listener, &events, AsideKind::Refused, &format!("it {MAY_HAVE_RUN}"))
                }
                Outcome::Start(_) => self.start(listener, shard, &events)?,
                Outcome::Drop { reason, .. } => self.drop_event(listener, &events[0], reason),
            }
        }
        Ok(())
    }

    /// Deletes the waiting rows of the events that have come out, and puts those events with the arrivals.
    fn take_waiting(&mut self, outcomes: &[Decided]) -> Result<()> {
        let mut stored: Vec<i64> = outcomes
            .iter()
            .flat_map(|decided| decided.outcome.ids())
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
            let (id, key, shard, at) = (row.get()?, row.get()?, row.get()?, row.get()?);
            let event = stored_event(row.bytes()?)?;
            let identity = Identity::of(&event);
            Ok((id, Arrival { key, shard, at, identity, event, duplicate_key: None, shared_keys: 0 }))
        })?;
        self.arrivals.extend(taken);
        Ok(())
    }

    fn start(&mut self, listener: &Listener, shard: Shard, arrivals: &[Arrival]) -> Result<()> {
        let (now, schedule) = (self.work.now, &listener.revision.schedule);
        let run = self.work.decide_on(&listener.revision, |decider| {
            let excluded = decider.state.timetable(schedule).exclusion(now, None, decider.world.calendars);
            if excluded.is_none() && decider.state.keeps_starts(schedule) {
                return None;
            }
            let mut run = event_run(decider, &listener.trigger, now, arrivals.iter().map(|arrival| &arrival.event));
            run.shard = shard;
            let number = run.id.number;
            match excluded {
                Some(reason) => decider.skip(run, &reason),
                None => decider.admit(run, now),
            };
            Some(number)
        })?;
        let Some(number) = run else { return self.keep(listener, arrivals) };
        arrivals.iter().for_each(|arrival| self.note(arrival, Fate::Started, number));
        Ok(())
    }

    fn keep(&mut self, listener: &Listener, arrivals: &[Arrival]) -> Result<()> {
        let schedule = listener.revision.key;
        let most = self.work.books.settings.most_waiting.saturating_sub(self.joins.waiting_at(schedule));
        let Some(position) = self.work.reserve_kept(schedule, arrivals.len(), most)? else {
            self.set_aside(listener, arrivals, AsideKind::Refused, OVER_LIMIT);
            return Ok(());
        };
        let mut entries = Vec::new();
        for arrival in arrivals {
            self.note(arrival, Fate::Kept, position);
            Entry { key: None, ..arrival.entry(Fate::Kept, position) }.append_to(&mut entries);
        }
        let events = json_array(&arrivals.iter().map(|arrival| arrival.event.json()).collect::<Vec<_>>()).into();
        self.kept.push(KeptStart { schedule, position, at: self.work.now, entries, events });
        Ok(())
    }

    fn drop_event(&mut self, listener: &Listener, arrival: &Arrival, why: Dropped) {
        let (kind, reason) = match why {
            Dropped::Superseded => return self.note(arrival, Fate::Superseded, 0),
            Dropped::Closed => return self.note(arrival, Fate::Closed, 0),
            Dropped::Expired => (AsideKind::Expired, format!("it waited from {} and was never joined", arrival.at)),
            Dropped::OverLimit => (AsideKind::Refused, OVER_LIMIT.into()),
            other => (AsideKind::Refused, other.to_string()),
        };
        self.set_aside(listener, std::slice::from_ref(arrival), kind, &reason);
    }

    /// For events that the schedule has accepted.
    fn set_aside(&mut self, listener: &Listener, arrivals: &[Arrival], kind: AsideKind, reason: &str) {
        for arrival in arrivals {
            let record = SetAside::event(kind, &arrival.event, Some(&listener.revision), reason);
            self.work.set_aside(SetAside { accepted_at: Some(self.work.now), ..record });
            if arrival.duplicate_key.is_some() {
                self.note(arrival, Fate::Waiting, 0);
            }
        }
    }

    pub(super) fn note(&mut self, arrival: &Arrival, fate: Fate, reference: i64) {
        self.work.note_event(arrival.shard, arrival.entry(fate, reference));
    }

    pub(super) fn write(mut self) -> Result<()> {
        let mut waiting: Vec<(i64, Arrival)> = self.arrivals.drain().collect();
        waiting.sort_unstable_by_key(|&(id, _)| id);
        waiting.iter().for_each(|(id, arrival)| self.note(arrival, Fate::Waiting, *id));
        let rows = waiting.iter().map(|(id, Arrival { key, shard, at, event, shared_keys, identity, .. })| {
            let routing = self.filters.listener(*key).map(Listener::routing);
            params![*id, *shard, *key, routing, *at, event.json(), *shared_keys, identity.id]
        });
        self.work.sql.bulk("INSERT INTO waiting {values $1, $2, $3, $4, $5, $6, $7, $8}", rows)?;
        for (id, arrival) in waiting {
            self.joins.recent.keep(id, Arrival { duplicate_key: None, ..arrival });
        }
        kept::insert(self.work.sql, &self.kept)?;
        self.work.write_event_records()
    }
}

impl Arrival {
    fn entry(&self, fate: Fate, reference: i64) -> Entry {
        Entry { key: self.duplicate_key, identity: self.identity, schedule: self.key, fate, reference }
    }
}

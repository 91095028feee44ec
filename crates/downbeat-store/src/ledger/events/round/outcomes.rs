//! The second half of a round: starts runs, sets dropped events aside, and stores the events that go on waiting.

use downbeat_core::key::{ScheduleKey, Shard};
use downbeat_core::on::{Dropped, Outcome};
use downbeat_core::own_event;
use downbeat_core::run::Cause;

use super::{Arrival, Round, stored_event};
use crate::error::{Result, StoreError};
use crate::ledger::events::filters::Listener;
use crate::ledger::work::Work;
use crate::sql::params;
use crate::tables::journal::{Entry, Fate, Identity};
use crate::tables::set_aside::{self, AsideKind, SetAside};

impl Round<'_, '_> {
    pub(super) fn carry_out_outcomes(&mut self) -> Result<()> {
        let (filters, outcomes) = (self.filters.clone(), std::mem::take(&mut self.outcomes));
        self.take_waiting(&outcomes)?;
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

    /// Deletes the waiting rows of the events that have come out, and puts those events with the arrivals.
    fn take_waiting(&mut self, outcomes: &[(ScheduleKey, Shard, Outcome)]) -> Result<()> {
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
            let (id, key, shard, at) = (row.get()?, row.get()?, row.get()?, row.get()?);
            let event = stored_event(row.bytes()?)?;
            let identity = Identity::of(&event);
            Ok((id, Arrival { key, shard, at, identity, event, duplicate_key: None, shared_keys: 0 }))
        })?;
        self.arrivals.extend(taken);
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
            run.shard = shard;
            run.events = Some(input.into());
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

    pub(super) fn note(&mut self, arrival: &Arrival, fate: Fate, reference: i64) {
        self.work.outcome.effects.count_event(fate.name());
        let entry =
            Entry { key: arrival.duplicate_key, identity: arrival.identity, schedule: arrival.key, fate, reference };
        entry.append_to(self.journal.entry(arrival.shard).or_default());
    }

    pub(super) fn write(mut self) -> Result<()> {
        let mut waiting: Vec<(i64, Arrival)> = self.arrivals.drain().collect();
        waiting.sort_unstable_by_key(|&(id, _)| id);
        waiting.iter().for_each(|(id, arrival)| self.note(arrival, Fate::Waiting, *id));
        let (Work { sql, books, now, .. }, filters) = (self.work, self.filters);
        let rows = waiting.iter().map(|(id, Arrival { key, shard, at, event, shared_keys, .. })| {
            params![*id, *shard, *key, filters.listener(*key).map(Listener::routing), *at, event.json(), *shared_keys]
        });
        sql.bulk("INSERT INTO waiting {values $1, $2, $3, $4, $5, $6, $7}", rows)?;
        for (id, arrival) in waiting {
            self.joins.recent.keep(id, Arrival { duplicate_key: None, ..arrival });
        }
        let rows =
            self.journal.into_iter().map(|(shard, entries)| params![books.numbers.number(*now), shard, *now, entries]);
        sql.bulk("INSERT INTO journal {values $1, $2, $3, $4}", rows)?;
        for record in &mut self.aside {
            record.id = books.numbers.number(*now);
            record.at = *now;
        }
        set_aside::insert(sql, &self.aside)
    }
}

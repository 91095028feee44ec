//! Events. Intake only matches; each match belongs to a shard, whose holder deduplicates and joins it in memory and
//! stores the result, the duplicate key and the Kafka offset in one transaction.

mod filters;
mod joins;
mod recent;
mod records;
mod round;
mod seen;

use std::borrow::Borrow;
use std::collections::BTreeMap;
use std::time::Duration;

use downbeat_core::Time;
use downbeat_core::event::Event;
use downbeat_core::key::ScheduleKey;
use serde_json::value::RawValue;

pub use self::filters::{Filters, Prepared};
pub use self::joins::Joins;
pub use self::records::EventRecords;
use self::round::{Past, Round};
pub use self::round::{event_run, stored_event};
use super::mail::MailedMatch;
use super::work::Work;
use super::{Ledger, Mode};
use crate::error::{Refusal, Result};
use crate::sql::params;
use crate::tables::set_aside::{self, AsideKind, SetAside};

/// What one request or one poll of Kafka brought.
#[derive(Debug, Default)]
pub struct Batch {
    pub events: Vec<Prepared>,
    pub unreadable: Vec<Unreadable>,
    pub gaps: Vec<Gap>,
    /// Each is stored only where there is none yet, so of nodes that begin together the first decides.
    pub first_positions: Vec<Position>,
    pub positions: Vec<Position>,
}

#[derive(Clone, Debug)]
pub struct Unreadable {
    pub origin: String,
    pub reason: String,
    pub body: Vec<u8>,
}

/// Records that Kafka no longer had. It is ignored if another consumer has moved the position from `from`.
#[derive(Clone, Debug)]
pub struct Gap {
    pub origin: String,
    pub reason: String,
    pub from: Position,
    pub to: Position,
}

/// The offset to read next. Only a gap takes it or its epoch back.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Position {
    pub topic: String,
    pub partition: i32,
    pub next: i64,
    /// A leader epoch in which the log up to `next` was as it was read.
    pub epoch: Option<i32>,
}

impl Ledger {
    /// Takes events in. Once this returns, none of them can be lost.
    pub fn intake(&mut self, batches: &[impl Borrow<Batch>]) -> Result<()> {
        let batches = || batches.iter().map(Borrow::<Batch>::borrow);
        self.fire(|work, joins| {
            for Gap { origin, reason, .. } in work.cross_gaps(batches().flat_map(|batch| &batch.gaps))? {
                work.set_aside(SetAside::record(AsideKind::Gap, Some(origin), reason, Vec::new()));
            }
            for Unreadable { origin, reason, body } in batches().flat_map(|batch| &batch.unreadable) {
                work.set_aside(SetAside::unreadable(origin, reason, body.clone()));
            }
            let mut round = Round::new(work, joins);
            batches().flat_map(|batch| &batch.events).for_each(|prepared| round.take(prepared));
            round.finish()?;
            batches().try_for_each(|batch| work.store_positions(batch))
        })
    }

    /// Expires waiting events, and ends debounces and batches whose time has come. Returns whether more are due.
    pub fn advance_joins(&mut self) -> Result<bool> {
        let is_due = |joins: &Joins, now: Time| joins.next_deadline().is_some_and(|deadline| deadline <= now);
        if !is_due(&self.joins, (self.books.settings.node_clock)()) {
            return Ok(false);
        }
        self.fire(|work, joins| {
            let now = work.now;
            let mut round = Round::new(work, joins);
            round.advance()?;
            round.finish()?;
            Ok(is_due(joins, now))
        })
    }

    /// Takes a set-aside event in again, once: as it was, or as `corrected`.
    pub fn replay_event(&mut self, actor: &str, id: i64, corrected: Option<&Event>) -> Result<(), Refusal> {
        self.write(Mode::Changing, |work, joins| {
            let found = set_aside::select(work.sql, "WHERE id = $1 {lock UPDATE}", &params![id])?.pop();
            let record = found.ok_or_else(|| Refusal::NotFound(format!("there is no set-aside event {id}")))?;
            if let Some(at) = record.replayed_at {
                return Err(Refusal::Conflict(format!("the event was already replayed at {at}")));
            }
            if record.kind == AsideKind::Noted {
                return Err(Refusal::Conflict("the event matched, so replaying it would double it".into()));
            }
            let event = corrected.cloned().map_or_else(|| Event::from_json(&record.body), Ok).map_err(|invalid| {
                Refusal::Conflict(format!(
                    "it is still unreadable ({invalid}); send a corrected event with the request"
                ))
            })?;
            work.sql.execute("UPDATE set_aside SET replayed_at = $2 WHERE id = $1", &params![id, work.now])?;
            work.audit(
                actor,
                "replay event",
                record.schedule_name.as_deref().unwrap_or_default(),
                Some(event.id().to_owned()),
            );
            // A correction is another event, which the schedule has not accepted before.
            let is_same =
                Event::from_json(&record.body).is_ok_and(|stored| stored.fingerprint() == event.fingerprint());
            let past = Past { accepted_at: record.accepted_at.filter(|_| is_same), replayed: true, arrived_at: None };
            let filters = work.books.filters.clone();
            let mut round = Round::new(work, joins);
            match record.schedule {
                // Other schedules had the event the first time.
                Some(key) if filters.listener(key).is_some() => round.take_for(key, event, past),
                Some(_) => return Err(Refusal::Conflict("its schedule is gone, or no longer starts on events".into())),
                None => round.take(&filters.prepare(event)),
            }
            Ok(round.finish()?)
        })
    }

    /// On this node.
    pub fn waiting_events(&self) -> usize {
        self.joins.waiting()
    }

    /// How far back duplicates are recognised, which is less than the setting once there are too many keys.
    pub fn duplicate_window(&self) -> Duration {
        self.joins.seen.window().unwrap_or(self.books.settings.duplicate_window)
    }
}

impl Work<'_> {
    /// Moves the positions, and returns the gaps that were not out of date.
    fn cross_gaps<'a>(&mut self, gaps: impl Iterator<Item = &'a Gap>) -> Result<Vec<&'a Gap>> {
        let upsert = "INSERT INTO positions (topic, part, next, epoch) VALUES ($1, $2, $3, $4) \
             ON CONFLICT (topic, part) DO UPDATE SET next = excluded.next, epoch = excluded.epoch \
             WHERE positions.next = $5 AND coalesce(positions.epoch, -1) = $6 RETURNING next";
        let mut crossed = Vec::new();
        for gap @ Gap { from, to, .. } in gaps {
            let params = params![&*to.topic, to.partition, to.next, to.epoch, from.next, from.epoch.unwrap_or(-1)];
            crossed.extend(self.sql.value::<i64>(upsert, &params)?.map(|_| gap));
        }
        Ok(crossed)
    }

    fn store_positions(&mut self, batch: &Batch) -> Result<()> {
        // A consumer that has yet to notice a lost tail is further on, but in an earlier epoch.
        let forward = "UPDATE SET next = excluded.next, epoch = excluded.epoch \
             WHERE positions.next <= excluded.next AND coalesce(positions.epoch, -1) <= coalesce(excluded.epoch, -1)";
        for (positions, action) in [(&batch.first_positions, "NOTHING"), (&batch.positions, forward)] {
            let last_of_each: BTreeMap<_, _> = positions.iter().map(|at| ((&*at.topic, at.partition), at)).collect();
            self.sql.bulk(
                &format!(
                    "INSERT INTO positions (topic, part, next, epoch) {{values $1, $2, $3, $4}} \
                     ON CONFLICT (topic, part) DO {action}"
                ),
                last_of_each.into_values().map(|at| params![&*at.topic, at.partition, at.next, at.epoch]),
            )?;
        }
        Ok(())
    }
}

impl MailedMatch {
    fn new(schedule: ScheduleKey, event: &Event, Past { accepted_at, replayed, arrived_at }: Past) -> MailedMatch {
        let event = RawValue::from_string(event.json().to_owned()).expect("an event's structured form is JSON");
        MailedMatch { schedule, event, accepted_at, replayed, arrived_at }
    }
}

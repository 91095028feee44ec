//! An event that a schedule has accepted.

use std::sync::Arc;

use downbeat_core::Invalid;
use downbeat_core::Time;
use downbeat_core::event::Event;
use downbeat_core::key::{ScheduleKey, Shard};
use downbeat_store::Fate;
use downbeat_store::tables::journal::{DuplicateKey, Entry, Identity};
use downbeat_store::tables::waiting::{NewRow, WaitingRow};

/// One that another node has matched is not parsed here unless it must be matched again.
#[derive(Clone)]
pub enum Body {
    Parsed(Event),
    Text(Arc<str>),
}

impl Body {
    /// In structured mode.
    pub fn json(&self) -> &str {
        match self {
            Body::Parsed(event) => event.json(),
            Body::Text(json) => json,
        }
    }

    pub fn event(&self) -> Result<Event, Invalid> {
        match self {
            Body::Parsed(event) => Ok(event.clone()),
            Body::Text(json) => Event::from_json(json.as_bytes()),
        }
    }
}

#[derive(Clone)]
pub struct Arrival {
    pub schedule: ScheduleKey,
    pub shard: Shard,
    pub routing: i64,
    pub at: Time,
    pub body: Body,
    pub identity: Identity,
    /// Only until the journal has it.
    pub duplicate_key: Option<DuplicateKey>,
    /// A hash by which an operator's question finds its partners.
    pub shared_keys: i64,
    /// It has yet to be offered to its pool.
    pub deferred: bool,
    /// An event that is used up as soon as it comes never gets one.
    pub has_row: bool,
}

impl Arrival {
    pub fn from_row(row: &WaitingRow) -> Result<Arrival, Invalid> {
        let (&WaitingRow { shard, schedule, routing, arrived_at: at, deferred, .. }, event) =
            (row, Event::from_json(&row.json)?);
        let (identity, body) = (Identity::of(&event), Body::Parsed(event));
        Ok(Arrival {
            schedule,
            shard,
            routing,
            at,
            body,
            identity,
            duplicate_key: None,
            shared_keys: 0,
            deferred,
            has_row: true,
        })
    }

    pub fn to_row(&self, id: i64) -> NewRow<'_> {
        let &Arrival { schedule, shard, routing, at: arrived_at, shared_keys, deferred, .. } = self;
        NewRow {
            id,
            shard,
            schedule,
            routing,
            arrived_at,
            deferred,
            json: self.body.json(),
            shared_keys,
            id_hash: self.identity.id,
        }
    }

    pub fn entry(&self, fate: Fate, reference: i64) -> Entry {
        Entry { key: self.duplicate_key, identity: self.identity, schedule: self.schedule, fate, reference }
    }
}

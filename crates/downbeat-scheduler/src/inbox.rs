//! What the inbox holds: events on their way to the correlator that owns their shard.

use downbeat_core::Time;
use downbeat_core::key::{ScheduleKey, Shard};
use downbeat_core::on::Hit;
use downbeat_store::tables::inbox::Message;
use downbeat_store::tables::journal::{DuplicateKey, Identity};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::subscriptions::weight_of;

/// An event that has yet to be matched can start any number of runs, so a message holds few.
const MOST_UNMATCHED: usize = 100;

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct InboxEvents {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub matches: Vec<Forwarded>,
    /// Raised, emitted or replayed, and not yet matched. Each is in structured mode.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub events: Vec<String>,
}

/// An event for one schedule.
#[derive(Debug, Serialize, Deserialize)]
pub struct Forwarded {
    pub schedule: ScheduleKey,
    pub event: Box<RawValue>,
    /// With this the owner need not parse or match it, unless the trigger has changed on the way.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub matched: Option<Matched>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    accepted_at: Option<Time>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    replayed: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    arrived_at: Option<Time>,
}

/// The routing of the trigger that it matched, how it matched, and its hashes.
#[derive(Debug, Serialize, Deserialize)]
pub struct Matched(pub i64, pub Hit, pub Identity, pub DuplicateKey);

/// What happened to an event before it came to the correlator. For most, nothing did.
#[derive(Clone, Copy, Debug, Default)]
pub struct Past {
    /// Set if the schedule has accepted it. Its duplicate key was noted no later.
    pub accepted_at: Option<Time>,
    /// It was set aside, and an operator is replaying it.
    pub replayed: bool,
    /// When it counts as having arrived, if that is before a restore.
    pub arrived_at: Option<Time>,
}

impl Past {
    /// When it began to wait, if it still does and is only moving to another pool.
    pub fn waiting_since(self) -> Option<Time> {
        self.accepted_at.filter(|_| !self.replayed)
    }
}

impl Forwarded {
    /// `json` is the event in structured mode.
    pub fn new(schedule: ScheduleKey, json: &str, matched: Option<Matched>, past: Past) -> Forwarded {
        let event = RawValue::from_string(json.to_owned()).expect("an event's structured form is JSON");
        let Past { accepted_at, replayed, arrived_at } = past;
        Forwarded { schedule, event, matched, accepted_at, replayed, arrived_at }
    }

    pub fn past(&self) -> Past {
        Past { accepted_at: self.accepted_at, replayed: self.replayed, arrived_at: self.arrived_at }
    }
}

impl InboxEvents {
    pub fn into_messages(self, shard: Shard) -> impl Iterator<Item = Message> {
        let unmatched = self.events.chunks(MOST_UNMATCHED).map(|events| (Vec::new(), events.to_vec()));
        let parts: Vec<_> = [(self.matches, Vec::new())].into_iter().chain(unmatched).collect();
        let parts = parts.into_iter().filter(|(matches, events)| matches.len() + events.len() > 0);
        parts.map(move |(matches, events)| {
            let count = matches.len() + events.len();
            let json = serde_json::to_string(&InboxEvents { matches, events }).expect("it has only plain fields");
            Message { shard, weight: count.max(weight_of(json.len())), json }
        })
    }
}

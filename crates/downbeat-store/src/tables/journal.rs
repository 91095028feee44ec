//! The `journal` table: what became of each matched event, packed so that no random key is in an index.

use downbeat_core::Time;
use downbeat_core::event::Event;
use downbeat_core::key::{ScheduleKey, Shard, ShardSet};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

use super::is_among;
use crate::error::Result;
use crate::sql::{Sql, params};

/// Stands for one event at one schedule.
pub type DuplicateKey = [u8; 16];

/// The discriminants are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "camelCase")]
pub enum Fate {
    /// It is part of a run.
    Started = 0,
    Waiting = 1,
    Duplicate = 2,
    /// The schedule was outside its bounds, or paused under `whilePaused: skip`.
    Skipped = 3,
    /// A later event took its place in a debounce.
    Superseded = 4,
    /// It was an `until` event, and closed a collection.
    Closed = 5,
    /// It is part of a start that waits for the schedule to be resumed.
    Kept = 6,
    /// That start was dropped, by a resume that asked for it or by deleting the schedule.
    Discarded = 7,
}

impl Fate {
    pub const ALL: [Fate; 8] = {
        use Fate::*;
        [Started, Waiting, Duplicate, Skipped, Superseded, Closed, Kept, Discarded]
    };

    pub fn name(self) -> &'static str {
        ["started", "waiting", "duplicate", "skipped", "superseded", "closed", "kept", "discarded"][self as usize]
    }
}

/// An event's id and source, hashed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    pub id: i64,
    pub source: u32,
}

impl Identity {
    pub fn new(id: &str, source: &str) -> Identity {
        Identity { id: xxh3_64(id.as_bytes()).cast_signed(), source: xxh3_64(source.as_bytes()) as u32 }
    }

    pub fn of(event: &Event) -> Identity {
        Identity::new(event.id(), event.source())
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Entry {
    /// Only on the entry with which a schedule accepts the event.
    pub key: Option<DuplicateKey>,
    pub identity: Identity,
    pub schedule: ScheduleKey,
    pub fate: Fate,
    /// The number of the run or of the waiting event, or the position of the kept start.
    pub reference: i64,
}

impl Entry {
    pub const SIZE: usize = 45;

    pub fn append_to(&self, bytes: &mut Vec<u8>) {
        bytes.extend(self.key.unwrap_or_default());
        bytes.extend(self.identity.id.to_le_bytes());
        bytes.extend(self.identity.source.to_le_bytes());
        bytes.extend(self.schedule.0.to_le_bytes());
        bytes.extend(self.reference.to_le_bytes());
        bytes.push(self.fate as u8);
    }

    pub fn all_in(bytes: &[u8]) -> impl Iterator<Item = Entry> {
        bytes.chunks_exact(Entry::SIZE).filter_map(|bytes| {
            let number = |at: usize| bytes[at..].first_chunk().copied().map(i64::from_le_bytes);
            Some(Entry {
                key: bytes.first_chunk().copied().filter(|key| *key != DuplicateKey::default()),
                identity: Identity { id: number(16)?, source: u32::from_le_bytes(*bytes[24..].first_chunk()?) },
                schedule: ScheduleKey(number(28)?),
                reference: number(36)?,
                fate: *Fate::ALL.get(usize::from(bytes[44]))?,
            })
        })
    }
}

/// Mixes the schedule into an event's fingerprint, so that each schedule sees the event for itself.
pub fn duplicate_key(fingerprint: [u8; 16], schedule: ScheduleKey) -> DuplicateKey {
    (u128::from_le_bytes(fingerprint) ^ xxh3_128(&schedule.0.to_le_bytes())).to_le_bytes()
}

/// Each row is an id, a shard and its packed entries.
pub fn insert(sql: &mut Sql, at: Time, rows: impl Iterator<Item = (i64, Shard, Vec<u8>)>) -> Result<()> {
    sql.bulk(
        "INSERT INTO journal {values $1, $2, $3, $4}",
        rows.map(|(id, shard, entries)| params![id, shard, at, entries]),
    )
}

/// Gives `each` the time and entries of the rows of `shards` that follow `after`, in order of shard and id.
/// Returns the last row's shard and id, if there were as many as `limit`.
pub fn scan(
    sql: &mut Sql,
    shards: ShardSet,
    after: (Shard, i64),
    limit: usize,
    mut each: impl FnMut(Time, &[u8]),
) -> Result<Option<(Shard, i64)>> {
    let select = format!(
        "SELECT shard, id, at, entries FROM journal WHERE (shard, id) > ($1, $2) AND shard <= $3 AND {} \
         ORDER BY shard, id LIMIT $5",
        is_among("shard", "$4")
    );
    let read = sql.query(&select, &params![after.0, after.1, shards.iter().next_back(), shards, limit], |row| {
        let place = (row.get()?, row.get()?);
        if let (Ok(at), Ok(Some(entries))) = (row.get(), row.bytes()) {
            each(at, entries);
        }
        Ok(place)
    })?;
    Ok(read.get(limit - 1).copied())
}

/// Deletes rows of a node's shards whose id is below `before`. Returns whether it deleted as many as `limit`.
pub fn delete_before(sql: &mut Sql, node: i64, before: i64, limit: usize) -> Result<bool> {
    let ours = format!("id < $1 AND shard IN (SELECT shard FROM shards WHERE node = {node})");
    super::delete_oldest(sql, "journal", &ours, before, limit)
}

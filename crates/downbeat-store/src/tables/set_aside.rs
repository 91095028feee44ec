//! The `set_aside` table: events that started nothing, kept whole with the reason, so that they can be replayed.

use downbeat_core::Time;
use downbeat_core::event::claimed;
use downbeat_core::key::ScheduleKey;
use downbeat_core::run::storable_reason;
use downbeat_core::schedule::Revision;
use serde::{Deserialize, Serialize};

use super::journal::Identity;
use crate::error::{Result, StoreError};
use crate::sql::{Param, Row, Sql, params};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "camelCase")]
pub enum AsideKind {
    /// A Kafka record that is not a CloudEvent, or an event that was damaged in the store.
    Unreadable,
    Expired,
    /// A filter or a correlation key failed on it, it was over a limit, it would have closed a loop, or it may
    /// have run before a restore.
    Refused,
    /// One of a sample of the events that matched nothing.
    Unmatched,
    /// Not an event: Kafka deleted records before they were read.
    Gap,
    /// It matched, but a filter failed on it or could be read in two ways.
    Noted,
}

impl AsideKind {
    pub const ALL: [AsideKind; 6] = [
        AsideKind::Unreadable,
        AsideKind::Expired,
        AsideKind::Refused,
        AsideKind::Unmatched,
        AsideKind::Gap,
        AsideKind::Noted,
    ];

    /// The names are stored.
    pub fn name(self) -> &'static str {
        ["unreadable", "expired", "refused", "unmatched", "gap", "noted"][self as usize]
    }
}

#[derive(Clone, Debug)]
pub struct SetAside {
    pub id: i64,
    pub kind: AsideKind,
    pub at: Time,
    pub id_hash: Option<i64>,
    pub schedule: Option<ScheduleKey>,
    pub schedule_name: Option<String>,
    /// Topic, partition and offset.
    pub origin: Option<String>,
    pub reason: String,
    /// The event in structured mode, or an unreadable record's value.
    pub body: Vec<u8>,
    pub replayed_at: Option<Time>,
    /// Set if the schedule had accepted it. Its duplicate key was noted no later, so a later note is of another copy.
    pub accepted_at: Option<Time>,
}

impl SetAside {
    /// The id and the time are filled in when it is stored.
    pub fn record(kind: AsideKind, origin: Option<&str>, reason: &str, body: Vec<u8>) -> SetAside {
        SetAside {
            id: 0,
            kind,
            at: Time::EPOCH,
            id_hash: None,
            schedule: None,
            schedule_name: None,
            origin: origin.map(storable_reason),
            reason: storable_reason(reason),
            body,
            replayed_at: None,
            accepted_at: None,
        }
    }

    /// It can be traced by the id that it gives, if it gives one.
    pub fn unreadable(origin: &str, reason: &str, body: Vec<u8>) -> SetAside {
        let id_hash = claimed(&body, "id").map(|id| Identity::new(&id, "").id);
        SetAside { id_hash, ..SetAside::record(AsideKind::Unreadable, Some(origin), reason, body) }
    }

    /// `json` is the event in structured mode.
    pub fn event(
        kind: AsideKind,
        identity: Identity,
        json: &str,
        revision: Option<&Revision>,
        reason: &str,
    ) -> SetAside {
        SetAside {
            id_hash: Some(identity.id),
            schedule: revision.map(|revision| revision.key),
            schedule_name: revision.map(|revision| revision.schedule.name.to_string()),
            ..SetAside::record(kind, None, reason, json.into())
        }
    }
}

pub fn insert(sql: &mut Sql, records: &[SetAside]) -> Result<()> {
    let insert = "INSERT INTO set_aside (id, kind, at, id_hash, schedule, schedule_name, origin, reason, body, accepted_at) \
        {values $1, $2, $3, $4, $5, $6, $7, $8, $9, $10}";
    sql.bulk(
        insert,
        records.iter().map(|record| {
            let SetAside { id, kind, at, id_hash, schedule, .. } = *record;
            let (name, origin) = (record.schedule_name.as_deref(), record.origin.as_deref());
            params![
                id,
                kind.name(),
                at,
                id_hash,
                schedule,
                name,
                origin,
                &*record.reason,
                &*record.body,
                record.accepted_at
            ]
        }),
    )
}

const COLUMNS: &str = "id, kind, at, id_hash, schedule, schedule_name, origin, reason, body, replayed_at, accepted_at";

/// `rest` follows `FROM set_aside`.
pub(crate) fn select(sql: &mut Sql, rest: &str, params: &[Param]) -> Result<Vec<SetAside>> {
    sql.query(&format!("SELECT {COLUMNS} FROM set_aside {rest}"), params, read)
}

pub fn by_id(sql: &mut Sql, ids: impl IntoIterator<Item = i64>) -> Result<Vec<SetAside>> {
    let select = format!("SELECT {COLUMNS} FROM set_aside {{and rows}} WHERE id = $1");
    sql.bulk_query(&select, ids.into_iter().map(|id| params![id]), read)
}

pub fn lock(sql: &mut Sql, id: i64) -> Result<Option<SetAside>> {
    Ok(select(sql, "WHERE id = $1 {lock UPDATE}", &params![id])?.pop())
}

pub fn mark_replayed(sql: &mut Sql, id: i64, at: Time) -> Result<()> {
    sql.execute("UPDATE set_aside SET replayed_at = $2 WHERE id = $1", &params![id, at])
}

/// The newest id that has `count` newer ones, or 0.
pub fn id_beyond(sql: &mut Sql, count: usize) -> Result<i64> {
    super::id_beyond(sql, "set_aside", count)
}

/// Of one kind, or of all. Returns whether it deleted as many as `limit`.
pub fn delete_through(sql: &mut Sql, kind: Option<AsideKind>, id: i64, limit: usize) -> Result<bool> {
    let of_kind = kind.map(|kind| format!("kind = '{}' AND ", kind.name())).unwrap_or_default();
    super::delete_oldest(sql, "set_aside", &format!("{of_kind}id <= $1"), id, limit)
}

fn read(row: &mut Row) -> Result<SetAside> {
    let (id, kind) = (row.get()?, row.text()?);
    let kind = AsideKind::ALL.into_iter().find(|candidate| Some(candidate.name()) == kind);
    Ok(SetAside {
        id,
        kind: kind.ok_or_else(|| StoreError::Damaged(format!("the set-aside event {id} is of no known kind")))?,
        at: row.get()?,
        id_hash: row.get()?,
        schedule: row.get()?,
        schedule_name: row.get()?,
        origin: row.get()?,
        reason: row.get()?,
        body: row.get()?,
        replayed_at: row.get()?,
        accepted_at: row.get()?,
    })
}

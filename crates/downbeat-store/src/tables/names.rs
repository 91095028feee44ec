//! The `names` table: each schedule's name, with what lists and searches read.

use downbeat_core::Time;
use downbeat_core::key::ScheduleKey;
use downbeat_core::schedule::Schedule;
use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::sql::{Sql, params};

/// A label on a schedule, as Conductor's clients send it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
pub struct Tag {
    pub key: String,
    pub value: String,
    #[serde(rename = "type", default, skip_serializing_if = "Option::is_none")]
    pub kind: Option<String>,
}

/// A name's row, with its current definition.
#[derive(Clone)]
pub struct NameRow {
    pub key: ScheduleKey,
    pub set: Option<String>,
    pub json: String,
    /// As it was written, where that is not `json`.
    pub source: Option<String>,
    pub tags: Vec<Tag>,
    pub created_at: Time,
    pub updated_at: Time,
    /// A hash of the source that `serve` last applied, or [`SERVED_UNKNOWN`].
    pub served: Option<i64>,
}

/// For a name that was saved under format 1.
pub const SERVED_UNKNOWN: i64 = 0;

/// PostgreSQL refuses text with a NUL, and no name has one.
fn storable<'a>(names: impl IntoIterator<Item = &'a str>) -> impl Iterator<Item = [crate::sql::Param<'a>; 1]> {
    names.into_iter().filter(|name| !name.contains('\0')).map(|name| params![name])
}

pub fn rows<'a>(sql: &mut Sql, names: impl IntoIterator<Item = &'a str>) -> Result<Vec<(String, NameRow)>> {
    let select = "SELECT n.name, n.schedule, n.set_name, r.json, r.source, n.tags, n.created_at, n.updated_at, n.served \
                  FROM names n JOIN schedules s ON s.key = n.schedule \
                  LEFT JOIN revisions r ON r.id = s.revision {and rows} WHERE n.name = $1";
    sql.bulk_query(select, storable(names), |row| {
        let (name, key, set) = (row.get()?, row.get()?, row.get()?);
        // A damaged definition is mended by saving over it.
        let (json, source) = (row.get().unwrap_or_default(), row.get().unwrap_or_default());
        let (tags, created_at, updated_at) = (row.json()?.unwrap_or_default(), row.get()?, row.get()?);
        Ok((name, NameRow { key, set, json, source, tags, created_at, updated_at, served: row.get()? }))
    })
}

/// Of those that exist.
pub fn keys<'a>(sql: &mut Sql, names: impl IntoIterator<Item = &'a str>) -> Result<Vec<(String, ScheduleKey)>> {
    let select = "SELECT name, schedule FROM names {and rows} WHERE name = $1";
    sql.bulk_query(select, storable(names), |row| Ok((row.get()?, row.get()?)))
}

pub fn key_of(sql: &mut Sql, name: &str) -> Result<Option<ScheduleKey>> {
    Ok(keys(sql, [name])?.pop().map(|(_, key)| key))
}

/// At most `limit` members of a set, in no order.
pub fn in_set(sql: &mut Sql, set: &str, limit: usize) -> Result<Vec<(String, ScheduleKey)>> {
    let select = "SELECT name, schedule FROM names WHERE set_name = $1 LIMIT $2";
    sql.query(select, &params![set, limit], |row| Ok((row.get()?, row.get()?)))
}

/// Those of `names` that are in `set`.
pub fn still_in_set<'a>(
    sql: &mut Sql,
    names: impl IntoIterator<Item = &'a str>,
    set: &str,
) -> Result<Vec<(String, ScheduleKey)>> {
    let select = "SELECT name, schedule, set_name FROM names {and rows} WHERE name = $1";
    let found = sql.bulk_query(select, storable(names), |row| {
        let member = (row.get()?, row.get()?);
        Ok((row.text()? == Some(set)).then_some(member))
    })?;
    Ok(found.into_iter().flatten().collect())
}

pub fn upsert<'a>(sql: &mut Sql, rows: impl Iterator<Item = (&'a Schedule, &'a NameRow)>) -> Result<()> {
    let upsert = "INSERT INTO names (name, schedule, folded, workflow, set_name, listens, created_at, updated_at, served) \
         {values $1, $2, $3, $4, $5, $6, $7, $7, $8} ON CONFLICT (name) DO UPDATE SET workflow = excluded.workflow, \
         set_name = excluded.set_name, listens = excluded.listens, updated_at = excluded.updated_at, served = excluded.served";
    let rows = rows.map(|(schedule, row)| {
        let (name, set, listens) = (&*schedule.name, row.set.as_deref(), schedule.on.is_some());
        params![name, row.key, name.to_lowercase(), schedule.workflow(), set, listens, row.updated_at, row.served]
    });
    sql.bulk(upsert, rows)
}

/// Call before they are deleted: keeps the hash of the source that `serve` last applied for each.
pub fn remember_served<'a>(sql: &mut Sql, names: impl IntoIterator<Item = &'a str>) -> Result<()> {
    let select = format!("SELECT name, served FROM names {{and rows}} WHERE name = $1 AND served <> {SERVED_UNKNOWN}");
    let served: Vec<(String, i64)> = sql.bulk_query(&select, storable(names), |row| Ok((row.get()?, row.get()?)))?;
    let upsert = "INSERT INTO deleted_served {values $1, $2} ON CONFLICT (name) DO UPDATE SET served = excluded.served";
    sql.bulk(upsert, served.iter().map(|(name, served)| params![&**name, *served]))
}

/// What [`remember_served`] has kept for these names.
pub fn served_before_delete<'a>(sql: &mut Sql, names: impl IntoIterator<Item = &'a str>) -> Result<Vec<(String, i64)>> {
    let select = "SELECT name, served FROM deleted_served {and rows} WHERE name = $1";
    sql.bulk_query(select, storable(names), |row| Ok((row.get()?, row.get()?)))
}

/// Returns the keys of those that started on events.
pub fn delete<'a>(sql: &mut Sql, names: impl IntoIterator<Item = &'a str>) -> Result<Vec<ScheduleKey>> {
    let delete = "DELETE FROM names {using rows} WHERE name = $1 {giving schedule, listens}";
    let deleted = sql.bulk_query(delete, storable(names), |row| Ok((row.get()?, row.get::<bool>()?)))?;
    Ok(deleted.into_iter().filter_map(|(key, listens)| listens.then_some(key)).collect())
}

pub fn tags(sql: &mut Sql, name: &str) -> Result<Vec<Tag>> {
    let stored = sql.first("SELECT tags FROM names WHERE name = $1", &params![name], |row| row.json())?;
    Ok(stored.flatten().unwrap_or_default())
}

/// Returns them as they are stored.
pub fn set_tags(sql: &mut Sql, name: &str, tags: &[Tag]) -> Result<Option<String>> {
    let json = (!tags.is_empty()).then(|| serde_json::to_string(tags).expect("tags are plain text"));
    sql.execute("UPDATE names SET tags = $2 WHERE name = $1", &params![name, json.as_deref()])?;
    Ok(json)
}

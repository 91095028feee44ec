//! The `calendars` table, and `exclusions`, which says which schedules name each.

use downbeat_core::Time;
use downbeat_core::calendar::Calendar;

use crate::error::Result;
use crate::sql::{Row, Sql, params};

pub(crate) fn read(row: &mut Row) -> Result<Calendar> {
    let name: String = row.get()?;
    Ok(Calendar::from_json(row.text().unwrap_or_default().unwrap_or_default()).unwrap_or_else(|invalid| {
        tracing::error!(calendar = name, %invalid, "a stored calendar is damaged, and excludes every day");
        Calendar::damaged(&name)
    }))
}

pub fn named<'a>(sql: &mut Sql, names: impl IntoIterator<Item = &'a String>) -> Result<Vec<Calendar>> {
    let select = "SELECT name, json FROM calendars {and rows} WHERE name = $1";
    sql.bulk_query(select, names.into_iter().map(|name| params![&**name]), read)
}

/// In order of name.
pub fn in_set(sql: &mut Sql, set: &str) -> Result<Vec<String>> {
    sql.column("SELECT name FROM calendars WHERE set_name = $1 ORDER BY name", &params![set])
}

/// Without a `set`, each stays in the one that it is in.
pub fn upsert(sql: &mut Sql, calendars: &[Calendar], set: Option<&str>, now: Time) -> Result<()> {
    let upsert = "INSERT INTO calendars {values $1, $2, $3, $4} ON CONFLICT (name) DO UPDATE SET json = excluded.json, \
                  set_name = coalesce(excluded.set_name, calendars.set_name), updated_at = excluded.updated_at";
    sql.bulk(upsert, calendars.iter().map(|calendar| params![&*calendar.name, calendar.json(), set, now]))
}

/// Returns whether there was one.
pub fn delete(sql: &mut Sql, name: &str) -> Result<bool> {
    Ok(sql.value::<String>("DELETE FROM calendars WHERE name = $1 RETURNING name", &params![name])?.is_some())
}

/// The names of at most `limit` schedules that exclude a calendar.
pub fn users(sql: &mut Sql, calendar: &str, limit: usize) -> Result<Vec<String>> {
    sql.column("SELECT name FROM exclusions WHERE calendar = $1 ORDER BY name LIMIT $2", &params![calendar, limit])
}

/// Each pair is a calendar and a schedule's name.
pub fn add_exclusions<'a>(sql: &mut Sql, pairs: impl Iterator<Item = (&'a str, &'a str)>) -> Result<()> {
    let insert = "INSERT INTO exclusions {values $1, $2} ON CONFLICT DO NOTHING";
    sql.bulk(insert, pairs.map(|(calendar, name)| params![calendar, name]))
}

pub fn delete_exclusions<'a>(sql: &mut Sql, names: impl Iterator<Item = &'a str>) -> Result<()> {
    sql.bulk("DELETE FROM exclusions {using rows} WHERE name = $1", names.map(|name| params![name]))
}

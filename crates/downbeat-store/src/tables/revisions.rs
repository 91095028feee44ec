//! The `revisions` table: each definition as one save left it.

use downbeat_core::Time;
use downbeat_core::key::{RevisionId, ScheduleKey};
use downbeat_core::schedule::Revision;

use crate::error::Result;
use crate::sql::{Sql, params};

/// Each comes with its JSON, and its source where that differs.
pub fn insert<'a>(
    sql: &mut Sql,
    revisions: impl Iterator<Item = (&'a Revision, &'a str, Option<&'a str>)>,
) -> Result<()> {
    let rows = revisions
        .map(|(revision, json, source)| params![revision.id, revision.key, &*revision.schedule.name, json, source]);
    sql.bulk("INSERT INTO revisions (id, schedule, name, json, source) {values $1, $2, $3, $4, $5}", rows)
}

/// For revisions that are no longer current: when to see whether anything still needs them.
pub fn check_at(sql: &mut Sql, ids: impl Iterator<Item = RevisionId>, at: Time) -> Result<()> {
    sql.bulk("UPDATE revisions SET check_at = $2 {from rows} WHERE id = $1", ids.map(|id| params![id, at]))
}

pub fn to_check(sql: &mut Sql, now: Time, limit: usize) -> Result<Vec<(RevisionId, ScheduleKey)>> {
    let select = "SELECT id, schedule FROM revisions WHERE check_at <= $1 ORDER BY check_at LIMIT $2";
    sql.query(select, &params![now, limit], |row| Ok((row.get()?, row.get()?)))
}

/// Spares those that a run was recorded under, or is executing.
pub fn delete_unless_run(sql: &mut Sql, ids: impl Iterator<Item = RevisionId>) -> Result<()> {
    let delete = "DELETE FROM revisions AS v {using rows} WHERE v.id = $1 \
         AND NOT EXISTS (SELECT 1 FROM runs r WHERE r.schedule = v.schedule AND r.revision = v.id) \
         AND NOT EXISTS (SELECT 1 FROM runs r WHERE r.program = v.id)";
    sql.bulk(delete, ids.map(|id| params![id]))
}

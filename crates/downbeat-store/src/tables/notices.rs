//! The `notices` table: hints for the owner of a shard, written in the transaction that gives cause for them.

use downbeat_core::key::{ScheduleKey, Shard};
use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::sql::{Sql, params};

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Notice {
    /// Saved, paused, resumed or deleted.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub schedules: Vec<ScheduleKey>,
    /// New or changed.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub runs: Vec<i64>,
}

/// Each notice comes with its id.
pub fn insert(sql: &mut Sql, notices: impl Iterator<Item = (i64, Shard, Notice)>) -> Result<()> {
    let json = |notice| serde_json::to_string(&notice).expect("a notice has only plain fields");
    sql.bulk(
        "INSERT INTO notices {values $1, $2, $3}",
        notices.map(|(id, shard, notice)| params![id, shard, json(notice)]),
    )
}

/// The oldest for a node's shards. One that is damaged is empty: the sweep makes up for it.
pub fn oldest(sql: &mut Sql, node: i64, limit: usize) -> Result<Vec<(i64, Shard, Notice)>> {
    let select = "SELECT n.id, n.shard, n.notice FROM notices n JOIN shards s ON s.shard = n.shard \
                  WHERE s.node = $1 ORDER BY n.id LIMIT $2";
    sql.query(select, &params![node, limit], |row| {
        Ok((row.get()?, row.get()?, row.json().ok().flatten().unwrap_or_default()))
    })
}

pub fn delete(sql: &mut Sql, ids: impl Iterator<Item = i64>) -> Result<()> {
    sql.bulk("DELETE FROM notices {using rows} WHERE id = $1", ids.map(|id| params![id]))
}

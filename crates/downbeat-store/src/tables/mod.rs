//! Every statement that the scheduler runs, by table. No decision is made here.

pub mod audit;
pub mod calendars;
pub mod inbox;
pub mod jobs;
pub mod journal;
pub mod kept;
pub mod names;
pub mod notices;
pub mod one_offs;
pub mod positions;
pub mod revisions;
pub(crate) mod run_states;
pub mod runs;
pub mod schedules;
pub mod sessions;
pub mod set_aside;
pub mod settings;
pub mod shards;
pub mod waiting;

use downbeat_core::key::ScheduleKey;

use crate::error::{Result, StoreError};
use crate::sql::{Sql, params};

/// The most that one statement is to take of rows whose number and size are up to users.
pub const ROWS_PER_PAGE: usize = 2000;
pub const BYTES_PER_PAGE: usize = 4 << 20;

/// A condition that a shard is in the [`downbeat_core::key::ShardSet`] that is given as `param`.
fn is_among(shard: &str, param: &str) -> String {
    format!("substr({param}, CAST({shard} AS INTEGER) + 1, 1) = '1'")
}

/// How many of these rows make a page of about `most_bytes`. At least one, if there is any.
pub fn rows_within(sizes: impl IntoIterator<Item = usize>, most_bytes: usize) -> usize {
    let mut bytes = 0;
    sizes
        .into_iter()
        .take_while(|size| {
            bytes += size;
            bytes - size < most_bytes
        })
        .count()
}

/// Leaves out a row that cannot be read, so that it stops no other.
fn unless_damaged<T>(table: &str, read: Result<T>) -> Result<Option<T>> {
    match read {
        Err(error @ StoreError::Damaged(_)) => {
            tracing::error!(%error, table, "a row is passed over");
            Ok(None)
        }
        read => read.map(Some),
    }
}

/// Deletes at most `limit` rows that meet `condition`, in which `$1` is `bound`. Returns whether it deleted that many.
fn delete_oldest(sql: &mut Sql, table: &str, condition: &str, bound: i64, limit: usize) -> Result<bool> {
    let delete = format!(
        "DELETE FROM {table} WHERE id IN (SELECT id FROM {table} WHERE {condition} ORDER BY id LIMIT $2) RETURNING id"
    );
    Ok(sql.column::<i64>(&delete, &params![bound, limit])?.len() == limit)
}

/// The newest id that has `count` newer ones, or 0.
fn id_beyond(sql: &mut Sql, table: &str, count: usize) -> Result<i64> {
    Ok(sql.value(&format!("SELECT id FROM {table} ORDER BY id DESC LIMIT 1 OFFSET $1"), &params![count])?.unwrap_or(0))
}

/// Those of `keys` that have a row in `table`, also if their schedule is gone.
fn with_rows_in(sql: &mut Sql, table: &str, keys: &[ScheduleKey]) -> Result<Vec<ScheduleKey>> {
    let select = format!(
        "SELECT $1 FROM serials {{and rows}} WHERE (SELECT min(t.schedule) FROM {table} t WHERE t.schedule >= $1) = $1"
    );
    sql.bulk_query(&select, keys.iter().map(|&key| params![key]), |row| row.get())
}

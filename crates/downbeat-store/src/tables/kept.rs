//! The `kept_starts` table: starts that wait for the end of a pause, each with its events whole.

use downbeat_core::Time;
use downbeat_core::key::ScheduleKey;
use downbeat_core::state::Kept;

use super::journal::Entry;
use super::{BYTES_PER_PAGE, ROWS_PER_PAGE, rows_within};
use crate::error::Result;
use crate::sql::{Sql, params};

pub struct KeptStart {
    pub schedule: ScheduleKey,
    pub position: i64,
    /// When its events were complete.
    pub at: Time,
    /// A journal entry for each event, by which it can be traced.
    pub entries: Vec<u8>,
    /// A JSON array of the events in structured mode.
    pub events: Vec<u8>,
}

pub fn insert(sql: &mut Sql, starts: &[KeptStart]) -> Result<()> {
    let rows = starts.iter().map(|KeptStart { schedule, position, at, entries, events }| {
        params![*schedule, *position, *at, &**entries, str::from_utf8(events).ok()]
    });
    sql.bulk("INSERT INTO kept_starts {values $1, $2, $3, $4, $5}", rows)
}

/// Deletes and returns the starts at `positions`, in order.
pub fn take(sql: &mut Sql, schedule: ScheduleKey, positions: std::ops::Range<i64>) -> Result<Vec<KeptStart>> {
    let delete = "DELETE FROM kept_starts WHERE schedule = $1 AND place >= $2 AND place < $3 \
                  RETURNING place, at, entries, events";
    let mut starts = sql.query(delete, &params![schedule, positions.start, positions.end], |row| {
        let (position, at, entries) = (row.get()?, row.get()?, row.get()?);
        Ok(KeptStart { schedule, position, at, entries, events: row.bytes()?.unwrap_or_default().to_vec() })
    })?;
    starts.sort_unstable_by_key(|start| start.position);
    Ok(starts)
}

/// Deletes a page of the starts whose position is below `before`. Returns the entries of each, and whether there may
/// be more.
pub fn delete_page(sql: &mut Sql, schedule: ScheduleKey, before: i64) -> Result<(Vec<Vec<u8>>, bool)> {
    let select = "SELECT place, octet_length(events) FROM kept_starts WHERE schedule = $1 AND place < $2 ORDER BY place LIMIT $3";
    let sizes: Vec<(i64, usize)> =
        sql.query(select, &params![schedule, before, ROWS_PER_PAGE], |row| Ok((row.get()?, row.get()?)))?;
    let count = rows_within(sizes.iter().map(|&(_, bytes)| bytes), BYTES_PER_PAGE);
    let Some(&(last, _)) = sizes[..count].last() else { return Ok((Vec::new(), false)) };
    let delete = "DELETE FROM kept_starts WHERE schedule = $1 AND place <= $2 RETURNING entries";
    Ok((sql.column(delete, &params![schedule, last])?, count < sizes.len() || count == ROWS_PER_PAGE))
}

/// Those of these schedules that have any.
pub fn schedules_with_any(sql: &mut Sql, keys: &[ScheduleKey]) -> Result<Vec<ScheduleKey>> {
    super::with_rows_in(sql, "kept_starts", keys)
}

/// The queue as its rows show it.
pub fn count(sql: &mut Sql, schedule: ScheduleKey) -> Result<Kept> {
    let select = "SELECT coalesce(min(place), 0), coalesce(max(place) + 1, 0), \
                  CAST(coalesce(sum(length(entries)), 0) AS BIGINT) FROM kept_starts WHERE schedule = $1";
    let kept = sql.first(select, &params![schedule], |row| {
        Ok(Kept { first: row.get()?, next: row.get()?, events: row.get::<usize>()? / Entry::SIZE, ..Kept::default() })
    })?;
    Ok(kept.unwrap_or_default())
}

/// How many of a queue's starts were kept before the store was restored from a backup.
pub fn count_before_restore(sql: &mut Sql, schedule: ScheduleKey, queue: &Kept) -> Result<u64> {
    if queue.starts() == 0 {
        return Ok(0);
    }
    let select = "SELECT count(*) FROM settings s, kept_starts k \
                  WHERE s.restored_at IS NOT NULL AND k.schedule = $1 AND k.place >= $2 AND k.at < s.restored_at";
    Ok(sql.value::<usize>(select, &params![schedule, queue.first])?.unwrap_or(0) as u64)
}

//! The `jobs` table: work that was decided in one commit, and is carried out in pages. `apply_pages` holds those of
//! a large apply, and `apply_overrides` the names that were saved or deleted while it was under way.

use downbeat_core::Time;
use downbeat_core::key::Shard;

use crate::error::Result;
use crate::sql::{Sql, params};

/// A condition on `jobs j`, where `$1` is a node and `$2` the time: that node is to work on it now.
pub(super) const IS_DUE: &str = "j.shard IN (SELECT shard FROM shards WHERE node = $1) \
    AND (j.node IS NULL OR j.due_at <= $2 OR NOT EXISTS (SELECT 1 FROM nodes n WHERE n.id = j.node))";

pub struct JobRow {
    pub id: i64,
    pub shard: Shard,
    /// Jobs take turns in this order.
    pub due_at: Time,
    /// The node whose request is carrying it out. The shard's owner waits until `due_at`, or until that node is gone.
    pub node: Option<i64>,
    pub json: String,
}

pub fn upsert(sql: &mut Sql, JobRow { id, shard, due_at, node, json }: JobRow) -> Result<()> {
    let upsert = "INSERT INTO jobs VALUES ($1, $2, $3, $4, $5) \
                  ON CONFLICT (id) DO UPDATE SET due_at = excluded.due_at, node = excluded.node, job = excluded.job";
    sql.execute(upsert, &params![id, shard, due_at, node, json])
}

/// Locks the job whose turn it is at `node`.
pub fn lock_next(sql: &mut Sql, node: i64, now: Time) -> Result<Option<JobRow>> {
    let select = format!(
        "SELECT id, shard, due_at, node, job FROM jobs j WHERE {IS_DUE} ORDER BY due_at, id LIMIT 1 \
         {{lock UPDATE OF j SKIP LOCKED}}"
    );
    sql.first(&select, &params![node, now], |row| {
        let (id, shard, due_at, node) = (row.get()?, row.get()?, row.get()?, row.get()?);
        Ok(JobRow { id, shard, due_at, node, json: row.get().unwrap_or_default() })
    })
}

/// Locks a job and puts it off until `due_at`, if `node` is still carrying it out. Returns whether it is.
pub fn renew(sql: &mut Sql, id: i64, node: i64, due_at: Time) -> Result<bool> {
    let update = "UPDATE jobs SET due_at = $3 WHERE id = $1 AND node = $2 RETURNING id";
    Ok(sql.value::<i64>(update, &params![id, node, due_at])?.is_some())
}

/// Leaves a job to the owner of its shard.
pub fn disown(sql: &mut Sql, id: i64) -> Result<()> {
    sql.execute("UPDATE jobs SET node = NULL WHERE id = $1", &params![id])
}

pub fn exists(sql: &mut Sql, id: i64) -> Result<bool> {
    Ok(sql.value::<i64>("SELECT id FROM jobs WHERE id = $1", &params![id])?.is_some())
}

pub fn delete(sql: &mut Sql, id: i64) -> Result<()> {
    sql.execute("DELETE FROM jobs WHERE id = $1", &params![id])
}

pub fn insert_page(sql: &mut Sql, job: i64, page: usize, content: &str) -> Result<()> {
    sql.execute("INSERT INTO apply_pages VALUES ($1, $2, $3)", &params![job, page, content])
}

pub fn delete_page(sql: &mut Sql, job: i64, page: usize) -> Result<()> {
    sql.execute("DELETE FROM apply_pages WHERE job = $1 AND page = $2", &params![job, page])
}

/// Deletes and returns a job's first page.
pub fn take_page(sql: &mut Sql, job: i64) -> Result<Option<Vec<u8>>> {
    let delete = "DELETE FROM apply_pages WHERE job = $1 AND page = (SELECT min(page) FROM apply_pages WHERE job = $1) \
                  RETURNING content";
    sql.first(delete, &params![job], |row| Ok(row.bytes()?.unwrap_or_default().to_vec()))
}

pub fn any_page(sql: &mut Sql) -> Result<bool> {
    Ok(sql.value::<i64>("SELECT job FROM apply_pages LIMIT 1", &[])?.is_some())
}

/// Does nothing unless a large apply is under way.
pub fn add_overrides<'a>(sql: &mut Sql, names: impl Iterator<Item = &'a str>) -> Result<()> {
    let insert = "INSERT INTO apply_overrides SELECT $1 FROM serials {and rows} \
                  WHERE EXISTS (SELECT 1 FROM apply_pages) ON CONFLICT DO NOTHING";
    sql.bulk(insert, names.map(|name| params![name]))
}

pub fn overrides_among<'a>(sql: &mut Sql, names: impl Iterator<Item = &'a str>) -> Result<Vec<String>> {
    let select = "SELECT name FROM apply_overrides {and rows} WHERE name = $1";
    sql.bulk_query(select, names.map(|name| params![name]), |row| row.get())
}

pub fn clear_overrides(sql: &mut Sql) -> Result<()> {
    sql.execute("DELETE FROM apply_overrides", &[])
}

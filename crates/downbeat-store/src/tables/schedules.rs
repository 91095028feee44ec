//! The `schedules` table: each schedule's current revision and state.

use std::sync::Arc;

use downbeat_core::key::{RevisionId, ScheduleKey};
use downbeat_core::schedule::Revision;
use downbeat_core::state::{Extra, ScheduleState};

use crate::catalog::Catalog;
use crate::error::Result;
use crate::sql::{Param, Row, Sql, params};

/// What [`read`] reads, from `schedules s`.
pub const COLUMNS: &str = "s.revision, s.cursor, s.anchor, s.previous_slot, s.paused, s.extra";

/// A schedule as it stands.
#[derive(Clone, Debug)]
pub struct Standing {
    pub revision: Arc<Revision>,
    pub state: ScheduleState,
}

pub type StateRow = (RevisionId, ScheduleState);

pub fn read(row: &mut Row) -> Result<StateRow> {
    let revision = row.get()?;
    let mut state = ScheduleState {
        cursor: row.get()?,
        anchor: row.get()?,
        previous_slot: row.get()?,
        paused: row.get()?,
        extra: Extra::default(),
    };
    match row.json() {
        Ok(extra) => state.extra = extra.unwrap_or_default(),
        Err(error) => {
            tracing::error!(%error, "a schedule is paused until it is resumed");
            state.pause_for_damage();
        }
    }
    Ok((revision, state))
}

/// `rest` follows `FROM schedules s`.
pub fn select(sql: &mut Sql, catalog: &Catalog, rest: &str, params: &[Param]) -> Result<Vec<Standing>> {
    let rows = sql.query(&format!("SELECT {COLUMNS} FROM schedules s {rest}"), params, read)?;
    with_revisions(sql, catalog, rows)
}

pub const LOCK: &str = "{lock UPDATE OF s}";

/// `lock` is [`LOCK`], which locks them in the order given, or empty.
pub fn by_key(sql: &mut Sql, catalog: &Catalog, keys: &[ScheduleKey], lock: &str) -> Result<Vec<Standing>> {
    let select = format!("SELECT {COLUMNS} FROM schedules s {{and rows}} WHERE s.key = $1 {lock}");
    let rows = sql.bulk_query(&select, keys.iter().map(|&key| params![key]), read)?;
    with_revisions(sql, catalog, rows)
}

fn with_revisions(sql: &mut Sql, catalog: &Catalog, rows: Vec<StateRow>) -> Result<Vec<Standing>> {
    let mut revisions = catalog.get(sql, rows.iter().map(|(id, _)| *id))?;
    Ok(rows.into_iter().filter_map(|(id, state)| Some(Standing { revision: revisions.remove(&id)?, state })).collect())
}

pub fn insert<'a>(sql: &mut Sql, schedules: impl IntoIterator<Item = &'a Standing>) -> Result<()> {
    let insert = "INSERT INTO schedules (key, revision, cursor, anchor, previous_slot, paused, extra) \
        {values $1, $2, $3, $4, $5, $6, $7}";
    sql.bulk(insert, schedules.into_iter().map(row))
}

pub fn update<'a>(sql: &mut Sql, schedules: impl IntoIterator<Item = &'a Standing>) -> Result<()> {
    let update = "UPDATE schedules SET revision = $2, cursor = $3, anchor = $4, previous_slot = $5, paused = $6, extra = $7 \
        {from rows} WHERE key = $1";
    sql.bulk(update, schedules.into_iter().map(row))
}

fn row(Standing { revision, state }: &Standing) -> [Param<'static>; 7] {
    let extra = (state.extra != Extra::default())
        .then(|| serde_json::to_string(&state.extra).expect("it has only plain fields"));
    params![revision.key, revision.id, state.cursor, state.anchor, state.previous_slot, state.paused, extra]
}

pub fn key_of(sql: &mut Sql, name: &str) -> Result<Option<ScheduleKey>> {
    if name.contains('\0') {
        return Ok(None);
    }
    sql.value("SELECT schedule FROM names WHERE name = $1", &params![name])
}

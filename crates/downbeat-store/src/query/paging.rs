//! Paging by key. A condition that no index serves is tried on a window of rows at a time, and only for so long: a
//! page then comes back short, with the place to carry on from, and no list holds a connection for long.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Reader;
use crate::error::{Result, StoreError};
use crate::sql::{Dialect, Param, params};

/// How long a page may go on opening further windows.
pub(super) const EFFORT: Duration = Duration::from_millis(40);
const WINDOW: usize = 2000;

#[derive(Clone, Debug)]
pub struct Page<T, Cursor = i64> {
    pub items: Vec<T>,
    pub next: Option<Cursor>,
}

/// The names that a caller may see: those that start with one of its prefixes, or all if it has none.
#[derive(Clone, Debug, Default)]
pub struct Scope(Arc<[String]>);

impl Scope {
    pub fn new(mut prefixes: Vec<String>) -> Scope {
        prefixes.sort();
        prefixes.dedup_by(|longer, shorter| longer.starts_with(&**shorter));
        Scope(prefixes.into())
    }

    pub fn is_everything(&self) -> bool {
        self.0.is_empty()
    }

    /// In order, and none starts with another.
    pub fn prefixes(&self) -> &[String] {
        &self.0
    }

    pub fn covers(&self, name: &str) -> bool {
        self.is_everything() || self.0.iter().any(|prefix| name.starts_with(prefix))
    }

    /// A condition that `column` is covered. It adds its own parameters to `params`.
    pub(super) fn condition<'a>(&'a self, column: &str, params: &mut Vec<Param<'a>>) -> Option<String> {
        let tests = self
            .0
            .iter()
            .map(|prefix| format!("substr({column}, 1, {}) = {}", prefix.chars().count(), bind(params, &**prefix)));
        tests.reduce(|either, or| format!("{either} OR {or}")).map(|tests| format!("({tests})"))
    }
}

/// Adds a parameter, and gives its placeholder.
pub(super) fn bind<'a>(params: &mut Vec<Param<'a>>, value: impl Into<Param<'a>>) -> String {
    params.push(value.into());
    format!("${}", params.len())
}

/// A walk through the ids of a table, which the conditions call `r`.
#[derive(Clone, Default)]
pub(super) struct Walk<'a> {
    pub table: &'static str,
    pub oldest_first: bool,
    /// A column and a literal, where there is an index on that column and the id.
    pub leading: Option<(&'static str, String)>,
    /// That index's own condition, if it is partial.
    pub partial: Option<&'static str>,
    /// Conditions that no index serves, and their parameters.
    pub tests: Vec<String>,
    pub params: Vec<Param<'a>>,
}

impl Walk<'_> {
    /// The ids from the first of two parameters up to, and without, the second.
    fn select(&self, dialect: Dialect, first_parameter: usize, tests: &[String]) -> String {
        let (low, high) = (first_parameter, first_parameter + 1);
        let direction = if self.oldest_first { "ASC" } else { "DESC" };
        let mut conditions = vec![format!("r.id >= ${low} AND r.id < ${high}")];
        let mut order = format!("r.id {direction}");
        if let Some((column, value)) = &self.leading {
            conditions.push(dialect.equals(&format!("r.{column}"), value));
            order = format!("r.{column} {direction}, {order}");
        }
        conditions.extend(self.partial.map(str::to_owned).into_iter().chain(tests.iter().cloned()));
        format!("SELECT r.id FROM {} r WHERE {} ORDER BY {order}", self.table, conditions.join(" AND "))
    }
}

impl Reader<'_> {
    /// Makes PostgreSQL follow an index and stop at the limit. Left alone, it guesses that a partial index has few
    /// rows, and fetches and sorts them all. Calls must not nest.
    pub fn by_index<T, E: From<StoreError>>(&mut self, read: impl FnOnce(&mut Self) -> Result<T, E>) -> Result<T, E> {
        if self.sql.dialect() == Dialect::Sqlite {
            return read(self);
        }
        let begin = "BEGIN READ ONLY; SET LOCAL jit = off; SET LOCAL enable_seqscan = off; \
            SET LOCAL enable_bitmapscan = off; SET LOCAL enable_sort = off; SET LOCAL enable_hashjoin = off; \
            SET LOCAL enable_mergejoin = off";
        let result = self.sql.0.script(begin).map_err(E::from).and_then(|()| read(self));
        self.sql.roll_back();
        result
    }

    /// The cursor is the last id that was looked at.
    pub(super) fn walk(&mut self, walk: &Walk, mut ids: Range<i64>, limit: usize) -> Result<Page<i64>> {
        let (dialect, began, mut items) = (self.sql.dialect(), Instant::now(), Vec::new());
        let far_end = format!("{} LIMIT 1 OFFSET {WINDOW}", walk.select(dialect, 1, &[]));
        let matching = walk.select(dialect, walk.params.len() + 1, &walk.tests);
        let matching = format!("{matching} LIMIT ${}", walk.params.len() + 3);
        loop {
            let edge: Option<i64> =
                if walk.tests.is_empty() { None } else { self.sql.value(&far_end, &params![ids.start, ids.end])? };
            let (window, rest) = match edge {
                Some(edge) if walk.oldest_first => (ids.start..edge + 1, edge + 1..ids.end),
                Some(edge) => (edge..ids.end, ids.start..edge),
                None => (ids, 0..0),
            };
            let bounds = params![window.start, window.end, limit + 1 - items.len()];
            items.extend(self.sql.column::<i64>(&matching, &[&walk.params[..], &bounds].concat())?);
            if items.len() > limit {
                items.truncate(limit);
                return Ok(Page { next: items.last().copied(), items });
            }
            if edge.is_none() || items.len() == limit || began.elapsed() > EFFORT {
                return Ok(Page { items, next: edge });
            }
            ids = rest;
        }
    }
}

//! The statements that SQLite runs for one that is written for both databases.

use crate::sql::expand_markers;

pub const ROWS_PER_INSERT: usize = 32;

pub fn in_sqlite(sql: &str) -> String {
    expand_markers(sql, clause).replace('$', "?")
}

fn clause(marker: &str) -> String {
    marker.strip_prefix("values ").map(|values| format!("VALUES ({values})")).unwrap_or_default()
}

/// A plain `INSERT` for [`ROWS_PER_INSERT`] rows, which opens the table and its indexes once for them all.
/// `OR FAIL` spares it a journal of its own: after any failure the whole transaction is rolled back.
pub fn widened(sql: &str, width: usize) -> Option<String> {
    let (target, values) = sql.strip_prefix("INSERT")?.strip_suffix('}')?.split_once("{values ")?;
    let row = |row: usize| {
        let value = |value: &str| match value.strip_prefix('$').and_then(|number| number.parse::<usize>().ok()) {
            Some(number) => Some(format!("${}", row * width + number)),
            None => (!value.contains(['$', '{'])).then(|| value.to_owned()),
        };
        Some(format!("({})", values.split(", ").map(value).collect::<Option<Vec<_>>>()?.join(", ")))
    };
    let rows: Vec<String> = (0..ROWS_PER_INSERT).map(row).collect::<Option<_>>()?;
    Some(format!("INSERT OR FAIL{target}VALUES {}", rows.join(", ")))
}

/// The `SELECT` that stands in for a statement's `{giving ...}`. SQLite's own `RETURNING` sets up a temporary table
/// each time it runs, which costs several times the write.
pub fn reading_first(sql: &str) -> Option<String> {
    let (write, columns) = sql.strip_suffix('}')?.split_once("{giving ")?;
    let table = write.split_whitespace().find(|word| !["UPDATE", "DELETE", "FROM"].contains(word))?;
    Some(format!("SELECT {columns} FROM {table} WHERE {}", write.split_once(" WHERE ")?.1))
}

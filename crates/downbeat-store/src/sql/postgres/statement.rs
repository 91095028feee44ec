//! A statement that is written for both databases, as PostgreSQL is sent it.

use std::borrow::Cow;

use tokio_postgres::types::{ToSql, Type};
use tokio_postgres::{Client, Row};

use super::Reply;
use crate::sql::{Param, expand_markers};

/// One large event can start many runs, and PostgreSQL takes no statement over a gigabyte.
const MOST_BYTES: usize = 16 << 20;

pub struct Statement<'a> {
    sql: String,
    params: Cow<'a, [Param<'a>]>,
    /// Of each row, if it is a bulk statement.
    width: Option<usize>,
}

impl<'a> Statement<'a> {
    pub fn single(sql: &str, params: &'a [Param<'a>]) -> Statement<'a> {
        Statement { sql: expand_markers(sql, |marker| clause(marker, "")), params: params.into(), width: None }
    }

    /// As few as will hold the rows.
    pub fn bulk(sql: &str, width: usize, params: &'a [Param<'a>]) -> Vec<Statement<'a>> {
        // In `FROM`, each array would first be copied into a table of its own.
        let columns: Vec<_> = (1..=width).map(|n| format!("unnest(${n}) AS c{n}")).collect();
        let rows = format!("(SELECT {}) AS given", columns.join(", "));
        let sql = expand_markers(&sql.replace('$', "given.c"), |marker| clause(marker, &rows));
        let (mut statements, mut start, mut bytes) = (Vec::new(), 0, 0);
        for end in (width..=params.len()).step_by(width) {
            bytes += params[end - width..end].iter().map(size).sum::<usize>();
            if bytes >= MOST_BYTES || end == params.len() {
                statements.push(Statement { sql: sql.clone(), params: params[start..end].into(), width: Some(width) });
                (start, bytes) = (end, 0);
            }
        }
        statements
    }

    pub fn size(&self) -> usize {
        self.params.iter().map(size).sum()
    }

    pub fn into_owned(self) -> Statement<'static> {
        Statement { sql: self.sql, params: self.params.iter().map(Param::owned).collect(), width: self.width }
    }

    pub async fn send(&self, client: &Client) -> Reply<Vec<Row>> {
        let typed: Vec<Typed> = match self.width {
            Some(width) => (0..width).map(|column| array(&self.params[column..], width)).collect(),
            None => self.params.iter().map(scalar).collect(),
        };
        let params: Vec<(&(dyn ToSql + Sync), Type)> =
            typed.iter().map(|(value, kind)| (&**value, kind.clone())).collect();
        client.query_typed(&self.sql, &params).await
    }
}

fn clause(marker: &str, rows: &str) -> String {
    match marker.split_once(' ') {
        Some(("lock", kind)) => format!("FOR {kind}"),
        Some(("values", values)) => format!("SELECT {values} FROM {rows}"),
        Some(("giving", columns)) => format!("RETURNING {columns}"),
        Some(("and", _)) => format!(", {rows}"),
        Some((keyword, _)) => format!("{keyword} {rows}"),
        None => unreachable!("{marker} is not a marker"),
    }
}

fn size(param: &Param) -> usize {
    match param {
        Param::Text(Some(text)) => text.len(),
        Param::Bytes(Some(bytes)) => bytes.len(),
        _ => size_of::<i64>(),
    }
}

type Typed<'a> = (Box<dyn ToSql + Sync + 'a>, Type);

fn scalar<'a>(param: &'a Param) -> Typed<'a> {
    match param {
        Param::Int(number) => (Box::new(number), Type::INT8),
        Param::Text(text) => (Box::new(text.as_deref()), Type::TEXT),
        Param::Bytes(bytes) => (Box::new(bytes.as_deref()), Type::BYTEA),
    }
}

/// Every `width`th parameter, starting with the first.
fn array<'a>(params: &'a [Param], width: usize) -> Typed<'a> {
    macro_rules! of {
        ($variant:ident, $value:ident => $item:expr) => {{
            let item = |param: &'a Param| if let Param::$variant($value) = param { $item } else { None };
            Box::new(params.iter().step_by(width).map(item).collect::<Vec<_>>())
        }};
    }
    match params[0] {
        Param::Int(_) => (of!(Int, number => *number), Type::INT8_ARRAY),
        Param::Text(_) => (of!(Text, text => text.as_deref()), Type::TEXT_ARRAY),
        Param::Bytes(_) => (of!(Bytes, bytes => bytes.as_deref()), Type::BYTEA_ARRAY),
    }
}

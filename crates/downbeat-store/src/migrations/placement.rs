//! Which schema of a PostgreSQL database a store is in, and which it belongs in.
//!
//! Format 1 went wherever the `search_path` led. Since then a store is where its name says, and the `search_path` only
//! leads to stores that began in format 1.

use crate::error::{Result, StoreError};
use crate::sql::postgres::Schema;
use crate::sql::{Sql, params};

const DEFAULT: &str = "downbeat";
const PUBLIC: &str = "public";

pub struct Placement {
    pub schema: Schema,
    /// Where it is now, if it is yet to be moved to `schema`.
    pub move_from: Option<Schema>,
    /// 0 if there is no store yet.
    pub version: usize,
}

/// What a schema's table `downbeat_schema` says.
struct Record {
    schema: Schema,
    version: usize,
    began_in_format_1: bool,
    moved_to: Option<Schema>,
}

/// Call in a transaction that still has the session's `search_path`, which this changes.
pub fn find(sql: &mut Sql, given: Option<&Schema>) -> Result<Placement> {
    let (first, is_from_url) = first_on_path(sql)?;
    let on_path = format_1_on_path(sql)?;
    let named = given.or(first.as_ref().filter(|_| is_from_url));
    let schema = match (named, &on_path) {
        (Some(named), _) => named.clone(),
        (None, Some(Record { moved_to: Some(schema), .. })) => schema.clone(),
        (None, Some(Record { schema, version, .. })) if schema.0 != PUBLIC || *version > 1 => schema.clone(),
        (None, _) => Schema(DEFAULT.into()),
    };
    let refuse = |cause: String| Err(StoreError::Unusable(cause));
    let stays = |version| Ok(Placement { schema: schema.clone(), move_from: None, version });
    match (read(sql, &schema)?, on_path.filter(|other| other.schema != schema)) {
        (Some(Record { moved_to: Some(moved_to), .. }), _) => {
            refuse(format!("the store in the schema {schema} was moved; give --store-schema {moved_to}"))
        }
        (Some(_), Some(other)) if other.version == 1 && named.is_none() => refuse(format!(
            "the schemas {} and {schema} each hold a store; choose one with --store-schema",
            other.schema
        )),
        (Some(own), _) => stays(own.version),
        (None, None) => stays(0),
        (None, Some(other)) if named.is_some() && given.is_none() => refuse(format!(
            "the URL's search_path begins with {schema}, which holds no store, and leads on to another; give \
             --store-schema {schema} for a new store, or --store-schema {} for that one",
            other.moved_to.unwrap_or(other.schema)
        )),
        // A path that begins with this schema asks for a store apart from any that it leads on to.
        (None, Some(other)) if other.version > 1 || first.as_ref() == Some(&schema) => stays(0),
        (None, Some(other)) if other.schema.0 == PUBLIC => {
            Ok(Placement { schema, move_from: Some(other.schema), version: other.version })
        }
        (None, Some(Record { schema: other, .. })) => refuse(format!(
            "the search_path leads to a store in the schema {other}, which stays there; leave out --store-schema to use \
             it, or take {other} off the search_path for a new store in {schema}"
        )),
    }
}

/// The first schema of the `search_path`, existing or not, unless it is a usual one; and whether the URL set it.
fn first_on_path(sql: &mut Sql) -> Result<(Option<Schema>, bool)> {
    let select = r#"SELECT coalesce(replace(entry[1], '""', '"'), lower(entry[2])), source = 'client'
        FROM pg_settings, regexp_match(setting, '^ *(?:"((?:[^"]|"")*)"|([^", ]+))') AS entry WHERE name = 'search_path'"#;
    let (first, is_from_url): (Option<String>, bool) =
        sql.first(select, &[], |row| Ok((row.get()?, row.get()?)))?.unwrap_or_default();
    Ok((first.filter(|name| !["", "$user", PUBLIC, DEFAULT].contains(&&**name)).map(Schema), is_from_url))
}

/// The store that a node of format 1 would have opened, or what was left behind of it.
fn format_1_on_path(sql: &mut Sql) -> Result<Option<Record>> {
    let select = "SELECT name::text FROM unnest(current_schemas(false)) WITH ORDINALITY AS path (name, place)
        WHERE has_table_privilege(to_regclass(format('%I.downbeat_schema', name)), 'SELECT') ORDER BY place";
    for name in sql.column(select, &[])? {
        if let Some(record) = read(sql, &Schema(name))?.filter(|record| record.began_in_format_1) {
            return Ok(Some(record));
        }
    }
    Ok(None)
}

fn read(sql: &mut Sql, schema: &Schema) -> Result<Option<Record>> {
    let is_allowed = "SELECT has_schema_privilege(n.oid, 'USAGE') AND has_table_privilege(c.oid, 'SELECT')
        FROM pg_namespace n JOIN pg_class c ON c.relnamespace = n.oid WHERE nspname = $1 AND relname = 'downbeat_schema'";
    let Some(is_allowed): Option<bool> = sql.value(is_allowed, &params![&*schema.0])? else { return Ok(None) };
    if !is_allowed {
        return Err(StoreError::Unusable(format!(
            "the store in the schema {schema} is closed to this role; connect as its owner, or give another \
             --store-schema for a store of its own"
        )));
    }
    sql.0.script(&schema.enter())?;
    // The upgrade from format 1 adds the column `moved_to`.
    let select = "SELECT version, to_jsonb(t) ? 'moved_to', to_jsonb(t) ->> 'moved_to' FROM downbeat_schema t
        ORDER BY version DESC LIMIT 1";
    sql.first(select, &[], |row| {
        let (version, was_upgraded, moved_to): (usize, bool, Option<String>) = (row.get()?, row.get()?, row.get()?);
        let began_in_format_1 = version == 1 || was_upgraded;
        Ok(Record { schema: schema.clone(), version, began_in_format_1, moved_to: moved_to.map(Schema) })
    })
}

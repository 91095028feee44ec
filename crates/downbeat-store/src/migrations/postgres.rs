//! Migrating on PostgreSQL, where other nodes may be at work and other applications share the database.

use std::time::Duration;

use downbeat_core::Time;

use super::placement::{self, Placement};
use super::{FORMAT, MIGRATIONS, VERSIONS_TABLE, apply, known, tables_of};
use crate::error::{Result, StoreError};
use crate::sql::postgres::Schema;
use crate::sql::{Purpose, Sql, params};

/// Nodes that had to wait behind a try at the locks get this long to catch up.
const PAUSE_BETWEEN_TRIES: Duration = Duration::from_secs(1);

pub fn find(sql: &mut Sql, given: Option<&Schema>) -> Result<Placement> {
    sql.transaction(Purpose::Maintenance, |sql, _| placement::find(sql, given))
}

/// Returns the schema that now holds the store. `sql` must not be bound to one.
pub fn migrate(sql: &mut Sql, given: Option<&Schema>) -> Result<Schema> {
    loop {
        // An ordinary start takes no lock, so that a node which hangs while starting keeps no other from starting.
        let Placement { schema, version, .. } = find(sql, given)?;
        if known(version)? == FORMAT {
            return Ok(schema);
        }
        let migrated = sql.transaction(Purpose::Maintenance, |sql, now| {
            // A node that freezes in here must not keep the whole store locked.
            sql.0.script("SET LOCAL idle_in_transaction_session_timeout = '10s'")?;
            sql.0.script(&format!("SELECT pg_advisory_xact_lock({})", schema.migration_lock()))?;
            let placement = placement::find(sql, given)?;
            let is_due = placement.schema == schema && placement.version < FORMAT;
            if is_due { upgrade(sql, &placement, now) } else { Ok(()) }
        });
        match migrated {
            Ok(()) => {}
            Err(StoreError::Contended(cause)) => {
                tracing::warn!(%cause, "the migration waits for other sessions, such as a backup, to let go of the store");
                std::thread::sleep(PAUSE_BETWEEN_TRIES);
            }
            Err(StoreError::Unavailable(cause)) => {
                return Err(StoreError::Unavailable(format!("setting it up in the schema {schema}: {cause}")));
            }
            Err(other) => return Err(other),
        }
    }
}

fn upgrade(sql: &mut Sql, placement: &Placement, now: Time) -> Result<()> {
    let Placement { schema, move_from, version } = placement;
    refuse_narrow_encoding(sql)?;
    create_schema(sql, placement)?;
    sql.0.script(&move_from.as_ref().unwrap_or(schema).enter())?;
    if *version > 0 {
        lock_tables(sql, *version)?;
    }
    if *version == 1 {
        sql.0.script("ALTER TABLE downbeat_schema ADD COLUMN moved_to TEXT")?;
    }
    if let Some(from) = move_from {
        move_tables(sql, from, schema, now)?;
    }
    apply(sql, now)?;
    // Format 1 took whatever the database granted by default. A grant that was made since then is meant.
    let new = if *version == 1 { 0 } else { *version };
    let tables: Vec<&str> = tables_of(&MIGRATIONS[new..]).chain((new == 0).then_some("downbeat_schema")).collect();
    close_tables(sql, &tables)
}

/// One event with a character that the database lacks would fail its whole group, and stop its partition for good.
fn refuse_narrow_encoding(sql: &mut Sql) -> Result<()> {
    let encoding: String = sql.value("SELECT current_setting('server_encoding')", &[])?.unwrap_or_default();
    if matches!(&*encoding, "UTF8" | "SQL_ASCII") {
        return Ok(());
    }
    Err(StoreError::Unusable(format!(
        "the database's encoding is {encoding}, which cannot hold every character; create it with ENCODING 'UTF8'"
    )))
}

/// A schema that exists is left as it is: it may hold more than the store.
fn create_schema(sql: &mut Sql, Placement { schema, move_from, .. }: &Placement) -> Result<()> {
    let select = "SELECT n.oid IS NOT NULL, quote_ident(current_user), CASE WHEN n.oid IS NULL
        THEN has_database_privilege(current_database(), 'CREATE')
        ELSE has_schema_privilege(n.oid, 'USAGE') AND has_schema_privilege(n.oid, 'CREATE') END
        FROM (SELECT) AS one LEFT JOIN pg_namespace n ON nspname = $1";
    let (exists, role, is_allowed): (bool, String, bool) =
        sql.first(select, &params![&*schema.0], |row| Ok((row.get()?, row.get()?, row.get()?)))?.unwrap_or_default();
    if !is_allowed {
        let remedy = match exists {
            true => format!("GRANT USAGE, CREATE ON SCHEMA {schema} TO {role}"),
            false => format!("CREATE SCHEMA {schema} AUTHORIZATION {role}"),
        };
        let or_stay =
            move_from.as_ref().map(|from| format!(", or keep the store where it is with --store-schema {from}"));
        return Err(StoreError::Unusable(format!(
            "the role {role} may not create the store's tables in the schema {schema}; have an administrator run \
             `{remedy}`{}",
            or_stay.unwrap_or_default()
        )));
    }
    if exists {
        return Ok(());
    }
    sql.0.script(&format!("CREATE SCHEMA {schema}"))?;
    let grants = "SELECT nspowner AS owner, nspacl AS acl FROM pg_namespace WHERE nspname = $1";
    revoke_from_others(sql, &format!("SCHEMA {schema}"), grants, &schema.0)
}

/// Waits for the transactions of running nodes, but gives up soon, since their next ones queue behind it. The time-out
/// is longer than PostgreSQL takes to cancel an autovacuum that is in the way.
fn lock_tables(sql: &mut Sql, version: usize) -> Result<()> {
    // In the order in which nodes take them. The lease's come last, so that leases are renewed meanwhile.
    let mut tables: Vec<&str> = tables_of(&MIGRATIONS[..version]).collect();
    tables.sort_by_key(|table| ["shards", "nodes"].iter().position(|last| last == table));
    sql.0.script(&format!(
        "SET LOCAL lock_timeout = '1500ms';
        DO $$ BEGIN LOCK TABLE downbeat_schema, {};
        EXCEPTION WHEN lock_not_available THEN RAISE serialization_failure USING MESSAGE = SQLERRM; END $$;
        SET LOCAL lock_timeout = 0",
        tables.join(", ")
    ))
}

/// A node of format 1 makes a new store where it finds no `downbeat_schema`, so that table stays behind to refuse it.
fn move_tables(sql: &mut Sql, from: &Schema, to: &Schema, now: Time) -> Result<()> {
    let moves: Vec<String> =
        tables_of(&MIGRATIONS[..1]).map(|table| format!("ALTER TABLE {table} SET SCHEMA {to}")).collect();
    sql.0.script(&moves.join("; "))?;
    sql.execute("INSERT INTO downbeat_schema VALUES ($1, $2, $3)", &params![FORMAT, now, &*to.0])?;
    close_tables(sql, &["downbeat_schema"])?;
    sql.0.script(&format!(
        "{}; {VERSIONS_TABLE};
        INSERT INTO downbeat_schema SELECT version, applied_at FROM {from}.downbeat_schema WHERE moved_to IS NULL",
        to.enter()
    ))
}

fn close_tables(sql: &mut Sql, tables: &[&str]) -> Result<()> {
    let grants = "SELECT relowner AS owner, acl FROM pg_class c, LATERAL
        (SELECT relacl UNION ALL SELECT attacl FROM pg_attribute WHERE attrelid = c.oid) AS lists (acl)
        WHERE c.oid = ANY (string_to_array($1, ',')::regclass[])";
    let tables = tables.join(",");
    revoke_from_others(sql, &format!("TABLE {tables}"), grants, &tables)
}

/// `grants` selects the `owner` and each `acl` of what `$1` names.
fn revoke_from_others(sql: &mut Sql, object: &str, grants: &str, name: &str) -> Result<()> {
    let select = format!(
        "SELECT DISTINCT CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END
        FROM ({grants}) AS grants, aclexplode(acl) WHERE grantee <> owner"
    );
    let others: Vec<String> = sql.column(&select, &params![name])?;
    if others.is_empty() {
        return Ok(());
    }
    sql.0.script(&format!("REVOKE ALL ON {object} FROM {} CASCADE", others.join(", ")))
}

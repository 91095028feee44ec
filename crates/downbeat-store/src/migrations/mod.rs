//! Brings a store's schema up to this release's, once, however many nodes start together.

use downbeat_core::key::Shard;

use crate::error::{Result, StoreError};
use crate::sql::{Dialect, Purpose, Sql, params};

/// Released entries never change. A new format is a new entry.
const MIGRATIONS: &[&str] = &[include_str!("1.sql"), include_str!("2.sql")];
/// "downbeat" in ASCII. The lock ends with the transaction, so it works through PgBouncer.
const ADVISORY_LOCK: &str = "SELECT pg_advisory_xact_lock(7237134580394058100)";

pub fn migrate(sql: &mut Sql) -> Result<()> {
    // An ordinary start takes no lock, so that a node which hangs while starting keeps no other from starting.
    let has_schema = match sql.dialect() {
        Dialect::Postgres => "SELECT to_regclass('downbeat_schema') IS NOT NULL",
        Dialect::Sqlite => "SELECT count(*) FROM sqlite_schema WHERE name = 'downbeat_schema'",
    };
    if sql.value(has_schema, &[])? == Some(true) && version(sql)? == MIGRATIONS.len() {
        return Ok(());
    }
    sql.transaction(Purpose::Maintenance, |sql, now| {
        if sql.dialect() == Dialect::Postgres {
            refuse_narrow_encoding(sql)?;
            sql.0.script(ADVISORY_LOCK)?;
        }
        sql.0.script(
            "CREATE TABLE IF NOT EXISTS downbeat_schema (version BIGINT NOT NULL, applied_at BIGINT NOT NULL)",
        )?;
        let version = version(sql)?;
        for (index, migration) in MIGRATIONS.iter().enumerate().skip(version) {
            sql.0.script(&in_dialect(migration, sql.dialect()))?;
            sql.execute("INSERT INTO downbeat_schema VALUES ($1, $2)", &params![index + 1, now])?;
        }
        if version == 0 { populate(sql) } else { Ok(()) }
    })
}

/// Refuses a schema that this release does not know.
pub fn version(sql: &mut Sql) -> Result<usize> {
    let version = sql.value("SELECT coalesce(max(version), 0) FROM downbeat_schema", &[])?.unwrap_or(0);
    if version > MIGRATIONS.len() {
        return Err(StoreError::Unusable(format!(
            "the store has schema version {version}, from a newer release of Downbeat; this one knows versions up to {}. \
             Run the newer release, or restore a backup from before the upgrade",
            MIGRATIONS.len()
        )));
    }
    Ok(version)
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

fn populate(sql: &mut Sql) -> Result<()> {
    let (id, secret) = (format!("{:016x}", rand::random::<u64>()), rand::random::<[u8; 32]>());
    sql.execute(
        "INSERT INTO settings (id, store_id, secret, filters, held, released_at) VALUES (1, $1, $2, 0, 0, 0)",
        &params![id, &secret[..]],
    )?;
    sql.execute("INSERT INTO serials VALUES (1, 0)", &[])?;
    sql.bulk("INSERT INTO tallies {values $1, 0, 0}", (0..=u32::from(u8::MAX)).map(|node| params![node]))?;
    sql.bulk("INSERT INTO shards (shard, term, since) {values $1, 0, 0}", Shard::all().map(|shard| params![shard]))
}

fn in_dialect(migration: &str, dialect: Dialect) -> String {
    let spellings = [
        (" KEY,", " INTEGER PRIMARY KEY,", " BIGINT PRIMARY KEY,"),
        (" NAME", " TEXT", " TEXT COLLATE \"C\""),
        (" BYTES", " BLOB", " BYTEA"),
        (" CLUSTERED", " WITHOUT ROWID", ""),
        // Room in each page lets a cursor move without touching an index.
        (" ROOMY", "", " WITH (fillfactor = 45)"),
        // Hashes do not compress, and trying takes several times as long as writing them.
        (" UNSQUEEZED", "", " WITH (toast_tuple_target = 8160)"),
    ];
    spellings.into_iter().fold(migration.to_owned(), |text, (word, sqlite, postgres)| {
        text.replace(word, if dialect == Dialect::Sqlite { sqlite } else { postgres })
    })
}

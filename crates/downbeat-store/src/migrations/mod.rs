//! Brings a store's schema up to this release's, once, however many nodes start together.

mod placement;
mod postgres;

use std::time::Duration;

use downbeat_core::Time;
use downbeat_core::key::Shard;

use crate::error::{Result, StoreError};
use crate::sql::{Dialect, Purpose, Sql, params};
use crate::store::Location;

/// Released entries never change. A new format is a new entry.
const MIGRATIONS: &[&str] = &[include_str!("1.sql"), include_str!("2.sql")];
/// The version of the schema that this release reads and writes.
pub const FORMAT: usize = MIGRATIONS.len();
const VERSIONS_TABLE: &str =
    "CREATE TABLE IF NOT EXISTS downbeat_schema (version BIGINT NOT NULL, applied_at BIGINT NOT NULL)";
/// How long the node that migrated may take to start, and still find the shards of those it replaced handed over.
const TIME_TO_START: Duration = Duration::from_secs(60);

/// Creates or migrates the store, and connects to it. From then on `location` names its PostgreSQL schema.
pub fn migrate(location: &mut Location, connect: impl Fn(&Location) -> Result<Sql>) -> Result<Sql> {
    if let Location::Server(server) = location {
        let given = server.schema.take();
        server.schema = Some(postgres::migrate(&mut connect(&Location::Server(server.clone()))?, given.as_ref())?);
        return connect(location);
    }
    let mut sql = connect(location)?;
    if version_of_file(&mut sql)? < FORMAT {
        sql.transaction(Purpose::Maintenance, apply)?;
    }
    Ok(sql)
}

/// Connects to the store where it is, if there is one, and changes nothing.
pub fn find(location: &Location, connect: impl Fn(&Location) -> Result<Sql>) -> Result<Option<Sql>> {
    match location.clone() {
        Location::Server(mut server) => {
            let given = server.schema.take();
            let found = postgres::find(&mut connect(&Location::Server(server.clone()))?, given.as_ref())?;
            server.schema = Some(found.move_from.unwrap_or(found.schema));
            (known(found.version)? > 0).then(|| connect(&Location::Server(server))).transpose()
        }
        Location::File(path, _) if !path.is_file() => Ok(None),
        Location::File(..) => {
            let mut sql = connect(location)?;
            Ok((version_of_file(&mut sql)? > 0).then_some(sql))
        }
    }
}

fn version_of_file(sql: &mut Sql) -> Result<usize> {
    let has_schema = sql.value("SELECT count(*) FROM sqlite_schema WHERE name = 'downbeat_schema'", &[])?;
    if has_schema == Some(true) { version(sql) } else { Ok(0) }
}

pub fn version(sql: &mut Sql) -> Result<usize> {
    known(sql.value("SELECT coalesce(max(version), 0) FROM downbeat_schema", &[])?.unwrap_or(0))
}

/// Refuses a schema that this release does not know.
pub fn known(version: usize) -> Result<usize> {
    if version > FORMAT {
        return Err(StoreError::Unusable(format!(
            "the store has schema version {version}, from a newer release of Downbeat; this one knows versions up to \
             {FORMAT}. Run the newer release, or restore a backup from before the upgrade"
        )));
    }
    Ok(version)
}

/// Runs the migrations that the store lacks, in a transaction that began at `now` and that keeps every node out.
fn apply(sql: &mut Sql, now: Time) -> Result<()> {
    sql.0.script(VERSIONS_TABLE)?;
    let version = version(sql)?;
    let released = if (1..FORMAT).contains(&version) { dismiss_nodes(sql, now)? } else { Vec::new() };
    for (index, migration) in MIGRATIONS.iter().enumerate().skip(version) {
        sql.0.script(&in_dialect(migration, sql.dialect()))?;
        sql.execute("INSERT INTO downbeat_schema VALUES ($1, $2)", &params![index + 1, now])?;
    }
    // Dated from the end, so that a long migration is not downtime either.
    let released_at = sql.0.now()? + TIME_TO_START;
    let release = "UPDATE shards SET node = NULL, released_at = $2 {from rows} WHERE shard = $1";
    sql.bulk(release, released.into_iter().map(|shard| params![shard, released_at]))?;
    if version == 0 { populate(sql) } else { Ok(()) }
}

/// Ends the leases of an older release's nodes. Returns the shards that they were holding, or passing to each other.
fn dismiss_nodes(sql: &mut Sql, now: Time) -> Result<Vec<Shard>> {
    let tended = "SELECT shard FROM shards s WHERE EXISTS \
        (SELECT 1 FROM nodes n WHERE n.expires_at >= $1 AND (n.id = s.node OR s.released_at IS NOT NULL))";
    let shards = sql.column(tended, &params![now])?;
    sql.execute("DELETE FROM nodes", &[])?;
    Ok(shards)
}

fn tables_of(migrations: &[&'static str]) -> impl Iterator<Item = &'static str> {
    let lines = migrations.iter().flat_map(|migration| migration.lines());
    lines.filter_map(|line| line.strip_prefix("CREATE TABLE ")?.split(' ').next())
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
        ("POSTGRES_ONLY", "--", ""),
        ("SQLITE_ONLY", "", "--"),
    ];
    spellings.into_iter().fold(migration.to_owned(), |text, (word, sqlite, postgres)| {
        text.replace(word, if dialect == Dialect::Sqlite { sqlite } else { postgres })
    })
}

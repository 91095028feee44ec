//! The nodes, their shards, and how much the store holds.

use downbeat_core::Time;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::Reader;
use crate::error::Result;

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Cluster {
    pub database_time: Time,
    pub nodes: Vec<Node>,
    /// Shards that no live node holds.
    pub unowned: Vec<u32>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Node {
    pub id: i64,
    pub name: String,
    pub version: String,
    pub started_at: Time,
    /// Its lease has not run out.
    pub live: bool,
    /// Its clock less the database's.
    pub skew_ms: i64,
    pub leaving: bool,
    pub shards: Vec<u32>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct Totals {
    pub schedules: i64,
    pub runs: i64,
}

impl Reader<'_> {
    pub fn cluster(&mut self) -> Result<Cluster> {
        let database_time = self.sql.0.now()?;
        let select = "SELECT id, name, release, started_at, expires_at, skew, leaving FROM nodes ORDER BY name, id";
        let mut nodes = self.sql.query(select, &[], |row| {
            let (id, name, version, started_at) = (row.get()?, row.get()?, row.get()?, row.get()?);
            let (live, skew_ms, leaving) = (row.get::<Time>()? >= database_time, row.get()?, row.get()?);
            Ok(Node { id, name, version, started_at, live, skew_ms, leaving, shards: Vec::new() })
        })?;
        let mut unowned = Vec::new();
        for (shard, owner) in
            self.sql.query("SELECT shard, node FROM shards ORDER BY shard", &[], |row| Ok((row.get()?, row.get()?)))?
        {
            nodes
                .iter_mut()
                .find(|node| node.live && Some(node.id) == owner)
                .map_or(&mut unowned, |node| &mut node.shards)
                .push(shard);
        }
        Ok(Cluster { database_time, nodes, unowned })
    }

    pub fn totals(&mut self) -> Result<Totals> {
        let select = "SELECT CAST(sum(schedules) AS BIGINT), CAST(sum(runs) AS BIGINT) FROM tallies";
        Ok(self
            .sql
            .first(select, &[], |row| Ok(Totals { schedules: row.get()?, runs: row.get()? }))?
            .unwrap_or_default())
    }
}

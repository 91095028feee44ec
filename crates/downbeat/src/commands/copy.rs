//! `downbeat backup` and `migrate`. They read the store itself, not a server.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use downbeat_engine::{StoreError, WallClock};
use serde_json::json;

use super::arguments::now;
use crate::config;
use crate::terminal::{self, words};

#[derive(Debug, clap::Args)]
pub struct Backup {
    /// The new SQLite file to write
    file: PathBuf,
    /// A SQLite file or a postgres:// URL [default: as for serve]
    #[arg(long, env = "DOWNBEAT_STORE", hide_env_values = true)]
    store: Option<String>,
    /// The PostgreSQL schema that holds the store [default: as for serve]
    #[arg(long, env = "DOWNBEAT_STORE_SCHEMA", value_name = "NAME")]
    store_schema: Option<String>,
    /// The configuration file of serve, which may name the store
    #[arg(long, env = "DOWNBEAT_CONFIG", value_name = "FILE")]
    config: Option<String>,
}

#[derive(Debug, clap::Args)]
pub struct Migrate {
    /// A SQLite file, such as a backup, or a postgres:// URL
    #[arg(long, value_name = "FILE")]
    from: String,
    /// An empty PostgreSQL database, or a new file
    #[arg(long, value_name = "URL")]
    to: String,
    /// The schema of each store that is in PostgreSQL [default: downbeat]
    #[arg(long, env = "DOWNBEAT_STORE_SCHEMA", value_name = "NAME")]
    store_schema: Option<String>,
}

impl Backup {
    pub fn run(self, json: bool) -> Result<()> {
        let advice =
            "To restore, copy it to a new name, and start `downbeat serve --store NAME`, which begins on hold.";
        let (location, schema) = config::store_in(self.config.as_deref().unwrap_or_default())?;
        let from = (given(&self.store).unwrap_or(&location), given(&self.store_schema).or(schema.as_deref()));
        copy(json, advice, |clock| downbeat_engine::backup(from, &self.file, clock))
    }
}

impl Migrate {
    pub fn run(self, json: bool) -> Result<()> {
        let advice = "Serve only the new store from now on: serving both would start every run twice.";
        let schema = given(&self.store_schema);
        copy(json, advice, |clock| downbeat_engine::copy((&*self.from, schema), (&*self.to, schema), clock))
    }
}

/// Templates often leave a variable empty where they mean to leave it out.
fn given(value: &Option<String>) -> Option<&str> {
    value.as_deref().filter(|value| !value.is_empty())
}

fn copy(json: bool, advice: &str, copy: impl FnOnce(WallClock) -> Result<u64, StoreError>) -> Result<()> {
    let copying = terminal::spinner("Copying");
    let rows = copy(Arc::new(now))?;
    drop(copying);
    match json {
        true => terminal::print_json(&json!({"rows": rows})),
        false => terminal::print(format!("Copied {}. {advice}", words::counted(rows, "row"))),
    }
    Ok(())
}

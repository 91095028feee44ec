//! The PostgreSQL schema that holds a store's tables.

use std::fmt;

use xxhash_rust::xxh3::xxh3_64;

use crate::error::{Result, StoreError};

/// PostgreSQL cuts a longer name short, so two names could mean one schema.
const LONGEST_NAME: usize = 63;

/// A name exactly as the catalog has it. It is displayed quoted, as SQL needs it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Schema(pub String);

impl Schema {
    pub fn parse(name: &str) -> Result<Schema> {
        if !(1..=LONGEST_NAME).contains(&name.len()) || name.starts_with("pg_") || name == "$user" {
            return Err(StoreError::Unusable(format!(
                "--store-schema cannot be {name:?}: it takes a name of 1 to {LONGEST_NAME} bytes that is not $user and \
                 does not begin with pg_"
            )));
        }
        Ok(Schema(name.into()))
    }

    /// Makes a bare name mean this schema's table and no other, until the transaction ends. Left unnamed, `pg_temp`
    /// would come first, with whatever another client of a pooler left there.
    pub fn enter(&self) -> String {
        format!("SET LOCAL search_path = {self}, pg_temp")
    }

    /// The advisory lock that every transaction on this store shares. It proves whose a transaction is.
    pub fn transaction_lock(&self) -> i64 {
        self.lock_key("transaction")
    }

    pub fn migration_lock(&self) -> i64 {
        self.lock_key("migration")
    }

    /// Every release must arrive at the same keys.
    fn lock_key(&self, purpose: &str) -> i64 {
        (xxh3_64(format!("downbeat {purpose} {}", self.0).as_bytes()) >> 1) as i64
    }
}

impl fmt::Display for Schema {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "\"{}\"", self.0.replace('"', "\"\""))
    }
}

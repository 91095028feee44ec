//! Runs and their steps.

use downbeat_core::run_id::RunId;

use super::Reader;
use crate::error::Result;
use crate::sql::params;
use crate::tables::runs::{self, StoredRun};

impl Reader<'_> {
    pub fn run(&mut self, id: RunId) -> Result<Option<StoredRun>> {
        Ok(self.runs_by_number([id.number])?.pop().filter(|stored| stored.run.id == id))
    }

    pub fn runs_by_number(&mut self, numbers: impl IntoIterator<Item = i64>) -> Result<Vec<StoredRun>> {
        let found = runs::by_number(self.sql, numbers)?;
        runs::with_revisions(self.sql, self.catalog, found)
    }

    /// What the built-in runner did, in order.
    pub fn steps<Step: serde::de::DeserializeOwned>(&mut self, id: RunId) -> Result<Vec<Step>> {
        let select = "SELECT steps FROM steps WHERE run = $1 ORDER BY version";
        Ok(self
            .sql
            .query(select, &params![id.number], |row| row.json::<Vec<Step>>())?
            .into_iter()
            .flatten()
            .flatten()
            .collect())
    }
}

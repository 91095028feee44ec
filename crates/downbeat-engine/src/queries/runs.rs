//! Runs. One outside the caller's scope counts as absent, so that its schedule's name is not given away.

use std::collections::{HashMap, HashSet};

use downbeat_core::key::RevisionId;
use downbeat_core::run::Run;
use downbeat_core::run_id::RunId;
use downbeat_runner::Step;
use downbeat_store::query::{ExecutionSearch, ExecutionSort, Hits, Page, RunFilter, Scope, Slice};
use downbeat_store::{Refusal, StoredRun};

use crate::engine::Engine;

pub struct Executions {
    pub hits: Hits<StoredRun>,
    /// The JSON of the definitions that those runs were made from.
    pub definitions: HashMap<RevisionId, String>,
}

impl Engine {
    pub async fn run(&self, id: RunId, scope: &Scope) -> Result<StoredRun, Refusal> {
        let stored = self.query(move |reader| reader.run(id)).await?;
        stored.filter(|stored| is_visible(stored, scope)).ok_or_else(|| Refusal::no_run(id))
    }

    pub async fn run_with_steps(&self, id: RunId, scope: Scope) -> Result<(StoredRun, Vec<Step>), Refusal> {
        let found = self.query(move |reader| {
            let stored = reader.run(id)?.filter(|stored| is_visible(stored, &scope));
            stored.map(|stored| Ok((stored, reader.steps(id)?))).transpose()
        });
        found.await?.ok_or_else(|| Refusal::no_run(id))
    }

    /// Newest first.
    pub async fn runs(&self, filter: RunFilter, before: Option<i64>, limit: usize) -> Result<Page<StoredRun>, Refusal> {
        self.query(move |reader| reader.runs(&filter, before, limit)).await
    }

    /// The ids of the runs that exist under the numbers of `ids`.
    pub async fn existing_runs(&self, ids: &[RunId], scope: &Scope) -> Result<HashMap<RunId, Run>, Refusal> {
        let numbers: Vec<_> = ids.iter().map(|id| id.number).collect();
        let found = self.query(move |reader| reader.runs_by_number(numbers)).await?;
        Ok(found
            .into_iter()
            .filter(|stored| is_visible(stored, scope))
            .map(|stored| (stored.run.id, stored.run))
            .collect())
    }

    pub async fn search_executions(
        &self,
        search: ExecutionSearch,
        slice: Slice<ExecutionSort>,
    ) -> Result<Executions, Refusal> {
        self.search(move |reader| {
            let hits = reader.search_executions(&search, &slice)?;
            let revisions: HashSet<_> = hits.items.iter().map(|stored| stored.revision.id).collect();
            Ok(Executions { hits, definitions: reader.definitions_json(revisions.into_iter())?.into_iter().collect() })
        })
        .await
    }
}

fn is_visible(stored: &StoredRun, scope: &Scope) -> bool {
    scope.covers(&stored.revision.schedule.name)
}

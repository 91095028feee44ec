//! `downbeat runs retry` and `cancel`, by id or by filter.

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};
use downbeat_core::run::RunState;
use downbeat_core::run_id::RunId;
use serde_json::json;

use super::{Filter, cancelling, require_schedule};
use crate::api::request::LARGEST_PAGE;
use crate::api::views::{BulkRequest, BulkResult, List, RunQuery, RunView};
use crate::client::{Client, ClientError};
use crate::terminal::{self, words::counted};

#[derive(Debug, clap::Args)]
#[command(group = clap::ArgGroup::new("which").required(true).args(["ids", "state"]))]
pub struct Bulk {
    /// These runs; or every run in a --state, narrowed by the other filters
    #[arg(value_name = "ID", conflicts_with_all = ["schedule", "from", "to"])]
    ids: Vec<RunId>,
    #[command(flatten)]
    filter: Filter,
    /// Change nothing; print the ids that it would act on
    #[arg(long)]
    dry_run: bool,
    /// Do not ask. It asks only on a terminal, and only for a filter
    #[arg(long, short)]
    yes: bool,
}

pub struct Action {
    route: &'static str,
    verb: &'static str,
    done: &'static str,
    states: &'static [RunState],
}

pub const RETRY: Action = Action {
    route: "retry",
    verb: "Retry",
    done: "Retried",
    states: &[RunState::Failed, RunState::Cancelled, RunState::Skipped, RunState::Missed],
};
pub const CANCEL: Action =
    Action { route: "cancel", verb: "Cancel", done: "Cancelled", states: &[RunState::Pending, RunState::Running] };

impl Bulk {
    pub async fn run(self, client: &Client, action: Action) -> Result<()> {
        let by_filter = self.ids.is_empty();
        let ids = if by_filter { matching(client, &action, self.filter.into()).await? } else { self.ids };
        let question = format!("{} {}?", action.verb, counted(ids.len(), "run"));
        match self.dry_run {
            true if client.json => terminal::print_json(&List::from_iter(ids.iter().map(|id| json!({"id": id})))),
            true => ids.iter().for_each(|id| terminal::print(id.to_string())),
            false if by_filter && !ids.is_empty() && !self.yes && !terminal::confirm(&question) => {
                bail!("nothing was changed")
            }
            false => return act(client, &action, &ids).await,
        }
        Ok(())
    }
}

/// Oldest first. All are found before any is changed, so a retry that fails at once is not retried in turn.
async fn matching(client: &Client, action: &Action, query: RunQuery) -> Result<Vec<RunId>> {
    let states: Vec<&str> = action.states.iter().map(|state| state.name()).collect();
    let can_apply = query.state.is_some_and(|state| action.states.contains(&state));
    ensure!(can_apply, "to {} runs, --state must be one of {}", action.route, states.join(", "));
    require_schedule(client, &query).await?;
    let (mut ids, _searching) = (Vec::new(), terminal::spinner("Finding runs"));
    let keep = |runs: Vec<RunView>| ids.extend(runs.iter().filter(|run| run.retried_as.is_none()).map(|run| run.id));
    client.pages(&["runs"], &query, usize::MAX, keep).await?;
    ids.reverse();
    Ok(ids)
}

async fn act(client: &Client, action: &Action, ids: &[RunId]) -> Result<()> {
    let (mut results, bar) = (Vec::new(), terminal::progress_bar(action.verb, ids.len() as u64));
    let mut cut_short = Ok(());
    for page in ids.chunks(LARGEST_PAGE) {
        let request = BulkRequest { ids: Some(page.to_vec()), filter: None };
        cut_short = client
            .post(&["runs", action.route], &request)
            .await
            .map(|done: List<BulkResult>| results.extend(done.items));
        if cut_short.is_err() {
            break;
        }
        bar.inc(page.len() as u64);
    }
    drop(bar);
    let is_cancel = action.route == CANCEL.route && cut_short.is_ok();
    let unfinished = if is_cancel { cancelling::await_endings(client, &mut results).await? } else { BTreeSet::new() };
    if client.json {
        terminal::print_json(&List::from_iter(&results))
    } else {
        print(action, &results, &unfinished)
    }
    let mut refusals: Vec<_> = results.into_iter().filter_map(|result| result.problem).collect();
    let last_refusal = refusals.pop_if(|_| cut_short.is_ok());
    refusals.iter().for_each(terminal::error);
    cut_short?;
    last_refusal.map_or(Ok(()), |problem| Err(ClientError::Refused { problem, advice: "" }.into()))
}

fn print(action: &Action, results: &[BulkResult], unfinished: &BTreeSet<RunId>) {
    for id in unfinished {
        terminal::print(format!("Cancelling {id}: it ends once its workflow is terminated or its call is over"));
    }
    let is_done = |result: &&BulkResult| result.problem.is_none() && !unfinished.contains(&result.id);
    let done: Vec<&BulkResult> = results.iter().filter(is_done).collect();
    for BulkResult { id, retried_as, warning, .. } in &done {
        warning.iter().for_each(|warning| terminal::warn(format!("run {id}: {warning}")));
        terminal::print(format!(
            "{} {id}{}",
            action.done,
            retried_as.map(|new| format!(" as {new}")).unwrap_or_default()
        ));
    }
    if results.len() != 1 {
        terminal::print(format!("{} {}.", action.done, counted(done.len(), "run")));
    }
}

//! What became of runs after a cancel was accepted. One that its target is executing does not end at once.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use actix_web::http::StatusCode;
use downbeat_core::run::RunState;
use downbeat_core::run_id::RunId;

use crate::api::views::{BulkResult, RunQuery, RunView};
use crate::client::{Client, ClientError};
use crate::commands::POLL;
use crate::problem::Problem;
use crate::terminal;

const TIMEOUT: Duration = Duration::from_secs(5);

/// Gives a problem to each run that ended in another way first. Returns the runs that were not seen to end.
pub async fn await_endings(client: &Client, results: &mut [BulkResult]) -> Result<BTreeSet<RunId>, ClientError> {
    let mut open: BTreeSet<RunId> =
        results.iter().filter(|result| result.problem.is_none()).map(|result| result.id).collect();
    let (from, to) = (open.first().map(|id| id.created_at()), open.last().map(|id| id.created_at()));
    if from.is_none() {
        return Ok(open);
    }
    let _waiting = terminal::spinner("Waiting for the runs to end");
    // Most have ended by now, and a list shows a thousand of them at a time.
    let cancelled = RunQuery { state: Some(RunState::Cancelled), from, to, ..RunQuery::default() };
    let most = open.len();
    let strike_off = |runs: Vec<RunView>| runs.iter().for_each(|run| _ = open.remove(&run.id));
    client.pages(&["runs"], &cancelled, most, strike_off).await?;
    let began = Instant::now();
    while !open.is_empty() && began.elapsed() < TIMEOUT {
        tokio::time::sleep(POLL).await;
        for BulkResult { id, problem, .. } in results.iter_mut().take_while(|_| began.elapsed() < TIMEOUT) {
            if !open.contains(id) {
                continue;
            }
            match client.find::<RunView>(&["runs", &id.to_string()]).await?.map(|run| run.state) {
                Some(RunState::Pending | RunState::Running) => continue,
                // Only a run that has ended is pruned.
                Some(RunState::Cancelled) | None => {}
                Some(state) => {
                    let detail = format!("run {id} ended as {} before it could be cancelled", state.name());
                    *problem = Some(Problem::new(StatusCode::CONFLICT, detail));
                }
            }
            open.remove(id);
        }
    }
    Ok(open)
}

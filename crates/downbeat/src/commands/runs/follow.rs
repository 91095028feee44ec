//! `downbeat runs list --follow`: a line each time a run changes.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use downbeat_core::Time;
use downbeat_core::run::RunState;
use downbeat_core::run_id::RunId;

use crate::api::views::{RunQuery, RunView, Status};
use crate::client::{Client, ClientError};
use crate::commands::POLL;
use crate::commands::listing::{Listed, table_of};
use crate::terminal::{self, Table};

/// A run's id is older than its commit, so each poll goes back this far.
const OVERLAP: Duration = Duration::from_secs(10);
const MOST_NEW_RUNS: usize = 20_000;
const MOST_OPEN_RUNS: usize = 1000;

struct Follower<'a> {
    client: &'a Client,
    query: RunQuery,
    /// When the newest run was recorded, on the server's clock.
    newest: Time,
    /// The state and attempts of the runs that the last poll found.
    known: BTreeMap<RunId, (RunState, u32)>,
    table: Table,
}

pub async fn follow(client: &Client, query: RunQuery, first: usize) -> Result<()> {
    let newest = client.get::<Status>(&["status"]).await?.now;
    let mut follower = Follower { client, query, newest, known: BTreeMap::new(), table: table_of::<RunView>([]) };
    follower.changes().await?;
    let mut latest: Vec<RunView> = client.list(&["runs"], &follower.query, first).await?.items;
    follower.known.extend(latest.iter().map(|run| (run.id, (run.state, run.attempts))));
    latest.reverse();
    follower.print(&latest);
    let mut is_cut_off = false;
    loop {
        tokio::time::sleep(POLL).await;
        match follower.changes().await {
            Ok(changed) => {
                is_cut_off = false;
                follower.print(&changed);
            }
            Err(error) if matches!(error.status(), Some(400..500)) => return Err(error.into()),
            Err(error) if !std::mem::replace(&mut is_cut_off, true) => {
                terminal::warn(format!("{error}\nStill trying."))
            }
            Err(_) => {}
        }
    }
}

impl Follower<'_> {
    /// Oldest first. Every state is watched, since a run that began long ago may reach the wanted one now.
    async fn changes(&mut self) -> Result<Vec<RunView>, ClientError> {
        let since = (self.newest - OVERLAP).max(self.query.from.unwrap_or(Time::MIN));
        let mut found = BTreeMap::new();
        for (state, from, most) in [
            (Some(RunState::Pending), self.query.from, MOST_OPEN_RUNS),
            (Some(RunState::Running), self.query.from, MOST_OPEN_RUNS),
            (None, Some(since), MOST_NEW_RUNS),
        ] {
            let runs =
                self.client.list::<RunView>(&["runs"], &RunQuery { state, from, ..self.query.clone() }, most).await?;
            if state.is_none() && runs.next.is_some() {
                terminal::warn("runs come too fast to show them all; name a schedule");
            }
            found.extend(runs.items.into_iter().map(|run| (run.id, run)));
        }
        let were_open = self.known.iter().filter(|(id, (state, _))| !state.has_ended() && !found.contains_key(*id));
        for id in were_open.map(|(id, _)| *id).take(MOST_OPEN_RUNS).collect::<Vec<_>>() {
            let run = self.client.find::<RunView>(&["runs", &id.to_string()]).await?;
            found.extend(run.filter(|run| run.state.has_ended()).map(|run| (id, run)));
        }
        self.newest = found.keys().map(|id| id.created_at()).fold(self.newest, Time::max);
        let known = found.values().map(|run| (run.id, (run.state, run.attempts))).collect();
        let before = std::mem::replace(&mut self.known, known);
        let has_changed = |run: &RunView| before.get(&run.id) != Some(&(run.state, run.attempts));
        Ok(found
            .into_values()
            .filter(has_changed)
            .filter(|run| self.query.state.is_none_or(|state| state == run.state))
            .collect())
    }

    fn print(&mut self, runs: &[RunView]) {
        if self.client.json {
            runs.iter().for_each(terminal::print_json_line);
        } else if !runs.is_empty() {
            runs.iter().for_each(|run| self.table.row(run.cells()));
            self.table.print();
        }
    }
}

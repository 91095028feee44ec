//! `downbeat schedule backfill`.

use std::io::IsTerminal;

use anyhow::{Result, ensure};
use downbeat_core::Time;
use downbeat_core::run::RunState;
use downbeat_core::run_id::RunId;
use reqwest::Method;
use serde_json::json;

use crate::api::views::{BackfillRequest, BackfillView, List, RunQuery, RunView};
use crate::client::Client;
use crate::commands::POLL;
use crate::commands::arguments::time_or_age;
use crate::commands::listing::print_result;
use crate::terminal;
use crate::terminal::words::{counted, shell_word};

#[derive(Debug, clap::Args)]
pub struct Backfill {
    name: String,
    /// The start of the range, which it includes: a time, or how long ago, such as 2d
    #[arg(long, value_name = "TIME", value_parser = time_or_age, requires = "to")]
    from: Option<Time>,
    /// The end of the range, which it includes
    #[arg(long, value_name = "TIME", value_parser = time_or_age, requires = "from")]
    to: Option<Time>,
    /// Also run the slots whose runs succeeded, failed or are under way
    #[arg(long, requires = "from")]
    rerun: bool,
    /// Wait until every run has ended, and fail if one failed [default on a terminal]
    #[arg(long, overrides_with = "no_wait")]
    wait: bool,
    /// Return at once
    #[arg(long)]
    no_wait: bool,
    /// Stop this backfill or catch-up; without an id, all of the schedule's
    #[arg(long, value_name = "ID", conflicts_with_all = ["from", "wait"])]
    cancel: Option<Option<RunId>>,
}

impl Backfill {
    pub async fn run(self, client: &Client) -> Result<()> {
        let name = &*self.name;
        if let Some(id) = self.cancel {
            return cancel(client, name, id).await;
        }
        let backfills = match self.from.zip(self.to) {
            Some((from, to)) => vec![start(client, name, BackfillRequest { from, to, rerun: self.rerun }).await?],
            None => show(client, name).await?,
        };
        if self.wait || (!self.no_wait && !client.json && std::io::stderr().is_terminal()) {
            for backfill in backfills.iter().filter(|backfill| backfill.total > 0) {
                follow(client, name, backfill).await?;
            }
        }
        Ok(())
    }
}

pub fn describe(BackfillView { id, cause, from, to, total, done }: &BackfillView) -> String {
    format!("{} {id}, {from} to {to}: {done} of {} done", cause.name(), counted(total, "slot"))
}

async fn under_way(client: &Client, name: &str) -> Result<Vec<BackfillView>> {
    Ok(client.get::<List<BackfillView>>(&["schedules", name, "backfill"]).await?.items)
}

async fn start(client: &Client, name: &str, request: BackfillRequest) -> Result<BackfillView> {
    let backfill: BackfillView = client.post(&["schedules", name, "backfill"], &request).await?;
    let text = match backfill.total {
        0 if request.rerun => format!("{name} has no slot in that range."),
        0 => format!(
            "{name} has no slot in that range without a run that succeeded, failed or is under way. \
             `downbeat runs retry` repeats failed runs, and --rerun every slot."
        ),
        total => format!("Started backfill {} of {name}: {}.", backfill.id, counted(total, "slot")),
    };
    print_result(client, &backfill, text);
    Ok(backfill)
}

async fn show(client: &Client, name: &str) -> Result<Vec<BackfillView>> {
    let backfills = under_way(client, name).await?;
    match &backfills[..] {
        _ if client.json => terminal::print_json(&List::from_iter(&backfills)),
        [] => terminal::note(format!("{name} has no backfill under way. Start one with --from and --to.")),
        _ => backfills.iter().map(describe).for_each(terminal::print),
    }
    Ok(backfills)
}

async fn cancel(client: &Client, name: &str, id: Option<RunId>) -> Result<()> {
    let ids = match id {
        Some(id) => vec![id],
        None => under_way(client, name).await?.iter().map(|backfill| backfill.id).collect(),
    };
    if ids.is_empty() {
        terminal::note(format!("{name} has no backfill under way."));
    }
    for id in ids {
        client.call(Method::DELETE, &["schedules", name, "backfill", &id.to_string()]).await?;
        print_result(client, &json!({"id": id, "cancelled": true}), format!("Cancelled backfill {id}."));
    }
    Ok(())
}

async fn follow(client: &Client, name: &str, backfill: &BackfillView) -> Result<()> {
    let bar = terminal::progress_bar("Backfilling (Ctrl-C leaves it running)", backfill.total);
    while let Some(now) = under_way(client, name).await?.into_iter().find(|other| other.id == backfill.id) {
        bar.set_position(now.done);
        tokio::time::sleep(POLL).await;
    }
    drop(bar);
    let (schedule, from) = (Some(name.to_owned()), Some(backfill.id.created_at()));
    let query = RunQuery { schedule, from, state: Some(RunState::Failed), ..RunQuery::default() };
    let mut failed = 0;
    let count = |runs: Vec<RunView>| failed += runs.iter().filter(|run| run.backfill == Some(backfill.id)).count();
    client.pages(&["runs"], &query, usize::MAX, count).await?;
    ensure!(
        failed == 0,
        "{} of the backfill failed; see `downbeat runs list {} --state failed`",
        counted(failed, "run"),
        shell_word(name)
    );
    terminal::note("The backfill has ended, and no run of it failed.");
    Ok(())
}

//! `downbeat runs`.

mod bulk;
mod cancelling;
mod follow;
mod show;

use anyhow::{Result, bail};
use downbeat_core::Time;
use downbeat_core::run::RunState;
use downbeat_core::run_id::RunId;

use super::POLL;
use super::arguments::{at_least_one, time_or_age};
use super::listing::{Listed, or_dash, print_list, print_result};
use crate::api::views::{RunQuery, RunView};
use crate::client::Client;
use crate::terminal::{self, BAD, GOOD, Line, NOTABLE, words};

const REASON_CHARACTERS: usize = 160;

#[derive(Debug, clap::Subcommand)]
pub enum Runs {
    /// List runs, newest first, with the reason for each that did not succeed
    List {
        /// Only this schedule's
        #[arg(value_name = "SCHEDULE", conflicts_with = "schedule")]
        name: Option<String>,
        #[command(flatten)]
        filter: Filter,
        /// At most this many
        #[arg(long, short = 'n', value_name = "N", default_value_t = 20, value_parser = at_least_one)]
        limit: usize,
        /// Keep printing runs as they start and end, newest last
        #[arg(long, short, conflicts_with = "to")]
        follow: bool,
    },
    /// Show a run: its attempts, steps, input and output
    Show {
        #[arg(required = true, value_name = "ID")]
        ids: Vec<RunId>,
    },
    /// Make a new run of each that failed, was cancelled, skipped or missed
    Retry(bulk::Bulk),
    /// Cancel runs that have not ended
    Cancel(bulk::Bulk),
}

#[derive(Debug, clap::Args)]
pub struct Filter {
    /// Only this schedule's
    #[arg(long, value_name = "NAME")]
    schedule: Option<String>,
    /// pending, running, succeeded, failed, cancelled, skipped or missed
    #[arg(long)]
    state: Option<RunState>,
    /// Only those recorded since this time, or this long ago, such as 2h
    #[arg(long, visible_alias = "since", value_name = "TIME", value_parser = time_or_age)]
    from: Option<Time>,
    /// Only those recorded until this time, or this long ago
    #[arg(long, visible_alias = "until", value_name = "TIME", value_parser = time_or_age)]
    to: Option<Time>,
}

impl From<Filter> for RunQuery {
    fn from(Filter { schedule, state, from, to }: Filter) -> RunQuery {
        RunQuery { schedule, state, from, to, ..RunQuery::default() }
    }
}

impl Runs {
    pub async fn run(self, client: &Client) -> Result<()> {
        match self {
            Runs::List { name, filter, limit, follow } => {
                let query = RunQuery::from(Filter { schedule: name.or(filter.schedule), ..filter });
                require_schedule(client, &query).await?;
                match follow {
                    true => follow::follow(client, query, limit).await,
                    false => print_list::<RunView>(client, &["runs"], &query, limit).await,
                }
            }
            Runs::Show { ids } => show::show(client, &ids).await,
            Runs::Retry(bulk) => bulk.run(client, bulk::RETRY).await,
            Runs::Cancel(bulk) => bulk.run(client, bulk::CANCEL).await,
        }
    }
}

/// A mistyped name must not read as "it never ran". A deleted schedule may still have history.
async fn require_schedule(client: &Client, query: &RunQuery) -> Result<()> {
    let Some(name) = &query.schedule else { return Ok(()) };
    if client.list::<RunView>(&["runs"], &[("schedule", name)], 1).await?.items.is_empty() {
        client.call(reqwest::Method::GET, &["schedules", name]).await?;
    }
    Ok(())
}

/// Prints a run that was just asked for. It is an error if the run has ended without success.
pub async fn report_new(client: &Client, mut run: RunView, wait: bool) -> Result<()> {
    if wait {
        let _waiting = terminal::spinner(&format!("Waiting for run {}", run.id));
        while !run.state.has_ended() {
            tokio::time::sleep(POLL).await;
            run = client.get(&["runs", &run.id.to_string()]).await?;
        }
    }
    print_result(client, &run, Line::from(format!("Run {} of {}: ", run.id, run.schedule)) + state_of(&run));
    if run.state.has_ended() && run.state != RunState::Succeeded {
        bail!("{}", run.reason.as_deref().unwrap_or("it did not succeed"));
    }
    Ok(())
}

pub fn state_of(run: &RunView) -> Line {
    let style = match run.state {
        RunState::Succeeded => GOOD,
        RunState::Failed | RunState::Missed => BAD,
        RunState::Pending if run.attempts > 0 => NOTABLE,
        RunState::Cancelled | RunState::Skipped => NOTABLE,
        RunState::Pending | RunState::Running => anstyle::Style::new(),
    };
    Line::styled(style, run.state.name())
}

/// Why it is in its state, where that needs saying.
pub fn explanation(run: &RunView) -> Option<String> {
    match (run.state, &run.reason) {
        (RunState::Pending, Some(reason)) if run.attempts > 0 => {
            Some(format!("attempt {} failed: {reason}", run.attempts))
        }
        (RunState::Pending, None) if run.next_attempt_at.is_none() => Some("waiting for an earlier run to end".into()),
        (_, reason) => reason.clone(),
    }
}

impl Listed for RunView {
    const HEADINGS: &[&str] = &["ID", "SCHEDULE", "SCHEDULED", "STATE", "CAUSE", "TOOK", "REASON"];
    const PLURAL: &str = "runs";

    fn cells(&self) -> Vec<Line> {
        let took = self.started_at.zip(self.ended_at).map(|(started, ended)| words::length(ended.since(started)));
        let reason = words::shortened(&explanation(self).unwrap_or_default(), REASON_CHARACTERS);
        let (id, scheduled) = (self.id.to_string(), words::instant(self.scheduled_at));
        vec![
            id.into(),
            (&self.schedule).into(),
            scheduled.into(),
            state_of(self),
            self.cause.name().into(),
            or_dash(took),
            reason.into(),
        ]
    }
}

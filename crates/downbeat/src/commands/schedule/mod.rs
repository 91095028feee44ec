//! `downbeat schedule`. The commands that `conductor schedule` has take the same arguments here.

mod backfill;
mod get;
mod list;
mod save;
mod search;

use anyhow::{Result, bail};
use downbeat_core::run::RunState;
use reqwest::Method;
use serde_json::json;

use super::exit::for_each;
use super::listing::print_result;
use super::{arguments::now, runs};
use crate::api::views::{PauseRequest, ResumeRequest, RunQuery, RunView, ScheduleDetail, ScheduleView};
use crate::client::Client;
use crate::terminal::{self, words};

#[derive(Debug, clap::Subcommand)]
pub enum Schedule {
    /// List schedules, with their next and last runs
    List(list::List),
    /// Show a schedule: its state, its next slots and its latest runs
    Get(get::Get),
    /// Save a new schedule, from a file or from flags
    Create(save::Save),
    /// Replace a schedule, from a file or from flags
    Update(save::Save),
    /// Stop starting runs. Events and one-off times are kept; other slots are never made up
    Pause {
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
        /// Shown to whoever wonders why it does not run
        #[arg(long, value_name = "TEXT")]
        reason: Option<String>,
    },
    /// Start runs again: those that were kept, and the next slot
    Resume {
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
        /// Drop the starts that events completed during the pause, and a one-off time that came in it
        #[arg(long)]
        discard: bool,
    },
    /// Delete schedules, and cancel their pending runs and waiting events
    Delete {
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
        /// Do not ask. It asks only on a terminal
        #[arg(long, short)]
        yes: bool,
    },
    /// Start a run now, even if the schedule is paused
    Run {
        name: String,
        /// Wait for the run's ending, and fail unless it succeeds
        #[arg(long)]
        wait: bool,
    },
    /// Run the slots of a past range, or follow or cancel the backfills under way
    Backfill(backfill::Backfill),
    /// Search executions as Conductor does. `downbeat runs list` says more
    Search(search::Search),
}

impl Schedule {
    pub async fn run(self, client: &Client) -> Result<()> {
        match self {
            Schedule::List(list) => list.run(client).await,
            Schedule::Get(get) => get.run(client).await,
            Schedule::Create(save) => save.create(client).await,
            Schedule::Update(save) => save.update(client).await,
            Schedule::Pause { names, reason } => pause(client, &names, reason).await,
            Schedule::Resume { names, discard } => resume(client, &names, discard).await,
            Schedule::Delete { names, yes } => delete(client, &names, yes).await,
            Schedule::Run { name, wait } => run_now(client, &name, wait).await,
            Schedule::Backfill(backfill) => backfill.run(client).await,
            Schedule::Search(search) => search.run(client).await,
        }
    }
}

async fn pause(client: &Client, names: &[String], reason: Option<String>) -> Result<()> {
    let request = PauseRequest { reason };
    for_each(names, async |name| {
        let schedule: ScheduleView = client.post(&["schedules", name, "pause"], &request).await?;
        print_result(client, &schedule, format!("Paused {name}."));
        Ok(())
    })
    .await
}

async fn resume(client: &Client, names: &[String], discard: bool) -> Result<()> {
    let request = ResumeRequest { discard, after: None };
    for_each(names, async |name| {
        let ScheduleDetail { summary: schedule, on_resume, .. } =
            client.post(&["schedules", name, "resume"], &request).await?;
        on_resume.iter().for_each(terminal::warn);
        let kept = match schedule.kept_starts {
            _ if discard => " Its kept starts were discarded.".into(),
            0 => String::new(),
            starts => format!(" Still to go: {}.", words::counted(starts, "kept start")),
        };
        print_result(client, &schedule, format!("Resumed {name}.{kept}{}", next_run_sentence(&schedule)));
        Ok(())
    })
    .await
}

async fn delete(client: &Client, names: &[String], yes: bool) -> Result<()> {
    if !yes && !terminal::confirm(&format!("Delete {}?", names.join(", "))) {
        bail!("nothing was deleted");
    }
    for_each(names, async |name| {
        client.call(Method::DELETE, &["schedules", name]).await?;
        let query = RunQuery { schedule: Some(name.clone()), state: Some(RunState::Running), ..RunQuery::default() };
        let mut running = 0;
        client.pages(&["runs"], &query, usize::MAX, |runs: Vec<RunView>| running += runs.len()).await?;
        let rest = match running {
            0 => String::new(),
            _ => format!(
                " {} under way will go on; to stop that, run `downbeat runs cancel --state running --schedule {}`.",
                words::counted(running, "run"),
                words::shell_word(name)
            ),
        };
        print_result(client, &json!({"name": name, "deleted": true}), format!("Deleted {name}.{rest}"));
        Ok(())
    })
    .await
}

async fn run_now(client: &Client, name: &str, wait: bool) -> Result<()> {
    let run: RunView = client.send(client.request(Method::POST, &["schedules", name, "run"])).await?;
    runs::report_new(client, run, wait).await
}

fn next_run_sentence(schedule: &ScheduleView) -> String {
    match schedule.next_run_at {
        Some(next) => format!(" Its next run is at {}.", words::instant_and_relative(next, now())),
        None if schedule.paused => " It is paused.".into(),
        None => String::new(),
    }
}

//! `downbeat schedule list`.

use anyhow::Result;
use reqwest::Method;

use crate::api::views::{self, ScheduleQuery, ScheduleStatus, ScheduleView};
use crate::client::Client;
use crate::commands::arguments::{at_least_one, now, word};
use crate::commands::listing::{Listed, or_dash, print_list, table_of};
use crate::commands::runs::state_of;
use crate::terminal::{self, BAD, FAINT, GOOD, Line, NOTABLE, words};

#[derive(Debug, clap::Args)]
pub struct List {
    /// Only those that start this workflow
    #[arg(conflicts_with_all = ["search", "state", "paused", "failing", "limit"])]
    workflow: Option<String>,
    /// Only those whose name holds this text
    #[arg(long, short, value_name = "TEXT")]
    search: Option<String>,
    /// Only those in this state: active, paused, finished or manual
    #[arg(long, value_parser = word::<ScheduleStatus>)]
    state: Option<ScheduleStatus>,
    /// Only the paused
    #[arg(long)]
    paused: bool,
    /// Only those whose latest run failed or is being tried again
    #[arg(long)]
    failing: bool,
    /// At most this many [default: all]
    #[arg(long, short = 'n', value_name = "N", value_parser = at_least_one)]
    limit: Option<usize>,
}

impl List {
    pub async fn run(self, client: &Client) -> Result<()> {
        let List { workflow, search, state, paused, failing, limit } = self;
        if let Some(workflow) = workflow {
            return list_of_workflow(client, &workflow).await;
        }
        let (paused, failing) = (paused.then_some(true), failing.then_some(true));
        let query = ScheduleQuery { search, state, paused, failing, ..ScheduleQuery::default() };
        print_list::<ScheduleView>(client, &["schedules"], &query, limit.unwrap_or(usize::MAX)).await
    }
}

/// Only Conductor's API can select by workflow.
async fn list_of_workflow(client: &Client, workflow: &str) -> Result<()> {
    #[derive(serde::Deserialize)]
    struct Named {
        name: String,
    }
    let request = client.scheduler_request(Method::GET, &["schedules"]).query(&[("workflowName", workflow)]);
    let mut schedules = Vec::new();
    for Named { name } in client.send::<Vec<Named>>(request).await? {
        schedules.extend(client.find::<ScheduleView>(&["schedules", &name]).await?);
    }
    match &schedules[..] {
        _ if client.json => terminal::print_json(&views::List::from_iter(&schedules)),
        [] => terminal::note(format!("No schedule starts the workflow {workflow}. To find one by name, use --search.")),
        _ => table_of(&schedules).print(),
    }
    Ok(())
}

impl Listed for ScheduleView {
    const HEADINGS: &[&str] = &["NAME", "STATE", "NEXT RUN", "LAST RUN", "WHEN"];
    const PLURAL: &str = "schedules";

    fn cells(&self) -> Vec<Line> {
        let now = now();
        let next = self.next_run_at.map(|next| words::relative(next, now));
        let last = self.last_run.as_ref().map(|run| state_of(run) + " " + words::relative(run.id.created_at(), now));
        vec![(&self.name).into(), state(self), or_dash(next), or_dash(last), (&self.trigger).into()]
    }
}

pub fn state(schedule: &ScheduleView) -> Line {
    match schedule.state {
        ScheduleStatus::Paused => Line::styled(NOTABLE, "paused"),
        _ if schedule.failing => Line::styled(BAD, "failing"),
        ScheduleStatus::Active => Line::styled(GOOD, "active"),
        ScheduleStatus::Finished => Line::styled(FAINT, "finished"),
        ScheduleStatus::Manual => "manual".into(),
    }
}

//! `downbeat schedule search`: Conductor's search of executions.

use anyhow::{Result, ensure};
use downbeat_core::Time;
use reqwest::Method;
use serde_json::Value;

use crate::client::Client;
use crate::commands::listing::or_dash;
use crate::terminal::{self, Table, words};

#[derive(Debug, clap::Args)]
pub struct Search {
    /// Only the executions of these schedules
    #[arg(value_name = "NAME")]
    names: Vec<String>,
    /// Only those that start this workflow
    #[arg(long, short, value_name = "NAME")]
    workflow: Option<String>,
    /// Only those in this state: EXECUTED, FAILED, POLLED, or a run's state
    #[arg(long, short, value_name = "STATE")]
    status: Option<String>,
    /// How many
    #[arg(long, short, value_name = "N", default_value_t = 10, value_parser = clap::value_parser!(u16).range(1..=1000))]
    count: u16,
}

impl Search {
    pub async fn run(self, client: &Client) -> Result<()> {
        let is_plain = |name: &String| !name.contains([',', '(', ')']) && !name.contains(" AND ");
        ensure!(self.names.iter().all(is_plain), "Conductor's search cannot quote that name; use `downbeat runs list`");
        let names = Some(self.names.join(",")).filter(|names| !names.is_empty());
        let status = self.status.map(|status| status.to_uppercase());
        let clauses = [("scheduleName", names), ("workflowType", self.workflow), ("status", status)];
        let clauses = clauses.into_iter().filter_map(|(field, values)| Some(format!("{field} IN ({})", values?)));
        let query = [("query", clauses.collect::<Vec<_>>().join(" AND ")), ("size", self.count.to_string())];
        let request = client.scheduler_request(Method::GET, &["search", "executions"]).query(&query);
        let found: Value = client.send(request).await?;
        match found["results"].as_array().map_or(&[][..], Vec::as_slice) {
            _ if client.json => terminal::print_json(&found),
            [] => terminal::note("No executions."),
            executions => print(executions),
        }
        Ok(())
    }
}

fn print(executions: &[Value]) {
    let mut table = Table::new(&["SCHEDULED", "SCHEDULE", "STATE", "WORKFLOW", "WORKFLOW ID", "REASON"]);
    for execution in executions {
        let scheduled = execution["scheduledTime"].as_i64().map(|millis| words::instant(Time::from_millis(millis)));
        let texts =
            ["scheduleName", "state", "workflowName", "workflowId", "reason"].map(|key| execution[key].as_str());
        table.row([scheduled.as_deref()].into_iter().chain(texts).map(or_dash));
    }
    table.print();
}

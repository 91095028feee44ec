//! `downbeat status`: the first place to look. It says what stands in the way of runs, and names the affected schedules.

use std::time::Duration;

use anyhow::{Result, ensure};
use downbeat_core::run::RunState;
use downbeat_engine::PartitionStatus;
use downbeat_engine::{Cluster, Node, NodeStatus};
use serde::Serialize;

use super::listing::{Listed, or_dash, print_section, print_title};
use super::runs::explanation;
use crate::api::views::{List, RunQuery, RunView, ScheduleQuery, ScheduleView, Status};
use crate::client::{Client, ClientError};
use crate::terminal::words::{counted, length};
use crate::terminal::{self, BAD, FAINT, GOOD, Line, NOTABLE, Table};

pub const HOLD_NOTICE: &str = "every start is on hold; `downbeat release` lets them go";
const SEARCH_NOTICE: &str = "Conductor's search finds none of the workflows that were started, so a lost reply \
    starts one twice; check Conductor's indexing";
const SHOWN: usize = 5;
const RECENT: Duration = Duration::from_secs(24 * 3600);
/// A backlog that is younger than this is not reported as a problem.
const OLD_BACKLOG_SECONDS: f64 = 60.0;
const LARGE_SKEW_MILLIS: i64 = 1000;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Report {
    #[serde(flatten)]
    status: Status,
    problems: Vec<String>,
    /// Nothing while the store is out of reach.
    #[serde(flatten)]
    stored: Option<Stored>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Stored {
    cluster: Cluster,
    failing_schedules: List<ScheduleView>,
    paused_schedules: List<ScheduleView>,
    failed_runs: List<RunView>,
    missed_runs: List<RunView>,
}

#[derive(Debug, clap::Args)]
pub struct ShowStatus {
    /// Fail if there is any problem. Without this, it fails only if the node is not ready
    #[arg(long)]
    check: bool,
}

pub async fn run(client: &Client, ShowStatus { check }: ShowStatus) -> Result<()> {
    let status: Status = client.get(&["status"]).await?;
    let stored = if status.totals.is_some() { Some(Stored::fetch(client, &status).await?) } else { None };
    let problems = problems(&status.node, stored.as_ref().map(|stored| &stored.cluster));
    let report = Report { status, problems, stored };
    if client.json {
        terminal::print_json(&report)
    } else {
        report.print(client)
    }
    ensure!(report.status.node.ready, "the node is not ready");
    ensure!(!check || report.problems.is_empty(), "{} in the way of runs", counted(report.problems.len(), "problem"));
    Ok(())
}

impl Stored {
    async fn fetch(client: &Client, status: &Status) -> Result<Stored, ClientError> {
        let recent = |state| RunQuery { state: Some(state), from: Some(status.now - RECENT), ..RunQuery::default() };
        let (failed, missed) = (recent(RunState::Failed), recent(RunState::Missed));
        // One page each: among a million schedules, a whole search could keep the rest of the report waiting.
        let page = ScheduleQuery { limit: Some(SHOWN), ..ScheduleQuery::default() };
        let failing = ScheduleQuery { failing: Some(true), ..page.clone() };
        let paused = ScheduleQuery { paused: Some(true), ..page };
        let (cluster, failing_schedules, paused_schedules, failed_runs, missed_runs) = tokio::try_join!(
            client.get(&["cluster"]),
            client.query(&["schedules"], &failing),
            client.query(&["schedules"], &paused),
            client.list(&["runs"], &failed, SHOWN),
            client.list(&["runs"], &missed, SHOWN),
        )?;
        Ok(Stored { cluster, failing_schedules, paused_schedules, failed_runs, missed_runs })
    }
}

fn problems(node: &NodeStatus, cluster: Option<&Cluster>) -> Vec<String> {
    let unowned = cluster.map_or(0, |cluster| cluster.unowned.len());
    let age = length(Duration::from_secs(node.backlog_age_seconds as u64));
    let general = [
        (!node.store_up || cluster.is_none(), "the store cannot be reached; the server's log says why".to_owned()),
        (node.store_up && !node.ready, "this node is starting or stopping".into()),
        (node.on_hold, HOLD_NOTICE.into()),
        (node.conductor_finds_nothing, SEARCH_NOTICE.into()),
        (unowned > 0, format!("no node holds {}, so some schedules do not run", counted(unowned, "shard"))),
        (
            node.open_breakers > 0,
            format!("starts are held back from {}, after repeated failures", counted(node.open_breakers, "target")),
        ),
        (
            node.backlog > 0 && node.backlog_age_seconds >= OLD_BACKLOG_SECONDS,
            format!("a run has been pending for {age}; see `downbeat runs list --state pending`"),
        ),
    ];
    let nodes = cluster.into_iter().flat_map(|cluster| &cluster.nodes);
    let skewed = nodes.filter(|node| node.live && node.skew_ms.abs() >= LARGE_SKEW_MILLIS);
    let skewed = skewed.map(|node| format!("the clock of {} is {} ms from the database's", node.name, node.skew_ms));
    let kafka = node.kafka.iter().flat_map(|kafka| &kafka.problems).map(|problem| format!("Kafka, {problem}"));
    general.into_iter().filter_map(|(holds, text)| holds.then_some(text)).chain(skewed).chain(kafka).collect()
}

impl Report {
    fn print(&self, client: &Client) {
        let Status { version, tzdb, node, totals, .. } = &self.status;
        let window = length(Duration::from_secs(node.duplicate_window_seconds as u64));
        let mut table = Table::default();
        table.field("Server", format!("{}, Downbeat {version}, node {}", client.shown_server(), node.name));
        table.optional_field("State", self.problems.is_empty().then(|| Line::styled(GOOD, "ready")));
        self.problems.iter().for_each(|problem| table.field("Problem", Line::styled(BAD, problem)));
        let totals = totals
            .map(|totals| format!(", {}, {}", counted(totals.schedules, "schedule"), counted(totals.runs, "run")));
        table.field("Store", format!("{}{}", node.store, totals.unwrap_or_default()));
        table.field("Backlog", counted(node.backlog, "pending run"));
        table.field("Events", format!("{} waiting; duplicates are caught for {window}", node.waiting_events));
        table.optional_field(
            "Clock",
            (node.clock_steps > 0).then(|| format!("stepped {}", counted(node.clock_steps, "time"))),
        );
        table.field("Zone data", tzdb);
        table.print();
        if let Some(kafka) = &node.kafka {
            print_section(&format!("Kafka, as the group {}", kafka.group), &kafka.partitions);
        }
        let Some(stored) = &self.stored else { return };
        if stored.cluster.nodes.len() > 1 {
            print_section("Nodes", &stored.cluster.nodes);
        }
        print_reasons("Failing schedules", &stored.failing_schedules, "failing", |it| {
            it.last_run.as_ref().and_then(explanation)
        });
        print_reasons("Paused schedules", &stored.paused_schedules, "paused", |it| it.paused_reason.clone());
        for (title, state, runs) in
            [("Failed", "failed", &stored.failed_runs), ("Missed", "missed", &stored.missed_runs)]
        {
            print_section(&format!("{title} in the last 24 hours"), &runs.items);
            print_more(runs, &format!("runs list --state {state}"));
        }
    }
}

fn print_reasons(
    title: &str,
    schedules: &List<ScheduleView>,
    flag: &str,
    reason: impl Fn(&ScheduleView) -> Option<String>,
) {
    if !schedules.items.is_empty() || schedules.next.is_some() {
        print_title(title);
        let mut table = Table::default();
        schedules
            .items
            .iter()
            .for_each(|schedule| table.row([schedule.name.clone(), reason(schedule).unwrap_or_default()]));
        table.print();
        print_more(schedules, &format!("schedule list --{flag}"));
    }
}

fn print_more<T>(list: &List<T>, command: &str) {
    if list.next.is_some() {
        terminal::print(Line::styled(FAINT, format!("More: downbeat {command}")));
    }
}

impl Listed for Node {
    const HEADINGS: &[&str] = &["NAME", "STATE", "SHARDS", "VERSION", "STARTED"];
    const PLURAL: &str = "nodes";

    fn cells(&self) -> Vec<Line> {
        let state = match (self.live, self.leaving) {
            (false, _) => Line::styled(BAD, "gone"),
            (true, true) => Line::styled(NOTABLE, "leaving"),
            (true, false) => Line::styled(GOOD, "live"),
        };
        let (shards, started) = (self.shards.len().to_string(), terminal::words::instant(self.started_at));
        vec![(&self.name).into(), state, shards.into(), (&self.version).into(), started.into()]
    }
}

impl Listed for PartitionStatus {
    const HEADINGS: &[&str] = &["TOPIC", "PARTITION", "OFFSET", "LAG"];
    const PLURAL: &str = "partitions";

    fn cells(&self) -> Vec<Line> {
        let paused = Line::styled(BAD, if self.paused { "paused, as a backlog is full" } else { "" });
        let (partition, offset, lag) =
            (self.partition.to_string(), self.position.to_string(), self.lag.map(|lag| lag.to_string()));
        vec![(&self.topic).into(), partition.into(), offset.into(), or_dash(lag), paused]
    }
}

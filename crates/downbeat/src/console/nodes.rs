//! The nodes, and which owns each shard.

use std::time::Duration;

use actix_web::web;
use askama::Template;
use downbeat_core::key::Shard;
use downbeat_core::zone::tzdb_version;
use downbeat_engine::{Cluster, NodeStatus};

use super::findings::{self, Finding};
use super::page::{Page, Reply, show};
use super::words::{self, length, number};
use crate::access::Caller;
use crate::app::App;

const COLOURS: usize = 6;

#[derive(Template)]
#[template(path = "nodes.html")]
struct Nodes {
    page: Page,
    findings: Vec<Finding>,
    cluster: Cluster,
    status: NodeStatus,
}

pub async fn get(app: web::Data<App>, _: Caller, page: Page) -> Reply {
    let (cluster, status) = (app.engine.cluster().await?, app.engine.status());
    show(&Nodes { findings: findings::of_system(&status, &cluster, page.sees_all), page, cluster, status })
}

fn colour(node: usize) -> String {
    format!("node-{}", node % COLOURS)
}

impl Nodes {
    /// For each shard, its class and its owner.
    fn owners(&self) -> impl Iterator<Item = (String, &str)> {
        Shard::all().map(|shard| {
            let owner = self.cluster.nodes.iter().enumerate().find(|(_, node)| node.shards.contains(&shard.0.into()));
            owner.map_or(("unowned".into(), "no node"), |(index, node)| (colour(index), &*node.name))
        })
    }

    fn facts(&self) -> [(&str, String); 7] {
        let status = &self.status;
        let seconds = |seconds| length(Duration::try_from_secs_f64(seconds).unwrap_or_default());
        let age = (status.backlog > 0).then(|| format!(", the oldest due {} ago", seconds(status.backlog_age_seconds)));
        [
            ("Store", status.store.clone()),
            ("Schedules", number(status.schedules)),
            ("Backlog", words::counted(status.backlog, "run") + &age.unwrap_or_default()),
            ("Waiting events", number(status.waiting_events)),
            ("Duplicate window", seconds(status.duplicate_window_seconds)),
            ("Clock steps", number(status.clock_steps)),
            ("Time zone data", tzdb_version()),
        ]
    }
}

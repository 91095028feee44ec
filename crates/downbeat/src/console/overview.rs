//! The first page: what is failing or overdue, how late runs start, and what is coming.

use actix_web::web;
use askama::Template;
use downbeat_core::Time;
use downbeat_core::run::RunState;
use downbeat_core::run_id::RunId;
use downbeat_engine::{NodeStatus, Overview, Sample, Trouble, Troubles};

use super::findings::{self, Finding, Tone};
use super::page::{Page, Reply, show};
use super::plot::Plot;
use super::words::{self, number};
use crate::access::Caller;
use crate::api::views::RunView;
use crate::app::App;

const LATEST_RUNS: usize = 8;
const MOST_CONCERNS: usize = 15;

#[derive(Template)]
#[template(path = "overview.html")]
struct OverviewPage {
    page: Page,
    findings: Vec<Finding>,
    figures: [Figure; 6],
    is_empty: bool,
    concerns: Vec<Concern>,
    unlisted: usize,
    lateness: Option<Plot>,
    load: Option<Plot>,
    latest: Vec<RunView>,
}

struct Figure {
    label: &'static str,
    value: String,
    tone: Tone,
    path: &'static str,
}

/// One thing that is wrong with one schedule.
struct Concern {
    schedule: String,
    tone: Tone,
    problem: &'static str,
    why: String,
    runs: u64,
    at: Time,
    run: Option<RunId>,
}

pub async fn get(app: web::Data<App>, Caller { scope, .. }: Caller, page: Page) -> Reply {
    let (status, stored) = (app.engine.status(), app.engine.overview(scope, page.clock.0, LATEST_RUNS).await?);
    // The plot of the load computes the slots of every sampled schedule.
    show(&web::block(move || OverviewPage::new(stored, &status, page)).await?)
}

impl OverviewPage {
    fn new(stored: Overview, status: &NodeStatus, page: Page) -> OverviewPage {
        let Overview { sample, stuck, failed, missed, cluster, lateness, latest_runs } = stored;
        let now = page.clock.0;
        let mut concerns = overdue(&sample, now);
        let paused = sample.schedules.iter().filter(|current| current.state.paused).count();
        let figures = [
            Figure::sampled("Schedules", sample.schedules.len(), &sample, Tone::Calm, "/schedules"),
            Figure::sampled("Paused", paused, &sample, Tone::Calm, "/schedules?state=paused"),
            Figure::sampled("Overdue", concerns.len(), &sample, Tone::Bad, "#attention"),
            Figure::troubled("Runs stuck", &stuck, Tone::Bad, "/runs?state=pending"),
            Figure::troubled("Runs failed in 24 h", &failed, Tone::Bad, "/runs?state=failed"),
            Figure::troubled("Slots missed in 24 h", &missed, Tone::Warn, "/runs?state=missed"),
        ];
        let total = concerns.len() + stuck.schedules + failed.schedules + missed.schedules;
        concerns.extend([stuck, failed, missed].iter().flat_map(|troubles| &troubles.latest).map(Concern::from));
        concerns.sort_by_key(|concern| (concern.tone, std::cmp::Reverse(concern.at)));
        concerns.truncate(MOST_CONCERNS);
        OverviewPage {
            findings: findings::of_system(status, &cluster, page.sees_all),
            page,
            figures,
            is_empty: sample.schedules.is_empty() && sample.scale.is_none(),
            unlisted: total - concerns.len(),
            concerns,
            lateness: Plot::lateness(lateness, now),
            load: Plot::load(sample.load(now)),
            latest: latest_runs.iter().map(RunView::from).collect(),
        }
    }
}

fn overdue(sample: &Sample, now: Time) -> Vec<Concern> {
    let concerns = sample.schedules.iter().filter_map(|current| {
        let (at, schedule) = (current.overdue_slot(now)?, current.revision.schedule.name.to_string());
        let why = "No node has recorded its slot".into();
        Some(Concern { schedule, tone: Tone::Bad, problem: "overdue", why, runs: 0, at, run: None })
    });
    concerns.collect()
}

impl From<&Trouble> for Concern {
    fn from(Trouble { newest, count, recovered }: &Trouble) -> Concern {
        let run = RunView::from(newest);
        let (tone, problem) = match run.state {
            RunState::Pending if run.attempts > 0 => (Tone::Bad, "retrying"),
            RunState::Pending => (Tone::Warn, "waiting"),
            RunState::Missed => (Tone::Warn, "missed"),
            _ if *recovered => (Tone::Calm, "recovered"),
            _ => (Tone::Bad, "failing"),
        };
        let why = words::sentence(run.reason.as_deref().unwrap_or("Its target is slow, busy or failing"));
        Concern { schedule: run.schedule, tone, problem, why, runs: *count, at: run.scheduled_at, run: Some(run.id) }
    }
}

impl Figure {
    fn sampled(label: &'static str, count: usize, sample: &Sample, tone: Tone, path: &'static str) -> Figure {
        let is_exact = sample.scale.is_none() || count >= sample.size;
        let value =
            format!("{}{}", if is_exact { "" } else { "\u{2248}\u{202f}" }, number(sample.scaled(count as u64)));
        Figure { label, value, tone: if count > 0 { tone } else { Tone::Calm }, path }
    }

    fn troubled(label: &'static str, troubles: &Troubles, tone: Tone, path: &'static str) -> Figure {
        let value = format!("{}{}", number(troubles.runs), if troubles.cut_short { "+" } else { "" });
        Figure { label, value, tone: if troubles.runs > 0 { tone } else { Tone::Calm }, path }
    }
}

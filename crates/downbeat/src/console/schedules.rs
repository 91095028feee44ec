//! The list of schedules, the page of one, and the search box.

use std::sync::Arc;

use actix_web::web;
use askama::Template;
use downbeat_core::run::RunState;
use downbeat_core::schedule::{Catchup, Overlap, Revision, Timer};
use downbeat_engine::{AuditEntry, Found, ScheduleActivity, ScheduleActivityQuery, ScheduleFilter};

use super::findings::{self, Finding, Tone};
use super::page::{Page, Reply, go_to, link, schedule_path, show};
use super::upcoming::{SLOTS_SHOWN, Upcoming};
use super::words::{self, counted, length};
use super::{diagnosis, times};
use crate::access::Caller;
use crate::api::views::{Correlation, List, RunView, ScheduleDetail, ScheduleStatus, ScheduleView};
use crate::app::App;

const PAGE_SIZE: usize = 50;
const RUNS_IN_STRIP: usize = 60;
const RUNS_LISTED: usize = 10;
const CHANGES_READ: usize = 50;
const CHANGES_LISTED: usize = 6;
const WAITING_LISTED: usize = 5;

#[derive(Template)]
#[template(path = "schedules.html")]
struct Schedules {
    page: Page,
    /// With whether each is overdue.
    list: List<(ScheduleView, bool)>,
}

#[derive(Template)]
#[template(path = "schedule.html")]
struct SchedulePage {
    page: Page,
    detail: ScheduleDetail,
    revision: Arc<Revision>,
    findings: Vec<Finding>,
    /// About the minute that was asked for.
    explanation: Vec<Finding>,
    next: Upcoming,
    runs: Vec<RunView>,
    waiting: Vec<Correlation>,
    changes: Vec<AuditEntry>,
}

/// Goes to the run or schedule that the text names exactly, or else searches the schedules' names.
pub async fn find(app: web::Data<App>, caller: Caller, page: Page) -> Reply {
    let text = page.asked("q").trim().to_owned();
    go_to(match app.engine.find(text.clone(), caller.scope).await? {
        Some(Found::Run(id)) => format!("/runs/{id}"),
        Some(Found::Schedule) => schedule_path(&text),
        None => link("/schedules", [("q", &*text)]),
    })
}

pub async fn list(app: web::Data<App>, caller: Caller, page: Page) -> Reply {
    let only = |state| page.is_asked("state", state).then_some(true);
    let filter = ScheduleFilter {
        search: page.asked("q").trim().into(),
        state: None,
        paused: only("paused"),
        failing: only("failing"),
        scope: caller.scope,
    };
    let after = page.asked("cursor").to_owned();
    let found = app.engine.schedules(filter, after, PAGE_SIZE).await?;
    let list = List::of(found, |listed| ((&listed).into(), listed.stored.current.overdue_slot(page.clock.0).is_some()));
    show(&Schedules { page, list })
}

pub async fn get(app: web::Data<App>, caller: Caller, page: Page, name: web::Path<String>) -> Reply {
    caller.check(&name)?;
    let (status, now) = (app.engine.status(), page.clock.0);
    let minute = page.given("at").map(|at| times::minute("at", &at, page.asked("zone"))).transpose()?;
    let backfilled: Option<u64> = page.parsed("backfilled")?;
    let query = ScheduleActivityQuery {
        name: name.into_inner(),
        scope: caller.scope,
        now,
        period: minute.clone(),
        most_slots: SLOTS_SHOWN,
        most_runs: RUNS_IN_STRIP,
        most_changes: CHANGES_READ,
        most_waiting: WAITING_LISTED,
    };
    let ScheduleActivity { listed, slots, runs, mut changes, waiting, records } =
        app.engine.schedule_activity(query).await?;
    let found = web::block(move || {
        let stored = listed.stored.clone();
        let (detail, revision) = (ScheduleDetail::from(listed), stored.current.revision.clone());
        let runs: Vec<_> = runs.iter().map(RunView::from).collect();

        let mut findings = Vec::from_iter(backfilled.map(backfill_notice));
        findings.extend(findings::of_hold(&status));
        findings
            .extend(detail.warnings.iter().map(|key| Tone::Warn.says("A setting is ignored").because(key.to_string())));
        findings.extend(diagnosis::of_schedule(&stored.current, &detail.summary, &runs, &changes, now));
        let mut explanation = Vec::new();
        if let Some((minute, records)) = minute.zip(records) {
            explanation = diagnosis::of_minute(&stored, minute, &records, &changes, now);
        }
        changes.truncate(CHANGES_LISTED);

        let waiting = waiting.into_iter().map(Correlation::from).collect();
        let next = Upcoming::new(&revision.schedule, slots);
        SchedulePage { page, detail, revision, findings, explanation, next, runs, waiting, changes }
    });
    show(&found.await?)
}

fn backfill_notice(slots: u64) -> Finding {
    match slots {
        0 => Tone::Calm.says("Nothing to backfill").because("The range has no slot that has not already run."),
        _ => Tone::Busy.says(format!("A backfill of {} was started", counted(slots, "slot"))),
    }
}

impl SchedulePage {
    fn listed_runs(&self) -> &[RunView] {
        &self.runs[..self.runs.len().min(RUNS_LISTED)]
    }

    /// The strip in words.
    fn outcomes(&self) -> String {
        let counts = RunState::ALL.into_iter().filter_map(|state| {
            let count = self.runs.iter().filter(|run| run.state == state).count();
            (count > 0).then(|| format!("{count} {}", state.name()))
        });
        format!("Latest {}: {}", counted(self.runs.len(), "run"), counts.collect::<Vec<_>>().join(", "))
    }

    /// Defaults included, since they explain a skipped or missed slot as often as what the source says.
    fn settings(&self) -> impl Iterator<Item = (&str, String)> {
        let (view, schedule) = (&self.detail.summary, &self.revision.schedule);
        let policies = &schedule.policies;
        let catchup = match policies.catchup {
            _ if policies.one_off_runs_late && matches!(*schedule.timers, [Timer::At(_)]) => {
                "It runs however late".into()
            }
            Catchup::None => format!("The newest slot runs if under {} late", length(policies.grace)),
            Catchup::Latest => "The newest slot runs".into(),
            Catchup::All => "Every slot runs".into(),
        };
        let overlap = match policies.overlap {
            Overlap::Allow => "Allowed",
            Overlap::Skip => "The new run is skipped",
            Overlap::BufferOne => "One run waits its turn",
            Overlap::BufferAll => "Runs wait their turn",
            Overlap::Replace => "The old run is cancelled",
        };
        let attempts = policies.retry.attempts.map(|attempts| format!(" or {}", counted(attempts, "attempt")));
        let tags: Vec<_> = view.tags.iter().map(|tag| format!("{}={}", tag.key, tag.value)).collect();
        let settings = [
            ("Target", Some(view.target.clone())),
            ("After downtime", (!schedule.timers.is_empty()).then_some(catchup)),
            ("Overlap", Some(overlap.into())),
            ("Tries for", Some(length(policies.retry.max_age) + &attempts.unwrap_or_default())),
            ("Timeout", policies.timeout.map(length)),
            ("Jitter", policies.jitter.map(length)),
            ("Pauses after", policies.pause_after_failures.map(|count| counted(count, "failure") + " in a row")),
            ("Excludes", Some(policies.exclude.join(", "))),
            ("Set", view.set.clone()),
            ("Tags", Some(tags.join(", "))),
        ];
        settings.into_iter().filter_map(|(label, value)| Some((label, value.filter(|value| !value.is_empty())?)))
    }
}

//! Writing a definition. Checking it is a dry run of the very apply that saving does.

use actix_web::http::StatusCode;
use actix_web::web;
use askama::Template;
use downbeat_core::definition::{self, Parsed};
use downbeat_core::schedule::Schedule;
use downbeat_core::timetable::Timetable;
use downbeat_core::{Invalid, Time};
use downbeat_engine::{ApplyOptions, Change, ChangeKind, Diff, DraftContext};
use serde::Deserialize;
use similar::ChangeTag;

use super::findings::Tone;
use super::form::Form;
use super::page::{Page, Reply, go_to, schedule_path, show, show_as};
use super::upcoming::{SLOTS_SHOWN, Upcoming};
use super::words;
use crate::access::{Admin, Caller, Role};
use crate::api::apply;
use crate::api::views::ScheduleDetail;
use crate::app::App;
use crate::layout;
use crate::problem::Problem;

const LARGEST_FORM: usize = 4 << 20;
const MOST_PREVIEWS: usize = 5;
const STARTER: &str = "\
name: nightly-report
cronExpression: \"0 30 2 * * MON-FRI\"
zoneId: UTC
startWorkflowRequest:
  name: nightly_report
downbeat:
  target:
    http:
      url: http://127.0.0.1:9000/hook
  catchup: latest
";

#[derive(Deserialize)]
pub struct Draft {
    source: String,
    /// The schedule that the editor was opened on, if any.
    #[serde(default)]
    name: String,
    /// The stored revisions that the writer knows they are replacing, with spaces between.
    #[serde(default)]
    seen: String,
    /// Only check it: the button that stands in for the script.
    #[serde(default)]
    check: bool,
}

#[derive(Template)]
#[template(path = "editor.html")]
struct Editor<'a> {
    page: &'a Page,
    draft: Draft,
    verdict: Verdict<'a>,
}

#[derive(Template)]
#[template(path = "parts/verdict.html")]
struct Verdict<'a> {
    page: &'a Page,
    errors: Vec<Invalid>,
    previews: Vec<Preview>,
    unlisted: usize,
    /// The stored revisions that saving would replace.
    replaced: Vec<String>,
}

struct Preview {
    change: Change,
    /// Nothing for a calendar.
    schedule: Option<(Schedule, Upcoming)>,
}

/// A cookie never makes an `Admin` of a GET. This one only makes a dry run, so the role is enough.
pub async fn get(app: web::Data<App>, caller: Caller, page: Page) -> Reply {
    if caller.role != Role::Admin {
        return Err(Problem::forbidden("the editor needs a token with the role admin"));
    }
    let admin = Admin(caller);
    let mut draft =
        Draft { source: STARTER.into(), name: page.asked("name").into(), seen: String::new(), check: false };
    if let Some(name) = page.given("name") {
        admin.check(&name)?;
        let listed = app.engine.listed_schedule(name).await?;
        draft.seen = listed.stored.current.revision.id.0.to_string();
        draft.source = words::readable_source(&ScheduleDetail::from(listed).source);
    }
    show(&Editor { page: &page, verdict: Verdict::on(&app, &admin, &page, &draft).await, draft })
}

pub async fn check(app: web::Data<App>, admin: Admin, page: Page, Form(draft): Form<Draft, LARGEST_FORM>) -> Reply {
    show(&Verdict::on(&app, &admin, &page, &draft).await)
}

/// Whatever goes wrong, the text comes back in the editor.
pub async fn save(app: web::Data<App>, admin: Admin, page: Page, Form(mut draft): Form<Draft, LARGEST_FORM>) -> Reply {
    let mut verdict = Verdict::on(&app, &admin, &page, &draft).await;
    if verdict.errors.is_empty() && !draft.check {
        if verdict.replaced.iter().all(|revision| draft.seen.split(' ').any(|seen| seen == revision)) {
            match apply(&app, &admin, &draft, false).await.as_deref() {
                Ok([only]) if !only.is_calendar => return go_to(schedule_path(&only.name)),
                Ok(_) => return go_to("/schedules"),
                Err(problem) => verdict.errors = errors_of(problem.clone()),
            }
        } else {
            let unseen = Invalid::new(
                "not saved: this would replace a stored definition that you did not open, or that has changed since",
            );
            verdict.errors.push(unseen.fix("look over the changes, and save again to replace it"));
            draft.seen = verdict.replaced.join(" ");
        }
    }
    let status = if verdict.errors.is_empty() { StatusCode::OK } else { StatusCode::UNPROCESSABLE_ENTITY };
    show_as(status, &Editor { page: &page, draft, verdict })
}

async fn apply(app: &web::Data<App>, admin: &Admin, draft: &Draft, dry_run: bool) -> Result<Vec<Change>, Problem> {
    apply::apply(admin, app, draft.text().into(), ApplyOptions { dry_run, ..ApplyOptions::default() }).await
}

impl Draft {
    /// Browsers send every line break as CRLF.
    fn text(&self) -> String {
        self.source.replace("\r\n", "\n")
    }
}

fn errors_of(problem: Problem) -> Vec<Invalid> {
    if problem.errors.is_empty() { vec![Invalid::new(problem.detail)] } else { problem.errors }
}

impl<'a> Verdict<'a> {
    async fn on(app: &web::Data<App>, admin: &Admin, page: &'a Page, draft: &Draft) -> Verdict<'a> {
        let mut verdict = Verdict { page, errors: Vec::new(), previews: Vec::new(), unlisted: 0, replaced: Vec::new() };
        if let Err(problem) = verdict.dry_run(app, admin, draft).await {
            verdict.errors = errors_of(problem);
        }
        verdict
    }

    async fn dry_run(&mut self, app: &web::Data<App>, admin: &Admin, draft: &Draft) -> Result<(), Problem> {
        let (mut changes, now, text) = (apply(app, admin, draft, true).await?, self.page.clock.0, draft.text());
        let parsed = web::block(move || definition::read(&text)).await??;
        let updated = changes.iter().filter(|change| change.kind == ChangeKind::Updated && !change.is_calendar);
        let updated = updated.map(|change| change.name.clone()).collect();
        self.unlisted = changes.len().saturating_sub(MOST_PREVIEWS);
        changes.truncate(MOST_PREVIEWS);
        let shown = || changes.iter().filter_map(|change| schedule_of(change, &parsed));
        let names = shown().map(|schedule| schedule.name.to_string()).collect();
        let calendars = shown().flat_map(|schedule| schedule.policies.exclude.clone()).collect();
        let mut stored = app.engine.draft_context(updated, names, calendars).await?;
        self.replaced = stored.replaced.iter().map(|revision| revision.0.to_string()).collect();
        stored.calendars.retain(|stored| parsed.calendars.iter().all(|new| new.name != stored.name));
        stored.calendars.extend_from_slice(&parsed.calendars);
        let previews = move || changes.into_iter().map(|change| Preview::new(change, &parsed, &stored, now)).collect();
        self.previews = web::block(previews).await?;
        Ok(())
    }
}

fn schedule_of<'a>(change: &Change, parsed: &'a Parsed) -> Option<&'a Schedule> {
    let mut schedules = parsed.definitions.iter().map(|definition| &definition.schedule);
    schedules.find(|schedule| !change.is_calendar && *schedule.name == change.name)
}

impl Preview {
    fn new(change: Change, parsed: &Parsed, stored: &DraftContext, now: Time) -> Preview {
        let schedule = schedule_of(&change, parsed).map(|schedule| {
            let kept = stored.schedules.iter().map(|stored| &stored.current).find(|stored| {
                stored.revision.schedule.name == schedule.name && stored.revision.schedule.every() == schedule.every()
            });
            let timetable = Timetable { schedule, anchor: kept.map_or(now, |kept| kept.state.anchor) };
            let mut calendars = stored.calendars.clone();
            calendars.retain(|calendar| schedule.policies.exclude.contains(&calendar.name));
            (schedule.clone(), Upcoming::new(schedule, timetable.preview(now, SLOTS_SHOWN, &calendars)))
        });
        Preview { change, schedule }
    }

    fn effect(&self) -> (Tone, &str) {
        match self.change.kind {
            ChangeKind::Created => (Tone::Good, "will be created"),
            ChangeKind::Updated => (Tone::Busy, "will be updated"),
            ChangeKind::Unchanged => (Tone::Calm, "no change"),
            ChangeKind::Superseded => (Tone::Warn, "ignored: a higher version comes with it"),
            ChangeKind::Deleted => (Tone::Bad, "will be deleted"),
        }
    }

    /// Each changed line and its neighbours, with their classes.
    fn diff(&self) -> Vec<(&str, String)> {
        let Some(Diff { source_before: Some(before), source_after: Some(after), .. }) = &self.change.diff else {
            return Vec::new();
        };
        let lines = layout::diff(before, after).into_iter().flat_map(|hunk| hunk.lines).map(|(tag, line)| {
            let class = match tag {
                ChangeTag::Insert => "added",
                ChangeTag::Delete => "removed",
                ChangeTag::Equal => "quiet",
            };
            (class, line)
        });
        lines.collect()
    }
}

impl Editor<'_> {
    fn title(&self) -> String {
        if self.draft.name.is_empty() { "New schedule".into() } else { format!("Edit {}", self.draft.name) }
    }
}

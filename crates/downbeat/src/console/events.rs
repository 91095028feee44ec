//! What became of an event, what is waiting, and what was set aside.

use actix_web::http::StatusCode;
use actix_web::web::Data;
use askama::Template;
use downbeat_core::event::Event;
use downbeat_engine::{AsideKind, Fate};

use super::findings::Tone;
use super::page::{Page, Reply, show};
use super::words;
use crate::access::Caller;
use crate::api::events::{list_correlations, list_set_aside, trace_event};
use crate::api::request::Query;
use crate::api::views::{BySchedule, Correlation, EventOutcome, List, SetAsideQuery, SetAsideView, Trace, TraceQuery};
use crate::app::App;

const PAGE_SIZE: Option<usize> = Some(20);

#[derive(Template)]
#[template(path = "events.html")]
struct Events {
    page: Page,
    waiting: List<Correlation>,
    aside: List<SetAsideView>,
}

#[derive(Template)]
#[template(path = "trace.html")]
struct TracePage {
    page: Page,
    /// Or why there may be no record.
    trace: Result<Trace, String>,
}

pub async fn get(app: Data<App>, caller: Caller, page: Page) -> Reply {
    if let Some(id) = page.given("id") {
        let trace = match trace_event(caller, app, id.into(), Query(TraceQuery { source: page.given("source") })).await
        {
            Ok(trace) => Ok(trace.0),
            Err(problem) if problem.status == StatusCode::NOT_FOUND => Err(words::sentence(problem)),
            Err(problem) => return Err(problem),
        };
        return show(&TracePage { page, trace });
    }
    let waiting = BySchedule { schedule: page.given("schedule"), limit: PAGE_SIZE, cursor: page.given("cursor") };
    let waiting = list_correlations(caller.clone(), app.clone(), Query(waiting)).await?.0;
    let kind = AsideKind::ALL.into_iter().find(|kind| page.is_asked("kind", kind.name()));
    let aside = SetAsideQuery { kind, limit: PAGE_SIZE, cursor: page.given("before") };
    let aside = list_set_aside(caller, app, Query(aside)).await?.0;
    show(&Events { page, waiting, aside })
}

fn explain(outcome: &EventOutcome) -> (Tone, String) {
    let (tone, words) = match (outcome.outcome, &outcome.awaiting) {
        (Fate::Waiting, Some(awaiting)) => {
            return (Tone::Warn, format!("it still waits for {}.", words::awaited(awaiting)));
        }
        (Fate::Waiting, None) => (Tone::Calm, "it matched, and began to wait."),
        (Fate::Started, _) => (Tone::Good, "it became part of a run."),
        (Fate::Duplicate, _) => (Tone::Calm, "the same event had already arrived."),
        (Fate::Skipped, _) => {
            (Tone::Warn, "the schedule was outside its start and end times, or skips events while paused.")
        }
        (Fate::Kept, _) => (Tone::Warn, "its start was kept until the schedule is resumed."),
        (Fate::Discarded, _) => (Tone::Warn, "its kept start was dropped."),
        (Fate::Superseded, _) => (Tone::Calm, "a later event took its place in a debounce."),
        (Fate::Closed, _) => (Tone::Good, "it closed a collection."),
    };
    (tone, words.into())
}

fn tone_of(record: &SetAsideView) -> Tone {
    match record.kind {
        AsideKind::Unreadable | AsideKind::Refused | AsideKind::Gap => Tone::Bad,
        AsideKind::Expired => Tone::Warn,
        AsideKind::Unmatched | AsideKind::Noted => Tone::Calm,
    }
}

fn event_in(record: &SetAsideView) -> Option<Event> {
    Event::from_json(record.body.as_bytes()).ok()
}

//! The list of runs, and the page of one.

use actix_web::web;
use askama::Template;
use downbeat_core::run::RunState;
use downbeat_engine::Step;

use super::findings::{self, Finding, Tone};
use super::page::{Page, Reply, show};
use super::words;
use crate::access::Caller;
use crate::api::request::Query;
use crate::api::runs::{get_run, list_runs};
use crate::api::views::{List, RunContents, RunDetail, RunQuery, RunView};
use crate::app::App;

const PAGE_SIZE: usize = 50;
const MOST_STEPS: usize = 200;

#[derive(Template)]
#[template(path = "runs.html")]
struct Runs {
    page: Page,
    list: List<RunView>,
}

#[derive(Template)]
#[template(path = "run.html")]
struct RunPage {
    page: Page,
    findings: Vec<Finding>,
    run: RunView,
    contents: RunContents,
}

pub async fn list(app: web::Data<App>, caller: Caller, page: Page) -> Reply {
    let (schedule, state, cursor) = (page.given("schedule"), page.parsed("state")?, page.given("cursor"));
    let query = RunQuery { schedule, state, cursor, limit: Some(PAGE_SIZE), ..RunQuery::default() };
    show(&Runs { page, list: list_runs(caller, app, Query(query)).await?.0 })
}

pub async fn get(app: web::Data<App>, caller: Caller, page: Page, id: web::Path<String>) -> Reply {
    let RunDetail { summary: run, contents } = get_run(caller, app.clone(), id).await?.0;
    let hold = findings::of_hold(&app.engine.status()).filter(|_| run.state == RunState::Pending);
    let progress = match contents.wakes_at {
        Some(wake) => Tone::Busy.says("This run is waiting").at("it wakes", wake),
        None => findings::of_run("This run", &run, page.clock.0),
    };
    let findings = hold.into_iter().chain([progress]).collect();
    show(&RunPage { page, findings, run, contents })
}

impl RunPage {
    /// Many missed slots need a backfill instead.
    fn offers_retry(&self) -> bool {
        let is_one_slot = self.run.missed.is_none_or(|missed| missed.count == 1);
        self.run.state != RunState::Succeeded && self.run.retried_as.is_none() && is_one_slot
    }

    fn last_steps(&self) -> &[Step] {
        &self.contents.steps[self.contents.steps.len().saturating_sub(MOST_STEPS)..]
    }

    /// Title and JSON. The input of a run that events started is often those events.
    fn documents(&self) -> impl Iterator<Item = (&str, String)> {
        let RunContents { input, output, events, .. } = &self.contents;
        let [input, output] = [input, output].map(|json| json.as_ref().map(|json| json.get().to_owned()));
        let events = serde_json::to_string(events).ok().filter(|json| json != "[]" && Some(json) != input.as_ref());
        let documents = [("Output", output), ("Input", input), ("Events", events)];
        documents.into_iter().filter_map(|(title, json)| Some((title, json?)))
    }
}

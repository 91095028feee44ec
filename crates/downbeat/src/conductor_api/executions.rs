//! Runs, as Conductor's execution records.

use std::collections::HashMap;

use actix_web::HttpResponse;
use actix_web::web::{self, Data};
use downbeat_core::definition::{ConductorForm, RequestForm};
use downbeat_core::execution_query::{self, ExecutionQuery};
use downbeat_core::run::{Cause, RunState};
use downbeat_core::run_id::RunId;
use downbeat_engine::{ExecutionSearch, ExecutionSort, Executions, StoredRun, Wanted};
use serde::Serialize;

use super::error::Reply;
use super::params::Params;
use super::views;
use crate::access::Caller;
use crate::app::App;
use crate::problem::Problem;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct SearchResult<'a> {
    total_hits: usize,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    truncated: bool,
    results: Vec<Execution<'a>>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Execution<'a> {
    execution_id: RunId,
    schedule_name: &'a str,
    scheduled_time: i64,
    execution_time: i64,
    workflow_name: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    workflow_id: Option<&'a str>,
    start_workflow_request: &'a RequestForm,
    /// One of Conductor's three: any other word breaks the Python and Java clients.
    state: &'static str,
    zone_id: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<&'a str>,
    run_state: RunState,
    run_cause: Cause,
}

pub async fn search(caller: Result<Caller, Problem>, app: Data<App>, params: Params) -> Reply {
    let scope = caller?.scope;
    let ExecutionQuery { names, workflows, workflow_part, states, id, after, before } =
        execution_query::read(params.text("query").unwrap_or_default()).map_err(|error| error.within("query"))?;
    let schedules = Wanted { names, workflows, workflow_part, scope, ..Wanted::default() };
    let mut search = ExecutionSearch { schedules, states, id, after, before };
    match params.part("freeText").map(|text| (text.parse::<RunId>(), text)) {
        Some((Ok(id), _)) if search.id.is_none_or(|other| other == id) => search.id = Some(id),
        other => search.schedules.either_part = other.map(|(_, text)| text),
    }
    let mut slice = params.slice(|field| match field {
        "" => None,
        "executionTime" => Some(ExecutionSort::Start),
        "scheduleName" => Some(ExecutionSort::Schedule),
        "workflowName" | "workflowType" => Some(ExecutionSort::Workflow),
        "state" | "status" => Some(ExecutionSort::Outcome),
        _ => Some(ExecutionSort::Slot),
    })?;
    slice.sort.push((ExecutionSort::Slot, true));
    let found = app.engine.search_executions(search, slice).await?;
    Ok(HttpResponse::Ok().content_type("application/json").body(web::block(|| to_json(found)).await?))
}

fn to_json(Executions { hits, definitions }: Executions) -> String {
    let revisions: HashMap<_, _> =
        hits.items.iter().map(|stored| (stored.revision.id, &stored.revision.schedule)).collect();
    let requests = revisions.iter().map(|(id, schedule)| {
        let own = definitions.get(id).and_then(|json| ConductorForm::without_mistaken_keys(json).ok()?.request);
        (id, views::request(own, schedule))
    });
    let requests: HashMap<_, _> = requests.collect();
    let results = hits.items.iter().map(|stored| execution(stored, &requests[&stored.revision.id])).collect();
    let result = SearchResult { total_hits: hits.total, truncated: hits.truncated, results };
    serde_json::to_string(&result).expect("it has only plain fields")
}

fn execution<'a>(StoredRun { run, revision }: &'a StoredRun, request: &'a RequestForm) -> Execution<'a> {
    let schedule = &revision.schedule;
    Execution {
        execution_id: run.id,
        schedule_name: &schedule.name,
        scheduled_time: run.scheduled_at.millis(),
        execution_time: run.started_at.unwrap_or(run.id.created_at()).millis(),
        workflow_name: schedule.workflow_or_name(),
        workflow_id: run.detail().and_then(|detail| detail.workflow_id.as_deref()),
        start_workflow_request: request,
        state: match (run.state, run.started_at) {
            (RunState::Pending, _) => "POLLED",
            (RunState::Running | RunState::Succeeded, _) | (_, Some(_)) => "EXECUTED",
            (_, None) => "FAILED",
        },
        zone_id: schedule.zone_of(run).name(),
        reason: run.reason.as_deref(),
        run_state: run.state,
        run_cause: run.cause,
    }
}

//! Downbeat's own API. A handler's `#[utoipa::path]` gives both its route and its place in the OpenAPI document,
//! and a request may hold only the parameters and fields that it declares.

pub mod apply;
pub mod events;
mod node;
mod openapi;
pub mod request;
pub mod runs;
pub mod schedules;
mod strict;
pub mod timetable;
pub mod views;

use actix_web::http::StatusCode;
use actix_web::{HttpRequest, HttpResponse, Resource, Route, web};

use crate::problem::Problem;

type Reply<T> = Result<web::Json<T>, Problem>;

macro_rules! routes {
    ($($module:ident: $($handler:ident),*;)*) => {
        #[derive(utoipa::OpenApi)]
        #[openapi(paths($($($module::$handler),*),*))]
        struct Operations;

        fn handlers() -> Vec<(&'static str, Route)> {
            vec![$($((stringify!($handler), web::to($module::$handler))),*),*]
        }
    };
}

// Paths are tried in this order: the busiest first, and a literal before the parameter that would match it too.
routes! {
    events: send_events, webhook_handshake, trace_event, list_correlations, list_set_aside, replay_event;
    runs: complete_run, list_runs, retry_runs, cancel_runs, get_run, retry_run, cancel_run;
    apply: apply_definitions, list_calendars, delete_calendar;
    schedules: list_schedules, get_schedule, delete_schedule, pause_schedule, resume_schedule, run_schedule;
    timetable: preview_cron, preview_schedule, start_backfill, list_backfills, cancel_backfill;
    node: health, ready, metrics, status, cluster, audit, hold, release, log_in;
    openapi: openapi_document, definition_schema;
}

pub fn configure(service: &mut web::ServiceConfig) {
    let mut resources: Vec<(&str, Vec<Route>)> = Vec::new();
    for (name, route) in handlers() {
        let (path, method, operation) = openapi::operation_of(name);
        // Probes, scrapers and Conductor's clients follow their own conventions, and must not be turned away.
        let route = if path.starts_with("/api/v1/") { strict::guard(route, operation) } else { route }.method(method);
        match resources.iter_mut().find(|(known, _)| *known == path) {
            Some((_, routes)) => routes.push(route),
            None => resources.push((path, vec![route])),
        }
    }
    for (path, routes) in resources {
        service.service(routes.into_iter().fold(web::resource(path), Resource::route));
    }
}

pub async fn no_such_route(request: HttpRequest) -> Result<HttpResponse, Problem> {
    let detail = format!("there is nothing at {}; /api/v1/openapi.json lists the routes", request.path());
    Err(Problem::new(StatusCode::NOT_FOUND, detail))
}

fn no_content() -> HttpResponse {
    HttpResponse::NoContent().finish()
}

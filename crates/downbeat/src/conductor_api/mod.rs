//! Conductor's scheduler API, as its clients use it. `docs/conductor.md` lists where it differs from Conductor's own.

mod error;
mod executions;
mod operate;
mod params;
mod schedules;
mod tags;
mod views;

use actix_web::http::StatusCode;
use actix_web::web::{self, ServiceConfig, delete, get, post, put};
use actix_web::{HttpRequest, HttpResponse, Resource};
use serde_json::json;

use self::error::Reply;
use crate::access::Caller;
use crate::problem::Problem;

/// The release of Conductor whose scheduler API this is.
const CONDUCTOR_VERSION: &str = "3.32.1";

pub fn routes(config: &mut ServiceConfig) {
    let scheduler = web::scope("/api/scheduler")
        .service(resource("/schedules").route(post().to(schedules::save)).route(get().to(schedules::list)))
        .service(resource("/schedules/{name}").route(get().to(schedules::get)).route(delete().to(schedules::delete)))
        .service(resource("/schedules/{name}/pause").route(put().to(operate::pause)).route(get().to(operate::pause)))
        .service(resource("/schedules/{name}/resume").route(put().to(operate::resume)).route(get().to(operate::resume)))
        .service(
            resource("/schedules/{name}/tags")
                .route(get().to(tags::get))
                .route(put().to(tags::add))
                .route(delete().to(tags::remove)),
        )
        .service(resource("/bulk/{action:pause|resume}").route(put().to(operate::bulk)))
        .service(
            resource("/admin/{action:pause|resume}").route(get().to(operate::hold)).route(post().to(operate::hold)),
        )
        .service(resource("/admin/requeue").route(get().to(operate::requeue)))
        .service(resource("/nextFewSchedules").route(get().to(schedules::preview)))
        .service(resource("/search/executions").route(get().to(executions::search)))
        .default_service(web::to(no_route));
    config.service(scheduler).route("/api/health", get().to(health)).route("/api/version", get().to(version));
}

fn resource(path: &str) -> Resource {
    web::resource(path).default_service(web::to(wrong_method))
}

async fn wrong_method(request: HttpRequest) -> Reply {
    let message = format!("Request method '{}' is not supported", request.method());
    Err(Problem::new(StatusCode::METHOD_NOT_ALLOWED, message).into())
}

async fn no_route(request: HttpRequest) -> Reply {
    let message = format!("there is no route {}; write a slash in a schedule's name as %2F", request.path());
    Err(Problem::new(StatusCode::NOT_FOUND, message).into())
}

async fn health() -> HttpResponse {
    HttpResponse::Ok().json(json!({ "healthResults": [], "suppressedHealthResults": [], "healthy": true }))
}

async fn version(caller: Result<Caller, Problem>) -> Reply {
    caller?;
    let version = format!("{CONDUCTOR_VERSION}+downbeat.{}", env!("CARGO_PKG_VERSION"));
    Ok(HttpResponse::Ok().content_type("text/plain; charset=utf-8").body(version))
}

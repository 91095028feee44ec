//! Probes, metrics, the cluster, the audit log, and what concerns every schedule at once.

use std::time::Duration;

use actix_web::http::StatusCode;
use actix_web::web::{Data, Json};
use actix_web::{HttpRequest, HttpResponse, Responder};
use downbeat_engine::{AuditEntry, Cluster};
use serde::{Deserialize, Serialize};
use serde_json::json;
use utoipa::ToSchema;

use super::request::{Body, Query, id_cursor, page_size};
use super::views::{BySchedule, List, Status};
use super::{Reply, no_content};
use crate::access::{Admin, Caller, wrong_token};
use crate::app::App;
use crate::problem::Problem;

/// The status must still be answered when the store does not respond.
const TOTALS_TIMEOUT: Duration = Duration::from_secs(2);

/// Whether the process is alive
#[utoipa::path(get, path = "/health", security(()), responses((status = OK, body = Object)))]
pub async fn health() -> impl Responder {
    Json(json!({ "healthy": true }))
}

/// Whether its schedules are armed, it reaches the store, and it is not shutting down
#[utoipa::path(get, path = "/ready", security(()), responses((status = OK, body = Object)))]
pub async fn ready(app: Data<App>) -> Reply<serde_json::Value> {
    if app.engine.is_ready() {
        return Ok(Json(json!({ "ready": true })));
    }
    Err(Problem::new(StatusCode::SERVICE_UNAVAILABLE, "the node is starting, stopping, or cut off from its store"))
}

/// Metrics for Prometheus
#[utoipa::path(get, path = "/metrics", responses((status = OK, body = String, content_type = "application/openmetrics-text")))]
pub async fn metrics(_: Caller, app: Data<App>) -> HttpResponse {
    HttpResponse::Ok()
        .content_type("application/openmetrics-text; version=1.0.0; charset=utf-8")
        .body(app.engine.metrics())
}

/// Show the node that answers
#[utoipa::path(get, path = "/api/v1/status", responses((status = OK, body = Status)))]
pub async fn status(_: Caller, app: Data<App>) -> Json<Status> {
    let totals = tokio::time::timeout(TOTALS_TIMEOUT, app.engine.totals()).await;
    Json(Status {
        version: env!("CARGO_PKG_VERSION").into(),
        tzdb: downbeat_core::zone::tzdb_version(),
        now: app.engine.now(),
        node: app.engine.status(),
        totals: totals.ok().and_then(Result::ok),
    })
}

/// Show the nodes, their shards and their clocks' skew
#[utoipa::path(get, path = "/api/v1/cluster", responses((status = OK, body = Cluster)))]
pub async fn cluster(_: Caller, app: Data<App>) -> Reply<Cluster> {
    Ok(Json(app.engine.cluster().await?))
}

/// List who changed what, newest first
#[utoipa::path(get, path = "/api/v1/audit", params(BySchedule), responses((status = OK, body = List<AuditEntry>)))]
pub async fn audit(caller: Caller, app: Data<App>, query: Query<BySchedule>) -> Reply<List<AuditEntry>> {
    let BySchedule { schedule, limit, cursor } = query.0;
    schedule.iter().try_for_each(|name| caller.check(name))?;
    let (before, limit) = (id_cursor(cursor.as_deref())?, page_size(limit)?);
    let page = app.engine.audit(schedule, caller.scope, before, limit);
    Ok(Json(List::of(page.await?, |entry| entry)))
}

/// Hold every start, on every node
#[utoipa::path(post, path = "/api/v1/hold", responses((status = NO_CONTENT)))]
pub async fn hold(admin: Admin, app: Data<App>) -> Result<HttpResponse, Problem> {
    set_hold(admin, &app, true).await
}

/// Let starts go again. The time on hold counts as downtime
#[utoipa::path(post, path = "/api/v1/release", responses((status = NO_CONTENT)))]
pub async fn release(admin: Admin, app: Data<App>) -> Result<HttpResponse, Problem> {
    set_hold(admin, &app, false).await
}

async fn set_hold(admin: Admin, app: &App, on_hold: bool) -> Result<HttpResponse, Problem> {
    admin.check_unscoped()?;
    app.engine.set_hold(admin.actor(), on_hold).await?;
    Ok(no_content())
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Login {
    /// One of this server's tokens. `keyId` may be anything.
    key_secret: String,
}

#[derive(Serialize, ToSchema)]
pub struct LoggedIn {
    token: String,
}

/// Log in as Conductor's clients do. Without tokens it is 404, which tells them to carry on without one
#[utoipa::path(post, path = "/api/token", security(()), request_body = Login, responses((status = OK, body = LoggedIn)))]
pub async fn log_in(app: Data<App>, request: HttpRequest, body: Result<Body<Login>, Problem>) -> Reply<LoggedIn> {
    if app.access.is_open() {
        return Err(Problem::new(StatusCode::NOT_FOUND, "this server needs no token"));
    }
    let token = body?.0.key_secret;
    app.access.caller_for(&request, &token).ok_or_else(wrong_token)?;
    Ok(Json(LoggedIn { token }))
}

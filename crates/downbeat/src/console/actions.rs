//! What the buttons do: each calls the API's own handler, and then sends the browser to where the outcome shows.

use actix_web::HttpRequest;
use actix_web::web::{Data, Path, Payload};
use serde::Deserialize;

use super::form::Form;
use super::page::{Reply, go_to, schedule_path};
use super::times;
use crate::access::Admin;
use crate::api::request::{Body, Query};
use crate::api::views::{BackfillRequest, PauseRequest, ResumeRequest};
use crate::api::{events, runs, schedules, timetable};
use crate::app::App;
use crate::problem::Problem;

#[derive(Deserialize)]
pub struct Backfill {
    from: String,
    to: String,
    #[serde(default)]
    zone: String,
    #[serde(default)]
    rerun: bool,
}

#[derive(Deserialize)]
pub struct Stop {
    replay: String,
}

pub async fn pause(admin: Admin, app: Data<App>, name: Path<String>, form: Form<PauseRequest>) -> Reply {
    let request = PauseRequest { reason: form.0.reason.filter(|reason| !reason.trim().is_empty()) };
    let paused = schedules::pause_schedule(admin, app, name, Query(PauseRequest::default()), Body(request)).await?;
    go_to(schedule_path(&paused.summary.name))
}

pub async fn resume(
    admin: Admin,
    app: Data<App>,
    name: Path<String>,
    form: actix_web::Result<Form<ResumeRequest>>,
) -> Reply {
    // A name that is out of reach is reported before a fault in the form.
    admin.check(&name)?;
    let form = form.map_err(|error| Problem::new(error.as_response_error().status_code(), error.to_string()))?;
    go_to(schedule_path(&schedules::resume_schedule(admin, app, name, Body(form.0)).await?.summary.name))
}

pub async fn run(admin: Admin, app: Data<App>, name: Path<String>) -> Reply {
    go_to(format!("/runs/{}", schedules::run_schedule(admin, app, name).await?.id))
}

pub async fn backfill(admin: Admin, app: Data<App>, name: Path<String>, Form(form): Form<Backfill>) -> Reply {
    let (from, to) = (times::minute("from", &form.from, &form.zone)?, times::minute("to", &form.to, &form.zone)?);
    let (request, path) =
        (BackfillRequest { from: *from.start(), to: *to.end(), rerun: form.rerun }, schedule_path(&name));
    let started = timetable::start_backfill(admin, app, name, Body(request)).await?;
    go_to(format!("{path}?backfilled={}", started.total))
}

pub async fn stop_replay(admin: Admin, app: Data<App>, name: Path<String>, form: Form<Stop>) -> Reply {
    timetable::cancel_backfill(admin, app, (name.clone(), form.0.replay).into()).await?;
    go_to(schedule_path(&name))
}

pub async fn delete(admin: Admin, app: Data<App>, name: Path<String>) -> Reply {
    schedules::delete_schedule(admin, app, name).await?;
    go_to("/schedules")
}

pub async fn cancel(admin: Admin, app: Data<App>, id: Path<String>) -> Reply {
    go_to(format!("/runs/{}", runs::cancel_run(admin, app, id).await?.id))
}

pub async fn retry(admin: Admin, app: Data<App>, id: Path<String>) -> Reply {
    go_to(format!("/runs/{}", runs::retry_run(admin, app, id).await?.id))
}

pub async fn replay(admin: Admin, app: Data<App>, id: Path<String>, request: HttpRequest, body: Payload) -> Reply {
    events::replay_event(admin, app, id, request, body).await?;
    go_to("/events#aside")
}

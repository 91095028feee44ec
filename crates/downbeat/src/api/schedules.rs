//! Finding schedules, and operating on one.

use actix_web::HttpResponse;
use actix_web::web::{self, Data, Json, Path};
use downbeat_core::firing::MAY_HAVE_RUN;
use downbeat_engine::{CurrentSchedule, ScheduleFilter};

use super::request::{Body, Query, page_size};
use super::views::{List, PauseRequest, ResumeRequest, RunView, ScheduleDetail, ScheduleQuery, ScheduleView};
use super::{Reply, no_content, runs};
use crate::access::{Admin, Caller};
use crate::app::App;
use crate::problem::Problem;
use crate::terminal::words::counted;

/// List or search schedules, in order of name
#[utoipa::path(get, path = "/api/v1/schedules", params(ScheduleQuery), responses((status = OK, body = List<ScheduleView>)))]
pub async fn list_schedules(caller: Caller, app: Data<App>, query: Query<ScheduleQuery>) -> Reply<List<ScheduleView>> {
    let ScheduleQuery { search, state, paused, failing, limit, cursor } = query.0;
    let filter = ScheduleFilter { search: search.unwrap_or_default(), state, paused, failing, scope: caller.scope };
    let (after, limit) = (cursor.unwrap_or_default(), page_size(limit)?);
    let page = app.engine.schedules(filter, after, limit).await?;
    Ok(Json(web::block(|| List::of(page, |found| (&found).into())).await?))
}

/// Show a schedule, with its source
#[utoipa::path(get, path = "/api/v1/schedules/{name}", params(("name" = String, Path)), responses((status = OK, body = ScheduleDetail)))]
pub async fn get_schedule(caller: Caller, app: Data<App>, name: Path<String>) -> Reply<ScheduleDetail> {
    detail(&caller, &app, name.into_inner()).await.map(Json)
}

pub async fn detail(caller: &Caller, app: &App, name: String) -> Result<ScheduleDetail, Problem> {
    caller.check(&name)?;
    let listed = app.engine.listed_schedule(name).await?;
    let in_doubt = app.engine.kept_before_restore(&listed.stored.current).await?;
    let mut on_resume = Vec::new();
    if in_doubt > 0 {
        on_resume.push(format!(
            "{} {MAY_HAVE_RUN}, and resuming sets the events aside; replay those that did not run, \
             from `downbeat event aside --kind refused`",
            counted(in_doubt, "kept start")
        ));
    }
    let (CurrentSchedule { revision, state }, now) = (&listed.stored.current, app.engine.now());
    if let Some(at) = state.overdue_one_off(&revision.schedule, now) {
        let runs = revision.schedule.policies.lets_one_off_run(at, now) && app.engine.restored_at() < Some(at);
        let fate = if runs { "runs it late, unless --discard is given" } else { "records it as missed" };
        on_resume.push(format!("its one-off time, {at}, came during the pause, and resuming {fate}"));
    }
    Ok(ScheduleDetail { on_resume, ..listed.into() })
}

/// Delete a schedule and cancel its pending runs
#[utoipa::path(delete, path = "/api/v1/schedules/{name}", params(("name" = String, Path)), responses((status = NO_CONTENT)))]
pub async fn delete_schedule(admin: Admin, app: Data<App>, name: Path<String>) -> Result<HttpResponse, Problem> {
    admin.check(&name)?;
    app.engine.delete(admin.actor(), name.into_inner()).await?;
    Ok(no_content())
}

/// Pause a schedule
#[utoipa::path(
    post, path = "/api/v1/schedules/{name}/pause", params(("name" = String, Path), PauseRequest),
    request_body = Option<PauseRequest>, responses((status = OK, body = ScheduleDetail)),
)]
pub async fn pause_schedule(
    admin: Admin,
    app: Data<App>,
    name: Path<String>,
    query: Query<PauseRequest>,
    body: Body<PauseRequest>,
) -> Reply<ScheduleDetail> {
    admin.check(&name)?;
    let reason = body.0.reason.or(query.0.reason);
    app.engine.set_paused(admin.actor(), vec![name.clone()], true, reason).await?.remove(0)?;
    get_schedule(admin.0, app, name).await
}

/// Resume a schedule, from now or from another scheduler's last slot
#[utoipa::path(
    post, path = "/api/v1/schedules/{name}/resume", params(("name" = String, Path)),
    request_body = Option<ResumeRequest>, responses((status = OK, body = ScheduleDetail)),
)]
pub async fn resume_schedule(
    admin: Admin,
    app: Data<App>,
    name: Path<String>,
    body: Body<ResumeRequest>,
) -> Reply<ScheduleDetail> {
    admin.check(&name)?;
    let ResumeRequest { after, discard } = body.0;
    let on_resume = if discard { Vec::new() } else { detail(&admin, &app, name.clone()).await?.on_resume };
    app.engine.resume(admin.actor(), name.clone(), after, discard).await?;
    Ok(Json(ScheduleDetail { on_resume, ..detail(&admin, &app, name.into_inner()).await? }))
}

/// Start a run now, even while paused
#[utoipa::path(post, path = "/api/v1/schedules/{name}/run", params(("name" = String, Path)), responses((status = OK, body = RunView)))]
pub async fn run_schedule(admin: Admin, app: Data<App>, name: Path<String>) -> Reply<RunView> {
    admin.check(&name)?;
    let id = app.engine.run_now(admin.actor(), name.into_inner()).await?;
    runs::summary(&admin, &app, id).await.map(Json)
}

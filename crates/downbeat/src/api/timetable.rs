//! Slots to come, and slots gone by: previews and backfills.

use actix_web::HttpResponse;
use actix_web::web::{self, Data, Json, Path};
use downbeat_core::Invalid;
use downbeat_core::cron::{Cron, Dst};
use downbeat_core::run_id::RunId;
use downbeat_core::zone::Zone;

use super::request::{Body, Query, page_of};
use super::views::{
    BackfillRequest, BackfillView, CronPreview, CronPreviewQuery, List, PageQuery, PreviewQuery, SchedulePreview,
};
use super::{Reply, no_content, runs, schedules};
use crate::access::{Admin, Caller};
use crate::app::App;
use crate::problem::Problem;

const DEFAULT_PREVIEW: usize = 10;
const LONGEST_PREVIEW: usize = 1000;

fn preview_length(count: Option<usize>) -> Result<usize, Invalid> {
    let count = Some(count.unwrap_or(DEFAULT_PREVIEW)).filter(|count| (1..=LONGEST_PREVIEW).contains(count));
    count.ok_or_else(|| Invalid::new(format!("it must be from 1 to {LONGEST_PREVIEW}")).within("count"))
}

/// List the times of a cron expression, strictly after `from`
#[utoipa::path(get, path = "/api/v1/preview", params(CronPreviewQuery), responses((status = OK, body = CronPreview)))]
pub async fn preview_cron(_: Caller, app: Data<App>, Query(query): Query<CronPreviewQuery>) -> Reply<CronPreview> {
    let cron = Cron::parse(&query.cron).map_err(|invalid| invalid.within("cron"))?;
    let zone = query.zone.as_deref().map_or(Ok(Zone::utc()), Zone::parse).map_err(|invalid| invalid.within("zone"))?;
    let dst = Dst { gap: query.gap.unwrap_or_default(), repeat: query.repeat.unwrap_or_default() };
    let (from, count) = (query.from.unwrap_or_else(|| app.engine.now()), preview_length(query.count)?);
    let preview = web::block(move || {
        let times = std::iter::successors(Some(from), |&after| cron.next(after, &zone, dst)).skip(1).take(count);
        CronPreview { times: times.collect(), description: cron.describe() }
    });
    Ok(Json(preview.await?))
}

/// List a schedule's coming slots, with jitter and the ones that will be skipped, as if it were not paused
#[utoipa::path(
    get, path = "/api/v1/schedules/{name}/preview", params(("name" = String, Path), PreviewQuery),
    responses((status = OK, body = SchedulePreview)),
)]
pub async fn preview_schedule(
    caller: Caller,
    app: Data<App>,
    name: Path<String>,
    query: Query<PreviewQuery>,
) -> Reply<SchedulePreview> {
    caller.check(&name)?;
    let (from, count) = (query.0.from.unwrap_or_else(|| app.engine.now()), preview_length(query.0.count)?);
    let slots = app.engine.preview(name.into_inner(), from, count).await?;
    Ok(Json(SchedulePreview { times: slots.iter().filter_map(|slot| slot.starts_at).collect(), slots }))
}

/// Run a schedule's past slots, from and to inclusive
#[utoipa::path(
    post, path = "/api/v1/schedules/{name}/backfill", params(("name" = String, Path)),
    request_body = BackfillRequest, responses((status = OK, body = BackfillView)),
)]
pub async fn start_backfill(
    admin: Admin,
    app: Data<App>,
    name: Path<String>,
    body: Body<BackfillRequest>,
) -> Reply<BackfillView> {
    admin.check(&name)?;
    let BackfillRequest { from, to, rerun } = body.0;
    let replay = app.engine.backfill(admin.actor(), name.into_inner(), from, to, rerun).await?;
    Ok(Json((&replay).into()))
}

/// Show the progress of a schedule's backfills and catch-ups
#[utoipa::path(
    get, path = "/api/v1/schedules/{name}/backfill", params(("name" = String, Path), PageQuery),
    responses((status = OK, body = List<BackfillView>)),
)]
pub async fn list_backfills(
    caller: Caller,
    app: Data<App>,
    name: Path<String>,
    query: Query<PageQuery>,
) -> Reply<List<BackfillView>> {
    let backfills = schedules::detail(&caller, &app, name.into_inner()).await?.backfills;
    page_of(backfills, query.0, |backfill| backfill.id.to_string()).map(Json)
}

/// Stop a backfill or a catch-up
#[utoipa::path(
    delete, path = "/api/v1/schedules/{name}/backfill/{id}", params(("name" = String, Path), ("id" = RunId, Path)),
    responses((status = NO_CONTENT)),
)]
pub async fn cancel_backfill(
    admin: Admin,
    app: Data<App>,
    path: Path<(String, String)>,
) -> Result<HttpResponse, Problem> {
    let (name, id) = path.into_inner();
    admin.check(&name)?;
    let id = runs::run_id(&id)?;
    app.engine.cancel_replay(admin.actor(), name, id).await?;
    Ok(no_content())
}

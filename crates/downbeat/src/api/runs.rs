//! Listing runs, and ending or repeating them.

use std::time::{Duration, Instant};

use actix_web::HttpRequest;
use actix_web::http::StatusCode;
use actix_web::web::{self, Data, Json, Path};
use downbeat_core::firing::MAY_HAVE_RUN;
use downbeat_core::run::{Run, RunState};
use downbeat_core::run_id::RunId;
use downbeat_core::{Invalid, Time};
use downbeat_engine::{Refusal, RunFilter, StoredRun};

use super::Reply;
use super::request::{Body, LARGEST_PAGE, Query, id_cursor, page_size};
use super::views::{BulkRequest, BulkResult, CompleteRequest, Ending, List, RunDetail, RunQuery, RunView};
use crate::access::{Admin, Caller, header_token, query_token, set_wrong_token};
use crate::app::App;
use crate::problem::Problem;

/// How long a cancel waits for Conductor to terminate the workflow.
const CANCEL_TIMEOUT: Duration = Duration::from_secs(5);

pub fn run_id(text: &str) -> Result<RunId, Problem> {
    text.parse().map_err(|invalid: Invalid| Problem::new(StatusCode::NOT_FOUND, invalid.to_string()))
}

fn restore_warning(run: &Run, restored_at: Option<Time>) -> Option<String> {
    restored_at.filter(|&at| run.may_have_been_retried(at)).map(|_| format!("a retry of it {MAY_HAVE_RUN}"))
}

fn with_restore_warning(mut stored: StoredRun, restored_at: Option<Time>) -> StoredRun {
    if let Some(warning) = restore_warning(&stored.run, restored_at) {
        stored.run.reason = Some(stored.run.reason.into_iter().chain([warning]).collect::<Vec<_>>().join("; "));
    }
    stored
}

pub async fn summary(caller: &Caller, app: &App, id: RunId) -> Result<RunView, Problem> {
    Ok((&app.engine.run(id, &caller.scope).await?).into())
}

/// List runs, newest first
#[utoipa::path(get, path = "/api/v1/runs", params(RunQuery), responses((status = OK, body = List<RunView>)))]
pub async fn list_runs(caller: Caller, app: Data<App>, query: Query<RunQuery>) -> Reply<List<RunView>> {
    let RunQuery { schedule, state, from, to, limit, cursor } = query.0;
    schedule.iter().try_for_each(|name| caller.check(name))?;
    let filter = RunFilter { schedule, state, from, to, scope: caller.scope };
    let (before, limit) = (id_cursor(cursor.as_deref())?, page_size(limit)?);
    let page = app.engine.runs(filter, before, limit).await?;
    Ok(Json(List::of(page, |stored| (&with_restore_warning(stored, app.engine.restored_at())).into())))
}

/// Show a run, with its input, events, failed attempts and steps
#[utoipa::path(get, path = "/api/v1/runs/{id}", params(("id" = RunId, Path)), responses((status = OK, body = RunDetail)))]
pub async fn get_run(caller: Caller, app: Data<App>, id: Path<String>) -> Reply<RunDetail> {
    let (id, now) = (run_id(&id)?, app.engine.now());
    let (stored, steps) = app.engine.run_with_steps(id, caller.scope).await?;
    let stored = with_restore_warning(stored, app.engine.restored_at());
    // This evaluates the schedule's `input` expression.
    Ok(Json(web::block(move || RunDetail::new(&stored, steps, now)).await?))
}

/// End a run that completes by callback, with that run's own token or an admin's
#[utoipa::path(
    post, path = "/api/v1/runs/{id}/complete", params(("id" = RunId, Path), ("token" = Option<String>, Query)),
    request_body = CompleteRequest, responses((status = OK, body = RunView)),
)]
pub async fn complete_run(
    admin: Result<Admin, Problem>,
    app: Data<App>,
    id: Path<String>,
    request: HttpRequest,
    body: Result<Body<CompleteRequest>, Problem>,
) -> Reply<RunView> {
    let id = run_id(&id)?;
    let (in_query, in_body) =
        (query_token(&request, "token"), body.as_ref().ok().and_then(|body| body.0.token.as_deref()));
    let tokens = [header_token(&request), in_query.as_deref(), in_body];
    if tokens.into_iter().flatten().any(|token| app.engine.is_callback_token(id, token)) {
        // As a bearer token, it has just failed to be an admin's.
        set_wrong_token(&request, false);
    } else {
        match admin {
            Ok(admin) if !app.access.is_open() => {
                // Fails for a run outside the token's scope.
                summary(&admin, &app, id).await?;
            }
            Err(problem) if problem.status == StatusCode::FORBIDDEN => return Err(problem),
            _ => {
                set_wrong_token(&request, tokens.iter().any(Option::is_some));
                let advice = "this needs the run's own token, which its target was sent as ce-callbacktoken";
                let unread = body.err().map(|problem| format!("; the body is also at fault: {problem}"));
                return Err(Problem::new(StatusCode::UNAUTHORIZED, format!("{advice}{}", unread.unwrap_or_default())));
            }
        }
    }
    let CompleteRequest { state, reason, output, .. } = body?.0;
    let ended = app.engine.complete(id, state == Ending::Succeeded, reason, output).await?;
    Ok(Json((&ended).into()))
}

/// Cancel a run. One that Conductor has yet to terminate comes back unfinished
#[utoipa::path(post, path = "/api/v1/runs/{id}/cancel", params(("id" = RunId, Path)), responses((status = OK, body = RunView)))]
pub async fn cancel_run(admin: Admin, app: Data<App>, id: Path<String>) -> Reply<RunView> {
    let (id, actor) = (summary(&admin, &app, run_id(&id)?).await?.id, admin.actor());
    let mut run = RunView::from(&app.engine.cancel(actor, vec![id]).await?.remove(0)?);
    let asked = Instant::now();
    while !run.state.has_ended() && asked.elapsed() < CANCEL_TIMEOUT {
        tokio::time::sleep(Duration::from_millis(50)).await;
        run = summary(&admin, &app, id).await?;
    }
    Ok(Json(run))
}

/// Make a new run of one that did not succeed, and show the new one
#[utoipa::path(post, path = "/api/v1/runs/{id}/retry", params(("id" = RunId, Path)), responses((status = OK, body = RunView)))]
pub async fn retry_run(admin: Admin, app: Data<App>, id: Path<String>) -> Reply<RunView> {
    let (id, actor) = (summary(&admin, &app, run_id(&id)?).await?.id, admin.actor());
    let retry = app.engine.retry(actor, vec![id]).await?.remove(0)?;
    summary(&admin, &app, retry).await.map(Json)
}

/// Cancel many runs. For a filter's further pages, repeat it with `next` as its `cursor`
#[utoipa::path(post, path = "/api/v1/runs/cancel", request_body = BulkRequest, responses((status = OK, body = List<BulkResult>)))]
pub async fn cancel_runs(admin: Admin, app: Data<App>, body: Body<BulkRequest>) -> Reply<List<BulkResult>> {
    in_bulk(&admin, &app, body.0, async |ids| {
        let results = app.engine.cancel(admin.actor(), ids).await?;
        Ok(results.into_iter().map(|cancelled| cancelled.map(|_| None)).collect())
    })
    .await
}

/// Retry many runs. For a filter's further pages, repeat it with `next` as its `cursor`
#[utoipa::path(post, path = "/api/v1/runs/retry", request_body = BulkRequest, responses((status = OK, body = List<BulkResult>)))]
pub async fn retry_runs(admin: Admin, app: Data<App>, body: Body<BulkRequest>) -> Reply<List<BulkResult>> {
    in_bulk(&admin, &app, body.0, async |ids| {
        Ok(app.engine.retry(admin.actor(), ids).await?.into_iter().map(|retried| retried.map(Some)).collect())
    })
    .await
}

/// `change` gives, for each run, the run that it made of it, if any.
async fn in_bulk(
    admin: &Admin,
    app: &Data<App>,
    request: BulkRequest,
    change: impl AsyncFnOnce(Vec<RunId>) -> Result<Vec<Result<Option<RunId>, Refusal>>, Refusal>,
) -> Reply<List<BulkResult>> {
    let List { items: mut ids, next } = chosen(admin, app, request).await?;
    // Oldest first, so that retries keep their order.
    ids.sort_unstable();
    ids.dedup();
    let existing = app.engine.existing_runs(&ids, &admin.scope).await?;
    let (visible, absent): (Vec<_>, Vec<_>) = ids.into_iter().partition(|id| existing.contains_key(id));
    let changed = change(visible.clone()).await?;
    let results = visible.into_iter().zip(changed).chain(absent.into_iter().map(|id| (id, Err(Refusal::no_run(id)))));
    let warning = |id| restore_warning(existing.get(&id)?, app.engine.restored_at());
    let items = results.map(|(id, result)| match result {
        Ok(retried_as) => BulkResult { id, retried_as, warning: warning(id), problem: None },
        Err(refusal) => BulkResult { id, retried_as: None, warning: None, problem: Some(refusal.into()) },
    });
    Ok(Json(List { items: items.collect(), next }))
}

async fn chosen(caller: &Caller, app: &Data<App>, request: BulkRequest) -> Result<List<RunId>, Problem> {
    let invalid = match (request.ids, request.filter) {
        (Some(ids), None) if ids.len() <= LARGEST_PAGE => return Ok(ids.into_iter().collect()),
        (Some(_), None) => Invalid::new(format!("there are more than {LARGEST_PAGE}")).within("ids"),
        (None, Some(filter)) if filter.state.is_some_and(|state| state != RunState::Succeeded) => {
            let filter = RunQuery { limit: filter.limit.or(Some(LARGEST_PAGE)), ..filter };
            let List { items, next } = list_runs(caller.clone(), app.clone(), Query(filter)).await?.0;
            return Ok(List { items: items.iter().map(|run| run.id).collect(), next });
        }
        (None, Some(_)) => Invalid::new("it must be given, and not be succeeded").within("filter.state"),
        _ => Invalid::new("the body needs either ids or filter"),
    };
    Err(invalid.into())
}

//! Saving, reading, finding and deleting schedules, and the preview of a cron.

use actix_web::web::{Data, Path};
use actix_web::{HttpMessage, HttpRequest, HttpResponse};
use downbeat_core::cron::{Cron, Dst, Gap, Repeat};
use downbeat_core::definition::{ConductorForm, mistaken_keys};
use downbeat_core::zone::Zone;
use downbeat_core::{Invalid, Time};
use downbeat_engine::{Change, Refusal, ScheduleSort, Slice, StoredSchedule, Wanted};
use futures::{StreamExt, stream};

use super::error::{Fault, Reply, no_schedule};
use super::params::{Body, Params};
use super::{tags, views};
use crate::access::{Admin, Caller};
use crate::admission::{JsonList, SMALL_BODY, stream_list};
use crate::api::request::LARGEST_PAGE;
use crate::app::App;
use crate::offload::offload_if;
use crate::problem::Problem;

const SCHEDULES_PER_READ: usize = 500;
const LONGEST_PREVIEW: usize = 5;

pub async fn save(admin: Result<Admin, Problem>, app: Data<App>, body: Body) -> Reply {
    let (admin, body) = (admin?, body?);
    let saving = offload_if(body.is_large(), async move {
        let form = ConductorForm::parse(body.text()?)?;
        if !admin.scope.is_everything() {
            admin.check(form.name())?;
            let stored = app.engine.schedule(form.name().to_owned()).await?;
            let stored = stored.and_then(|stored| ConductorForm::parse(&stored.json).ok());
            admin.check_definition(&form.clone().saved_over(&stored.unwrap_or_default()).definition()?, &app)?;
        }
        let change = app.engine.upsert(admin.actor(), form).await?.pop();
        let Some(Change { saved: Some(saved), warnings, .. }) = change else {
            unreachable!("an upsert gives its schedule")
        };
        Ok(with_warnings(*saved, &warnings, &app))
    });
    Ok(json_reply(saving.await?))
}

fn json_reply(json: String) -> HttpResponse {
    HttpResponse::Ok().content_type("application/json").body(json)
}

fn with_warnings(stored: StoredSchedule, warnings: &[Invalid], app: &App) -> String {
    let mut shown = views::schedule(stored, app.engine.now());
    if !warnings.is_empty() {
        shown.fields.insert("warnings".into(), warnings.iter().map(Invalid::to_string).collect());
    }
    shown.to_json()
}

/// `search` and `tags` are also routes. Without parameters, a schedule of that name comes first.
pub async fn get(
    caller: Result<Caller, Problem>,
    app: Data<App>,
    name: Path<String>,
    params: Params,
    request: HttpRequest,
) -> Reply {
    let caller = caller?;
    let is_route = matches!(name.as_str(), "search" | "tags");
    if !is_route || (params.is_empty() && caller.scope.covers(&name)) {
        caller.check(&name)?;
        if let Some(stored) = app.engine.schedule(name.clone()).await? {
            let showing = offload_if(stored.json.len() > SMALL_BODY, async move {
                let warnings = mistaken_keys(&stored.json);
                Ok(with_warnings(stored, &warnings, &app))
            });
            return Ok(json_reply(showing.await?));
        }
    }
    match name.as_str() {
        "search" => search(caller, app, params, request).await,
        // Conductor's command line creates a schedule only after its name has given a 404.
        "tags" if !params.is_empty() => {
            admit_long_list(&app, &request).await?;
            let names = tags::names_with(&caller, &app, params.text("tag")).await?;
            Ok(streamed(app, request, String::new(), names, ""))
        }
        _ => Err(no_schedule(&name).into()),
    }
}

pub async fn delete(admin: Result<Admin, Problem>, app: Data<App>, name: Path<String>) -> Reply {
    let admin = admin?;
    admin.check(&name)?;
    match app.engine.delete(admin.actor(), name.into_inner()).await {
        Ok(()) | Err(Refusal::NotFound(_)) => Ok(HttpResponse::Ok().finish()),
        Err(refusal) => Err(refusal.into()),
    }
}

pub async fn list(caller: Result<Caller, Problem>, app: Data<App>, params: Params, request: HttpRequest) -> Reply {
    let (wanted, all) = (of_workflow(caller?, &params), Slice { start: 0, size: usize::MAX, sort: Vec::new() });
    admit_long_list(&app, &request).await?;
    let hits = app.engine.search_schedules(wanted, None, all).await?;
    Ok(streamed(app, request, String::new(), hits.items, ""))
}

async fn search(caller: Caller, app: Data<App>, params: Params, request: HttpRequest) -> Reply {
    let name_part = params.part("scheduleName").or_else(|| params.part("name"));
    let wanted = Wanted { name_part, either_part: params.part("freeText"), ..of_workflow(caller, &params) };
    let paused = params.flag("paused")?;
    let slice = params.slice(|field| match field {
        "name" | "scheduleName" => Some(ScheduleSort::Name),
        "startWorkflowRequest" | "workflowName" => Some(ScheduleSort::Workflow),
        "createTime" => Some(ScheduleSort::Created),
        "updatedTime" => Some(ScheduleSort::Updated),
        "paused" => Some(ScheduleSort::Paused),
        _ => None,
    })?;
    if slice.size > LARGEST_PAGE {
        admit_long_list(&app, &request).await?;
    }
    let hits = app.engine.search_schedules(wanted, paused, slice).await?;
    Ok(streamed(app, request, format!(r#"{{"totalHits":{},"results":"#, hits.total), hits.items, "}"))
}

pub async fn preview(caller: Result<Caller, Problem>, app: Data<App>, params: Params) -> Reply {
    caller?;
    let missing = || Invalid::new("the cron expression is missing").fix("add one, such as 0 0 9 * * *");
    let cron = params.text("cronExpression").ok_or_else(missing).and_then(Cron::parse);
    let cron = cron.map_err(|error| error.within("cronExpression"))?;
    let (start, end) = (params.bound("scheduleStartTime")?, params.bound("scheduleEndTime")?);
    let after = start.map_or(Time::MIN, Time::just_before).max(app.engine.now());
    let (zone, dst) = (Zone::utc(), Dst { gap: Gap::Skip, repeat: Repeat::Once });
    let times = std::iter::successors(cron.next(after, &zone, dst), |&time| cron.next(time, &zone, dst));
    let limit = params.count("limit")?.unwrap_or(LONGEST_PREVIEW).min(LONGEST_PREVIEW);
    let times = times.take_while(|&time| end.is_none_or(|end| time <= end)).take(limit);
    Ok(HttpResponse::Ok().json(times.map(Time::millis).collect::<Vec<_>>()))
}

fn of_workflow(caller: Caller, params: &Params) -> Wanted {
    let workflows = params.text("workflowName").map(|name| [name.to_owned()].into());
    Wanted { workflows, scope: caller.scope, ..Wanted::default() }
}

pub async fn stored(app: &App, name: &str) -> Result<StoredSchedule, Fault> {
    Ok(app.engine.schedule(name.to_owned()).await?.ok_or_else(|| no_schedule(name))?)
}

async fn admit_long_list(app: &App, request: &HttpRequest) -> Result<(), Problem> {
    let permit = app.admission.long_list().await?;
    request.extensions_mut().insert(permit);
    Ok(())
}

/// The array of these schedules between `head` and `tail`. Lists are unpaged, so it is sent a part at a time.
fn streamed(
    app: Data<App>,
    request: HttpRequest,
    head: String,
    names: Vec<String>,
    tail: &'static str,
) -> HttpResponse {
    let pages = stream::iter(names).chunks(SCHEDULES_PER_READ).then(move |names| {
        let (app, now) = (app.clone(), app.engine.now());
        async move { Ok(app.engine.schedules_named(names).await?.into_iter().map(|stored| (stored, now)).collect()) }
    });
    stream_list(request, JsonList { head, pages, view: |(stored, now)| views::schedule(stored, now), tail })
}

//! Saving, reading, finding and deleting schedules, and the preview of a cron.

use actix_web::HttpResponse;
use actix_web::http::header::ContentType;
use actix_web::web::{Bytes, Data, Path};
use downbeat_core::cron::{Cron, Dst, Gap, Repeat};
use downbeat_core::definition::{ConductorForm, mistaken_keys};
use downbeat_core::zone::Zone;
use downbeat_core::{Invalid, Time};
use downbeat_engine::store::Refusal;
use downbeat_engine::store::ledger::Change;
use downbeat_engine::store::query::{ScheduleSort, Slice, StoredSchedule, Wanted};
use futures::{StreamExt, stream};

use super::error::{Fault, Reply, no_schedule};
use super::params::{self, Body, Params};
use super::{searching, tags, views};
use crate::access::{Admin, Caller};
use crate::app::App;
use crate::problem::Problem;

const SCHEDULES_PER_READ: usize = 500;
const LONGEST_PREVIEW: usize = 5;

pub async fn save(admin: Result<Admin, Problem>, app: Data<App>, body: Body) -> Reply {
    let admin = admin?;
    let form = ConductorForm::parse(params::text(&body)?)?;
    if !admin.scope.is_everything() {
        admin.check(form.name())?;
        let stored = find(&app, form.name()).await?.and_then(|stored| ConductorForm::parse(&stored.json).ok());
        admin.check_definition(&form.clone().saved_over(&stored.unwrap_or_default()).definition()?, &app)?;
    }
    let change = app.engine.upsert(admin.actor(), form).await?.pop();
    let Some(Change { saved: Some(saved), warnings, .. }) = change else {
        unreachable!("an upsert gives its schedule")
    };
    Ok(with_warnings(*saved, &warnings, &app))
}

fn with_warnings(stored: StoredSchedule, warnings: &[Invalid], app: &App) -> HttpResponse {
    let mut shown = views::schedule(stored, app.engine.now());
    if !warnings.is_empty() {
        shown.fields.insert("warnings".into(), warnings.iter().map(Invalid::to_string).collect());
    }
    HttpResponse::Ok().json(shown)
}

/// `search` and `tags` are also routes. Without parameters, a schedule of that name comes first.
pub async fn get(caller: Result<Caller, Problem>, app: Data<App>, name: Path<String>, params: Params) -> Reply {
    let caller = caller?;
    let is_route = matches!(name.as_str(), "search" | "tags");
    if !is_route || (params.is_empty() && caller.scope.covers(&name)) {
        caller.check(&name)?;
        if let Some(stored) = find(&app, &name).await? {
            let warnings = mistaken_keys(&stored.json);
            return Ok(with_warnings(stored, &warnings, &app));
        }
    }
    match name.as_str() {
        "search" => search(caller, app, params).await,
        // Conductor's command line creates a schedule only after its name has given a 404.
        "tags" if !params.is_empty() => {
            let names = tags::names_with(&caller, &app, params.text("tag")).await?;
            Ok(streamed(app, String::new(), names, ""))
        }
        _ => Err(no_schedule(&name).into()),
    }
}

pub async fn delete(admin: Result<Admin, Problem>, app: Data<App>, name: Path<String>) -> Reply {
    let admin = admin?;
    admin.check(&name)?;
    match app.engine.change(move |ledger| ledger.delete(&admin.actor(), &name)).await {
        Ok(()) | Err(Refusal::NotFound(_)) => Ok(HttpResponse::Ok().finish()),
        Err(refusal) => Err(refusal.into()),
    }
}

pub async fn list(caller: Result<Caller, Problem>, app: Data<App>, params: Params) -> Reply {
    let (wanted, all) = (of_workflow(caller?, &params), Slice { start: 0, size: usize::MAX, sort: Vec::new() });
    let hits = searching(&app, move |reader| Ok(reader.search_schedules(&wanted, None, &all)?)).await?;
    Ok(streamed(app, String::new(), hits.items, ""))
}

async fn search(caller: Caller, app: Data<App>, params: Params) -> Reply {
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
    let hits = searching(&app, move |reader| Ok(reader.search_schedules(&wanted, paused, &slice)?)).await?;
    Ok(streamed(app, format!(r#"{{"totalHits":{},"results":"#, hits.total), hits.items, "}"))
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

async fn find(app: &App, name: &str) -> Result<Option<StoredSchedule>, Refusal> {
    let name = name.to_owned();
    app.engine.read(move |reader| Ok(reader.schedule(&name)?)).await
}

pub async fn stored(app: &App, name: &str) -> Result<StoredSchedule, Fault> {
    Ok(find(app, name).await?.ok_or_else(|| no_schedule(name))?)
}

/// The array of these schedules between `head` and `tail`. Lists are unpaged, so it is sent a part at a time.
fn streamed(app: Data<App>, head: String, names: Vec<String>, tail: &str) -> HttpResponse {
    let parts = stream::iter(names).chunks(SCHEDULES_PER_READ).then(move |names| {
        let (engine, now) = (app.engine.clone(), app.engine.now());
        let read = move |reader: &mut downbeat_engine::store::Reader| {
            let mut found = reader.schedules_named(&names)?;
            let place = |stored: &StoredSchedule| {
                names.iter().position(|name| **name == *stored.standing.revision.schedule.name)
            };
            found.sort_by_cached_key(place);
            Ok(found.into_iter().map(|stored| views::schedule(stored, now).to_json()).collect::<Vec<_>>().join(","))
        };
        async move { engine.read(read).await }
    });
    let mut has_items = false;
    let parts = parts.map(move |part| {
        let mut part = part?;
        if !part.is_empty() && std::mem::replace(&mut has_items, true) {
            part.insert(0, ',');
        }
        Ok::<_, Problem>(Bytes::from(part))
    });
    let fixed = |text: String| stream::iter([Ok(Bytes::from(text))]);
    let body = fixed(head + "[").chain(parts).chain(fixed(format!("]{tail}")));
    HttpResponse::Ok().content_type(ContentType::json()).streaming(body)
}

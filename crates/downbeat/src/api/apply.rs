//! Saving definitions, and the calendars among them.

use actix_web::web::{self, Bytes, Data, Json, Path};
use actix_web::{HttpRequest, HttpResponse};
use downbeat_core::definition::{self, Parsed};
use downbeat_core::{Invalid, fields};
use downbeat_engine::{ApplyOptions, Change, ChangeKind};
use futures::{StreamExt, stream};
use serde_json::value::RawValue;

use super::request::{Query, page_of, parse_query, utf8};
use super::views::{Applied, ApplyQuery, CalendarView, ChangeView, List, PageQuery};
use super::{Reply, no_content};
use crate::access::{Admin, Caller};
use crate::admission::{BodyKind, BodyLimit, JsonList, read_body, stream_list};
use crate::app::App;
use crate::offload::offload;
use crate::problem::Problem;

const APPLY_BODY: BodyLimit = BodyLimit { kind: BodyKind::Definitions, bytes: 64 << 20 };
const CHANGES_PER_PAGE: usize = 1000;

/// Save schedules, documents and calendars: all of them, or none
#[utoipa::path(
    post, path = "/api/v1/apply", params(ApplyQuery), responses((status = OK, body = Applied)),
    request_body(
        description = "One definition, a JSON array of them, or a YAML stream",
        content((Value = "application/json"), (String = "application/yaml")),
    ),
)]
pub async fn apply_definitions(
    admin: Admin,
    app: Data<App>,
    request: HttpRequest,
    body: web::Payload,
) -> Result<HttpResponse, Problem> {
    // An empty `?dryRun=` is refused here; to drop it as empty would apply for real.
    let ApplyQuery { dry_run, set, prune } = parse_query(request.query_string())?;
    let options = ApplyOptions { set: set.filter(|set| !set.is_empty()), prune, dry_run, is_serving: false };
    let text = read_body(&request, body.into_inner(), APPLY_BODY).await?;
    // The engine goes on if the client disconnects, so a task keeps the request and its permit until the end.
    let applying = actix_web::rt::spawn(async move {
        let changes = apply(&admin, &app, text, options).await?;
        let (head, pages) = (format!(r#"{{"dryRun":{dry_run},"changes":"#), stream::iter(changes));
        let pages = pages.chunks(CHANGES_PER_PAGE).map(Ok);
        Ok(stream_list(request, JsonList { head, pages, view: ChangeView::from, tail: "}" }))
    });
    applying.await?
}

pub async fn apply(admin: &Admin, app: &Data<App>, text: Bytes, options: ApplyOptions) -> Result<Vec<Change>, Problem> {
    let (caller, app) = (admin.0.clone(), app.clone());
    offload(async move {
        if options.prune && !caller.scope.is_everything() {
            // Parsing twice takes half the memory of a clone.
            let parsed = read(&caller, &app, &text, &options)?;
            let dry_run = ApplyOptions { dry_run: true, ..options.clone() };
            let changes = app.engine.apply(caller.actor(), parsed, dry_run).await?;
            if changes.iter().any(|change| change.kind == ChangeKind::Deleted && !caller.scope.covers(&change.name)) {
                return Err(Problem::forbidden("pruning this set would delete names that the token does not cover"));
            }
        }
        let parsed = read(&caller, &app, &text, &options)?;
        drop(text);
        Ok(app.engine.apply(caller.actor(), parsed, options).await?)
    })
    .await
}

fn read(caller: &Caller, app: &App, text: &[u8], options: &ApplyOptions) -> Result<Parsed, Problem> {
    let parsed = definition::read(utf8(text)?)?;
    check_request(&parsed, options)?;
    parsed.definitions.iter().try_for_each(|definition| caller.check_definition(definition, app))?;
    let calendars = parsed.calendars.iter().map(|calendar| &calendar.name);
    calendars.chain(&options.set).try_for_each(|name| caller.check(name))?;
    Ok(parsed)
}

fn check_request(parsed: &Parsed, options: &ApplyOptions) -> Result<(), Invalid> {
    match &options.set {
        Some(set) => fields::check_name(set).map_err(|invalid| invalid.within("set"))?,
        None if options.prune => return Err(Invalid::new("it needs a set").fix("add set=NAME").within("prune")),
        None => {}
    }
    if options.prune && parsed.definitions.is_empty() && parsed.calendars.is_empty() {
        let invalid = Invalid::new("the body holds no definition, so pruning would delete the whole set");
        return Err(invalid.fix("check the files, or delete the schedules by name"));
    }
    Ok(())
}

/// List the calendars
#[utoipa::path(get, path = "/api/v1/calendars", params(PageQuery), responses((status = OK, body = List<CalendarView>)))]
pub async fn list_calendars(caller: Caller, app: Data<App>, query: Query<PageQuery>) -> Reply<List<CalendarView>> {
    let calendars = app.engine.calendars().await?;
    let views =
        calendars.into_iter().filter(|calendar| caller.scope.covers(&calendar.name)).map(|calendar| CalendarView {
            definition: RawValue::from_string(calendar.json().into()).unwrap_or_default(),
            name: calendar.name,
        });
    page_of(views.collect(), query.0, |calendar| calendar.name.clone()).map(Json)
}

/// Delete a calendar that no schedule excludes
#[utoipa::path(delete, path = "/api/v1/calendars/{name}", params(("name" = String, Path)), responses((status = NO_CONTENT)))]
pub async fn delete_calendar(admin: Admin, app: Data<App>, name: Path<String>) -> Result<HttpResponse, Problem> {
    admin.check(&name)?;
    app.engine.delete_calendar(admin.actor(), name.into_inner()).await?;
    Ok(no_content())
}

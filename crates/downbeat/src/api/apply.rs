//! Saving definitions, and the calendars among them.

use actix_web::web::{self, Data, Json, Path};
use actix_web::{HttpRequest, HttpResponse};
use downbeat_core::definition::{self, Parsed};
use downbeat_core::{Invalid, fields};
use downbeat_engine::ApplyOptions;
use downbeat_engine::store::ledger::{Change, ChangeKind};
use serde_json::value::RawValue;

use super::request::{Query, page_of, parse_query, read_bytes};
use super::views::{Applied, ApplyQuery, CalendarView, List, PageQuery};
use super::{Reply, no_content};
use crate::access::{Admin, Caller};
use crate::app::App;
use crate::problem::Problem;

const MAX_APPLY_BYTES: usize = 64 << 20;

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
) -> Reply<Applied> {
    // An empty `?dryRun=` is refused here; to drop it as empty would apply for real.
    let ApplyQuery { dry_run, set, prune } = parse_query(request.query_string())?;
    let options = ApplyOptions { set: set.filter(|set| !set.is_empty()), prune, dry_run, is_serving: false };
    let bytes = read_bytes(&request, body.into_inner(), MAX_APPLY_BYTES).await?;
    let parsed = web::block(move || {
        let text =
            str::from_utf8(&bytes).map_err(|error| vec![Invalid::new(format!("the body is not UTF-8: {error}"))]);
        definition::read(text?)
    });
    let changes = apply(&admin, &app, parsed.await??, options).await?;
    Ok(Json(Applied { dry_run, changes: changes.into_iter().map(Into::into).collect() }))
}

pub async fn apply(admin: &Admin, app: &App, parsed: Parsed, options: ApplyOptions) -> Result<Vec<Change>, Problem> {
    check_request(&parsed, &options)?;
    check_scope(admin, app, &parsed, &options).await?;
    Ok(app.engine.apply(admin.actor(), parsed, options).await?)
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

async fn check_scope(caller: &Caller, app: &App, parsed: &Parsed, options: &ApplyOptions) -> Result<(), Problem> {
    parsed.definitions.iter().try_for_each(|definition| caller.check_definition(definition, app))?;
    parsed
        .calendars
        .iter()
        .map(|calendar| &calendar.name)
        .chain(&options.set)
        .try_for_each(|name| caller.check(name))?;
    if options.prune && !caller.scope.is_everything() {
        let rehearsal = ApplyOptions { dry_run: true, ..options.clone() };
        let changes = app.engine.apply(caller.actor(), parsed.clone(), rehearsal).await?;
        if changes.iter().any(|change| change.kind == ChangeKind::Deleted && !caller.scope.covers(&change.name)) {
            return Err(Problem::forbidden("pruning this set would delete names that the token does not cover"));
        }
    }
    Ok(())
}

/// List the calendars
#[utoipa::path(get, path = "/api/v1/calendars", params(PageQuery), responses((status = OK, body = List<CalendarView>)))]
pub async fn list_calendars(caller: Caller, app: Data<App>, query: Query<PageQuery>) -> Reply<List<CalendarView>> {
    let calendars = app.engine.read(|reader| Ok(reader.calendars()?)).await?;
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
    app.engine.change(move |ledger| ledger.delete_calendar(&admin.name, &name)).await?;
    Ok(no_content())
}

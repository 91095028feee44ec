//! Taking CloudEvents in, and telling what became of them.

use actix_web::http::StatusCode;
use actix_web::http::header::ALLOW;
use actix_web::web::{self, Bytes, Data, Json, Path};
use actix_web::{HttpRequest, HttpResponse};
use downbeat_core::event::{self, Event};

use super::Reply;
use super::request::{Query, id_cursor, page_size};
use super::views::{Accepted, BySchedule, Correlation, List, SetAsideQuery, SetAsideView, Trace, TraceQuery};
use crate::access::{Admin, Caller, Publisher};
use crate::admission::{BodyKind, BodyLimit, read_body};
use crate::app::App;
use crate::offload::offload_if;
use crate::problem::Problem;

const MAX_BATCH_BYTES: usize = 16 << 20;
/// A smaller body is parsed sooner than it could be handed to another thread.
const PARSED_IN_PLACE: usize = 256 << 10;
/// The same for matching, in events.
const MATCHED_IN_PLACE: usize = 100;

/// Send CloudEvents in binary, structured or batch mode: all of them, or none
#[utoipa::path(
    post, path = "/api/v1/events", params(("access_token" = Option<String>, Query)),
    request_body(content(
        (Object = "application/cloudevents+json",
            example = json!({"specversion": "1.0", "id": "1", "source": "/shop", "type": "order.paid"})),
        (Vec<Object> = "application/cloudevents-batch+json"),
        (Value = "application/json"),
    )),
    responses((status = ACCEPTED, description = "They are durable", body = Accepted)),
)]
pub async fn send_events(
    publisher: Publisher,
    app: Data<App>,
    request: HttpRequest,
    body: web::Payload,
) -> Result<HttpResponse, Problem> {
    let limit = BodyLimit { kind: BodyKind::Data, bytes: MAX_BATCH_BYTES.max(app.max_event_bytes) };
    let body = read_body(&request, body.into_inner(), limit).await?;
    let is_large = body.len() > PARSED_IN_PLACE;
    let events = parse(&request, body, is_large, app.max_event_bytes).await?;
    let accepted = events.len();
    let publishing = offload_if(is_large || accepted > MATCHED_IN_PLACE, async move {
        events.iter().try_for_each(|event| publisher.0.check(event.kind()))?;
        Ok(app.engine.publish(events).await?)
    });
    publishing.await?;
    Ok(HttpResponse::Accepted().json(Accepted { accepted }))
}

async fn parse(request: &HttpRequest, body: Bytes, is_large: bool, max_bytes: usize) -> Result<Vec<Event>, Problem> {
    let read = move |headers: &actix_web::http::header::HeaderMap| {
        event::read_http(headers.iter().map(|(name, value)| (name.as_str(), value.as_bytes())), &body, max_bytes)
    };
    if !is_large {
        return Ok(read(request.headers())?);
    }
    let headers = request.headers().clone();
    Ok(web::block(move || read(&headers)).await??)
}

/// Consent to a CloudEvents webhook
#[utoipa::path(
    options, path = "/api/v1/events", responses((status = OK)),
    params(("WebHook-Request-Origin" = Option<String>, Header), ("access_token" = Option<String>, Query)),
)]
pub async fn webhook_handshake(_: Publisher, app: Data<App>, request: HttpRequest) -> Result<HttpResponse, Problem> {
    let mut response = HttpResponse::Ok();
    if let Some(origin) = request.headers().get("webhook-request-origin") {
        let is_listed = |listed: &String| listed == "*" || listed.as_bytes().eq_ignore_ascii_case(origin.as_bytes());
        if !(app.webhook_origins.is_empty() || app.webhook_origins.iter().any(is_listed)) {
            return Err(Problem::forbidden(format!("{origin:?} is not among --webhook-origins")));
        }
        response.insert_header(("webhook-allowed-origin", origin)).insert_header(("webhook-allowed-rate", "*"));
    }
    Ok(response.insert_header((ALLOW, "POST, OPTIONS")).finish())
}

/// Tell what became of an event
#[utoipa::path(get, path = "/api/v1/events/{id}", params(("id" = String, Path), TraceQuery), responses((status = OK, body = Trace)))]
pub async fn trace_event(caller: Caller, app: Data<App>, id: Path<String>, query: Query<TraceQuery>) -> Reply<Trace> {
    let id = id.into_inner();
    let (outcomes, aside) = app.engine.trace(id.clone(), query.0.source, &caller.scope).await?;
    if outcomes.is_empty() && aside.is_empty() {
        let detail = format!(
            "there is no record of the event {id:?}: it never arrived, it matched no schedule (only a sample of those \
             is kept), or it is older than the duplicate window"
        );
        return Err(Problem::new(StatusCode::NOT_FOUND, detail));
    }
    let outcomes = outcomes.into_iter().map(Into::into).collect();
    Ok(Json(Trace { id, outcomes, set_aside: aside.into_iter().map(Into::into).collect() }))
}

/// List the waiting events and what each waits for, oldest first
#[utoipa::path(get, path = "/api/v1/correlations", params(BySchedule), responses((status = OK, body = List<Correlation>)))]
pub async fn list_correlations(caller: Caller, app: Data<App>, query: Query<BySchedule>) -> Reply<List<Correlation>> {
    let BySchedule { schedule, limit, cursor } = query.0;
    schedule.iter().try_for_each(|name| caller.check(name))?;
    let (after, limit) = (id_cursor(cursor.as_deref())?, page_size(limit)?);
    let page = app.engine.waiting_events(schedule, caller.scope, after, limit);
    Ok(Json(List::of(page.await?, Into::into)))
}

/// List the events that started nothing, newest first
#[utoipa::path(get, path = "/api/v1/set-aside", params(SetAsideQuery), responses((status = OK, body = List<SetAsideView>)))]
pub async fn list_set_aside(caller: Caller, app: Data<App>, query: Query<SetAsideQuery>) -> Reply<List<SetAsideView>> {
    let SetAsideQuery { kind, limit, cursor } = query.0;
    let (before, limit) = (id_cursor(cursor.as_deref())?, page_size(limit)?);
    let page = app.engine.set_aside_events(kind, caller.scope, before, limit);
    Ok(Json(List::of(page.await?, Into::into)))
}

/// Take a set-aside event in again, once
#[utoipa::path(
    post, path = "/api/v1/set-aside/{id}/replay", params(("id" = String, Path)),
    request_body(description = "A corrected event", content((Option<Object> = "application/cloudevents+json"))),
    responses((status = ACCEPTED, body = Accepted)),
)]
pub async fn replay_event(
    admin: Admin,
    app: Data<App>,
    id: Path<String>,
    request: HttpRequest,
    body: web::Payload,
) -> Result<HttpResponse, Problem> {
    let limit = BodyLimit { kind: BodyKind::Data, bytes: app.max_event_bytes };
    let body = read_body(&request, body.into_inner(), limit).await?;
    let corrected = (!body.is_empty()).then(|| Event::from_json(&body)).transpose()?;
    corrected.iter().try_for_each(|event| admin.check(event.kind()))?;
    let absent = || Problem::new(StatusCode::NOT_FOUND, format!("there is no set-aside event {:?}", *id));
    let record = app.engine.set_aside_event(id.parse().map_err(|_| absent())?, &admin.scope).await?;
    app.engine.replay_event(admin.actor(), record.ok_or_else(absent)?.id, corrected).await?;
    Ok(HttpResponse::Accepted().json(Accepted { accepted: 1 }))
}

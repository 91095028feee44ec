//! What surrounds every reply of the console: its security headers, and a page in place of a JSON error.

use actix_web::body::BoxBody;
use actix_web::dev::{ServiceRequest, ServiceResponse};
use actix_web::http::header::{self, HeaderName, HeaderValue};
use actix_web::http::{Method, StatusCode};
use actix_web::middleware::Next;
use actix_web::{Error, HttpRequest};
use askama::Template;

use super::page::{Page, Reply, go_to, link, show_as};
use super::words;

const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
    form-action 'self'; base-uri 'none'; frame-ancestors 'none'";
const HEADERS: [(HeaderName, &str); 4] = [
    (header::CONTENT_SECURITY_POLICY, POLICY),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (header::REFERRER_POLICY, "same-origin"),
    (header::CACHE_CONTROL, "no-store"),
];

#[derive(Template)]
#[template(path = "problem.html")]
struct ProblemPage<'a> {
    page: Page,
    title: &'a str,
    detail: String,
    back: String,
}

pub async fn frame(request: ServiceRequest, next: Next<BoxBody>) -> Result<ServiceResponse, Error> {
    let mut reply = next.call(request).await?;
    if let Some(error) = reply.response().error() {
        let mut page = explain(reply.request(), reply.status(), error)?;
        if let Some(seconds) = reply.headers().get(header::RETRY_AFTER) {
            page.headers_mut().insert(header::RETRY_AFTER, seconds.clone());
        }
        reply = reply.into_response(page);
    }
    for (name, value) in HEADERS {
        if !reply.headers().contains_key(&name) {
            reply.headers_mut().insert(name, HeaderValue::from_static(value));
        }
    }
    Ok(reply)
}

fn explain(request: &HttpRequest, status: StatusCode, error: &Error) -> Reply {
    // An action's path is that of its page and one more segment.
    let is_action = request.method() != Method::GET;
    let back = request.path().rsplit_once('/').filter(|(page, _)| is_action && page.matches('/').count() == 2);
    let back = back.map_or("/", |(page, _)| page).to_owned();
    if status == StatusCode::UNAUTHORIZED {
        let here = request.uri().path_and_query().filter(|_| !is_action);
        return go_to(link("/login", [("next", here.map_or(&*back, |here| here.as_str()))]));
    }
    let title = match status {
        StatusCode::NOT_FOUND => "Not found",
        StatusCode::FORBIDDEN => "Not allowed",
        _ if is_action && status.is_client_error() => "Nothing was changed",
        _ => "That did not work",
    };
    show_as(status, &ProblemPage { page: Page::of(request), title, detail: words::sentence(error), back })
}

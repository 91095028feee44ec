//! Signing in with a token, and out again.

use actix_web::cookie::Cookie;
use actix_web::http::StatusCode;
use actix_web::{HttpRequest, web};
use askama::Template;
use serde::Deserialize;

use super::form::Form;
use super::page::{Page, Reply, go_to, show, show_as};
use crate::access::{log_out, refuse_cross_site};
use crate::app::App;
use crate::problem::Problem;

#[derive(Template)]
#[template(path = "login.html")]
struct LoginPage<'a> {
    page: &'a Page,
    next: &'a str,
    problem: Option<&'a str>,
}

#[derive(Deserialize)]
pub struct Login {
    token: String,
    #[serde(default)]
    next: String,
}

pub async fn get(app: web::Data<App>, page: Page) -> Reply {
    let next = own_path(page.asked("next"));
    if page.is_admitted || app.access.is_open() {
        go_to(next)
    } else {
        show(&LoginPage { page: &page, next, problem: None })
    }
}

pub async fn sign_in(app: web::Data<App>, request: HttpRequest, page: Page, Form(form): Form<Login>) -> Reply {
    refuse_cross_site(&request)?;
    let next = own_path(&form.next);
    let problem = match app.access.log_in(&request, &form.token) {
        Some(cookie) => return go_with(&cookie, next),
        None if app.access.caller_for(&request, &form.token).is_some() => "That token may only send events.",
        None => "That is not a token that this server accepts.",
    };
    show_as(StatusCode::FORBIDDEN, &LoginPage { page: &page, next, problem: Some(problem) })
}

pub async fn sign_out(request: HttpRequest) -> Reply {
    refuse_cross_site(&request)?;
    go_with(&log_out(&request).await?, "/login")
}

fn go_with(cookie: &Cookie, path: &str) -> Reply {
    let mut reply = go_to(path)?;
    reply.add_cookie(cookie).map_err(|error| Problem::new(StatusCode::INTERNAL_SERVER_ERROR, error.to_string()))?;
    Ok(reply)
}

/// A page of the console. Browsers read `//host` and `/\host` as other sites, even with tabs between.
fn own_path(next: &str) -> &str {
    let is_plain = next.bytes().all(|byte| byte.is_ascii_graphic() && byte != b'\\');
    if is_plain && next.starts_with('/') && !next.starts_with("//") && !next.starts_with("/api/") { next } else { "/" }
}

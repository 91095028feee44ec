//! What every page knows: who is looking, when, and what the address asks for.

use std::collections::BTreeMap;
use std::future::{Ready, ready};
use std::str::FromStr;

use actix_web::dev::Payload;
use actix_web::http::StatusCode;
use actix_web::http::header::{ContentType, LOCATION};
use actix_web::{FromRequest, HttpRequest, HttpResponse};
use askama::Template;
use downbeat_core::Invalid;
use url::form_urlencoded;

use super::times::Clock;
use crate::access::{Caller, Role, app_of};
use crate::problem::Problem;

pub type Reply = Result<HttpResponse, Problem>;

/// Each with the paths that belong to it. The first is where its link leads.
const SECTIONS: [(&str, &[&str]); 5] = [
    ("Overview", &["/"]),
    ("Schedules", &["/schedules", "/editor"]),
    ("Runs", &["/runs"]),
    ("Events", &["/events"]),
    ("Nodes", &["/nodes"]),
];
/// The parameters that say where in a list a page starts.
const CURSORS: [&str; 2] = ["cursor", "before"];

/// It decides only what is shown. What is allowed is decided by each handler's `Caller` or `Admin`.
#[derive(Clone)]
pub struct Page {
    pub clock: Clock,
    pub is_admitted: bool,
    pub may_change: bool,
    /// Their scope is everything, so they may see what concerns the nodes.
    pub sees_all: bool,
    pub signed_in_as: Option<String>,
    path: String,
    query: BTreeMap<String, String>,
}

impl Page {
    pub fn of(request: &HttpRequest) -> Page {
        let app = app_of(request);
        let caller = Caller::extract(request).into_inner().ok();
        Page {
            clock: Clock(app.engine.now()),
            is_admitted: caller.is_some(),
            may_change: caller.as_ref().is_some_and(|caller| caller.role == Role::Admin),
            sees_all: caller.as_ref().is_some_and(|caller| caller.scope.is_everything()),
            signed_in_as: caller.filter(|_| !app.access.is_open()).map(|caller| caller.actor()),
            path: request.path().to_owned(),
            query: form_urlencoded::parse(request.query_string().as_bytes()).into_owned().collect(),
        }
    }

    /// Label, path, and whether this page is in it.
    pub fn sections(&self) -> impl Iterator<Item = (&str, &str, bool)> {
        let here = self.path.split('/').nth(1);
        let is_here = move |path: &&str| path.strip_prefix('/') == here;
        SECTIONS.into_iter().map(move |(label, paths)| (label, paths[0], paths.iter().any(is_here)))
    }

    /// A parameter of the address. Forms send their blank fields, so empty is the same as absent.
    pub fn asked(&self, name: &str) -> &str {
        self.query.get(name).map_or("", String::as_str)
    }

    pub fn is_asked(&self, name: &str, value: impl AsRef<str>) -> bool {
        self.asked(name) == value.as_ref()
    }

    pub fn given(&self, name: &str) -> Option<String> {
        self.query.get(name).filter(|value| !value.is_empty()).cloned()
    }

    pub fn parsed<T: FromStr>(&self, name: &str) -> Result<Option<T>, Invalid> {
        let parse = |text: String| text.parse().map_err(|_| Invalid::new(format!("{text:?} is not a {name}")));
        self.given(name).map(parse).transpose()
    }

    /// This address with one parameter changed, and its lists back at their start.
    pub fn link_with(&self, name: &str, value: impl AsRef<str>) -> String {
        let others = self.query.iter().map(|(name, value)| (&**name, &**value));
        let others = others.filter(|(other, _)| *other != name && !CURSORS.contains(other));
        link(&self.path, others.chain([(name, value.as_ref())]))
    }
}

impl FromRequest for Page {
    type Error = Problem;
    type Future = Ready<Result<Page, Problem>>;

    fn from_request(request: &HttpRequest, _: &mut Payload) -> Self::Future {
        ready(Ok(Page::of(request)))
    }
}

pub fn link<'a>(path: &str, query: impl IntoIterator<Item = (&'a str, &'a str)>) -> String {
    let given = query.into_iter().filter(|(_, value)| !value.is_empty());
    let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(given).finish();
    if query.is_empty() { path.to_owned() } else { format!("{path}?{query}") }
}

pub fn schedule_path(name: &str) -> String {
    let Ok(name) = askama::filters::urlencode_strict(name);
    format!("/schedules/{}", name.0)
}

pub fn show(template: &impl Template) -> Reply {
    show_as(StatusCode::OK, template)
}

pub fn show_as(status: StatusCode, template: &impl Template) -> Reply {
    let html = template.render().map_err(|error| Problem::new(StatusCode::INTERNAL_SERVER_ERROR, error.to_string()))?;
    Ok(HttpResponse::build(status).content_type(ContentType::html()).body(html))
}

pub fn go_to(path: impl AsRef<str>) -> Reply {
    Ok(HttpResponse::SeeOther().insert_header((LOCATION, path.as_ref())).finish())
}

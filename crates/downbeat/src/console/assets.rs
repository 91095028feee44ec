//! The style sheets, scripts and icon, built into the binary.

use actix_web::http::StatusCode;
use actix_web::http::header::{CACHE_CONTROL, ETAG, IF_NONE_MATCH};
use actix_web::{HttpRequest, HttpResponse, web};

use super::page::Reply;
use crate::problem::Problem;

macro_rules! embedded {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("assets/", $name)))),*] };
}

const ASSETS: &[(&str, &str)] =
    &embedded!["base.css", "parts.css", "console.js", "editor.js", "keys.js", "live.js", "times.js", "icon.svg"];

/// Open to anyone, as the login page needs them. Browsers check their copy each time, so an upgrade shows at once.
pub async fn get(request: HttpRequest, name: web::Path<String>) -> Reply {
    let found = ASSETS.iter().find(|(known, _)| *known == name.as_str());
    let &(name, text) = found.ok_or_else(|| Problem::new(StatusCode::NOT_FOUND, "there is no such file"))?;
    let kind = match name.rsplit_once('.') {
        Some((_, "css")) => "text/css; charset=utf-8",
        Some((_, "js")) => "text/javascript; charset=utf-8",
        _ => "image/svg+xml",
    };
    let tag = format!("\"{}\"", blake3::hash(text.as_bytes()));
    let is_held = request.headers().get(IF_NONE_MATCH).is_some_and(|held| *held == tag);
    let mut reply = HttpResponse::build(if is_held { StatusCode::NOT_MODIFIED } else { StatusCode::OK });
    reply.insert_header((ETAG, tag)).insert_header((CACHE_CONTROL, "no-cache"));
    Ok(if is_held { reply.finish() } else { reply.content_type(kind).body(text) })
}

//! Keeps other sites' pages from using a visitor's browser against this server.

use actix_web::HttpRequest;
use actix_web::http::Method;
use url::{Host, Url};

use crate::problem::Problem;

fn header<'a>(request: &'a HttpRequest, name: &str) -> Option<&'a str> {
    request.headers().get(name).map(|value| value.to_str().unwrap_or("null"))
}

pub fn refuse_cross_site(request: &HttpRequest) -> Result<(), Problem> {
    let is_own = match (header(request, "sec-fetch-site"), header(request, "origin")) {
        (Some(site), _) => matches!(site, "same-origin" | "none"),
        (None, Some(origin)) => match origin.split_once("://") {
            Some((_, authority)) => header(request, "host").is_some_and(|host| host.eq_ignore_ascii_case(authority)),
            // Webhook senders put a bare name here, which no browser does.
            None => origin != "null",
        },
        (None, None) => true,
    };
    if is_own { Ok(()) } else { Err(Problem::forbidden("requests from another site's page are refused")) }
}

/// A link in an alert or a chat may open the console.
pub fn follows_link_to_page(request: &HttpRequest) -> bool {
    request.method() == Method::GET
        && header(request, "sec-fetch-dest") == Some("document")
        && !request.match_info().as_str().starts_with("/api/")
}

/// A site can point its own name at loopback, and is then its own origin.
pub fn refuse_foreign_host(request: &HttpRequest, public_url: &Url) -> Result<(), Problem> {
    // HTTP/2 carries the name in the URI.
    let Some(authority) = header(request, "host").or(request.uri().host()) else { return Ok(()) };
    let name = authority.rsplit_once(':').filter(|(_, port)| !port.contains(']')).map_or(authority, |(name, _)| name);
    if Host::parse(name).is_ok_and(|host| is_loopback(&host))
        || public_url.host_str().is_some_and(|public| public.eq_ignore_ascii_case(name))
    {
        return Ok(());
    }
    Err(Problem::forbidden(format!(
        "without a token this server answers only as localhost, not as {name:?}; use that name, or set DOWNBEAT_ADMIN_TOKEN"
    )))
}

pub fn is_loopback(host: &Host<impl AsRef<str>>) -> bool {
    match host {
        Host::Ipv4(address) => address.is_loopback(),
        Host::Ipv6(address) => address.is_loopback(),
        Host::Domain(domain) => domain.as_ref() == "localhost",
    }
}

//! Reading queries and bodies, with errors that name the field.

use std::future::{Ready, ready};

use actix_web::dev::Payload;
use actix_web::web::Bytes;
use actix_web::{FromRequest, HttpMessage, HttpRequest};
use downbeat_core::Invalid;
use futures::future::LocalBoxFuture;
use serde::de::DeserializeOwned;

use super::views::{List, PageQuery};
use crate::admission::{BodyKind, BodyLimit, read_body};
use crate::problem::Problem;

pub const JSON_BODY: BodyLimit = BodyLimit { kind: BodyKind::Data, bytes: 1 << 20 };
const DEFAULT_PAGE: usize = 100;
pub const LARGEST_PAGE: usize = 1000;

/// A query in which a parameter that is left empty counts as left out.
pub struct Query<T>(pub T);

impl<T: DeserializeOwned> FromRequest for Query<T> {
    type Error = Problem;
    type Future = Ready<Result<Query<T>, Problem>>;

    fn from_request(request: &HttpRequest, _: &mut Payload) -> Self::Future {
        let is_filled = |pair: &&str| pair.split_once('=').is_some_and(|(_, value)| !value.is_empty());
        let filled: Vec<&str> = request.query_string().split('&').filter(is_filled).collect();
        ready(parse_query(&filled.join("&")).map(Query))
    }
}

pub fn parse_query<T: DeserializeOwned>(query: &str) -> Result<T, Problem> {
    deserialize(serde_urlencoded::Deserializer::new(url::form_urlencoded::parse(query.as_bytes())))
}

/// A body that was read to check its fields, and is left with the request for [`Body`].
pub struct CheckedBody(pub Bytes);

/// JSON under any content type, so that `curl -d` works. No body at all is an empty object.
pub struct Body<T>(pub T);

impl<T: DeserializeOwned> FromRequest for Body<T> {
    type Error = Problem;
    type Future = LocalBoxFuture<'static, Result<Body<T>, Problem>>;

    fn from_request(request: &HttpRequest, payload: &mut Payload) -> Self::Future {
        let (request, payload) = (request.clone(), payload.take());
        Box::pin(async move {
            let checked = request.extensions_mut().remove();
            let bytes = match checked {
                Some(CheckedBody(bytes)) => bytes,
                None => read_body(&request, payload, JSON_BODY).await?,
            };
            let mut reader = serde_json::Deserializer::from_slice(json_object(&bytes)?);
            let body = deserialize(&mut reader)?;
            reader.end().map_err(|error| Invalid::new(error.to_string()))?;
            Ok(Body(body))
        })
    }
}

pub fn utf8(body: &[u8]) -> Result<&str, Invalid> {
    str::from_utf8(body).map_err(|error| Invalid::new(format!("the body is not UTF-8: {error}")))
}

pub fn json_object(body: &[u8]) -> Result<&[u8], Invalid> {
    match body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body).trim_ascii() {
        [] => Ok(b"{}"),
        json @ [b'{', ..] => Ok(json),
        _ => Err(Invalid::new("the body must be a JSON object")),
    }
}

fn deserialize<'de, T: DeserializeOwned>(from: impl serde::Deserializer<'de>) -> Result<T, Problem> {
    serde_path_to_error::deserialize(from).map_err(|error| {
        let invalid = Invalid::new(error.inner().to_string());
        if error.path().iter().next().is_some() { invalid.within(error.path()) } else { invalid }.into()
    })
}

pub fn page_size(limit: Option<usize>) -> Result<usize, Problem> {
    match limit.unwrap_or(DEFAULT_PAGE) {
        0 => Err(Invalid::new("it must be at least 1").within("limit").into()),
        limit => Ok(limit.min(LARGEST_PAGE)),
    }
}

/// One page of `items`, in order of `key`.
pub fn page_of<T>(mut items: Vec<T>, query: PageQuery, key: impl Fn(&T) -> String) -> Result<List<T>, Problem> {
    let limit = if query.limit.is_some() { page_size(query.limit)? } else { usize::MAX };
    items.retain(|item| Some(key(item)) > query.cursor);
    items.sort_by_cached_key(&key);
    let next = (items.len() > limit).then(|| key(&items[limit - 1]));
    items.truncate(limit);
    Ok(List { items, next })
}

pub fn id_cursor(cursor: Option<&str>) -> Result<Option<i64>, Problem> {
    let invalid = || Invalid::new("this is not a cursor").fix("pass the `next` of the page before").within("cursor");
    Ok(cursor.map(|cursor| cursor.parse().map_err(|_| invalid())).transpose()?)
}

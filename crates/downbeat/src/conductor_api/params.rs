//! Query parameters and bodies, as Conductor's clients send them: a blank parameter is an unset one.

use std::future::{Ready, ready};

use actix_web::dev::Payload;
use actix_web::web::Bytes;
use actix_web::{FromRequest, HttpRequest};
use downbeat_core::{Invalid, Time, fields};
use downbeat_engine::Slice;
use futures::future::LocalBoxFuture;
use serde::de::DeserializeOwned;

use crate::access::Admin;
use crate::admission::{BodyKind, BodyLimit, SMALL_BODY, read_body};
use crate::api::request::utf8;
use crate::offload::offload_if;
use crate::problem::Problem;

const DEFAULT_SIZE: usize = 100;
const BODY: BodyLimit = BodyLimit { kind: BodyKind::Definitions, bytes: 8 << 20 };

/// A body, or why it could not be read, so that the error can take Conductor's shape.
pub type Body = Result<Received, Problem>;

pub struct Received(Bytes);

impl FromRequest for Received {
    type Error = Problem;
    type Future = LocalBoxFuture<'static, Body>;

    fn from_request(request: &HttpRequest, payload: &mut Payload) -> Self::Future {
        let (request, payload) = (request.clone(), payload.take());
        Box::pin(async move {
            // Only admins send bodies here, and nobody else may use up the budget for them.
            Admin::extract(&request).await?;
            Ok(Received(read_body(&request, payload, BODY).await?))
        })
    }
}

impl Received {
    pub fn is_large(&self) -> bool {
        self.0.len() > SMALL_BODY
    }

    pub fn text(&self) -> Result<&str, Invalid> {
        utf8(&self.0)
    }

    pub async fn json<T: DeserializeOwned + Send + 'static>(self, example: &'static str) -> Result<T, Problem> {
        let refusal = move |error| {
            Invalid::new(format!("the body cannot be read: {error}")).fix(format!("send JSON such as {example}"))
        };
        offload_if(self.is_large(), async move { Ok(serde_json::from_str(self.text()?).map_err(refusal)?) }).await
    }
}

pub struct Params(Vec<(String, String)>);

impl FromRequest for Params {
    type Error = Problem;
    type Future = Ready<Result<Params, Problem>>;

    fn from_request(request: &HttpRequest, _: &mut Payload) -> Self::Future {
        ready(Ok(Params(url::form_urlencoded::parse(request.query_string().as_bytes()).into_owned().collect())))
    }
}

impl Params {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn text(&self, name: &str) -> Option<&str> {
        self.0.iter().find(|(key, value)| key == name && !value.trim().is_empty()).map(|(_, value)| &**value)
    }

    /// Text to look for, in lower case, without the wildcards or quotes around it.
    pub fn part(&self, name: &str) -> Option<String> {
        let part = self.text(name)?.trim().trim_matches(['*', '"']);
        (!part.is_empty()).then(|| part.to_lowercase())
    }

    pub fn flag(&self, name: &str) -> Result<Option<bool>, Invalid> {
        self.text(name).map(|text| fields::boolean(&text.into()).map_err(|error| error.within(name))).transpose()
    }

    pub fn count(&self, name: &str) -> Result<Option<usize>, Invalid> {
        self.text(name)
            .map(|text| fields::integer(&text.into(), 0..=usize::MAX).map_err(|error| error.within(name)))
            .transpose()
    }

    /// In milliseconds, where 0 is no bound.
    pub fn bound(&self, name: &str) -> Result<Option<Time>, Invalid> {
        Ok(self.count(name)?.filter(|&millis| millis > 0).map(|millis| Time::from_millis(millis as i64)))
    }

    /// `sort` is a list of `field[:ASC|DESC]`, of which `field_named` leaves out those that it does not know.
    pub fn slice<Field>(&self, field_named: impl Fn(&str) -> Option<Field>) -> Result<Slice<Field>, Invalid> {
        let keys = self.text("sort").unwrap_or_default().split([',', '|']).filter_map(|key| {
            let (name, direction) = key.split_once(':').unwrap_or((key, ""));
            Some((field_named(name.trim())?, !direction.trim().eq_ignore_ascii_case("asc")))
        });
        let (start, size) = (self.count("start")?.unwrap_or(0), self.count("size")?.unwrap_or(DEFAULT_SIZE));
        Ok(Slice { start, size, sort: keys.take(8).collect() })
    }
}

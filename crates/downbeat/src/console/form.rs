//! A submitted form, read within the limits on all requests.

use actix_web::dev::Payload;
use actix_web::{Error, FromRequest, HttpRequest, web};
use futures::future::LocalBoxFuture;
use serde::de::DeserializeOwned;

use crate::admission::{BodyKind, BodyLimit, read_body};

/// Only the editor's is larger than the default, and it holds definitions.
pub struct Form<T, const LIMIT: usize = { 32 << 10 }>(pub T);

impl<T: DeserializeOwned + 'static, const LIMIT: usize> FromRequest for Form<T, LIMIT> {
    type Error = Error;
    type Future = LocalBoxFuture<'static, Result<Self, Error>>;

    fn from_request(request: &HttpRequest, payload: &mut Payload) -> Self::Future {
        let (request, payload) = (request.clone(), payload.take());
        Box::pin(async move {
            let bytes = read_body(&request, payload, BodyLimit { kind: BodyKind::Definitions, bytes: LIMIT }).await?;
            Ok(Form(web::UrlEncoded::new(&request, &mut bytes.into()).limit(LIMIT).await?))
        })
    }
}

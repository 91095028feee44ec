//! The API's contracts: its OpenAPI document, and the JSON Schema of definitions.

use std::sync::LazyLock;

use actix_web::HttpResponse;
use actix_web::http::Method;
use serde_json::{Value, json};
use utoipa::OpenApi;

use super::Operations;
use crate::access::Caller;
use crate::problem::{self, Problem};

/// Types that no successful reply holds.
#[derive(OpenApi)]
#[openapi(components(schemas(Problem)))]
struct Errors;

static DOCUMENT: LazyLock<Value> = LazyLock::new(|| {
    let mut document = json!(Operations::openapi().merge_from(Errors::openapi()));
    document["info"]["title"] = "Downbeat".into();
    document["components"]["securitySchemes"] = json!({ "token": { "type": "http", "scheme": "bearer" } });
    document["security"] = json!([{ "token": [] }]);
    let paths = document["paths"].as_object_mut().into_iter().flat_map(|paths| paths.values_mut());
    for operation in paths.filter_map(Value::as_object_mut).flat_map(|methods| methods.values_mut()) {
        operation["responses"]["default"] = json!({
            "description": "Why the request was refused",
            "content": { problem::CONTENT_TYPE: { "schema": { "$ref": "#/components/schemas/Problem" } } },
        });
    }
    document
});

pub fn members(value: &Value) -> impl Iterator<Item = (&String, &Value)> {
    value.as_object().into_iter().flatten()
}

/// What a `$ref` points at, or else the schema itself.
pub fn resolve(schema: &'static Value) -> &'static Value {
    schema["$ref"].as_str().and_then(|pointer| DOCUMENT.pointer(&pointer[1..])).unwrap_or(schema)
}

/// The path, method and operation that the handler of this name declares.
pub fn operation_of(handler: &str) -> (&'static str, Method, &'static Value) {
    let place = members(&DOCUMENT["paths"]).find_map(|(path, methods)| {
        let (method, operation) = members(methods).find(|(_, operation)| operation["operationId"] == handler)?;
        Some((path.as_str(), method.to_uppercase().parse().ok()?, operation))
    });
    place.expect("the document is made from the same list of handlers")
}

/// This document
#[utoipa::path(get, path = "/api/v1/openapi.json", responses((status = OK, body = Object)))]
pub async fn openapi_document(_: Caller) -> HttpResponse {
    HttpResponse::Ok().json(&*DOCUMENT)
}

/// A JSON Schema of definitions, for editors
#[utoipa::path(get, path = "/api/v1/schema.json", responses((status = OK, body = Object)))]
pub async fn definition_schema(_: Caller) -> HttpResponse {
    HttpResponse::Ok().content_type("application/json").body(downbeat_core::definition::SCHEMA)
}

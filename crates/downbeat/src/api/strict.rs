//! Refuses the query parameters and body fields that an operation does not declare in the OpenAPI document.

use std::collections::BTreeMap;
use std::rc::Rc;

use actix_web::body::BoxBody;
use actix_web::dev::ServiceRequest;
use actix_web::middleware::{Next, from_fn};
use actix_web::{HttpMessage, Route};
use downbeat_core::Invalid;
use downbeat_core::fields::{MAX_MESSAGES, quoted};
use serde_json::Value;
use serde_json::value::RawValue;
use url::form_urlencoded;

use super::openapi::{members, resolve};
use super::request::{CheckedBody, JSON_BODY, json_object};
use crate::access::authenticate;
use crate::admission::read_body;
use crate::problem::Problem;

struct Declared {
    parameters: Vec<&'static str>,
    /// Nothing for a body that has rules of its own, as definitions and CloudEvents do.
    body: Option<Shape>,
}

/// The fields of an object, or of each object in a list. A field without a shape may hold anything.
#[derive(Default)]
struct Shape(BTreeMap<&'static str, Option<Shape>>);

pub fn guard(route: Route, operation: &'static Value) -> Route {
    let declared = Rc::new(Declared::by(operation));
    route.wrap(from_fn(move |mut request: ServiceRequest, next: Next<BoxBody>| {
        let declared = declared.clone();
        async move {
            let Err(problem) = declared.check(&mut request).await else { return next.call(request).await };
            // A missing token is reported first, except on a route that also takes its token in the query.
            let finds_own_token = declared.parameters.iter().any(|name| name.ends_with("token"));
            let stranger = if finds_own_token { None } else { authenticate(request.request()).err() };
            Ok(request.error_response(stranger.unwrap_or(problem)))
        }
    }))
}

impl Declared {
    fn by(operation: &'static Value) -> Declared {
        let parameters = operation["parameters"].as_array().into_iter().flatten();
        let in_query = parameters.filter(|parameter| parameter["in"] == "query");
        let body = match operation.get("requestBody") {
            Some(body) => Shape::of(&body["content"]["application/json"]["schema"]),
            None => Some(Shape::default()),
        };
        Declared { parameters: in_query.filter_map(|parameter| parameter["name"].as_str()).collect(), body }
    }

    async fn check(&self, request: &mut ServiceRequest) -> Result<(), Problem> {
        let pairs = request.query_string().split('&');
        let mut faults: Vec<Invalid> = pairs.filter_map(|pair| self.fault_in(pair)).take(MAX_MESSAGES).collect();
        if let Some(shape) = &self.body {
            let payload = request.take_payload();
            let bytes = read_body(request.request(), payload, JSON_BODY).await?;
            let unreadable = |error| Invalid::new(format!("the body is not JSON: {error}"));
            match json_object(&bytes).and_then(|json| serde_json::from_slice(json).map_err(unreadable)) {
                Ok(json) => faults.extend(shape.faults_in(json)),
                Err(invalid) if shape.0.is_empty() => faults.push(invalid.fix("this route takes no body")),
                // The handler reads the body too, and knows what else to say.
                Err(_) => {}
            }
            request.extensions_mut().insert(CheckedBody(bytes));
        }
        if faults.is_empty() { Ok(()) } else { Err(faults.into()) }
    }

    fn fault_in(&self, pair: &str) -> Option<Invalid> {
        let (name, _) = form_urlencoded::parse(pair.as_bytes()).next()?;
        if !self.parameters.contains(&&*name) {
            return Some(unknown("parameter", &name, &self.parameters));
        }
        let valueless = || Invalid::new("it has no value").fix(format!("write {name}=VALUE, such as true for a flag"));
        (!pair.contains('=')).then(|| valueless().within(&name))
    }
}

impl Shape {
    fn of(schema: &'static Value) -> Option<Shape> {
        let schema = resolve(schema);
        let choices = ["oneOf", "anyOf", "allOf"].into_iter().filter_map(|key| schema[key].as_array()).flatten();
        let inner = choices.chain(schema.get("items")).filter_map(Shape::of).flat_map(|shape| shape.0);
        let own = members(&schema["properties"]).map(|(name, field)| (name.as_str(), Shape::of(field)));
        Some(Shape(own.chain(inner).collect())).filter(|shape| !shape.0.is_empty())
    }

    /// A value of the wrong type is left for the handler to refuse.
    fn faults_in(&self, json: &RawValue) -> Vec<Invalid> {
        let items: Vec<&RawValue> = serde_json::from_str(json.get()).unwrap_or_else(|_| vec![json]);
        let objects = items.into_iter().filter_map(|item| serde_json::from_str(item.get()).ok());
        let faults = objects.flat_map(BTreeMap::<String, &RawValue>::into_iter).flat_map(|(name, value)| {
            match self.0.get(&*name) {
                None => vec![unknown("field", &name, &Vec::from_iter(self.0.keys().copied()))],
                Some(None) => Vec::new(),
                Some(Some(inner)) => inner.faults_in(value).into_iter().map(|fault| fault.within(&name)).collect(),
            }
        });
        faults.take(MAX_MESSAGES).collect()
    }
}

fn unknown(what: &str, name: &str, known: &[&str]) -> Invalid {
    let invalid = match known {
        [] => Invalid::new(format!("unknown {what} {}", quoted(name))).fix(format!("this route takes no {what}s")),
        _ => Invalid::unknown(what, name, known),
    };
    invalid.within(name)
}

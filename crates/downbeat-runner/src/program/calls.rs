//! Reads the arguments of HTTP and OpenAPI calls, and how they authenticate.

use downbeat_core::Invalid;
use downbeat_core::expr::Expr;
use downbeat_core::fields::{self, Fields, Report};
use serde_json::Value;

use super::reader::{Reader, named, needed};
use super::{Call, CallOutput, Operation};
use crate::call::{check_method, check_oauth2};
use crate::template::{Template, check_url};

const OUTPUTS: [(&str, CallOutput); 3] =
    [("content", CallOutput::Content), ("raw", CallOutput::Raw), ("response", CallOutput::Response)];
const OAUTH2: [&str; 8] = ["authority", "grant", "client", "endpoints", "request", "scopes", "audiences", "issuers"];

/// A URI, and how to authenticate there.
type Endpoint = (Template, Option<Template>);

fn call(with: Fields, request: Template, authentication: Option<Template>, report: &mut Report) -> Call {
    let output = with.optional("output", report, |value| fields::choice("output", fields::text(value)?, &OUTPUTS));
    let accepts_redirect = with.optional("redirect", report, fields::boolean).unwrap_or(false);
    Call { request, authentication, operation: None, output: output.unwrap_or(CallOutput::Content), accepts_redirect }
}

impl<'a> Reader<'a> {
    pub fn http(&mut self, value: &'a Value, report: &mut Report) -> Option<Call> {
        let with =
            Fields::closed(value, &["method", "endpoint", "headers", "query", "body", "output", "redirect"], report)?;
        let endpoint = needed(with, "endpoint", report, |value, report| self.endpoint(value, report));
        let (uri, authentication) = endpoint.unzip();
        let method = with.required("method", report, |value| {
            let method = self.template(value)?;
            method.literal().map(check_method).transpose().map(|_| method)
        });
        let [headers, query] = ["headers", "query"].map(|key| with.optional(key, report, |value| self.mapping(value)));
        let body = with.optional("body", report, |value| self.template(value));
        let request = [("method", method), ("uri", uri), ("headers", headers), ("query", query), ("body", body)];
        Some(call(with, Template::object(request), authentication.flatten(), report))
    }

    pub fn openapi(&mut self, value: &'a Value, report: &mut Report) -> Option<Call> {
        let keys = ["document", "operationId", "parameters", "authentication", "output", "redirect"];
        let with = Fields::closed(value, &keys, report)?;
        let document = needed(with, "document", report, |value, report| {
            let resource = Fields::closed(value, &["name", "endpoint"], report)?;
            needed(resource, "endpoint", report, |value, report| self.endpoint(value, report))
        });
        let id = with.required("operationId", report, fields::text);
        let parameters = with.optional("parameters", report, |value| self.mapping(value));
        let authentication = with.nested("authentication", report, |value, report| self.authentication(value, report));
        let call = call(with, Template::object([("parameters", parameters)]), authentication, report);
        let (document_uri, document_authentication) = document?;
        Some(Call { operation: Some(Operation { id: id?.into(), document_uri, document_authentication }), ..call })
    }

    fn endpoint(&mut self, value: &'a Value, report: &mut Report) -> Option<Endpoint> {
        if value.is_string() {
            return Some((report.keep(self.uri(value))?, None));
        }
        let fields = Fields::closed(value, &["uri", "authentication"], report)?;
        let authentication =
            fields.nested("authentication", report, |value, report| self.authentication(value, report));
        Some((fields.required("uri", report, |value| self.uri(value))?, authentication))
    }

    fn uri(&self, value: &Value) -> Result<Template, Invalid> {
        match fields::text(value)? {
            text if Expr::is_wrapped(text) => self.expression(value),
            text if text.contains("${") => Err(Invalid::new("an expression must be the whole URI")
                .fix(r#"write {name}, or ${ "https://host/\(.name)" }"#)),
            text if text.contains('{') => {
                let is_simple = |part: &str| {
                    part.split_once('}').is_some_and(|(name, _)| !name.starts_with(['+', '#', '/', '?', '&', ';', '.']))
                };
                if !text.split('{').skip(1).all(is_simple) {
                    return Err(
                        Invalid::new("a URI template may hold only plain {name}s").fix("use `query`, or an expression")
                    );
                }
                // Only the scheme can be checked before the names are filled in.
                check_url(&format!("{}://host", text.split("://").next().unwrap_or_default()))?;
                Ok(Template::Uri(text.into()))
            }
            text => check_url(text).map(|_| Template::Literal(text.into())),
        }
    }

    /// Gives `{scheme: properties}`.
    fn authentication(&mut self, value: &'a Value, report: &mut Report) -> Option<Template> {
        match value.get("use").unwrap_or(value) {
            Value::String(name) => self.reused("authentications", name, report, Self::policy),
            _ => self.policy(value, report),
        }
    }

    fn policy(&mut self, value: &'a Value, report: &mut Report) -> Option<Template> {
        let (scheme, properties) = named(value, report)?;
        let (known, required): (&[&str], &[&str]) = match scheme {
            "basic" => (&["username", "password"], &["username", "password"]),
            "bearer" => (&["token"], &["token"]),
            "oauth2" => (&OAUTH2, &["authority", "client"]),
            "digest" | "oidc" => {
                report.refuse(
                    scheme,
                    format!("the built-in runner has no {scheme} authentication"),
                    "use basic, bearer or oauth2",
                );
                return None;
            }
            _ => {
                return report.keep(Err(
                    Invalid::unknown("scheme", scheme, &["basic", "bearer", "oauth2", "use"]).within(scheme)
                ));
            }
        };
        let properties = report.within(scheme, |report| {
            if properties.get("use").is_some() {
                return Fields::closed(properties, &["use"], report)?.required("use", report, |name| {
                    let name = fields::text(name)?;
                    self.check_secret(name).map(|()| Template::Secret(name.into()))
                });
            }
            if scheme == "oauth2" {
                report.keep(check_oauth2(&properties.into()))?;
            }
            let fields = Fields::closed(properties, known, report)?;
            for key in required {
                fields.required(key, report, Ok);
            }
            report.keep(self.template(properties))
        });
        Some(Template::object([(scheme, properties)]))
    }
}

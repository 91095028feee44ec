//! From data to a request, and from a reply to data.

use std::collections::BTreeMap;

use downbeat_core::Invalid;
use downbeat_core::expr::Datum;
use downbeat_core::fields::{choice, is_header_name};
use url::Url;

use crate::Response;
use crate::error::{Fallible, Standard};
use crate::template::{check_url, percent_encoded};

pub const JSON: &str = "application/json";
pub const FORM: &str = "application/x-www-form-urlencoded";
const METHODS: [&str; 8] = ["GET", "POST", "PUT", "PATCH", "DELETE", "HEAD", "OPTIONS", "QUERY"];
/// The client works these out. Wrong ones would let a body pass for a second request.
const FRAMING: [&str; 2] = ["content-length", "transfer-encoding"];

pub struct Draft {
    pub method: String,
    pub uri: String,
    pub headers: Vec<(String, String)>,
    pub body: Vec<u8>,
    /// False for the fetch of a token or an OpenAPI document, which does no harm if it is repeated.
    pub is_call: bool,
}

pub fn check_method(method: &Datum) -> Result<&'static str, Invalid> {
    choice("method", &method.to_text(), &METHODS.map(|method| (method, method)))
}

/// The members of a mapping that are not null.
pub fn members<'a>(mapping: Option<&'a Datum>, what: &str) -> Fallible<Vec<(&'a str, &'a Datum)>> {
    let Some(mapping) = mapping.filter(|mapping| !mapping.is_null()) else { return Ok(Vec::new()) };
    let wrong = || Standard::Expression.error(format_args!("the {what} must be an object, not {}", mapping.kind()));
    let members = mapping.as_object().ok_or_else(wrong)?.iter();
    Ok(members.filter(|(_, value)| !value.is_null()).map(|(key, value)| (&**key, value)).collect())
}

/// An array repeats its name.
pub fn form<'a>(fields: impl IntoIterator<Item = (&'a str, &'a Datum)>) -> String {
    let mut pairs = Vec::new();
    for (name, value) in fields {
        let pair = |value: &Datum| format!("{}={}", percent_encoded(name), percent_encoded(&value.to_text()));
        pairs.extend(value.as_array().unwrap_or(std::slice::from_ref(value)).iter().map(pair));
    }
    pairs.join("&")
}

fn media_type(headers: &[(String, String)]) -> Option<String> {
    let (_, value) = headers.iter().find(|(name, _)| name.eq_ignore_ascii_case("content-type"))?;
    value.split(';').next().map(|media_type| media_type.trim().to_ascii_lowercase())
}

pub fn is_json(media_type: &str) -> bool {
    media_type.ends_with("/json") || media_type.ends_with("+json")
}

impl Draft {
    pub fn new(method: &str, uri: String) -> Draft {
        Draft { method: method.into(), uri, headers: Vec::new(), body: Vec::new(), is_call: false }
    }

    pub fn from_arguments(arguments: &Datum) -> Fallible<Draft> {
        let argument = |name| arguments.get(name).cloned().unwrap_or_default();
        let method = check_method(&argument("method")).map_err(|error| Standard::Expression.error(error))?;
        let mut draft = Draft::new(method, argument("uri").to_text().into());
        draft.add_query(members(arguments.get("query"), "query")?);
        for (name, value) in members(arguments.get("headers"), "headers")? {
            draft.set_header(name, &value.to_text());
        }
        draft.set_body(&argument("body"))?;
        Ok(draft)
    }

    pub fn add_query(&mut self, fields: Vec<(&str, &Datum)>) {
        let query = form(fields);
        if !query.is_empty() {
            self.uri.truncate(self.uri.find('#').unwrap_or(self.uri.len()));
            self.uri.extend([if self.uri.contains('?') { "&" } else { "?" }, &query]);
        }
    }

    pub fn set_header(&mut self, name: &str, value: &str) {
        self.headers.retain(|(known, _)| !known.eq_ignore_ascii_case(name));
        self.default_header(name, value);
    }

    pub fn default_header(&mut self, name: &str, value: &str) {
        let known = self.headers.iter().map(|(known, _)| known.as_str());
        if !known.chain(FRAMING).any(|known| known.eq_ignore_ascii_case(name)) {
            self.headers.push((name.into(), value.into()));
        }
    }

    /// JSON, unless a `Content-Type` header says otherwise.
    pub fn set_body(&mut self, body: &Datum) -> Fallible<()> {
        if body.is_null() {
            return Ok(());
        }
        self.default_header("Content-Type", JSON);
        let text = match (media_type(&self.headers).as_deref().unwrap_or(JSON), body) {
            (media_type, _) if is_json(media_type) => body.to_json(),
            (FORM, Datum::Object(_)) => form(members(Some(body), "body")?),
            (other, Datum::Object(_) | Datum::Array(_)) => {
                return Err(Standard::Configuration.error(format_args!("a body of type {other} must be given as text")));
            }
            _ => body.to_text().into(),
        };
        self.body = text.into_bytes();
        Ok(())
    }

    /// Where it goes, if it is fit to be sent.
    pub fn checked_url(&self) -> Fallible<Url> {
        for (name, value) in &self.headers {
            if !is_header_name(name) || value.chars().any(|c| c.is_control() && c != '\t') {
                return Err(Standard::Expression
                    .error(format_args!("the header {name:?} holds a character that HTTP does not allow")));
            }
        }
        check_url(&self.uri).map_err(|error| Standard::Expression.error(error))
    }
}

/// Names in lower case, and the values of a repeated one joined. `replaced` gives text to show in place of a value.
pub fn header_map(headers: &[(String, String)], replaced: impl Fn(&str) -> Option<&str>) -> Datum {
    let mut joined = BTreeMap::<String, Vec<&str>>::new();
    headers.iter().for_each(|(name, value)| joined.entry(name.to_ascii_lowercase()).or_default().push(value));
    let member = |(name, values): (String, Vec<&str>)| {
        let value = replaced(&name).map_or_else(|| values.join(", ").into(), Datum::from);
        (name, value)
    };
    Datum::object(joined.into_iter().map(member))
}

/// JSON is parsed, text is a string, and anything else is `base64`.
pub fn content(response: &Response, base64: impl FnOnce(&[u8]) -> Datum) -> Fallible<Datum> {
    let is_text = |media_type: &str| {
        media_type.starts_with("text/")
            || media_type == FORM
            || ["xml", "yaml"].iter().any(|end| media_type.ends_with(end))
    };
    let text = || String::from_utf8_lossy(&response.body);
    Ok(match media_type(&response.headers) {
        _ if response.body.is_empty() => Datum::Null,
        Some(media_type) if is_json(&media_type) => Datum::parse(&text())
            .map_err(|error| Standard::Communication(500).error(format_args!("the reply cannot be read: {error}")))?,
        Some(media_type) if is_text(&media_type) => text().into_owned().into(),
        _ => base64(&response.body),
    })
}

//! Turns an operation of a Swagger 2 or OpenAPI 3 document into a request.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use downbeat_core::Invalid;
use downbeat_core::expr::Datum;
use serde_json::Value;
use url::Url;

use super::Line;
use super::cache::{Cache, key};
use super::message::{Draft, FORM, JSON, form, is_json, members};
use crate::Host;
use crate::error::{Fallible, Standard};
use crate::secrets::Revealed;
use crate::template::expand;

const LIFETIME: Duration = Duration::from_secs(300);
const METHODS: [&str; 7] = ["get", "post", "put", "patch", "delete", "head", "options"];
const MOST_HOPS: usize = 8;
/// References let a small document describe a vast API.
const MOST_INDEX_BYTES: usize = 4 << 20;

static DOCUMENTS: Cache<Arc<Api>> = Cache::new(64);

/// What is needed of a document to make its calls.
pub struct Api(HashMap<String, Operation>);

struct Operation {
    method: String,
    /// With `{name}`s.
    uri: String,
    parameters: Vec<Parameter>,
    /// The media type of OpenAPI 3's `requestBody`.
    body: Option<String>,
}

struct Parameter {
    name: String,
    /// Its `in`.
    place: String,
    required: bool,
    /// What joins the items of an array. Without one the name is repeated.
    separator: Option<&'static str>,
}

impl<H: Host> Line<'_, H> {
    pub(super) async fn api(&mut self, uri: &Revealed, policy: &Revealed) -> Fallible<Arc<Api>> {
        let now = self.host.now();
        let fetch = async {
            let mut draft = Draft::new("GET", uri.value.to_text().into());
            let response = self.send_as(&mut draft, &uri.carries, policy).await?;
            if !(200..300).contains(&response.status) {
                return Err(self.refusal(&draft, &response));
            }
            let text = String::from_utf8_lossy(&response.body);
            let text = text.trim_start_matches('\u{feff}');
            let document =
                serde_json::from_str(text).or_else(|_| serde_saphyr::from_str::<Value>(text)).unwrap_or_default();
            let unusable =
                || Standard::Configuration.error(format_args!("{} gave no usable OpenAPI document", self.name(&draft)));
            Ok((Arc::new(Api::read(&document, &draft.checked_url()?).ok_or_else(unusable)?), LIFETIME))
        };
        DOCUMENTS.get(key(&[&uri.value, &policy.value]), now, fetch).await
    }
}

/// Follows `$ref`s within the document.
fn resolved<'a>(document: &'a Value, value: &'a Value) -> &'a Value {
    let target = |value: &&'a Value| document.pointer(value["$ref"].as_str()?.strip_prefix('#')?);
    std::iter::successors(Some(value), target).take(MOST_HOPS).last().unwrap_or(value)
}

/// `levels` are the operation, its path and the document: the first that names a server decides.
fn server(levels: [&Value; 3], source: &Url) -> Option<Url> {
    let document = levels[2];
    let written = match levels.iter().map(|level| &level["servers"][0]).find(|server| server.is_object()) {
        Some(server) => {
            let mut variables = server["variables"].as_object().into_iter().flatten().take(MOST_HOPS);
            variables.try_fold(server["url"].as_str()?.to_owned(), |url, (name, variable)| {
                let default = Datum::from(&variable["default"]);
                (url.len() * default.size() <= MOST_INDEX_BYTES)
                    .then(|| url.replace(&format!("{{{name}}}"), &default.to_text()))
            })?
        }
        None => {
            let schemes: Vec<&str> =
                document["schemes"].as_array().into_iter().flatten().filter_map(Value::as_str).collect();
            let scheme = [source.scheme(), "https", "http"].into_iter().find(|scheme| schemes.contains(scheme));
            let origin =
                document["host"].as_str().map(|host| format!("{}://{host}", scheme.unwrap_or(source.scheme())));
            format!("{}{}", origin.unwrap_or_default(), document["basePath"].as_str().unwrap_or("/"))
        }
    };
    source.join(&written).ok()
}

impl Parameter {
    fn read(value: &Value, is_swagger: bool) -> Option<Parameter> {
        let place = value["in"].as_str()?;
        let separator = match value[if is_swagger { "collectionFormat" } else { "style" }].as_str() {
            Some("multi") => None,
            Some("ssv" | "spaceDelimited") => Some(" "),
            Some("tsv") => Some("\t"),
            Some("pipes" | "pipeDelimited") => Some("|"),
            _ => (is_swagger || place != "query" || value["explode"] == false).then_some(","),
        };
        let required = value["required"] == true || place == "path";
        Some(Parameter { name: value["name"].as_str()?.into(), place: place.into(), required, separator })
    }

    fn written(&self, value: &Datum) -> Datum {
        match (value.as_array(), self.separator.filter(|_| self.place != "body")) {
            (Some(items), Some(separator)) => {
                items.iter().map(Datum::to_text).collect::<Vec<_>>().join(separator).into()
            }
            _ => value.clone(),
        }
    }
}

impl Api {
    fn read(document: &Value, source: &Url) -> Option<Api> {
        let (mut operations, mut room) = (HashMap::new(), MOST_INDEX_BYTES);
        for (path, item) in document["paths"].as_object()? {
            let item = resolved(document, item);
            for method in METHODS {
                let operation = &item[method];
                let Some(id) = operation["operationId"].as_str() else { continue };
                let mut parameters = Vec::new();
                for listed in [operation, item].into_iter().filter_map(|level| level["parameters"].as_array()).flatten()
                {
                    let parameter = Parameter::read(resolved(document, listed), document.get("swagger").is_some());
                    room = room.checked_sub(
                        size_of::<Parameter>() + parameter.as_ref().map_or(0, |it| it.name.len() + it.place.len()),
                    )?;
                    parameters.extend(parameter);
                }
                let types = resolved(document, &operation["requestBody"])["content"].as_object();
                let body = types.and_then(|types| types.keys().find(|name| is_json(name)).or(types.keys().next()));
                let body = body.map(|name| if name.contains('*') { JSON.to_owned() } else { name.clone() });
                let uri =
                    format!("{}{path}", server([operation, item, document], source)?.as_str().trim_end_matches('/'));
                room = room.checked_sub(id.len() + uri.len() + body.as_ref().map_or(0, String::len))?;
                operations.insert(id.into(), Operation { method: method.to_ascii_uppercase(), uri, parameters, body });
            }
        }
        Some(Api(operations))
    }

    pub fn draft(&self, id: &str, arguments: Option<&Datum>) -> Fallible<Draft> {
        let operation = self.0.get(id).ok_or_else(|| {
            let known: Vec<&str> = self.0.keys().map(String::as_str).collect();
            Standard::Configuration.error(Invalid::unknown("operationId", id, &known))
        })?;
        operation.draft(members(arguments, "parameters")?)
    }
}

impl Operation {
    fn draft(&self, arguments: Vec<(&str, &Datum)>) -> Fallible<Draft> {
        let is_given = |parameter: &Parameter| arguments.iter().any(|(name, _)| *name == parameter.name);
        if let Some(missing) = self.parameters.iter().find(|parameter| parameter.required && !is_given(parameter)) {
            return Err(
                Standard::Validation.error(format_args!("the operation needs the parameter {:?}", missing.name))
            );
        }
        let mut placed = Vec::new();
        for (name, value) in arguments {
            placed.push(match self.parameters.iter().find(|parameter| parameter.name == name) {
                Some(parameter) => (parameter.place.as_str(), name, parameter.written(value)),
                None if self.body.is_some() => (if name == "body" { "body" } else { "member" }, name, value.clone()),
                None => return Err(Standard::Validation.error(format_args!("the operation has no parameter {name:?}"))),
            });
        }
        let given = |wanted: &str| {
            let there = placed.iter().filter(|(place, ..)| *place == wanted);
            there.map(|(_, name, value)| (*name, value)).collect::<Vec<_>>()
        };
        let object = |members: Vec<(&str, &Datum)>| {
            Datum::object(members.into_iter().map(|(name, value)| (name, value.clone())))
        };

        let path = object(given("path"));
        let mut draft = Draft::new(&self.method, expand(&self.uri, |name| path.get(name))?);
        draft.add_query(given("query"));
        given("header").into_iter().for_each(|(name, value)| draft.set_header(name, &value.to_text()));
        if !given("cookie").is_empty() {
            draft.set_header("Cookie", &form(given("cookie")).replace('&', "; "));
        }
        draft.default_header("Accept", "application/json, */*;q=0.5");
        let (media_type, body) = match (&given("body")[..], given("member"), given("formData")) {
            ([], members, fields) if members.is_empty() && fields.is_empty() => return Ok(draft),
            ([(_, body)], members, _) if members.is_empty() => (JSON, (*body).clone()),
            ([], members, fields) if members.is_empty() => (FORM, object(fields)),
            // Without a `body`, the parameters that the operation does not name are the members of its body.
            (_, members, _) => (JSON, object([given("body"), members].concat())),
        };
        draft.default_header("Content-Type", self.body.as_deref().unwrap_or(media_type));
        draft.set_body(&body)?;
        Ok(draft)
    }
}

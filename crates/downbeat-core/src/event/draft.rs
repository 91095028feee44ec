//! Checks what a message said and writes the envelope. Every mode ends here, which is why they agree.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use base64::Engine;
use serde_json::value::RawValue;
use smallvec::SmallVec;

use super::raw::{self, Members};
use super::{BASE64, CONTENT_TYPE, Envelope, Event, Payload, REQUIRED, TRACEPARENT, is_json, is_trace};
use crate::{Invalid, Time};

/// Leaves room below the 128 levels that JSON readers commonly take, for the run input that wraps the payload.
const MAX_DEPTH: usize = 100;
const OPTIONAL: [&str; 4] = [CONTENT_TYPE, "dataschema", "subject", "time"];

/// An event's payload.
#[derive(Clone, Copy, Debug)]
pub enum Data<'a> {
    None,
    /// JSON text.
    Json(&'a str),
    /// Read as the body of a binary-mode message is, by `datacontenttype`.
    Bytes(&'a [u8]),
}

impl<'a> Data<'a> {
    pub(super) fn checked(self) -> Result<Data<'a>, Invalid> {
        let Data::Json(text) = self else { return Ok(self) };
        let json = serde_json::from_str::<&RawValue>(without_bom(text))
            .map_err(|error| Invalid::new(format!("not valid JSON: {error}")).within("data"))?;
        Ok(Data::Json(json.get()))
    }
}

pub(super) struct Draft<'a> {
    attributes: SmallVec<[(Cow<'a, str>, Cow<'a, str>); 8]>,
    /// If it is `Json`, it is known to be valid.
    data: Data<'a>,
    base64: Option<&'a str>,
}

impl<'a> Draft<'a> {
    pub fn new(data: Data<'a>) -> Draft<'a> {
        Draft { attributes: SmallVec::new(), data, base64: None }
    }

    pub fn structured(json: &'a [u8]) -> Result<Draft<'a>, Invalid> {
        let members: Members = parse(json, "a CloudEvent in JSON")?;
        if let Some(name) = &members.repeated {
            return Err(repeated(name));
        }
        let mut draft = Draft::new(Data::None);
        for (name, json) in members.iter().filter(|(name, json)| *json != "null" || name == "data") {
            match &**name {
                "data" => draft.data = Data::Json(json),
                "data_base64" => draft.base64 = Some(json),
                _ => draft.add(name.clone(), attribute_text(name, json)?),
            }
        }
        Ok(draft)
    }

    pub fn add(&mut self, name: impl Into<Cow<'a, str>>, value: impl Into<Cow<'a, str>>) {
        self.attributes.push((name.into(), value.into()));
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.attributes.iter().find(|(found, _)| found == name).map(|(_, value)| &**value)
    }

    pub fn take(&mut self, name: &str) -> Option<Cow<'a, str>> {
        let index = self.attributes.iter().position(|(found, _)| found == name)?;
        Some(self.attributes.remove(index).1)
    }

    /// Takes the message's own `traceparent` header for the attribute, if the event has none.
    pub fn traced(mut self, header: Option<&'a [u8]>) -> Draft<'a> {
        if let Some(trace) = header.and_then(|value| str::from_utf8(value).ok()).filter(|text| is_trace(text))
            && !self.attributes.iter().any(|(name, _)| name.eq_ignore_ascii_case(TRACEPARENT))
        {
            self.add(TRACEPARENT, trace);
        }
        self
    }

    /// Keeps only the last value of each name.
    pub fn forget_earlier_values(&mut self) {
        self.attributes.reverse();
        self.attributes.sort_by(|a, b| a.0.cmp(&b.0));
        self.attributes.dedup_by(|a, b| a.0 == b.0);
    }

    pub fn finish(mut self) -> Result<Event, Invalid> {
        self.fold_names();
        self.upgrade()?;
        let rank = |name: &str| REQUIRED.iter().position(|required| *required == name).unwrap_or(REQUIRED.len());
        self.attributes.sort_unstable_by(|a, b| rank(&a.0).cmp(&rank(&b.0)).then_with(|| a.0.cmp(&b.0)));
        self.check()?;
        let decoded = self.decoded()?;
        let data = decoded.as_deref().map_or(self.data, Data::Bytes);
        self.write(data)
    }

    fn fold_names(&mut self) {
        if !self.attributes.iter().any(|(name, _)| name.bytes().any(|byte| byte.is_ascii_uppercase())) {
            return;
        }
        let folded: Vec<String> = self.attributes.iter().map(|(name, _)| name.to_ascii_lowercase()).collect();
        let mut uses = std::collections::HashMap::<&str, usize>::new();
        folded.iter().for_each(|name| *uses.entry(name).or_default() += 1);
        for ((name, _), folded) in self.attributes.iter_mut().zip(&folded) {
            if uses[folded.as_str()] == 1 {
                *name = Cow::Owned(folded.clone());
            }
        }
    }

    /// Turns version 0.3 into 1.0.
    fn upgrade(&mut self) -> Result<(), Invalid> {
        let version = self.get("specversion").or_else(|| self.get("cloudeventsversion"));
        match version {
            None | Some("" | "1.0") => return Ok(()),
            Some("0.3") => {}
            Some(other) => {
                let invalid = Invalid::new(format!("CloudEvents version {other:?} is not supported"));
                return Err(invalid.fix("send 1.0 or 0.3").within("specversion"));
            }
        }
        self.take("specversion");
        self.add("specversion", "1.0");
        if let Some(schema) = self.take("schemaurl") {
            self.add("dataschema", schema);
        }
        let encoded = self.take("datacontentencoding").is_some_and(|name| name.eq_ignore_ascii_case("base64"));
        if let (true, Data::Json(json)) = (encoded, self.data)
            && json != "null"
        {
            self.data = Data::None;
            self.base64 = Some(json);
        }
        Ok(())
    }

    fn check(&self) -> Result<(), Invalid> {
        if let Some(name) = REQUIRED.iter().find(|name| self.get(name).is_none_or(str::is_empty)) {
            return Err(Invalid::new("this attribute is missing or empty")
                .fix("every event needs specversion, id, source and type")
                .within(name));
        }
        if let Some(pair) = self.attributes.windows(2).find(|pair| pair[0].0 == pair[1].0) {
            return Err(repeated(&pair[0].0));
        }
        self.attributes.iter().try_for_each(|(name, value)| check_attribute(name, value))
    }

    fn decoded(&self) -> Result<Option<Vec<u8>>, Invalid> {
        let Some(json) = self.base64 else { return Ok(None) };
        let fault = |cause: &str| Invalid::new(cause).within("data_base64");
        if !matches!(self.data, Data::None | Data::Json("null")) {
            return Err(fault("an event cannot have both data and data_base64").fix("send only one"));
        }
        let bytes = raw::string(json).and_then(|text| BASE64.decode(&*text).ok());
        bytes.map(Some).ok_or_else(|| fault("not a string of base64"))
    }

    fn write(&self, data: Data) -> Result<Event, Invalid> {
        let attribute_bytes: usize = self.attributes.iter().map(|(name, value)| name.len() + value.len() + 3).sum();
        let data_bytes = match data {
            Data::None => 0,
            Data::Json(json) => json.len(),
            Data::Bytes(bytes) => bytes.len(),
        };
        let mut text = String::with_capacity(2 * attribute_bytes + data_bytes + 16);
        for (name, value) in &self.attributes {
            text.extend([if text.is_empty() { "{\"" } else { ",\"" }, name, "\":"]);
            raw::push_quoted(&mut text, value);
        }
        let payload = match data {
            Data::None | Data::Bytes([]) => Payload::None,
            Data::Json("null") if !self.get(CONTENT_TYPE).is_none_or(is_json) => Payload::None,
            Data::Json(json) => write_json(&mut text, json)?,
            Data::Bytes(bytes) => write_bytes(&mut text, bytes, self.get(CONTENT_TYPE))?,
        };
        text.push('}');
        let json_len = text.len();
        let mut append = |part: &str| written(&mut text, |text| text.push_str(part));
        let attributes = self.attributes.iter().map(|(name, value)| (append(name), append(value))).collect();
        Ok(Event(Arc::new(Envelope { text, json_len, attributes, payload })))
    }
}

pub(super) fn parse<'a, T: serde::Deserialize<'a>>(json: &'a [u8], what: &str) -> Result<T, Invalid> {
    let fault = |error: &dyn std::error::Error| Invalid::new(format!("not {what}: {error}"));
    let text = str::from_utf8(json).map_err(|error| fault(&error))?;
    serde_json::from_str(without_bom(text)).map_err(|error| fault(&error))
}

fn without_bom(text: &str) -> &str {
    text.strip_prefix('\u{feff}').unwrap_or(text)
}

fn repeated(name: &str) -> Invalid {
    Invalid::new("this attribute is given twice").within(name.escape_debug())
}

fn is_core(name: &str) -> bool {
    REQUIRED.contains(&name) || OPTIONAL.contains(&name)
}

fn attribute_text<'a>(name: &str, json: &'a str) -> Result<Cow<'a, str>, Invalid> {
    let cause = match raw::string(json) {
        Some(text) => return Ok(text),
        None if json.starts_with('"') => "this attribute is not valid Unicode",
        None if is_core(name) => "this attribute must be a string",
        None if json.starts_with(['{', '[']) => "an attribute must be a string, a number or a boolean",
        None => return Ok(raw::canonical(json)),
    };
    Err(Invalid::new(cause).within(name.escape_debug()))
}

fn check_attribute(name: &str, value: &str) -> Result<(), Invalid> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'_' || byte == b'-';
    let invalid = if name.is_empty() || !name.bytes().all(is_allowed) || name == "data" || name == "data_base64" {
        Invalid::new(format!("{name:?} cannot be the name of an attribute")).fix("use lower-case letters and digits")
    } else if is_core(name) && value.bytes().any(|byte| byte.is_ascii_control()) {
        Invalid::new("this attribute holds a control character")
    } else if let Some(Err(invalid)) = (name == "time").then(|| check_time(value)) {
        invalid
    } else {
        return Ok(());
    };
    Err(invalid.within(name.escape_debug()))
}

/// RFC 3339 allows a fraction of any length and dates up to the last of 9999, which is more than a [`Time`] reads.
fn check_time(text: &str) -> Result<Time, Invalid> {
    text.parse().or_else(|invalid| {
        let whole = match text.split_once('.') {
            Some((head, rest)) => format!("{head}{}", rest.trim_start_matches(|c: char| c.is_ascii_digit())),
            None => text.to_owned(),
        };
        whole.strip_prefix("9999").map_or(whole.clone(), |rest| format!("9998{rest}")).parse().map_err(|_| invalid)
    })
}

fn written(text: &mut String, write: impl FnOnce(&mut String)) -> Range<usize> {
    let start = text.len();
    write(text);
    start..text.len()
}

fn write_json(text: &mut String, json: &str) -> Result<Payload, Invalid> {
    text.push_str(",\"data\":");
    let start = text.len();
    if raw::push_compact(text, json) > MAX_DEPTH {
        return Err(Invalid::new(format!("nested more than {MAX_DEPTH} levels deep")).within("data"));
    }
    Ok(if json == "null" { Payload::Null } else { Payload::Json(start..text.len()) })
}

fn write_bytes(text: &mut String, bytes: &[u8], content_type: Option<&str>) -> Result<Payload, Invalid> {
    if content_type.is_none_or(is_json) {
        match (parse::<&RawValue>(bytes, "valid JSON"), content_type) {
            (Ok(json), _) => return write_json(text, json.get()),
            (Err(invalid), Some(declared)) => {
                return Err(invalid
                    .fix(format!("send JSON, or a content type other than {declared:?}"))
                    .within("data"));
            }
            (Err(_), None) => {}
        }
    }
    if let Ok(body) = str::from_utf8(bytes) {
        text.push_str(",\"data\":");
        return Ok(Payload::Json(written(text, |text| raw::push_quoted(text, body))));
    }
    text.push_str(",\"data_base64\":\"");
    let range = written(text, |text| BASE64.encode_string(bytes, text));
    text.push('"');
    Ok(Payload::Base64(range))
}

/// A header's value, for the attribute `name`.
pub(super) fn header_text<'a>(name: &str, value: &'a [u8]) -> Result<&'a str, Invalid> {
    str::from_utf8(value).map_err(|_| Invalid::new("this header is not valid UTF-8").within(name.escape_debug()))
}

pub(super) fn lower_case(name: &str) -> Cow<'_, str> {
    if name.bytes().any(|byte| byte.is_ascii_uppercase()) { name.to_ascii_lowercase().into() } else { name.into() }
}

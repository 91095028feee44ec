//! The HTTP binding: binary, structured and batch mode.

use std::borrow::Cow;

use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};
use serde_json::value::RawValue;

use super::draft::{Draft, header_text, lower_case, parse};
use super::{Binary, CONTENT_TYPE, Data, Event, Mode, Refusal, TRACEPARENT, check_size, strip_prefix_ignoring_case};
use crate::Invalid;

const PREFIX: &str = "ce-";
const ENCODED: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'%');

/// The events of one request, all or none. `max_bytes` limits each event, not the batch.
pub fn read_http<'a>(
    headers: impl IntoIterator<Item = (&'a str, &'a [u8])>,
    body: &'a [u8],
    max_bytes: usize,
) -> Result<Vec<Event>, Refusal> {
    let (mut content_type, mut trace, mut attributes) = (None, None, Vec::new());
    for (name, value) in headers {
        if name.eq_ignore_ascii_case("content-type") {
            content_type = Some(header_text(CONTENT_TYPE, value)?.trim()).filter(|text| !text.is_empty());
        } else if name.eq_ignore_ascii_case(TRACEPARENT) {
            trace = Some(value);
        } else if let Some(name) = strip_prefix_ignoring_case(name, PREFIX) {
            attributes.push((lower_case(name), value));
        }
    }
    let mode = Mode::of(content_type)?;
    if mode == Mode::Batch {
        return read_batch(body, trace, max_bytes);
    }
    check_size(body.len(), max_bytes).map_err(Refusal::TooLarge)?;
    if mode == Mode::Structured {
        return Ok(vec![Event::traced(body, trace)?]);
    }
    if !attributes.iter().any(|(name, _)| name == "specversion") {
        match Event::traced(body, trace) {
            Ok(event) => return Ok(vec![event]),
            Err(invalid) if attributes.is_empty() => return Err(neither_mode(invalid).into()),
            // It meant binary mode, and is told below which header it lacks.
            Err(_) => {}
        }
    }
    let mut draft = Draft::new(Data::Bytes(body));
    for (name, value) in attributes {
        let value = header_value(header_text(&name, value)?);
        draft.add(name, value);
    }
    if let Some(content_type) = content_type {
        draft.take(CONTENT_TYPE);
        draft.add(CONTENT_TYPE, content_type);
    }
    Ok(vec![draft.traced(trace).finish()?])
}

fn neither_mode(invalid: Invalid) -> Invalid {
    if !invalid.field.is_empty() {
        return invalid;
    }
    invalid.fix("send the event as one JSON object, or set the headers ce-specversion, ce-id, ce-source and ce-type")
}

fn read_batch(body: &[u8], trace: Option<&[u8]>, max_bytes: usize) -> Result<Vec<Event>, Refusal> {
    let items: Vec<&RawValue> = parse(body, "a JSON array of CloudEvents")?;
    let read = |(index, item): (usize, &RawValue)| {
        let locate = |invalid: Invalid| invalid.within(format_args!("[{index}]"));
        check_size(item.get().len(), max_bytes).map_err(locate).map_err(Refusal::TooLarge)?;
        Ok(Event::traced(item.get().as_bytes(), trace).map_err(locate)?)
    };
    items.into_iter().enumerate().map(read).collect()
}

fn header_value(sent: &str) -> Cow<'_, str> {
    let text = unquoted(sent).map_or(Cow::Borrowed(sent), Cow::Owned);
    percent_decoded(&text).map_or(text, Cow::Owned)
}

fn unquoted(text: &str) -> Option<String> {
    let mut characters = text.strip_prefix('"')?.strip_suffix('"')?.chars();
    let mut inner = String::new();
    while let Some(character) = characters.next() {
        inner.push(match character {
            '\\' => characters.next()?,
            '"' => return None,
            plain => plain,
        });
    }
    Some(inner)
}

/// Nothing unless `text` has escapes and all are well-formed. Several SDKs do not encode, and send `100%` as it is.
pub(crate) fn percent_decoded(text: &str) -> Option<String> {
    let (_, escaped) = text.split_once('%')?;
    let is_escape =
        |rest: &str| rest.as_bytes().first_chunk::<2>().is_some_and(|pair| pair.iter().all(u8::is_ascii_hexdigit));
    escaped.split('%').all(is_escape).then(|| percent_decode_str(text).decode_utf8().ok().map(Cow::into_owned))?
}

impl Binary<'_> {
    /// Hands `each` the name and value of the `ce-` headers, percent-encoded, and of `content-type`.
    pub fn each_http_header(&self, mut each: impl FnMut(&str, &str)) {
        self.each_header(PREFIX, |name, value| each(name, &Cow::from(utf8_percent_encode(value, ENCODED))));
        self.content_type.into_iter().for_each(|value| each("content-type", value));
    }
}

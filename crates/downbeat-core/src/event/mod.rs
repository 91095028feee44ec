//! CloudEvents. Whatever mode an event arrives in, it becomes the same compact JSON envelope of version 1.0.

mod draft;
mod http;
mod kafka;
pub(crate) mod raw;
#[cfg(test)]
mod tests;

use std::borrow::Cow;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use base64::Engine;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use serde::{Serialize, Serializer};
use serde_json::value::RawValue;
use smallvec::SmallVec;

pub use self::draft::Data;
use self::draft::Draft;
pub(crate) use self::http::percent_decoded;
pub use self::http::read_http;
pub use self::kafka::Record;
use crate::Invalid;

/// The default limit on the size of one event.
pub const DEFAULT_MAX_BYTES: usize = 1 << 20;
/// The types of Downbeat's own events start with this.
pub const OWN_TYPE_PREFIX: &str = "downbeat.";
/// Every envelope starts with these attributes, in this order. The others follow by name.
const REQUIRED: [&str; 4] = ["specversion", "id", "source", "type"];
const CONTENT_TYPE: &str = "datacontenttype";
const JSON: &str = "application/json";
/// The name of an attribute, and of the header that tracing libraries set.
pub const TRACEPARENT: &str = "traceparent";
const BASE64: GeneralPurpose = GeneralPurpose::new(
    &base64::alphabet::STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

/// A valid event. Cheap to clone.
#[derive(Clone)]
pub struct Event(Arc<Envelope>);

struct Envelope {
    /// The JSON, and after it each attribute's name and value without escapes. Every range points in here.
    text: String,
    json_len: usize,
    attributes: SmallVec<[(Range<usize>, Range<usize>); 7]>,
    payload: Payload,
}

enum Payload {
    None,
    /// JSON's `null`. It is passed on, but filters and fingerprints take it for none, which many senders mean by it.
    Null,
    Json(Range<usize>),
    Base64(Range<usize>),
}

/// An event as binary mode sends it.
#[derive(Debug)]
pub struct Binary<'a> {
    /// Without `datacontenttype`, and without the binding's prefix.
    pub attributes: Vec<(&'a str, &'a str)>,
    pub content_type: Option<&'a str>,
    pub body: Cow<'a, [u8]>,
}

/// Why a message holds no event.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error(transparent)]
    Malformed(#[from] Invalid),
    #[error(transparent)]
    TooLarge(Invalid),
    #[error(transparent)]
    UnsupportedFormat(Invalid),
}

/// An attribute of something in structured form that need not be a valid event.
pub fn claimed(json: &[u8], attribute: &str) -> Option<String> {
    let members: raw::Members = draft::parse(json, "an object").ok()?;
    raw::string(members.get(attribute)?).map(Cow::into_owned)
}

impl Event {
    /// Reads structured mode, and what [`Event::json`] gave.
    pub fn from_json(json: &[u8]) -> Result<Event, Invalid> {
        Draft::structured(json)?.finish()
    }

    fn traced(json: &[u8], trace: Option<&[u8]>) -> Result<Event, Invalid> {
        Draft::structured(json)?.traced(trace).finish()
    }

    /// `id`, `source` and `type` must be among the attributes. `specversion` is added if it is not.
    pub fn new<'a>(attributes: impl IntoIterator<Item = (&'a str, &'a str)>, data: Data<'a>) -> Result<Event, Invalid> {
        let mut draft = Draft::new(data.checked()?);
        attributes.into_iter().for_each(|(name, value)| draft.add(name, value));
        if draft.get("specversion").is_none() {
            draft.add("specversion", "1.0");
        }
        draft.finish()
    }

    /// The structured form. Extension attributes are strings in it, since binary mode knows no other type.
    pub fn json(&self) -> &str {
        &self.0.text[..self.0.json_len]
    }

    pub fn id(&self) -> &str {
        self.slice(&self.0.attributes[1].1)
    }

    pub fn source(&self) -> &str {
        self.slice(&self.0.attributes[2].1)
    }

    /// The `type` attribute.
    pub fn kind(&self) -> &str {
        self.slice(&self.0.attributes[3].1)
    }

    pub fn attribute(&self, name: &str) -> Option<Cow<'_, str>> {
        let found = self.0.attributes.iter().find(|(found, _)| found.len() == name.len() && self.slice(found) == name);
        found.map(|(_, value)| Cow::Borrowed(self.slice(value)))
    }

    pub fn attributes(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.attributes.iter().map(|(name, value)| (self.slice(name), self.slice(value)))
    }

    /// The `data` member, as compact JSON. Text is a JSON string; other bytes are in [`Event::data_base64`].
    pub fn data(&self) -> Option<&str> {
        if let Payload::Json(range) = &self.0.payload { Some(self.slice(range)) } else { None }
    }

    pub fn data_base64(&self) -> Option<&str> {
        if let Payload::Base64(range) = &self.0.payload { Some(self.slice(range)) } else { None }
    }

    pub fn is_own(&self) -> bool {
        self.kind().starts_with(OWN_TYPE_PREFIX)
    }

    /// The same for every delivery of one event. Some senders reuse ids, so more than `source` and `id` goes in.
    ///
    /// Part of the store format.
    pub fn fingerprint(&self) -> [u8; 16] {
        let mut text = String::with_capacity(self.0.json_len);
        // None of these can hold a control character, so NUL parts them without doubt.
        for part in [self.source(), self.id(), self.kind(), &self.attribute("subject").unwrap_or_default()] {
            text.push_str(part);
            text.push('\0');
        }
        if self.kind() == kafka::WRAPPED_TYPE {
            // Its id is an offset, which is used again by a new topic, or by a partition that lost its tail.
            text.extend([&*self.attribute("time").unwrap_or_default(), "\0"]);
            if let Some(epoch) = self.attribute("leaderepoch") {
                text.extend([&*epoch, "\0"]);
            }
        }
        match &self.0.payload {
            Payload::None | Payload::Null => {}
            Payload::Json(range) => raw::push_canonical(&mut text, self.slice(range)),
            Payload::Base64(range) => text.extend(["\0", self.slice(range)]),
        }
        *blake3::hash(text.as_bytes()).as_bytes().first_chunk().expect("a hash has 32 bytes")
    }

    pub fn binary(&self) -> Binary<'_> {
        let (declared, attributes): (Vec<_>, _) = self.attributes().partition(|(name, _)| *name == CONTENT_TYPE);
        let declared = declared.first().map(|(_, value)| *value);
        let (content_type, body) = match &self.0.payload {
            Payload::None => (declared, Cow::default()),
            Payload::Null => (declared.or(Some(JSON)), b"null".into()),
            Payload::Base64(range) => (declared, BASE64.decode(self.slice(range)).expect("we encoded it").into()),
            Payload::Json(range) => {
                let json = self.slice(range);
                let body = match declared.filter(|declared| !is_json(declared)).and_then(|_| raw::string(json)) {
                    Some(text) => text.into_owned().into_bytes().into(),
                    None => json.as_bytes().into(),
                };
                (declared.or(Some(JSON)), body)
            }
        };
        Binary { attributes, content_type, body }
    }

    fn slice(&self, range: &Range<usize>) -> &str {
        &self.0.text[range.clone()]
    }
}

impl Binary<'_> {
    /// Hands `each` the attributes, with a binding's prefix on their names.
    fn each_header(&self, prefix: &str, mut each: impl FnMut(&str, &str)) {
        let mut header = String::with_capacity(32) + prefix;
        for (name, value) in &self.attributes {
            header.truncate(prefix.len());
            header.push_str(name);
            each(&header, value);
        }
    }
}

impl PartialEq for Event {
    fn eq(&self, other: &Event) -> bool {
        self.json() == other.json()
    }
}

impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.json())
    }
}

impl Serialize for Event {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serde_json::from_str::<&RawValue>(self.json()).map_err(serde::ser::Error::custom)?.serialize(serializer)
    }
}

impl Refusal {
    /// The HTTP status: 400, 413 or 415.
    pub fn status(&self) -> u16 {
        match self {
            Refusal::Malformed(_) => 400,
            Refusal::TooLarge(_) => 413,
            Refusal::UnsupportedFormat(_) => 415,
        }
    }

    pub fn invalid(&self) -> &Invalid {
        let (Refusal::Malformed(invalid) | Refusal::TooLarge(invalid) | Refusal::UnsupportedFormat(invalid)) = self;
        invalid
    }
}

/// Whether a `traceparent` is safe to pass on in a header.
pub(crate) fn is_trace(text: &str) -> bool {
    (1..=128).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-')
}

fn check_size(bytes: usize, max_bytes: usize) -> Result<(), Invalid> {
    if bytes <= max_bytes {
        return Ok(());
    }
    Err(Invalid::new(format!("the event has {bytes} bytes, and the limit is {max_bytes}"))
        .fix("send a reference to the payload, or raise the limit"))
}

fn strip_prefix_ignoring_case<'a>(text: &'a str, prefix: &str) -> Option<&'a str> {
    text.split_at_checked(prefix.len()).filter(|(head, _)| head.eq_ignore_ascii_case(prefix)).map(|(_, rest)| rest)
}

/// A media type without its parameters.
fn essence(content_type: &str) -> &str {
    content_type.split_once(';').map_or(content_type, |(essence, _)| essence).trim()
}

fn is_json(content_type: &str) -> bool {
    essence(content_type).rsplit_once(['/', '+']).is_some_and(|(_, suffix)| suffix.eq_ignore_ascii_case("json"))
}

#[derive(PartialEq)]
enum Mode {
    Batch,
    Structured,
    Binary,
}

impl Mode {
    fn of(content_type: Option<&str>) -> Result<Mode, Refusal> {
        let content_type = essence(content_type.unwrap_or_default());
        let Some(rest) = strip_prefix_ignoring_case(content_type, "application/cloudevents") else {
            return Ok(Mode::Binary);
        };
        let (mode, format) =
            strip_prefix_ignoring_case(rest, "-batch").map_or((Mode::Structured, rest), |format| (Mode::Batch, format));
        if format.is_empty() || format.eq_ignore_ascii_case("+json") {
            return Ok(mode);
        }
        let invalid = Invalid::new(format!("the event format {content_type:?} is not supported"));
        Err(Refusal::UnsupportedFormat(invalid.fix("send application/cloudevents+json, or use binary mode")))
    }
}

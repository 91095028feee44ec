//! Cuts a text into entries, one for each definition, and parses each alone: a fault in one hides nothing in the others.

mod json;
mod position;
mod strict;
mod yaml;

use std::borrow::Cow;

use serde_json::Value;

use crate::Invalid;
pub(super) use position::{Origin, locate};

const MAX_ENTRY_BYTES: usize = 8 << 20;

pub(super) struct Entry<'a> {
    /// Whole lines, or JSON with nothing round it. [`join`] relies on that.
    pub source: Cow<'a, str>,
    pub origin: Option<Origin>,
    pub value: Value,
    pub json: String,
}

impl<'a> Entry<'a> {
    pub fn without_origin(json: &'a str) -> Result<Entry<'a>, Invalid> {
        let piece = Piece { source: json, is_json: true };
        let entry = piece.parse(Origin::START).map_err(|error| Invalid { position: None, ..error })?;
        Ok(Entry { origin: None, ..entry })
    }
}

/// One definition's part of a text.
struct Piece<'a> {
    source: &'a str,
    is_json: bool,
}

impl<'a> Piece<'a> {
    fn parse(&self, origin: Origin) -> Result<Entry<'a>, Invalid> {
        let source = self.source;
        // An array is still whole only if its syntax is broken, and then that is the fault to report.
        if source.len() > MAX_ENTRY_BYTES && !(self.is_json && source.trim_start().starts_with('[')) {
            let error = Invalid::new(format!("the definition is larger than {} MiB", MAX_ENTRY_BYTES >> 20));
            return Err(origin.place(error.fix("pass large data by reference, such as a URL")));
        }
        let source = match (source.ends_with('\n'), self.is_json) {
            (false, false) => Cow::Owned(format!("{source}\n")),
            _ => Cow::Borrowed(source),
        };
        let value = if self.is_json { json::parse(&source) } else { yaml::parse(&source) };
        let value = value.map_err(|error| origin.place(error))?;
        let json = if self.is_json { json::compact(&source) } else { value.to_string() };
        Ok(Entry { source, origin: Some(origin), value, json })
    }
}

pub(super) fn stored(json: &str) -> Result<Value, Invalid> {
    json::parse(json)
}

/// YAML also ends a line at a lone carriage return. The code that counts and cuts lines knows only line feeds.
pub(super) fn with_line_feeds(text: &str) -> Cow<'_, str> {
    if text.split('\r').skip(1).all(|rest| rest.starts_with('\n')) {
        return text.into();
    }
    text.replace("\r\n", "\n").replace('\r', "\n").into()
}

/// The reverse of [`entries`]. Unlike `---`, an end marker leaves the comments below it with their own document.
pub(super) fn join<'a>(sources: impl Iterator<Item = &'a str>) -> String {
    sources
        .flat_map(|source| if source.ends_with('\n') { ["...\n", source, ""] } else { ["...\n[", source, "]\n"] })
        .collect()
}

pub(super) fn entries(text: &str) -> impl Iterator<Item = Result<Entry<'_>, Invalid>> {
    let text = text.trim_start_matches('\u{feff}');
    let nul = text.find('\0').map(|offset| {
        let error = Invalid::new("the text holds a NUL character").fix("remove it, or save the file as UTF-8");
        Origin::START.after(&text[..offset]).place(error)
    });
    let documents = if nul.is_some() { Vec::new() } else { yaml::documents(text) };
    let pieces = documents.into_iter().flat_map(|source| {
        let is_json = json::is_json(source);
        let items = is_json.then(|| json::items(source)).into_iter().flatten();
        items.chain((!is_json).then_some(source)).map(move |source| Piece { source, is_json })
    });
    let (mut origin, mut passed) = (Origin::START, 0);
    let entries = pieces.filter_map(move |piece| {
        let offset = piece.source.as_ptr().addr() - text.as_ptr().addr();
        origin = origin.after(&text[passed..offset]);
        passed = offset;
        let entry = piece.parse(origin);
        let is_empty_document = !piece.is_json && entry.as_ref().is_ok_and(|entry| entry.value.is_null());
        (!is_empty_document).then_some(entry)
    });
    nul.map(Err).into_iter().chain(entries)
}

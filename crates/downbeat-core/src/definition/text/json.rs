//! Definitions written as JSON.

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;
use serde_json::value::RawValue;

use super::strict::{self, Strict};
use crate::Invalid;
use crate::event::raw::push_compact;

/// Whether a text opens as JSON does. YAML would take broken JSON too, and read a mistyped `tru` as a word.
pub(super) fn is_json(text: &str) -> bool {
    let text = text.trim_start();
    let inside = text.trim_start_matches(|c: char| c == '[' || c == '{' || c.is_whitespace());
    text.starts_with(['[', '{']) && (inside.is_empty() || inside.starts_with(['"', ']', '}']))
}

/// The text of each item of an array. Any other text is its own only item.
///
/// They are found one by one, since a list of millions of tiny items would take twenty times the text's memory.
pub(super) fn items(text: &str) -> impl Iterator<Item = &str> {
    let mut rest = Some(text).filter(|text| serde_json::from_str::<Vec<IgnoredAny>>(text).is_ok());
    let whole = rest.is_none().then(|| if text.ends_with('\n') { text } else { text.trim_ascii() });
    whole.into_iter().chain(std::iter::from_fn(move || {
        let next = rest?.trim_ascii_start().strip_prefix(['[', ','])?.trim_ascii_start();
        let item = <&RawValue>::deserialize(&mut serde_json::Deserializer::from_str(next)).ok()?.get();
        rest = Some(&next[item.len()..]);
        Some(item)
    }))
}

pub(super) fn parse(text: &str) -> Result<Value, Invalid> {
    serde_json::from_str(text).map(|Strict(value)| value).map_err(|error| {
        let message = error.to_string();
        let cause = message.rsplit_once(" at line ").map_or(&*message, |(cause, _)| cause);
        // serde_json counts columns in bytes.
        let line = text.split('\n').nth(error.line().saturating_sub(1)).unwrap_or_default();
        let column = line.char_indices().take_while(|(offset, _)| *offset < error.column()).count();
        let invalid = Invalid::new(format!("invalid JSON: {cause}")).fix(strict::fix(cause).unwrap_or(
            "look for a missing or extra comma, quote or bracket just before this; JSON has no comments or NaN",
        ));
        Invalid { position: Some((error.line().max(1) as u32, column.max(1) as u32)), ..invalid }
    })
}

/// Valid JSON without its whitespace. Printing the parsed value would round long numbers.
pub(super) fn compact(text: &str) -> String {
    let mut compact = String::with_capacity(text.len());
    push_compact(&mut compact, text);
    compact
}

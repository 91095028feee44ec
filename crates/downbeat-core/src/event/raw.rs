//! Reads JSON text one level at a time, so that a payload is never turned into a tree just to find one field.

use std::borrow::Cow;
use std::fmt;

use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;
use smallvec::SmallVec;

/// The most zeros that a number is padded with before it is written with an exponent.
const MAX_PADDING: i64 = 64;

/// An object's members, sorted by name. Each value is still JSON text.
#[derive(Default)]
pub(crate) struct Members<'a> {
    list: SmallVec<[(Cow<'a, str>, &'a str); 8]>,
    /// A name that came more than once. Its last value is kept, as jq does.
    pub repeated: Option<String>,
}

impl<'a> Members<'a> {
    /// Nothing unless `json` is an object.
    pub fn of(json: &'a str) -> Option<Members<'a>> {
        json.starts_with('{').then(|| serde_json::from_str(json).ok())?
    }

    pub fn get(&self, name: &str) -> Option<&'a str> {
        self.list.binary_search_by(|(found, _)| (**found).cmp(name)).ok().map(|index| self.list[index].1)
    }

    pub fn iter(&self) -> impl Iterator<Item = &(Cow<'a, str>, &'a str)> {
        self.list.iter()
    }
}

#[derive(serde::Deserialize)]
struct Name<'a>(#[serde(borrow)] Cow<'a, str>);

impl<'de> Deserialize<'de> for Members<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(MembersVisitor)
    }
}

struct MembersVisitor;

impl<'de> Visitor<'de> for MembersVisitor {
    type Value = Members<'de>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a JSON object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Members<'de>, A::Error> {
        let mut members = Members::default();
        while let Some((Name(name), value)) = map.next_entry::<Name, &RawValue>()? {
            members.list.push((name, value.get()));
        }
        members.list.sort_by(|a, b| a.0.cmp(&b.0));
        members.list.dedup_by(|later, kept| {
            let same = later.0 == kept.0;
            if same {
                kept.1 = later.1;
                members.repeated = Some(kept.0.to_string());
            }
            same
        });
        Ok(members)
    }
}

/// The text of a JSON string; nothing for any other value.
pub(crate) fn string(json: &str) -> Option<Cow<'_, str>> {
    let inner = json.strip_prefix('"')?.strip_suffix('"')?;
    if inner.contains('\\') { serde_json::from_str(json).ok().map(Cow::Owned) } else { Some(Cow::Borrowed(inner)) }
}

pub(crate) fn push_quoted(out: &mut String, text: &str) {
    if text.bytes().fold(false, |found, byte| found | (byte < b' ') | (byte == b'"') | (byte == b'\\')) {
        out.push_str(&serde_json::Value::from(text).to_string());
    } else {
        out.push('"');
        out.push_str(text);
        out.push('"');
    }
}

/// Copies valid JSON without the white space between its tokens. Returns how deeply it is nested.
pub(crate) fn push_compact(out: &mut String, json: &str) -> usize {
    let bytes = json.as_bytes();
    let (mut at, mut copied, mut depth, mut deepest) = (0, 0, 0, 0);
    while at < bytes.len() {
        match bytes[at] {
            b'"' => at = end_of_string(json, at + 1),
            b'{' | b'[' => {
                depth += 1;
                deepest = deepest.max(depth);
            }
            b'}' | b']' => depth -= 1,
            b' ' | b'\t' | b'\r' | b'\n' => {
                out.push_str(&json[copied..at]);
                copied = at + 1;
            }
            _ => {}
        }
        at += 1;
    }
    out.push_str(&json[copied..]);
    deepest
}

fn end_of_string(json: &str, mut from: usize) -> usize {
    while let Some(offset) = json[from..].find('"') {
        let quote = from + offset;
        if json[from..quote].bytes().rev().take_while(|&byte| byte == b'\\').count() % 2 == 0 {
            return quote;
        }
        from = quote + 1;
    }
    json.len()
}

/// Writes compact JSON in the one spelling that all equal values share: members sorted, numbers and escapes normal.
pub(crate) fn push_canonical(out: &mut String, json: &str) {
    if let Some(members) = Members::of(json) {
        out.push('{');
        for (index, (name, value)) in members.iter().enumerate() {
            out.push_str(if index == 0 { "" } else { "," });
            push_quoted(out, name);
            out.push(':');
            push_canonical(out, value);
        }
        out.push('}');
    } else if let Some(Ok(items)) = json.starts_with('[').then(|| serde_json::from_str::<Vec<&RawValue>>(json)) {
        out.push('[');
        for (index, item) in items.iter().enumerate() {
            out.push_str(if index == 0 { "" } else { "," });
            push_canonical(out, item.get());
        }
        out.push(']');
    } else if let Some(Cow::Owned(unescaped)) = string(json) {
        push_quoted(out, &unescaped);
    } else {
        out.push_str(normal_number(json).as_deref().unwrap_or(json));
    }
}

pub(crate) fn canonical(json: &str) -> Cow<'_, str> {
    if json.starts_with(['{', '[']) || json.contains('\\') {
        let mut out = String::with_capacity(json.len());
        push_canonical(&mut out, json);
        return Cow::Owned(out);
    }
    normal_number(json).map_or(Cow::Borrowed(json), Cow::Owned)
}

/// A value as keys and attributes compare it: a string is its text, so `1`, `1.0` and `"1"` agree.
pub(crate) fn canonical_text(json: &str) -> Cow<'_, str> {
    string(json).unwrap_or_else(|| canonical(json))
}

/// Respells a number by moving digits, so that no precision is lost. Nothing if it is no number, or needs no change.
fn normal_number(json: &str) -> Option<String> {
    let (sign, unsigned) = json.strip_prefix('-').map_or(("", json), |rest| ("-", rest));
    let is_short_integer = || unsigned.len() < 20 && json != "-0" && unsigned.bytes().all(|byte| byte.is_ascii_digit());
    if !unsigned.starts_with(|first: char| first.is_ascii_digit()) || is_short_integer() {
        return None;
    }
    let (mantissa, exponent) = unsigned.split_once(['e', 'E']).unwrap_or((unsigned, "0"));
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let all = [whole, fraction].concat();
    let digits = all.trim_matches('0');
    let leading_zeros = all.len() - all.trim_start_matches('0').len();
    let point = whole.len() as i64 - leading_zeros as i64 + i64::from(exponent.parse::<i32>().ok()?);
    let after = point - digits.len() as i64;
    let zeros = |count: i64| "0".repeat(count.unsigned_abs() as usize);
    Some(if digits.is_empty() {
        "0".to_owned()
    } else if after > MAX_PADDING || point < -MAX_PADDING {
        format!("{sign}{digits}e{after}")
    } else if after >= 0 {
        format!("{sign}{digits}{}", zeros(after))
    } else if point <= 0 {
        format!("{sign}0.{}{digits}", zeros(point))
    } else {
        let (whole, fraction) = digits.split_at(point as usize);
        format!("{sign}{whole}.{fraction}")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_values_have_one_spelling() {
        for (json, expected) in [
            ("1.0", "1"),
            ("-0", "0"),
            ("0.00e5", "0"),
            ("1.50", "1.5"),
            ("-15e-1", "-1.5"),
            ("12E+2", "1200"),
            ("0.0120", "0.012"),
            ("123456789012345678901234567890.0", "123456789012345678901234567890"),
            ("10e999", "1e1000"),
            (r#""\u00e9\/\n""#, "\"é/\\n\""),
            (r#"{"b":[1.0,{"d":1,"c":2}],"a":1,"a":null}"#, r#"{"a":null,"b":[1,{"c":2,"d":1}]}"#),
        ] {
            assert_eq!(canonical(json), expected);
        }
    }

    #[test]
    fn compacting_leaves_strings_alone() {
        let mut out = String::new();
        assert_eq!(push_compact(&mut out, "{ \"a \\\" [\\\\\" :\r\n\t[ \"é é\" , 1 ] }"), 2);
        assert_eq!(out, r#"{"a \" [\\":["é é",1]}"#);
    }
}

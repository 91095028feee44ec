//! Finds and swaps text inside values.

use std::collections::{BTreeSet, HashSet};

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use downbeat_core::expr::Datum;

use super::REMOVED;
use crate::template::percent_encoded;

/// Texts to look for, and what to put in their place.
pub type Swaps = Vec<(String, String)>;

/// The other ways in which a server is likely to echo a text.
pub fn encodings(text: &str) -> impl Iterator<Item = (String, String)> {
    let json = Datum::from(text).to_json();
    let json = &json[1..json.len() - 1];
    let forms = [
        percent_encoded(text).into(),
        url::form_urlencoded::byte_serialize(text.as_bytes()).collect(),
        STANDARD_NO_PAD.encode(text),
        json.replace('/', "\\/"),
        json.to_owned(),
    ];
    BTreeSet::from(forms).into_iter().filter(move |form| form != text).map(|form| (form, REMOVED.into()))
}

/// Swaps in one pass, the longest first where two start together. `None` if there is nothing to swap.
pub fn swap(text: &str, swaps: &Swaps) -> Option<String> {
    let mut found = Vec::new();
    for (from, to) in swaps {
        found.extend(text.match_indices(from.as_str()).map(|(start, _)| (start, std::cmp::Reverse(from.len()), to)));
    }
    found.sort();
    let (mut swapped, mut done) = (String::new(), 0);
    for (start, length, to) in &found {
        if *start >= done {
            swapped.extend([&text[done..*start], to]);
            done = start + length.0;
        }
    }
    (!found.is_empty()).then(|| swapped + &text[done..])
}

/// Changes strings and keys. What `change` leaves alone stays shared with the original.
pub fn map_strings(value: &Datum, change: &impl Fn(&str) -> Option<Datum>) -> Datum {
    fn changed(value: &Datum, change: &impl Fn(&str) -> Option<Datum>) -> Option<Datum> {
        if let Some(items) = value.as_array() {
            let new: Vec<_> = items.iter().map(|item| changed(item, change)).collect();
            new.iter().flatten().next()?;
            return Some(new.into_iter().zip(items).map(|(new, old)| new.unwrap_or_else(|| old.clone())).collect());
        }
        let Some(members) = value.as_object() else { return change(value.as_str()?) };
        let new: Vec<_> = members.iter().map(|(key, member)| (change(key), changed(member, change))).collect();
        new.iter().find(|(key, member)| key.is_some() || member.is_some())?;
        Some(Datum::object(new.into_iter().zip(members).map(|((key, member), old)| {
            (key.map_or_else(|| old.0.clone(), |key| key.to_text().into()), member.unwrap_or_else(|| old.1.clone()))
        })))
    }
    changed(value, change).unwrap_or_else(|| value.clone())
}

pub fn strings(value: &Datum) -> HashSet<&str> {
    let (mut found, mut unvisited) = (HashSet::new(), vec![value]);
    while let Some(value) = unvisited.pop() {
        found.extend(value.as_str());
        unvisited.extend(value.as_array().into_iter().flatten());
        unvisited.extend(value.as_object().into_iter().flat_map(|members| members.values()));
    }
    found
}

//! The schema against the parser, which lists the keys and words that it knows when it meets one that it does not.

use std::collections::BTreeSet;

use downbeat_core::definition::{SCHEMA, read};
use serde_json::{Value, json};

use crate::{document, with};

const STRANGE: &str = "zzzzzzzz";

/// Builds a whole definition around the value that is being probed.
type Wrap<'a> = &'a dyn Fn(Value) -> Value;

fn known_to_parser(definition: Value) -> BTreeSet<String> {
    let errors = read(&definition.to_string()).unwrap_err();
    let error = errors.iter().find(|error| error.cause.contains(STRANGE)).unwrap_or_else(|| panic!("{errors:?}"));
    let list = error.fix.as_ref().and_then(|fix| fix.strip_prefix("use one of ")).unwrap_or_else(|| panic!("{error}"));
    list.split(", ").map(str::to_owned).collect()
}

/// Compares every closed mapping and every choice of words from `node` down, and counts them.
fn compare(root: &Value, node: &Value, wrap: Wrap) -> usize {
    if let Some(pointer) = node["$ref"].as_str() {
        return compare(root, root.pointer(&pointer[1..]).expect(pointer), wrap);
    }
    let mut compared = 0;
    if let Some(words) = node["enum"].as_array() {
        let words = words.iter().map(|word| word.as_str().unwrap().to_owned()).collect();
        assert_eq!(known_to_parser(wrap(json!(STRANGE))), words);
        compared += 1;
    }
    let properties = node["properties"].as_object().cloned().unwrap_or_default();
    if node["additionalProperties"] == false {
        assert_eq!(known_to_parser(wrap(json!({STRANGE: 1}))), properties.keys().cloned().collect());
        compared += 1;
    }
    for (key, child) in &properties {
        let beside = if key == "read" { json!({"on": {"any": []}}) } else { json!({}) };
        compared += compare(root, child, &|value| wrap(with(beside.clone(), json!({key: value}))));
    }
    for choice in node["anyOf"].as_array().into_iter().flatten() {
        compared += compare(root, choice, wrap);
    }
    if node["items"].is_object() {
        compared += compare(root, &node["items"], &|value| wrap(json!([value])));
    }
    if node["additionalProperties"].is_object() {
        compared += compare(root, &node["additionalProperties"], &|value| wrap(json!({"any": value})));
    }
    compared
}

#[test]
fn the_schema_knows_the_keys_and_words_that_the_parser_knows() {
    let root: Value = serde_json::from_str(SCHEMA).unwrap();
    let part = |pointer: &str, wrap: Wrap| compare(&root, root.pointer(pointer).unwrap(), wrap);
    let on = json!({"schedule": {"on": {"any": []}}});
    assert!(part("/$defs/downbeat", &|block| document(block, on.clone())) > 25);
    assert!(
        part("/$defs/document/properties/schedule", &|schedule| document(json!({}), json!({"schedule": schedule}))) > 3
    );
    assert_eq!(part("/$defs/calendarFile", &|file| with(json!({"calendar": {}}), file)), 3);
}

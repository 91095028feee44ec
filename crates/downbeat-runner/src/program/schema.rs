//! Reads a JSON Schema. Checking against one cannot be stopped midway, so its size is bounded beforehand.

use downbeat_core::Invalid;
use downbeat_core::fields::{self, Fields, Report};
use jsonschema::{PatternOptions, Validator};
use serde_json::Value;

const MOST_PARTS: usize = 10_000;
const MOST_LEVELS: usize = 64;
const REFERENCES: [&str; 3] = ["$ref", "$dynamicRef", "$recursiveRef"];

pub fn read(value: &Value, report: &mut Report) -> Option<Box<Validator>> {
    let fields = Fields::closed(value, &["format", "document", "resource"], report)?;
    if fields.optional("format", report, fields::text).is_some_and(|format| format.split(':').next() != Some("json")) {
        report.refuse("format", "the built-in runner checks only JSON Schema", "use the format json");
    }
    if fields.has("resource") {
        report.refuse("resource", "the built-in runner fetches no schemas", "put the schema in `document`");
        return None;
    }
    fields.required("document", report, |document| {
        measure(document, document, 0, &mut 0)?;
        let built = jsonschema::options().with_pattern_options(PatternOptions::regex()).build(document);
        built.map(Box::new).map_err(|error| Invalid::new(format!("not a usable JSON Schema: {error}")))
    })
}

/// Counts the parts of a schema as if each reference were written out.
fn measure(document: &Value, part: &Value, level: usize, parts: &mut usize) -> Result<(), Invalid> {
    *parts += 1;
    if level > MOST_LEVELS || *parts > MOST_PARTS {
        let cause = format!(
            "the schema refers to itself, or goes past the limit of {MOST_PARTS} parts and {MOST_LEVELS} levels"
        );
        return Err(Invalid::new(cause).fix("describe only the fields that the workflow uses"));
    }
    let mut children: Vec<&Value> = part.as_array().into_iter().flatten().collect();
    children.extend(part.as_object().into_iter().flat_map(|members| members.values()));
    for reference in REFERENCES.iter().filter_map(|key| part.get(key)?.as_str()) {
        children.push(reference.strip_prefix('#').and_then(|pointer| document.pointer(pointer)).ok_or_else(|| {
            Invalid::new(format!("{} is not in this JSON Schema", fields::quoted(reference)))
                .fix("write one such as #/$defs/name")
        })?);
    }
    children.into_iter().try_for_each(|child| measure(document, child, level + 1, parts))
}

//! A Serverless Workflow 1.0 document: its identity and its triggers. What is inside `do` is the runner's to read.

use semver::Version;
use serde_json::Value;

use super::block::{Block, Surroundings};
use super::envelopes::warn_of_payload_reads;
use super::triggers::{self, Triggers};
use crate::Invalid;
use crate::fields::{self, Fields, Report, expected};
use crate::schedule::Schedule;
use crate::target::Target;

pub(super) const BLOCK_PATH: &str = "document.metadata.downbeat";

pub(super) fn full_name(namespace: &str, name: &str) -> String {
    format!("{namespace}.{name}")
}

pub(super) fn read(fields: Fields, report: &mut Report) -> Option<(Schedule, Version)> {
    warn_of_payload_reads(fields, report);
    if !fields.has("document") {
        report.refuse("document", "it is missing", "add one with dsl, namespace, name and version");
    }
    let header = fields.nested("document", report, Fields::open)?;
    let (name, version, block) = report.within("document", |report| {
        header.required("dsl", report, dsl);
        let (name, version) = (name(header, report), header.required("version", report, version));
        let metadata = header.nested("metadata", report, Fields::open).unwrap_or(Fields::none());
        (name, version, report.within("metadata", |report| Block::read(metadata, Surroundings::of_document(), report)))
    });
    let Triggers { timers, after, on } = block.triggers(BLOCK_PATH, fields.has("schedule"), report, |report| {
        let read = |value| report.within("schedule", |report| block.schedule(value, triggers::DOCUMENT_KEYS, report));
        fields.0.get("schedule").and_then(read).unwrap_or_default()
    });
    let runs_itself = match &block.target {
        Some(Target::Workflow(Some(other))) => name.as_deref() == Some(other),
        _ => !block.has("target"),
    };
    if runs_itself && fields.get("do").and_then(Value::as_array).is_none_or(Vec::is_empty) {
        report.refuse("do", "there is no list of tasks to run", format!("add one, or set {BLOCK_PATH}.target"));
    }
    let target = block.target.filter(|_| !runs_itself).unwrap_or(Target::Workflow(None));
    let (name, policies) = (name?.into(), block.policies);
    let schedule =
        Schedule { name, timers, after, on, start: None, end: None, target, request: None, policies, paused: false };
    Some((schedule, version?))
}

fn name(header: Fields, report: &mut Report) -> Option<String> {
    let namespace = header.required("namespace", report, fields::name);
    let name = header.required("name", report, fields::name);
    let name = full_name(namespace?, name?);
    report.keep(fields::check_name(&name).map_err(|error| error.within("name"))).map(|()| name)
}

fn version(value: &Value) -> Result<Version, Invalid> {
    let version = value.as_str().and_then(|text| text.trim().parse().ok());
    version.ok_or_else(|| expected("a semantic version", value).fix("write three numbers, such as '1.0.0'"))
}

fn dsl(value: &Value) -> Result<(), Invalid> {
    match version(value)? {
        Version { major: 1, .. } => Ok(()),
        other => Err(Invalid::new(format!("version {other} of the language is not supported")).fix("use '1.0.3'")),
    }
}

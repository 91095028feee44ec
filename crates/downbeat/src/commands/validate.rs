//! `downbeat validate`: checks files without a server.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use serde_json::json;

use super::exit::report_notes;
use crate::files::{self, Files};
use crate::terminal::words::counted;
use crate::terminal::{self, GOOD, Line, Table};

#[derive(Debug, clap::Args)]
pub struct Validate {
    /// Files and folders; - is standard input
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
}

impl Validate {
    pub fn run(self, json: bool) -> Result<()> {
        let files = files::read(&self.paths);
        match &files {
            Ok(files) if json => terminal::print_json(&report(files)),
            Ok(files) => print(files),
            Err(faults) if json => terminal::print_json(&json!({"valid": false, "errors": faults.0})),
            Err(_) => {}
        }
        require_definitions(&files?)
    }
}

pub fn require_definitions(files: &Files) -> Result<()> {
    ensure!(
        !files.is_empty(),
        "no definitions were found; a folder's must be in files that end in .json, .yaml or .yml"
    );
    Ok(())
}

fn print(files: &Files) {
    report_notes(&files.passed_over, files.warnings());
    if files.is_empty() {
        return;
    }
    let mut table = Table::new(&["NAME", "WHEN", "STARTS"]);
    for schedule in files.parsed.definitions.iter().map(|definition| &definition.schedule) {
        table.row([&schedule.name, &*schedule.describe_trigger(), &schedule.describe_target()]);
    }
    files.parsed.calendars.iter().for_each(|calendar| table.row([&calendar.name, "a calendar"]));
    table.print();
    let count = files.parsed.definitions.len() + files.parsed.calendars.len();
    let summary = format!(": {} in {}", counted(count, "definition"), counted(files.len(), "file"));
    terminal::print(Line::styled(GOOD, "Valid") + summary);
}

fn report(files: &Files) -> serde_json::Value {
    let schedules = files.parsed.definitions.iter().map(|definition| {
        let schedule = &definition.schedule;
        let (trigger, target) = (schedule.describe_trigger(), schedule.describe_target());
        json!({"name": schedule.name, "dialect": definition.dialect, "trigger": trigger, "target": target})
    });
    json!({
        "valid": !files.is_empty(),
        "schedules": schedules.collect::<Vec<_>>(),
        "calendars": files.parsed.calendars.iter().map(|calendar| &calendar.name).collect::<Vec<_>>(),
        "errors": [],
        "warnings": files.warnings().collect::<Vec<_>>(),
        "passedOver": files.passed_over.iter().map(|fault| &fault.file).collect::<Vec<_>>(),
    })
}

//! What became of each schedule.

use anyhow::{Result, ensure};
use downbeat_core::{Invalid, Time};
use serde::Serialize;

use crate::terminal::words::counted;
use crate::terminal::{self, BAD, FAINT, GOOD, Line, NOTABLE, Table};

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Outcome {
    /// It is here, paused, and still running on Conductor.
    Imported,
    CutOver,
    StaysPaused,
    AlreadyMoved,
    NotTaken,
}

#[derive(Serialize)]
pub struct Entry {
    pub name: String,
    pub outcome: Outcome,
    /// After a cut-over, Downbeat runs every slot later than this.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub after: Option<Time>,
    pub notes: Vec<String>,
}

impl Entry {
    pub fn new(name: &str) -> Entry {
        Entry { name: name.to_owned(), outcome: Outcome::Imported, after: None, notes: Vec::new() }
    }

    pub fn fail(&mut self, error: &anyhow::Error) {
        self.outcome = Outcome::NotTaken;
        self.notes.insert(0, error.downcast_ref().map_or_else(|| format!("{error:#}"), without_subject));
    }
}

pub fn without_subject(invalid: &Invalid) -> String {
    Invalid { subject: None, position: None, ..invalid.clone() }.to_string()
}

/// Fails if a schedule was not taken.
pub fn print(entries: &[Entry], dry_run: bool, json: bool) -> Result<()> {
    let count = |outcome| entries.iter().filter(|entry| entry.outcome == outcome).count();
    if json {
        terminal::print_json(&serde_json::json!({ "dryRun": dry_run, "schedules": entries }));
    } else {
        let mut table = Table::new(&["SCHEDULE", "OUTCOME", "NOTES"]);
        for Entry { name, outcome, after, notes } in entries {
            let outcome = match outcome {
                Outcome::Imported => Line::styled(GOOD, "imported, paused"),
                Outcome::CutOver => Line::styled(GOOD, "cut over"),
                Outcome::StaysPaused => Line::styled(NOTABLE, "stays paused"),
                Outcome::AlreadyMoved => Line::styled(FAINT, "already moved"),
                Outcome::NotTaken => Line::styled(BAD, "not taken"),
            };
            let after = after.map(|after| format!("carries on after {after}"));
            table.row([
                name.into(),
                outcome,
                after.into_iter().chain(notes.iter().cloned()).collect::<Vec<_>>().join("; ").into(),
            ]);
        }
        table.print();
        if dry_run {
            terminal::note("This was a dry run: nothing was changed.");
        } else if count(Outcome::Imported) > 0 {
            terminal::note("To stop these schedules on Conductor and carry on here, add --cut-over.");
        }
    }
    let left = count(Outcome::NotTaken);
    ensure!(left == 0, "{left} of {} could not be taken", counted(entries.len(), "schedule"));
    Ok(())
}

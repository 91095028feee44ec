//! `downbeat apply`: saves files to a server, all of them or none.

use std::collections::HashSet;
use std::path::PathBuf;

use anstyle::{AnsiColor, Style};
use anyhow::Result;
use downbeat_core::Time;
use downbeat_engine::{ChangeKind, Diff};
use reqwest::Method;
use reqwest::header::CONTENT_TYPE;
use similar::ChangeTag;

use super::exit::report_notes;
use super::validate::require_definitions;
use crate::api::views::{Applied, ApplyQuery, ChangeView};
use crate::client::{Client, ClientError};
use crate::files::{self, Faults, Files};
use crate::layout::{self, Hunk};
use crate::terminal::{self, BAD, FAINT, GOOD, Line, NOTABLE, words};

const MOST_WARNED_SINGLY: usize = 20;
const KINDS: [(ChangeKind, &str, Style); 5] = [
    (ChangeKind::Created, "created", GOOD),
    (ChangeKind::Updated, "updated", NOTABLE),
    (ChangeKind::Deleted, "deleted", BAD),
    (ChangeKind::Superseded, "superseded", NOTABLE),
    (ChangeKind::Unchanged, "unchanged", FAINT),
];

#[derive(Debug, clap::Args)]
pub struct Apply {
    /// Files and folders; - is standard input
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Change nothing; show the differences, and how the next runs would move
    #[arg(long)]
    dry_run: bool,
    /// Make them the members of this set
    #[arg(long, value_name = "NAME")]
    set: Option<String>,
    /// Delete the set's members that these files do not hold
    #[arg(long, requires = "set")]
    prune: bool,
}

impl Apply {
    pub async fn run(self, client: &Client) -> Result<()> {
        let reading = terminal::spinner("Reading");
        let files = files::read(&self.paths)?;
        drop(reading);
        report_notes(&files.passed_over, []);
        // An empty folder is more often a wrong path than a wish to prune everything.
        require_definitions(&files)?;
        let applied =
            send(client, &files, &ApplyQuery { dry_run: self.dry_run, set: self.set, prune: self.prune }).await?;
        if client.json {
            terminal::print_json(&applied)
        } else {
            print(&applied)
        }
        Ok(())
    }
}

/// Prints the warnings. They, and the server's refusals, point into the files.
pub async fn send(client: &Client, files: &Files, query: &ApplyQuery) -> Result<Applied> {
    let count = words::counted(files.parsed.definitions.len() + files.parsed.calendars.len(), "definition");
    let applying = terminal::spinner(&format!("Applying {count}"));
    let request = client.request(Method::POST, &["apply"]).query(query).header(CONTENT_TYPE, "application/yaml");
    let applied: Applied = match client.send_when_admitted(request.body(files.parsed.to_text())).await {
        Err(ClientError::Refused { problem, .. }) if !problem.errors.is_empty() => {
            return Err(Faults(problem.errors.iter().map(|error| files.place(error)).collect()).into());
        }
        applied => applied?,
    };
    drop(applying);
    // A missing setting gives every definition the same warning.
    let (mut seen, mut repeats) = (HashSet::new(), 0);
    for warning in applied.changes.iter().flat_map(|change| &change.warnings) {
        if seen.insert(&warning.cause) || applied.changes.len() <= MOST_WARNED_SINGLY {
            terminal::warn(files.place(warning));
        } else {
            repeats += 1;
        }
    }
    if repeats > 0 {
        terminal::warn(format!("the same goes for {repeats} more; --json lists them"));
    }
    Ok(applied)
}

fn print(Applied { dry_run, changes }: &Applied) {
    let mut totals = Vec::new();
    for (kind, word, style) in KINDS {
        let of_kind: Vec<&ChangeView> = changes.iter().filter(|change| change.change == kind).collect();
        totals.extend((!of_kind.is_empty()).then(|| format!("{} {word}", of_kind.len())));
        for change in of_kind.into_iter().filter(|_| kind != ChangeKind::Unchanged) {
            let remark = match kind {
                ChangeKind::Superseded => " (a higher version came with it)",
                _ if change.calendar => " (calendar)",
                _ => "",
            };
            terminal::print(Line::styled(style, word) + " " + &change.name + remark);
            change.diff.iter().for_each(print_diff);
        }
    }
    let totals = totals.join(", ");
    terminal::print(if *dry_run {
        format!("Dry run, nothing saved. It would be: {totals}")
    } else {
        format!("Applied: {totals}")
    });
}

fn print_diff(Diff { source_before, source_after, next_before, next_after }: &Diff) {
    if let (Some(before), Some(after)) = (source_before, source_after) {
        for Hunk { header, lines } in layout::diff(before, after) {
            terminal::print(Line::styled(FAINT, format!("  {header}")));
            for (tag, line) in lines {
                let style = match tag {
                    ChangeTag::Delete => AnsiColor::Red.on_default(),
                    ChangeTag::Insert => GOOD,
                    ChangeTag::Equal => Style::new(),
                };
                terminal::print(Line::styled(style, format!("  {}", line.replace('\t', "    "))));
            }
        }
    }
    let list = |times: &[Time]| match times {
        [] => "none".to_owned(),
        _ => times.iter().map(Time::to_string).collect::<Vec<_>>().join("  "),
    };
    if source_before.is_some() && next_before != next_after {
        terminal::print(format!("  next runs now:   {}", list(next_before)));
        terminal::print(format!("  next runs after: {}", list(next_after)));
    } else if !next_after.is_empty() {
        let label = if source_before.is_some() { "next runs stay" } else { "next runs" };
        terminal::print(format!("  {label}: {}", list(next_after)));
    }
}

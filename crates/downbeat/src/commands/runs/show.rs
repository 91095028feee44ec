//! `downbeat runs show`.

use downbeat_core::run::{FailedAttempt, RunState};
use downbeat_core::run_id::RunId;
use downbeat_engine::Step;
use serde_json::value::RawValue;

use super::{explanation, state_of};
use crate::api::views::{RunDetail, RunView};
use crate::client::Client;
use crate::commands::arguments::now;
use crate::commands::exit::for_each;
use crate::commands::listing::{Listed, print_section};
use crate::terminal::{self, BAD, Line, STRONG, Table, words};

/// `--json` has the rest.
const JSON_CHARACTERS: usize = 500;
const STEP_CHARACTERS: usize = 100;
const EVENTS_SHOWN: usize = 5;

pub async fn show(client: &Client, ids: &[RunId]) -> anyhow::Result<()> {
    for_each(ids.iter().enumerate(), async |(index, id)| {
        let detail: RunDetail = client.get(&["runs", &id.to_string()]).await?;
        if client.json {
            terminal::print_json(&detail);
        } else {
            terminal::separate(index);
            print(&detail);
        }
        Ok(())
    })
    .await
}

fn print(RunDetail { summary: run, contents }: &RunDetail) {
    let now = now();
    let when = |time| words::instant_and_relative(time, now);
    let json = |value: &RawValue| words::shortened(value.get(), JSON_CHARACTERS);
    let started =
        run.started_at.map(|at| format!("{at}, {} after its slot", words::length(at.since(run.scheduled_at))));
    let was_meant_to_start = !matches!(run.state, RunState::Skipped | RunState::Missed);
    let events = serde_json::to_string(&contents.events).unwrap_or_default();
    let is_news = |input: &&RawValue| was_meant_to_start && input.get() != events;
    let mut table = Table::default();
    table.field("Run", Line::styled(STRONG, run.id.to_string()));
    table.field("Schedule", &run.schedule);
    table.field("State", state_of(run));
    table.optional_field("Reason", explanation(run));
    table.field("Cause", run.cause.name());
    table.field("Scheduled", when(run.scheduled_at));
    table.optional_field("Started", started);
    table.optional_field("Ended", run.ended_at.map(when));
    table.optional_field("Attempts", (run.attempts > 0).then(|| run.attempts.to_string()));
    table.optional_field("Next attempt", run.next_attempt_at.map(when));
    table.optional_field("Waits until", contents.wakes_at.map(when));
    table.field("Target", &contents.target);
    table.optional_field("Workflow id", run.workflow_id.as_ref());
    for (label, other) in [("Backfill", run.backfill), ("Retry of", run.retry_of), ("Retried as", run.retried_as)] {
        table.optional_field(label, other.map(|id| id.to_string()));
    }
    table.optional_field("Trace", contents.traceparent.as_ref());
    contents.events.iter().take(EVENTS_SHOWN).for_each(|event| table.field("Event", json(event)));
    let more_events = contents.events.len().saturating_sub(EVENTS_SHOWN);
    table.optional_field("", (more_events > 0).then(|| format!("and {more_events} more")));
    table.optional_field("Input", contents.input.as_deref().filter(is_news).map(json));
    table.optional_field("Output", contents.output.as_deref().map(json));
    table.optional_field("To run it", remedy(run));
    table.print();
    print_section("Failed attempts", &contents.failed_attempts);
    print_section("Steps", &contents.steps);
}

fn remedy(run: &RunView) -> Option<String> {
    match run.missed.filter(|missed| missed.count > 1) {
        _ if !run.state.has_ended() || run.state == RunState::Succeeded || run.retried_as.is_some() => None,
        Some(missed) => {
            let name = words::shell_word(&run.schedule);
            Some(format!("downbeat schedule backfill {name} --from {} --to {}", missed.from, missed.to))
        }
        None => Some(format!("downbeat runs retry {}", run.id)),
    }
}

impl Listed for FailedAttempt {
    const HEADINGS: &[&str] = &["ATTEMPT", "AT", "REASON"];
    const PLURAL: &str = "failed attempts";

    fn cells(&self) -> Vec<Line> {
        vec![self.attempt.to_string().into(), words::instant(self.at).into(), (&self.reason).into()]
    }
}

impl Listed for Step {
    const HEADINGS: &[&str] = &["TASK", "KIND", "TOOK", "RESULT"];
    const PLURAL: &str = "steps";

    fn cells(&self) -> Vec<Line> {
        let result = match &self.error {
            Some(error) => Line::styled(BAD, error.to_string()),
            None => words::shortened(self.output.as_deref().map_or("", RawValue::get), STEP_CHARACTERS).into(),
        };
        vec![
            (&self.task).into(),
            (&self.kind).into(),
            words::length(self.ended_at.since(self.started_at)).into(),
            result,
        ]
    }
}

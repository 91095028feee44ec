//! `downbeat schedule get`: all that explains what one schedule did and will do.

use anyhow::Result;
use downbeat_core::definition::{self, Dialect};
use downbeat_core::schedule::Schedule;
use reqwest::Method;
use serde_json::{Map, Value, json};

use super::backfill;
use super::list::state;
use crate::api::views::{Correlation, RunView, ScheduleDetail, SchedulePreview, ScheduleStatus, Status};
use crate::client::{Client, ClientError};
use crate::commands::exit::for_each;
use crate::commands::listing::{print_section, print_title};
use crate::commands::preview::{LocalSlot, print_slots};
use crate::commands::status::HOLD_NOTICE;
use crate::terminal::{self, BAD, Line, NOTABLE, STRONG, Table, words};

const SLOTS_SHOWN: usize = 5;
const RUNS_SHOWN: usize = 10;
const EVENTS_SHOWN: usize = 5;
/// A slot that is still unrecorded after this long is overdue.
const OVERDUE_SECONDS: u64 = 5;

#[derive(Debug, clap::Args)]
pub struct Get {
    #[arg(required = true, value_name = "NAME")]
    names: Vec<String>,
    /// Print only its definition, as it was saved
    #[arg(long)]
    source: bool,
}

impl Get {
    pub async fn run(self, client: &Client) -> Result<()> {
        for_each(self.names.iter().enumerate(), async |(index, name)| {
            let detail: ScheduleDetail = client.get(&["schedules", name]).await?;
            if self.source {
                let separator = if index > 0 { "\n---\n" } else { "" };
                terminal::print_verbatim(&format!("{separator}{}", detail.source));
            } else if client.json {
                print_json(client, &detail).await?;
            } else {
                terminal::separate(index);
                print(client, &detail).await?;
            }
            Ok(())
        })
        .await
    }
}

/// A Conductor schedule also has the fields that `conductor schedule get` prints, such as `nextRunTime`.
async fn print_json(client: &Client, detail: &ScheduleDetail) -> Result<(), ClientError> {
    let mut json = json!(detail);
    if detail.dialect == Dialect::Conductor {
        let request = client.scheduler_request(Method::GET, &["schedules", &detail.summary.name]);
        for (key, value) in client.send::<Map<String, Value>>(request).await? {
            if json.get(&key).is_none() {
                json[key] = value;
            }
        }
    }
    terminal::print_json(&json);
    Ok(())
}

async fn print(client: &Client, detail: &ScheduleDetail) -> Result<(), ClientError> {
    let name = &*detail.summary.name;
    let (preview_path, of_schedule) = (["schedules", name, "preview"], [("schedule", name)]);
    let (status, preview, runs) = tokio::try_join!(
        client.get::<Status>(&["status"]),
        client.query::<SchedulePreview>(&preview_path, &[("count", SLOTS_SHOWN)]),
        client.list::<RunView>(&["runs"], &of_schedule, RUNS_SHOWN),
    )?;
    let schedule = definition::load_source(&detail.source);
    print_fields(detail, schedule.as_ref(), &status);
    let listens = schedule.as_ref().is_some_and(|schedule| schedule.on.is_some());
    if let Some(schedule) = schedule.filter(|_| !preview.slots.is_empty() && !detail.summary.paused) {
        print_title("Next slots");
        print_slots(&preview.slots.into_iter().map(|slot| LocalSlot::new(&schedule, slot)).collect::<Vec<_>>());
    }
    if listens {
        let waiting = client.list::<Correlation>(&["correlations"], &of_schedule, EVENTS_SHOWN).await?;
        print_section("Waiting events", &waiting.items);
    }
    print_section("Latest runs", &runs.items);
    Ok(())
}

fn print_fields(detail: &ScheduleDetail, schedule: Option<&Schedule>, status: &Status) {
    let (view, now) = (&detail.summary, status.now);
    let because = match view.state {
        ScheduleStatus::Paused => view.paused_reason.as_deref().or(Some("no reason was given")),
        _ if view.failing => view.last_run.as_ref().and_then(|run| run.reason.as_deref()),
        ScheduleStatus::Finished => Some("it has no slot left"),
        ScheduleStatus::Manual => Some("it has no trigger"),
        ScheduleStatus::Active => None,
    };
    let next = view.next_run_at.map(|next| {
        let is_overdue = now.since(next).as_secs() >= OVERDUE_SECONDS;
        let warning = Line::styled(BAD, if is_overdue { "  overdue: see `downbeat status`" } else { "" });
        Line::from(words::instant_and_relative(next, now)) + warning
    });
    let mut table = Table::default();
    table.field("Name", Line::styled(STRONG, &view.name));
    table.field("State", state(view));
    table.optional_field("Reason", because);
    table.optional_field("Held", status.node.on_hold.then(|| Line::styled(BAD, HOLD_NOTICE)));
    detail.warnings.iter().for_each(|warning| table.field("Warning", Line::styled(NOTABLE, warning.to_string())));
    table.field("When", &view.trigger);
    table.optional_field("Not before", schedule.and_then(|it| it.start).map(|at| words::instant_and_relative(at, now)));
    table.optional_field("Not after", schedule.and_then(|it| it.end).map(|at| words::instant_and_relative(at, now)));
    table.field("Starts", &view.target);
    table.optional_field("Rules", schedule.map(Schedule::describe_policies));
    table.optional_field("Next run", next);
    table.optional_field("Last run", view.last_run.is_none().then_some("none in history"));
    let queued = format!("{} waiting for an earlier one to end", words::counted(detail.queued_runs, "run"));
    table.optional_field("Queued", (detail.queued_runs > 0).then_some(queued));
    let kept = format!("{} from a pause", words::counted(view.kept_starts, "start"));
    table.optional_field("Kept", (view.kept_starts > 0).then_some(kept));
    detail.on_resume.iter().for_each(|effect| table.field("On resume", Line::styled(NOTABLE, effect)));
    detail.backfills.iter().for_each(|backfill| table.field("Under way", backfill::describe(backfill)));
    table.optional_field("Set", view.set.as_ref());
    view.tags.iter().for_each(|tag| table.field("Tag", format!("{}={}", tag.key, tag.value)));
    table.field("Saved", words::instant_and_relative(view.updated_at, now));
    table.print();
}

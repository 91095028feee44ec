//! `downbeat event`.

mod send;

use anyhow::Result;
use downbeat_core::on::Awaiting;
use downbeat_engine::{AsideKind, Fate};
use reqwest::Method;
use serde_json::json;

use super::arguments::{at_least_one, now, word};
use super::exit::for_each;
use super::listing::{Listed, or_dash, print_list, print_result, print_section, table_of};
use crate::api::views::{Correlation, EventOutcome, SetAsideQuery, SetAsideView, Trace, TraceQuery};
use crate::client::Client;
use crate::terminal::{self, GOOD, Line, NOTABLE, words};

const BODY_CHARACTERS: usize = 60;

#[derive(Debug, clap::Subcommand)]
pub enum Event {
    /// Publish CloudEvents, from a file or from flags
    Send(send::Send),
    /// Show what became of an event at each schedule
    Trace {
        /// The event's id
        id: String,
        /// Only the event from this source
        #[arg(long)]
        source: Option<String>,
    },
    /// List the events that wait for others, and what for
    Waiting {
        /// Only this schedule's
        schedule: Option<String>,
        /// At most this many
        #[arg(long, short = 'n', value_name = "N", default_value_t = 50, value_parser = at_least_one)]
        limit: usize,
    },
    /// List the events that were set aside, and why
    Aside {
        /// unreadable, expired, refused, unmatched, gap or noted
        #[arg(long, value_parser = word::<AsideKind>)]
        kind: Option<AsideKind>,
        /// At most this many
        #[arg(long, short = 'n', value_name = "N", default_value_t = 50, value_parser = at_least_one)]
        limit: usize,
    },
    /// Offer set-aside events to the schedules again
    Replay {
        /// From the RECORD column of `downbeat event aside`
        #[arg(required = true, value_name = "RECORD")]
        records: Vec<i64>,
    },
}

impl Event {
    pub async fn run(self, client: &Client) -> Result<()> {
        match self {
            Event::Send(send) => send.run(client).await,
            Event::Trace { id, source } => trace(client, &id, source).await,
            Event::Waiting { schedule, limit } => {
                print_list::<Correlation>(client, &["correlations"], &[("schedule", schedule)], limit).await
            }
            Event::Aside { kind, limit } => {
                let query = SetAsideQuery { kind, ..SetAsideQuery::default() };
                print_list::<SetAsideView>(client, &["set-aside"], &query, limit).await
            }
            Event::Replay { records } => {
                for_each(records.iter().map(i64::to_string), async |record| {
                    client.call(Method::POST, &["set-aside", &record, "replay"]).await?;
                    print_result(client, &json!({"id": record, "replayed": true}), format!("Replayed {record}."));
                    Ok(())
                })
                .await
            }
        }
    }
}

async fn trace(client: &Client, id: &str, source: Option<String>) -> Result<()> {
    let trace: Trace = client.query(&["events", id], &TraceQuery { source }).await?;
    if client.json {
        terminal::print_json(&trace);
        return Ok(());
    }
    match &trace.outcomes[..] {
        [] => terminal::print("No schedule took it."),
        outcomes => table_of(outcomes).print(),
    }
    print_section("Set aside", &trace.set_aside);
    Ok(())
}

fn awaited(Awaiting { keys, waits_for, .. }: &Awaiting) -> String {
    let keys: Vec<String> = keys.iter().map(|(key, value)| format!("{key}={value}")).collect();
    let events = if waits_for.is_empty() { "its debounce or batch to close".into() } else { waits_for.join(", ") };
    if keys.is_empty() { events } else { format!("{events} with {}", keys.join(", ")) }
}

impl Listed for EventOutcome {
    const HEADINGS: &[&str] = &["AT", "SCHEDULE", "OUTCOME", "DETAIL"];
    const PLURAL: &str = "outcomes";

    fn cells(&self) -> Vec<Line> {
        let detail = match (self.run, &self.awaiting, self.outcome) {
            (Some(run), ..) => format!("run {run}"),
            (_, Some(awaiting), _) => format!("for {}", awaited(awaiting)),
            (.., Fate::Duplicate) => "it had already arrived".into(),
            (.., Fate::Skipped) => "the schedule was outside its bounds, or paused with whilePaused: skip".into(),
            (.., Fate::Kept) => "its start was kept until the schedule is resumed".into(),
            (.., Fate::Discarded) => "its kept start was dropped".into(),
            (.., Fate::Superseded) => "a later event took its place".into(),
            (.., Fate::Closed) => "it closed a collection".into(),
            (.., Fate::Waiting) => "it matched, and began to wait".into(),
            (.., Fate::Started) => String::new(),
        };
        let outcome = Line::styled(if self.outcome == Fate::Started { GOOD } else { NOTABLE }, self.outcome.name());
        vec![
            words::instant(self.at).into(),
            self.schedule.as_deref().unwrap_or("(deleted)").into(),
            outcome,
            detail.into(),
        ]
    }
}

impl Listed for Correlation {
    const HEADINGS: &[&str] = &["SCHEDULE", "EVENT", "TYPE", "ARRIVED", "WAITS FOR"];
    const PLURAL: &str = "waiting events";

    fn cells(&self) -> Vec<Line> {
        let (arrived, awaited) = (words::relative(self.arrived_at, now()), awaited(&self.awaiting));
        [&self.schedule, &self.event_id, &self.event_type, &arrived, &awaited].map(Line::from).into()
    }
}

impl Listed for SetAsideView {
    const HEADINGS: &[&str] = &["RECORD", "AT", "KIND", "SCHEDULE", "EVENT", "REASON"];
    const PLURAL: &str = "set-aside events";

    fn cells(&self) -> Vec<Line> {
        let event = match downbeat_core::event::Event::from_json(self.body.as_bytes()) {
            Ok(event) => format!("{} {}", event.kind(), event.id()),
            Err(_) => self.origin.clone().unwrap_or_else(|| words::shortened(&self.body, BODY_CHARACTERS)),
        };
        let replayed = self.replayed_at.map(|at| format!(" (replayed {})", words::relative(at, now())));
        let reason = Line::from(&self.reason) + replayed.unwrap_or_default();
        let at = words::instant(self.at);
        vec![
            (&self.id).into(),
            at.into(),
            self.kind.name().into(),
            or_dash(self.schedule.as_ref()),
            event.into(),
            reason,
        ]
    }
}

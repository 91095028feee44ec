//! `downbeat event send`.

use std::path::PathBuf;

use anyhow::{Context, Result};
use downbeat_core::event::{Data, Event};
use reqwest::Method;
use reqwest::header::CONTENT_TYPE;
use serde_json::json;
use serde_json::value::RawValue;

use crate::api::views::Accepted;
use crate::client::Client;
use crate::commands::arguments::now;
use crate::commands::listing::print_result;
use crate::files;
use crate::terminal::words::{counted, shell_word};

#[derive(Debug, clap::Args)]
pub struct Send {
    /// CloudEvents in JSON: one, an array, or one on each line; - is standard input
    #[arg(required_unless_present = "kind", conflicts_with_all = ["kind", "source", "id", "subject", "data", "attributes"])]
    file: Option<PathBuf>,
    /// The event's type, such as com.example.order.placed
    #[arg(long = "type", short = 't', value_name = "TYPE")]
    kind: Option<String>,
    /// Where it comes from
    #[arg(long, default_value = "/downbeat/cli")]
    source: String,
    /// Sending the same event with the same id again starts nothing [default: a new one]
    #[arg(long)]
    id: Option<String>,
    /// What it is about
    #[arg(long)]
    subject: Option<String>,
    /// Its data
    #[arg(long, short, value_name = "JSON")]
    data: Option<String>,
    /// Any other attribute; may be repeated
    #[arg(long = "attribute", value_name = "NAME=VALUE", value_parser = name_and_value)]
    attributes: Vec<(String, String)>,
}

impl Send {
    pub async fn run(self, client: &Client) -> Result<()> {
        let events = match &self.file {
            Some(file) => events_in(&files::read_text(file)?)?,
            None => vec![self.event_of_flags()?],
        };
        let batch = format!("[{}]", events.iter().map(Event::json).collect::<Vec<_>>().join(","));
        let request =
            client.request(Method::POST, &["events"]).header(CONTENT_TYPE, "application/cloudevents-batch+json");
        let Accepted { accepted } = client.send(request.body(batch)).await?;
        let text = match &events[..] {
            [event] => format!("Sent. See what became of it with: downbeat event trace {}", shell_word(event.id())),
            _ => format!("Sent {}.", counted(accepted, "event")),
        };
        print_result(
            client,
            &json!({"accepted": accepted, "ids": events.iter().map(Event::id).collect::<Vec<_>>()}),
            text,
        );
        Ok(())
    }

    fn event_of_flags(&self) -> Result<Event> {
        let (id, time) = (self.id.clone().unwrap_or_else(|| uuid::Uuid::new_v4().to_string()), now().to_string());
        let time = Some(&time).filter(|_| self.attributes.iter().all(|(name, _)| name != "time"));
        let own = [
            ("id", Some(&id)),
            ("source", Some(&self.source)),
            ("type", self.kind.as_ref()),
            ("subject", self.subject.as_ref()),
            ("time", time),
        ];
        let own = own.into_iter().filter_map(|(name, value)| Some((name, value?.as_str())));
        let others = self.attributes.iter().map(|(name, value)| (&**name, &**value));
        Ok(Event::new(own.chain(others), self.data.as_deref().map_or(Data::None, Data::Json))?)
    }
}

fn events_in(text: &str) -> Result<Vec<Event>> {
    let mut events = Vec::new();
    for value in serde_json::Deserializer::from_str(text.trim_start_matches('\u{feff}')).into_iter::<&RawValue>() {
        let value = value.context("the file is not JSON")?;
        for item in serde_json::from_str(value.get()).unwrap_or_else(|_| vec![value]) {
            let event = Event::from_json(item.get().as_bytes());
            events.push(event.with_context(|| format!("event {} of the file", events.len() + 1))?);
        }
    }
    anyhow::ensure!(!events.is_empty(), "the file holds no event");
    Ok(events)
}

fn name_and_value(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(name, value)| (name.into(), value.into())).ok_or("write it as NAME=VALUE")
}

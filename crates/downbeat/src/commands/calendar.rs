//! `downbeat calendar`. Calendars are saved by `apply`.

use anyhow::Result;
use reqwest::Method;
use serde_json::{Value, json};

use super::exit::for_each;
use super::listing::{Listed, or_dash, print_list, print_result};
use crate::api::views::CalendarView;
use crate::client::Client;
use crate::terminal::Line;

#[derive(Debug, clap::Subcommand)]
pub enum Calendar {
    /// List calendars. --json has their dates
    List,
    /// Delete calendars that no schedule excludes
    Delete {
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
    },
}

impl Calendar {
    pub async fn run(self, client: &Client) -> Result<()> {
        match self {
            Calendar::List => print_list::<CalendarView>(client, &["calendars"], &(), usize::MAX).await,
            Calendar::Delete { names } => {
                for_each(&names, async |name| {
                    client.call(Method::DELETE, &["calendars", name]).await?;
                    print_result(
                        client,
                        &json!({"name": name, "deleted": true}),
                        format!("Deleted the calendar {name}."),
                    );
                    Ok(())
                })
                .await
            }
        }
    }
}

impl Listed for CalendarView {
    const HEADINGS: &[&str] = &["NAME", "ZONE", "DATES", "RANGES", "DESCRIPTION"];
    const PLURAL: &str = "calendars";

    fn cells(&self) -> Vec<Line> {
        let definition: Value = serde_json::from_str(self.definition.get()).unwrap_or_default();
        let calendar = &definition["calendar"];
        let count = |key: &str| Line::from(calendar[key].as_array().map_or(0, Vec::len).to_string());
        let description = calendar["description"].as_str().unwrap_or_default();
        vec![
            (&self.name).into(),
            or_dash(calendar["zone"].as_str()),
            count("dates"),
            count("ranges"),
            description.into(),
        ]
    }
}

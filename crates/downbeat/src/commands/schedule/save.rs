//! `downbeat schedule create` and `update`.

use std::io::IsTerminal;
use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use downbeat_core::definition::{ConductorForm, Definition, Dialect};
use reqwest::Method;
use reqwest::header::CONTENT_TYPE;
use serde::de::IgnoredAny;
use serde_json::{Map, Value, json};

use super::next_run_sentence;
use crate::api::views::{ApplyQuery, ScheduleDetail};
use crate::client::Client;
use crate::commands::apply;
use crate::commands::exit::report_notes;
use crate::commands::listing::print_result;
use crate::files::{self, Files};

#[derive(Debug, clap::Args)]
pub struct Save {
    /// One schedule in either dialect [default: standard input]
    #[arg(conflicts_with_all = ["name", "cron", "workflow", "zone", "input", "version", "paused"])]
    file: Option<PathBuf>,
    /// The schedule's name
    #[arg(long, short, requires_all = ["cron", "workflow"])]
    name: Option<String>,
    /// When it runs
    #[arg(long, short, value_name = "EXPR", requires = "name")]
    cron: Option<String>,
    /// The workflow that it starts
    #[arg(long, short, value_name = "NAME", requires = "name")]
    workflow: Option<String>,
    /// The zone of --cron [default: UTC]
    #[arg(long, requires = "name")]
    zone: Option<String>,
    /// The workflow's input, a JSON object
    #[arg(long, short, value_name = "JSON", requires = "name", value_parser = json_object)]
    input: Option<Map<String, Value>>,
    /// The workflow's version [default: the latest]
    #[arg(long, value_name = "N", requires = "name")]
    version: Option<u32>,
    /// Save it paused
    #[arg(long, short, requires = "name")]
    paused: bool,
}

impl Save {
    pub async fn create(self, client: &Client) -> Result<()> {
        let files = self.read()?;
        let name = &*files.parsed.definitions[0].schedule.name;
        if client.find::<IgnoredAny>(&["schedules", name]).await?.is_some() {
            bail!("there is already a schedule named {name:?}; change it with `downbeat schedule update`");
        }
        apply::send(client, &files, &ApplyQuery::default()).await?;
        report(client, "Created", name).await
    }

    pub async fn update(self, client: &Client) -> Result<()> {
        let files = self.read()?;
        let definition = &files.parsed.definitions[0];
        let name = &*definition.schedule.name;
        client.get::<IgnoredAny>(&["schedules", name]).await?;
        if definition.dialect == Dialect::Conductor {
            // Conductor's save, unlike an apply, sets `paused` as sent.
            report_notes(&[], files.warnings());
            let request =
                client.scheduler_request(Method::POST, &["schedules"]).header(CONTENT_TYPE, "application/json");
            let mut form = ConductorForm::parse(&definition.json)?;
            // Left out, it would be kept.
            form.fields.entry("cronSchedules").or_insert(json!([]));
            form.fields.insert("pausedReason".into(), json!(form.paused_reason));
            client.send::<IgnoredAny>(request.body(form.to_json())).await?;
        } else {
            apply::send(client, &files, &ApplyQuery::default()).await?;
        }
        report(client, "Updated", name).await
    }

    /// Holds exactly one definition.
    fn read(self) -> Result<Files> {
        let files = match (&self.name, &self.file) {
            (Some(_), _) => Files::from(Definition::from_value(self.flags_as_schedule())?),
            (None, Some(file)) => files::read(std::slice::from_ref(file))?,
            (None, None) if !std::io::stdin().is_terminal() => files::read(&["-".into()])?,
            (None, None) => bail!("give a file, or --name, --cron and --workflow"),
        };
        let is_one = files.parsed.definitions.len() == 1 && files.parsed.calendars.is_empty();
        ensure!(is_one, "this takes exactly one schedule; save several, or calendars, with `downbeat apply`");
        Ok(files)
    }

    fn flags_as_schedule(&self) -> Value {
        let mut request = json!({"name": self.workflow, "input": self.input.clone().unwrap_or_default()});
        if let Some(version) = self.version.filter(|version| *version > 0) {
            request["version"] = version.into();
        }
        json!({
            "name": self.name,
            "cronExpression": self.cron,
            "zoneId": self.zone.as_deref().unwrap_or("UTC"),
            "paused": self.paused,
            "startWorkflowRequest": request,
        })
    }
}

fn json_object(text: &str) -> serde_json::Result<Map<String, Value>> {
    serde_json::from_str(text)
}

async fn report(client: &Client, done: &str, name: &str) -> Result<()> {
    let saved: ScheduleDetail = client.get(&["schedules", name]).await?;
    let (trigger, next) = (&saved.summary.trigger, next_run_sentence(&saved.summary));
    print_result(client, &saved, format!("{done} {name}, which runs {trigger}.{next}"));
    Ok(())
}

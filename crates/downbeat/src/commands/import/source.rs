//! The Conductor that schedules are taken from.

use std::time::Duration;

use anyhow::{Context, Result};
use downbeat_core::Time;
use downbeat_core::definition::ConductorForm;
use downbeat_core::schedule::Schedule;
use downbeat_engine::settings::ConductorSettings;
use downbeat_engine::{ConductorApi, ConductorError};
use reqwest::{Method, StatusCode};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_json::value::RawValue;

const TIMEOUT: Duration = Duration::from_secs(120);
const MOST_PAGES: usize = 100;

pub struct Source(ConductorApi);

/// A schedule as either server shows it.
pub struct Record {
    pub form: ConductorForm,
    pub updated_at: Option<Time>,
    pub tags: Vec<Value>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Envelope {
    name: Option<String>,
    create_time: Option<i64>,
    updated_time: Option<i64>,
    tags: Option<Vec<Value>>,
}

#[derive(Deserialize)]
struct Page<T> {
    results: Vec<T>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Execution {
    schedule_name: String,
    scheduled_time: i64,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct WorkflowSummary {
    workflow_id: String,
    /// As Java prints a map, or as JSON.
    input: Option<String>,
}

/// Empty if it has none.
pub fn name_in(json: &RawValue) -> String {
    serde_json::from_str::<Envelope>(json.get()).unwrap_or_default().name.unwrap_or_default()
}

impl Record {
    pub fn read(json: &RawValue) -> Result<Record> {
        let Envelope { create_time, updated_time, tags, .. } = serde_json::from_str(json.get())?;
        let updated_at = updated_time.or(create_time).map(Time::from_millis);
        Ok(Record { form: ConductorForm::parse(json.get())?, updated_at, tags: tags.unwrap_or_default() })
    }

    pub fn paused_json(&self, reason: &str) -> String {
        let mut form = self.form.clone();
        form.fields.extend([("paused".into(), true.into()), ("pausedReason".into(), reason.into())]);
        form.to_json()
    }
}

/// Conductor saves names that none of its paths reach, such as those with a slash.
fn is_unreachable(error: &ConductorError) -> bool {
    matches!(error.status(), Some(StatusCode::BAD_REQUEST | StatusCode::NOT_FOUND))
}

impl Source {
    pub fn new(settings: &ConductorSettings) -> Result<Source> {
        Ok(Source(ConductorApi::new(settings, TIMEOUT)?))
    }

    pub async fn list(&self, workflow: Option<&str>) -> Result<Vec<Box<RawValue>>> {
        let query = Vec::from_iter(workflow.map(|name| ("workflowName", name)));
        Ok(self.0.get(&["scheduler", "schedules"], &query).await?)
    }

    pub async fn fetch(&self, schedule: &Schedule) -> Result<Record> {
        let is_it = |json: &RawValue| name_in(json) == *schedule.name;
        match self.0.get::<Box<RawValue>>(&["scheduler", "schedules", &schedule.name], &[]).await {
            Ok(json) if is_it(&json) => return Record::read(&json),
            Err(error) if !is_unreachable(&error) => return Err(error.into()),
            _ => {}
        }
        let listed = self.list(schedule.workflow()).await?;
        Record::read(listed.iter().find(|json| is_it(json)).context("it is no longer on Conductor")?)
    }

    pub async fn pause(&self, record: &Record, reason: &str) -> Result<()> {
        let (path, query) = (["scheduler", "schedules", record.form.name(), "pause"], [("reason", reason)]);
        match self.0.call(Method::PUT, &path, &query, None).await {
            // Older and commercial servers pause only by GET, which takes no reason. A save does.
            Err(error) if is_unreachable(&error) || matches!(error.status().map(u16::from), Some(405 | 500)) => {
                self.0.call(Method::POST, &path[..2], &[], Some(&record.paused_json(reason))).await?
            }
            paused => paused?,
        };
        Ok(())
    }

    /// The newest slot after `after` in the schedule's history.
    pub async fn recorded_slot(&self, name: &str, after: Time) -> Result<Option<Time>> {
        // The query has no quoting, so an awkward name is picked out of everyone's history.
        let is_plain = !name.contains([',', '(', ')']) && !name.contains(char::is_whitespace);
        let named = if is_plain { format!("scheduleName IN ({name}) AND ") } else { String::new() };
        let (query, size) = (format!("{named}scheduledTime>{}", after.millis()), if is_plain { 5 } else { 500 });
        let is_its = |execution: &Execution| execution.schedule_name == name;
        let found =
            self.search(&["scheduler", "search", "executions"], &query, "scheduledTime:DESC", size, is_its).await?;
        Ok(found.into_iter().find(is_its).map(|execution| Time::from_millis(execution.scheduled_time)))
    }

    /// Newest first.
    pub async fn workflows_since(&self, workflow: &str, since: Time) -> Result<Vec<WorkflowSummary>> {
        let query = format!("workflowType='{workflow}' AND startTime>{}", since.millis());
        self.search(&["workflow", "search"], &query, "startTime:DESC", 500, |_| false).await
    }

    /// The slot of the first of `workflows` that the schedule started.
    pub async fn started_slot(&self, name: &str, workflows: &[WorkflowSummary]) -> Result<Option<Time>> {
        let marks = [format!("={name},"), format!("={name}}}"), format!(":{}", Value::from(name))];
        let may_be_its = |input: &String| marks.iter().any(|mark| input.contains(mark));
        for summary in workflows.iter().filter(|summary| summary.input.as_ref().is_some_and(may_be_its)) {
            let workflow: Value = self.0.get(&["workflow", &summary.workflow_id], &[("includeTasks", "false")]).await?;
            if workflow["input"]["_startedByScheduler"] == name {
                return Ok(workflow["input"]["_scheduledTime"].as_i64().map(Time::from_millis));
            }
        }
        Ok(None)
    }

    /// Reads pages to the end, or to the first that has a result which is `enough`.
    async fn search<T: DeserializeOwned>(
        &self,
        path: &[&str],
        query: &str,
        sort: &str,
        size: usize,
        enough: impl Fn(&T) -> bool,
    ) -> Result<Vec<T>> {
        let mut found = Vec::new();
        for page in 0..MOST_PAGES {
            let (start, length) = ((page * size).to_string(), size.to_string());
            let query = [("query", query), ("freeText", "*"), ("sort", sort), ("start", &start), ("size", &length)];
            let Page { results } = self.0.get::<Page<T>>(path, &query).await?;
            let is_last = results.len() < size || results.iter().any(&enough);
            found.extend(results);
            if is_last {
                return Ok(found);
            }
        }
        anyhow::bail!("Conductor has more than {} matches for {query}", found.len())
    }
}

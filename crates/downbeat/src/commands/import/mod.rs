//! `downbeat import`: copies Conductor's schedules, and on request takes over from it.
//!
//! It keeps no state of its own. How far a schedule has got is in its pause reasons on the two servers, and each is
//! written before the step that it announces, so running the command again carries on from any interruption.

mod last_slot;
mod plan;
mod report;
mod source;

use std::time::Duration;

use anyhow::{Context, Result, bail};
use downbeat_core::Time;
use downbeat_core::schedule::Schedule;
use downbeat_core::target::Target;
use downbeat_engine::settings::ConductorSettings;
use futures::future::join_all;
use futures::{StreamExt, stream};
use reqwest::Method;
use reqwest::header::CONTENT_TYPE;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;

use self::last_slot::Stopped;
use self::plan::Step;
use self::report::{Entry, Outcome};
use self::source::{Record, Source};
use crate::api::views::{ResumeRequest, Status};
use crate::client::{Client, ClientError};
use crate::terminal;

/// So many schedules are between their pause there and their resume here at one time.
const SCHEDULES_PER_BATCH: usize = 200;
const CALLS_AT_ONCE: usize = 8;

#[derive(clap::Args)]
pub struct Import {
    /// Conductor's API, with or without /api
    #[arg(long, value_name = "URL")]
    from_conductor: url::Url,
    /// Pause each schedule on Conductor, and carry on here from its last slot
    #[arg(long)]
    cut_over: bool,
    /// Say what would be done, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Only the schedules whose names start with this
    #[arg(long, value_name = "TEXT", default_value = "", hide_default_value = true)]
    prefix: String,
    /// How long Conductor gets to finish a start that it had begun before the pause
    #[arg(long, value_name = "SECONDS", default_value_t = 3, value_parser = clap::value_parser!(u64).range(1..=3600))]
    settle: u64,
    /// A key id to log in to Conductor with
    #[arg(long, env = "DOWNBEAT_CONDUCTOR_KEY", value_name = "ID", requires = "conductor_secret")]
    conductor_key: Option<String>,
    /// That key's secret
    #[arg(
        long,
        env = "DOWNBEAT_CONDUCTOR_SECRET",
        value_name = "SECRET",
        hide_env_values = true,
        requires = "conductor_key"
    )]
    conductor_secret: Option<String>,
}

struct Importer<'a> {
    options: &'a Import,
    source: Source,
    client: &'a Client,
    has_conductor: bool,
}

impl Import {
    pub async fn run(self, client: &Client) -> Result<()> {
        let status: Status = client.get(&["status"]).await?;
        let login = self.conductor_key.clone().zip(self.conductor_secret.clone());
        let source = Source::new(&ConductorSettings { url: self.from_conductor.clone(), login })?;
        let advice =
            "Conductor's schedules could not be listed; check --from-conductor, and that its scheduler is enabled";
        let listed = source.list(None).await.context(advice)?;
        let importer = Importer { options: &self, source, client, has_conductor: status.node.has_conductor };

        let mut records: Vec<_> = listed.iter().map(|json| (source::name_in(json), &**json)).collect();
        records.retain(|(name, _)| name.starts_with(&self.prefix));
        records.sort_by(|a, b| a.0.cmp(&b.0));
        let (progress, mut entries) = (terminal::progress_bar("Importing", records.len() as u64), Vec::new());
        for batch in records.chunks(SCHEDULES_PER_BATCH) {
            entries.extend(importer.batch(batch).await);
            progress.inc(batch.len() as u64);
        }
        drop(progress);
        report::print(&entries, self.dry_run, client.json)
    }
}

impl Importer<'_> {
    async fn batch(&self, records: &[(String, &RawValue)]) -> Vec<Entry> {
        let begin = async |(name, json): &(String, &RawValue)| {
            let mut entry = Entry::new(name);
            let stopped = self.begin(json, &mut entry).await.unwrap_or_else(|error| {
                entry.fail(&error);
                None
            });
            (entry, stopped)
        };
        let mut begun: Vec<_> = stream::iter(records).map(begin).buffered(CALLS_AT_ONCE).collect().await;
        let mut stopped: Vec<&mut Stopped> = begun.iter_mut().filter_map(|(_, stopped)| stopped.as_mut()).collect();
        last_slot::find(&self.source, &mut stopped, Duration::from_secs(self.options.settle)).await;
        let finish = async |(mut entry, stopped): (Entry, Option<Stopped>)| {
            if let Some(stopped) = stopped
                && let Err(error) = self.carry_on(stopped, &mut entry).await
            {
                entry.fail(&error.context("it is paused on Conductor and may be here too, so run this again"));
            }
            entry
        };
        join_all(begun.into_iter().map(finish)).await
    }

    /// Does all that comes before the wait for Conductor. Returns the schedule if it is to be resumed here.
    async fn begin(&self, listed: &RawValue, entry: &mut Entry) -> Result<Option<Stopped>> {
        let Import { cut_over, dry_run, .. } = *self.options;
        let mut there = Record::read(listed)?;
        let schedule = there.form.definition()?.schedule;
        if cut_over && !dry_run {
            // The list may be minutes old, and a schedule that someone has paused since must stay paused.
            there = self.source.fetch(&schedule).await?;
        }
        let here = self.fetch_here(there.form.name()).await?;
        let (reason, may_cut_over) = match plan::decide(&there, here.as_ref(), entry)? {
            Step::Nothing => return Ok(None),
            Step::Copy { reason, may_cut_over } => (reason, may_cut_over && cut_over),
        };
        let saved = there.form.clone().saved_over(&here.map(|here| here.form).unwrap_or_default()).definition()?;
        entry.notes.extend(saved.warnings.iter().map(report::without_subject));
        if may_cut_over {
            self.check_target(&saved.schedule).await?;
            entry.outcome = Outcome::CutOver;
        }
        if dry_run {
            return Ok(None);
        }
        self.save_paused(&there, &reason).await?;
        if !may_cut_over {
            return Ok(None);
        }
        let again = "it may be paused on Conductor and is paused here, so run this again";
        self.stop(there, &schedule, &reason).await.context(again).map(Some)
    }

    async fn stop(&self, there: Record, schedule: &Schedule, reason: &str) -> Result<Stopped> {
        if let Some(saved_at) = plan::saved_before_move(&there) {
            return Stopped::new(&there, saved_at);
        }
        let saved_at = there.updated_at.unwrap_or(Time::EPOCH);
        self.source.pause(&there, &plan::moved_reason(saved_at)).await?;
        let paused = self.source.fetch(schedule).await?;
        if !paused.form.is_paused() {
            bail!("Conductor did not pause it");
        }
        if !paused.form.differs_only_in_pause(&there.form) {
            self.save_paused(&paused, reason).await?;
        }
        Stopped::new(&paused, saved_at)
    }

    async fn carry_on(&self, stopped: Stopped, entry: &mut Entry) -> Result<()> {
        let (after, notes) = stopped.finish()?;
        entry.notes.extend(notes);
        let resume = ResumeRequest { after: Some(after), discard: false };
        self.client.post::<IgnoredAny>(&["schedules", &entry.name, "resume"], &resume).await?;
        entry.after = Some(after);
        Ok(())
    }

    /// Stopping a schedule there would be a loss if its runs could only fail here.
    async fn check_target(&self, schedule: &Schedule) -> Result<()> {
        if self.has_conductor || schedule.target != Target::Requested {
            return Ok(());
        }
        match self.client.find::<IgnoredAny>(&["schedules", schedule.workflow_or_name()]).await? {
            Some(_) if schedule.workflow_or_name() != &*schedule.name => Ok(()),
            _ => {
                bail!("this Downbeat has no Conductor to start its workflow on; give `downbeat serve` --conductor-url")
            }
        }
    }

    async fn fetch_here(&self, name: &str) -> Result<Option<Record>> {
        let found = self.client.send::<Box<RawValue>>(self.client.scheduler_request(Method::GET, &["schedules", name]));
        match found.await {
            Err(ClientError::Refused { problem, .. }) if problem.status == 404 => Ok(None),
            found => found.map(|json| (source::name_in(&json) == name).then(|| Record::read(&json)))?.transpose(),
        }
    }

    async fn save_paused(&self, record: &Record, reason: &str) -> Result<()> {
        let save = self.client.scheduler_request(Method::POST, &["schedules"]).header(CONTENT_TYPE, "application/json");
        self.client.send::<IgnoredAny>(save.body(record.paused_json(reason))).await?;
        if !record.tags.is_empty() {
            let tag = self.client.scheduler_request(Method::PUT, &["schedules", record.form.name(), "tags"]);
            self.client.send::<IgnoredAny>(tag.json(&record.tags)).await?;
        }
        Ok(())
    }
}

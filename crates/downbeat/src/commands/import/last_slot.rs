//! The last slot that Conductor started, for schedules that it has just been told to pause.
//!
//! The time of the pause does not say: Conductor starts slots up to two minutes late and over a second early, and
//! finishes a start that it has begun. Nor does its history, which a second queue fills later. So where a slot is in
//! doubt, the history and the workflows themselves are both read, after a wait and until neither shows anything new.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use downbeat_core::Time;
use downbeat_core::schedule::{Catchup, Schedule};
use downbeat_core::timetable::Timetable;
use futures::{StreamExt, stream};

use super::CALLS_AT_ONCE;
use super::source::{Record, Source};

const EARLIEST_START: Duration = Duration::from_secs(2);
/// A slot that is older than this at the pause has been started or dropped, unless Conductor is catching up.
const LATEST_START: Duration = Duration::from_secs(300);
const BETWEEN_LOOKS: Duration = Duration::from_secs(1);

pub struct Stopped {
    schedule: Schedule,
    /// Both by Conductor's clock. A save makes it count from then, so no earlier slot is owed.
    saved_at: Time,
    paused_at: Time,
    started: Option<Time>,
    failure: Option<anyhow::Error>,
    /// Why its workflows could not be searched.
    unsearched: Option<String>,
}

impl Stopped {
    pub fn new(paused: &Record, saved_at: Time) -> Result<Stopped> {
        let paused_at = paused.updated_at.context("Conductor does not say when it was paused")?;
        let schedule = paused.form.definition()?.schedule;
        Ok(Stopped { schedule, saved_at, paused_at, started: None, failure: None, unsearched: None })
    }

    /// Every later slot is Downbeat's to run. With it come notes for the report.
    pub fn finish(mut self) -> Result<(Time, Option<String>)> {
        let note = self.unsearched.take().map(|why| format!("only its history was read, not its workflows: {why}"));
        self.failure.take().map_or(Ok((self.last(), note)), Err)
    }

    /// An empty history may have expired, so it is no proof that old slots are owed.
    fn last(&self) -> Time {
        let given_up = match self.started {
            Some(started) if self.catches_up() => started,
            started => started.unwrap_or(Time::MIN).max(self.paused_at - LATEST_START),
        };
        given_up.max(self.saved_at)
    }

    fn catches_up(&self) -> bool {
        self.schedule.policies.catchup == Catchup::All
    }

    /// The first slot after `after` that Conductor could have started.
    fn slot_in_reach(&self, after: Time) -> Option<Time> {
        let timetable = Timetable { schedule: &self.schedule, anchor: after };
        timetable.first(after, self.paused_at + EARLIEST_START).map(|slot| slot.at)
    }

    fn slot_in_doubt(&self) -> Option<Time> {
        self.slot_in_reach(self.last()).filter(|_| self.failure.is_none())
    }

    async fn read_history(&mut self, source: &Source) {
        let after = if self.catches_up() { self.started.unwrap_or(self.saved_at) } else { self.last() };
        if self.failure.is_none() && self.slot_in_reach(after).is_some() {
            let found = source.recorded_slot(&self.schedule.name, after).await;
            self.note(found);
        }
    }

    fn note(&mut self, found: Result<Option<Time>>) {
        match found {
            Ok(slot) => self.started = self.started.max(slot),
            Err(error) => self.failure = Some(error),
        }
    }
}

pub async fn find(source: &Source, stopped: &mut [&mut Stopped], settle: Duration) {
    let (paused, mut settled) = (Instant::now(), None);
    loop {
        let has_waited = paused.elapsed() >= settle;
        stream::iter(&mut *stopped).for_each_concurrent(CALLS_AT_ONCE, |one| one.read_history(source)).await;
        if has_waited {
            read_workflows(source, stopped).await;
        }
        let seen: Vec<_> = stopped.iter().map(|one| one.started).collect();
        if stopped.iter().all(|one| one.slot_in_doubt().is_none()) || settled.as_ref() == Some(&seen) {
            return;
        }
        settled = has_waited.then_some(seen);
        tokio::time::sleep(if has_waited { BETWEEN_LOOKS } else { settle.saturating_sub(paused.elapsed()) }).await;
    }
}

async fn read_workflows(source: &Source, stopped: &mut [&mut Stopped]) {
    let mut by_workflow: BTreeMap<String, (Time, Vec<&mut Stopped>)> = BTreeMap::new();
    for one in stopped {
        if let Some(slot) = one.slot_in_doubt() {
            let (since, sharing) =
                by_workflow.entry(one.schedule.workflow_or_name().to_owned()).or_insert((Time::MAX, Vec::new()));
            *since = (slot.max(one.paused_at - LATEST_START) - EARLIEST_START).min(*since);
            sharing.push(one);
        }
    }
    let read = async |(workflow, (since, sharing)): (String, (Time, Vec<&mut Stopped>))| {
        let workflows = source.workflows_since(&workflow, since).await;
        for one in sharing {
            match &workflows {
                Ok(workflows) => one.note(source.started_slot(&one.schedule.name, workflows).await),
                Err(error) => one.unsearched = Some(error.to_string()),
            }
        }
    };
    stream::iter(by_workflow).for_each_concurrent(CALLS_AT_ONCE, read).await;
}

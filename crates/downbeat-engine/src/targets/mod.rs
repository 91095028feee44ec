//! One step of one run at its target: a start, a look at how it is going, or its end.
//!
//! A kind of target is a file that implements [`Target`], its syntax in core, and an arm in [`target_at`].

mod cloud_event;
mod conductor;
pub mod conductor_api;
mod http;
mod kafka;
mod search_lag;
mod target;
mod wait;
mod workflow;

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use downbeat_core::period::Period;
use downbeat_core::run::{Cause, NextStep, Run, Transition};
use downbeat_core::run_id::RunId;
use downbeat_core::schedule::{Delay, Revision, Schedule};
use downbeat_core::start::Start;
pub use downbeat_core::target::Destination;
use downbeat_core::{Invalid, Time};
use downbeat_scheduler::Report;
use downbeat_store::{StoreError, StoredRun};
use serde_json::value::RawValue;
use tokio::runtime::Handle;

use self::conductor_api::ConductorApi;
use self::search_lag::SearchLag;
pub use self::target::{CallLimits, Health, NoReport, OrderLink};
use self::target::{Failure, Outcome, Sending, Target};
pub use self::workflow::compile;
use crate::kafka::Producer;
use crate::node::Node;
use crate::outbound::Outbound;

pub fn target_at(destination: Destination<'_>) -> Box<dyn Target + '_> {
    match destination {
        Destination::Http(target) => Box::new(http::Http(target)),
        Destination::Kafka(target) => Box::new(kafka::Kafka(target)),
        Destination::Conductor(name, version) => Box::new(conductor::Conductor { name, version }),
        Destination::Workflow(name) => Box::new(workflow::Workflow(name)),
    }
}

/// The clients and caches that targets share.
pub struct Targets {
    pub node: Arc<Node>,
    pub outbound: Outbound,
    pub search_lag: Arc<SearchLag>,
    conductor: Option<Arc<ConductorApi>>,
    producer: Option<Producer>,
    programs: workflow::Programs,
    connections: workflow::Connections,
    sending: Handle,
    /// Workflows and expressions compute, and must not keep other sends waiting while they do.
    running: Handle,
}

/// What a target is given for one step of a run.
pub struct Attempt<'a> {
    targets: &'a Targets,
    schedule: &'a Schedule,
    report: &'a mut Report,
    /// An attempt at the run may have been made, and never reported.
    inherited: bool,
    began: Time,
    calls: &'a dyn CallLimits,
    link: &'a mut OrderLink,
}

impl Attempt<'_> {
    fn start(&self) -> Start<'_> {
        Start { schedule: self.schedule, run: &self.report.run, sent_at: self.began }
    }

    fn now(&self) -> Time {
        self.targets.node.clock.now()
    }

    /// Whether anything reads what the run gave.
    fn wants_output(&self) -> bool {
        self.schedule.after.is_some() || self.targets.node.subscriptions.current().hears_own_events()
    }
}

impl Targets {
    pub fn new(node: Arc<Node>, sending: Handle, running: Handle) -> Result<Targets, Invalid> {
        let settings = &node.settings;
        let no_client = |error: reqwest::Error| Invalid::new(format!("no HTTP client could be set up: {error}"));
        let outbound = Outbound::new(settings.listen, settings.allowed_hosts.clone()).map_err(no_client)?;
        let conductor = settings
            .conductor
            .as_ref()
            .map(|conductor| ConductorApi::new(conductor, settings.short_timeout()).map(Arc::new))
            .transpose()?;
        let producer = settings.kafka.as_ref().map(Producer::new).transpose()?;
        Ok(Targets {
            node,
            outbound,
            search_lag: Arc::default(),
            conductor,
            producer,
            programs: Default::default(),
            connections: Default::default(),
            sending,
            running,
        })
    }

    pub fn destination<'a>(&self, schedule: &'a Schedule) -> Destination<'a> {
        Destination::of(schedule, self.conductor.is_some())
    }

    pub fn runtime_for(&self, schedule: &Schedule) -> Handle {
        let computes = schedule.policies.input.is_some()
            || schedule.policies.correlation_id.is_some()
            || matches!(schedule.after.as_deref(), Some(Delay::Computed(_)))
            || target_at(self.destination(schedule)).computes();
        if computes { self.running.clone() } else { self.sending.clone() }
    }

    /// Moves a due run on by one step. `inherited` says that an attempt at it may have been made, and never reported.
    pub async fn advance(
        &self,
        report: &mut Report,
        inherited: bool,
        calls: &dyn CallLimits,
        link: &mut OrderLink,
    ) -> Result<Health, NoReport> {
        let (revision, began) = (report.revision.clone(), self.node.clock.now());
        let (schedule, run) = (&revision.schedule, &mut report.run);
        let destination = self.destination(schedule);
        let is_conductor = self.conductor.is_some() && matches!(destination, Destination::Conductor(..));
        let lateness = (run.is_untried() && !run.is_paced()).then(|| began.since(run.due_at.unwrap_or(began)));
        let hold_ended = Time::from_millis(self.node.released_at.load(SeqCst));
        let step = run.next_step(schedule, is_conductor, inherited, hold_ended, began);
        if let Some(lateness) = lateness.filter(|_| step.is_some() || run.state.has_ended()) {
            self.node.metrics.lateness.observe(lateness.as_secs_f64());
        }
        let Some(step) = step else { return Ok(Health::Unknown) };
        let target = target_at(destination);
        let mut attempt = Attempt { targets: self, schedule, report, inherited, began, calls, link };
        let Outcome(transition, health) = match step {
            NextStep::Start => target.start(&mut attempt).await?,
            NextStep::Follow => target.follow(&mut attempt).await?,
        };
        let run = &mut report.run;
        self.apply(&*target, run, schedule, transition);
        if run.cause == Cause::After && run.state.has_ended() {
            run.detail_mut().delay = self.delay_after(&revision, run.output()).await;
        }
        Ok(health)
    }

    /// Moves the run, and counts the start, if the transition tells of one.
    fn apply(&self, target: &dyn Target, run: &mut Run, schedule: &Schedule, transition: Transition) {
        let outcome = match &transition {
            Transition::Accepted { .. } | Transition::Began { .. } => Some("started"),
            Transition::Created { .. } if !run.is_in_doubt() => Some("started"),
            Transition::Failed { reason, .. } => {
                tracing::debug!(schedule = &*schedule.name, run = %run.id, reason, "an attempt failed");
                Some("retried")
            }
            Transition::Unanswered { reason, .. } => {
                tracing::debug!(schedule = &*schedule.name, run = %run.id, reason, "a start is unanswered");
                Some("unanswered")
            }
            _ => None,
        };
        run.apply(transition, schedule, self.node.clock.now());
        if let Some(outcome) = outcome {
            let outcome = if outcome == "retried" && run.state.has_ended() { "failed" } else { outcome };
            self.node.metrics.attempts.get_or_create(&[("target", target.kind()), ("outcome", outcome)]).inc();
        }
    }

    /// What the schedule's `after` gives for a run of `revision` that ended with `output`. It is worked out here
    /// because no expression may run in the transaction that stores the ending.
    pub async fn delay_after(&self, revision: &Revision, output: Option<&RawValue>) -> Option<Result<Period, String>> {
        let own = revision.schedule.after.as_deref()?;
        let edited = match own {
            Delay::Computed(_) => self.edited_delay(revision).await.ok().flatten(),
            Delay::Fixed(_) => None,
        };
        Some(edited.as_deref().unwrap_or(own).after(output))
    }

    /// The schedule's `after`, if a save has replaced `revision`.
    async fn edited_delay(&self, revision: &Revision) -> Result<Option<Box<Delay>>, StoreError> {
        let (name, id) = (revision.schedule.name.clone(), revision.id);
        let reading = self.node.read(move |reader| match reader.revision_of(&name)? == Some(id) {
            true => Ok(Vec::new()),
            false => reader.schedules_named(&[name]),
        });
        Ok(reading.await?.pop().and_then(|stored| stored.current.revision.schedule.after.clone()))
    }

    pub async fn read_unfinished(&self, number: i64) -> Result<StoredRun, NoReport> {
        let found = self.node.read(move |reader| reader.runs_by_number([number])).await;
        let stored = found.map_err(|_| NoReport::TryAgain)?.pop();
        stored.filter(|stored| !stored.run.state.has_ended()).ok_or(NoReport::Overtaken)
    }
}

/// What lets a target end this one run, and no other.
pub fn callback_token(secret: &[u8; 32], id: RunId) -> blake3::Hash {
    blake3::Hasher::new_keyed(secret).update(b"callback").update(id.uuid().as_bytes()).finalize()
}

//! One step of one run at its target: a start, a look at how it is going, or its end.

mod cloud_event;
mod conductor;
pub mod conductor_api;
mod destination;
mod http;
mod kafka;
mod workflow;

use std::sync::Arc;
use std::time::Duration;

use downbeat_core::run::{Run, RunState};
use downbeat_core::run_id::RunId;
use downbeat_core::schedule::Schedule;
use downbeat_core::start::Start;
use downbeat_core::{Invalid, Time};
use downbeat_store::ledger::Report;
use serde_json::value::RawValue;
use tokio::runtime::Handle;

use self::conductor_api::ConductorApi;
pub use self::destination::Destination;
use crate::courier::Health;
use crate::kafka::Producer;
use crate::node::Node;
use crate::outbound::Outbound;

/// A longer output is not kept.
const LONGEST_OUTPUT: usize = 256 << 10;

pub struct Targets {
    pub node: Arc<Node>,
    pub outbound: Outbound,
    conductor: Option<ConductorApi>,
    producer: Option<Producer>,
    programs: workflow::Programs,
    turnstiles: workflow::Turnstiles,
    sending: Handle,
    /// Workflows and expressions compute, and must not keep other sends waiting while they do.
    running: Handle,
}

pub enum Attended {
    /// The report is to be stored.
    Report(Health),
    /// Another node, or a cancel, got to the run first.
    Overtaken,
    StoreAway,
}

/// Why a start did not happen.
#[derive(Debug)]
struct Failure {
    reason: String,
    health: Health,
    /// The least wait before another attempt. Nothing if there is no point in one.
    retry: Option<Duration>,
}

impl Failure {
    fn lasting(reason: impl ToString) -> Failure {
        Failure { reason: reason.to_string(), health: Health::Unknown, retry: None }
    }

    fn passing(reason: impl ToString, health: Health) -> Failure {
        Failure { reason: reason.to_string(), health, retry: Some(Duration::ZERO) }
    }
}

impl From<String> for Failure {
    fn from(reason: String) -> Failure {
        Failure::lasting(reason)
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
            .map(|conductor| ConductorApi::new(conductor, settings.request_timeout))
            .transpose()?;
        let producer = settings.kafka.as_ref().map(Producer::new).transpose()?;
        Ok(Targets {
            node,
            outbound,
            conductor,
            producer,
            programs: Default::default(),
            turnstiles: Default::default(),
            sending,
            running,
        })
    }

    pub fn destination<'a>(&self, schedule: &'a Schedule) -> Destination<'a> {
        Destination::of(schedule, self.conductor.is_some())
    }

    pub fn runtime_for(&self, schedule: &Schedule) -> Handle {
        let computes = match self.destination(schedule) {
            Destination::Workflow(_) => true,
            Destination::Kafka(target) if target.key.as_ref().is_some_and(|key| key.plain_path().is_none()) => true,
            _ => schedule.policies.input.is_some() || schedule.policies.correlation_id.is_some(),
        };
        if computes { self.running.clone() } else { self.sending.clone() }
    }

    /// Moves a due run on by one step. `inherited` says that an attempt at it may have been made, and never reported.
    pub async fn attend(&self, report: &mut Report, inherited: bool) -> Attended {
        let (revision, now) = (report.revision.clone(), self.node.clock.now());
        let (schedule, run) = (&revision.schedule, &mut report.run);
        let destination = self.destination(schedule);
        if run.attempts == 0 && run.state == RunState::Pending && run.stop.is_none() && !run.cause.is_replay() {
            self.node.metrics.lateness.observe(now.since(run.due_at.unwrap_or(now)).as_secs_f64());
        }
        if let (Destination::Conductor(name, version), Some(api)) = (destination, &self.conductor) {
            let workflow = conductor::Workflow { targets: self, api, schedule, name, version };
            return Attended::Report(Box::pin(workflow.attend(run, inherited)).await);
        }
        if let Some(reason) = run.stop.clone() {
            run.end(RunState::Cancelled, Some(&reason), now);
        } else if run.deadline(&schedule.policies) <= now {
            run.expire(&schedule.policies, now);
        } else if let Destination::Workflow(name) = destination {
            return Box::pin(self.run_workflow(report, name)).await;
        } else if run.state == RunState::Running {
            run.wait_until(Time::MAX, &schedule.policies);
        } else {
            let start = Start { schedule, run, sent_at: now };
            let sent = match destination {
                Destination::Http(target) => Box::pin(self.post(target, start)).await,
                Destination::Kafka(target) => self.produce(target, start).await.map(|()| None),
                _ => Err(Failure::lasting("the target is Conductor, and there is none: set --conductor-url")),
            };
            return Attended::Report(self.conclude(run, schedule, now, sent, |run, output| {
                if schedule.target.ends_by_callback() {
                    return run.wait_until(Time::MAX, &schedule.policies);
                }
                keep_output(run, output);
                run.end(RunState::Succeeded, None, self.node.clock.now());
            }));
        }
        Attended::Report(Health::Unknown)
    }

    /// Records the outcome of a start that was sent at `sent_at`, and lets `started` say what follows a good one.
    fn conclude<T>(
        &self,
        run: &mut Run,
        schedule: &Schedule,
        sent_at: Time,
        sent: Result<T, Failure>,
        started: impl FnOnce(&mut Run, T),
    ) -> Health {
        let (outcome, health) = match sent {
            Ok(reply) => {
                run.start(sent_at);
                started(run, reply);
                ("started", Health::Well)
            }
            Err(Failure { reason, health, retry }) => {
                tracing::debug!(schedule = &*schedule.name, run = %run.id, reason, "an attempt failed");
                match retry {
                    Some(wait) => run.retry_later(&reason, wait, &schedule.policies, self.node.clock.now()),
                    None => run.refuse(&reason, self.node.clock.now()),
                }
                (if run.state.has_ended() { "failed" } else { "retried" }, health)
            }
        };
        self.node
            .metrics
            .attempts
            .get_or_create(&[("target", self.destination(schedule).kind()), ("outcome", outcome)])
            .inc();
        health
    }

    /// Whether anything reads what a run of this schedule gave.
    fn wants_output(&self, schedule: &Schedule) -> bool {
        schedule.after.is_some() || self.node.filters.read().hears_own_events()
    }
}

fn keep_output(run: &mut Run, json: Option<String>) {
    if let Some(output) =
        json.filter(|json| json.len() <= LONGEST_OUTPUT).and_then(|json| RawValue::from_string(json).ok())
    {
        run.detail_mut().output = Some(output);
    }
}

/// What lets a target end this one run, and no other.
pub fn callback_token(secret: &[u8; 32], id: RunId) -> blake3::Hash {
    blake3::Hasher::new_keyed(secret).update(b"callback").update(id.uuid().as_bytes()).finalize()
}

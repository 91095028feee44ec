//! One step of one run at its target: a start, a look at how it is going, or its end.

mod cloud_event;
mod conductor;
pub mod conductor_api;
mod destination;
mod http;
mod kafka;
mod search_lag;
mod wait;
mod workflow;

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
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
use self::search_lag::SearchLag;
use self::wait::NoAnswer;
use crate::courier::Health;
use crate::kafka::Producer;
use crate::node::Node;
use crate::outbound::Outbound;

/// A longer output is not kept.
const LONGEST_OUTPUT: usize = 256 << 10;

pub struct Targets {
    pub node: Arc<Node>,
    pub outbound: Outbound,
    pub search_lag: Arc<SearchLag>,
    conductor: Option<Arc<ConductorApi>>,
    producer: Option<Producer>,
    programs: workflow::Programs,
    turnstiles: workflow::Turnstiles,
    connections: workflow::Connections,
    sending: Handle,
    /// Workflows and expressions compute, and must not keep other sends waiting while they do.
    running: Handle,
}

pub enum Attended {
    /// The report is to be stored.
    Report(Health),
    /// Another node, a cancel or a shutdown got to the run first.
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
            turnstiles: Default::default(),
            connections: Default::default(),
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
        let was_overdue = run.deadline(&schedule.policies) <= now;
        let released_at = Time::from_millis(self.node.released_at.load(SeqCst));
        if run.is_paced() && run.is_untried() {
            run.discount_wait(now);
        } else {
            if run.is_untried() {
                run.discount_wait(released_at);
            } else if run.state == RunState::Pending || matches!(destination, Destination::Workflow(_)) {
                // What another target has started goes on during a hold, so its time counts.
                run.discount_hold(released_at);
            }
            if was_overdue && now < run.deadline(&schedule.policies) {
                // It came here to be ended, past its target's limits, and now has to queue for them.
                if inherited && matches!(destination, Destination::Conductor(..)) {
                    run.doubt();
                }
                return Attended::Report(Health::Unknown);
            }
            if run.is_untried() {
                self.node.metrics.lateness.observe(now.since(run.due_at.unwrap_or(now)).as_secs_f64());
            }
        }
        if let (Destination::Conductor(name, version), Some(api)) = (destination, &self.conductor) {
            let workflow = conductor::Workflow { targets: self, api, schedule, name, version };
            return Box::pin(workflow.attend(run, inherited)).await;
        }
        if run.withhold(schedule, now) {
            return Attended::Report(Health::Unknown);
        }
        if let Destination::Workflow(name) = destination {
            return Box::pin(self.run_workflow(report, name, inherited)).await;
        }
        if run.state == RunState::Running {
            run.wait_until(Time::MAX, &schedule.policies);
            return Attended::Report(Health::Unknown);
        }
        let (start, is_repeat) = (Start { schedule, run, sent_at: now }, inherited || run.attempts > 0);
        let sent = match destination {
            Destination::Http(target) => match Box::pin(self.post(target, start, is_repeat)).await {
                Ok(answered) => answered,
                Err(no_answer) => return self.conclude_without_answer(run, schedule, now, no_answer),
            },
            Destination::Kafka(target) => self.produce(target, start).await.map(|()| None),
            _ => Err(Failure::lasting("the target is Conductor, and there is none: set --conductor-url")),
        };
        Attended::Report(self.conclude(run, schedule, now, sent, |run, output| {
            if schedule.target.ends_by_callback() {
                return run.wait_until(Time::MAX, &schedule.policies);
            }
            keep_output(run, output);
            run.end(RunState::Succeeded, None, self.node.clock.now());
        }))
    }

    /// Records a start that was sent at `sent_at`, and whose wait ended first.
    fn conclude_without_answer(&self, run: &mut Run, schedule: &Schedule, sent_at: Time, how: NoAnswer) -> Attended {
        let reason = match how {
            NoAnswer { is_written: false, is_cut_off: true, .. } => return Attended::Overtaken,
            NoAnswer { is_written: false, wait, .. } => {
                let failure = Failure::passing(format!("could not connect within {wait:?}"), Health::Unreachable);
                return Attended::Report(self.conclude(run, schedule, sent_at, Err(failure), |_, ()| {}));
            }
            NoAnswer { is_cut_off: true, .. } => "no answer before Downbeat shut down".to_owned(),
            NoAnswer { wait, .. } => format!("no answer within {wait:?}"),
        };
        tracing::debug!(schedule = &*schedule.name, run = %run.id, reason, "a start is unanswered");
        run.leave_unanswered(&reason, sent_at, sent_at + how.wait, self.node.clock.now());
        self.count_attempt(schedule, "unanswered");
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
        self.count_attempt(schedule, outcome);
        health
    }

    fn count_attempt(&self, schedule: &Schedule, outcome: &'static str) {
        let labels = [("target", self.destination(schedule).kind()), ("outcome", outcome)];
        self.node.metrics.attempts.get_or_create(&labels).inc();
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

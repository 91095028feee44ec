//! The one model that both dialects parse into. A node may hold a million, so rare parts are boxed or shared.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::Time;
use crate::cron::{Cron, Dst};
use crate::expr::{Datum, Expr};
use crate::key::{RevisionId, ScheduleKey};
use crate::on::EventTrigger;
use crate::period::Period;
use crate::run::Run;
use crate::target::Target;
use crate::zone::Zone;

#[derive(Clone, Debug)]
pub struct Schedule {
    pub name: Box<str>,
    pub timers: Box<[Timer]>,
    pub after: Option<Box<Delay>>,
    pub on: Option<Arc<EventTrigger>>,
    /// Inclusive bounds on every run but a manual one.
    pub start: Option<Time>,
    pub end: Option<Time>,
    pub target: Target,
    /// With a start request, a run's input is the request's input and the five injected keys.
    pub request: Option<StartRequest>,
    pub policies: Arc<Policies>,
    /// What the definition says. Whether the schedule is paused now is part of its state.
    pub paused: bool,
}

/// A schedule as one save left it.
#[derive(Debug)]
pub struct Revision {
    pub id: RevisionId,
    pub key: ScheduleKey,
    pub schedule: Schedule,
}

/// A trigger whose slots can be known in advance.
#[derive(Clone, Debug, PartialEq)]
pub enum Timer {
    Cron(Cron, Zone),
    Every(Period),
    At(Time),
}

/// The wait between the end of an `after` run and the next.
#[derive(Clone, Debug, PartialEq)]
pub enum Delay {
    Fixed(Period),
    /// Gives an ISO 8601 duration from the last run's output.
    Computed(ComputedDelay),
}

#[derive(Clone, Debug, PartialEq)]
pub struct ComputedDelay {
    expression: Expr,
    /// What it gives for null, so that a transaction need not run it for a run that has no output.
    without_output: Result<Period, String>,
}

impl ComputedDelay {
    pub fn text(&self) -> &str {
        self.expression.text()
    }
}

impl Delay {
    pub fn computed(expression: Expr) -> Delay {
        Delay::Computed(ComputedDelay { without_output: evaluate_delay(&expression, "null"), expression })
    }

    /// The wait after a run that gave `output`. With an output it may run an expression, so not in a transaction.
    pub fn after(&self, output: Option<&RawValue>) -> Result<Period, String> {
        match (self, output) {
            (Delay::Fixed(period), _) => Ok(period.clone()),
            (Delay::Computed(delay), None) => delay.without_output.clone(),
            (Delay::Computed(delay), Some(output)) => evaluate_delay(&delay.expression, output.get()),
        }
    }
}

fn evaluate_delay(expression: &Expr, output: &str) -> Result<Period, String> {
    let output = Datum::parse(output).map_err(|invalid| invalid.to_string())?;
    let result = expression.eval(&output, &[]).map_err(|error| error.to_string())?;
    Period::parse(&result.to_value()).map_err(|invalid| invalid.to_string())
}

/// Conductor's `startWorkflowRequest`.
#[derive(Clone, Debug)]
pub struct StartRequest {
    pub name: Box<str>,
    pub version: Option<i32>,
    /// A JSON object without any of the injected keys, or nothing if that is empty.
    pub input: Option<Box<RawValue>>,
    /// A JSON object of the other fields that are set (`correlationId`, `priority`, ...), passed on as they are.
    pub rest: Option<Box<RawValue>>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Policies {
    pub dst: Dst,
    /// For calendars and expressions, where no cron gives one.
    pub zone: Zone,
    pub catchup: Catchup,
    /// An `at` runs however late it is, unless the definition writes out `catchup: none`.
    pub one_off_runs_late: bool,
    pub grace: Duration,
    pub overlap: Overlap,
    pub jitter: Option<Duration>,
    pub exclude: Vec<String>,
    pub retry: Retry,
    /// Already holds the default for a target that completes by callback.
    pub timeout: Option<Duration>,
    pub pause_after_failures: Option<u32>,
    /// Both run on `{id, schedule, cause, slot, localSlot, zone, previousSlot, events, input}` and take no variables.
    pub input: Option<Expr>,
    pub correlation_id: Option<Expr>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Catchup {
    None,
    Latest,
    All,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Overlap {
    Allow,
    Skip,
    BufferOne,
    BufferAll,
    Replace,
}

/// How long a start that fails is tried again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Retry {
    pub attempts: Option<u32>,
    pub max_age: Duration,
    /// The definition has a `retry`. Only then are a workflow's failed calls tried again.
    pub is_explicit: bool,
}

impl Schedule {
    pub fn within_bounds(&self, time: Time) -> bool {
        self.start.is_none_or(|start| start <= time) && self.end.is_none_or(|end| time <= end)
    }

    pub fn every(&self) -> Option<&Period> {
        self.timers.iter().find_map(|timer| match timer {
            Timer::Every(period) => Some(period),
            _ => None,
        })
    }

    /// The time of its `at`.
    pub fn one_off(&self) -> Option<Time> {
        self.timers.iter().find_map(|timer| match timer {
            Timer::At(at) => Some(*at),
            _ => None,
        })
    }

    /// Of its first cron expression, or the one that its calendars and expressions use.
    pub fn zone(&self) -> &Zone {
        let of_cron = self.timers.iter().find_map(|timer| match timer {
            Timer::Cron(_, zone) => Some(zone),
            _ => None,
        });
        of_cron.unwrap_or(&self.policies.zone)
    }

    /// Of the cron expression that gave the run, or else the schedule's.
    pub fn zone_of(&self, run: &Run) -> &Zone {
        match run.detail().and_then(|detail| self.timers.get(detail.timer?)) {
            Some(Timer::Cron(_, zone)) => zone,
            _ => self.zone(),
        }
    }

    /// The workflow that it starts, where that has a name.
    pub fn workflow(&self) -> Option<&str> {
        match &self.target {
            Target::Conductor { name, .. } | Target::Workflow(Some(name)) => Some(name),
            _ => self.request.as_ref().map(|request| &*request.name),
        }
    }

    /// For Conductor's clients, to which every schedule starts a workflow.
    pub fn workflow_or_name(&self) -> &str {
        self.workflow().unwrap_or(&self.name)
    }

    /// Whether its runs take turns.
    pub fn is_exclusive(&self) -> bool {
        self.policies.overlap != Overlap::Allow
    }
}

impl Policies {
    /// Whether an `at` that a pause has delayed until `now` still runs.
    pub fn lets_one_off_run(&self, at: Time, now: Time) -> bool {
        self.one_off_runs_late || now.since(at) < self.grace
    }
}

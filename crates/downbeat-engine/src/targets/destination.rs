//! A schedule's target, with the default one resolved for this node.

use std::borrow::Cow;

use downbeat_core::schedule::Schedule;
use downbeat_core::target::{HttpTarget, KafkaTarget, Target};

use crate::settings::Settings;

const CONDUCTOR: &str = "conductor";

#[derive(Clone, Copy, Debug)]
pub enum Destination<'a> {
    Http(&'a HttpTarget),
    Kafka(&'a KafkaTarget),
    Conductor(&'a str, Option<i32>),
    /// The built-in runner, on the document of this name.
    Workflow(&'a str),
}

impl<'a> Destination<'a> {
    pub fn of(schedule: &'a Schedule, has_conductor: bool) -> Destination<'a> {
        match (&schedule.target, &schedule.request) {
            (Target::Http(target), _) => Destination::Http(target),
            (Target::Kafka(target), _) => Destination::Kafka(target),
            (Target::Conductor { name, version }, _) => Destination::Conductor(name, *version),
            (Target::Workflow(Some(name)), _) => Destination::Workflow(name),
            (Target::Requested, Some(request)) if has_conductor => {
                Destination::Conductor(&request.name, request.version)
            }
            (Target::Requested, Some(request)) => Destination::Workflow(&request.name),
            (Target::Workflow(None) | Target::Requested, _) => Destination::Workflow(&schedule.name),
        }
    }

    pub fn kind(self) -> &'static str {
        match self {
            Destination::Http(_) => "http",
            Destination::Kafka(_) => "kafka",
            Destination::Conductor(..) => CONDUCTOR,
            Destination::Workflow(_) => "workflow",
        }
    }

    /// What its limits are set by: `host:port`, `kafka:TOPIC`, `conductor` or `workflow:NAME`.
    pub fn lane(self) -> Cow<'a, str> {
        match self {
            Destination::Http(target) => {
                let (scheme, rest) = target.url.split_once("://").unwrap_or_default();
                let authority = rest.split('/').next().unwrap_or_default();
                match authority.rsplit(']').next().is_some_and(|tail| tail.contains(':')) {
                    true => authority.into(),
                    false => format!("{authority}:{}", if scheme == "https" { 443 } else { 80 }).into(),
                }
            }
            Destination::Kafka(KafkaTarget { topic, .. }) => format!("kafka:{topic}").into(),
            Destination::Conductor(..) => CONDUCTOR.into(),
            Destination::Workflow(name) => format!("workflow:{name}").into(),
        }
    }

    pub fn default_concurrency(lane: &str, settings: &Settings) -> usize {
        match lane.split_once(':') {
            // A host may be called `kafka`, but no topic or workflow is a bare port number.
            Some((_, port)) if port.parse::<u16>().is_ok() => settings.concurrency,
            Some(("kafka", _)) => 16_000,
            Some(("workflow", _)) => 256,
            _ if lane == CONDUCTOR => 16,
            _ => settings.concurrency,
        }
    }
}

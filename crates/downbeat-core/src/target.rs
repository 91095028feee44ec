//! Where a run is sent.

use std::borrow::Cow;

use crate::expr::Expr;
use crate::schedule::Schedule;

#[derive(Clone, Debug, PartialEq)]
pub enum Target {
    Http(HttpTarget),
    Kafka(Box<KafkaTarget>),
    Conductor {
        name: Box<str>,
        version: Option<i32>,
    },
    /// The built-in runner, on the registered document of that name, or on the schedule's own `do`.
    Workflow(Option<Box<str>>),
    /// The workflow that the start request names: on Conductor if there is one, otherwise in the built-in runner.
    Requested,
}

#[derive(Clone, Debug, PartialEq)]
pub struct HttpTarget {
    /// An absolute `http` or `https` URL without credentials, in the form that the `url` crate prints.
    pub url: Box<str>,
    pub headers: Box<[(String, HeaderValue)]>,
    /// The run ends with a callback, not with the response.
    pub callback: bool,
    /// The triggering event itself is sent, in place of a start event.
    pub forward: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum HeaderValue {
    Text(String),
    /// Written `{ secret: name, prefix: "Bearer " }`.
    Secret {
        name: String,
        prefix: String,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub struct KafkaTarget {
    pub topic: String,
    /// Runs on the same value as the `input` policy.
    pub key: Option<Expr>,
    pub callback: bool,
    pub forward: bool,
}

impl Target {
    pub fn ends_by_callback(&self) -> bool {
        match self {
            Target::Http(http) => http.callback,
            Target::Kafka(kafka) => kafka.callback,
            _ => false,
        }
    }

    /// Whether it is sent the triggering event itself.
    pub fn forwards(&self) -> bool {
        match self {
            Target::Http(http) => http.forward,
            Target::Kafka(kafka) => kafka.forward,
            _ => false,
        }
    }

    /// Whether its schedule's starts reach it in the order in which their runs were recorded.
    pub fn keeps_order(&self) -> bool {
        matches!(self, Target::Kafka(kafka) if kafka.key.is_some())
    }

    pub fn can_cancel(&self) -> bool {
        !matches!(self, Target::Http(_) | Target::Kafka(_))
    }
}

/// A schedule's target, with the default one resolved.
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

    /// What its limits are set by: `host:port`, `kafka:TOPIC`, `conductor` or `workflow:NAME`.
    pub fn name(self) -> Cow<'a, str> {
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
            Destination::Conductor(..) => "conductor".into(),
            Destination::Workflow(name) => format!("workflow:{name}").into(),
        }
    }
}

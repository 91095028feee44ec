//! Where a run is sent.

use crate::expr::Expr;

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

    pub fn can_cancel(&self) -> bool {
        !matches!(self, Target::Http(_) | Target::Kafka(_))
    }
}

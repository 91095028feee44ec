//! The errors that workflows raise and catch, in the form of RFC 7807.

use std::fmt;
use std::time::Duration;

use downbeat_core::expr::{Datum, ExprError};
use serde::{Deserialize, Serialize};

const STANDARD: &str = "https://serverlessworkflow.io/spec/1.0.0/errors/";
/// The specification has had two homes, and its conformance kit uses a second path.
const HOMES: [&str; 2] = ["https://serverlessworkflow.io/", "https://open-workflow-specification.org/"];
const PATHS: [&str; 2] = ["spec/1.0.0/errors/", "dsl/errors/types/"];

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WorkflowError {
    /// A URI.
    #[serde(rename = "type")]
    pub kind: String,
    pub status: u16,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub title: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub detail: Option<String>,
    /// The path of the task that raised it, such as `/do/0/getPet`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub instance: Option<String>,
    /// Only on its way from a request to the request's task.
    #[serde(skip)]
    pub(crate) passing: Option<Passing>,
}

/// Why another attempt at a call might work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Passing {
    Failed {
        retry_after: Duration,
    },
    /// The call was sent and its wait ran out, so it may have run.
    Unanswered,
    /// A repeat of the call got 409.
    StillAtWork,
}

/// Boxed, as it travels up through every frame.
pub type Fallible<T> = Result<T, Box<WorkflowError>>;

#[derive(Clone, Copy)]
pub enum Standard {
    Configuration,
    Validation,
    Expression,
    Authentication,
    Authorization,
    Timeout,
    Communication(u16),
    Runtime,
}

impl Standard {
    pub fn error(self, detail: impl fmt::Display) -> Box<WorkflowError> {
        let (name, status, title) = match self {
            Standard::Configuration => ("configuration", 400, "Configuration Error"),
            Standard::Validation => ("validation", 400, "Validation Error"),
            Standard::Expression => ("expression", 400, "Expression Error"),
            Standard::Authentication => ("authentication", 401, "Authentication Error"),
            Standard::Authorization => ("authorization", 403, "Authorization Error"),
            Standard::Timeout => ("timeout", 408, "Timeout Error"),
            Standard::Communication(status) => ("communication", status, "Communication Error"),
            Standard::Runtime => ("runtime", 500, "Runtime Error"),
        };
        let (kind, title, detail) = (format!("{STANDARD}{name}"), Some(title.into()), Some(detail.to_string()));
        Box::new(WorkflowError { kind, status, title, detail, instance: None, passing: None })
    }
}

pub fn failed_expression(text: &str, error: &ExprError) -> Box<WorkflowError> {
    Standard::Expression.error(format_args!("{error}, in {}", downbeat_core::fields::quoted(text)))
}

/// Whether two URIs name one type of error.
pub fn same_kind(a: &str, b: &str) -> bool {
    fn standard_name(uri: &str) -> Option<&str> {
        let path = HOMES.iter().find_map(|home| uri.strip_prefix(home))?;
        PATHS.iter().find_map(|prefix| path.strip_prefix(prefix))
    }
    a == b || standard_name(a).is_some_and(|name| standard_name(b) == Some(name))
}

impl WorkflowError {
    pub(crate) fn to_datum(&self) -> Datum {
        Datum::from(&serde_json::to_value(self).unwrap_or_default())
    }

    pub(crate) fn map_text(&self, change: impl Fn(&str) -> String) -> WorkflowError {
        let [title, detail, instance] =
            [&self.title, &self.detail, &self.instance].map(|text| text.as_deref().map(&change));
        WorkflowError { kind: change(&self.kind), status: self.status, title, detail, instance, passing: self.passing }
    }

    pub(crate) fn passing(mut self: Box<Self>, passing: Option<Passing>) -> Box<Self> {
        self.passing = passing;
        self
    }
}

impl fmt::Display for WorkflowError {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} ({})", self.title.as_ref().unwrap_or(&self.kind), self.status)?;
        self.instance.iter().try_for_each(|instance| write!(f, " at {instance}"))?;
        self.detail.iter().try_for_each(|detail| write!(f, ": {detail}"))
    }
}

impl std::error::Error for WorkflowError {}

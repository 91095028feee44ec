//! A document, checked and compiled. Whatever the runner cannot do is refused here, never halfway through a run.

mod calls;
mod reader;
mod recovery;
mod schema;
mod tasks;

use std::sync::Arc;

use downbeat_core::Invalid;
use downbeat_core::expr::Datum;
use downbeat_core::fields::Report;
use serde_json::Value;

use crate::template::Template;

pub struct Program {
    /// The workflow is a `do` task without a name: it has an input, an output and a time-out like any other.
    pub(crate) root: Task,
    pub(crate) secrets: Vec<String>,
    /// The `source` of its events, where they give none.
    pub(crate) source: String,
    /// Of its tasks. A stored state fits only the program that it came from.
    pub(crate) fingerprint: String,
}

impl Program {
    /// Each error's `field` is a path in the document, such as `do[1].pause.listen`.
    pub fn compile(document: &Value) -> Result<Program, Vec<Invalid>> {
        let mut report = Report::default();
        match reader::read(document, &mut report) {
            Some(program) if report.errors.is_empty() => Ok(program),
            _ => Err(report.errors),
        }
    }
}

impl std::fmt::Debug for Program {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "Program({})", self.source)
    }
}

pub struct Task {
    pub name: String,
    /// A JSON pointer into the document.
    pub path: String,
    pub kind: &'static str,
    pub definition: Datum,
    pub condition: Option<Template>,
    pub input: Shaping,
    pub output: Shaping,
    pub export: Shaping,
    pub timeout: Option<Template>,
    pub then: Flow,
    pub action: Action,
}

/// An `input`, `output` or `export`.
#[derive(Default)]
pub struct Shaping {
    pub transform: Option<Template>,
    pub schema: Option<Box<jsonschema::Validator>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Flow {
    Continue,
    Exit,
    End,
    /// A position in the same list.
    To(usize),
    /// As `Continue`, after a task whose `if` did not hold.
    Skipped,
}

pub enum Action {
    Call(Box<Call>),
    Function { task: Arc<Task>, arguments: Option<Template> },
    Do(Vec<Task>),
    Emit(Template),
    For { items: Template, condition: Option<Template>, body: Vec<Task> },
    Fork { branches: Vec<Task>, compete: bool },
    Raise(Template),
    Set(Template),
    Switch(Vec<(Option<Template>, Flow)>),
    Try { body: Vec<Task>, catch: Box<Catch> },
    Wait(Template),
}

pub struct Call {
    /// `uri`, with `method`, `headers`, `query` and `body`; or an OpenAPI operation's `parameters`.
    pub request: Template,
    pub authentication: Option<Template>,
    pub operation: Option<Operation>,
    pub output: CallOutput,
    /// Whether a 3xx reply is a result and not an error.
    pub accepts_redirect: bool,
}

pub struct Operation {
    pub id: String,
    pub document_uri: Template,
    pub document_authentication: Option<Template>,
}

#[derive(Clone, Copy)]
pub enum CallOutput {
    Content,
    Raw,
    Response,
}

pub struct Catch {
    /// The members that an error must have.
    pub filter: Vec<(&'static str, Datum)>,
    pub guard: Guard,
    pub retry: Option<Retry>,
    pub body: Option<Vec<Task>>,
    pub then: Option<Flow>,
}

pub struct Guard {
    pub when: Option<Template>,
    pub except_when: Option<Template>,
}

pub struct Retry {
    pub guard: Guard,
    pub delay: Option<Template>,
    pub backoff: Backoff,
    pub jitter: Option<[Template; 2]>,
    /// Retries after the first try.
    pub count: Option<u32>,
    pub each_within: Option<Template>,
    pub all_within: Option<Template>,
}

#[derive(Clone, Copy)]
pub enum Backoff {
    Constant,
    Linear,
    Exponential,
}

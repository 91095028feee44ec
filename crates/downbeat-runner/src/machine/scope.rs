//! What an expression can see, and what tells one visit to a task from another.

use std::time::Duration;

use downbeat_core::expr::Datum;
use downbeat_core::period::Period;
use downbeat_core::{Invalid, Time};

use super::Machine;
use super::trial::Handler;
use crate::error::{Fallible, Standard};
use crate::program::{Shaping, Task};
use crate::secrets::Revealed;
use crate::template::{ARGUMENTS, Template};

/// The way from the workflow down to a task, as a list on the stack.
#[derive(Clone, Copy, Default)]
pub struct Trail<'a> {
    pub parent: Option<&'a Trail<'a>>,
    /// Which turn of a list, item of a loop or branch of a fork.
    pub turn: usize,
    /// The variables of the loops and catches around it.
    pub locals: &'a [Datum],
    /// The first time-out around it.
    pub deadline: Option<Time>,
    /// The innermost `try` around it.
    pub handler: Option<&'a Handler<'a>>,
}

impl<'a> Trail<'a> {
    pub fn down(&'a self, turn: usize) -> Trail<'a> {
        Trail { parent: Some(self), turn, ..*self }
    }

    pub fn ending_by(self, deadline: Option<Time>) -> Trail<'a> {
        Trail { deadline: self.deadline.into_iter().chain(deadline).min(), ..self }
    }
}

#[derive(Clone, Copy)]
pub struct Scope<'a> {
    pub task: &'a Task,
    pub trail: Trail<'a>,
    pub started_at: Time,
    pub raw_input: &'a Datum,
    pub input: &'a Datum,
    pub raw_output: Option<&'a Datum>,
    pub output: Option<&'a Datum>,
}

impl<'a> Scope<'a> {
    pub fn with_locals(&self, locals: &'a [Datum]) -> Scope<'a> {
        Scope { trail: Trail { locals, ..self.trail }, ..*self }
    }

    /// The same for this visit to this task whenever and wherever it is computed, and different for any other.
    pub fn visit(&self, run_id: &str) -> blake3::Hash {
        let mut hash = blake3::Hasher::new();
        hash.update(run_id.as_bytes()).update(self.task.path.as_bytes());
        for step in std::iter::successors(Some(&self.trail), |step| step.parent) {
            hash.update(&(step.turn as u64).to_le_bytes());
        }
        hash.finalize()
    }

    /// An idempotency key or an event's id.
    pub fn key(&self, run_id: &str) -> String {
        format!("{run_id}-{}", &self.visit(run_id).to_hex()[..20])
    }
}

/// A duration, or `None` for one of zero, which a schedule may not have but a wait may.
pub fn period(value: &Datum) -> Result<Option<Period>, Invalid> {
    match Period::parse(&value.to_value()) {
        Err(error) if "PT0S".parse::<Period>().err().as_ref() == Some(&error) => Ok(None),
        parsed => parsed.map(Some),
    }
}

fn instant(time: Time) -> Datum {
    let epoch = [("seconds", time.millis().div_euclid(1000).into()), ("milliseconds", time.millis().into())];
    Datum::object([("iso8601", time.to_string().into()), ("epoch", Datum::object(epoch))])
}

fn seconds(time: Time) -> Datum {
    (time.millis() as f64 / 1000.0).into()
}

impl Machine<'_> {
    fn variable(&self, scope: &Scope, position: usize) -> Datum {
        let Some(name) = ARGUMENTS.get(position) else {
            return scope.trail.locals.get(position - ARGUMENTS.len()).cloned().unwrap_or_default();
        };
        match *name {
            "context" => self.context.clone(),
            "input" => scope.input.clone(),
            "output" => scope.output.or(scope.raw_output).cloned().unwrap_or_default(),
            "secrets" => self.vault.marked.clone(),
            "task" => Datum::object([
                ("name", scope.task.name.as_str().into()),
                ("reference", scope.task.path.as_str().into()),
                ("definition", scope.task.definition.clone()),
                ("input", scope.raw_input.clone()),
                ("output", scope.raw_output.cloned().unwrap_or_default()),
                ("startedAt", instant(scope.started_at)),
            ]),
            "workflow" => Datum::object([
                ("id", self.start.run_id.as_str().into()),
                ("definition", self.program.root.definition.clone()),
                ("input", self.workflow_input.clone()),
                ("startedAt", instant(self.start.started_at)),
            ]),
            "runtime" => Datum::object([
                ("name", "Downbeat".into()),
                ("version", env!("CARGO_PKG_VERSION").into()),
                ("metadata", Datum::from(&self.start.metadata)),
            ]),
            _now => seconds(self.now),
        }
    }

    pub fn eval(&self, template: &Template, on: &Datum, scope: &Scope) -> Fallible<Datum> {
        self.vault.eval(template, on, &|position| self.variable(scope, position))
    }

    /// `$context` and `now` are as they were when the call began: a server may refuse a known key with another body.
    pub fn eval_for_request(&self, template: &Template, context: &Datum, scope: &Scope) -> Fallible<Revealed> {
        self.vault.eval_for_request(template, scope.input, &|position| match ARGUMENTS.get(position) {
            Some(&"context") => context.clone(),
            Some(&"now") => seconds(scope.started_at),
            _ => self.variable(scope, position),
        })
    }

    /// As in jq, anything but false and null holds. So does a condition that is not there.
    pub fn holds(&self, condition: Option<&Template>, on: &Datum, scope: &Scope) -> Fallible<bool> {
        let Some(condition) = condition else { return Ok(true) };
        let verdict = self.vault.eval_in_the_clear(condition, on, &|position| self.variable(scope, position))?;
        Ok(!matches!(verdict, Datum::Null | Datum::Bool(false)))
    }

    /// How long a duration is, counted from now.
    pub fn length(&self, duration: &Template, scope: &Scope) -> Fallible<Duration> {
        let period =
            period(&self.eval(duration, scope.input, scope)?).map_err(|error| Standard::Expression.error(error))?;
        Ok(period.map_or(Duration::ZERO, |period| period.nth(self.now, 1).since(self.now)))
    }

    pub fn transform(&self, shaping: &Shaping, value: &Datum, scope: &Scope) -> Fallible<Datum> {
        shaping.transform.as_ref().map_or_else(|| Ok(value.clone()), |transform| self.eval(transform, value, scope))
    }
}

pub fn validate(shaping: &Shaping, what: &str, value: &Datum) -> Fallible<()> {
    let Some(schema) = &shaping.schema else { return Ok(()) };
    schema.validate(&value.to_value()).map_err(|error| {
        let place = Some(error.instance_path().as_str()).filter(|path| !path.is_empty()).unwrap_or("/");
        Standard::Validation.error(format_args!("the {what} does not fit its schema at {place}: {}", error.masked()))
    })
}

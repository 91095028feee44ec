//! Moves a run forward as far as it can go without waiting. It does no I/O: calls are queued for the driver.

mod calling;
mod composite;
mod scope;
mod simple;
pub mod state;
mod trial;

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use downbeat_core::Time;
use downbeat_core::expr::Datum;
use downbeat_core::run::CALL_MAY_HAVE_RUN;

use crate::call::Outgoing;
use crate::error::{Fallible, Standard};
use crate::program::{Action, Flow, Program, Task};
use crate::secrets::Vault;
use crate::step::{Step, shown, shown_error};
use crate::{Start, WorkflowError, limits};
pub use scope::period;
use scope::{Scope, Trail, validate};
use state::{Awaited, Branch, Calling, Counters, Cursor, Frame, Loop, Progress};

/// How much a list of tasks does before other branches and other runs get a turn.
const SLICE_TASKS: u32 = 64;
const SLICE_TIME: Duration = Duration::from_millis(5);

/// A task's output and where to go next; `None` while it has not ended.
type Advance = Fallible<Option<(Datum, Flow)>>;

pub struct Machine<'a> {
    pub program: &'a Program,
    pub start: &'a Start,
    pub vault: &'a Vault,
    /// [`crate::Host::back_off`].
    pub back_off: &'a (dyn Fn(u32, &WorkflowError, Duration) -> Time + Sync),
    pub workflow_input: Datum,
    pub context: Datum,
    pub counters: Counters,
    pub now: Time,
    /// Waits and time-outs up to here have come. The driver moves it from one to the next, so that those which came
    /// while the run was stored still take effect in order.
    pub horizon: Time,
    pub calls: VecDeque<Outgoing<'a>>,
    pub steps: Vec<Step>,
    pub emits: Vec<String>,
    /// Whether something has happened, such as the end of a call, that must be stored before another is sent.
    pub unsaved: bool,
    pub has_checkpoint: bool,
    /// Whether it stopped only to give way.
    pub gave_way: bool,
    /// When the current slice began, and how many tasks had by then.
    pub slice: (Instant, u32),
}

impl<'a> Machine<'a> {
    /// The workflow's output, once it has one.
    pub fn advance(&mut self, root: &mut Option<Frame>) -> Fallible<Option<Datum>> {
        self.gave_way = false;
        self.begin_slice();
        let (task, input) = (&self.program.root, self.workflow_input.clone());
        let frame = match root {
            Some(frame) => frame,
            None => {
                let frame = root.insert(self.begin(task, &input, self.start.started_at, Trail::default())?);
                let is_object = frame.input.as_object().is_some();
                self.context = if is_object { frame.input.clone() } else { Datum::object::<&str>([]) };
                frame
            }
        };
        Ok(self.proceed(task, frame, Trail::default().ending_by(self.start.deadline))?.map(|(output, _)| output))
    }

    fn begin_slice(&mut self) {
        self.slice = (Instant::now(), self.counters.tasks);
    }

    fn should_give_way(&mut self) -> bool {
        let done = self.counters.tasks - self.slice.1;
        let is_over = done >= SLICE_TASKS || done > 0 && self.slice.0.elapsed() >= SLICE_TIME;
        self.gave_way |= is_over;
        is_over
    }

    /// Whether the run may have come this far before, and been cut off before it had stored anything.
    fn repeats_its_start(&self) -> bool {
        self.start.starts_over && !self.has_checkpoint && !self.unsaved
    }

    /// No `catch` may take this error, or an endless loop could outlive it.
    fn is_exhausted(&self) -> bool {
        self.counters.tasks > limits::TASKS
    }

    /// Begins or continues a task, and records it if it ends.
    fn task(&mut self, task: &'a Task, slot: &mut Option<Box<Frame>>, raw_input: &Datum, trail: Trail) -> Advance {
        let started_at = slot.as_ref().map_or(self.now, |frame| frame.started_at);
        let advance = match self.enter(task, slot, raw_input, trail) {
            Ok(Some(frame)) => self.proceed(task, frame, trail),
            Ok(None) => return Ok(Some((raw_input.clone(), Flow::Skipped))),
            Err(error) => Err(error),
        };
        let Some(mut ending) = advance.transpose() else { return Ok(None) };
        if let Err(error) = &mut ending {
            error.instance.get_or_insert_with(|| task.path.clone());
        }
        let input = slot.take().map_or_else(|| raw_input.clone(), |frame| frame.input);
        self.record(task, started_at, &input, ending.as_ref().map(|(output, _)| output).map_err(|error| &**error));
        ending.map(Some)
    }

    /// The task's frame, or `None` if its `if` skips it.
    fn enter<'f>(
        &mut self,
        task: &'a Task,
        slot: &'f mut Option<Box<Frame>>,
        raw_input: &Datum,
        trail: Trail,
    ) -> Fallible<Option<&'f mut Frame>> {
        if slot.is_none() {
            self.counters.tasks += 1;
            if self.is_exhausted() {
                return Err(
                    Standard::Runtime.error(format_args!("the run went past the limit of {} tasks", limits::TASKS))
                );
            }
            if self.holds(task.condition.as_ref(), raw_input, &opening(task, raw_input, self.now, trail))? {
                *slot = Some(self.begin(task, raw_input, self.now, trail)?.into());
            }
        }
        Ok(slot.as_deref_mut())
    }

    fn begin(&self, task: &Task, raw_input: &Datum, started_at: Time, trail: Trail) -> Fallible<Frame> {
        let scope = opening(task, raw_input, started_at, trail);
        validate(&task.input, "input", raw_input)?;
        let input = self.transform(&task.input, raw_input, &scope)?;
        let scope = Scope { input: &input, ..scope };
        let timeout = task.timeout.as_ref().map(|timeout| self.length(timeout, &scope)).transpose()?;
        let progress = match &task.action {
            Action::Emit(_) | Action::Raise(_) | Action::Set(_) | Action::Switch(_) => Progress::Instant,
            Action::Call(_) => Progress::Call(Calling::new(self.repeats_its_start())),
            Action::Wait(duration) => Progress::Wait(self.now + self.length(duration, &scope)?),
            Action::Do(_) | Action::Function { arguments: None, .. } => Progress::List(Cursor::new(input.clone())),
            Action::Function { arguments: Some(with), .. } => {
                Progress::List(Cursor::new(self.eval(with, &input, &scope)?))
            }
            Action::For { items, .. } => {
                let items = self.eval(items, &input, &scope)?;
                Progress::For(Loop { items, index: 0, admitted: false, cursor: Cursor::new(input.clone()) })
            }
            Action::Fork { branches, .. } => Progress::Fork(branches.iter().map(|_| Branch::Running(None)).collect()),
            Action::Try { catch, .. } => Progress::Try(self.first_trial(catch, &scope)?),
        };
        let deadline = timeout.map(|timeout| started_at + timeout);
        Ok(Frame { started_at, deadline, raw_input: raw_input.clone(), input, progress })
    }

    fn proceed(&mut self, task: &'a Task, frame: &mut Frame, trail: Trail) -> Advance {
        self.time_next_attempt(task, frame, trail)?;
        let trail = trail.ending_by(frame.deadline);
        let scope = Scope { input: &frame.input, ..opening(task, &frame.raw_input, frame.started_at, trail) };
        let advance = match (&task.action, &mut frame.progress) {
            (Action::Set(value), _) => Some((self.eval(value, scope.input, &scope)?, Flow::Continue)),
            (Action::Emit(event), _) => Some((self.emit(event, &scope)?, Flow::Continue)),
            (Action::Raise(error), _) => return Err(self.raise(error, &scope)?.into()),
            (Action::Switch(cases), _) => return self.switch(cases, &scope),
            (Action::Wait(_), Progress::Wait(until)) => {
                self.has_come(*until).then(|| (scope.input.clone(), Flow::Continue))
            }
            (Action::Call(call), Progress::Call(calling)) => self.call(call, calling, &mut frame.deadline, &scope)?,
            (Action::Do(tasks), Progress::List(cursor)) => self.list(tasks, cursor, &trail)?,
            (Action::Function { task, .. }, Progress::List(cursor)) => {
                self.list(std::slice::from_ref(&**task), cursor, &Trail { locals: &[], ..trail })?
            }
            (Action::For { condition, body, .. }, Progress::For(state)) => {
                self.repeat(condition.as_ref(), body, state, &scope)?
            }
            (Action::Fork { branches, compete }, Progress::Fork(states)) => {
                self.fork(branches, *compete, states, &scope)?
            }
            (Action::Try { body, catch }, Progress::Try(trial)) => match self.attempt(body, catch, trial, &scope)? {
                Some((output, Flow::End)) => Some((output, Flow::End)),
                Some((output, _)) => return self.finish(output, trial.then(catch).unwrap_or(task.then), &scope),
                None => None,
            },
            _ => return Err(Standard::Runtime.error("the run's checkpoint does not fit the workflow")),
        };
        match advance {
            // `end` leaves the tasks around it unfinished, but the workflow still shapes its output.
            Some((output, Flow::End)) if trail.parent.is_some() => Ok(Some((output, Flow::End))),
            Some((output, _)) => self.finish(output, task.then, &scope),
            None => {
                let what = if trail.parent.is_some() { "task" } else { "workflow" };
                self.within(frame.deadline, what).map_err(|mut error| {
                    if let Some(detail) = error.detail.as_mut().filter(|_| Awaited::by(Some(frame)).reply) {
                        *detail = format!("{detail}; {CALL_MAY_HAVE_RUN}");
                    }
                    error
                })
            }
        }
    }

    fn has_come(&self, time: Time) -> bool {
        time <= self.horizon
    }

    /// For something that has not ended: carries on waiting, unless its time is up.
    fn within(&self, deadline: Option<Time>, what: &str) -> Advance {
        match deadline.filter(|deadline| self.has_come(*deadline)) {
            Some(deadline) => Err(Standard::Timeout.error(format_args!("the {what} had not ended by {deadline}"))),
            None => Ok(None),
        }
    }

    fn finish(&mut self, raw_output: Datum, then: Flow, scope: &Scope) -> Advance {
        let (task, scope) = (scope.task, Scope { raw_output: Some(&raw_output), ..*scope });
        let output = self.transform(&task.output, &raw_output, &scope)?;
        validate(&task.output, "output", &output)?;
        let context = match &task.export.transform {
            Some(export) => self.eval(export, &output, &Scope { output: Some(&output), ..scope })?,
            None => self.context.clone(),
        };
        validate(&task.export, "context", &context)?;
        self.context = context;
        Ok(Some((output, then)))
    }

    fn record(&mut self, task: &Task, started_at: Time, input: &Datum, ending: Result<&Datum, &WorkflowError>) {
        if self.counters.steps >= limits::STEPS - if ending.is_ok() { limits::STEPS_FOR_FAILURES } else { 0 } {
            return;
        }
        self.counters.steps += 1;
        self.steps.push(Step {
            task: task.path.clone(),
            name: task.name.clone(),
            kind: task.kind.into(),
            started_at,
            ended_at: self.now,
            input: shown(input, self.vault),
            output: ending.ok().map(|output| shown(output, self.vault)),
            error: ending.err().map(|error| shown_error(error, self.vault)),
        });
    }
}

/// What a task sees before its input is transformed.
fn opening<'s>(task: &'s Task, raw_input: &'s Datum, started_at: Time, trail: Trail<'s>) -> Scope<'s> {
    Scope { task, trail, started_at, raw_input, input: raw_input, raw_output: None, output: None }
}

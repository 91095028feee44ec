//! `try`: catching errors, and trying again.

use std::time::Duration;

use downbeat_core::Time;
use downbeat_core::expr::Datum;

use super::scope::{Scope, Trail};
use super::state::{Cursor, Stage, Trial};
use super::{Advance, Machine};
use crate::WorkflowError;
use crate::error::{Fallible, same_kind};
use crate::program::{Backoff, Catch, Flow, Guard, Retry, Task};
use crate::template::bounded;

/// For a policy with neither a delay nor a count, which would otherwise hammer a server that is down.
const DEFAULT_DELAY: Duration = Duration::from_secs(1);

/// A `try`, as the tasks in its body see it.
pub struct Handler<'a> {
    catch: &'a Catch,
    retries: u32,
    scope: &'a Scope<'a>,
}

impl Trial {
    /// Where `catch.then` leads, if the error was caught.
    pub fn then(&self, catch: &Catch) -> Option<Flow> {
        catch.then.filter(|_| matches!(self.stage, Stage::Catching))
    }
}

fn fits(filter: &[(&str, Datum)], error: &Datum) -> bool {
    filter.iter().all(|(member, wanted)| {
        let found = error.get(member);
        found.is_some_and(|found| {
            if *member == "type" { same_kind(&found.to_text(), &wanted.to_text()) } else { found == wanted }
        })
    })
}

impl<'a> Machine<'a> {
    pub(super) fn first_trial(&self, catch: &Catch, scope: &Scope) -> Fallible<Trial> {
        let stage = self.trying(catch, scope)?;
        Ok(Trial { retries: 0, stage, error: Datum::Null, cursor: Cursor::new(scope.input.clone()) })
    }

    fn trying(&self, catch: &Catch, scope: &Scope) -> Fallible<Stage> {
        let within = catch.retry.as_ref().and_then(|retry| retry.each_within.as_ref());
        let within = within.map(|within| self.length(within, scope)).transpose()?;
        Ok(Stage::Trying { deadline: within.map(|within| self.now + within) })
    }

    /// Every try has the same trail, so a call that is retried keeps its idempotency key.
    pub(super) fn attempt(&mut self, body: &'a [Task], catch: &'a Catch, trial: &mut Trial, scope: &Scope) -> Advance {
        loop {
            match trial.stage {
                Stage::Trying { deadline } => {
                    let handler = Handler { catch, retries: trial.retries, scope };
                    let trail = Trail { handler: Some(&handler), ..scope.trail.down(0).ending_by(deadline) };
                    let advance = self.list(body, &mut trial.cursor, &trail);
                    let mut error = match advance
                        .transpose()
                        .map_or_else(|| self.within(deadline, "attempt"), |ending| ending.map(Some))
                    {
                        Err(error) if !self.is_exhausted() => error,
                        other => return other,
                    };
                    error.instance.get_or_insert_with(|| scope.task.path.clone());
                    trial.error = self.error_variable(&error)?;
                    trial.cursor = Cursor::new(scope.input.clone());
                    trial.stage = self.recover(&handler, &trial.error)?.ok_or(error)?;
                }
                Stage::Resting { until } if !self.has_come(until) => return Ok(None),
                Stage::Resting { .. } => {
                    trial.retries += 1;
                    trial.stage = self.trying(catch, scope)?;
                }
                Stage::Catching => {
                    let locals = [scope.trail.locals, std::slice::from_ref(&trial.error)].concat();
                    let tasks = catch.body.as_deref().unwrap_or_default();
                    return self.list(tasks, &mut trial.cursor, &scope.with_locals(&locals).trail.down(1));
                }
            }
        }
    }

    fn error_variable(&self, error: &WorkflowError) -> Fallible<Datum> {
        bounded(self.vault.conceal(&error.to_datum(), &[]))
    }

    /// Whether a `try` would take this error if it were raised now. One whose `when` would fail on it counts too.
    pub(super) fn will_catch(&self, error: &WorkflowError, trail: Trail) -> bool {
        std::iter::successors(trail.handler, |handler| handler.scope.trail.handler).any(|handler| {
            !matches!(self.error_variable(error).and_then(|error| self.recover(handler, &error)), Ok(None))
        })
    }

    /// What follows an error, or `None` if it goes on upwards.
    fn recover(&self, &Handler { catch, retries, scope }: &Handler, error: &Datum) -> Fallible<Option<Stage>> {
        let locals = [scope.trail.locals, std::slice::from_ref(error)].concat();
        let scope = scope.with_locals(&locals);
        if !fits(&catch.filter, error) || !self.admits(&catch.guard, &scope)? {
            return Ok(None);
        }
        let Some(retry) = &catch.retry else { return Ok(Some(Stage::Catching)) };
        let is_handled = catch.body.is_some() || catch.then.is_some();
        let resting = self.next_try(retry, retries, &scope)?.map(|until| Stage::Resting { until });
        Ok(resting.or(is_handled.then_some(Stage::Catching)))
    }

    fn admits(&self, guard: &Guard, scope: &Scope) -> Fallible<bool> {
        let (when, except) = (guard.when.as_ref(), guard.except_when.as_ref());
        Ok(self.holds(when, scope.input, scope)? && !(except.is_some() && self.holds(except, scope.input, scope)?))
    }

    fn next_try(&self, retry: &Retry, retries: u32, scope: &Scope) -> Fallible<Option<Time>> {
        if retry.count.is_some_and(|count| retries >= count) || !self.admits(&retry.guard, scope)? {
            return Ok(None);
        }
        let mut delay = match &retry.delay {
            Some(delay) => self.length(delay, scope)?,
            None if retry.count.is_some() => Duration::ZERO,
            None => DEFAULT_DELAY,
        };
        delay = delay.saturating_mul(match retry.backoff {
            Backoff::Constant => 1,
            Backoff::Linear => retries + 1,
            Backoff::Exponential => 2u32.saturating_pow(retries),
        });
        if let Some([from, to]) = &retry.jitter {
            let (from, to) = (self.length(from, scope)?, self.length(to, scope)?);
            let [high, low, ..] =
                *blake3::keyed_hash(scope.visit(&self.start.run_id).as_bytes(), &retries.to_le_bytes()).as_bytes();
            let share = f64::from(u16::from_be_bytes([high, low])) / f64::from(u16::MAX);
            delay = delay.saturating_add(from + to.saturating_sub(from).mul_f64(share));
        }
        let within = retry.all_within.as_ref().map(|within| self.length(within, scope)).transpose()?;
        Ok(Some(self.now + delay).filter(|next| within.is_none_or(|within| *next <= scope.started_at + within)))
    }
}

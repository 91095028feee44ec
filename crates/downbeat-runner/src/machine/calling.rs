//! `call`: queues a request, takes its result, and makes it again after a passing failure.

use std::time::Duration;

use downbeat_core::Time;
use downbeat_core::schedule::Overlap;
use futures::channel::oneshot;

use super::scope::{Scope, Trail};
use super::state::{Calling, Frame, Progress, Retrying};
use super::{Advance, Machine, opening};
use crate::call::Outgoing;
use crate::error::{Fallible, Passing, Standard};
use crate::program::{Call, Flow, Task};
use crate::secrets::Revealed;
use crate::step::shown_error;
use crate::template::{Template, bounded};
use crate::{WorkflowError, limits};

impl Retrying {
    fn give_up(&self, why: &str) -> Box<WorkflowError> {
        let doubt = if self.unanswered > 0 { "; the call may have run" } else { "" };
        let last = self.error.detail.as_deref().unwrap_or_default();
        let detail = format!("gave up after attempt {}{why}{doubt}: {last}", self.attempts);
        Box::new(WorkflowError { detail: Some(detail), ..self.error.clone() })
    }

    fn out_of_time(&self) -> Box<WorkflowError> {
        self.give_up(&format!(", as no other could start by {}", self.until))
    }
}

impl<'a> Machine<'a> {
    /// With `retry`, the call's own `timeout` starts afresh for each attempt.
    pub(super) fn time_next_attempt(&self, task: &Task, frame: &mut Frame, trail: Trail) -> Fallible<()> {
        if let Progress::Call(Calling { reply: None, retrying: Some(retrying), .. }) = &frame.progress
            && let Some(timeout) = task.timeout.as_ref().filter(|_| frame.deadline.is_none())
            && self.has_come(retrying.next)
        {
            let scope = Scope { input: &frame.input, ..opening(task, &frame.raw_input, frame.started_at, trail) };
            frame.deadline = Some(self.now + self.length(timeout, &scope)?);
        }
        Ok(())
    }

    /// `deadline` is that of the call's own `timeout`.
    pub(super) fn call(
        &mut self,
        call: &'a Call,
        calling: &mut Calling,
        deadline: &mut Option<Time>,
        scope: &Scope,
    ) -> Advance {
        match (&mut calling.reply, &calling.retrying) {
            (Some(receiver), _) => {
                let of_attempt = deadline.filter(|_| self.start.retry.is_explicit);
                let reply = receiver.try_recv().map_err(|error| Standard::Runtime.error(error))?;
                let silence = || Some(Err(self.within(of_attempt, "task").err()?.passing(Some(Passing::Unanswered))));
                let Some(result) = reply.or_else(silence) else { return Ok(None) };
                self.unsaved = true;
                calling.reply = None;
                match result {
                    Ok(output) => return Ok(Some((bounded(output)?, Flow::Continue))),
                    Err(error) => calling.retrying = Some(self.plan_retry(error, calling, scope)?),
                }
                deadline.take_if(|_| of_attempt.is_some());
            }
            (None, Some(retrying)) if !self.has_come(retrying.next) => {}
            (None, Some(retrying)) if self.now > retrying.until => return Err(retrying.out_of_time()),
            (None, _) => self.queue(call, calling, scope)?,
        }
        Ok(None)
    }

    fn queue(&mut self, call: &'a Call, calling: &mut Calling, scope: &Scope) -> Fallible<()> {
        let is_repeat = calling.may_have_been_sent || calling.retrying.is_some();
        // A checkpoint from before the call began, as in a wait, would not show that it may have been sent.
        self.unsaved |= self.has_checkpoint && !is_repeat;
        let context = calling.context.get_or_insert_with(|| self.context.clone());
        let eval = |template: Option<&Template>| {
            template.map_or_else(|| Ok(Revealed::default()), |template| self.eval_for_request(template, context, scope))
        };
        let operation = call.operation.as_ref();
        let (sender, receiver) = oneshot::channel();
        let outgoing = Outgoing {
            call,
            key: scope.key(&self.start.run_id),
            attempt: calling.retrying.as_ref().map_or(1, |retrying| retrying.attempts + 1),
            is_repeat,
            deadline: scope.trail.deadline,
            request: eval(Some(&call.request))?,
            authentication: eval(call.authentication.as_ref())?,
            document_uri: eval(operation.map(|operation| &operation.document_uri))?,
            document_authentication: eval(operation.and_then(|operation| operation.document_authentication.as_ref()))?,
            reply: Some(sender),
        };
        self.calls.push_back(outgoing);
        calling.reply = Some(receiver);
        Ok(())
    }

    /// When to try again, or else the error that the call ends with.
    fn plan_retry(&self, mut error: Box<WorkflowError>, calling: &Calling, scope: &Scope) -> Fallible<Box<Retrying>> {
        let retry = self.start.retry;
        error.instance = Some(scope.task.path.clone());
        // A conflict comes of the runner's own repeat, so it is waited out even without `retry`.
        let passing = error.passing.filter(|passing| retry.is_explicit || *passing == Passing::StillAtWork);
        let Some(passing) = passing.filter(|_| !self.will_catch(&error, scope.trail)) else { return Err(error) };

        let earlier = calling.retrying.as_deref();
        let attempts = earlier.map_or(0, |earlier| earlier.attempts) + 1;
        let unanswered = earlier.map_or(0, |earlier| earlier.unanswered) + u32::from(passing == Passing::Unanswered);
        let max_age =
            if retry.is_explicit || scope.trail.deadline.is_some() { retry.max_age } else { limits::CALL_TIME };
        let until = earlier.map_or(self.now + max_age, |earlier| earlier.until);
        let asked = if let Passing::Failed { retry_after } = passing { retry_after } else { Duration::ZERO };
        let next = (self.back_off)(attempts, &shown_error(&error, self.vault), asked);
        let retrying = Retrying { attempts, unanswered, next, until, error: *error };

        if passing == Passing::Unanswered && self.start.overlap != Overlap::Allow {
            Err(retrying.give_up(", as another might overlap it"))
        } else if unanswered >= downbeat_core::run::MOST_UNANSWERED
            || retry.attempts.is_some_and(|limit| attempts >= limit)
        {
            Err(retrying.give_up(""))
        } else if next > until {
            Err(retrying.out_of_time())
        } else {
            Ok(retrying.into())
        }
    }
}

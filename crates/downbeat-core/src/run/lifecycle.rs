//! Every way in which a run moves on. [`Run::next_step`] says what a due run asks of its target, the target says
//! what happened as a [`Transition`], and [`Run::apply`] moves the run.

use std::time::Duration;

use serde_json::value::RawValue;

use super::{CALL_MAY_HAVE_RUN, Doubt, FailedAttempt, Held, Run, RunState, Unanswered, storable_reason};
use crate::Time;
use crate::schedule::{Policies, Retry, Schedule};

const FIRST_BACKOFF: Duration = Duration::from_millis(500);
const LONGEST_BACKOFF: Duration = Duration::from_secs(60);
const FAILURES_KEPT: usize = 10;
/// How often one start, or one call, may go unanswered. It may have run each time.
pub const MOST_UNANSWERED: u32 = 3;
/// One empty answer proves nothing: the start may still be under way, and PostgreSQL hides rows that are locked.
const FEWEST_LOOKS: u32 = 3;
/// The pause between looks is half of the time since the first, within these bounds.
const LOOK_SOONEST: Duration = Duration::from_millis(700);
const LOOK_LATEST: Duration = Duration::from_secs(30);
/// After a query fails, the pause is a tenth of the time since the run's deadline, within these bounds.
const QUERY_AGAIN_SOONEST: Duration = Duration::from_secs(2);
const QUERY_AGAIN_LATEST: Duration = Duration::from_secs(60);
/// A longer output is not kept.
pub const LONGEST_OUTPUT: usize = 256 << 10;

/// What a due run asks of its target.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NextStep {
    Start,
    /// It has started, or is in doubt.
    Follow,
}

/// What happened to a run at its target.
#[derive(Clone, Debug)]
pub enum Transition {
    /// The target took the start. That ends the run, unless a callback is to.
    Accepted {
        sent_at: Time,
        output: Option<String>,
    },
    /// The built-in runner began it.
    Began {
        at: Time,
    },
    /// Conductor has a workflow for it. The run ends here unless it is followed, or is to be cancelled.
    Created {
        sent_at: Time,
        workflow_id: String,
        is_followed: bool,
        poll_at: Time,
    },
    /// A start failed. `retry` is the least wait before another, or nothing if there is no point in one.
    Failed {
        reason: String,
        retry: Option<Duration>,
        may_have_started: bool,
    },
    /// A start was written, and its wait ran out or was cut off. Until `wait_ends` the target counts as being at work.
    Unanswered {
        reason: String,
        sent_at: Time,
        wait_ends: Time,
        is_searchable: bool,
    },
    /// Conductor does not have a run that is in doubt. A workflow takes `search_lag` at most to show up.
    NotFound {
        asked_at: Time,
        search_lag: Duration,
    },
    /// The target could not be asked about the run.
    QueryFailed {
        asked_at: Time,
        reason: String,
        is_lasting: bool,
    },
    /// It is under way, and needs nothing before `wake`.
    InProgress {
        wake: Time,
        checkpoint: Option<String>,
        reason: Option<String>,
    },
    /// Nothing new is known.
    AskAgain {
        at: Time,
    },
    /// A shutdown cut off its workflow, whose calls may go on until `waits_end`.
    CutOff {
        started_at: Time,
        waits_end: Time,
    },
    /// It was stopped at the target, for a cancel or for its deadline.
    Stopped {
        in_call: bool,
    },
    Ended {
        state: RunState,
        reason: Option<String>,
        output: Option<String>,
    },
}

impl Run {
    /// Gives nothing if the target is not to get the run now, which has then been ended or set waiting.
    /// `is_searchable` says that the target can be asked about a start, and `inherited` that one may have been made.
    pub fn next_step(
        &mut self,
        schedule: &Schedule,
        is_searchable: bool,
        inherited: bool,
        hold_ended: Time,
        now: Time,
    ) -> Option<NextStep> {
        let was_overdue = self.deadline(&schedule.policies) <= now;
        let is_paced = self.is_paced() && self.is_untried();
        if self.is_untried() {
            self.discount_wait(if is_paced { now } else { hold_ended });
        } else if self.state == RunState::Pending || !(is_searchable || schedule.target.ends_by_callback()) {
            // What another system has started goes on during a hold, so its time counts.
            self.discount_hold(hold_ended);
        }
        if is_searchable && inherited {
            self.doubt();
        }
        if was_overdue && !is_paced && now < self.deadline(&schedule.policies) {
            // It was let past its target's limits only to be ended, and now has to queue for them.
            return None;
        }
        let has_started = self.state == RunState::Running;
        if is_searchable && (has_started || self.is_in_doubt()) {
            return Some(NextStep::Follow);
        }
        (!self.withhold(schedule, now)).then_some(if has_started { NextStep::Follow } else { NextStep::Start })
    }

    pub fn apply(&mut self, transition: Transition, schedule: &Schedule, now: Time) {
        let policies = &schedule.policies;
        match transition {
            Transition::Accepted { sent_at, output } => {
                self.start(sent_at);
                if schedule.target.ends_by_callback() {
                    return self.wait_until(Time::MAX, policies);
                }
                self.keep_output(output);
                self.end(RunState::Succeeded, None, now);
            }
            Transition::Began { at } => self.start(at),
            Transition::Created { sent_at, workflow_id, is_followed, poll_at } => {
                self.start(sent_at);
                self.detail_mut().workflow_id = Some(workflow_id);
                match is_followed || self.stop.is_some() {
                    true => self.wait_until(poll_at, policies),
                    false => self.end(RunState::Succeeded, None, now),
                }
            }
            Transition::Failed { reason, retry, may_have_started } => {
                if may_have_started {
                    self.doubt();
                }
                match retry {
                    Some(asked) => self.retry_later(&reason, asked, policies, now),
                    None => self.refuse(&reason, now),
                }
            }
            Transition::Unanswered { reason, sent_at, wait_ends, is_searchable } => {
                if is_searchable {
                    self.doubt();
                }
                self.leave_unanswered(&reason, sent_at, wait_ends, now);
            }
            Transition::NotFound { asked_at, search_lag } => {
                self.note_empty_look(asked_at, search_lag, now);
                if self.deadline(policies) <= asked_at && self.last_try(policies) <= now {
                    self.give_up(policies, now);
                }
            }
            Transition::QueryFailed { asked_at, reason, is_lasting } => {
                let (deadline, last_try) = (self.deadline(policies), self.last_try(policies));
                let is_late = deadline <= asked_at;
                if is_late && last_try <= now {
                    self.give_up(policies, now);
                    let ending = self.reason.take().unwrap_or_default();
                    self.reason =
                        Some(storable_reason(&format!("{ending}; the workflow may still be running: {reason}")));
                } else if is_lasting && self.state == RunState::Pending {
                    self.refuse(&reason, now);
                } else {
                    self.reason = Some(storable_reason(&reason));
                    let wait = (now.since(deadline) / 10).clamp(QUERY_AGAIN_SOONEST, QUERY_AGAIN_LATEST);
                    self.due_at = Some((now + wait).min(if is_late { last_try } else { deadline }));
                }
            }
            Transition::InProgress { wake, checkpoint, reason } => {
                self.detail_mut().checkpoint = checkpoint;
                self.reason = reason.as_deref().map(storable_reason);
                self.wait_until(wake, policies);
            }
            Transition::AskAgain { at } => self.due_at = Some(at),
            Transition::CutOff { started_at, waits_end } => self.wait_out_call(started_at, waits_end, schedule, now),
            Transition::Stopped { in_call } => {
                match self.stop {
                    Some(_) => self.give_up(policies, now),
                    // A timer may fire a moment before the wall clock gets there.
                    None => self.expire(policies, now.max(self.deadline(policies))),
                }
                if in_call {
                    self.note_abandoned_call();
                }
            }
            Transition::Ended { state, reason, output } => {
                self.keep_output(output);
                self.end(state, reason.as_deref(), now);
            }
        }
    }

    /// When it fails for want of a start, or of an ending.
    pub fn deadline(&self, policies: &Policies) -> Time {
        let retry_age = (self.state == RunState::Pending).then_some(policies.retry.max_age);
        retry_age.into_iter().chain(policies.timeout).min().map_or(Time::MAX, |limit| self.released_at() + limit)
    }

    /// Time that Downbeat itself kept it waiting, until `until`, counts against neither `timeout` nor `retry`.
    fn discount_wait(&mut self, until: Time) {
        if self.released_at() < until {
            self.detail_mut().released_at = Some(until);
        }
    }

    /// The same for a run that has been tried, and whose next step a hold put off until `released_at`.
    fn discount_hold(&mut self, released_at: Time) {
        let Some(due) = self.due_at.filter(|&due| due < released_at && self.stop.is_none()) else { return };
        let (length, counted_from) = (released_at.since(due), self.released_at());
        self.due_at = Some(released_at);
        let detail = self.detail_mut();
        detail.released_at = Some(counted_from + length);
        if detail.checkpoint.is_some() {
            detail.held.get_or_insert(Held { from: due, until: released_at }).until = released_at;
        }
    }

    /// What remains of its schedule's `timeout`, if there is one.
    pub fn time_left(&self, policies: &Policies, now: Time) -> Option<Duration> {
        policies.timeout.map(|timeout| (self.released_at() + timeout).since(now))
    }

    /// When its target is last troubled with it. A workflow that Conductor has to terminate is pursued past the
    /// deadline, for as long as a start would be.
    pub fn last_try(&self, policies: &Policies) -> Time {
        let has_to_end = self.stop.is_some() || policies.timeout.is_some();
        let is_pursued = has_to_end && (self.is_in_doubt() || self.workflow_id().is_some());
        let pursuit = if is_pursued { policies.retry.max_age } else { Duration::ZERO };
        self.wait_ends().max(self.deadline(policies) + pursuit)
    }

    pub fn end(&mut self, state: RunState, reason: Option<&str>, now: Time) {
        self.state = state;
        self.reason = reason.map(|reason| match self.unanswered() {
            Some(_) => storable_reason(&format!("{reason}; it may have run")),
            None => storable_reason(reason),
        });
        self.ended_at = Some(now);
        if let Some(detail) = &mut self.detail {
            detail.checkpoint = None;
        }
    }

    /// Ends it at once. A workflow that is neither waiting nor put aside may be in a call.
    pub fn cancel(&mut self, reason: &str, schedule: &Schedule, now: Time) {
        let is_at_work = self.state == RunState::Running && self.due_at.is_some_and(|due| due <= now);
        self.end(RunState::Cancelled, Some(reason), now);
        if is_at_work && !schedule.target.ends_by_callback() {
            self.note_abandoned_call();
        }
    }

    /// For a workflow that has just been ended in a call.
    fn note_abandoned_call(&mut self) {
        self.reason = self.reason.as_ref().map(|reason| storable_reason(&format!("{reason}; {CALL_MAY_HAVE_RUN}")));
    }

    /// Ends a run whose deadline has passed.
    pub fn expire(&mut self, policies: &Policies, now: Time) {
        let mut reason = match policies.timeout.filter(|&timeout| self.released_at() + timeout <= now) {
            Some(timeout) => format!("timed out: no ending within {timeout:?}"),
            None => format!("not started within {:?}", policies.retry.max_age),
        };
        let is_unstarted = self.state == RunState::Pending || self.unanswered().is_some();
        if let Some(last) = self.reason.as_ref().filter(|_| is_unstarted) {
            reason = format!("{reason}; the last attempt: {last}");
        }
        self.end(RunState::Failed, Some(&reason), now);
    }

    /// Ends a run that is to be cancelled, or else is past its deadline.
    fn give_up(&mut self, policies: &Policies, now: Time) {
        match self.stop.clone() {
            Some(reason) => self.end(RunState::Cancelled, Some(&reason), now),
            None => self.expire(policies, now),
        }
    }

    /// The target took the start that was sent at `sent_at`.
    pub fn start(&mut self, sent_at: Time) {
        self.attempts += 1;
        self.state = RunState::Running;
        self.started_at = Some(sent_at);
        self.reason = None;
        self.forget_doubts();
    }

    /// The target's callback says how it ended, perhaps before the start has been answered.
    pub fn complete(&mut self, state: RunState, reason: Option<&str>, now: Time) {
        match self.unanswered() {
            Some(unanswered) => self.started_at = Some(unanswered.sent_at),
            None if self.state == RunState::Pending => self.start(now),
            None => {}
        }
        self.forget_doubts();
        self.end(state, reason, now);
    }

    /// Leaves a started run until `wake`, or until its deadline if that is sooner.
    fn wait_until(&mut self, wake: Time, policies: &Policies) {
        self.due_at = Some(wake.min(self.deadline(policies)));
    }

    fn leave_unanswered(&mut self, reason: &str, sent_at: Time, wait_ends: Time, now: Time) {
        self.note_failure(reason, now);
        let count = self.unanswered().map_or(0, |earlier| earlier.count) + 1;
        self.detail_mut().unanswered = Some(Unanswered { count, sent_at, wait_ends });
        self.due_at = Some(if self.is_in_doubt() { now } else { wait_ends });
    }

    /// A shutdown cut off a call of its workflow, whose wait would have gone on until `wait_ends`. If the call may
    /// be sent again, the workflow keeps half of the time that it has left.
    fn wait_out_call(&mut self, started_at: Time, wait_ends: Time, schedule: &Schedule, now: Time) {
        const CUT_OFF: &str = "a call had no answer before Downbeat shut down";
        self.state = RunState::Running;
        self.started_at.get_or_insert(started_at);
        let left = self.deadline(&schedule.policies).since(now);
        let wait_ends = wait_ends.min(now + if schedule.is_exclusive() { left } else { left / 2 });
        // A workflow's attempt is counted when it begins.
        self.attempts = self.attempts.saturating_sub(1);
        self.leave_unanswered(CUT_OFF, started_at, wait_ends, now);
        self.due_at = Some(wait_ends);
        self.reason = Some(format!("{CUT_OFF}, and has until {wait_ends} to end"));
    }

    /// Call before a workflow goes on. Gives its ending if a call was cut off that is not to be sent again.
    pub fn after_cut_off(&mut self, schedule: &Schedule, retry: Retry) -> Option<Transition> {
        let Unanswered { count, .. } = self.unanswered()?;
        if self.is_silent(schedule) || retry.attempts.is_some_and(|limit| count >= limit) {
            return Some(Transition::Ended { state: RunState::Failed, reason: Some(self.gave_up()), output: None });
        }
        self.attempts += 1;
        self.reason = None;
        self.forget_doubts();
        None
    }

    /// A start failed for good.
    fn refuse(&mut self, reason: &str, now: Time) {
        self.note_failure(reason, now);
        self.end(RunState::Failed, Some(reason), now);
    }

    /// A start failed, and may work later: backs off, at least for as long as the target asked, or gives up.
    /// A run that is in doubt stays open, since its last attempt may yet prove to have worked.
    pub fn retry_later(&mut self, reason: &str, asked: Duration, policies: &Policies, now: Time) {
        self.note_failure(reason, now);
        if !self.is_in_doubt() && !self.has_attempts_left(policies) {
            return self.stop_trying(now);
        }
        let full = FIRST_BACKOFF.saturating_mul(1 << (self.attempts - 1).min(16)).min(LONGEST_BACKOFF);
        // Runs that failed together come back spread over the last quarter of the wait.
        let spread = full / 4 / 1000 * (self.id.salt % 1000) as u32;
        self.wait_until(now + asked.max(full - spread), policies);
    }

    /// Whether a start may be on its way to the target, or at work there without an answer.
    pub fn may_be_starting(&self, now: Time) -> bool {
        self.state == RunState::Pending && (self.due_at.is_some_and(|due| due <= now) || self.wait_ends() > now)
    }

    /// Whether it has yet to start, and is not to be sent any more.
    pub fn is_past_sending(&self, schedule: &Schedule) -> bool {
        self.state == RunState::Pending
            && (self.stop.is_some() || self.is_silent(schedule) || !self.has_attempts_left(&schedule.policies))
    }

    /// Whether it has gone unanswered as often as it may.
    fn is_silent(&self, schedule: &Schedule) -> bool {
        let most_unanswered = if schedule.is_exclusive() { 1 } else { MOST_UNANSWERED };
        self.unanswered().is_some_and(|unanswered| unanswered.count >= most_unanswered)
    }

    /// Ends a due run, or sets it waiting, if its target is not to get it now. Returns whether it did.
    fn withhold(&mut self, schedule: &Schedule, now: Time) -> bool {
        let policies = &schedule.policies;
        if self.wait_ends() > now {
            self.due_at = Some(self.wait_ends());
        } else if self.stop.is_some() || self.deadline(policies) <= now {
            self.give_up(policies, now);
        } else if !self.is_past_sending(schedule) {
            return false;
        } else if let Some(unanswered) = self.unanswered().filter(|_| schedule.target.ends_by_callback()) {
            self.state = RunState::Running;
            self.started_at = Some(unanswered.sent_at);
            self.wait_until(Time::MAX, policies);
        } else {
            self.stop_trying(now);
        }
        true
    }

    /// Brings the outcome of an attempt into line with a cancel that came while the attempt was out.
    pub fn meet_stop(&mut self, stop: String, now: Time) {
        match self.state {
            // Downbeat would not have followed this workflow, but now has to terminate it.
            RunState::Succeeded if self.workflow_id().is_some() => {
                self.state = RunState::Running;
                self.ended_at = None;
            }
            RunState::Succeeded => {
                self.end(RunState::Cancelled, Some(&format!("{stop}; the target had already taken it")), now)
            }
            _ => {}
        }
        self.due_at = Some(now);
        self.stop = Some(stop);
    }

    /// An attempt may have reached Conductor, which must be searched before another is made.
    pub fn doubt(&mut self) {
        self.detail_mut().doubt = Doubt::Unsearched;
    }

    /// The doubt is over once a workflow would have shown up.
    fn note_empty_look(&mut self, asked_at: Time, search_lag: Duration, now: Time) {
        let (wait_ends, detail) = (self.wait_ends(), self.detail_mut());
        let (looks, first_at) = match detail.doubt {
            Doubt::NotFound { looks, first_at } => (looks + 1, first_at.unwrap_or(asked_at)),
            Doubt::None | Doubt::Unsearched => (1, asked_at),
        };
        let enough_at = wait_ends.max(first_at + search_lag);
        let pause = (now.since(first_at) / 2).min(enough_at.since(now)).clamp(LOOK_SOONEST, LOOK_LATEST);
        let (doubt, due_at) = match looks < FEWEST_LOOKS || asked_at < enough_at {
            true => (Doubt::NotFound { looks, first_at: Some(first_at) }, Some(now + pause)),
            false => (Doubt::None, Some(now)),
        };
        detail.doubt = doubt;
        self.due_at = due_at;
    }

    fn keep_output(&mut self, json: Option<String>) {
        let output = json.filter(|json| json.len() <= LONGEST_OUTPUT).and_then(|json| RawValue::from_string(json).ok());
        if output.is_some() {
            self.detail_mut().output = output;
        }
    }

    fn wait_ends(&self) -> Time {
        self.unanswered().map_or(Time::MIN, |unanswered| unanswered.wait_ends)
    }

    fn has_attempts_left(&self, policies: &Policies) -> bool {
        policies.retry.attempts.is_none_or(|limit| self.attempts < limit)
    }

    fn gave_up(&self) -> String {
        let last = self.detail().and_then(|detail| detail.failures.last()).map_or("", |last| &last.reason);
        format!("gave up after attempt {}: {last}", self.attempts)
    }

    fn stop_trying(&mut self, now: Time) {
        self.end(RunState::Failed, Some(&self.gave_up()), now);
    }

    fn forget_doubts(&mut self) {
        if let Some(detail) = &mut self.detail {
            detail.doubt = Doubt::None;
            detail.unanswered = None;
        }
    }

    fn note_failure(&mut self, reason: &str, at: Time) {
        self.attempts += 1;
        let failure = FailedAttempt { attempt: self.attempts, at, reason: storable_reason(reason) };
        self.reason = Some(failure.reason.clone());
        let failures = &mut self.detail_mut().failures;
        failures.drain(..failures.len().saturating_sub(FAILURES_KEPT - 1));
        failures.push(failure);
    }
}

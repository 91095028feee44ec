//! Every way in which a run moves on.

use std::time::Duration;

use super::{CALL_MAY_HAVE_RUN, FailedAttempt, Held, Run, RunState, Unanswered, storable_reason};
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

impl Run {
    /// When it fails for want of a start, or of an ending.
    pub fn deadline(&self, policies: &Policies) -> Time {
        let retry_age = (self.state == RunState::Pending).then_some(policies.retry.max_age);
        retry_age.into_iter().chain(policies.timeout).min().map_or(Time::MAX, |limit| self.released_at() + limit)
    }

    /// Time that Downbeat itself kept it waiting, until `until`, counts against neither `timeout` nor `retry`.
    pub fn discount_wait(&mut self, until: Time) {
        if self.is_untried() && self.released_at() < until {
            self.detail_mut().released_at = Some(until);
        }
    }

    /// The same for a run that has been tried, and whose next step a hold put off until `released_at`.
    pub fn discount_hold(&mut self, released_at: Time) {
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
    pub fn note_abandoned_call(&mut self) {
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
    pub fn give_up(&mut self, policies: &Policies, now: Time) {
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
    pub fn wait_until(&mut self, wake: Time, policies: &Policies) {
        self.due_at = Some(wake.min(self.deadline(policies)));
    }

    /// A shutdown cut off a call of its workflow, whose wait would have gone on until `wait_ends`. If the call may
    /// be sent again, the workflow keeps half of the time that it has left.
    pub fn wait_out_call(&mut self, started_at: Time, wait_ends: Time, schedule: &Schedule, now: Time) {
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

    /// Fails a workflow whose call was cut off, unless the call may be sent again. Returns whether the workflow goes on.
    pub fn go_on_after_cut_off(&mut self, schedule: &Schedule, retry: Retry, now: Time) -> bool {
        let Some(Unanswered { count, .. }) = self.unanswered() else { return true };
        if self.is_silent(schedule) || retry.attempts.is_some_and(|limit| count >= limit) {
            self.stop_trying(now);
            return false;
        }
        self.attempts += 1;
        self.reason = None;
        self.forget_doubts();
        true
    }

    /// A start failed for good.
    pub fn refuse(&mut self, reason: &str, now: Time) {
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

    /// A start was written at `sent_at`, and its wait ran out or was cut off. Until `wait_ends` the target counts as
    /// being at work on it.
    pub fn leave_unanswered(&mut self, reason: &str, sent_at: Time, wait_ends: Time, now: Time) {
        self.note_failure(reason, now);
        let count = self.unanswered().map_or(0, |earlier| earlier.count) + 1;
        self.detail_mut().unanswered = Some(Unanswered { count, sent_at, wait_ends });
        self.due_at = Some(if self.is_in_doubt() { now } else { wait_ends });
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

    /// Ends a due run, or sets it waiting, if its target is not to get it now. Returns whether it did.
    pub fn withhold(&mut self, schedule: &Schedule, now: Time) -> bool {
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
        let detail = self.detail_mut();
        detail.in_doubt = true;
        detail.empty_looks = None;
        detail.first_look_at = None;
    }

    /// Conductor was asked for it at `asked_at`, and did not have it. The doubt is over once a workflow would have
    /// shown up, which takes `search_lag` at most.
    pub fn note_empty_look(&mut self, asked_at: Time, search_lag: Duration, now: Time) {
        let (wait_ends, detail) = (self.wait_ends(), self.detail_mut());
        let (looks, first) = (detail.empty_looks.unwrap_or(0) + 1, detail.first_look_at.unwrap_or(asked_at));
        let enough_at = wait_ends.max(first + search_lag);
        detail.in_doubt = looks < FEWEST_LOOKS || asked_at < enough_at;
        detail.empty_looks = detail.in_doubt.then_some(looks);
        detail.first_look_at = detail.in_doubt.then_some(first);
        let pause = (now.since(first) / 2).min(enough_at.since(now)).clamp(LOOK_SOONEST, LOOK_LATEST);
        self.due_at = Some(if self.is_in_doubt() { now + pause } else { now });
    }

    /// Whether it has gone unanswered as often as it may.
    fn is_silent(&self, schedule: &Schedule) -> bool {
        let most_unanswered = if schedule.is_exclusive() { 1 } else { MOST_UNANSWERED };
        self.unanswered().is_some_and(|unanswered| unanswered.count >= most_unanswered)
    }

    fn wait_ends(&self) -> Time {
        self.unanswered().map_or(Time::MIN, |unanswered| unanswered.wait_ends)
    }

    fn has_attempts_left(&self, policies: &Policies) -> bool {
        policies.retry.attempts.is_none_or(|limit| self.attempts < limit)
    }

    fn stop_trying(&mut self, now: Time) {
        let last = self.detail().and_then(|detail| detail.failures.last()).map_or("", |last| &last.reason);
        let reason = format!("gave up after attempt {}: {last}", self.attempts);
        self.end(RunState::Failed, Some(&reason), now);
    }

    fn forget_doubts(&mut self) {
        if let Some(detail) = &mut self.detail {
            detail.in_doubt = false;
            detail.empty_looks = None;
            detail.first_look_at = None;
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

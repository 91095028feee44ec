//! How an operator steers schedules: pausing, running, backfilling, tagging, holding and replaying events.
//! `actor` names the operator in the audit log.

use std::time::Duration;

use downbeat_core::event::Event;
use downbeat_core::firing::Decider;
use downbeat_core::key::{ScheduleKey, Shard};
use downbeat_core::run::Cause;
use downbeat_core::run_id::RunId;
use downbeat_core::state::Replay;
use downbeat_core::{Invalid, Time};
use downbeat_store::tables::runs::history;
use downbeat_store::tables::{names, schedules, sessions, set_aside, settings};
use downbeat_store::{AsideKind, Refusal, Result, Tag};
use rustc_hash::FxHashMap;

use crate::inbox::{Forwarded, Past};
use crate::kept;
use crate::scheduler::Scheduler;
use crate::transaction::Transaction;

const MOST_TAGS: usize = 100;
/// Beyond this, the oldest sessions all end early, so that none which was signed out comes back.
const MOST_REVOKED_SESSIONS: usize = 1000;

impl Scheduler {
    /// Pauses or resumes each schedule. Doing so twice is no error.
    pub fn set_paused(
        &mut self,
        actor: &str,
        wanted: &[String],
        paused: bool,
        reason: Option<&str>,
    ) -> Result<Vec<Result<(), Refusal>>, Refusal> {
        self.change(|tx| {
            let keys = FxHashMap::from_iter(names::keys(tx.sql(), wanted.iter().map(String::as_str))?);
            tx.lock_schedules(keys.values().copied())?;
            let mut results = Vec::new();
            for name in wanted {
                let Some(&key) = keys.get(name).filter(|&&key| tx.schedule(key).is_some()) else {
                    results.push(Err(Refusal::no_schedule(name)));
                    continue;
                };
                set_paused(tx, key, paused, reason)?;
                tx.audit(actor, if paused { "pause" } else { "resume" }, name, reason.map(str::to_owned));
                results.push(Ok(()));
            }
            Ok(results)
        })
    }

    /// `discard` drops the starts and the `at` that the schedule has kept. With `last_slot`, another scheduler ran it
    /// until then, and every later slot runs here, once.
    pub fn resume(&mut self, actor: &str, name: &str, last_slot: Option<Time>, discard: bool) -> Result<(), Refusal> {
        self.change(|tx| {
            let (key, now) = (tx.lock_named(name)?, tx.now());
            if discard {
                tx.decide(key, |decider| decider.discard_one_off())?;
                let discarded = kept::discard(tx, key)?;
                tx.audit(actor, "discard", name, Some(format!("kept starts: {discarded}")));
            }
            let Some(last_slot) = last_slot else {
                tx.audit(actor, "resume", name, None);
                return Ok(set_paused(tx, key, false, None)?);
            };
            if !tx.locked(key).state.paused {
                return Err(Refusal::Conflict(format!("{name:?} is not paused, so it has already taken over")));
            }
            tx.decide(key, |decider| {
                decider.resume();
                decider.state.cursor = decider.state.cursor.max(last_slot);
            })?;
            if last_slot < now {
                backfill(tx, key, last_slot + Duration::from_millis(1), now, false)?;
            }
            tx.audit(actor, "resume", name, Some(format!("carrying on after {last_slot}")));
            Ok(())
        })
    }

    /// Starts a run now, paused or not. It obeys the overlap rule, so it may come back queued or skipped.
    pub fn run_now(&mut self, actor: &str, name: &str) -> Result<RunId, Refusal> {
        self.change(|tx| {
            let key = tx.lock_named(name)?;
            tx.audit(actor, "run", name, None);
            start_by_hand(tx, key, |decider| {
                let run = decider.new_run(Cause::Manual, decider.world.now);
                let id = run.id;
                decider.admit(run, decider.world.now);
                Ok(id)
            })
        })
    }

    /// Runs the slots from `from` to `to`, inclusive; those that already ran only with `rerun`.
    pub fn backfill(&mut self, actor: &str, name: &str, from: Time, to: Time, rerun: bool) -> Result<Replay, Refusal> {
        self.change(|tx| {
            let key = tx.lock_named(name)?;
            tx.audit(
                actor,
                "backfill",
                name,
                Some(format!("{from} to {to}{}", if rerun { ", with rerun" } else { "" })),
            );
            backfill(tx, key, from, to, rerun)
        })
    }

    /// Stops a backfill or a catch-up.
    pub fn cancel_replay(&mut self, actor: &str, name: &str, id: RunId) -> Result<(), Refusal> {
        self.change(|tx| {
            let key = tx.lock_named(name)?;
            tx.audit(actor, "cancel backfill", name, Some(id.to_string()));
            match tx.decide(key, |decider| decider.cancel_replay(id))? {
                true => Ok(()),
                false => Err(Refusal::NotFound(format!("{name:?} has no backfill {id} under way"))),
            }
        })
    }

    /// Holds every start on every node, or lets them go again. The time between counts as downtime.
    pub fn set_hold(&mut self, actor: &str, hold: bool) -> Result<(), Refusal> {
        self.change(|tx| {
            tx.audit(actor, if hold { "hold" } else { "release" }, "", None);
            let released_at = (!hold && tx.node().is_on_hold()).then(|| tx.now());
            Ok(settings::set_hold(tx.sql(), hold, released_at)?)
        })?;
        Ok(self.poll().map(drop)?)
    }

    /// Adds tags, or removes them. They stand beside the definition, so this makes no revision.
    pub fn tag(&mut self, actor: &str, name: &str, given: &[Tag], add: bool) -> Result<(), Refusal> {
        self.change(|tx| {
            tx.lock_named(name)?;
            let mut tags = names::tags(tx.sql(), name)?;
            for tag in given {
                tags.retain(|other| (&other.key, &other.value) != (&tag.key, &tag.value));
                tags.extend(add.then(|| tag.clone()));
                if tags.len() > MOST_TAGS {
                    return Err(Invalid::new(format!("a schedule can have {MOST_TAGS} tags at most"))
                        .about(name)
                        .into());
                }
            }
            let json = names::set_tags(tx.sql(), name, &tags)?;
            tx.audit(actor, "tag", name, json);
            Ok(())
        })
    }

    /// Takes a set-aside event in again, once: as it was, or as `corrected`.
    pub fn replay_event(&mut self, actor: &str, id: i64, corrected: Option<&Event>) -> Result<(), Refusal> {
        self.change(|tx| {
            let (found, now) = (set_aside::lock(tx.sql(), id)?, tx.now());
            let record = found.ok_or_else(|| Refusal::NotFound(format!("there is no set-aside event {id}")))?;
            if let Some(at) = record.replayed_at {
                return Err(Refusal::Conflict(format!("the event was already replayed at {at}")));
            }
            if record.kind == AsideKind::Noted {
                return Err(Refusal::Conflict("the event matched, so replaying it would double it".into()));
            }
            let stored = Event::from_json(&record.body);
            let event = corrected.or(stored.as_ref().ok()).ok_or_else(|| {
                let why = stored.as_ref().err().map(Invalid::to_string).unwrap_or_default();
                Refusal::Conflict(format!("it is still unreadable ({why}); send a corrected event with the request"))
            })?;
            set_aside::mark_replayed(tx.sql(), id, now)?;
            let name = record.schedule_name.as_deref().unwrap_or_default();
            tx.audit(actor, "replay event", name, Some(event.id().to_owned()));
            // Other schedules had the event the first time.
            let Some(key) = record.schedule else {
                tx.inbox_of(Shard::of(event.id().as_bytes())).events.push(event.json().to_owned());
                return Ok(());
            };
            if tx.subscriptions().get(key).is_none() {
                return Err(Refusal::Conflict("its schedule is gone, or no longer starts on events".into()));
            }
            // A correction is another event, which the schedule has not accepted before.
            let is_same = stored.as_ref().is_ok_and(|stored| stored.fingerprint() == event.fingerprint());
            let past = Past { accepted_at: record.accepted_at.filter(|_| is_same), replayed: true, arrived_at: None };
            tx.inbox_of(key.shard()).matches.push(Forwarded::new(key, event.json(), None, past));
            Ok(())
        })
    }

    /// Signs a console session out. `id` is positive.
    pub fn revoke_session(&mut self, id: i64, expires_at: Time) -> Result<(), Refusal> {
        self.change(|tx| {
            sessions::revoke(tx.sql(), id, expires_at)?;
            let mut expiries = sessions::expiries(tx.sql())?.into_iter().enumerate();
            match expiries.find(|&(index, expiry)| index >= MOST_REVOKED_SESSIONS || expiry < tx.now()) {
                Some((_, through)) => Ok(sessions::revoke_through(tx.sql(), through)?),
                None => Ok(()),
            }
        })
    }
}

pub fn set_paused(tx: &mut Transaction, key: ScheduleKey, paused: bool, reason: Option<&str>) -> Result<()> {
    tx.decide(key, |decider| if paused { decider.pause(reason) } else { decider.resume() })
}

/// Lets `start` record a run that an operator asked for, after the slots that are due before it.
pub fn start_by_hand(
    tx: &mut Transaction,
    key: ScheduleKey,
    start: impl FnOnce(&mut Decider) -> Result<RunId, Refusal>,
) -> Result<RunId, Refusal> {
    tx.decide(key, |decider| {
        if decider.world.backlog_full {
            return Err(Refusal::Full(decider.revision.schedule.name.to_string()));
        }
        decider.settle();
        start(decider)
    })?
}

fn backfill(tx: &mut Transaction, key: ScheduleKey, from: Time, to: Time, rerun: bool) -> Result<Replay, Refusal> {
    tx.decide(key, |decider| decider.settle_fully())?;
    let mut ran = Vec::new();
    if !rerun {
        if let Some((first, last)) = schedules::pruned_span(tx.sql(), key, from, to)? {
            return Err(Refusal::Conflict(format!(
                "history from {first} to {last} has been pruned, so it is not known which of those slots ran; \
                 start after it, or ask for a rerun to run them all"
            )));
        }
        tx.insert_runs()?;
        ran = history::slots_that_ran(tx.sql(), key, from, to)?;
    }
    Ok(tx.decide(key, |decider| decider.backfill(from, to, ran))??)
}

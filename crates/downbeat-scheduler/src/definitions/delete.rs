//! Deleting schedules, by name or because they have left their set.

use std::time::{Duration, Instant};

use downbeat_core::definition::Parsed;
use downbeat_core::key::ScheduleKey;
use downbeat_core::run::SCHEDULE_DELETED;
use downbeat_store::tables::{
    ROWS_PER_PAGE, calendars, jobs, kept as kept_table, names, one_offs, runs, schedules, settings,
};
use downbeat_store::{Refusal, Result, Sql};
use rustc_hash::FxHashSet;

use super::one_offs::to_remember;
use super::{Change, ChangeKind};
use crate::job::Job;
use crate::scheduler::Scheduler;
use crate::transaction::Transaction;
use crate::{kept, retention};

/// Each schedule takes a round trip, so one transaction stops going on to the next after this.
const TIME_TO_CANCEL: Duration = Duration::from_millis(30);

/// A schedule's name and key.
pub type Member = (String, ScheduleKey);

impl Scheduler {
    /// Returns the id of the job that cancels its pending runs, if there are too many to cancel at once.
    pub fn delete(&mut self, actor: &str, name: &str) -> Result<Option<i64>, Refusal> {
        self.change(|tx| {
            settings::take_serials(tx.sql(), 0)?;
            let key = names::key_of(tx.sql(), name)?.ok_or_else(|| Refusal::no_schedule(name))?;
            jobs::add_overrides(tx.sql(), [name].into_iter())?;
            Ok(delete(tx, actor, &[(name.to_owned(), key)])?)
        })
    }
}

/// The schedules and calendars of a set that are not in `parsed`, in order of name.
pub fn left_out(sql: &mut Sql, set: &str, parsed: &Parsed) -> Result<(Vec<Member>, Vec<String>)> {
    let (mut schedules, mut calendars) = (names::in_set(sql, set, u32::MAX as usize)?, calendars::in_set(sql, set)?);
    let kept: FxHashSet<&str> = parsed.definitions.iter().map(|definition| &*definition.schedule.name).collect();
    schedules.retain(|(name, _)| !kept.contains(&**name));
    schedules.sort_unstable();
    let kept: FxHashSet<&String> = parsed.calendars.iter().map(|calendar| &calendar.name).collect();
    calendars.retain(|name| !kept.contains(name));
    Ok((schedules, calendars))
}

pub fn prune(tx: &mut Transaction, actor: &str, members: &[Member]) -> Result<Vec<Change>> {
    delete(tx, actor, members)?;
    Ok(members.iter().map(|(name, _)| Change::new(name, ChangeKind::Deleted)).collect())
}

/// Their history stays until it is pruned, and the correlator drops their waiting events.
fn delete(tx: &mut Transaction, actor: &str, members: &[Member]) -> Result<Option<i64>> {
    let keys: Vec<_> = members.iter().map(|&(_, key)| key).collect();
    tx.lock_schedules(keys.iter().copied())?;
    let mut past = Vec::new();
    for (name, key) in members {
        if tx.schedule(*key).is_some() {
            tx.decide(*key, |decider| {
                decider.pause(None);
                while let Some(id) = decider.state.details.replays.first().map(|replay| replay.id) {
                    decider.cancel_replay(id);
                }
            })?;
            past.extend(to_remember(tx, *key));
        }
        tx.audit(actor, "delete", name, None);
    }
    one_offs::insert(tx.sql(), past)?;
    for (index, schedule) in kept_table::schedules_with_any(tx.sql(), &keys)?.into_iter().enumerate() {
        let all = Job::DeleteKept { schedule, before: i64::MAX };
        if let Some(rest) = if index == 0 { kept::delete_page(tx, schedule, i64::MAX)? } else { Some(all) } {
            tx.add_job(schedule.shard(), &rest)?;
        }
    }
    let names = || members.iter().map(|(name, _)| &**name);
    names::remember_served(tx.sql(), names())?;
    let (revisions, listening) = (schedules::delete(tx.sql(), &keys)?, names::delete(tx.sql(), names())?);
    calendars::delete_exclusions(tx.sql(), names())?;
    retention::retire(tx, &revisions)?;
    tx.remove_schedules(&keys, &listening);

    tx.insert_runs()?;
    let with_runs = runs::schedules_with_any(tx.sql(), &keys)?;
    cancel_pending(tx, with_runs, 0)?.map(|rest| tx.add_job(keys[0].shard(), &rest)).transpose()
}

/// One step of [`Job::CancelPending`]. Returns what is left of it.
pub fn cancel_pending(tx: &mut Transaction, mut schedules: Vec<ScheduleKey>, mut after: i64) -> Result<Option<Job>> {
    let (began, mut numbers) = (Instant::now(), Vec::new());
    while let Some(&schedule) = schedules.last() {
        let (page, last) = runs::pending_page(tx.sql(), schedule, after)?;
        numbers.extend(page);
        after = last.unwrap_or_default();
        schedules.pop_if(|_| last.is_none());
        if last.is_some() || numbers.len() >= ROWS_PER_PAGE / 2 || began.elapsed() >= TIME_TO_CANCEL {
            break;
        }
    }
    let mut pending = runs::lock(tx.sql(), numbers)?;
    pending.retain(|run| run.awaits_attempt(tx.now()));
    crate::runs::cancel(tx, pending, |_| SCHEDULE_DELETED.into())?;
    Ok((!schedules.is_empty()).then_some(Job::CancelPending { schedules, after }))
}

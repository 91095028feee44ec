//! Starts that events complete while their schedule is paused: keeping them, and starting or discarding them later.
//! They become runs only then, so they get the definition that is current then.

use std::sync::Arc;

use downbeat_core::Time;
use downbeat_core::event::Event;
use downbeat_core::firing::{Decider, MAY_HAVE_RUN};
use downbeat_core::key::ScheduleKey;
use downbeat_core::on::EventTrigger;
use downbeat_core::own_event;
use downbeat_core::run::{Cause, Run};
use downbeat_core::schedule::Revision;
use downbeat_core::state::Kept;
use downbeat_store::tables::journal::{Entry, Identity};
use downbeat_store::tables::kept::{self, KeptStart};
use downbeat_store::{AsideKind, CurrentSchedule, Fate, Result, SetAside};
use serde_json::value::RawValue;

use crate::job::Job;
use crate::transaction::Transaction;

/// One transaction reads a schedule's queue this often at most. It needs more than once only to set starts aside.
const MOST_READS: usize = 20;

/// The run for events that were complete at `at`. Each is in structured mode.
pub fn event_run(decider: &mut Decider, trigger: &EventTrigger, at: Time, events: &[&str]) -> Run {
    let input = if decider.revision.schedule.target.forwards() { json_array(events) } else { trigger.input(events) };
    let mut run = decider.new_run(Cause::Event, at);
    run.events = Some(input.into());
    for json in events.iter().filter(|json| own_event::may_pass_on(json)) {
        Event::from_json(json.as_bytes()).into_iter().for_each(|event| own_event::inherit(&mut run, &event));
    }
    run
}

pub fn json_array(items: &[&str]) -> String {
    format!("[{}]", items.join(","))
}

/// The queue of a schedule that is locked. A state that was damaged has forgotten it, so the rows are asked.
fn queue<'t>(tx: &'t mut Transaction, key: ScheduleKey) -> Result<&'t mut Kept> {
    if tx.kept_mut(key).is_unused() {
        *tx.kept_mut(key) = kept::count(tx.sql(), key)?;
    }
    Ok(tx.kept_mut(key))
}

/// The position for a start of `events` events. Nothing if the queue would then hold more than `most`.
pub fn reserve(tx: &mut Transaction, key: ScheduleKey, events: usize, most: usize) -> Result<Option<i64>> {
    let queue = queue(tx, key)?;
    Ok((queue.events + events <= most).then(|| {
        queue.events += events;
        queue.next += 1;
        queue.next - 1
    }))
}

/// Returns how many starts there were.
pub fn discard(tx: &mut Transaction, key: ScheduleKey) -> Result<u64> {
    let queue = queue(tx, key)?;
    let (starts, next) = (queue.starts(), queue.next);
    (queue.first, queue.events) = (next, 0);
    if let Some(rest) = delete_page(tx, key, next)? {
        tx.add_job(key.shard(), &rest)?;
    }
    Ok(starts)
}

/// Deletes starts below the position `before`, which nothing counts on any more. Returns what is left to do.
pub fn delete_page(tx: &mut Transaction, schedule: ScheduleKey, before: i64) -> Result<Option<Job>> {
    let (deleted, has_more) = kept::delete_page(tx.sql(), schedule, before)?;
    for entry in deleted.iter().flat_map(|entries| Entry::all_in(entries)) {
        tx.note_event(schedule.shard(), Entry { fate: Fate::Discarded, ..entry });
    }
    Ok(has_more.then_some(Job::DeleteKept { schedule, before }))
}

/// Makes runs from the queues of the locked schedules, as far as each has room.
pub fn release(tx: &mut Transaction) -> Result<()> {
    let may_have_room = |&(CurrentSchedule { revision, state }, was_resumed): &(&CurrentSchedule, bool)| {
        state.room_for_kept(&revision.schedule) > 0 || (was_resumed && revision.schedule.on.is_some())
    };
    let keys: Vec<_> =
        tx.locked_schedules().filter(may_have_room).map(|(it, resumed)| (it.revision.key, resumed)).collect();
    for (key, was_resumed) in keys {
        let queue = queue(tx, key)?.clone();
        if was_resumed && let starts @ 1.. = kept::count_before_restore(tx.sql(), key, &queue)? {
            let schedule = &*tx.locked(key).revision.schedule.name;
            tracing::warn!(schedule, starts, "kept starts are set aside, since they {MAY_HAVE_RUN}");
        }
        release_of(tx, key)?;
    }
    Ok(())
}

fn release_of(tx: &mut Transaction, key: ScheduleKey) -> Result<()> {
    for _ in 0..MOST_READS {
        let CurrentSchedule { revision, state } = tx.locked(key);
        let (revision, room) = (revision.clone(), state.room_for_kept(&revision.schedule));
        if room == 0 {
            return Ok(());
        }
        let Kept { first, next, .. } = state.details.kept;
        let positions = first..next.min(first + room as i64);
        let starts = kept::take(tx.sql(), key, positions.clone())?;
        let queue = tx.kept_mut(key);
        queue.first = positions.end;
        queue.events = queue.events.saturating_sub(starts.iter().map(|it| it.entries.len() / Entry::SIZE).sum());
        starts.into_iter().try_for_each(|start| start_one(tx, &revision, start))?;
    }
    tx.add_job(key.shard(), &Job::Release(key)).map(drop)
}

fn start_one(tx: &mut Transaction, revision: &Arc<Revision>, start: KeptStart) -> Result<()> {
    let events: Vec<&str> = match serde_json::from_slice::<Vec<&RawValue>>(&start.events) {
        Ok(events) => events.into_iter().map(RawValue::get).collect(),
        Err(error) => {
            tx.set_aside(SetAside::unreadable("a kept start", &error.to_string(), start.events));
            return Ok(());
        }
    };
    let schedule = &revision.schedule;
    let trigger = schedule.on.as_deref().filter(|_| events.len() == 1 || !schedule.target.forwards());
    let Some(trigger) = trigger.filter(|_| start.at >= tx.node().controls().restored_at) else {
        let reason = match trigger {
            Some(_) => format!("it {MAY_HAVE_RUN}"),
            None => "it was kept during a pause, and the schedule can no longer start on it".into(),
        };
        let identities = Entry::all_in(&start.entries).map(|entry| entry.identity);
        for (json, identity) in events.iter().zip(identities.chain(std::iter::repeat(Identity::default()))) {
            let record = SetAside::event(AsideKind::Refused, identity, json, Some(revision), &reason);
            tx.set_aside(SetAside { accepted_at: Some(tx.now()), ..record });
        }
        return Ok(());
    };
    let reference = tx.decide(revision.key, |decider| {
        let run = event_run(decider, trigger, start.at, &events);
        let number = run.id.number;
        decider.admit_kept(run);
        number
    })?;
    for entry in Entry::all_in(&start.entries) {
        tx.note_event(revision.key.shard(), Entry { fate: Fate::Started, reference, ..entry });
    }
    Ok(())
}

//! Starts that events complete while their schedule is paused: keeping them, and starting or discarding them later.
//! They become runs only then, so they get the definition that is current then.

use std::sync::Arc;

use downbeat_core::event::Event;
use downbeat_core::firing::MAY_HAVE_RUN;
use downbeat_core::key::ScheduleKey;
use downbeat_core::schedule::Revision;
use downbeat_core::state::Kept;
use serde_json::value::RawValue;

use super::events::event_run;
use super::work::Work;
use crate::error::Result;
use crate::tables::journal::{Entry, Fate};
use crate::tables::kept::{self, KeptStart};
use crate::tables::schedules::Standing;
use crate::tables::set_aside::{AsideKind, SetAside};

/// One transaction deletes so many of a schedule's starts, or sets so many aside, and leaves the rest to the next.
const MOST_DELETED: usize = 2000;
const MOST_SET_ASIDE: usize = 100;

impl Work<'_> {
    /// The queue of a schedule that is open. A state that was damaged has forgotten it, so the rows are asked.
    fn kept_queue(&mut self, key: ScheduleKey) -> Result<&mut Kept> {
        let queue = &mut self.accounts.get_mut(&key).expect("the caller has opened it").standing.state.extra.kept;
        if queue.is_unused() {
            *queue = kept::count(self.sql, key)?;
        }
        Ok(queue)
    }

    /// The position for a start of `events` events. Nothing if the queue would then hold more than `most`.
    pub fn reserve_kept(&mut self, key: ScheduleKey, events: usize, most: usize) -> Result<Option<i64>> {
        let queue = self.kept_queue(key)?;
        Ok((queue.events + events <= most).then(|| {
            queue.events += events;
            queue.next += 1;
            queue.next - 1
        }))
    }

    /// Returns how many starts there were.
    pub fn discard_kept(&mut self, key: ScheduleKey) -> Result<u64> {
        let queue = self.kept_queue(key)?;
        let (starts, next) = (queue.starts(), queue.next);
        (queue.first, queue.events) = (next, 0);
        self.delete_kept(key, next)?;
        Ok(starts)
    }

    /// Deletes starts below the position `before`, which nothing counts on any more.
    pub fn delete_kept(&mut self, key: ScheduleKey, before: i64) -> Result<()> {
        let deleted = kept::delete(self.sql, key, before, MOST_DELETED)?;
        for entry in deleted.iter().flat_map(|entries| Entry::all_in(entries)) {
            self.note_event(key.shard(), Entry { fate: Fate::Discarded, ..entry });
        }
        if deleted.len() == MOST_DELETED {
            self.mail.entry(key.shard()).or_default().kept.push((key, before));
        }
        Ok(())
    }

    /// Makes runs from the queues of the open schedules, as far as each has room.
    pub fn start_kept(&mut self) -> Result<()> {
        let mut keys = Vec::new();
        for (&key, account) in &self.accounts {
            let Standing { revision, state } = &account.standing;
            let was_resumed = !state.paused && account.stored.as_ref().is_some_and(|(_, stored)| stored.paused);
            if was_resumed && let starts @ 1.. = kept::count_before_restore(self.sql, key, &state.extra.kept)? {
                let schedule = &*revision.schedule.name;
                tracing::warn!(schedule, starts, "kept starts are set aside, since they {MAY_HAVE_RUN}");
            }
            if state.room_for_kept(&revision.schedule) > 0 || (was_resumed && revision.schedule.on.is_some()) {
                keys.push(key);
            }
        }
        keys.into_iter().try_for_each(|key| self.start_kept_of(key))
    }

    fn start_kept_of(&mut self, key: ScheduleKey) -> Result<()> {
        self.kept_queue(key)?;
        for _ in 0..MOST_SET_ASIDE {
            let Standing { revision, state } = &self.accounts[&key].standing;
            let (revision, room) = (revision.clone(), state.room_for_kept(&revision.schedule));
            if room == 0 {
                return Ok(());
            }
            let Kept { first, next, .. } = state.extra.kept;
            let positions = first..next.min(first + room as i64);
            let starts = kept::take(self.sql, key, positions.clone())?;
            let queue = self.kept_queue(key)?;
            queue.first = positions.end;
            queue.events = queue.events.saturating_sub(starts.iter().map(|it| it.entries.len() / Entry::SIZE).sum());
            starts.into_iter().try_for_each(|start| self.start_one_kept(&revision, start))?;
        }
        self.mail.entry(key.shard()).or_default().kept.push((key, 0));
        Ok(())
    }

    fn start_one_kept(&mut self, revision: &Arc<Revision>, start: KeptStart) -> Result<()> {
        let events = match parse_events(&start.events) {
            Ok(events) => events,
            Err(reason) => {
                self.set_aside(SetAside::unreadable("a kept start", &reason, start.events));
                return Ok(());
            }
        };
        let schedule = &revision.schedule;
        let trigger = schedule.on.as_deref().filter(|_| events.len() == 1 || !schedule.target.forwards());
        let Some(trigger) = trigger.filter(|_| start.at >= self.books.restored_at) else {
            let reason = match trigger {
                Some(_) => format!("it {MAY_HAVE_RUN}"),
                None => "it was kept during a pause, and the schedule can no longer start on it".into(),
            };
            for event in &events {
                let record = SetAside::event(AsideKind::Refused, event, Some(revision), &reason);
                self.set_aside(SetAside { accepted_at: Some(self.now), ..record });
            }
            return Ok(());
        };
        let reference = self.decide(revision.key, |decider| {
            let run = event_run(decider, trigger, start.at, events.iter());
            let number = run.id.number;
            decider.admit_kept(run);
            number
        })?;
        for entry in Entry::all_in(&start.entries) {
            self.note_event(revision.key.shard(), Entry { fate: Fate::Started, reference, ..entry });
        }
        Ok(())
    }
}

fn parse_events(json: &[u8]) -> Result<Vec<Event>, String> {
    let items: Vec<&RawValue> = serde_json::from_slice(json).map_err(|error| error.to_string())?;
    items.iter().map(|item| Event::from_json(item.get().as_bytes()).map_err(|invalid| invalid.to_string())).collect()
}

//! What became of an event, and what is still waiting.

use std::collections::{BTreeMap, BTreeSet};

use downbeat_core::Time;
use downbeat_core::event::{Event, claimed};
use downbeat_core::key::{ScheduleKey, Shard};
use downbeat_core::on::{Awaiting, EventTrigger, Hit, Verdict};
use downbeat_core::run_id::RunId;

use super::paging::{Walk, bind};
use super::{Page, Reader, Scope};
use crate::error::Result;
use crate::sql::params;
use crate::tables::journal::{Entry, Fate, Identity};
use crate::tables::positions::Position;
use crate::tables::set_aside::{self, AsideKind, SetAside};
use crate::tables::waiting::stored_event;
use crate::tables::{names, schedules};

const MOST_TRACED: usize = 200;
/// Later events under the same keys are shown as if they waited alone.
const MOST_PARTNERS: usize = 1000;

/// What all the events of one join have in common: a schedule, a shard and a hash of keys.
type Meeting = (ScheduleKey, Shard, i64);

/// One thing that happened to an event at one schedule.
#[derive(Clone, Debug)]
pub struct TraceEntry {
    pub at: Time,
    /// Nothing if the schedule has been deleted.
    pub schedule: Option<String>,
    pub fate: Fate,
    /// The run that it is part of, unless that has been pruned.
    pub run: Option<RunId>,
    /// What it waits for, if it still does.
    pub waiting: Option<WaitingEvent>,
}

#[derive(Clone, Debug)]
pub struct WaitingEvent {
    pub id: i64,
    pub schedule: String,
    pub arrived_at: Time,
    pub event: Event,
    /// Nothing while a changed trigger has yet to match it again.
    pub awaiting: Option<Awaiting>,
}

impl Reader<'_> {
    /// The latest journal entries and set-aside records of the events with this id, oldest first, and where such an
    /// event still waits. No index serves this, so it reads all of the duplicate window and all that waits.
    pub fn trace(&mut self, id: &str, source: Option<&str>) -> Result<(Vec<TraceEntry>, Vec<SetAside>)> {
        let wanted = Identity::new(id, source.unwrap_or_default());
        let mut entries = self.entries_in("journal", "id + 0", wanted)?;
        // The journal lets go of an entry after the duplicate window, and an event can wait for longer.
        let lasting = [self.entries_in("kept_starts", "at", wanted)?, self.waiting_entries(id, wanted)?];
        let place = |entry: &Entry| (entry.schedule, entry.fate, entry.reference);
        for lasting in lasting.into_iter().flatten() {
            if !entries.iter().any(|(_, entry)| place(entry) == place(&lasting.1)) {
                entries.push(lasting);
            }
        }
        entries.retain(|(_, entry)| source.is_none() || entry.identity == wanted);
        entries.sort_by_key(|&(at, _)| at);
        let entries = &entries[entries.len().saturating_sub(MOST_TRACED)..];
        let current = self.current(entries.iter().map(|(_, entry)| entry.schedule))?;
        let mut trace = Vec::new();
        for &(at, Entry { schedule, fate, reference, .. }) in entries {
            let run =
                self.runs_by_number((fate == Fate::Started).then_some(reference))?.pop().map(|stored| stored.run.id);
            let waiting = self.waiting_by_id((fate == Fate::Waiting).then_some(reference))?.pop();
            let schedule = current.get(&schedule).map(|revision| revision.schedule.name.to_string());
            trace.push(TraceEntry { at, schedule, fate, run, waiting });
        }
        let mut aside = set_aside::select(
            self.sql,
            "WHERE id_hash = $1 ORDER BY id DESC LIMIT $2",
            &params![wanted.id, MOST_TRACED],
        )?;
        aside.retain(|record| source.is_none() || claimed(&record.body, "source").as_deref() == source);
        aside.reverse();
        Ok((trace, aside))
    }

    /// The latest entries for an id in a table that packs them as the journal does, oldest first.
    fn entries_in(&mut self, table: &str, order: &str, wanted: Identity) -> Result<Vec<(Time, Entry)>> {
        let contains = self.sql.dialect().contains("entries", "$1");
        let select = format!("SELECT at, entries FROM {table} WHERE {contains} ORDER BY {order} DESC LIMIT $2");
        let rows = self.sql.query(&select, &params![&wanted.id.to_le_bytes()[..], MOST_TRACED], |row| {
            Ok((row.get()?, row.get::<Vec<u8>>()?))
        })?;
        let entries = rows.iter().rev().flat_map(|(at, bytes)| Entry::all_in(bytes).map(|entry| (*at, entry)));
        Ok(entries.filter(|(_, entry)| entry.identity.id == wanted.id).collect())
    }

    /// The entries that the journal had for the waiting events with this id.
    fn waiting_entries(&mut self, id: &str, wanted: Identity) -> Result<Vec<(Time, Entry)>> {
        let select = format!(
            "SELECT arrived_at, schedule, id, event FROM waiting WHERE id_hash = $1 OR (id_hash IS NULL AND {}) LIMIT $3",
            self.sql.dialect().contains("event", "$2")
        );
        let quoted = serde_json::Value::from(id).to_string();
        let found = self.sql.query(&select, &params![wanted.id, quoted, MOST_TRACED], |row| {
            let (at, schedule, reference) = (row.get()?, row.get()?, row.get()?);
            let event = stored_event(row.bytes()?).ok().filter(|event| event.id() == id);
            let entry =
                |event| Entry { key: None, identity: Identity::of(&event), schedule, fate: Fate::Waiting, reference };
            Ok(event.map(|event| (at, entry(event))))
        })?;
        Ok(found.into_iter().flatten().collect())
    }

    /// Oldest first.
    pub fn waiting_page(
        &mut self,
        schedule: Option<&str>,
        scope: &Scope,
        after: Option<i64>,
        limit: usize,
    ) -> Result<Page<WaitingEvent>> {
        let mut walk = Walk { table: "waiting", oldest_first: true, ..Walk::default() };
        if let Some(name) = schedule {
            let key = bind(&mut walk.params, names::key_of(self.sql, name)?);
            walk.tests.push(format!("r.schedule = {key}"));
        }
        let name = "(SELECT v.name FROM schedules s JOIN revisions v ON v.id = s.revision WHERE s.key = r.schedule)";
        walk.tests.extend(scope.condition(name, &mut walk.params));
        let Page { items: ids, next } =
            self.walk(&walk, after.map_or(0, |id| id.saturating_add(1))..i64::MAX, limit)?;
        Ok(Page { items: self.waiting_by_id(ids)?, next })
    }

    /// Newest first.
    pub fn set_aside_page(
        &mut self,
        kind: Option<AsideKind>,
        scope: &Scope,
        before: Option<i64>,
        limit: usize,
    ) -> Result<Page<SetAside>> {
        let leading = kind.map(|kind| ("kind", format!("'{}'", kind.name())));
        let mut walk = Walk { table: "set_aside", leading, ..Walk::default() };
        walk.tests.extend(scope.condition("r.schedule_name", &mut walk.params));
        let Page { items: ids, next } = self.walk(&walk, 0..before.unwrap_or(i64::MAX), limit)?;
        let mut items = set_aside::by_id(self.sql, ids)?;
        items.sort_unstable_by_key(|record| std::cmp::Reverse(record.id));
        Ok(Page { items, next })
    }

    pub fn set_aside_by_id(&mut self, id: i64) -> Result<Option<SetAside>> {
        Ok(set_aside::by_id(self.sql, [id])?.pop())
    }

    pub fn positions(&mut self) -> Result<Vec<Position>> {
        self.sql.query("SELECT topic, part, next, epoch FROM positions ORDER BY topic, part", &[], |row| {
            Ok(Position { topic: row.get()?, partition: row.get()?, next: row.get()?, epoch: row.get()? })
        })
    }

    /// Oldest first, and without those whose schedule has been deleted.
    fn waiting_by_id(&mut self, ids: impl IntoIterator<Item = i64>) -> Result<Vec<WaitingEvent>> {
        let select = "SELECT id, schedule, shard, shared_keys, arrived_at, event FROM waiting {and rows} WHERE id = $1";
        let mut rows = self.sql.bulk_query(select, ids.into_iter().map(|id| params![id]), |row| {
            let (id, meeting): (i64, Meeting) = (row.get()?, (row.get()?, row.get()?, row.get()?));
            Ok((id, meeting, row.get()?, stored_event(row.bytes()?)?))
        })?;
        rows.sort_unstable_by_key(|&(id, ..)| id);
        let current = self.current(rows.iter().map(|&(_, (key, ..), ..)| key))?;
        let (mut waiting, mut visited, mut together) = (Vec::new(), BTreeSet::new(), BTreeMap::new());
        for (id, meeting, arrived_at, event) in rows {
            let Some(revision) = current.get(&meeting.0) else { continue };
            let trigger = revision.schedule.on.as_deref();
            if let Some(trigger) = trigger.filter(|trigger| trigger.has_waiting_partners() && visited.insert(meeting)) {
                together.extend(self.awaiting_at(meeting, trigger)?);
            }
            let awaiting = together.remove(&id).or_else(|| Some(trigger?.awaiting(&hit(trigger?, &event)?)));
            waiting.push(WaitingEvent {
                id,
                schedule: revision.schedule.name.to_string(),
                arrived_at,
                event,
                awaiting,
            });
        }
        Ok(waiting)
    }

    fn awaiting_at(&mut self, (key, shard, keys): Meeting, trigger: &EventTrigger) -> Result<Vec<(i64, Awaiting)>> {
        let select = "SELECT id, event FROM waiting WHERE shard = $1 AND schedule = $2 AND shared_keys = $3 ORDER BY id LIMIT $4";
        let found = self.sql.query(select, &params![shard, key, keys, MOST_PARTNERS], |row| {
            let id: i64 = row.get()?;
            Ok(hit(trigger, &stored_event(row.bytes()?)?).map(|hit| (id, hit)))
        })?;
        let (ids, hits): (Vec<_>, Vec<_>) = found.into_iter().flatten().unzip();
        Ok(ids.into_iter().zip(trigger.awaiting_together(&hits)).collect())
    }

    fn current(
        &mut self,
        keys: impl Iterator<Item = ScheduleKey>,
    ) -> Result<BTreeMap<ScheduleKey, std::sync::Arc<downbeat_core::schedule::Revision>>> {
        let keys: Vec<_> = keys.collect::<BTreeSet<_>>().into_iter().collect();
        let schedules = schedules::by_key(self.sql, self.catalog, &keys)?;
        Ok(schedules.into_iter().map(|current| (current.revision.key, current.revision)).collect())
    }
}

fn hit(trigger: &EventTrigger, event: &Event) -> Option<Hit> {
    if let Verdict::Hit(hit) = trigger.test(event) { Some(hit) } else { None }
}

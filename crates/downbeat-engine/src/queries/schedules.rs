//! Schedules and calendars.

use std::ops::RangeInclusive;

use downbeat_core::Time;
use downbeat_core::calendar::Calendar;
use downbeat_core::key::RevisionId;
use downbeat_core::run_id::RunId;
use downbeat_core::timetable::PreviewedSlot;
use downbeat_store::Tag;
use downbeat_store::query::{
    AuditEntry, Hits, ListedSchedule, Page, RunFilter, ScheduleFilter, ScheduleSort, Scope, Slice, SlotRecords,
    StoredSchedule, WaitingEvent, Wanted,
};
use downbeat_store::{CurrentSchedule, Reader, Refusal, StoreError, StoredRun};

use crate::engine::Engine;

/// What a text names exactly.
pub enum Found {
    Run(RunId),
    Schedule,
}

pub struct ScheduleActivityQuery {
    pub name: String,
    pub scope: Scope,
    pub now: Time,
    /// A period whose slots are to be explained.
    pub period: Option<RangeInclusive<Time>>,
    pub most_slots: usize,
    pub most_runs: usize,
    pub most_changes: usize,
    pub most_waiting: usize,
}

/// One schedule with its coming slots, its latest runs and changes, and its oldest waiting events.
pub struct ScheduleActivity {
    pub listed: ListedSchedule,
    pub slots: Vec<PreviewedSlot>,
    pub runs: Vec<StoredRun>,
    pub changes: Vec<AuditEntry>,
    pub waiting: Vec<WaitingEvent>,
    /// Of the query's `period`.
    pub records: Option<SlotRecords>,
}

/// What is stored that bears on definitions which are not saved yet.
pub struct DraftContext {
    /// The revisions that saving would replace.
    pub replaced: Vec<RevisionId>,
    pub schedules: Vec<StoredSchedule>,
    pub calendars: Vec<Calendar>,
}

impl Engine {
    pub async fn schedule(&self, name: String) -> Result<Option<StoredSchedule>, Refusal> {
        self.query(move |reader| reader.schedule(&name)).await
    }

    pub async fn listed_schedule(&self, name: String) -> Result<ListedSchedule, Refusal> {
        self.node.read(move |reader| listed_schedule(reader, &name)).await
    }

    /// How many of its kept starts will be set aside, since they may have run before a restore.
    pub async fn kept_before_restore(&self, schedule: &CurrentSchedule) -> Result<u64, Refusal> {
        let schedule = schedule.clone();
        if self.restored_at().is_none() {
            Ok(0)
        } else {
            self.query(move |reader| reader.kept_before_restore(&schedule)).await
        }
    }

    /// In order of name.
    pub async fn schedules(
        &self,
        filter: ScheduleFilter,
        after: String,
        limit: usize,
    ) -> Result<Page<ListedSchedule, String>, Refusal> {
        self.query(move |reader| reader.schedules(&filter, &after, limit)).await
    }

    /// Those that exist, in the order of `names`.
    pub async fn schedules_named(&self, names: Vec<String>) -> Result<Vec<StoredSchedule>, Refusal> {
        self.query(move |reader| {
            let mut found = reader.schedules_named(&names)?;
            found.sort_by_cached_key(|stored| {
                names.iter().position(|name| **name == *stored.current.revision.schedule.name)
            });
            Ok(found)
        })
        .await
    }

    /// The names of the matches.
    pub async fn search_schedules(
        &self,
        wanted: Wanted,
        paused: Option<bool>,
        slice: Slice<ScheduleSort>,
    ) -> Result<Hits<String>, Refusal> {
        self.search(move |reader| reader.search_schedules(&wanted, paused, &slice)).await
    }

    /// The schedules that have tags, in order of name.
    pub async fn tagged_schedules(&self) -> Result<Vec<(String, Vec<Tag>)>, Refusal> {
        self.search(|reader| reader.tagged()).await
    }

    pub async fn calendars(&self) -> Result<Vec<Calendar>, Refusal> {
        self.query(|reader| reader.calendars()).await
    }

    /// A schedule's slots after `from`, as if it were not paused.
    pub async fn preview(&self, name: String, from: Time, count: usize) -> Result<Vec<PreviewedSlot>, Refusal> {
        let slots = self.node.read(move |reader| {
            let stored = reader.schedule(&name)?.ok_or_else(|| Refusal::no_schedule(&name))?;
            Ok(preview(reader, &stored.current, from, count)?)
        });
        slots.await
    }

    pub async fn find(&self, text: String, scope: Scope) -> Result<Option<Found>, Refusal> {
        self.query(move |reader| {
            if let Some(stored) = text.parse().ok().map(|id| reader.run(id)).transpose()?.flatten() {
                return Ok(Some(Found::Run(stored.run.id)));
            }
            Ok((scope.covers(&text) && reader.schedule(&text)?.is_some()).then_some(Found::Schedule))
        })
        .await
    }

    pub async fn schedule_activity(&self, query: ScheduleActivityQuery) -> Result<ScheduleActivity, Refusal> {
        let activity = self.node.read(move |reader| {
            let (name, scope) = (&*query.name, &query.scope);
            let listed = listed_schedule(reader, name)?;
            let revision = &listed.stored.current.revision;
            let filter = RunFilter { schedule: Some(name.to_owned()), ..RunFilter::default() };
            Ok(ScheduleActivity {
                slots: preview(reader, &listed.stored.current, query.now, query.most_slots)?,
                runs: reader.runs(&filter, None, query.most_runs)?.items,
                changes: reader.audit(Some(name), scope, None, query.most_changes)?.items,
                waiting: match revision.schedule.on {
                    Some(_) => reader.waiting_page(Some(name), scope, None, query.most_waiting)?.items,
                    None => Vec::new(),
                },
                records: query.period.map(|period| reader.slot_records(revision.key, period)).transpose()?,
                listed,
            })
        });
        activity.await
    }

    /// The current revisions of the `updated` schedules, and those of `schedules` and `calendars` that exist.
    pub async fn draft_context(
        &self,
        updated: Vec<String>,
        schedules: Vec<String>,
        calendars: Vec<String>,
    ) -> Result<DraftContext, Refusal> {
        self.query(move |reader| {
            let replaced = updated.iter().filter_map(|name| reader.revision_of(name).transpose());
            Ok(DraftContext {
                replaced: replaced.collect::<Result<_, _>>()?,
                schedules: reader.schedules_named(&schedules)?,
                calendars: reader.calendars_named(&calendars)?,
            })
        })
        .await
    }
}

fn listed_schedule(reader: &mut Reader, name: &str) -> Result<ListedSchedule, Refusal> {
    reader.listed_schedule(name)?.ok_or_else(|| Refusal::no_schedule(name))
}

fn preview(
    reader: &mut Reader,
    CurrentSchedule { revision, state }: &CurrentSchedule,
    from: Time,
    count: usize,
) -> Result<Vec<PreviewedSlot>, StoreError> {
    let calendars = reader.calendars_named(&revision.schedule.policies.exclude)?;
    let mut slots = state.timetable(&revision.schedule).preview(from, count, &calendars);
    let after = state.chain_due(&revision.schedule).filter(|&due| due > from);
    slots.extend(after.map(|slot| PreviewedSlot { slot, starts_at: Some(slot), skipped: None }));
    slots.sort_by_key(|previewed| previewed.slot);
    slots.truncate(count);
    Ok(slots)
}

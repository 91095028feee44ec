//! What the correlator decided in one step, and the transaction that stores it.

use std::collections::BTreeSet;
use std::sync::Arc;

use downbeat_core::Time;
use downbeat_core::key::{ScheduleKey, Shard, ShardSet};
use downbeat_store::tables::inbox::{self, Message};
use downbeat_store::tables::journal::Entry;
use downbeat_store::tables::kept::KeptStart;
use downbeat_store::tables::{kept as kept_table, positions, schedules, waiting};
use downbeat_store::{AsideKind, Fate, Position, Result, SetAside, StoreError};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::arrival::Arrival;
use super::batch::Gap;
use crate::kept;
use crate::scheduler::Scheduler;
use crate::shards::OwnedShards;
use crate::subscriptions::Subscription;
use crate::transaction::Transaction;

pub const OVER_LIMIT: &str = "too many events were waiting with it";

/// Events that are to make one run. There is at least one.
pub type Start = SmallVec<[Arrival; 1]>;

/// What a decision about a schedule assumed.
#[derive(Clone, Copy)]
pub struct Assumed {
    pub routing: Option<i64>,
    pub waiting: usize,
}

#[derive(Default)]
pub struct Changes {
    pub(super) sequence: u64,
    /// Changes that these build on, and that had yet to be committed.
    pub(super) follows: Option<u64>,
    pub(super) decided_at: Time,
    pub(super) terms: Arc<OwnedShards>,
    /// The shards that it decides for, which must still have those terms.
    pub(super) shards: ShardSet,
    pub(super) schedules: FxHashMap<ScheduleKey, Assumed>,

    pub(super) starts: Vec<Start>,
    pub(super) journal: Vec<(Shard, Entry)>,
    pub(super) waiting: Vec<(i64, Arrival)>,
    /// Waiting rows to delete, and those that an `until` condition has now been evaluated with.
    pub(super) left: Vec<i64>,
    pub(super) evaluated: Vec<i64>,
    /// Each with whether its schedule had accepted it.
    pub(super) set_aside: Vec<(SetAside, bool)>,
    pub(super) samples: Vec<SetAside>,
    pub(super) outgoing: Vec<Message>,
    pub(super) handled_messages: Vec<i64>,
    pub(super) gaps: Vec<Gap>,
    pub(super) first_positions: Vec<Position>,
    pub(super) positions: Vec<Position>,
    pub(super) received: u64,
    pub(super) unmatched: u64,
}

/// What became of some [`Changes`].
#[derive(Debug)]
pub struct Receipt {
    pub(super) sequence: u64,
    pub(super) result: Result<()>,
    /// Shards that turned out not to have the term given.
    pub(super) lost: Vec<(Shard, i64)>,
}

impl Receipt {
    pub fn error(&self) -> Option<&StoreError> {
        self.result.as_ref().err()
    }
}

impl Changes {
    /// For when they are not committed, or it is unknown whether they were.
    pub fn failure(&self, error: StoreError) -> Receipt {
        Receipt { sequence: self.sequence, result: Err(error), lost: Vec::new() }
    }

    pub fn starts(&self) -> usize {
        self.starts.len()
    }

    /// Whether they only read.
    pub(super) fn is_empty(&self) -> bool {
        let Changes { starts, journal, waiting, left, evaluated, set_aside, handled_messages, .. } = self;
        [
            starts.len(),
            journal.len(),
            waiting.len(),
            left.len(),
            evaluated.len(),
            set_aside.len(),
            handled_messages.len(),
        ] == [0; 7]
    }

    fn write(&self, tx: &mut Transaction) -> Result<()> {
        let subscriptions = tx.subscriptions().clone();
        if self.schedules.iter().any(|(&key, it)| subscriptions.get(key).map(|now| now.routing) != it.routing) {
            return Err(StoreError::Contended(
                "a schedule's trigger changed while its events were being joined".into(),
            ));
        }
        self.write_sources(tx)?;
        inbox::delete(tx.sql(), &self.handled_messages)?;
        tx.send_to_inbox(&self.outgoing)?;

        let subscription = |start: &Start| subscriptions.get(start[0].schedule).expect("its routing was checked");
        let needs_state = |it: &&Subscription| it.paused || it.revision.schedule.is_exclusive();
        let started = self.schedules.keys().filter_map(|&key| subscriptions.get(key)).filter(needs_state);
        tx.lock_schedules(started.map(|it| it.revision.key).filter(|_| !self.starts.is_empty()))?;
        self.journal.iter().for_each(|&(shard, entry)| tx.note_event(shard, entry));
        let mut kept = Vec::new();
        for start in &self.starts {
            if !start_run(tx, subscription(start), start)? {
                kept.extend(self.keep(tx, subscription(start), start)?);
            }
        }
        kept_table::insert(tx.sql(), &kept)?;

        waiting::delete(tx.sql(), &self.left)?;
        waiting::insert(tx.sql(), self.waiting.iter().map(|(id, arrival)| arrival.to_row(*id)))?;
        waiting::mark_evaluated(tx.sql(), &self.evaluated)?;
        self.write_set_aside(tx)?;
        self.samples.iter().for_each(|record| tx.keep_sample(record.clone()));
        tx.effects().count_events("received", self.received);
        tx.effects().count_events(AsideKind::Unmatched.name(), self.unmatched);
        Ok(())
    }

    fn write_sources(&self, tx: &mut Transaction) -> Result<()> {
        for Gap { origin, reason, from, to } in &self.gaps {
            if positions::replace(tx.sql(), from, to)? {
                tx.set_aside(SetAside::record(AsideKind::Gap, Some(origin), reason, Vec::new()));
            }
        }
        positions::begin(tx.sql(), &self.first_positions)?;
        positions::advance(tx.sql(), &self.positions)
    }

    /// The correlator knows only the key of a schedule that no longer starts on events. A deleted one's are dropped.
    fn write_set_aside(&self, tx: &mut Transaction) -> Result<()> {
        let unnamed = |record: &SetAside| record.schedule.filter(|_| record.schedule_name.is_none());
        let keys = BTreeSet::from_iter(self.set_aside.iter().filter_map(|(record, _)| unnamed(record)));
        let (existing, store) = (schedules::existing(tx.sql(), keys.into_iter())?, tx.node().store().clone());
        let found = schedules::by_key(tx.sql(), store.catalog(), &existing)?;
        let names: FxHashMap<_, _> = found.iter().map(|it| (it.revision.key, &it.revision.schedule.name)).collect();
        for (record, was_accepted) in
            self.set_aside.iter().filter(|(it, _)| unnamed(it).is_none_or(|key| existing.contains(&key)))
        {
            let name = || Some(names.get(&record.schedule?)?.to_string());
            self.put_aside(
                tx,
                SetAside { schedule_name: record.schedule_name.clone().or_else(name), ..record.clone() },
                *was_accepted,
            );
        }
        Ok(())
    }

    /// Keeps a start until its schedule is resumed, if there is room.
    fn keep(&self, tx: &mut Transaction, subscription: &Subscription, start: &Start) -> Result<Option<KeptStart>> {
        let schedule = subscription.revision.key;
        let most = tx.settings().most_waiting.saturating_sub(self.schedules[&schedule].waiting);
        let Some(position) = kept::reserve(tx, schedule, start.len(), most)? else {
            for arrival in start {
                let (json, revision) = (arrival.body.json(), Some(&*subscription.revision));
                self.put_aside(
                    tx,
                    SetAside::event(AsideKind::Refused, arrival.identity, json, revision, OVER_LIMIT),
                    true,
                );
                if arrival.duplicate_key.is_some() {
                    tx.note_event(arrival.shard, arrival.entry(Fate::Waiting, 0));
                }
            }
            return Ok(None);
        };
        let mut entries = Vec::new();
        for arrival in start {
            let entry = arrival.entry(Fate::Kept, position);
            tx.note_event(arrival.shard, entry);
            Entry { key: None, ..entry }.append_to(&mut entries);
        }
        Ok(Some(KeptStart {
            schedule,
            position,
            at: tx.now(),
            entries,
            events: kept::json_array(&bodies(start)).into(),
        }))
    }

    fn put_aside(&self, tx: &mut Transaction, record: SetAside, was_accepted: bool) {
        // A duplicate key has the correlator's time in memory, and the transaction's in the journal.
        let noted_by = Some(tx.now().max(self.decided_at)).filter(|_| was_accepted);
        tx.set_aside(SetAside { accepted_at: noted_by.or(record.accepted_at), ..record });
    }
}

fn bodies(start: &Start) -> SmallVec<[&str; 4]> {
    start.iter().map(|arrival| arrival.body.json()).collect()
}

/// Returns false, and does nothing, if the schedule keeps its starts for later.
fn start_run(tx: &mut Transaction, subscription: &Subscription, start: &Start) -> Result<bool> {
    let (now, schedule, shard) = (tx.now(), &subscription.revision.schedule, start[0].shard);
    let number = tx.decide_on(&subscription.revision, |decider| {
        let excluded = decider.state.timetable(schedule).exclusion(now, None, decider.world.calendars);
        if excluded.is_none() && decider.state.keeps_starts(schedule) {
            return None;
        }
        let mut run = kept::event_run(decider, &subscription.trigger, now, &bodies(start));
        // Starts that must stay in order are all sent by the schedule's owner.
        run.shard = if schedule.target.keeps_order() { run.shard } else { shard };
        let number = run.id.number;
        match excluded {
            Some(reason) => decider.skip(run, &reason),
            None => decider.admit(run, now),
        };
        Some(number)
    })?;
    let Some(number) = number else { return Ok(false) };
    start.iter().for_each(|arrival| tx.note_event(shard, arrival.entry(Fate::Started, number)));
    Ok(true)
}

impl Scheduler {
    /// Call it for the correlator's changes in their order, and give each receipt to [`super::Correlator::settle`].
    pub fn commit(&mut self, changes: &Changes) -> Receipt {
        if changes.follows.is_some_and(|earlier| earlier != self.last_committed()) {
            return changes.failure(StoreError::Contended("earlier events were not stored".into()));
        }
        let mut lost = Vec::new();
        let result = self.fire_in(changes.shards, |tx| {
            let assumed = changes.shards.iter().filter_map(|shard| Some((shard, changes.terms.term(shard)?)));
            lost = assumed.filter(|&(shard, term)| !tx.takes_changes_for(shard, term)).collect();
            if !lost.is_empty() {
                return Err(StoreError::Contended("a shard changed hands while its events were being joined".into()));
            }
            changes.write(tx)
        });
        if result.is_ok() {
            self.set_last_committed(changes.sequence);
        }
        Receipt { sequence: changes.sequence, result, lost }
    }
}

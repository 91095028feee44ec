//! One transaction in progress: the schedules that it has locked, and what it will write in bulk at its end.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use downbeat_core::Time;
use downbeat_core::calendar::Calendar;
use downbeat_core::event::Event;
use downbeat_core::firing::{Decider, Decisions, Surroundings};
use downbeat_core::key::{RevisionId, ScheduleKey, Shard, ShardSet};
use downbeat_core::own_event;
use downbeat_core::run::{Run, storable_reason};
use downbeat_core::run_id::{Numbers, RunId};
use downbeat_core::schedule::Revision;
use downbeat_core::state::{Kept, ScheduleState};
use downbeat_store::tables::inbox::Message;
use downbeat_store::tables::jobs::JobRow;
use downbeat_store::tables::journal::Entry;
use downbeat_store::tables::notices::Notice;
use downbeat_store::tables::settings::{Begun, Controls};
use downbeat_store::tables::{
    audit, calendars, inbox, jobs, journal, names, notices, runs, schedules, set_aside, settings, shards,
};
use downbeat_store::{CurrentSchedule, Refusal, Result, SetAside, Sql, Store, StoredRun};

use crate::effects::{Arm, Effects, Origin, RunUpdate};
use crate::inbox::InboxEvents;
use crate::job::Job;
use crate::run_log::RunLog;
use crate::settings::SchedulerSettings;
use crate::shards::Ownership;
use crate::subscriptions::{SubscriptionCache, Subscriptions};

/// How many runs the catch-ups and backfills in one transaction may record between them.
const REPLAY_BUDGET: usize = 1000;

/// What a node remembers between its transactions.
pub struct NodeState {
    store: Store,
    settings: SchedulerSettings,
    number: u8,
    numbers: Numbers,
    /// These follow the database's clock alone, so that they put all nodes' messages in order.
    inbox_ids: Numbers,
    run_log: RunLog,
    ownership: Ownership,
    controls: Controls,
    subscriptions: Arc<SubscriptionCache>,
    started_at: Time,
    stepped_until: Time,
}

impl NodeState {
    pub fn new(
        sql: &mut Sql,
        store: &Store,
        number: u8,
        settings: SchedulerSettings,
        subscriptions: Arc<SubscriptionCache>,
    ) -> Result<NodeState> {
        let controls = settings::read(sql)?;
        subscriptions.catch_up(sql, store.catalog(), controls.subscriptions)?;
        Ok(NodeState {
            store: store.clone(),
            settings,
            number,
            numbers: Numbers::new(number, runs::last_number(sql)?, rand::random()),
            inbox_ids: Numbers::new(number, 0, 0),
            run_log: RunLog::default(),
            ownership: Ownership::new(),
            controls,
            subscriptions,
            started_at: sql.now()?,
            stepped_until: Time::MIN,
        })
    }

    pub fn store(&self) -> &Store {
        &self.store
    }

    pub fn settings(&self) -> &SchedulerSettings {
        &self.settings
    }

    pub fn clock(&self) -> Time {
        (self.settings.node_clock)()
    }

    pub fn ownership(&self) -> &Ownership {
        &self.ownership
    }

    pub fn ownership_mut(&mut self) -> &mut Ownership {
        &mut self.ownership
    }

    pub fn controls(&self) -> Controls {
        self.controls
    }

    pub fn follow_controls(&mut self, sql: &mut Sql, controls: Controls) -> Result<()> {
        self.controls = controls;
        self.subscriptions.catch_up(sql, self.store.catalog(), controls.subscriptions)
    }

    pub fn is_on_hold(&self) -> bool {
        self.controls.held || (self.settings.start_on_hold && self.controls.released_at < self.started_at)
    }

    pub fn note_downtime(&mut self, until: Time) {
        self.stepped_until = until;
    }

    /// Slots of this shard up to the result came due while nobody was starting them.
    fn down_until(&self, shard: Shard, now: Time) -> Time {
        let since = self.ownership.since(shard).max(self.stepped_until).max(self.controls.released_at);
        if self.is_on_hold() { now } else { since }
    }
}

/// Whose time a transaction goes by.
#[derive(Clone, Copy)]
pub enum Clock {
    /// What both the node's clock and the database's have reached, so that nothing is early by either.
    Both,
    /// So that a change means the same whichever node takes it.
    Database,
}

struct LockedSchedule {
    current: CurrentSchedule,
    /// As its row has it. Nothing for a schedule that has no row yet.
    stored: Option<(RevisionId, ScheduleState)>,
    /// The earlier revisions that its catch-ups and backfills draw on.
    older: Vec<Arc<Revision>>,
    /// Its actor needs a wake-up time even if nothing changes.
    rearm: bool,
}

impl LockedSchedule {
    /// Or resumes it.
    fn pauses_subscription(&self) -> bool {
        let LockedSchedule { current, stored, .. } = self;
        current.revision.schedule.on.is_some()
            && stored.as_ref().is_some_and(|(_, stored)| stored.paused != current.state.paused)
    }
}

pub struct Transaction<'a> {
    sql: &'a mut Sql,
    node: &'a mut NodeState,
    now: Time,
    database_time: Time,
    subscriptions: Arc<Subscriptions>,
    /// The shards that it has tried to lock, and the terms of those that are this node's.
    tried: ShardSet,
    terms: BTreeMap<Shard, i64>,
    owned: ShardSet,
    schedules: BTreeMap<ScheduleKey, LockedSchedule>,
    removed: BTreeSet<ScheduleKey>,
    saved: Vec<Arc<Revision>>,
    changed_subscriptions: BTreeSet<ScheduleKey>,
    calendars: Vec<Calendar>,
    replay_budget: usize,
    new_runs: Vec<StoredRun>,
    /// How many of them have been written.
    inserted: usize,
    /// Runs that are to be cancelled, each with the run that replaces it.
    replaced: BTreeMap<RunId, RunId>,
    ended_runs: Vec<StoredRun>,
    rereads: Vec<(Shard, i64, Origin)>,
    deleted_runs: usize,
    inbox: BTreeMap<Shard, InboxEvents>,
    journal: BTreeMap<Shard, Vec<u8>>,
    set_aside: Vec<SetAside>,
    audit: Vec<audit::Entry>,
    effects: Effects,
}

impl<'a> Transaction<'a> {
    /// Also locks `shards`.
    pub fn begin(sql: &'a mut Sql, node: &'a mut NodeState, clock: Clock, shards: ShardSet) -> Result<Transaction<'a>> {
        let Begun { database_time, controls, locked } = settings::begin(sql, node.ownership.node(), shards)?;
        node.follow_controls(sql, controls)?;
        let mut tx = Transaction {
            now: if let Clock::Both = clock { database_time.min(node.clock()) } else { database_time },
            database_time,
            subscriptions: node.subscriptions.current(),
            sql,
            node,
            tried: shards,
            terms: BTreeMap::new(),
            owned: ShardSet::default(),
            schedules: BTreeMap::new(),
            removed: BTreeSet::new(),
            saved: Vec::new(),
            changed_subscriptions: BTreeSet::new(),
            calendars: Vec::new(),
            replay_budget: REPLAY_BUDGET,
            new_runs: Vec::new(),
            inserted: 0,
            replaced: BTreeMap::new(),
            ended_runs: Vec::new(),
            rereads: Vec::new(),
            deleted_runs: 0,
            inbox: BTreeMap::new(),
            journal: BTreeMap::new(),
            set_aside: Vec::new(),
            audit: Vec::new(),
            effects: Effects::default(),
        };
        tx.note_locks(locked);
        Ok(tx)
    }

    pub fn sql(&mut self) -> &mut Sql {
        self.sql
    }

    pub fn now(&self) -> Time {
        self.now
    }

    pub fn node(&self) -> &NodeState {
        self.node
    }

    pub fn node_id(&self) -> i64 {
        self.node.ownership.node()
    }

    pub fn settings(&self) -> &SchedulerSettings {
        &self.node.settings
    }

    /// As they were when it began.
    pub fn subscriptions(&self) -> &Arc<Subscriptions> {
        &self.subscriptions
    }

    pub fn effects(&mut self) -> &mut Effects {
        &mut self.effects
    }

    /// For a new row.
    pub fn new_id(&mut self) -> i64 {
        self.node.numbers.number(self.now)
    }

    // Shards

    /// Keeps these shards from changing hands until the commit, so that [`Transaction::owns`] stays true.
    pub fn lock_shards(&mut self, wanted: impl IntoIterator<Item = Shard>) -> Result<()> {
        let untried =
            wanted.into_iter().filter(|&shard| !self.tried.contains(shard) && self.node.ownership.owns(shard));
        let untried: ShardSet = untried.collect();
        if !untried.is_empty() {
            self.tried.extend(untried.iter());
            let locked = shards::lock(self.sql, self.node.ownership.node(), untried)?;
            self.note_locks(locked);
        }
        Ok(())
    }

    fn note_locks(&mut self, locked: Vec<(Shard, i64)>) {
        let owned = self.node.ownership.owned();
        self.owned
            .extend(locked.iter().filter(|&&(shard, term)| owned.term(shard) == Some(term)).map(|&(shard, _)| shard));
        self.terms.extend(locked);
    }

    /// Whether a shard that has been locked is this node's.
    pub fn owns(&self, shard: Shard) -> bool {
        self.owned.contains(shard)
    }

    /// Whether what was decided for a locked shard under `term` can be committed.
    pub fn takes_changes_for(&self, shard: Shard, term: i64) -> bool {
        self.terms.get(&shard) == Some(&term) && self.node.ownership.takes_changes_for(shard)
    }

    // Schedules

    /// Locks schedules, in the order of their keys. One that is gone is left out.
    pub fn lock_schedules(&mut self, keys: impl IntoIterator<Item = ScheduleKey>) -> Result<()> {
        let is_new = |key: &ScheduleKey| !self.schedules.contains_key(key) && !self.removed.contains(key);
        let mut keys: Vec<_> = keys.into_iter().filter(is_new).collect();
        keys.sort_unstable();
        keys.dedup();
        let catalog = self.node.store.catalog();
        let found = schedules::lock(self.sql, catalog, &keys)?;
        let drawn_on = |current: &CurrentSchedule| {
            let revisions = current.state.details.replays.iter().map(|replay| replay.revision);
            revisions.filter(|&id| id != current.revision.id).collect::<Vec<_>>()
        };
        let older = catalog.get(self.sql, found.iter().flat_map(drawn_on))?;
        for current in found {
            let older = drawn_on(&current).iter().filter_map(|id| older.get(id).cloned()).collect();
            let stored = Some((current.revision.id, current.state.clone()));
            self.schedules.insert(current.revision.key, LockedSchedule { current, stored, older, rearm: false });
        }
        Ok(())
    }

    pub fn lock_named(&mut self, name: &str) -> Result<ScheduleKey, Refusal> {
        let key = names::key_of(self.sql, name)?;
        self.lock_schedules(key)?;
        key.filter(|key| self.schedules.contains_key(key)).ok_or_else(|| Refusal::no_schedule(name))
    }

    /// Nothing unless it is locked.
    pub fn schedule(&self, key: ScheduleKey) -> Option<&CurrentSchedule> {
        self.schedules.get(&key).map(|locked| &locked.current)
    }

    /// For a schedule that the caller has found to be locked.
    pub fn locked(&self, key: ScheduleKey) -> &CurrentSchedule {
        &self.schedules[&key].current
    }

    /// Each comes with whether this transaction has resumed it.
    pub fn locked_schedules(&self) -> impl Iterator<Item = (&CurrentSchedule, bool)> {
        self.schedules.values().map(|LockedSchedule { current, stored, .. }| {
            (current, !current.state.paused && stored.as_ref().is_some_and(|(_, stored)| stored.paused))
        })
    }

    pub fn kept_mut(&mut self, key: ScheduleKey) -> &mut Kept {
        &mut self.schedules.get_mut(&key).expect("the caller has locked it").current.state.details.kept
    }

    /// Makes `revision` its schedule's current one. A schedule that is not locked starts with an empty state:
    /// it is new, or else `has_row` but could not be read.
    pub fn set_revision(&mut self, revision: Arc<Revision>, has_row: bool) {
        self.saved.push(revision.clone());
        let Some(locked) = self.schedules.get_mut(&revision.key) else {
            let current = CurrentSchedule { revision, state: ScheduleState::default() };
            let stored = has_row.then(|| (RevisionId(0), ScheduleState::default()));
            if has_row || current.revision.schedule.on.is_some() {
                self.changed_subscriptions.insert(current.revision.key);
            }
            self.schedules
                .insert(current.revision.key, LockedSchedule { current, stored, older: Vec::new(), rearm: false });
            return;
        };
        let old = std::mem::replace(&mut locked.current.revision, revision);
        if old.schedule.on.is_some() || locked.current.revision.schedule.on.is_some() {
            self.changed_subscriptions.insert(old.key);
        }
        locked.older.push(old);
    }

    /// For schedules whose rows the caller has deleted. `listening` are those that started on events.
    pub fn remove_schedules(&mut self, keys: &[ScheduleKey], listening: &[ScheduleKey]) {
        keys.iter().for_each(|key| drop(self.schedules.remove(key)));
        self.removed.extend(keys);
        self.changed_subscriptions.extend(listening);
    }

    /// Gives a locked schedule's actor its wake-up time, whether or not anything changes.
    pub fn rearm_locked(&mut self, key: ScheduleKey) {
        self.schedules.entry(key).and_modify(|locked| locked.rearm = true);
    }

    /// Leaves a locked schedule's row as it is, whatever has been decided about it.
    pub fn discard_changes(&mut self, key: ScheduleKey) {
        self.schedules.remove(&key);
    }

    /// Gives these schedules' actors their wake-up times from the store.
    pub fn rearm(&mut self, keys: BTreeSet<ScheduleKey>) -> Result<()> {
        let found = schedules::by_key(self.sql, self.node.store.catalog(), &Vec::from_iter(keys.iter().copied()))?;
        let mut gone = keys;
        found.iter().for_each(|current| _ = gone.remove(&current.revision.key));
        self.effects.arms.extend(found.iter().map(Arm::of).chain(gone.into_iter().map(Arm::Remove)));
        Ok(())
    }

    /// Lets core decide about a schedule that is locked.
    pub fn decide<T>(&mut self, key: ScheduleKey, decide: impl FnOnce(&mut Decider) -> T) -> Result<T> {
        let revision = self.locked(key).revision.clone();
        self.decide_on(&revision, decide)
    }

    /// Lets core decide about a schedule that need be locked only if the decision depends on its state.
    pub fn decide_on<T>(&mut self, revision: &Arc<Revision>, decide: impl FnOnce(&mut Decider) -> T) -> Result<T> {
        let (key, schedule, settings) = (revision.key, &revision.schedule, &self.node.settings);
        let unknown = schedule.policies.exclude.iter().filter(|&name| self.calendars.iter().all(|it| it.name != *name));
        let loaded = calendars::named(self.sql, unknown)?;
        self.calendars.extend(loaded);

        let (mut unused_state, mut decisions) = (ScheduleState::default(), Decisions::default());
        let (state, older) = match self.schedules.get_mut(&key) {
            Some(locked) => (&mut locked.current.state, &locked.older[..]),
            None => (&mut unused_state, &[][..]),
        };
        let world = Surroundings {
            now: self.now,
            down_until: self.node.down_until(key.shard(), self.now),
            restored_at: self.node.controls.restored_at,
            calendars: &self.calendars,
            older,
            backlog_full: (settings.is_full)(schedule),
            most_queued: settings.most_queued,
            replay_budget: self.replay_budget,
        };
        let mut decider =
            Decider { revision, state, world, numbers: &mut self.node.numbers, decisions: &mut decisions };
        let decided = decide(&mut decider);
        self.replay_budget = decider.world.replay_budget;

        let paused_reason = decisions.paused_itself.then(|| state.details.paused_reason.clone());
        let older = older.to_vec();
        for run in decisions.runs {
            let revision = older.iter().find(|older| older.id == run.revision).unwrap_or(revision);
            if run.state.has_ended() {
                self.note_ending(&run, revision);
            }
            self.new_runs.push(StoredRun { run, revision: revision.clone() });
        }
        self.replaced.extend(decisions.replaced);
        if let Some(reason) = paused_reason {
            tracing::warn!(schedule = &*schedule.name, reason, "the schedule paused itself");
            let id = self.node.numbers.run_id(self.now);
            self.raise(key.shard(), || own_event::paused(id, key, &schedule.name, reason.as_deref()));
            self.audit("downbeat", "pause", &schedule.name, reason);
        }
        Ok(decided)
    }

    // Runs

    /// Writes the runs recorded so far, for a statement that must see them.
    pub fn insert_runs(&mut self) -> Result<()> {
        runs::insert(self.sql, self.new_runs[self.inserted..].iter().map(|new| &new.run))?;
        self.inserted = self.new_runs.len();
        Ok(())
    }

    pub fn with_revisions(&mut self, found: Vec<Run>) -> Result<Vec<StoredRun>> {
        runs::with_revisions(self.sql, self.node.store.catalog(), found)
    }

    pub fn take_replaced(&mut self) -> BTreeMap<RunId, RunId> {
        std::mem::take(&mut self.replaced)
    }

    /// For every ending, also of a run that is recorded as skipped or missed.
    pub fn note_ending(&mut self, run: &Run, revision: &Revision) {
        self.effects.endings[run.state as usize] += 1;
        let schedule = &*revision.schedule.name;
        self.node.run_log.note(run, schedule, self.now);
        self.raise(run.shard, || own_event::run_ended(run, schedule));
        // A run's salt is random, so this picks one ending in so many without counting any.
        let one_in = (self.node.settings.history.per_schedule / 10).clamp(1, 200) as i64;
        if run.id.salt % one_in == 0 {
            self.effects.to_trim.push((run.schedule, run.id.number));
        }
    }

    /// Has the owner of a stored run read it again.
    pub fn reread(&mut self, shard: Shard, number: i64, origin: Origin) {
        self.rereads.push((shard, number, origin));
    }

    /// Tells the owner of a stored run that it has ended.
    pub fn announce_ending(&mut self, ended: StoredRun) {
        self.ended_runs.push(ended);
    }

    pub fn count_deleted_runs(&mut self, count: usize) {
        self.deleted_runs += count;
    }

    // Events

    /// Raises one of Downbeat's own events, if any schedule may want it.
    fn raise(&mut self, shard: Shard, event: impl FnOnce() -> String) {
        if self.subscriptions.hears_own_events() {
            let event = event();
            if Event::from_json(event.as_bytes()).is_ok_and(|event| self.subscriptions.may_match_own(&event)) {
                self.inbox_of(shard).events.push(event);
            }
        }
    }

    /// What this transaction sends to the correlator that owns a shard.
    pub fn inbox_of(&mut self, shard: Shard) -> &mut InboxEvents {
        self.inbox.entry(shard).or_default()
    }

    pub fn send_to_inbox(&mut self, messages: &[Message]) -> Result<()> {
        self.effects.has_events |= messages.iter().any(|message| self.node.ownership.owns(message.shard));
        inbox::insert(
            self.sql,
            messages.iter().map(|message| (self.node.inbox_ids.number(self.database_time), message)),
        )
    }

    /// Adds to the journal of what became of events.
    pub fn note_event(&mut self, shard: Shard, entry: Entry) {
        self.effects.count_events(entry.fate.name(), 1);
        entry.append_to(self.journal.entry(shard).or_default());
    }

    pub fn set_aside(&mut self, record: SetAside) {
        self.effects.count_events(record.kind.name(), 1);
        self.keep_sample(record);
    }

    /// For a record that does not say what became of its event, and so is not counted as that.
    pub fn keep_sample(&mut self, record: SetAside) {
        let id = self.new_id();
        self.set_aside.push(SetAside { id, at: self.now, ..record });
    }

    // The rest

    pub fn audit(&mut self, actor: &str, action: &'static str, subject: &str, note: Option<String>) {
        let (id, actor, note) = (self.new_id(), storable_reason(actor), note.as_deref().map(storable_reason));
        self.audit.push(audit::Entry { id, actor, action, subject: subject.to_owned(), note });
    }

    /// Leaves work to the owner of `shard`. Returns the job's id.
    pub fn add_job(&mut self, shard: Shard, job: &Job) -> Result<i64> {
        let id = self.new_id();
        self.effects.has_jobs |= self.node.ownership.owns(shard);
        jobs::upsert(self.sql, JobRow { id, shard, due_at: self.now, node: None, json: job.to_json() })?;
        Ok(id)
    }

    /// Whether it has changed a trigger, or paused or resumed a schedule that has one.
    pub fn changes_subscriptions(&self) -> bool {
        !self.changed_subscriptions.is_empty() || self.schedules.values().any(LockedSchedule::pauses_subscription)
    }

    /// Writes all that is left. Returns its effects, and the revisions that it saved, which count once it has committed.
    pub fn finish(mut self) -> Result<(Effects, Vec<Arc<Revision>>)> {
        self.insert_runs()?;
        let (schedules_added, changed) = self.write_schedules()?;
        let runs_added = self.new_runs.len() as i64 - self.deleted_runs as i64;
        self.announce(&changed)?;
        let outgoing = std::mem::take(&mut self.inbox).into_iter();
        self.send_to_inbox(&Vec::from_iter(outgoing.flat_map(|(shard, events)| events.into_messages(shard))))?;
        let (numbers, now) = (&mut self.node.numbers, self.now);
        journal::insert(
            self.sql,
            now,
            self.journal.into_iter().map(|(shard, entries)| (numbers.number(now), shard, entries)),
        )?;
        set_aside::insert(self.sql, &self.set_aside)?;
        if !self.changed_subscriptions.is_empty() {
            settings::change_subscriptions(self.sql, self.changed_subscriptions.into_iter(), now)?;
        }
        if (schedules_added, runs_added) != (0, 0) {
            settings::add_to_tallies(self.sql, self.node.number, schedules_added, runs_added)?;
        }
        audit::insert(self.sql, now, self.audit)?;
        Ok((self.effects, self.saved))
    }

    /// Returns how many more schedules there are now, and the keys of those that changed.
    fn write_schedules(&mut self) -> Result<(i64, Vec<ScheduleKey>)> {
        let (mut new, mut updated) = (Vec::new(), Vec::new());
        for locked @ LockedSchedule { current, stored, .. } in self.schedules.values() {
            match stored {
                None => new.push(current),
                Some((revision, state)) if *revision == current.revision.id && *state == current.state => {}
                Some(_) => updated.push(current),
            }
            self.changed_subscriptions.extend(locked.pauses_subscription().then_some(current.revision.key));
        }
        schedules::insert(self.sql, new.iter().copied())?;
        schedules::update(self.sql, updated.iter().copied())?;
        let changed = new.iter().chain(&updated).map(|current| current.revision.key).collect();
        Ok((new.len() as i64 - self.removed.len() as i64, changed))
    }

    /// Tells each shard's owner what changed: this node through its effects, another through a notice.
    fn announce(&mut self, changed: &[ScheduleKey]) -> Result<()> {
        let mut in_hand = std::mem::take(&mut self.new_runs);
        in_hand.retain(|new| !new.run.state.has_ended() && !new.run.is_queued());
        in_hand.append(&mut self.ended_runs);
        let (rereads, removed) = (std::mem::take(&mut self.rereads), self.removed.clone());
        let keys = || changed.iter().chain(&removed).copied();
        let run_shards = in_hand.iter().map(|stored| stored.run.shard).chain(rereads.iter().map(|&(shard, ..)| shard));
        self.lock_shards(keys().map(ScheduleKey::shard).chain(run_shards))?;

        let mut elsewhere: BTreeMap<Shard, Notice> = BTreeMap::new();
        for key in keys() {
            match self.owns(key.shard()) {
                true => self.rearm_locked(key),
                false => elsewhere.entry(key.shard()).or_default().schedules.push(key),
            }
        }
        let arms = self.schedules.values().filter(|locked| locked.rearm).map(|locked| Arm::of(&locked.current));
        self.effects.arms.extend(arms.chain(removed.iter().copied().map(Arm::Remove)));

        for stored in in_hand {
            match self.owns(stored.run.shard) {
                true => self.effects.updates.push(RunUpdate::of(stored, Origin::Announced)),
                false => elsewhere.entry(stored.run.shard).or_default().runs.push(stored.run.id.number),
            }
        }
        let mut origins = BTreeMap::new();
        for (shard, number, origin) in rereads {
            match self.owns(shard) {
                true => drop(origins.insert(number, origin)),
                false => elsewhere.entry(shard).or_default().runs.push(number),
            }
        }
        let found = runs::by_number(self.sql, origins.keys().copied())?;
        for stored in self.with_revisions(found)? {
            let origin = origins[&stored.run.id.number];
            self.effects.updates.push(RunUpdate::of(stored, origin));
        }
        let (numbers, now) = (&mut self.node.numbers, self.now);
        notices::insert(self.sql, elsewhere.into_iter().map(|(shard, notice)| (numbers.number(now), shard, notice)))
    }
}

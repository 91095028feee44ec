//! One transaction in progress: the schedules that it has locked, and what it will write, in bulk, at the end.

mod finish;

use std::collections::BTreeMap;
use std::sync::Arc;

use downbeat_core::Time;
use downbeat_core::calendar::Calendar;
use downbeat_core::firing::{Decider, Decisions, Surroundings};
use downbeat_core::key::{RevisionId, ScheduleKey, Shard};
use downbeat_core::own_event;
use downbeat_core::run::{Run, storable_reason};
use downbeat_core::run_id::RunId;
use downbeat_core::schedule::Revision;
use downbeat_core::state::ScheduleState;

use super::books::Books;
use super::effects::{Effects, Origin};
use super::events::EventRecords;
use super::mail::Mail;
use crate::error::{Refusal, Result};
use crate::query::calendars_named;
use crate::sql::{Sql, params};
use crate::tables::runs::{self, StoredRun};
use crate::tables::schedules::{self, Standing};

/// How many runs the replays in one transaction may record between them.
const REPLAY_BUDGET: usize = 1000;

pub struct Account {
    pub standing: Standing,
    /// As its row has it. Nothing for a schedule that has no row yet.
    pub stored: Option<(RevisionId, ScheduleState)>,
    /// The earlier revisions that its replays draw on.
    pub older: Vec<Arc<Revision>>,
    /// Its actor needs a wake-up time even if nothing changes.
    pub rearm: bool,
}

/// What the ledger takes on once the transaction has committed.
#[derive(Default)]
pub struct Outcome {
    pub effects: Effects,
    pub saved: Vec<Arc<Revision>>,
    pub mailed_itself: bool,
    /// Schedules whose history may have outgrown its limit, each with a run that just ended.
    pub to_trim: Vec<(ScheduleKey, i64)>,
}

pub struct Work<'a> {
    pub sql: &'a mut Sql,
    pub books: &'a mut Books,
    pub now: Time,
    pub accounts: BTreeMap<ScheduleKey, Account>,
    pub outcome: Outcome,
    pub mail: BTreeMap<Shard, Mail>,
    /// Runs that are to be cancelled, each with the run that replaces it.
    pub replaced: Vec<(RunId, RunId)>,
    /// Stored runs that their holder must read again.
    pub changed_runs: Vec<(Shard, i64, Origin)>,
    pub removed: Vec<ScheduleKey>,
    pub event_records: EventRecords,
    pub schedules_added: i64,
    pub runs_added: i64,
    new_runs: Vec<StoredRun>,
    inserted: usize,
    calendars: Vec<Calendar>,
    replay_budget: usize,
    /// Which shards are locked, and whether each is this node's.
    locks: [Option<bool>; Shard::COUNT],
    audit: Vec<(String, &'static str, String, Option<String>)>,
}

impl<'a> Work<'a> {
    pub fn new(sql: &'a mut Sql, books: &'a mut Books, now: Time) -> Work<'a> {
        Work {
            sql,
            books,
            now,
            accounts: BTreeMap::new(),
            outcome: Outcome::default(),
            mail: BTreeMap::new(),
            replaced: Vec::new(),
            changed_runs: Vec::new(),
            removed: Vec::new(),
            event_records: EventRecords::default(),
            schedules_added: 0,
            runs_added: 0,
            new_runs: Vec::new(),
            inserted: 0,
            calendars: Vec::new(),
            replay_budget: REPLAY_BUDGET,
            locks: [None; Shard::COUNT],
            audit: Vec::new(),
        }
    }

    /// Locks schedules, in the order of their keys. One that is gone is left out.
    pub fn open(&mut self, keys: impl IntoIterator<Item = ScheduleKey>) -> Result<()> {
        let mut keys: Vec<_> = keys.into_iter().filter(|key| !self.accounts.contains_key(key)).collect();
        keys.sort_unstable();
        keys.dedup();
        for standing in schedules::by_key(self.sql, self.books.store.catalog(), &keys, schedules::LOCK)? {
            let drawn_on = standing.state.extra.replays.iter().map(|replay| replay.revision);
            let older = drawn_on.filter(|&id| id != standing.revision.id).collect::<Vec<_>>();
            let older = self.books.store.catalog().get(self.sql, older)?.into_values().collect();
            let stored = Some((standing.revision.id, standing.state.clone()));
            self.accounts.insert(standing.revision.key, Account { standing, stored, older, rearm: false });
        }
        Ok(())
    }

    pub fn open_named(&mut self, name: &str) -> Result<ScheduleKey, Refusal> {
        let key = schedules::key_of(self.sql, name)?;
        self.open(key)?;
        key.filter(|key| self.accounts.contains_key(key)).ok_or_else(|| Refusal::no_schedule(name))
    }

    /// Lets core decide about a schedule that is open.
    pub fn decide<T>(&mut self, key: ScheduleKey, decide: impl FnOnce(&mut Decider) -> T) -> Result<T> {
        let revision = self.accounts[&key].standing.revision.clone();
        self.decide_on(&revision, decide)
    }

    /// Lets core decide about a schedule that need be open only if the decision depends on its state.
    pub fn decide_on<T>(&mut self, revision: &Arc<Revision>, decide: impl FnOnce(&mut Decider) -> T) -> Result<T> {
        let (key, schedule, settings) = (revision.key, &revision.schedule, &self.books.settings);
        let unknown =
            schedule.policies.exclude.iter().filter(|&name| self.calendars.iter().all(|known| known.name != *name));
        let loaded = calendars_named(self.sql, unknown)?;
        self.calendars.extend(loaded);
        let (mut unused_state, mut decisions) = (ScheduleState::default(), Decisions::default());
        let (state, older) = match self.accounts.get_mut(&key) {
            Some(account) => (&mut account.standing.state, &account.older[..]),
            None => (&mut unused_state, &[][..]),
        };
        let world = Surroundings {
            now: self.now,
            down_until: self.books.down_until(key.shard(), self.now),
            restored_at: self.books.restored_at,
            calendars: &self.calendars,
            older,
            backlog_full: (settings.is_full)(schedule),
            most_queued: settings.most_queued,
            replay_budget: self.replay_budget,
        };
        let mut decider =
            Decider { revision, state, world, numbers: &mut self.books.numbers, decisions: &mut decisions };
        let decided = decide(&mut decider);
        self.replay_budget = decider.world.replay_budget;
        let paused_reason = decisions.paused_itself.then(|| state.extra.paused_reason.clone());
        let older = older.to_vec();
        for run in decisions.runs {
            let revision = older.iter().find(|older| older.id == run.revision).unwrap_or(revision);
            self.record(run, revision);
        }
        self.replaced.extend(decisions.replaced);
        if let Some(reason) = paused_reason {
            tracing::warn!(schedule = &*schedule.name, reason, "the schedule paused itself");
            let id = self.books.numbers.run_id(self.now);
            self.raise(key.shard(), || own_event::paused(id, key, &schedule.name, reason.as_deref()));
            self.audit("downbeat", "pause", &schedule.name, reason);
        }
        Ok(decided)
    }

    fn record(&mut self, run: Run, revision: &Arc<Revision>) {
        if run.state.has_ended() {
            self.note_ending(&run, revision);
        }
        self.new_runs.push(StoredRun { run, revision: revision.clone() });
    }

    /// Writes the runs recorded so far, for a statement that must see them.
    pub fn insert_runs(&mut self) -> Result<()> {
        runs::insert(self.sql, self.new_runs[self.inserted..].iter().map(|new| &new.run))?;
        self.inserted = self.new_runs.len();
        Ok(())
    }

    pub fn audit(&mut self, actor: &str, action: &'static str, subject: &str, note: Option<String>) {
        self.audit.push((storable_reason(actor), action, subject.to_owned(), note.as_deref().map(storable_reason)));
    }

    /// Keeps these shards from changing hands until the commit, so that [`Work::holds`] stays true.
    pub fn lock_shards(&mut self, shards: impl IntoIterator<Item = Shard>) -> Result<()> {
        let mut ours = Vec::new();
        for shard in shards {
            if self.locks[shard.index()].is_none() {
                self.locks[shard.index()] = Some(false);
                if let Some(holding) = self.books.holding(shard) {
                    ours.push(params![shard, self.books.node, holding.term]);
                }
            }
        }
        let select =
            "SELECT shard FROM shards s {and rows} WHERE shard = $1 AND node = $2 AND term = $3 {lock SHARE OF s}";
        for shard in self.sql.bulk_query(select, ours, |row| row.get::<Shard>())? {
            self.locks[shard.index()] = Some(true);
        }
        Ok(())
    }

    /// Whether a shard that has been locked is this node's.
    pub fn holds(&self, shard: Shard) -> bool {
        self.locks[shard.index()] == Some(true)
    }

    /// Makes every node load the event triggers again before it next takes an event.
    pub fn change_filters(&mut self) -> Result<()> {
        self.sql.execute("UPDATE settings SET filters = filters + 1", &[])
    }
}

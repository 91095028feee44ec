//! One transaction in progress: the schedules that it has locked, and what it will write, in bulk, at the end.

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
use super::effects::{Arm, Effects, Origin, Ticket};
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
                ours.extend(self.books.holding(shard).map(|holding| params![shard, self.books.node, holding.term]));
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

    pub fn finish(mut self) -> Result<Outcome> {
        self.insert_runs()?;
        while self.cancel_replaced()? || self.give_turns()? {
            self.insert_runs()?;
        }
        self.runs_added += self.new_runs.len() as i64;
        let accounts = std::mem::take(&mut self.accounts);
        let changed = self.write_accounts(&accounts)?;
        self.announce(&accounts, &changed)?;
        self.send_mail()?;
        self.write_tally_and_audit()?;
        Ok(self.outcome)
    }

    fn write_accounts<'s>(&mut self, accounts: &'s BTreeMap<ScheduleKey, Account>) -> Result<Vec<&'s Account>> {
        let is_changed = |Account { standing, stored, .. }: &&Account| {
            stored
                .as_ref()
                .is_none_or(|(revision, state)| *revision != standing.revision.id || *state != standing.state)
        };
        let changed: Vec<&Account> = accounts.values().filter(is_changed).collect();
        let standings =
            |stored: bool| changed.iter().filter(move |a| a.stored.is_some() == stored).map(|a| &a.standing);
        schedules::insert(self.sql, standings(false))?;
        schedules::update(self.sql, standings(true))?;
        let listener_paused_or_resumed = |Account { standing, stored, .. }: &&Account| {
            standing.revision.schedule.on.is_some()
                && stored.as_ref().is_some_and(|(_, state)| state.paused != standing.state.paused)
        };
        if changed.iter().any(listener_paused_or_resumed) {
            self.change_filters()?;
        }
        Ok(changed)
    }

    /// Makes every node load the event triggers again before it next takes an event.
    pub fn change_filters(&mut self) -> Result<()> {
        self.sql.execute("UPDATE settings SET filters = filters + 1", &[])
    }

    /// Tells each shard's holder what changed: this node through its effects, another through its inbox.
    fn announce(&mut self, accounts: &BTreeMap<ScheduleKey, Account>, changed: &[&Account]) -> Result<()> {
        let mut to_send = std::mem::take(&mut self.new_runs);
        to_send.retain(|new| !new.run.state.has_ended() && !new.run.is_queued());
        let (changed_runs, removed) = (std::mem::take(&mut self.changed_runs), std::mem::take(&mut self.removed));
        let keys = || changed.iter().map(|account| account.standing.revision.key).chain(removed.iter().copied());
        let run_shards = to_send.iter().map(|new| new.run.shard).chain(changed_runs.iter().map(|(shard, ..)| *shard));
        self.lock_shards(keys().map(ScheduleKey::shard).chain(run_shards))?;
        for key in keys().filter(|key| !self.holds(key.shard())).collect::<Vec<_>>() {
            self.mail.entry(key.shard()).or_default().schedules.push(key);
        }
        let to_arm = changed
            .iter()
            .copied()
            .filter(|account| !account.rearm && self.holds(account.standing.revision.key.shard()));
        let arms =
            to_arm.chain(accounts.values().filter(|account| account.rearm)).map(|account| Arm::of(&account.standing));
        let arms: Vec<Arm> = arms.chain(removed.iter().copied().map(Arm::Remove)).collect();
        self.outcome.effects.arms.extend(arms);
        let mut to_read = BTreeMap::new();
        for new in to_send {
            match self.holds(new.run.shard) {
                true => self.outcome.effects.tickets.push(Ticket::of(new, Origin::Announced)),
                false => self.mail.entry(new.run.shard).or_default().runs.push(new.run.id.number),
            }
        }
        for (shard, number, origin) in changed_runs {
            match self.holds(shard) {
                true => drop(to_read.insert(number, origin)),
                false => self.mail.entry(shard).or_default().runs.push(number),
            }
        }
        let read = runs::by_number(self.sql, to_read.keys().copied(), "")?;
        for stored in runs::with_revisions(self.sql, self.books.store.catalog(), read)? {
            let origin = to_read[&stored.run.id.number];
            self.outcome.effects.tickets.push(Ticket::of(stored, origin));
        }
        Ok(())
    }

    fn write_tally_and_audit(&mut self) -> Result<()> {
        if (self.schedules_added, self.runs_added) != (0, 0) {
            let tally = params![u32::from(self.books.number), self.schedules_added, self.runs_added];
            self.sql
                .execute("UPDATE tallies SET schedules = schedules + $2, runs = runs + $3 WHERE node = $1", &tally)?;
        }
        let rows = self.audit.drain(..).map(|(actor, action, subject, note)| {
            params![self.books.numbers.number(self.now), self.now, actor, action, subject, note]
        });
        self.sql.bulk("INSERT INTO audit {values $1, $2, $3, $4, $5, $6}", rows)
    }
}

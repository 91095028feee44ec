//! The index of waiting events and duplicate keys that a holder keeps in memory, and rebuilds from the store.
//!
//! A transaction changes it before it commits. If the commit does not happen, the shards that it touched are thrown
//! away and loaded again.

use std::collections::BTreeSet;

use downbeat_core::Time;
use downbeat_core::key::{RevisionId, ScheduleKey, Shard};
use downbeat_core::on::{Outcome, Pool};
use rustc_hash::FxHashMap;

use super::filters::{Filters, Listener, Prepared};
use super::recent::Recent;
use super::round::{Past, Round};
use super::seen::Seen;
use crate::error::Result;
use crate::ledger::books::{Books, LedgerSettings};
use crate::ledger::holding::Loaded;
use crate::ledger::mail::{Mail, MailedMatch};
use crate::ledger::work::Work;
use crate::sql::{Cell, Sql, params};
use crate::tables::journal::{DuplicateKey, Entry};

const ROWS_PER_PAGE: usize = 5000;

struct Collecting {
    revision: RevisionId,
    pool: Pool,
    /// Its entry in `deadlines`.
    wake: Option<Time>,
}

#[derive(Default)]
pub struct Joins {
    pub(super) seen: Seen,
    pub(super) recent: Recent,
    pools: FxHashMap<Shard, FxHashMap<ScheduleKey, Collecting>>,
    deadlines: BTreeSet<(Time, Shard, ScheduleKey)>,
    waiting: FxHashMap<ScheduleKey, usize>,
    /// For schedules whose events have moved between shards, the move that their keys were gathered for.
    gathered: FxHashMap<ScheduleKey, Time>,
    touched: BTreeSet<Shard>,
    unconfirmed_keys: Vec<DuplicateKey>,
}

impl Joins {
    pub fn confirm(&mut self) {
        self.touched.clear();
        self.unconfirmed_keys.clear();
    }

    pub fn abandon(&mut self, books: &mut Books) {
        self.unconfirmed_keys.drain(..).for_each(|key| self.seen.remove(&key));
        for shard in std::mem::take(&mut self.touched) {
            self.unload(shard, books);
        }
    }

    fn unload(&mut self, shard: Shard, books: &mut Books) {
        self.forget(shard);
        if let Some(holding) = &mut books.holdings[shard.index()] {
            holding.loaded = holding.loaded.min(Loaded::DuplicateKeys);
        }
    }

    pub fn forget(&mut self, shard: Shard) {
        for (key, Collecting { pool, wake, .. }) in self.pools.remove(&shard).unwrap_or_default() {
            if let Some(wake) = wake {
                self.deadlines.remove(&(wake, shard, key));
            }
            self.count(key, pool.len(), 0);
        }
    }

    pub fn waiting(&self) -> usize {
        self.waiting.values().sum()
    }

    pub(super) fn waiting_at(&self, key: ScheduleKey) -> usize {
        self.waiting.get(&key).copied().unwrap_or(0)
    }

    pub fn next_deadline(&self) -> Option<Time> {
        self.deadlines.first().map(|&(at, ..)| at)
    }

    pub(super) fn due(&self, now: Time) -> impl Iterator<Item = (Shard, ScheduleKey)> {
        self.deadlines.iter().take_while(move |&&(at, ..)| at <= now).map(|&(_, shard, key)| (shard, key))
    }

    /// Returns false for a duplicate. The note that was made when the event was accepted at `accepted_at` is its own.
    pub(super) fn note_key(&mut self, key: DuplicateKey, now: Time, accepted_at: Option<Time>) -> bool {
        let is_new = self.seen.insert(key, now, accepted_at);
        if is_new {
            self.unconfirmed_keys.push(key);
        }
        is_new
    }

    pub fn age_duplicate_keys(&mut self, now: Time, settings: &LedgerSettings) -> Time {
        self.seen.age(now, settings.duplicate_window, settings.most_duplicate_keys)
    }

    /// Changes one pool, and keeps the counts and deadlines in step. It is not woken again before `rest_until`.
    pub(super) fn change(
        &mut self,
        shard: Shard,
        listener: &Listener,
        rest_until: Time,
        change: impl FnOnce(&mut Pool, &mut Vec<Outcome>),
    ) -> Vec<Outcome> {
        self.touched.insert(shard);
        let (key, pools) = (listener.revision.key, self.pools.entry(shard).or_default());
        let new =
            || Collecting { revision: listener.revision.id, pool: Pool::new(listener.trigger.clone()), wake: None };
        let Collecting { pool, wake, .. } = pools.entry(key).or_insert_with(new);
        let (before, mut outcomes) = (pool.len(), Vec::new());
        change(pool, &mut outcomes);
        let after = pool.len();
        let next = pool.next_deadline().filter(|_| !pool.is_empty()).map(|next| next.max(rest_until));
        if next != *wake {
            if let Some(old) = std::mem::replace(wake, next) {
                self.deadlines.remove(&(old, shard, key));
            }
            if let Some(next) = next {
                self.deadlines.insert((next, shard, key));
            }
        }
        if after == 0 {
            pools.remove(&key);
        }
        self.count(key, before, after);
        outcomes
    }

    fn count(&mut self, key: ScheduleKey, before: usize, after: usize) {
        let waiting = self.waiting.entry(key).or_default();
        *waiting = *waiting + after - before;
        if *waiting == 0 {
            self.waiting.remove(&key);
        }
    }

    /// Unloads the shards that hold events for a definition that is no longer current.
    pub fn follow(&mut self, filters: &Filters, sql: &mut Sql, books: &mut Books) -> Result<()> {
        let is_current = |(&key, collecting): (&ScheduleKey, &Collecting)| {
            filters.listener(key).is_some_and(|listener| listener.revision.id == collecting.revision)
        };
        let stale: Vec<Shard> =
            self.pools.iter().filter(|(_, pools)| !pools.iter().all(is_current)).map(|(&shard, _)| shard).collect();
        stale.into_iter().for_each(|shard| self.unload(shard, books));
        if books.store.is_exclusive() {
            return Ok(());
        }
        // A redelivery now comes to another shard than the first copy did, so every node needs all of that schedule's keys.
        let horizon = (books.settings.node_clock)() - books.settings.duplicate_window;
        let moves = filters
            .listeners()
            .filter_map(|listener| Some((listener.revision.key, listener.rerouted_at.filter(|&at| at > horizon)?)));
        let moves: FxHashMap<_, _> = moves.collect();
        if moves.iter().any(|(key, at)| self.gathered.get(key) != Some(at)) {
            self.read_journal(sql, "", |entry| moves.contains_key(&entry.schedule))?;
        }
        self.gathered = moves;
        Ok(())
    }

    pub fn load_duplicate_keys(&mut self, sql: &mut Sql, shard: Shard) -> Result<()> {
        self.read_journal(sql, &format!("shard = {} AND", shard.0), |_| true)
    }

    fn read_journal(&mut self, sql: &mut Sql, condition: &str, wanted: impl Fn(&Entry) -> bool) -> Result<()> {
        let select = format!("SELECT id, at, entries FROM journal WHERE {condition} id > $1 ORDER BY id LIMIT $2");
        let mut after = 0;
        loop {
            let page = sql.query(&select, &params![after, ROWS_PER_PAGE], |row| {
                let (id, at) = (row.get::<i64>()?, row.get()?);
                if let Cell::Bytes(entries) = row.cell()? {
                    for key in Entry::all_in(entries).filter(&wanted).filter_map(|entry| entry.key) {
                        self.seen.load(key, at);
                    }
                }
                Ok(id)
            })?;
            let Some(&last) = page.get(ROWS_PER_PAGE - 1) else { return Ok(()) };
            after = last;
        }
    }

    /// Offers a shard's waiting events again, in order, which rebuilds its pools.
    pub fn load_waiting(&mut self, work: &mut Work, shard: Shard) -> Result<()> {
        work.lock_shards([shard])?;
        if !work.holds(shard) {
            return Ok(());
        }
        let select = "SELECT id, schedule, routing, arrived_at, event FROM waiting WHERE shard = $1 AND id > $2 ORDER BY id LIMIT $3";
        let mut after = 0;
        loop {
            let page = work.sql.query(select, &params![shard, after, ROWS_PER_PAGE], |row| {
                Ok((row.get()?, row.get()?, row.get()?, row.get()?, row.bytes()?.unwrap_or_default().to_vec()))
            })?;
            let last = page.get(ROWS_PER_PAGE - 1).map(|&(id, ..)| id);
            let mut round = Round::new(work, self);
            for (id, key, routing, arrived_at, json) in page {
                round.restore(shard, id, key, routing, arrived_at, &json)?;
            }
            round.finish()?;
            let Some(last) = last else { return Ok(()) };
            after = last;
        }
    }

    /// Each of `mail` comes with the time at which it was sent.
    pub fn take_mail<'m>(&mut self, work: &mut Work, mail: impl Iterator<Item = (Time, &'m Mail)>) -> Result<()> {
        let (filters, restored_at) = (work.books.filters.clone(), work.books.restored_at);
        let mut round = Round::new(work, self);
        for (sent_at, mail) in mail {
            let before_restore = Some(sent_at).filter(|&at| at < restored_at);
            for MailedMatch { schedule, event, accepted_at, replayed, arrived_at } in &mail.matches {
                if let Some(event) = round.read_or_set_aside("the inbox", event.get().as_bytes()) {
                    let arrived_at = arrived_at.or(before_restore);
                    round.take_for(
                        *schedule,
                        event,
                        Past { accepted_at: *accepted_at, replayed: *replayed, arrived_at },
                    );
                }
            }
            for json in &mail.events {
                if let Some(event) = round.read_or_set_aside("emit", json.as_bytes()) {
                    round.take(&Prepared { arrived_at: before_restore, ..filters.prepare(event) });
                }
            }
        }
        round.finish()
    }
}

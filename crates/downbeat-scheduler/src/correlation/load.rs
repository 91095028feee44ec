//! How much of each owned shard the correlator has in memory, and reading the rest a page at a time.

use downbeat_core::Time;
use downbeat_core::key::{ScheduleKey, Shard, ShardSet};
use downbeat_core::run_id::Numbers;
use downbeat_store::tables::journal::{self, Entry};
use downbeat_store::tables::waiting;
use downbeat_store::{Result, Sql};
use rustc_hash::FxHashMap;

use super::buffers::Buffers;
use super::dedup::DuplicateKeys;

const JOURNAL_ROWS_PER_PAGE: usize = 5000;
const WAITING_ROWS_PER_PAGE: usize = 20_000;
const START: (Shard, i64) = (Shard(0), i64::MIN);

/// Shards whose rows in a table are being read, in order of shard and id.
struct Scan {
    shards: ShardSet,
    after: (Shard, i64),
}

impl Default for Scan {
    fn default() -> Scan {
        Scan { shards: ShardSet::default(), after: START }
    }
}

impl Scan {
    /// Each of `shards` is read from its beginning.
    fn add(&mut self, shards: ShardSet) {
        self.shards.extend(shards.iter());
        if shards.contains(self.after.0) {
            self.after.1 = i64::MIN;
        }
    }

    /// `last` is the last row of a full page. Shards that were added behind the cursor are left for the next pass.
    fn advance(&mut self, last: Option<(Shard, i64)>) {
        let from = self.after.0;
        self.shards.retain(|shard| shard < from || last.is_some_and(|(reached, _)| shard >= reached));
        self.after = last.unwrap_or(START);
    }
}

#[derive(Default)]
pub struct Load {
    owned: ShardSet,
    keys: Scan,
    waiting: Scan,
    /// A redelivery to a schedule whose events have moved comes to another shard than the first copy did, so every
    /// node reads all of that schedule's keys. Each has the time of its move, and whether that is done.
    rerouted: FxHashMap<ScheduleKey, (Time, bool)>,
    rerouted_keys: Scan,
}

impl Load {
    pub fn is_done(&self) -> bool {
        self.keys.shards.is_empty() && self.waiting.shards.is_empty() && !self.is_gathering()
    }

    pub fn is_gathering(&self) -> bool {
        !self.rerouted_keys.shards.is_empty()
    }

    /// Whether backlogs are being filled, and so are not yet in order.
    pub fn is_listing(&self) -> bool {
        self.keys.shards.is_empty() && !self.waiting.shards.is_empty()
    }

    pub fn loaded(&self) -> ShardSet {
        self.owned.iter().filter(|&shard| self.is_loaded(shard)).collect()
    }

    pub fn is_loaded(&self, shard: Shard) -> bool {
        self.owned.contains(shard) && !self.waiting.shards.contains(shard)
    }

    /// Whether an event can be decided on here and now. One that starts a run by itself needs no waiting events.
    pub fn can_take(&self, shard: Shard, key: ScheduleKey, is_stateless: bool) -> bool {
        let unread = if is_stateless { self.keys.shards } else { self.waiting.shards };
        let lacks_keys = self.is_gathering() && self.rerouted.get(&key).is_some_and(|&(_, is_done)| !is_done);
        self.owned.contains(shard) && !unread.contains(shard) && !lacks_keys
    }

    pub fn adopt(&mut self, shards: ShardSet) {
        self.owned.extend(shards.iter());
        self.keys.add(shards);
        self.waiting.add(shards);
    }

    pub fn disown(&mut self, shards: ShardSet) {
        for set in [&mut self.owned, &mut self.keys.shards, &mut self.waiting.shards] {
            set.retain(|shard| !shards.contains(shard));
        }
    }

    pub fn list_again(&mut self, mut shards: ShardSet) {
        shards.retain(|shard| self.owned.contains(shard));
        self.waiting.add(shards);
    }

    pub fn follow(&mut self, rerouted: impl Iterator<Item = (ScheduleKey, Time)>) {
        let known = std::mem::take(&mut self.rerouted);
        for (key, at) in rerouted {
            let same = known.get(&key).filter(|&&(known_at, _)| known_at == at);
            if same.is_none() {
                self.rerouted_keys = Scan { shards: Shard::all().collect(), after: START };
            }
            self.rerouted.insert(key, same.copied().unwrap_or((at, false)));
        }
    }

    pub fn step(
        &mut self,
        sql: &mut Sql,
        keys: &mut DuplicateKeys,
        buffers: &mut Buffers,
        ids: &mut Numbers,
    ) -> Result<()> {
        if !self.keys.shards.is_empty() {
            read_keys(sql, &mut self.keys, keys, |_| true)
        } else if !self.waiting.shards.is_empty() {
            let rows = waiting::list(sql, self.waiting.shards, self.waiting.after, WAITING_ROWS_PER_PAGE)?;
            for row in &rows {
                ids.pass(row.id);
                buffers.defer(row.schedule, row.shard, row.id, row.bytes);
            }
            self.waiting.advance(rows.get(WAITING_ROWS_PER_PAGE - 1).map(|row| (row.shard, row.id)));
            if self.waiting.shards.is_empty() {
                buffers.sort_backlogs();
            }
            Ok(())
        } else {
            read_keys(sql, &mut self.rerouted_keys, keys, |entry| self.rerouted.contains_key(&entry.schedule))?;
            let is_gathered = !self.is_gathering();
            self.rerouted.values_mut().for_each(|(_, is_done)| *is_done |= is_gathered);
            Ok(())
        }
    }
}

fn read_keys(sql: &mut Sql, scan: &mut Scan, keys: &mut DuplicateKeys, wanted: impl Fn(&Entry) -> bool) -> Result<()> {
    let last = journal::scan(sql, scan.shards, scan.after, JOURNAL_ROWS_PER_PAGE, |at, entries| {
        Entry::all_in(entries).filter(&wanted).filter_map(|entry| entry.key).for_each(|key| keys.load(key, at));
    })?;
    scan.advance(last);
    Ok(())
}

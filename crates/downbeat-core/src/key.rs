//! Shards, and the integer keys that stored things go by.

use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

/// One of the 256 parts that nodes divide the work into.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Shard(pub u8);

const SERIAL_BITS: u32 = 40;

impl Shard {
    pub const COUNT: usize = 256;

    pub fn all() -> impl Iterator<Item = Shard> {
        (0..=u8::MAX).map(Shard)
    }

    /// Part of the store format: the same bytes give the same shard in every release.
    pub fn of(bytes: &[u8]) -> Shard {
        Shard(xxhash_rust::xxh3::xxh3_64(bytes).to_le_bytes()[0])
    }

    pub fn index(self) -> usize {
        usize::from(self.0)
    }

    /// A key that leads with this shard, so that a shard is one range of a primary key.
    pub fn key(self, serial: i64) -> i64 {
        i64::from(self.0) << SERIAL_BITS | serial
    }

    pub fn keys(self) -> RangeInclusive<i64> {
        self.key(0)..=self.key((1 << SERIAL_BITS) - 1)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ShardSet([u64; Shard::COUNT / 64]);

impl ShardSet {
    pub fn contains(self, shard: Shard) -> bool {
        self.0[shard.index() / 64] >> (shard.index() % 64) & 1 == 1
    }

    pub fn insert(&mut self, shard: Shard) {
        self.0[shard.index() / 64] |= 1 << (shard.index() % 64);
    }

    pub fn remove(&mut self, shard: Shard) {
        self.0[shard.index() / 64] &= !(1 << (shard.index() % 64));
    }

    pub fn is_empty(self) -> bool {
        self == ShardSet::default()
    }

    /// In order.
    pub fn iter(self) -> impl DoubleEndedIterator<Item = Shard> {
        (0..=u8::MAX).map(Shard).filter(move |&shard| self.contains(shard))
    }

    pub fn retain(&mut self, keep: impl Fn(Shard) -> bool) {
        *self = self.iter().filter(|&shard| keep(shard)).collect();
    }
}

impl Extend<Shard> for ShardSet {
    fn extend<I: IntoIterator<Item = Shard>>(&mut self, shards: I) {
        shards.into_iter().for_each(|shard| self.insert(shard));
    }
}

impl FromIterator<Shard> for ShardSet {
    fn from_iter<I: IntoIterator<Item = Shard>>(shards: I) -> ShardSet {
        let mut set = ShardSet::default();
        set.extend(shards);
        set
    }
}

/// A schedule, from its creation to its deletion. Never used again, even for the same name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ScheduleKey(pub i64);

impl ScheduleKey {
    pub fn shard(self) -> Shard {
        Shard((self.0 >> SERIAL_BITS) as u8)
    }
}

/// One saved definition of a schedule. What it names never changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct RevisionId(pub i64);

/// How many shards `node` should hold, given how many each live node holds now. Those that hold the most keep the
/// remainder, so as few as possible move.
pub fn fair_share(node: i64, holdings: &[(i64, usize)]) -> usize {
    let Some(&(_, held)) = holdings.iter().find(|(id, _)| *id == node) else { return 0 };
    let ahead = holdings.iter().filter(|&&(id, count)| count > held || (count == held && id < node)).count();
    Shard::COUNT / holdings.len() + usize::from(ahead < Shard::COUNT % holdings.len())
}

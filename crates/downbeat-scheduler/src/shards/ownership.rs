//! Which shards are this node's, and under which terms.

use downbeat_core::Time;
use downbeat_core::key::{Shard, ShardSet};
use downbeat_store::Share;

/// For each shard, the term that its row must still have for a write to count as this node's.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OwnedShards(Vec<Option<i64>>);

impl Default for OwnedShards {
    fn default() -> OwnedShards {
        OwnedShards(vec![None; Shard::COUNT])
    }
}

impl OwnedShards {
    pub fn term(&self, shard: Shard) -> Option<i64> {
        self.0[shard.index()]
    }

    pub fn shards(&self) -> ShardSet {
        Shard::all().filter(|&shard| self.term(shard).is_some()).collect()
    }
}

pub struct Ownership {
    node: i64,
    owned: OwnedShards,
    /// When each owned shard was last without an owner.
    since: Vec<Time>,
    /// Leased, but not yet adopted.
    wanted: ShardSet,
    /// No longer owned, and not yet released. What the correlator has decided for these can still be committed.
    releasing: ShardSet,
}

impl Ownership {
    pub fn new() -> Ownership {
        let (wanted, releasing) = Default::default();
        Ownership { node: 0, owned: OwnedShards::default(), since: vec![Time::MIN; Shard::COUNT], wanted, releasing }
    }

    pub fn node(&self) -> i64 {
        self.node
    }

    pub fn owned(&self) -> &OwnedShards {
        &self.owned
    }

    pub fn owns(&self, shard: Shard) -> bool {
        self.owned.term(shard).is_some()
    }

    pub fn takes_changes_for(&self, shard: Shard) -> bool {
        self.owns(shard) || self.releasing.contains(shard)
    }

    pub fn since(&self, shard: Shard) -> Time {
        if self.owns(shard) { self.since[shard.index()] } else { Time::MIN }
    }

    pub fn wanted(&self) -> ShardSet {
        self.wanted
    }

    pub fn follow(&mut self, share: &Share) {
        let is_same_node = std::mem::replace(&mut self.node, share.node) == share.node;
        let mut releasing = ShardSet::from_iter(share.surplus.iter().copied());
        releasing.retain(|shard| is_same_node && self.takes_changes_for(shard));
        self.releasing = releasing;
        self.wanted = share.keep.iter().copied().collect();
        for shard in Shard::all() {
            if !is_same_node || !self.wanted.contains(shard) {
                self.owned.0[shard.index()] = None;
            } else if self.owns(shard) {
                self.wanted.remove(shard);
            }
        }
    }

    /// Each comes with its new term, and when it was last without an owner.
    pub fn adopt(&mut self, shards: &[(Shard, i64, Time)]) {
        self.wanted = ShardSet::default();
        for &(shard, term, since) in shards {
            self.owned.0[shard.index()] = Some(term);
            self.since[shard.index()] = since;
        }
    }

    /// Gives up all that is known of the shards, so that they are adopted and loaded again.
    pub fn distrust(&mut self) {
        self.wanted.extend(std::mem::take(&mut self.owned).shards().iter());
        self.releasing = ShardSet::default();
    }
}

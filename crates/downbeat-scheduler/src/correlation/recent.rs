//! The events that began waiting most recently. Most joins complete soon, and then need not read theirs back.
//! An event whose row has yet to be committed is always here.

use downbeat_core::key::ShardSet;
use rustc_hash::FxHashMap;

use super::arrival::Arrival;

const BYTES_PER_GENERATION: usize = 16 << 20;
const BYTES_BESIDE_THE_JSON: usize = 500;

/// By the id of the waiting row.
#[derive(Default)]
pub struct Recent {
    young: FxHashMap<i64, Arrival>,
    old: FxHashMap<i64, Arrival>,
    young_bytes: usize,
    /// The sequence number of the last changes that had rows of `old`.
    old_through: u64,
}

impl Recent {
    pub fn keep(&mut self, id: i64, arrival: Arrival) {
        self.young_bytes += arrival.body.json().len() + BYTES_BESIDE_THE_JSON;
        self.young.insert(id, arrival);
    }

    pub fn get(&self, id: i64) -> Option<&Arrival> {
        self.young.get(&id).or_else(|| self.old.get(&id))
    }

    pub fn take(&mut self, id: i64) -> Option<Arrival> {
        self.young.remove(&id).or_else(|| self.old.remove(&id))
    }

    pub fn forget(&mut self, shards: ShardSet) {
        for generation in [&mut self.young, &mut self.old] {
            generation.retain(|_, arrival| !shards.contains(arrival.shard));
        }
    }

    /// It is given the sequence numbers of the last changes that were decided, and that were settled.
    pub fn trim(&mut self, decided: u64, settled: u64) {
        if self.young_bytes > BYTES_PER_GENERATION && self.old_through <= settled {
            std::mem::swap(&mut self.young, &mut self.old);
            self.young.clear();
            (self.young_bytes, self.old_through) = (0, decided);
        }
    }
}

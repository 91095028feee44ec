//! The events that began waiting most recently. Most joins complete soon, and then need not read theirs back.

use rustc_hash::FxHashMap;

use super::round::Arrival;

const BYTES_PER_GENERATION: usize = 16 << 20;
const BYTES_BESIDE_THE_JSON: usize = 500;

/// By the id of the waiting row, which never changes, so nothing here can be stale.
#[derive(Default)]
pub struct Recent {
    young: FxHashMap<i64, Arrival>,
    old: FxHashMap<i64, Arrival>,
    young_bytes: usize,
}

impl Recent {
    pub fn keep(&mut self, id: i64, arrival: Arrival) {
        self.young_bytes += arrival.event.json().len() + BYTES_BESIDE_THE_JSON;
        self.young.insert(id, arrival);
        if self.young_bytes > BYTES_PER_GENERATION {
            std::mem::swap(&mut self.young, &mut self.old);
            self.young.clear();
            self.young_bytes = 0;
        }
    }

    pub fn take(&mut self, id: i64) -> Option<Arrival> {
        self.young.remove(&id).or_else(|| self.old.remove(&id))
    }
}

//! The duplicate keys of a node's recent events. They live in memory, and the journal can give them all again.

use std::collections::BTreeMap;
use std::collections::hash_map::Entry;
use std::time::Duration;

use downbeat_core::Time;
use downbeat_store::tables::journal::DuplicateKey;
use rustc_hash::FxHashMap;

/// The keys are split so that growing or sweeping one part never stalls the correlator.
const PARTS: usize = 256;

type Second = u32;

pub struct DuplicateKeys {
    parts: Vec<FxHashMap<DuplicateKey, Second>>,
    /// How many of the keys that still count came in each second.
    arrivals: BTreeMap<Second, usize>,
    count: usize,
    /// Keys from before this no longer count, whether or not they have been swept away.
    horizon: Second,
    /// The window, if the number of keys has made it shorter than it should be.
    shortened: Option<Duration>,
    next_to_sweep: usize,
    /// How many parts may hold keys from before the horizon.
    unswept: usize,
}

fn second(time: Time) -> Second {
    (time.millis() / 1000).clamp(0, Second::MAX.into()) as Second
}

impl Default for DuplicateKeys {
    fn default() -> DuplicateKeys {
        DuplicateKeys {
            parts: vec![FxHashMap::default(); PARTS],
            arrivals: BTreeMap::new(),
            count: 0,
            horizon: 0,
            shortened: None,
            next_to_sweep: 0,
            unswept: 0,
        }
    }
}

impl DuplicateKeys {
    /// Returns false if the key was there already, unless it has not been noted since `accepted_at`.
    pub fn insert(&mut self, key: DuplicateKey, at: Time, accepted_at: Option<Time>) -> bool {
        // A key is noted under the horizon if that is later, and the horizon can be a second ahead.
        let counts_from = accepted_at.map_or(0, |at| second(at).saturating_add(2)).max(self.horizon);
        let at = second(at).max(self.horizon);
        self.note(key, at, counts_from)
    }

    /// For a key from the journal, which may have it more than once.
    pub fn load(&mut self, key: DuplicateKey, at: Time) {
        if second(at) >= self.horizon {
            self.note(key, second(at), second(at));
        }
    }

    /// Returns false, and changes nothing, if the key was noted at `counts_from` or later.
    fn note(&mut self, key: DuplicateKey, at: Second, counts_from: Second) -> bool {
        let earlier = match self.parts[usize::from(key[0])].entry(key) {
            Entry::Occupied(known) if *known.get() >= counts_from => return false,
            Entry::Occupied(mut known) => Some(known.insert(at)),
            Entry::Vacant(place) => {
                place.insert(at);
                None
            }
        };
        self.uncount(earlier);
        *self.arrivals.entry(at).or_default() += 1;
        self.count += 1;
        true
    }

    fn uncount(&mut self, at: Option<Second>) {
        if let Some(count) = at.and_then(|at| self.arrivals.get_mut(&at)) {
            *count -= 1;
            self.count -= 1;
        }
    }

    /// Takes back a key whose transaction did not commit.
    pub fn remove(&mut self, key: &DuplicateKey) {
        let at = self.parts[usize::from(key[0])].remove(key);
        self.uncount(at);
    }

    /// Lets go of the oldest keys, and returns the time before which none counts.
    pub fn age(&mut self, now: Time, window: Duration, most: usize) -> Time {
        let by_age = second(now - window);
        while let Some(oldest) =
            self.arrivals.first_entry().filter(|oldest| *oldest.key() < by_age || self.count > most)
        {
            self.horizon = oldest.key() + 1;
            self.count -= oldest.remove();
            self.unswept = PARTS;
        }
        let horizon = Time::from_millis(i64::from(self.horizon.max(by_age)) * 1000);
        self.shortened = (self.horizon > by_age).then(|| now.since(horizon));
        if self.unswept > 0 {
            self.parts[self.next_to_sweep].retain(|_, at| *at >= self.horizon);
            self.next_to_sweep = (self.next_to_sweep + 1) % PARTS;
            self.unswept -= 1;
        }
        horizon
    }

    pub fn window(&self) -> Option<Duration> {
        self.shortened
    }
}

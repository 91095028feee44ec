//! What calls fetch before they can be made, kept for all runs for a while.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use downbeat_core::Time;
use downbeat_core::expr::Datum;
use parking_lot::Mutex;

use crate::error::Fallible;

/// How long a run waits for another that is fetching the same thing, before it fetches for itself.
const TIMEOUT: Duration = Duration::from_secs(5);

/// A value, and when it stops being good.
type Slot<T> = Arc<tokio::sync::Mutex<Option<(T, Time)>>>;
pub type Key = [u8; 32];

pub struct Cache<T> {
    capacity: usize,
    /// With when each was last asked for.
    slots: Mutex<BTreeMap<Key, (Slot<T>, Time)>>,
}

/// A key covers the credentials, so only a run that could have fetched a value is given it.
pub fn key(parts: &[&Datum]) -> Key {
    blake3::hash(parts.iter().copied().cloned().collect::<Datum>().to_json().as_bytes()).into()
}

impl<T: Clone> Cache<T> {
    pub const fn new(capacity: usize) -> Cache<T> {
        Cache { capacity, slots: Mutex::new(BTreeMap::new()) }
    }

    fn slot(&self, key: Key, now: Time) -> Slot<T> {
        let mut slots = self.slots.lock();
        let slot = slots.remove(&key).map(|(slot, _)| slot).unwrap_or_default();
        if slots.len() >= self.capacity {
            let stalest = slots.iter().min_by_key(|(_, (_, asked))| *asked).map(|(key, _)| *key);
            stalest.and_then(|stalest| slots.remove(&stalest));
        }
        slots.insert(key, (slot.clone(), now));
        slot
    }

    /// `fetch` gives the value and how long it is good for.
    pub async fn get(&self, key: Key, now: Time, fetch: impl Future<Output = Fallible<(T, Duration)>>) -> Fallible<T> {
        let slot = self.slot(key, now);
        let Ok(mut held) = tokio::time::timeout(TIMEOUT, slot.lock()).await else { return Ok(fetch.await?.0) };
        if let Some((value, _)) = held.as_ref().filter(|(_, expiry)| now < *expiry) {
            return Ok(value.clone());
        }
        let (value, lifetime) = fetch.await?;
        *held = Some((value.clone(), now + lifetime));
        Ok(value)
    }

    pub fn forget(&self, key: Key) {
        self.slots.lock().remove(&key);
    }
}

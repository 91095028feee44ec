//! Correlation keys as a pool holds them: hashed, so that a long key costs no more than a short one.

use smallvec::SmallVec;
use xxhash_rust::xxh3::xxh3_128;

/// A set of key names, one bit for each.
pub(super) type NameSet = u64;

pub(super) fn name_set(names: impl Iterator<Item = usize>) -> NameSet {
    names.fold(0, |set, name| set | 1 << name)
}

/// A 128-bit hash. Two halves, because a `u128` would pad everything that holds one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize)]
pub(super) struct Digest(pub u64, pub u64);

impl Digest {
    pub const MIN: Digest = Digest(0, 0);
    pub const MAX: Digest = Digest(u64::MAX, u64::MAX);

    fn of(bytes: &[u8]) -> Digest {
        let hash = xxh3_128(bytes);
        Digest((hash >> 64) as u64, hash as u64)
    }
}

/// Values by name, sorted by name.
#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
pub(super) struct Keys(#[serde(with = "super::as_list")] SmallVec<[(usize, Digest); 1]>);

impl<'a> FromIterator<(usize, &'a str)> for Keys {
    fn from_iter<I: IntoIterator<Item = (usize, &'a str)>>(sorted: I) -> Keys {
        Keys(sorted.into_iter().map(|(name, text)| (name, Digest::of(text.as_bytes()))).collect())
    }
}

impl Keys {
    pub fn names(&self) -> impl Iterator<Item = usize> {
        self.0.iter().map(|(name, _)| *name)
    }

    pub fn name_set(&self) -> NameSet {
        name_set(self.names())
    }

    /// One hash of the names and values in `among`. Different `salt`s let several indexes share one map.
    pub fn digest(&self, salt: u64, among: NameSet) -> Digest {
        let mut bytes = SmallVec::<[u8; 64]>::from_slice(&salt.to_le_bytes());
        for (name, value) in self.0.iter().filter(|(name, _)| among >> name & 1 == 1) {
            bytes.push(*name as u8);
            bytes.extend_from_slice(&value.0.to_le_bytes());
            bytes.extend_from_slice(&value.1.to_le_bytes());
        }
        Digest::of(&bytes)
    }

    pub fn agrees_with(&self, other: &Keys) -> bool {
        self.0.iter().all(|ours| other.0.iter().all(|theirs| ours.0 != theirs.0 || ours.1 == theirs.1))
    }

    /// Adds the keys of `other` that these lack.
    pub fn absorb(&mut self, other: &Keys) {
        for key in &other.0 {
            if let Err(place) = self.0.binary_search_by_key(&key.0, |(name, _)| *name) {
                self.0.insert(place, *key);
            }
        }
    }
}

//! Run ids: UUID v7 to the outside, a rising 63-bit number to the store.
//!
//! The number is the UUID's milliseconds, a counter and the node that made it. The remaining 53 bits are random, so
//! that ids from different stores, or from a restored backup, do not meet at a target.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use utoipa::openapi::{ObjectBuilder, RefOr, Schema, SchemaFormat, Type};
use uuid::Uuid;

use crate::{Invalid, Time};

const SEQUENCE_BITS: u32 = 21;
const SALT_BITS: u32 = 53;
const NODE_BITS: u32 = 8;
/// How many bits of the sequence follow the UUID's variant; the first twelve come before it.
const TAIL_BITS: u32 = SEQUENCE_BITS - 12;

const fn mask(bits: u32) -> u128 {
    (1 << bits) - 1
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize)]
#[serde(try_from = "String")]
pub struct RunId {
    pub number: i64,
    pub salt: i64,
}

impl RunId {
    pub fn created_at(self) -> Time {
        RunId::time_of(self.number)
    }

    /// When a number was handed out.
    pub fn time_of(number: i64) -> Time {
        Time::from_millis(number >> SEQUENCE_BITS)
    }

    /// The lowest number of any run created at `time` or later.
    pub fn first_number_at(time: Time) -> i64 {
        time.millis().clamp(0, i64::MAX >> SEQUENCE_BITS) << SEQUENCE_BITS
    }

    pub fn uuid(self) -> Uuid {
        let number = self.number as u128;
        let (millis, sequence) = (number >> SEQUENCE_BITS, number & mask(SEQUENCE_BITS));
        let head = millis << 80 | 7 << 76 | (sequence >> TAIL_BITS) << 64;
        Uuid::from_u128(head | 0b10 << 62 | (sequence & mask(TAIL_BITS)) << SALT_BITS | self.salt as u128)
    }
}

impl FromStr for RunId {
    type Err = Invalid;
    fn from_str(text: &str) -> Result<RunId, Invalid> {
        let refusal = || Invalid::new(format!("{text:?} is not a run id")).fix("a run id is a version 7 UUID");
        let uuid = Uuid::parse_str(text).map_err(|_| refusal())?;
        let bits = uuid.as_u128();
        let sequence = (bits >> 64 & mask(12)) << TAIL_BITS | bits >> SALT_BITS & mask(TAIL_BITS);
        let number = i64::try_from((bits >> 80) << SEQUENCE_BITS | sequence).map_err(|_| refusal())?;
        let id = RunId { number, salt: (bits & mask(SALT_BITS)) as i64 };
        if id.uuid() == uuid { Ok(id) } else { Err(refusal()) }
    }
}

impl TryFrom<String> for RunId {
    type Error = Invalid;
    fn try_from(text: String) -> Result<RunId, Invalid> {
        text.parse()
    }
}

impl fmt::Display for RunId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(&self.uuid(), f)
    }
}

impl fmt::Debug for RunId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl Serialize for RunId {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl utoipa::ToSchema for RunId {}

impl utoipa::PartialSchema for RunId {
    fn schema() -> RefOr<Schema> {
        ObjectBuilder::new().schema_type(Type::String).format(Some(SchemaFormat::Custom("uuid".into()))).into()
    }
}

/// Hands out numbers that rise even when the clock does not, and that differ between nodes.
#[derive(Debug)]
pub struct Numbers {
    node: u8,
    last: i64,
    seed: u64,
}

impl Numbers {
    /// `last` is a number that all later ones must pass.
    pub fn new(node: u8, last: i64, seed: u64) -> Numbers {
        Numbers { node, last, seed }
    }

    pub fn number(&mut self, now: Time) -> i64 {
        let following = ((self.last >> NODE_BITS) + 1) << NODE_BITS;
        self.last = following.max(RunId::first_number_at(now)) | i64::from(self.node);
        self.last
    }

    /// Makes all later numbers greater than one that another node handed out.
    pub fn pass(&mut self, number: i64) {
        self.last = self.last.max(number);
    }

    /// No number so far is greater.
    pub fn last(&self) -> i64 {
        self.last
    }

    pub fn run_id(&mut self, now: Time) -> RunId {
        let number = self.number(now);
        let noise = xxhash_rust::xxh3::xxh3_64_with_seed(&number.to_le_bytes(), self.seed);
        RunId { number, salt: (noise >> (64 - SALT_BITS)) as i64 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_are_version_7_uuids_that_rise_even_when_the_clock_does_not() {
        let (now, mut numbers) = ("2027-03-01T10:00:00Z".parse::<Time>().unwrap(), Numbers::new(7, 0, 1));
        let ids: Vec<RunId> = (0..20_000).map(|step| numbers.run_id(Time::from_millis(now.millis() - step))).collect();
        assert!(ids.windows(2).all(|pair| pair[0].uuid() < pair[1].uuid()));
        assert!(ids.iter().all(|id| id.uuid().get_version_num() == 7 && id.to_string().parse() == Ok(*id)));
        assert_eq!(ids[0].uuid().get_timestamp().unwrap().to_unix().0, now.millis() as u64 / 1000);
        assert_ne!(Numbers::new(8, 0, 1).number(now), ids[0].number);
        assert!(Uuid::new_v4().to_string().parse::<RunId>().is_err());
    }
}

//! A JSON value that refuses what `serde_json::Value` would quietly change, from either format.

use std::fmt;

use serde::de::{Deserialize, DeserializeSeed, Deserializer, Error, MapAccess, SeqAccess, Visitor};
use serde_json::map::Entry;
use serde_json::{Map, Value};

use crate::fields::quoted;

pub(super) const MAX_DEPTH: usize = 64;

pub(super) struct Strict(pub Value);

/// The fix for a refusal made here, given its message: serde's errors carry nothing else.
pub(super) fn fix(cause: &str) -> Option<&'static str> {
    let fixes = [
        ("duplicate", "remove one of the two"),
        ("nested more than", "flatten it"),
        ("does not fit", "put it in quotes"),
    ];
    fixes.into_iter().find(|(words, _)| cause.contains(words)).map(|(_, fix)| fix)
}

impl<'de> Deserialize<'de> for Strict {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Strict, D::Error> {
        AtDepth(0).deserialize(deserializer).map(Strict)
    }
}

#[derive(Clone, Copy)]
struct AtDepth(usize);

impl AtDepth {
    fn deeper<E: Error>(self) -> Result<AtDepth, E> {
        match self.0 < MAX_DEPTH {
            true => Ok(AtDepth(self.0 + 1)),
            false => Err(E::custom(format_args!("it is nested more than {MAX_DEPTH} levels deep"))),
        }
    }
}

fn too_large<E: Error>(number: impl fmt::Display) -> E {
    E::custom(format_args!("the number {number} does not fit in 64 bits"))
}

impl<'de> DeserializeSeed<'de> for AtDepth {
    type Value = Value;
    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Value, D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for AtDepth {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a value that JSON can hold")
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_none<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_bool<E>(self, value: bool) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_i64<E>(self, value: i64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_u64<E>(self, value: u64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_i128<E: Error>(self, value: i128) -> Result<Value, E> {
        Err(too_large(value))
    }

    fn visit_u128<E: Error>(self, value: u128) -> Result<Value, E> {
        Err(too_large(value))
    }

    fn visit_f64<E>(self, value: f64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_str<E>(self, value: &str) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Value, A::Error> {
        let inner = self.deeper()?;
        std::iter::from_fn(|| list.next_element_seed(inner).transpose()).collect()
    }

    fn visit_map<A: MapAccess<'de>>(self, mut mapping: A) -> Result<Value, A::Error> {
        let inner = self.deeper()?;
        let mut fields = Map::new();
        while let Some(key) = mapping.next_key::<String>()? {
            match fields.entry(key) {
                Entry::Vacant(field) => field.insert(mapping.next_value_seed(inner)?),
                Entry::Occupied(field) => {
                    return Err(A::Error::custom(format_args!("duplicate key {}", quoted(field.key()))));
                }
            };
        }
        Ok(Value::Object(fields))
    }
}

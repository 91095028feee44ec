//! jq's operators. Each checks the size of its result before it allocates it.

use std::collections::BTreeSet;
use std::ops::{Add, Div, Mul, Neg, Rem, Sub};
use std::sync::Arc;

use jaq_core::ops::Math;
use jaq_core::{Error, ValR};
use jaq_json::Num;

use super::datum::{Datum, Members, Nested};
use super::fuel::{self, Limit};

impl Add for Datum {
    type Output = ValR<Datum>;
    fn add(self, other: Datum) -> ValR<Datum> {
        Ok(match (self, other) {
            (Datum::Null, value) | (value, Datum::Null) => value,
            (Datum::Number(a), Datum::Number(b)) => Datum::number(a + b),
            (Datum::String(mut a), Datum::String(b)) => {
                fuel::require(a.len() + b.len() <= Datum::MAX_SIZE, Limit::Size);
                fuel::charge_bytes(b.len() + if Arc::strong_count(&a) > 1 { a.len() } else { 0 });
                Arc::make_mut(&mut a).push_str(&b);
                Datum::String(a)
            }
            (Datum::Array(mut a), Datum::Array(b)) => {
                let joined = Nested::<Vec<Datum>>::edit(&mut a);
                b.children.iter().for_each(|item| joined.push(item.clone()));
                Datum::Array(a)
            }
            (Datum::Object(mut a), Datum::Object(b)) => {
                let joined = Nested::<Members>::edit(&mut a);
                b.children.iter().for_each(|(key, value)| joined.insert(key.clone(), value.clone()));
                Datum::Object(a)
            }
            (a, b) => return Err(Error::math(a, Math::Add, b)),
        })
    }
}

impl Sub for Datum {
    type Output = ValR<Datum>;
    fn sub(self, other: Datum) -> ValR<Datum> {
        match (self, other) {
            (Datum::Number(a), Datum::Number(b)) => Ok(Datum::number(a - b)),
            (Datum::Array(a), Datum::Array(b)) => {
                fuel::charge(a.children.len());
                let unwanted: BTreeSet<&Datum> = b.children.iter().collect();
                Ok(a.children.iter().filter(|item| !unwanted.contains(item)).cloned().collect())
            }
            (a, b) => Err(Error::math(a, Math::Sub, b)),
        }
    }
}

impl Mul for Datum {
    type Output = ValR<Datum>;
    fn mul(self, other: Datum) -> ValR<Datum> {
        match (self, other) {
            (Datum::Number(a), Datum::Number(b)) => Ok(Datum::number(a * b)),
            (Datum::String(text), times @ Datum::Number(_)) | (times @ Datum::Number(_), Datum::String(text)) => {
                Ok(repeat(&text, times.as_f64().unwrap_or_default()))
            }
            (a @ Datum::Object(_), b @ Datum::Object(_)) => Ok(merge(a, &b)),
            (a, b) => Err(Error::math(a, Math::Mul, b)),
        }
    }
}

fn repeat(text: &str, times: f64) -> Datum {
    if times < 0.0 || times.is_nan() {
        return Datum::Null;
    }
    fuel::require(text.len().saturating_mul(times as usize) <= Datum::MAX_SIZE, Limit::Size);
    text.repeat(times as usize).into()
}

fn merge(base: Datum, over: &Datum) -> Datum {
    let (Datum::Object(mut object), Some(members)) = (base, over.as_object()) else { return over.clone() };
    let merged = Nested::<Members>::edit(&mut object);
    for (key, value) in members {
        let old = merged.children.get(key).cloned().unwrap_or_default();
        merged.insert(key.clone(), merge(old, value));
    }
    Datum::Object(object)
}

fn is_zero(number: &Num) -> bool {
    *number == Num::Int(0)
}

impl Div for Datum {
    type Output = ValR<Datum>;
    fn div(self, other: Datum) -> ValR<Datum> {
        match (self, other) {
            (Datum::Number(a), Datum::Number(b)) if !is_zero(&b) => Ok(Datum::number(a / b)),
            (Datum::String(text), Datum::String(separator)) => {
                fuel::charge_bytes(text.len() + separator.len());
                let keep = !text.is_empty() && !separator.is_empty();
                Ok(text.split(separator.as_str()).filter(|part| keep || !part.is_empty()).map(Datum::from).collect())
            }
            (a, b) => Err(Error::math(a, Math::Div, b)),
        }
    }
}

/// jq drops the fractions of both sides first.
impl Rem for Datum {
    type Output = ValR<Datum>;
    fn rem(self, other: Datum) -> ValR<Datum> {
        let whole = |value: &Datum| match value {
            Datum::Number(Num::Float(_) | Num::Dec(_)) => {
                value.as_f64().map_or(Datum::Null, |float| float.trunc().into())
            }
            _ => value.clone(),
        };
        self.charge_digits();
        match (whole(&self), whole(&other)) {
            (Datum::Number(a), Datum::Number(b)) if !is_zero(&b) => Ok(Datum::number(a % b)),
            _ => Err(Error::math(self, Math::Rem, other)),
        }
    }
}

impl Neg for Datum {
    type Output = ValR<Datum>;
    fn neg(self) -> ValR<Datum> {
        match self {
            Datum::Number(number) => Ok(Datum::number(-number)),
            other => Err(Error::typ(other, "number")),
        }
    }
}

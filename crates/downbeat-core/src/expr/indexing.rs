//! How jaq reads, iterates over and updates our values. As in jq, updating inside null makes the object or array.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use jaq_core::box_iter::{BoxIter, box_once};
use jaq_core::path::Opt;
use jaq_core::val::Range as Bounds;
use jaq_core::{Error, Exn, ValR, ValX};
use jaq_json::Num;

use super::datum::{Datum, Members, Nested, key_size};
use super::fuel::{self, Limit};

const ITERABLE: &str = "iterable (array or object)";

/// Where `index`, which counts from the end if negative, falls in an array. It may be past the end.
fn position(index: &Datum, length: usize) -> Option<usize> {
    let index = index.as_f64()?.floor();
    let from_start = if index < 0.0 { index + length as f64 } else { index };
    (from_start >= 0.0).then_some(from_start as usize)
}

/// A fraction widens it at either end.
fn span(bounds: Bounds<&Datum>, length: usize) -> ValR<Range<usize>, Datum> {
    let bound = |bound: Option<&Datum>, round: fn(f64) -> f64, otherwise| match bound {
        None | Some(Datum::Null) => Ok(otherwise),
        Some(bound) => {
            let index = bound.as_f64().ok_or_else(|| Error::typ(bound.clone(), "integer"))?;
            Ok((round(if index < 0.0 { index + length as f64 } else { index }) as usize).min(length))
        }
    };
    let start = bound(bounds.start, f64::floor, 0)?;
    Ok(start..bound(bounds.end, f64::ceil, length)?.max(start))
}

/// A slice as it appears in a path.
fn bounds_of(slice: &Datum) -> Bounds<&Datum> {
    slice.get("start")..slice.get("end")
}

impl From<Bounds<Datum>> for Datum {
    fn from(bounds: Bounds<Datum>) -> Datum {
        Datum::object([("start", bounds.start.unwrap_or_default()), ("end", bounds.end.unwrap_or_default())])
    }
}

fn update_member<'a>(
    mut object: Arc<Nested<Members>>,
    key: &str,
    update: impl FnOnce(Datum) -> Option<ValX<'a, Datum>>,
) -> ValX<'a, Datum> {
    let members = Nested::<Members>::edit(&mut object);
    // The old value is moved out, so that the update can change it in place.
    let old = members.children.get_mut(key).map(std::mem::take);
    old.iter().for_each(|old| members.discount(key_size(key), old));
    fuel::charge_bytes(key.len());
    match update(old.unwrap_or_default()).transpose()? {
        Some(new) => {
            members.count(key_size(key), &new);
            members.children.insert(key.into(), new);
        }
        None => {
            fuel::charge(members.children.len() / 8);
            members.children.shift_remove(key);
        }
    }
    Ok(Datum::Object(object))
}

fn update_item<'a>(
    mut array: Arc<Nested<Vec<Datum>>>,
    position: usize,
    update: impl FnOnce(Datum) -> Option<ValX<'a, Datum>>,
) -> ValX<'a, Datum> {
    let items = Nested::<Vec<Datum>>::edit(&mut array);
    let length = items.children.len();
    let old = items.children.get_mut(position).map(std::mem::take);
    old.iter().for_each(|old| items.discount(0, old));
    match update(old.unwrap_or_default()).transpose()? {
        Some(new) if position < length => {
            items.count(0, &new);
            items.children[position] = new;
        }
        Some(new) => {
            fuel::require(position < Datum::MAX_SIZE, Limit::Size);
            (length..position).for_each(|_| items.push(Datum::Null));
            items.push(new);
        }
        None if position < length => {
            fuel::charge((length - position) / 32);
            items.children.remove(position);
        }
        None => {}
    }
    Ok(Datum::Array(array))
}

pub fn delete_paths(value: Datum, paths: Datum) -> ValR<Datum> {
    fn items(array: &Datum) -> ValR<&[Datum], Datum> {
        array.as_array().ok_or_else(|| Error::typ(array.clone(), "array"))
    }
    let paths = items(&paths)?.iter().map(items).collect::<Result<Vec<_>, _>>()?;
    Ok(without(&value, &paths)?.unwrap_or_default())
}

/// What is left of `value`, if anything. All go at once, so that deleting one item does not move the next.
fn without(value: &Datum, paths: &[&[Datum]]) -> ValR<Option<Datum>, Datum> {
    let mut by_child = BTreeMap::<usize, Vec<&[Datum]>>::new();
    for path in paths {
        let Some((key, rest)) = path.split_first() else { return Ok(None) };
        fuel::charge(1 + key.size() / 32);
        let one = |position: Option<usize>| position.map_or(0..0, |position| position..position.saturating_add(1));
        let children = match (value, key) {
            (Datum::Null, _) => 0..0,
            (Datum::Object(object), Datum::String(key)) => one(object.children.get_index_of(key.as_str())),
            (Datum::Array(array), Datum::Number(_)) => one(position(key, array.children.len())),
            (Datum::Array(array), Datum::Object(_)) if rest.is_empty() => span(bounds_of(key), array.children.len())?,
            _ => return Err(Error::index(value.clone(), key.clone())),
        };
        fuel::charge(children.len());
        children.for_each(|child| by_child.entry(child).or_default().push(rest));
    }
    let left = |position: usize, child: &Datum| match by_child.get(&position) {
        Some(paths) => without(child, paths).transpose(),
        None => Some(Ok(child.clone())),
    };
    Ok(Some(match value {
        Datum::Array(array) => {
            array.children.iter().enumerate().filter_map(|(at, item)| left(at, item)).collect::<ValR<Datum>>()?
        }
        Datum::Object(object) => {
            let members = object.children.iter().enumerate();
            let kept =
                members.filter_map(|(at, (key, child))| Some(left(at, child)?.map(|child| (key.clone(), child))));
            Datum::object(kept.collect::<Result<Vec<_>, _>>()?)
        }
        _ => value.clone(),
    }))
}

impl jaq_core::ValT for Datum {
    fn from_num(digits: &str) -> ValR<Datum> {
        fuel::require(digits.len() <= Datum::MAX_DIGITS, Limit::Digits);
        Ok(Datum::number(Num::from_str_radix(digits, 10).unwrap_or_else(|| Num::from_dec_str(digits))))
    }

    fn from_map<I: IntoIterator<Item = (Datum, Datum)>>(members: I) -> ValR<Datum> {
        let mut object = Nested::new(Members::default());
        for (key, value) in members {
            object.insert(key.as_str().ok_or_else(|| Error::typ(key.clone(), "object key"))?.into(), value);
        }
        Ok(Datum::Object(object.into()))
    }

    fn key_values(self) -> BoxIter<'static, ValR<(Datum, Datum), Datum>> {
        match self {
            Datum::Array(_) => Box::new(self.values().enumerate().map(|(position, item)| Ok((position.into(), item?)))),
            Datum::Object(object) => Box::new((0..object.children.len()).filter_map(move |position| {
                fuel::charge(2);
                object.children.get_index(position).map(|(key, value)| Ok((Datum::from(&**key), value.clone())))
            })),
            other => box_once(Err(Error::typ(other, ITERABLE))),
        }
    }

    fn values(self) -> Box<dyn Iterator<Item = ValR<Datum>>> {
        let visit = |child: &Datum| {
            fuel::charge(1);
            Ok(child.clone())
        };
        match self {
            Datum::Array(array) => Box::new((0..array.children.len()).map(move |at| visit(&array.children[at]))),
            Datum::Object(object) => Box::new((0..object.children.len()).map(move |at| visit(&object.children[at]))),
            other => box_once(Err(Error::typ(other, ITERABLE))),
        }
    }

    fn index(self, index: &Datum) -> ValR<Datum> {
        fuel::charge(1 + index.as_str().map_or(0, |key| key.len() / 32));
        let found = match (&self, index) {
            (Datum::Null, _) => None,
            (Datum::Object(_), Datum::String(key)) => self.get(key),
            (Datum::Array(array), Datum::Number(_)) => {
                position(index, array.children.len()).and_then(|position| array.children.get(position))
            }
            (Datum::Array(_) | Datum::String(_), Datum::Object(_)) => return self.range(bounds_of(index)),
            _ => return Err(Error::index(self, index.clone())),
        };
        Ok(found.cloned().unwrap_or_default())
    }

    fn range(self, bounds: Bounds<&Datum>) -> ValR<Datum> {
        match &self {
            Datum::Null => Ok(Datum::Null),
            Datum::Array(array) => Ok(array.children[span(bounds, array.children.len())?].iter().cloned().collect()),
            Datum::String(text) => {
                fuel::charge_bytes(text.len());
                let span = span(bounds, text.chars().count())?;
                let byte = |position| text.char_indices().nth(position).map_or(text.len(), |(byte, _)| byte);
                Ok(text[byte(span.start)..byte(span.end)].into())
            }
            _ => Err(Error::typ(self, "array or string")),
        }
    }

    fn map_values<'a, I: Iterator<Item = ValX<'a, Datum>>>(self, opt: Opt, f: impl Fn(Datum) -> I) -> ValX<'a, Datum> {
        match &self {
            Datum::Array(array) => {
                fuel::charge(array.children.len());
                array.children.iter().cloned().flat_map(f).collect()
            }
            Datum::Object(object) => {
                fuel::charge(object.children.len());
                let mut updated = Nested::new(Members::default());
                for (key, value) in &object.children {
                    f(value.clone()).next().transpose()?.into_iter().for_each(|new| updated.insert(key.clone(), new));
                }
                Ok(Datum::Object(updated.into()))
            }
            _ => opt.fail(self, |value| Exn::from(Error::typ(value, ITERABLE))),
        }
    }

    fn map_index<'a, I: Iterator<Item = ValX<'a, Datum>>>(
        self,
        index: &Datum,
        opt: Opt,
        f: impl Fn(Datum) -> I,
    ) -> ValX<'a, Datum> {
        let update = |old| f(old).next();
        let length = self.as_array().map_or(0, <[Datum]>::len);
        match (self, index, position(index, length)) {
            (Datum::Object(object), Datum::String(key), _) => update_member(object, key, update),
            (Datum::Null, Datum::String(key), _) => update_member(Nested::new(Members::default()).into(), key, update),
            (Datum::Array(array), _, Some(position)) => update_item(array, position, update),
            (Datum::Null, _, Some(position)) => update_item(Nested::new(Vec::new()).into(), position, update),
            (array @ Datum::Array(_), Datum::Object(_), _) => array.map_range(bounds_of(index), opt, f),
            (other, ..) => opt.fail(other, |value| Exn::from(Error::index(value, index.clone()))),
        }
    }

    fn map_range<'a, I: Iterator<Item = ValX<'a, Datum>>>(
        self,
        bounds: Bounds<&Datum>,
        opt: Opt,
        f: impl Fn(Datum) -> I,
    ) -> ValX<'a, Datum> {
        let Some(items) = self.as_array() else { return opt.fail(self, |value| Exn::from(Error::typ(value, "array"))) };
        let span = span(bounds, items.len())?;
        let new = f(items[span.clone()].iter().cloned().collect()).next().transpose()?;
        let middle = match &new {
            Some(new) => new.as_array().ok_or_else(|| Error::typ(new.clone(), "array"))?,
            None => &[],
        };
        Ok(items[..span.start].iter().chain(middle).chain(&items[span.end..]).cloned().collect())
    }

    fn as_bool(&self) -> bool {
        !matches!(self, Datum::Null | Datum::Bool(false))
    }

    fn into_string(self) -> Datum {
        if self.as_str().is_some() { self } else { self.to_json().into() }
    }
}

/// Every function of jaq's library reaches a string or an array through these, and so pays for its length.
impl jaq_std::ValT for Datum {
    fn into_seq<S: FromIterator<Datum>>(self) -> Result<S, Datum> {
        let Some(items) = self.as_array() else { return Err(self) };
        fuel::charge(items.len());
        Ok(items.iter().cloned().collect())
    }

    fn is_int(&self) -> bool {
        matches!(self, Datum::Number(Num::Int(_) | Num::BigInt(_)))
    }

    fn as_isize(&self) -> Option<isize> {
        self.as_i64()?.try_into().ok()
    }

    fn as_f64(&self) -> Option<f64> {
        Datum::as_f64(self)
    }

    fn is_utf8_str(&self) -> bool {
        self.as_str().is_some()
    }

    fn as_bytes(&self) -> Option<&[u8]> {
        self.as_str().map(str::as_bytes).inspect(|bytes| fuel::charge_bytes(bytes.len()))
    }

    fn as_sub_str(&self, part: &[u8]) -> Datum {
        String::from_utf8_lossy(part).into_owned().into()
    }

    fn from_utf8_bytes(bytes: impl AsRef<[u8]> + Send + 'static) -> Datum {
        Datum::Null.as_sub_str(bytes.as_ref())
    }
}

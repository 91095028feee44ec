//! The JSON value that expressions work on. Cloning one is cheap.

use std::borrow::Cow;
use std::cmp::Ordering;
use std::sync::Arc;

use jaq_json::Num;

use super::fuel::{self, Limit};

/// An object's members, in the order that they were written.
pub type Members = jaq_json::Map<Arc<str>, Datum>;

#[derive(Clone, Default)]
pub enum Datum {
    #[default]
    Null,
    Bool(bool),
    Number(Num),
    String(Arc<String>),
    Array(Arc<Nested<Vec<Datum>>>),
    Object(Arc<Nested<Members>>),
}

/// An array's or object's children, with totals kept as it changes. A shared child counts each time that it appears,
/// so a value that is small in memory but vast when printed or compared is refused as it is built.
#[derive(Clone)]
pub struct Nested<T> {
    pub(super) children: T,
    size: usize,
    depth: usize,
}

/// What making an array or object costs besides its children, in steps.
const STEPS_TO_NEST: usize = 3;

impl<T> Nested<T> {
    pub(super) fn new(children: T) -> Nested<T> {
        fuel::charge(STEPS_TO_NEST);
        Nested { children, size: 2, depth: 1 }
    }

    /// Adds a child, whose key takes `key_size` bytes, to the totals.
    pub(super) fn count(&mut self, key_size: usize, child: &Datum) {
        self.size = self.size.saturating_add(key_size + 1).saturating_add(child.size());
        self.depth = self.depth.max(child.depth() + 1);
        fuel::charge(1);
        fuel::require(self.size <= Datum::MAX_SIZE, Limit::Size);
        fuel::require(self.depth <= Datum::MAX_DEPTH, Limit::Depth);
    }

    /// Takes a child out of the size. The depth stays, as an upper bound.
    pub(super) fn discount(&mut self, key_size: usize, child: &Datum) {
        self.size = self.size.saturating_sub(key_size + 1).saturating_sub(child.size());
    }
}

pub(super) fn key_size(key: &str) -> usize {
    key.len() + 3
}

impl Nested<Vec<Datum>> {
    pub(super) fn push(&mut self, item: Datum) {
        self.count(0, &item);
        self.children.push(item);
    }

    pub(super) fn edit(this: &mut Arc<Self>) -> &mut Self {
        fuel::charge(if Arc::strong_count(this) > 1 { this.children.len() / 2 } else { 0 });
        Arc::make_mut(this)
    }
}

impl Nested<Members> {
    pub(super) fn insert(&mut self, key: Arc<str>, value: Datum) {
        let key_size = key_size(&key);
        fuel::charge_bytes(key_size);
        if let Some(old) = self.children.insert(key, value.clone()) {
            self.discount(key_size, &old);
        }
        self.count(key_size, &value);
    }

    pub(super) fn edit(this: &mut Arc<Self>) -> &mut Self {
        fuel::charge(if Arc::strong_count(this) > 1 { this.children.len() } else { 0 });
        Arc::make_mut(this)
    }
}

impl Datum {
    pub const MAX_SIZE: usize = 16 << 20;
    pub const MAX_DEPTH: usize = 200;
    pub const MAX_DIGITS: usize = 400;

    pub fn object<K: Into<Arc<str>>>(members: impl IntoIterator<Item = (K, Datum)>) -> Datum {
        let mut object = Nested::new(Members::default());
        members.into_iter().for_each(|(key, value)| object.insert(key.into(), value));
        Datum::Object(Arc::new(object))
    }

    /// A number in its plainest form: a whole float becomes an integer, which prints without `.0` and can index.
    pub(super) fn number(number: Num) -> Datum {
        const EXACT: f64 = (1u64 << 53) as f64;
        let number = Datum::Number(match number {
            Num::Float(float) if float.fract() == 0.0 && float.abs() <= EXACT => Num::Int(float as isize),
            Num::BigInt(_) => number.as_isize().map_or(number, Num::Int),
            _ => number,
        });
        fuel::require(number.size() <= Datum::MAX_DIGITS, Limit::Digits);
        number.charge_digits();
        number
    }

    /// Working with a big integer, or printing one, takes about a step a digit.
    pub(super) fn charge_digits(&self) {
        if let Datum::Number(Num::BigInt(_)) = self {
            fuel::charge(self.size());
        }
    }

    /// About how many bytes its JSON takes, known without looking inside.
    pub fn size(&self) -> usize {
        match self {
            Datum::Null | Datum::Bool(_) => 4,
            Datum::Number(Num::Int(int)) => int.unsigned_abs().checked_ilog10().unwrap_or(0) as usize + 1,
            Datum::Number(Num::Float(_)) => 16,
            Datum::Number(Num::BigInt(big)) => big.bits() as usize * 3 / 10,
            Datum::Number(Num::Dec(digits)) => digits.len(),
            Datum::String(text) => text.len() + 2,
            Datum::Array(array) => array.size,
            Datum::Object(object) => object.size,
        }
    }

    /// At least as many levels of arrays and objects as it has.
    pub fn depth(&self) -> usize {
        match self {
            Datum::Array(array) => array.depth,
            Datum::Object(object) => object.depth,
            _ => 0,
        }
    }

    /// The limit that it is past, if any. Only a value put together outside an expression can be.
    pub fn excess(&self) -> Option<Limit> {
        let too_deep = (self.depth() > Datum::MAX_DEPTH).then_some(Limit::Depth);
        too_deep.or((self.size() > Datum::MAX_SIZE).then_some(Limit::Size))
    }

    /// The name that jq's `type` gives.
    pub fn kind(&self) -> &'static str {
        ["null", "boolean", "number", "string", "array", "object"][self.rank()]
    }

    fn rank(&self) -> usize {
        match self {
            Datum::Null => 0,
            Datum::Bool(_) => 1,
            Datum::Number(_) => 2,
            Datum::String(_) => 3,
            Datum::Array(_) => 4,
            Datum::Object(_) => 5,
        }
    }

    pub fn get(&self, key: &str) -> Option<&Datum> {
        self.as_object()?.get(key)
    }

    pub fn is_null(&self) -> bool {
        matches!(self, Datum::Null)
    }

    pub fn as_bool(&self) -> Option<bool> {
        if let Datum::Bool(value) = self { Some(*value) } else { None }
    }

    pub fn as_str(&self) -> Option<&str> {
        if let Datum::String(text) = self { Some(text) } else { None }
    }

    pub fn as_array(&self) -> Option<&[Datum]> {
        if let Datum::Array(array) = self { Some(&array.children) } else { None }
    }

    pub fn as_object(&self) -> Option<&Members> {
        if let Datum::Object(object) = self { Some(&object.children) } else { None }
    }

    pub fn as_f64(&self) -> Option<f64> {
        let Datum::Number(number) = self else { return None };
        jaq_std::ValT::as_f64(&jaq_json::Val::Num(number.clone()))
    }

    /// A whole number that fits, however it was written.
    pub fn as_i64(&self) -> Option<i64> {
        match self {
            Datum::Number(Num::Int(int)) => i64::try_from(*int).ok(),
            Datum::Number(Num::Dec(_)) => Datum::from(self.as_f64()?).as_i64(),
            _ => None,
        }
    }

    /// A string as it is and anything else as JSON, like jq's `tostring`.
    pub fn to_text(&self) -> Cow<'_, str> {
        self.as_str().map_or_else(|| self.to_json().into(), Cow::Borrowed)
    }
}

impl From<bool> for Datum {
    fn from(value: bool) -> Datum {
        Datum::Bool(value)
    }
}

impl From<isize> for Datum {
    fn from(value: isize) -> Datum {
        Datum::Number(Num::Int(value))
    }
}

impl From<i64> for Datum {
    fn from(value: i64) -> Datum {
        Datum::Number(Num::from_integral(value))
    }
}

impl From<usize> for Datum {
    fn from(value: usize) -> Datum {
        Datum::Number(Num::from_integral(value))
    }
}

impl From<f64> for Datum {
    fn from(value: f64) -> Datum {
        Datum::number(Num::Float(value))
    }
}

impl From<String> for Datum {
    fn from(text: String) -> Datum {
        fuel::require(text.len() <= Datum::MAX_SIZE, Limit::Size);
        fuel::charge_bytes(text.len());
        Datum::String(Arc::new(text))
    }
}

impl From<&str> for Datum {
    fn from(text: &str) -> Datum {
        text.to_owned().into()
    }
}

impl FromIterator<Datum> for Datum {
    fn from_iter<I: IntoIterator<Item = Datum>>(items: I) -> Datum {
        let mut array = Nested::new(Vec::new());
        items.into_iter().for_each(|item| array.push(item));
        Datum::Array(Arc::new(array))
    }
}

impl PartialEq for Datum {
    fn eq(&self, other: &Datum) -> bool {
        fuel::charge(1);
        match (self, other) {
            (Datum::Number(a), Datum::Number(b)) => a == b,
            (Datum::Array(a), Datum::Array(b)) => a.children == b.children,
            (Datum::Object(a), Datum::Object(b)) => {
                let shared = |(key, value): (&Arc<str>, &Datum)| {
                    fuel::charge_bytes(key.len());
                    b.children.get(key) == Some(value)
                };
                a.children.len() == b.children.len() && a.children.iter().all(shared)
            }
            _ => self.cmp(other).is_eq(),
        }
    }
}

impl Eq for Datum {}

impl PartialOrd for Datum {
    fn partial_cmp(&self, other: &Datum) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

/// jq's order: by kind, and objects by their sorted keys before their values.
impl Ord for Datum {
    fn cmp(&self, other: &Datum) -> Ordering {
        fuel::charge(1);
        match (self, other) {
            (Datum::Bool(a), Datum::Bool(b)) => a.cmp(b),
            (Datum::Number(a), Datum::Number(b)) => a.cmp(b),
            (Datum::String(a), Datum::String(b)) => compare_text(a, b),
            (Datum::Array(a), Datum::Array(b)) => a.children.cmp(&b.children),
            (Datum::Object(a), Datum::Object(b)) => {
                let (a, b) = (sorted(&a.children), sorted(&b.children));
                let keys = a.iter().zip(&b).map(|(a, b)| compare_text(a.0, b.0)).find(|order| order.is_ne());
                let values = || a.iter().map(|member| member.1).cmp(b.iter().map(|member| member.1));
                keys.unwrap_or(a.len().cmp(&b.len())).then_with(values)
            }
            _ => self.rank().cmp(&other.rank()),
        }
    }
}

fn compare_text(a: &str, b: &str) -> Ordering {
    fuel::charge_bytes(a.len().min(b.len()));
    a.cmp(b)
}

fn sorted(members: &Members) -> Vec<(&str, &Datum)> {
    let mut sorted: Vec<_> = members.iter().map(|(key, value)| (&**key, value)).collect();
    sorted.sort_unstable_by(|a, b| {
        fuel::charge(1);
        compare_text(a.0, b.0)
    });
    sorted
}

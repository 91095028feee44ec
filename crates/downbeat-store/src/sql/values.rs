//! Values on their way into and out of a statement. There are three types: 64-bit integers, text and bytes.

use std::borrow::Cow;

use downbeat_core::Time;
use downbeat_core::key::{RevisionId, ScheduleKey, Shard, ShardSet};
use downbeat_core::run::{Cause, RunState};

use crate::error::{Result, StoreError};

/// A null keeps its type, which PostgreSQL needs to know.
#[derive(Clone, Debug)]
pub enum Param<'a> {
    Int(Option<i64>),
    Text(Option<Cow<'a, str>>),
    Bytes(Option<Cow<'a, [u8]>>),
}

impl Param<'_> {
    pub fn owned(&self) -> Param<'static> {
        match self {
            Param::Int(number) => Param::Int(*number),
            Param::Text(text) => text.as_deref().map(str::to_owned).into(),
            Param::Bytes(bytes) => bytes.as_deref().map(<[u8]>::to_vec).into(),
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Cell<'a> {
    Null,
    Int(i64),
    Text(&'a str),
    Bytes(&'a [u8]),
}

/// A result row, read from left to right.
pub struct Row<'a> {
    cells: &'a dyn Fn(usize) -> Result<Cell<'a>>,
    position: usize,
}

impl<'a> Row<'a> {
    pub fn new(cells: &'a dyn Fn(usize) -> Result<Cell<'a>>) -> Row<'a> {
        Row { cells, position: 0 }
    }

    pub fn cell(&mut self) -> Result<Cell<'a>> {
        self.position += 1;
        (self.cells)(self.position - 1)
    }

    pub fn get<T: Column>(&mut self) -> Result<T> {
        let cell = self.cell()?;
        T::read(cell).ok_or_else(|| self.unexpected(std::any::type_name::<T>()))
    }

    pub fn text(&mut self) -> Result<Option<&'a str>> {
        match self.cell()? {
            Cell::Text(text) => Ok(Some(text)),
            Cell::Null => Ok(None),
            _ => Err(self.unexpected("text")),
        }
    }

    /// Also of text, even if damage has left it no longer UTF-8.
    pub fn bytes(&mut self) -> Result<Option<&'a [u8]>> {
        match self.cell()? {
            Cell::Text(text) => Ok(Some(text.as_bytes())),
            Cell::Bytes(bytes) => Ok(Some(bytes)),
            Cell::Null => Ok(None),
            Cell::Int(_) => Err(self.unexpected("text")),
        }
    }

    pub fn json<T: serde::de::DeserializeOwned>(&mut self) -> Result<Option<T>> {
        Ok(self.bytes()?.map(serde_json::from_slice).transpose()?)
    }

    fn unexpected(&self, wanted: &str) -> StoreError {
        StoreError::Damaged(format!("column {} of a row is not a valid {wanted}", self.position))
    }
}

pub trait Column: Sized {
    fn read(cell: Cell) -> Option<Self>;
}

impl<T: Column> Column for Option<T> {
    fn read(cell: Cell) -> Option<Self> {
        if matches!(cell, Cell::Null) { Some(None) } else { T::read(cell).map(Some) }
    }
}

/// A string with a 1 or a 0 for each shard, which `tables::is_among` reads.
impl From<ShardSet> for Param<'_> {
    fn from(shards: ShardSet) -> Self {
        Shard::all().map(|shard| if shards.contains(shard) { '1' } else { '0' }).collect::<String>().into()
    }
}

impl Column for String {
    fn read(cell: Cell) -> Option<Self> {
        if let Cell::Text(text) = cell { Some(text.to_owned()) } else { None }
    }
}

impl Column for Vec<u8> {
    fn read(cell: Cell) -> Option<Self> {
        if let Cell::Bytes(bytes) = cell { Some(bytes.to_vec()) } else { None }
    }
}

/// Types that are stored as an integer: how each is written, and how it is read back.
macro_rules! integers {
    ($($type:ty: $write:expr, $read:expr;)*) => {$(
        impl From<Option<$type>> for Param<'_> {
            fn from(value: Option<$type>) -> Self {
                Param::Int(value.map($write))
            }
        }
        impl From<$type> for Param<'_> {
            fn from(value: $type) -> Self {
                Some(value).into()
            }
        }
        impl Column for $type {
            fn read(cell: Cell) -> Option<Self> {
                if let Cell::Int(number) = cell { Some(number).and_then($read) } else { None }
            }
        }
    )*};
}

integers! {
    i64: |number| number, Some;
    i32: i64::from, |number| number.try_into().ok();
    u32: i64::from, |number| number.try_into().ok();
    usize: |count| i64::try_from(count).unwrap_or(i64::MAX), |number| number.try_into().ok();
    bool: i64::from, |number| Some(number != 0);
    Time: Time::millis, |number| Some(Time::from_millis(number));
    Shard: |shard| shard.0.into(), |number| number.try_into().ok().map(Shard);
    ScheduleKey: |key| key.0, |number| Some(ScheduleKey(number));
    RevisionId: |id| id.0, |number| Some(RevisionId(number));
    RunState: |state| state as i64, |number| RunState::ALL.get(usize::try_from(number).ok()?).copied();
    Cause: |cause| cause as i64, |number| Cause::ALL.get(usize::try_from(number).ok()?).copied();
}

/// Types that are stored as they are, borrowed or owned.
macro_rules! strings {
    ($($variant:ident: $type:ty;)*) => {$(
        impl<'a> From<Option<$type>> for Param<'a> {
            fn from(value: Option<$type>) -> Self {
                Param::$variant(value.map(Cow::from))
            }
        }
        impl<'a> From<$type> for Param<'a> {
            fn from(value: $type) -> Self {
                Some(value).into()
            }
        }
    )*};
}

strings! {
    Text: &'a str;
    Text: String;
    Bytes: &'a [u8];
    Bytes: Vec<u8>;
}

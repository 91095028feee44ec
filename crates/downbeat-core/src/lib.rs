//! Downbeat's model and decisions. Everything here is a function of its arguments: no clock, no I/O, no runtime.

pub mod calendar;
pub mod cron;
pub mod definition;
pub mod event;
pub mod expr;
pub mod fields;
pub mod invalid;
pub mod key;
pub mod on;
pub mod period;
pub mod schedule;
mod shared;
pub mod target;
pub mod time;
mod words;
pub mod zone;

pub use invalid::Invalid;
pub use time::Time;

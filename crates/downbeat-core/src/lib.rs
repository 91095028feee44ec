//! Downbeat's model and decisions. Everything here is a function of its arguments: no clock, no I/O, no runtime.

pub mod calendar;
pub mod cron;
pub mod definition;
pub mod event;
pub mod execution_query;
pub mod expr;
pub mod fields;
pub mod firing;
pub mod invalid;
pub mod key;
pub mod on;
pub mod own_event;
pub mod period;
pub mod run;
pub mod run_id;
pub mod schedule;
mod shared;
pub mod start;
pub mod state;
pub mod target;
pub mod time;
pub mod timetable;
mod words;
pub mod zone;

pub use invalid::Invalid;
pub use time::Time;

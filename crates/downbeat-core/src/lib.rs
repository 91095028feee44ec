//! Downbeat's model and decisions. Everything here is a function of its arguments: no clock, no I/O, no runtime.

pub mod invalid;
pub mod key;
pub mod time;

pub use invalid::Invalid;
pub use time::Time;

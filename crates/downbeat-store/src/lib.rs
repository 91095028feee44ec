//! Downbeat's durable state, on SQLite or PostgreSQL.
//!
//! A node writes through its one [`Ledger`], a whole transaction at a time, keeps its [`Lease`] on a connection of its
//! own, and reads through [`Store::read`]. All of it blocks. Decisions are `downbeat-core`'s, and SQL is written once.

mod catalog;
mod copy;
mod error;
mod lease;
pub mod ledger;
mod migrations;
pub mod query;
mod sql;
mod store;
mod tables;

pub use copy::{backup, copy};
pub use error::{Refusal, StoreError};
pub use lease::{Lease, Share};
pub use ledger::Ledger;
pub use query::Reader;
pub use store::{Store, WallClock};
pub use tables::journal::Fate;
pub use tables::runs::StoredRun;
pub use tables::schedules::Standing;
pub use tables::set_aside::{AsideKind, SetAside};

//! Downbeat's durable state, on SQLite or PostgreSQL.
//!
//! It holds all the SQL, written once for both, and no policy. The scheduler makes its transactions out of [`tables`].
//! A node keeps its [`Lease`] on a connection of its own, and answers questions through [`Store::read`]. All of it blocks.

mod catalog;
mod copy;
mod error;
mod lease;
mod migrations;
pub mod query;
mod sql;
mod store;
pub mod tables;

pub use catalog::Catalog;
pub use copy::{backup, copy};
pub use error::{Refusal, Result, StoreError};
pub use lease::{Lease, Share};
pub use query::Reader;
pub use sql::{FailedCommit, Sql};
pub use store::{Store, WallClock};
pub use tables::journal::Fate;
pub use tables::names::Tag;
pub use tables::positions::Position;
pub use tables::runs::StoredRun;
pub use tables::schedules::CurrentSchedule;
pub use tables::set_aside::{AsideKind, SetAside};

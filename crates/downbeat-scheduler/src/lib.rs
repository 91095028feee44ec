//! What Downbeat decides, and the transactions that record it. It has no SQL text, no threads, and no I/O but the store.
//!
//! A node has one [`Scheduler`], which makes all of its transactions. Each locks the rows that it needs, lets
//! `downbeat-core` decide, stores the result, and only then adds to the [`Effects`] that the engine carries out.
//! A node also has one [`Correlator`], which deduplicates and joins events in memory. What it decides comes to the
//! scheduler as [`Changes`] to commit.

mod correlation;
mod definitions;
mod effects;
mod inbox;
mod job;
mod jobs;
mod kept;
mod operations;
mod retention;
mod run_log;
mod runs;
mod scheduler;
mod settings;
mod shards;
mod subscriptions;
mod timers;
mod transaction;

pub use correlation::{Batch, Changes, Correlator, CorrelatorStatus, Gap, Receipt, Unreadable};
pub use definitions::{ApplyOptions, Change, ChangeKind, Diff, LargeApply, MOST_SAVED, Save, SaveRequest};
pub use effects::{Arm, Effects, Origin, RunUpdate};
pub use retention::Pruner;
pub use runs::{Completion, Report};
pub use scheduler::Scheduler;
pub use settings::{History, SchedulerSettings};
pub use shards::{OwnedShards, ShardLoader};
pub use subscriptions::{MOST_WEIGHT, Prepared, SubscriptionCache, Subscriptions};

//! Downbeat's moving parts. To follow a start from its cause to its target, read in this order:
//!
//! 1. `actors::schedule` holds a schedule's timer, and tells the dispatcher when it is due.
//!    Or `sources` match an event, and `actors::correlator` joins it and signals the dispatcher.
//! 2. `actors::dispatcher` commits that in groups, through `downbeat-scheduler`.
//! 3. `delivery` sends committed runs, with a queue for each target, and reports back to the dispatcher.
//! 4. `targets` make one attempt at Conductor, HTTP, Kafka or the built-in runner.
//!
//! [`Engine`] starts and stops them, and is all that the rest of the program sees: `requests` holds its changes, and
//! `queries` its reads.

mod actors;
mod check;
pub mod clock;
mod delivery;
mod engine;
pub mod kafka;
mod mailbox;
mod metrics;
mod node;
pub mod outbound;
mod queries;
mod requests;
pub mod settings;
mod sources;
mod targets;

pub use check::check_documents;
pub use downbeat_runner::Step;
pub use downbeat_scheduler::{ApplyOptions, Change, ChangeKind, Diff};
pub use downbeat_store::query::{
    AuditEntry, Cluster, ExecutionSearch, ExecutionSort, Hits, ListedSchedule, Load, Node, OVERDUE_AFTER, Page,
    RunFilter, Sample, ScheduleFilter, ScheduleSort, ScheduleStatus, Scope, Slice, SlotRecords, StoredSchedule, Totals,
    TraceEntry, Trouble, Troubles, WaitingEvent, Wanted,
};
pub use downbeat_store::{
    AsideKind, CurrentSchedule, Fate, Refusal, SetAside, StoreError, StoredRun, Tag, WallClock, backup, copy,
};
pub use engine::Engine;
pub use queries::{DraftContext, Executions, Found, Overview, ScheduleActivity, ScheduleActivityQuery};
pub use requests::NodeStatus;
pub use settings::Settings;
pub use sources::{KafkaStatus, PartitionStatus};
pub use targets::conductor_api::{ConductorApi, ConductorError};

//! The bounds on a document and on one run of it.

use std::time::Duration;

/// Levels of tasks inside tasks, functions included.
pub const NESTING: usize = 20;
pub const TASKS_IN_A_LIST: usize = 1000;
/// Of the parts of `use`, each counted for every place that names it.
pub const REUSED_BYTES: usize = 4 << 20;
/// Tasks that one run may start, which is what ends an endless loop.
pub const TASKS: u32 = 100_000;
/// Time that a run may spend computing, from its start or from where it resumed.
pub const COMPUTING: Duration = Duration::from_secs(60);
/// Calls that one run has under way at once. More wait their turn.
pub const CALLS_AT_ONCE: usize = 64;
/// How long a call may take if no time-out covers it.
pub const CALL_TIME: Duration = Duration::from_secs(60);
pub const REPLY_BYTES: usize = 4 << 20;
pub const EVENT_BYTES: usize = downbeat_core::event::DEFAULT_MAX_BYTES;
pub const STATE_BYTES: usize = 16 << 20;
pub const STEPS: u32 = 1000;
/// The last of the steps are kept for tasks that fail.
pub const STEPS_FOR_FAILURES: u32 = 50;
/// Of a step's input and of its output, and of each text in an error.
pub const SHOWN_BYTES: usize = 4096;

//! Conditions on a run's state, which is stored as the number of its [`RunState`].
//!
//! A partial index is used only if the statement repeats its condition with the same literal, so these are not
//! parameters. `state + 0` does the opposite: it keeps a statement that finds its runs another way off `runs_by_state`.

use downbeat_core::run::RunState;

pub const PENDING: u8 = RunState::Pending as u8;
pub const RUNNING: u8 = RunState::Running as u8;
pub const SUCCEEDED: u8 = RunState::Succeeded as u8;
pub const FAILED: u8 = RunState::Failed as u8;
pub const MISSED: u8 = RunState::Missed as u8;

/// The condition of `runs_by_state`, which leaves out the state that most runs are in.
pub const NOT_SUCCEEDED: &str = "state <> 2";
/// The condition of `runs_queued`: pending, and waiting for its turn.
pub const QUEUED: &str = "state = 0 AND due_at IS NULL";
/// Pending or running.
pub const UNFINISHED: &str = "state + 0 < 2";

const _: () = assert!(PENDING == 0 && RUNNING == 1 && SUCCEEDED == 2, "the conditions above spell these numbers");

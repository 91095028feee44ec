//! Rows, as they are written and read. No decision is made here.

pub mod journal;
pub mod kept;
pub mod run_states;
pub mod runs;
pub mod schedules;
pub mod set_aside;

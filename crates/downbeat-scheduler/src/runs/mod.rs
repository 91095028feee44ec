//! What happens to runs once they are recorded.

mod endings;
mod operations;
mod reports;
pub(crate) mod senders;

pub(crate) use endings::{cancel, release_queued};
pub use operations::Completion;
pub use reports::Report;

//! The actors. They hold timers and mailboxes; what they know, the store knows too.

mod dispatcher;
mod keeper;
mod mailbox;
mod registry;
mod schedule;
mod supervise;
mod watcher;

pub use dispatcher::Dispatcher;
pub use keeper::Keeper;
pub use mailbox::{Mailbox, Reply};
pub use registry::Registry;
pub use supervise::supervise;
pub use watcher::Watcher;

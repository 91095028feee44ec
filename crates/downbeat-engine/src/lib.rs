//! Downbeat's moving parts. To follow a start from timer to target, read in this order:
//!
//! 1. `actors::schedule`: one actor a schedule holds its timer, and tells the dispatcher when it is due.
//! 2. `actors::dispatcher`: commits what is due in groups, through the store's ledger.
//! 3. `courier`: sends committed runs, a lane for each target, and reports back to the dispatcher.
//! 4. `targets`: one attempt at Conductor, HTTP, Kafka or the built-in runner.
//!
//! [`Engine`] starts and stops them, and is all that the rest of the program sees.

mod actors;
mod check;
pub mod clock;
mod courier;
mod engine;
pub mod intake;
pub mod kafka;
mod metrics;
mod node;
pub mod outbound;
mod requests;
pub mod settings;
mod targets;

pub use check::check_documents;
pub use downbeat_runner::Step;
pub use downbeat_store as store;
pub use downbeat_store::ledger::ApplyOptions;
pub use engine::Engine;
pub use requests::NodeStatus;
pub use settings::Settings;
pub use targets::conductor_api::{ConductorApi, ConductorError};

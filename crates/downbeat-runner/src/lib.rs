//! Downbeat's built-in runner for Serverless Workflow documents.
//!
//! A document compiles once into a [`Program`]. A run is a tree of frames that a pure machine moves forward until it
//! needs a reply or a later time. That tree is the checkpoint, so resuming is the same code as carrying on. The clock,
//! the network, secrets and storage belong to the [`Host`].

mod call;
mod driver;
mod error;
mod host;
mod hosts;
pub mod limits;
mod machine;
mod program;
mod secrets;
mod step;
mod template;

pub use driver::run;
pub use error::WorkflowError;
pub use host::{Checkpoint, Ending, Host, Interrupted, NoReply, Request, Response, Secret, Start};
pub use hosts::{host_and_port, lists_host};
pub use program::Program;
pub use secrets::without_secrets;
pub use step::Step;

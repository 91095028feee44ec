//! The actors. They hold timers and indexes; what they know, the store knows too.

mod correlator;
mod dispatcher;
mod heartbeat;
mod lease;
mod registry;
mod schedule;
#[cfg(test)]
mod simulation;
mod supervise;

pub use correlator::CorrelatorActor;
pub use dispatcher::Dispatcher;
pub use heartbeat::Heartbeat;
pub use lease::LeaseRenewer;
pub use registry::Registry;
pub use supervise::supervise;

//! The shards that a node owns: following the lease, loading them, and handing them over.

mod handover;
mod load;
mod ownership;

pub use load::ShardLoader;
pub use ownership::OwnedShards;
pub(crate) use ownership::Ownership;

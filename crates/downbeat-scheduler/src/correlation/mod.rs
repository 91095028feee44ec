//! From a matched event to a run. Each match belongs to a shard. The shard's [`Correlator`] deduplicates and joins it
//! in memory, and the result is stored with the duplicate key and the Kafka offset in one transaction.

mod arrival;
mod batch;
mod buffers;
mod changes;
mod correlator;
mod dedup;
mod load;
mod recent;
mod router;

pub use batch::{Batch, Gap, Unreadable};
pub use changes::{Changes, Receipt};
pub use correlator::{Correlator, CorrelatorStatus};

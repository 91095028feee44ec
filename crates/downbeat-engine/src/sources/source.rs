//! What every source that fetches events by itself does.

use futures::future::BoxFuture;

use super::status::SourcesStatus;

pub trait Source: Send + Sync {
    /// Resolves once it knows where to begin, or has tried to find out for as long as a start may wait.
    fn started(&self) -> BoxFuture<'_, ()>;

    /// Stores what it has read, and reads no more. The correlator is still running.
    fn stop(&self) -> BoxFuture<'_, ()>;

    /// Fills in its own part.
    fn describe(&self, status: &mut SourcesStatus);
}

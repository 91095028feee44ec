//! The reads that the API and the console make. Each takes one pooled connection, on a blocking thread.

mod events;
mod overview;
mod runs;
mod schedules;

use downbeat_core::Time;
use downbeat_store::query::{AuditEntry, Cluster, Page, Scope, Totals};
use downbeat_store::{Reader, Refusal, StoreError};
use tokio::sync::Semaphore;

pub use self::overview::Overview;
pub use self::runs::Executions;
pub use self::schedules::{DraftContext, Found, ScheduleActivity, ScheduleActivityQuery};
use crate::engine::Engine;

impl Engine {
    pub async fn totals(&self) -> Result<Totals, Refusal> {
        self.query(|reader| reader.totals()).await
    }

    pub async fn cluster(&self) -> Result<Cluster, Refusal> {
        self.query(|reader| reader.cluster()).await
    }

    /// Newest first.
    pub async fn audit(
        &self,
        subject: Option<String>,
        scope: Scope,
        before: Option<i64>,
        limit: usize,
    ) -> Result<Page<AuditEntry>, Refusal> {
        self.query(move |reader| reader.audit(subject.as_deref(), &scope, before, limit)).await
    }

    pub async fn is_session_revoked(&self, id: i64, expires_at: Time) -> Result<bool, Refusal> {
        self.query(move |reader| reader.is_session_revoked(id, expires_at)).await
    }

    async fn query<T: Send + 'static>(
        &self,
        read: impl FnOnce(&mut Reader) -> Result<T, StoreError> + Send + 'static,
    ) -> Result<T, Refusal> {
        Ok(self.node.read(read).await?)
    }

    /// A query that may be slow. Only a few run at once, which leaves connections for the reads that starts need.
    async fn search<T: Send + 'static>(
        &self,
        read: impl FnOnce(&mut Reader) -> Result<T, StoreError> + Send + 'static,
    ) -> Result<T, Refusal> {
        static SEARCHES: Semaphore = Semaphore::const_new(2);
        let permit = SEARCHES.acquire().await;
        self.query(move |reader| {
            let _permit = permit;
            read(reader)
        })
        .await
    }
}

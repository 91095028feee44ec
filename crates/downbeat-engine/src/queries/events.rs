//! What became of events.

use downbeat_store::query::{Page, Scope, TraceEntry, WaitingEvent};
use downbeat_store::{AsideKind, Refusal, SetAside};

use crate::engine::Engine;

impl Engine {
    /// The outcomes of an event within the scope, and the copies of it that were set aside.
    pub async fn trace(
        &self,
        id: String,
        source: Option<String>,
        scope: &Scope,
    ) -> Result<(Vec<TraceEntry>, Vec<SetAside>), Refusal> {
        let (mut outcomes, mut aside) = self.query(move |reader| reader.trace(&id, source.as_deref())).await?;
        outcomes.retain(|entry| scope.covers(entry.schedule.as_deref().unwrap_or_default()));
        aside.retain(|record| is_visible(record, scope));
        Ok((outcomes, aside))
    }

    /// Oldest first.
    pub async fn waiting_events(
        &self,
        schedule: Option<String>,
        scope: Scope,
        after: Option<i64>,
        limit: usize,
    ) -> Result<Page<WaitingEvent>, Refusal> {
        self.query(move |reader| reader.waiting_page(schedule.as_deref(), &scope, after, limit)).await
    }

    /// Newest first.
    pub async fn set_aside_events(
        &self,
        kind: Option<AsideKind>,
        scope: Scope,
        before: Option<i64>,
        limit: usize,
    ) -> Result<Page<SetAside>, Refusal> {
        self.query(move |reader| reader.set_aside_page(kind, &scope, before, limit)).await
    }

    pub async fn set_aside_event(&self, id: i64, scope: &Scope) -> Result<Option<SetAside>, Refusal> {
        Ok(self.query(move |reader| reader.set_aside_by_id(id)).await?.filter(|record| is_visible(record, scope)))
    }
}

fn is_visible(record: &SetAside, scope: &Scope) -> bool {
    scope.covers(record.schedule_name.as_deref().unwrap_or_default())
}

//! What the API asks of a running engine.

use std::sync::atomic::Ordering::SeqCst;

use downbeat_core::Time;
use downbeat_core::definition::{ConductorForm, Parsed};
use downbeat_core::event::Event;
use downbeat_core::run_id::RunId;
use downbeat_store::ledger::{ApplyOptions, Batch, Change, Completion, Save, SaveRequest};
use downbeat_store::{Ledger, Reader, Refusal, Store, StoreError, StoredRun};
use serde::{Deserialize, Serialize};

use crate::actors::Reply;
use crate::check::{check_documents, missing_secret, unmet_needs};
use crate::engine::Engine;
use crate::intake::Intake;
use crate::kafka::KafkaStatus;
use crate::settings::Settings;
use crate::targets::callback_token;

/// This node, now.
#[derive(Clone, Debug, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct NodeStatus {
    pub name: String,
    pub ready: bool,
    pub store: String,
    pub store_up: bool,
    /// An operator is holding every start.
    pub on_hold: bool,
    /// It has a Conductor to start workflows on.
    pub has_conductor: bool,
    /// Conductor's search has found none of the workflows that this node started and then looked for.
    #[serde(default)]
    pub conductor_finds_nothing: bool,
    pub shards: i64,
    pub schedules: i64,
    pub backlog: i64,
    pub backlog_age_seconds: f64,
    pub open_breakers: i64,
    pub waiting_events: i64,
    pub duplicate_window_seconds: f64,
    pub clock_steps: u64,
    pub kafka: Option<KafkaStatus>,
}

async fn answer<T, E: From<StoreError>>(reply: Reply<T, E>) -> Result<T, E> {
    reply.await.unwrap_or_else(|_| {
        Err(StoreError::Unavailable("the request was cut short, and may or may not have taken effect".into()).into())
    })
}

impl Engine {
    /// All or nothing. `actor` names who asked, for the audit log.
    pub async fn apply(
        &self,
        actor: String,
        mut parsed: Parsed,
        options: ApplyOptions,
    ) -> Result<Vec<Change>, Refusal> {
        check_documents(&parsed).map_err(Refusal::Invalid)?;
        let schedules: Vec<_> = parsed.definitions.iter().map(|definition| &definition.schedule).collect();
        let unmet = unmet_needs(&self.targets, &schedules, &parsed.definitions).await?;
        for (definition, unmet) in parsed.definitions.iter_mut().zip(unmet) {
            let unmet = unmet.or_else(|| missing_secret(&self.targets, definition));
            definition.warnings.extend(unmet);
        }
        answer(self.node.mailbox.save(SaveRequest { actor, save: Save::Apply(parsed, options) })).await
    }

    /// Saves a Conductor schedule as Conductor's API does.
    pub async fn upsert(&self, actor: String, schedule: ConductorForm) -> Result<Vec<Change>, Refusal> {
        let request = SaveRequest { actor, save: Save::Upsert(Box::new(schedule)) };
        let mut changes = answer(self.node.mailbox.save(request)).await?;
        // Its target is known only now, since the stored `downbeat` block may have been kept.
        for Change { saved, warnings, .. } in &mut changes {
            let schedules: Vec<_> = saved.iter().map(|saved| &saved.standing.revision.schedule).collect();
            // It is saved, so a read that fails costs only the warning.
            warnings.extend(unmet_needs(&self.targets, &schedules, &[]).await.into_iter().flatten().flatten());
        }
        Ok(changes)
    }

    /// Returns once the events are durable, all of them or none.
    pub async fn publish(&self, events: Vec<Event>) -> Result<(), Refusal> {
        let intake = Intake(self.node.clone());
        let events: Vec<_> = events.into_iter().map(|event| intake.prepare(event)).collect();
        if let Some(full) = events.iter().find_map(|prepared| intake.blocked_at(prepared)) {
            return Err(Refusal::Full(full.to_owned()));
        }
        Ok(answer(intake.submit(Batch { events, ..Batch::default() })).await?)
    }

    pub async fn complete(&self, completion: Completion) -> Result<StoredRun, Refusal> {
        answer(self.node.mailbox.complete(completion)).await
    }

    /// Whether `token` is the one that was sent with this run. It takes the same time either way.
    pub fn is_callback_token(&self, id: RunId, token: &str) -> bool {
        blake3::Hash::from_hex(token).is_ok_and(|given| given == callback_token(self.node.store.secret(), id))
    }

    /// Any other change: pause, delete, backfill, cancel and the rest of the [`Ledger`]'s.
    pub async fn change<T: Send + 'static>(
        &self,
        change: impl FnOnce(&mut Ledger) -> Result<T, Refusal> + Send + 'static,
    ) -> Result<T, Refusal> {
        answer(self.node.mailbox.run(change)).await
    }

    pub async fn read<T: Send + 'static>(
        &self,
        read: impl FnOnce(&mut Reader) -> Result<T, Refusal> + Send + 'static,
    ) -> Result<T, Refusal> {
        self.node.read(read).await
    }

    pub fn now(&self) -> Time {
        self.node.clock.now()
    }

    /// The first start of a store that was made from a backup.
    pub fn restored_at(&self) -> Option<Time> {
        self.node.restored_at.get().copied()
    }

    pub fn store(&self) -> &Store {
        &self.node.store
    }

    pub fn settings(&self) -> &Settings {
        &self.node.settings
    }

    /// Its schedules are armed, it can reach the store, and it is not shutting down.
    pub fn is_ready(&self) -> bool {
        self.node.armed.load(SeqCst) && !self.node.leaving.load(SeqCst) && self.node.metrics.store_up.get() == 1
    }

    pub fn status(&self) -> NodeStatus {
        let (node, metrics) = (&self.node, &self.node.metrics);
        NodeStatus {
            name: node.settings.node_name.clone(),
            ready: self.is_ready(),
            store: node.store.kind().into(),
            store_up: metrics.store_up.get() == 1,
            on_hold: node.on_hold.load(SeqCst),
            has_conductor: node.settings.conductor.is_some(),
            conductor_finds_nothing: self.targets.search_lag.finds_nothing(),
            shards: metrics.shards_held.get(),
            schedules: metrics.schedules.get(),
            backlog: metrics.backlog.get(),
            backlog_age_seconds: metrics.backlog_age.get(),
            open_breakers: metrics.open_breakers.get(),
            waiting_events: metrics.waiting_events.get(),
            duplicate_window_seconds: metrics.duplicate_window.get(),
            clock_steps: metrics.clock_steps.get(),
            kafka: self.consumers.lock().as_ref().map(|consumers| consumers.status()),
        }
    }

    /// In the OpenMetrics text format.
    pub fn metrics(&self) -> String {
        self.node.metrics.kafka_lag.set(
            self.status().kafka.iter().flat_map(|kafka| &kafka.partitions).filter_map(|partition| partition.lag).sum(),
        );
        self.node.metrics.encode()
    }
}

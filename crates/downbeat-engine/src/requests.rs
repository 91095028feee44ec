//! The changes that the API asks of a running engine, and the state of this node. `actor` names who asked, for the
//! audit log.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use downbeat_core::Time;
use downbeat_core::definition::{ConductorForm, Parsed};
use downbeat_core::event::Event;
use downbeat_core::run::Cause;
use downbeat_core::run_id::RunId;
use downbeat_core::state::Replay;
use downbeat_scheduler::{ApplyOptions, Change, Completion, LargeApply, MOST_SAVED, Save, SaveRequest, Scheduler};
use downbeat_store::tables::{BYTES_PER_PAGE, jobs, rows_within, runs};
use downbeat_store::{Refusal, StoredRun, Tag};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::check::{check_documents, missing_secret, unmet_needs};
use crate::engine::Engine;
use crate::mailbox::answer;
use crate::node::Node;
use crate::settings::Settings;
use crate::sources::{Intake, KafkaStatus, SourcesStatus, http};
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

/// How often a request looks whether what it waits for is done.
const CHECK_EVERY: Duration = Duration::from_millis(50);
/// A delete waits this long at most for its schedule's pending runs to be cancelled.
const WAIT_FOR_CANCELS: Duration = Duration::from_secs(30);
/// Retrying a run takes a round trip of its own.
const MOST_RETRIED: usize = 100;

/// Hands a large apply's job to the shards' owners if its request ends early, for whatever reason.
struct AbandonOnDrop<'a>(&'a Node, Option<i64>);

impl Drop for AbandonOnDrop<'_> {
    fn drop(&mut self) {
        if let Some(job) = self.1 {
            drop(self.0.dispatcher.run(move |scheduler| scheduler.abandon_apply(job)));
        }
    }
}

impl Engine {
    /// All or nothing.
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
        let mut request = SaveRequest { actor, save: Save::Apply(parsed, options) };
        if !request.can_share() || request.weight() > MOST_SAVED {
            match self.node.read(|reader| LargeApply::new(reader.sql(), request)).await? {
                Ok(large) => return self.apply_in_pages(large).await,
                Err(small) => request = small,
            }
        }
        answer(self.node.dispatcher.save(request)).await
    }

    async fn apply_in_pages(&self, mut apply: LargeApply) -> Result<Vec<Change>, Refusal> {
        let mut unfinished = AbandonOnDrop(&self.node, None);
        loop {
            apply = self.node.read(move |reader| apply.prepare(reader.sql()).map(|()| apply)).await?;
            // It comes back even if the step fails, so that freeing it is not the dispatcher's work.
            let stepped;
            (stepped, apply) = self.change(move |scheduler| Ok((scheduler.continue_apply(&mut apply), apply))).await?;
            unfinished.1 = apply.job();
            stepped?;
            if let Some(changes) = apply.take_changes() {
                unfinished.1 = None;
                return Ok(changes);
            }
            if apply.is_waiting() {
                tokio::time::sleep(CHECK_EVERY).await;
            }
        }
    }

    /// Saves a Conductor schedule as Conductor's API does.
    pub async fn upsert(&self, actor: String, schedule: ConductorForm) -> Result<Vec<Change>, Refusal> {
        let request = SaveRequest { actor, save: Save::Upsert(Box::new(schedule)) };
        let mut changes = answer(self.node.dispatcher.save(request)).await?;
        // Its target is known only now, since the stored `downbeat` block may have been kept.
        for Change { saved, warnings, .. } in &mut changes {
            let schedules: Vec<_> = saved.iter().map(|saved| &saved.current.revision.schedule).collect();
            // It is saved, so a read that fails costs only the warning.
            warnings.extend(unmet_needs(&self.targets, &schedules, &[]).await.into_iter().flatten().flatten());
        }
        Ok(changes)
    }

    /// Returns once the events are durable. If it fails, some may be, and sending all again is safe.
    pub async fn publish(&self, events: Vec<Event>) -> Result<(), Refusal> {
        http::publish(&Intake::new(self.node.clone()), events).await
    }

    /// Ends a run as its target's callback says.
    pub async fn complete(
        &self,
        id: RunId,
        succeeded: bool,
        reason: Option<String>,
        output: Option<Box<RawValue>>,
    ) -> Result<StoredRun, Refusal> {
        let mut delay = None;
        if let Some(output) = &output
            && let Some(stored) = self.node.read(move |reader| reader.runs_by_number([id.number])).await?.pop()
            && stored.run.cause == Cause::After
        {
            delay = self.targets.delay_after(&stored.revision, Some(output)).await;
        }
        answer(self.node.dispatcher.complete(Completion { id, succeeded, reason, output, delay })).await
    }

    /// Whether `token` is the one that was sent with this run. It takes the same time either way.
    pub fn is_callback_token(&self, id: RunId, token: &str) -> bool {
        blake3::Hash::from_hex(token).is_ok_and(|given| given == callback_token(self.node.store.secret(), id))
    }

    /// Also cancels its pending runs.
    pub async fn delete(&self, actor: String, name: String) -> Result<(), Refusal> {
        let Some(job) = self.change(move |scheduler| scheduler.delete(&actor, &name)).await? else { return Ok(()) };
        // The schedule is deleted and the job will finish, whether or not this sees it do so.
        let _ = tokio::time::timeout(WAIT_FOR_CANCELS, async {
            while self.node.read(move |reader| jobs::exists(reader.sql(), job)).await.unwrap_or(false) {
                tokio::time::sleep(CHECK_EVERY).await;
            }
        })
        .await;
        Ok(())
    }

    pub async fn delete_calendar(&self, actor: String, name: String) -> Result<(), Refusal> {
        self.change(move |scheduler| scheduler.delete_calendar(&actor, &name)).await
    }

    /// Gives a result for each name.
    pub async fn set_paused(
        &self,
        actor: String,
        names: Vec<String>,
        paused: bool,
        reason: Option<String>,
    ) -> Result<Vec<Result<(), Refusal>>, Refusal> {
        self.change(move |scheduler| scheduler.set_paused(&actor, &names, paused, reason.as_deref())).await
    }

    /// From now, or after another scheduler's `last_slot`. `discard` drops the starts that the pause kept.
    pub async fn resume(
        &self,
        actor: String,
        name: String,
        last_slot: Option<Time>,
        discard: bool,
    ) -> Result<(), Refusal> {
        self.change(move |scheduler| scheduler.resume(&actor, &name, last_slot, discard)).await
    }

    /// Adds the tags, or removes them.
    pub async fn tag(&self, actor: String, name: String, tags: Vec<Tag>, add: bool) -> Result<(), Refusal> {
        self.change(move |scheduler| scheduler.tag(&actor, &name, &tags, add)).await
    }

    pub async fn run_now(&self, actor: String, name: String) -> Result<RunId, Refusal> {
        self.change(move |scheduler| scheduler.run_now(&actor, &name)).await
    }

    pub async fn backfill(
        &self,
        actor: String,
        name: String,
        from: Time,
        to: Time,
        rerun: bool,
    ) -> Result<Replay, Refusal> {
        self.change(move |scheduler| scheduler.backfill(&actor, &name, from, to, rerun)).await
    }

    /// Stops a backfill or a catch-up.
    pub async fn cancel_replay(&self, actor: String, name: String, id: RunId) -> Result<(), Refusal> {
        self.change(move |scheduler| scheduler.cancel_replay(&actor, &name, id)).await
    }

    /// Gives a result for each id.
    pub async fn cancel(&self, actor: String, ids: Vec<RunId>) -> Result<Vec<Result<StoredRun, Refusal>>, Refusal> {
        self.change(move |scheduler| scheduler.cancel(&actor, &ids)).await
    }

    /// Gives, for each id, the id of the new run.
    pub async fn retry(&self, actor: String, ids: Vec<RunId>) -> Result<Vec<Result<RunId, Refusal>>, Refusal> {
        let numbers: Vec<_> = ids.iter().map(|id| id.number).collect();
        let sizes = FxHashMap::from_iter(self.node.read(|reader| runs::sizes(reader.sql(), numbers)).await?);
        let mut results = Vec::new();
        while results.len() < ids.len() {
            let rest = &ids[results.len()..];
            let next = rest.iter().take(MOST_RETRIED).map(|id| sizes.get(&id.number).copied().unwrap_or(0));
            let (actor, page) = (actor.clone(), rest[..rows_within(next, BYTES_PER_PAGE)].to_vec());
            results.extend(self.change(move |scheduler| scheduler.retry(&actor, &page)).await?);
        }
        Ok(results)
    }

    /// Takes a set-aside event in again, or `corrected` in its place.
    pub async fn replay_event(&self, actor: String, id: i64, corrected: Option<Event>) -> Result<(), Refusal> {
        self.change(move |scheduler| scheduler.replay_event(&actor, id, corrected.as_ref())).await
    }

    /// Holds or releases every start, on every node.
    pub async fn set_hold(&self, actor: String, on_hold: bool) -> Result<(), Refusal> {
        self.change(move |scheduler| scheduler.set_hold(&actor, on_hold)).await
    }

    /// Signs a console session out, on every node.
    pub async fn revoke_session(&self, id: i64, expires_at: Time) -> Result<(), Refusal> {
        self.change(move |scheduler| scheduler.revoke_session(id, expires_at)).await
    }

    async fn change<T: Send + 'static>(
        &self,
        change: impl FnOnce(&mut Scheduler) -> Result<T, Refusal> + Send + 'static,
    ) -> Result<T, Refusal> {
        answer(self.node.dispatcher.run(change)).await
    }

    pub fn now(&self) -> Time {
        self.node.clock.now()
    }

    /// The first start of a store that was made from a backup.
    pub fn restored_at(&self) -> Option<Time> {
        self.node.restored_at.get().copied()
    }

    /// A key for one purpose, which is the same on every node of the cluster.
    pub fn derive_key(&self, purpose: &str) -> [u8; 32] {
        blake3::derive_key(purpose, self.node.store.secret())
    }

    pub fn settings(&self) -> &Settings {
        &self.node.settings
    }

    /// Its schedules are armed, it can reach the store, and it is not shutting down.
    pub fn is_ready(&self) -> bool {
        self.node.armed.load(SeqCst) && !self.node.leaving.load(SeqCst) && self.node.store_is_up.load(SeqCst)
    }

    pub fn status(&self) -> NodeStatus {
        let (node, metrics) = (&self.node, &self.node.metrics);
        let mut sources = SourcesStatus::default();
        self.sources.get().into_iter().flatten().for_each(|source| source.describe(&mut sources));
        NodeStatus {
            name: node.settings.node_name.clone(),
            ready: self.is_ready(),
            store: node.store.kind().into(),
            store_up: node.store_is_up.load(SeqCst),
            on_hold: node.on_hold.load(SeqCst),
            has_conductor: node.settings.conductor.is_some(),
            conductor_finds_nothing: self.targets.search_lag.finds_nothing(),
            shards: node.shards_owned.load(SeqCst) as i64,
            schedules: metrics.schedules.get(),
            backlog: metrics.backlog.get(),
            backlog_age_seconds: metrics.backlog_age.get(),
            open_breakers: metrics.open_breakers.get(),
            waiting_events: metrics.waiting_events.get(),
            duplicate_window_seconds: metrics.duplicate_window.get(),
            clock_steps: metrics.clock_steps.get(),
            kafka: sources.kafka,
        }
    }

    /// In the OpenMetrics text format.
    pub fn metrics(&self) -> String {
        let (metrics, status) = (&self.node.metrics, self.status());
        let partitions = status.kafka.iter().flat_map(|kafka| &kafka.partitions);
        metrics.kafka_lag.set(partitions.filter_map(|partition| partition.lag).sum());
        metrics.store_up.set(status.store_up.into());
        metrics.shards_held.set(status.shards);
        metrics.encode()
    }
}

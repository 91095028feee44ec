//! Asks the brokers what exists: which topics are missing, where each partition resumes, and where it ends.
//!
//! It has a connection of its own, because on a consumer's its questions would queue behind a waiting fetch.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::{KafkaResult, RDKafkaErrorCode};
use rdkafka::metadata::Metadata;
use rdkafka::{ClientConfig, Offset};

use super::beginning::has_begun;
use super::offsets::{self, OffsetAndEpoch, Offsets, TIMEOUT};
use super::topic_ids::{self, TopicIds};
use super::validation::gap;
use super::{Failure, Partition, Shared};
use crate::kafka::context::{Context, ask};
use crate::kafka::settings::Subscription;
use downbeat_scheduler::Batch;
use downbeat_store::Position;

pub(super) fn connect(consumer_config: &ClientConfig) -> KafkaResult<Arc<BaseConsumer<Context>>> {
    consumer_config.clone().remove("group.id").create_with_context(Context::default()).map(Arc::new)
}

impl Shared {
    pub(super) fn metadata_client(&self) -> Arc<BaseConsumer<Context>> {
        self.metadata_client.lock().clone()
    }

    /// Brings the status up to date. Returns whether every subscription has begun.
    pub(super) fn discover(&self, all_begun: bool) -> bool {
        let discovery = || -> Result<bool, Failure> {
            if let Some(restored_at) = self.intake.restored_at().filter(|_| !all_begun) {
                self.store_ends_at(restored_at)?;
            }
            let all_begun = all_begun
                || self.begin().map(|stored| self.subscriptions.iter().all(|entry| has_begun(entry, &stored)))?;
            let found = self.subscriptions.iter().map(|entry| self.partitions(entry)).collect::<Result<Vec<_>, _>>()?;
            let is_whole = found.iter().all(Option::is_some);
            let partitions: Vec<Partition> = found.into_iter().flatten().flatten().collect();
            let ids = self.identify(&partitions)?;
            if is_whole {
                self.topics.lock().0.retain(|topic, _| ids.0.contains_key(topic));
            }
            match self.offsets(partitions, Offset::End).map(|ends| self.status.set_ends(ends)) {
                Ok(has_gone_back) => self.epoch_resets.fetch_add(has_gone_back.into(), Ordering::Relaxed),
                Err(error) => {
                    // It may be asking for a leader epoch that the cluster no longer has.
                    *self.metadata_client.lock() = connect(&self.consumer_config)?;
                    return Err(error);
                }
            };
            Ok(all_begun)
        };
        let result = discovery();
        self.status
            .report(&format!("brokers {}", self.settings.brokers), result.as_ref().err().map(Failure::to_string));
        result.unwrap_or(all_begun)
    }

    /// The ids that the topics of `partitions` have now.
    pub(super) fn identify<'a>(
        &self,
        partitions: impl IntoIterator<Item = &'a Partition>,
    ) -> Result<TopicIds, Failure> {
        let topics: BTreeSet<&str> = partitions.into_iter().map(|(topic, _)| &**topic).collect();
        if topics.is_empty() {
            return Ok(TopicIds::default());
        }
        let ids = ask(&self.metadata_client(), |client| TopicIds::fetch(client, &Vec::from_iter(topics), TIMEOUT))?;
        let mut known = self.topics.lock();
        for topic in ids.without_id().filter(|&topic| !known.0.contains_key(topic)) {
            tracing::warn!(
                "Kafka, topic {topic}: the brokers give it no id, which takes Kafka 2.8 or later. If it is deleted \
                 and created again, its first records may be passed over unnoticed; give a new topic a new name"
            );
        }
        known.0.extend(ids.0.clone());
        Ok(ids)
    }

    /// Where to resume each of `partitions`. A topic that took the place of another begins again, with a gap.
    pub(super) fn resume_at(&self, partitions: Vec<Partition>, ids: &TopicIds) -> Result<Offsets, Failure> {
        let mut stored = self.stored()?;
        if !partitions.iter().all(|partition| stored.contains_key(&ids.key(partition))) {
            stored = self.begin()?;
        }
        let (mut offsets, mut gaps, start) = (Offsets::new(), Vec::new(), OffsetAndEpoch::default());
        for partition in partitions {
            let (topic, number) = &partition;
            let unknown = || format!("cannot tell yet where topic {topic:?} begins");
            let is_new = || self.subscriptions.iter().all(|entry| !entry.covers(topic) || has_begun(entry, &stored));
            let next = match stored.get(&ids.key(&partition)) {
                _ if !ids.0.contains_key(topic) => return Err(unknown().into()),
                Some(&next) => next,
                None if stored.keys().any(|(name, other)| other == number && topic_ids::is_of(name, topic)) => {
                    let cause = "the topic was deleted and created again, with any records that had not been read";
                    gaps.push(gap(&partition, ids, start, start, cause));
                    start
                }
                // A position under the bare name is from before the brokers gave ids.
                None => stored.get(&partition).copied().or_else(|| is_new().then_some(start)).ok_or_else(unknown)?,
            };
            offsets.insert(partition, next);
        }
        self.store(Batch { gaps, ..Batch::default() })?;
        Ok(offsets)
    }

    /// The partitions that `entry` covers now; nothing if the broker will not say.
    pub(super) fn partitions(&self, entry: &Subscription) -> Result<Option<Vec<Partition>>, Failure> {
        let name = entry.pattern.is_none().then_some(entry.text.as_str());
        let metadata: Metadata = ask(&self.metadata_client(), |client| client.fetch_metadata(name, TIMEOUT))?;
        let topics: Vec<_> = metadata.topics().iter().filter(|topic| entry.covers(topic.name())).collect();
        let mut errors = topics.iter().filter_map(|topic| topic.error()).map(RDKafkaErrorCode::from);
        let refusal = errors.find(|code| *code != RDKafkaErrorCode::UnknownTopicOrPartition);
        let partitions: Vec<Partition> = topics
            .iter()
            .flat_map(|topic| topic.partitions().iter().map(|partition| (topic.name().to_owned(), partition.id())))
            .collect();
        let problem =
            refusal.map(|code| code.to_string()).or_else(|| partitions.is_empty().then(|| "no such topic".into()));
        self.status.report(&format!("topic {}", entry.text), problem);
        Ok(refusal.is_none().then_some(partitions))
    }

    pub(super) fn offsets(&self, partitions: Vec<Partition>, which: Offset) -> Result<Offsets, Failure> {
        offsets::fetch(&self.metadata_client(), partitions, which)
    }

    pub(super) fn stored(&self) -> Result<Offsets, Failure> {
        let entry =
            |Position { topic, partition, next, epoch }| ((topic, partition), OffsetAndEpoch { offset: next, epoch });
        Ok(self.intake.positions()?.into_iter().map(entry).collect())
    }

    /// Stores a batch that has no records.
    pub(super) fn store(&self, batch: Batch) -> Result<(), Failure> {
        if !(batch.gaps.is_empty() && batch.first_positions.is_empty() && batch.positions.is_empty()) {
            self.intake.submit(batch).blocking_recv()??;
        }
        Ok(())
    }
}

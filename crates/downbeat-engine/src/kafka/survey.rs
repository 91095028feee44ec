//! Asks the brokers what exists: which topics are missing, where each partition resumes, and where it ends.
//!
//! It has a connection of its own, because on a consumer's its questions would queue behind a waiting fetch.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::RDKafkaErrorCode;
use rdkafka::metadata::Metadata;
use rdkafka::{Offset, TopicPartitionList};

use super::beginning::has_begun;
use super::context::Context;
use super::settings::Subscription;
use super::topic_ids::{self, TopicIds};
use super::{Failure, Partition, Shared, positions};
use crate::intake::{Batch, Gap};

const TIMEOUT: Duration = Duration::from_secs(3);

pub(super) type Offsets = BTreeMap<Partition, i64>;

impl Shared {
    /// Brings the status up to date. Returns whether every subscription has begun.
    pub(super) fn survey(&self, all_begun: bool) -> bool {
        let survey = || -> Result<bool, Failure> {
            let all_begun = all_begun
                || self.begin().map(|stored| self.subscriptions.iter().all(|entry| has_begun(entry, &stored)))?;
            let found = self.subscriptions.iter().map(|entry| self.partitions(entry)).collect::<Result<Vec<_>, _>>()?;
            let is_whole = found.iter().all(Option::is_some);
            let partitions: Vec<Partition> = found.into_iter().flatten().flatten().collect();
            let ids = self.identify(&partitions)?;
            if is_whole {
                self.topics.lock().0.retain(|topic, _| ids.0.contains_key(topic));
            }
            self.board.set_ends(self.offsets(partitions, Offset::End)?);
            Ok(all_begun)
        };
        let result = survey();
        self.board.report(&format!("brokers {}", self.settings.brokers), result.as_ref().err().map(Failure::to_string));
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
        let ids = self.ask(|client| TopicIds::fetch(client, &Vec::from_iter(topics), TIMEOUT))?;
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
        let (mut offsets, mut replaced) = (Offsets::new(), Offsets::new());
        for partition in partitions {
            let (topic, number) = &partition;
            let unknown = || format!("cannot tell yet where topic {topic:?} begins");
            let is_new = || self.subscriptions.iter().all(|entry| !entry.covers(topic) || has_begun(entry, &stored));
            let next = match stored.get(&ids.key(&partition)) {
                _ if !ids.0.contains_key(topic) => return Err(unknown().into()),
                Some(&next) => next,
                None if stored.keys().any(|(name, other)| other == number && topic_ids::is_of(name, topic)) => {
                    replaced.insert(partition.clone(), 0);
                    0
                }
                // A position under the bare name is from before the brokers gave ids.
                None => stored.get(&partition).copied().or_else(|| is_new().then_some(0)).ok_or_else(unknown)?,
            };
            offsets.insert(partition, next);
        }
        let cause = "the topic was deleted and created again, with any records that had not been read";
        self.store(replaced.keys().map(|partition| gap(partition, 0, cause, 0)).collect(), &ids.keyed(&replaced))?;
        Ok(offsets)
    }

    /// Moves each position that the broker no longer has to its partition's earliest record, and records the gap.
    pub(super) fn mend(&self, wanted: Offsets, ids: &TopicIds) -> Result<(), Failure> {
        if ids.replaced_in(&self.identify(wanted.keys())?).is_some() {
            // The next session sees to it.
            return Ok(());
        }
        let ask = |which| self.offsets(wanted.keys().cloned(), which);
        let (mut earliest, ends) = (ask(Offset::Beginning)?, ask(Offset::End)?);
        earliest.retain(|partition, first| wanted[partition] < *first || wanted[partition] > ends[partition]);
        let explain = |(partition, &first): (&Partition, &i64)| {
            let next = wanted[partition];
            let cause = if next < first {
                format!("offsets {next} to {} were deleted before they were read", first - 1)
            } else {
                format!("the partition now ends before offset {next}, so it was truncated or created again")
            };
            gap(partition, next, &cause, first)
        };
        self.store(earliest.iter().map(explain).collect(), &ids.keyed(&earliest))
    }

    /// The partitions that `entry` covers now; nothing if the broker will not say.
    pub(super) fn partitions(&self, entry: &Subscription) -> Result<Option<Vec<Partition>>, Failure> {
        let name = entry.pattern.is_none().then_some(entry.text.as_str());
        let metadata: Metadata = self.ask(|client| client.fetch_metadata(name, TIMEOUT))?;
        let topics: Vec<_> = metadata.topics().iter().filter(|topic| entry.covers(topic.name())).collect();
        let mut errors = topics.iter().filter_map(|topic| topic.error()).map(RDKafkaErrorCode::from);
        let refusal = errors.find(|code| *code != RDKafkaErrorCode::UnknownTopicOrPartition);
        let partitions: Vec<Partition> = topics
            .iter()
            .flat_map(|topic| topic.partitions().iter().map(|partition| (topic.name().to_owned(), partition.id())))
            .collect();
        let problem =
            refusal.map(|code| code.to_string()).or_else(|| partitions.is_empty().then(|| "no such topic".into()));
        self.board.report(&format!("topic {}", entry.text), problem);
        Ok(refusal.is_none().then_some(partitions))
    }

    /// The first offsets or the ends. An end is the start of the oldest open transaction, if there is one.
    /// A number asks for the first record stamped at that time or later, and partitions without one are left out.
    pub(super) fn offsets(
        &self,
        partitions: impl IntoIterator<Item = Partition>,
        which: Offset,
    ) -> Result<Offsets, Failure> {
        let mut question = TopicPartitionList::new();
        for (topic, number) in partitions.into_iter().collect::<BTreeSet<_>>() {
            question.add_partition_offset(&topic, number, which)?;
        }
        if question.count() == 0 {
            return Ok(Offsets::new());
        }
        let answer = self.ask(|client| client.offsets_for_times(question, TIMEOUT))?;
        let elements = answer.elements();
        let offsets = elements.iter().filter_map(|found| match (found.error(), found.offset(), which) {
            (Ok(()), Offset::Offset(offset), _) => Some(Ok(((found.topic().to_owned(), found.partition()), offset))),
            (Ok(()), Offset::End, Offset::Offset(_)) => None,
            _ => Some(Err(format!("{}/{} has no leader that answers", found.topic(), found.partition()).into())),
        });
        offsets.collect()
    }

    fn ask<T>(
        &self,
        question: impl FnOnce(&BaseConsumer<Context>) -> rdkafka::error::KafkaResult<T>,
    ) -> Result<T, Failure> {
        let answer = question(&self.surveyor);
        // Each poll takes one queued log line or error, and an empty queue looks the same as a log line.
        for _ in 0..200 {
            self.surveyor.poll(Duration::ZERO);
        }
        let context = self.surveyor.context();
        Ok(answer.inspect(|_| context.forget_error()).map_err(|error| context.explain(error))?)
    }

    pub(super) fn stored(&self) -> Result<Offsets, Failure> {
        Ok(self.intake.positions()?.into_iter().map(|found| ((found.topic, found.partition), found.next)).collect())
    }

    pub(super) fn store(&self, gaps: Vec<Gap>, offsets: &Offsets) -> Result<(), Failure> {
        if !offsets.is_empty() {
            let batch = Batch { events: Vec::new(), unreadable: Vec::new(), gaps, positions: positions(offsets) };
            self.intake.submit(batch).blocking_recv()??;
        }
        Ok(())
    }
}

fn gap((topic, number): &Partition, wanted: i64, cause: &str, first: i64) -> Gap {
    let gap = Gap { origin: format!("{topic}/{number}/{wanted}"), reason: format!("{cause}; resuming at {first}") };
    tracing::warn!("Kafka, {}: {}", gap.origin, gap.reason);
    gap
}

//! Asks the brokers what exists: which topics are missing, where a new subscription begins, where partitions end.
//!
//! It has a connection of its own, because on a consumer's its questions would queue behind a waiting fetch.

use std::collections::BTreeMap;
use std::time::Duration;

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::RDKafkaErrorCode;
use rdkafka::metadata::Metadata;
use rdkafka::{Offset, TopicPartitionList};

use super::context::Context;
use super::settings::{StartFrom, Subscription};
use super::{Failure, Partition, Shared, positions};
use crate::intake::{Batch, Gap};

const TIMEOUT: Duration = Duration::from_secs(3);
/// A stored position under this partition number says that the subscription of that text has begun. From then on a
/// partition without a position must be new, and is read from its start, also if it appeared while no node ran.
const BEGUN: i32 = -1;

pub(super) type Offsets = BTreeMap<Partition, i64>;

impl Shared {
    /// Brings the status up to date. Returns whether every subscription has begun.
    pub(super) fn survey(&self, all_begun: bool) -> bool {
        let survey = || -> Result<bool, Failure> {
            let all_begun = all_begun
                || self.begin().map(|stored| self.subscriptions.iter().all(|entry| has_begun(entry, &stored)))?;
            let mut partitions = Vec::new();
            for entry in &self.subscriptions {
                partitions.extend(self.partitions(entry)?.unwrap_or_default());
            }
            self.board.set_ends(self.offsets(partitions, Offset::End)?);
            Ok(all_begun)
        };
        let result = survey();
        self.board.report(&format!("brokers {}", self.settings.brokers), result.as_ref().err().map(Failure::to_string));
        result.unwrap_or(all_begun)
    }

    /// Where to resume each of `partitions`.
    pub(super) fn resume_at(&self, partitions: Vec<Partition>) -> Result<Offsets, Failure> {
        let mut stored = self.stored()?;
        if !partitions.iter().all(|partition| stored.contains_key(partition)) {
            stored = self.begin()?;
        }
        let position = |partition: Partition| {
            let is_new =
                || self.subscriptions.iter().all(|entry| !entry.covers(&partition.0) || has_begun(entry, &stored));
            let next = stored.get(&partition).copied().or_else(|| is_new().then_some(0));
            let next = next.ok_or_else(|| format!("cannot tell yet where topic {:?} begins", partition.0))?;
            Ok((partition, next))
        };
        partitions.into_iter().map(position).collect()
    }

    /// Moves each position that the broker no longer has to its partition's earliest record, and records the gap.
    pub(super) fn mend(&self, wanted: Offsets) -> Result<(), Failure> {
        let ask = |which| self.offsets(wanted.keys().cloned(), which);
        let (mut earliest, ends) = (ask(Offset::Beginning)?, ask(Offset::End)?);
        earliest.retain(|partition, first| wanted[partition] < *first || wanted[partition] > ends[partition]);
        let gap = |(partition, &first): (&Partition, &i64)| {
            let next = wanted[partition];
            let cause = if next < first {
                format!("offsets {next} to {} were deleted before they were read", first - 1)
            } else {
                format!("the partition now ends before offset {next}, so it was truncated or created again")
            };
            let gap = Gap {
                origin: format!("{}/{}/{next}", partition.0, partition.1),
                reason: format!("{cause}; resuming at {first}"),
            };
            tracing::warn!("Kafka, {}: {}", gap.origin, gap.reason);
            gap
        };
        self.store(earliest.iter().map(gap).collect(), &earliest)
    }

    /// Stores the first positions of the subscriptions that have not begun. Returns all stored positions.
    fn begin(&self) -> Result<Offsets, Failure> {
        let _one_at_a_time = self.beginning.lock();
        let mut stored = self.stored()?;
        let mut first = Offsets::new();
        let from = if self.settings.from == StartFrom::Latest { Offset::End } else { Offset::Beginning };
        for entry in self.subscriptions.iter().filter(|entry| !has_begun(entry, &stored)) {
            let Some(mut partitions) = self.partitions(entry)? else { continue };
            let is_followed =
                |topic: &str| self.subscriptions.iter().any(|other| other.covers(topic) && has_begun(other, &stored));
            partitions.retain(|partition| !stored.contains_key(partition) && !is_followed(&partition.0));
            first.extend(self.offsets(partitions, from)?);
            first.insert((entry.text.clone(), BEGUN), 0);
        }
        self.store(Vec::new(), &first)?;
        stored.extend(first);
        Ok(stored)
    }

    /// The partitions that `entry` covers now; nothing if the broker will not say.
    fn partitions(&self, entry: &Subscription) -> Result<Option<Vec<Partition>>, Failure> {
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
    fn offsets(&self, partitions: impl IntoIterator<Item = Partition>, which: Offset) -> Result<Offsets, Failure> {
        let mut question = TopicPartitionList::new();
        for (topic, number) in partitions.into_iter().collect::<std::collections::BTreeSet<_>>() {
            question.add_partition_offset(&topic, number, which)?;
        }
        if question.count() == 0 {
            return Ok(Offsets::new());
        }
        let answer = self.ask(|client| client.offsets_for_times(question, TIMEOUT))?;
        let elements = answer.elements();
        let offsets = elements.iter().map(|found| match (found.error(), found.offset()) {
            (Ok(()), Offset::Offset(offset)) => Ok(((found.topic().to_owned(), found.partition()), offset)),
            _ => Err(format!("{}/{} has no leader that answers", found.topic(), found.partition()).into()),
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

    fn stored(&self) -> Result<Offsets, Failure> {
        Ok(self.intake.positions()?.into_iter().map(|found| ((found.topic, found.partition), found.next)).collect())
    }

    fn store(&self, gaps: Vec<Gap>, offsets: &Offsets) -> Result<(), Failure> {
        if !offsets.is_empty() {
            let batch = Batch { events: Vec::new(), unreadable: Vec::new(), gaps, positions: positions(offsets) };
            self.intake.submit(batch).blocking_recv()??;
        }
        Ok(())
    }
}

fn has_begun(entry: &Subscription, stored: &Offsets) -> bool {
    stored.contains_key(&(entry.text.clone(), BEGUN))
}

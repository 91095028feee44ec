//! Checks positions against the logs as they are now, and moves those whose records are gone (KIP-320).
//!
//! librdkafka checks a position only when a leader changes under it, and does not hand over where the logs diverge.
//! That is found here from the records, each of which carries the epoch of the leader that wrote it.

use std::collections::BTreeSet;
use std::ops::Range;
use std::time::{Duration, Instant};

use rdkafka::Offset;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};

use super::offsets::{self, OffsetAndEpoch, Offsets, TIMEOUT, list};
use super::topic_ids::TopicIds;
use super::{Failure, Partition, Shared};
use crate::kafka::context::{Context, ask};
use downbeat_scheduler::Batch;
use downbeat_scheduler::Gap;

/// A consumer that does not poll for long is put out of its group.
const MOST_SEARCHING: Duration = Duration::from_secs(5);
const SEARCH: [(&str, &str); 4] = [
    // An open transaction would hide the end of the log.
    ("isolation.level", "read_uncommitted"),
    ("enable.partition.eof", "true"),
    ("fetch.wait.max.ms", "1"),
    ("queued.min.messages", "1"),
];

/// Where to go on, and the cause if that leaves a gap.
type Verdict = (OffsetAndEpoch, Option<String>);

impl Shared {
    /// Stores where each of `wanted` goes on under its present leader, with any gap, and returns those positions.
    /// It leaves out partitions that have no leader, and those that there was no time for.
    pub(super) fn validate(&self, wanted: &Offsets, ids: &TopicIds) -> Result<Offsets, Failure> {
        if wanted.is_empty() || ids.replaced_in(&self.identify(wanted.keys())?).is_some() {
            // The next session sees to a new topic.
            return Ok(Offsets::new());
        }
        let led = self.with_leaders(wanted)?;
        let (firsts, ends) = (self.offsets(led.clone(), Offset::Beginning)?, self.offsets(led, Offset::End)?);
        let (mut valid, mut batch) = (Offsets::new(), Batch::default());
        let (mut searcher, began) = (None, Instant::now());
        for (partition, end) in ends {
            let (read, first) = (wanted[&partition], firsts[&partition].offset);
            let (next, cause) = if read.offset < first {
                let cause = format!("offsets {} to {} were deleted before they were read", read.offset, first - 1);
                (OffsetAndEpoch { offset: first, ..end }, Some(cause))
            } else if read.offset <= end.offset && (read.epoch.is_none() || read.epoch == end.epoch) {
                (OffsetAndEpoch { offset: read.offset, ..end }, None)
            } else if began.elapsed() < MOST_SEARCHING {
                let client = match &searcher {
                    Some(client) => client,
                    None => searcher.insert(self.searcher()?),
                };
                Log { client, partition: &partition, first, has_id: ids.has_id(&partition.0) }.compare(read)?
            } else {
                continue;
            };
            match cause {
                Some(cause) => batch.gaps.push(gap(&partition, ids, read, next, &cause)),
                None if next != read => batch.positions.push(next.position(ids.key(&partition))),
                None => {}
            }
            valid.insert(partition, next);
        }
        self.store(batch)?;
        Ok(valid)
    }

    /// One partition without a leader would fail a question about them all.
    fn with_leaders(&self, wanted: &Offsets) -> Result<Vec<Partition>, Failure> {
        let topics: BTreeSet<&str> = wanted.keys().map(|(topic, _)| &**topic).collect();
        let only = topics.first().copied().filter(|_| topics.len() == 1);
        let metadata = ask(&self.metadata_client(), |client| client.fetch_metadata(only, TIMEOUT))?;
        let led = metadata.topics().iter().flat_map(|topic| {
            let led = topic.partitions().iter().filter(|partition| partition.leader() >= 0);
            led.map(|partition| (topic.name().to_owned(), partition.id()))
        });
        Ok(led.filter(|partition| wanted.contains_key(partition)).collect())
    }

    /// It is given partitions by hand, and never joins the group.
    fn searcher(&self) -> Result<BaseConsumer<Context>, Failure> {
        let mut config = self.consumer_config.clone();
        config.extend(SEARCH.map(|(name, value)| (name.to_owned(), value.to_owned())));
        Ok(config.create_with_context(Context::default())?)
    }
}

struct Log<'a> {
    client: &'a BaseConsumer<Context>,
    partition: &'a Partition,
    first: i64,
    has_id: bool,
}

impl Log<'_> {
    fn compare(&self, read: OffsetAndEpoch) -> Result<Verdict, Failure> {
        let end = offsets::fetch(self.client, [self.partition.clone()], Offset::End)?[self.partition];
        let kept = self.first..read.offset.min(end.offset);
        let shorter_end = (end.offset < read.offset).then_some(end.offset);
        let unsure = |cause: &str| Some(format!("{cause}, and records written since may have been passed over"));
        let (offset, cause) = match (read.epoch, end.epoch) {
            (Some(then), Some(now)) if then < now => match self.end_of_epoch(then, kept)?.or(shorter_end) {
                Some(lost) => {
                    (lost, Some(format!("the partition lost its tail, with offsets {lost} to {}", read.offset - 1)))
                }
                None => (read.offset, None),
            },
            // A leader that has not heard of its successor looks the same, so its records are not read again.
            (Some(then), Some(now)) if then > now && self.has_id => {
                (kept.end, unsure(&format!("the partition's leader epoch went back from {then} to {now}")))
            }
            _ if shorter_end.is_none() => (read.offset, None),
            // A leader keeps all that it wrote, so the present one wrote only after the loss. If it seems to have
            // written the whole log, its epochs mean nothing, unless this can be a new topic.
            (_, now) => {
                let written_since = self.end_of_epoch(now.unwrap_or(0) - 1, kept)?;
                let offset = written_since.filter(|&offset| offset > self.first || !self.has_id);
                let how = if self.has_id { "truncated" } else { "truncated or created again" };
                let cause = format!("the partition now ends before offset {}, so it was {how}", read.offset);
                (offset.unwrap_or(end.offset), unsure(&cause))
            }
        };
        Ok((OffsetAndEpoch { offset, ..end }, cause))
    }

    /// The offset after the last record of `epoch` or before, if a later epoch has records in `range`.
    fn end_of_epoch(&self, epoch: i32, range: Range<i64>) -> Result<Option<i64>, Failure> {
        let (mut low, mut high, mut has_later) = (range.start, range.end, false);
        // Nearly always the last record is still there, and settles it.
        let mut tried = high - 1;
        while low < high {
            match self.record_from(tried)?.filter(|record| record.offset < range.end) {
                Some(record) if record.epoch <= Some(epoch) => low = record.offset + 1,
                later => (high, has_later) = (tried, has_later || later.is_some()),
            }
            tried = low.midpoint(high);
        }
        Ok(has_later.then_some(low))
    }

    /// The first record at `offset` or later. Compaction and transaction markers leave offsets without one.
    fn record_from(&self, offset: i64) -> Result<Option<OffsetAndEpoch>, Failure> {
        self.client.assign(&list([(self.partition.clone(), OffsetAndEpoch { offset, epoch: None })])?)?;
        let deadline = Instant::now() + TIMEOUT;
        let found = loop {
            match self.client.poll(deadline.saturating_duration_since(Instant::now())) {
                Some(Ok(message)) => break Some(OffsetAndEpoch::of(&message)),
                Some(Err(KafkaError::PartitionEOF(_))) => break None,
                // It may be about another broker.
                Some(Err(KafkaError::MessageConsumption(code)))
                    if code != RDKafkaErrorCode::AutoOffsetReset && Instant::now() < deadline => {}
                _ => {
                    let (topic, number) = self.partition;
                    let problem = format!("cannot read {topic}/{number} at offset {offset} to check its position");
                    return Err(self.client.context().explain(problem).into());
                }
            }
        };
        self.client.unassign()?;
        Ok(found)
    }
}

pub(super) fn gap(partition: &Partition, ids: &TopicIds, from: OffsetAndEpoch, to: OffsetAndEpoch, cause: &str) -> Gap {
    let origin = format!("{}/{}/{}", partition.0, partition.1, from.offset.min(to.offset));
    let reason = format!("{cause}; resuming at {}", to.offset);
    tracing::warn!("Kafka, {origin}: {reason}");
    Gap { origin, reason, from: from.position(ids.key(partition)), to: to.position(ids.key(partition)) }
}

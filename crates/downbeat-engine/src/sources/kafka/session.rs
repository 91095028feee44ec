//! One consumer's time in the group. The group only shares out partitions: the store says where each resumes.
//!
//! Any failure ends the session, and the next starts again from the store.

use std::collections::{BTreeMap, BTreeSet};
use std::mem::take;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use downbeat_scheduler::Prepared;
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode};
use rdkafka::message::BorrowedMessage;
use rdkafka::{Message, Offset};

use super::offsets::{OffsetAndEpoch, Offsets, list};
use super::pipeline::{Item, OpenBatch, Submission};
use super::restore::EndAtRestore;
use super::topic_ids::TopicIds;
use super::{Failure, Partition, Shared, record};
use crate::kafka::context::{Change, Context};
use crate::sources::status::PartitionStatus;

const IDLE_POLL: Duration = Duration::from_millis(100);
/// While records wait for the batch before them.
const BUSY_POLL: Duration = Duration::from_millis(1);
const MAINTAIN_EVERY: Duration = Duration::from_millis(250);
const SEEK_TIMEOUT: Duration = Duration::from_secs(5);
const RECORDS_AT_ONCE: usize = 32;

struct Cursor {
    is_plain: bool,
    /// The position it began at is known to be in the log. From there on, librdkafka notices a lost tail.
    is_valid: bool,
    end_at_restore: Option<EndAtRestore>,
    /// The next offset to read; to send to the store; to have stored; and to have told the group about.
    read: OffsetAndEpoch,
    sent: OffsetAndEpoch,
    stored: OffsetAndEpoch,
    committed: Option<OffsetAndEpoch>,
    /// The event that paused the partition, and the position after it.
    blocked: Option<(Prepared, OffsetAndEpoch)>,
}

pub(super) struct Session<'a> {
    shared: &'a Shared,
    number: usize,
    consumer: &'a BaseConsumer<Context>,
    subscribed: BTreeSet<String>,
    /// Of the topics in `cursors`.
    ids: TopicIds,
    cursors: BTreeMap<String, BTreeMap<i32, Cursor>>,
    batch: OpenBatch,
    submission: Option<Submission>,
    has_problem: bool,
}

impl<'a> Session<'a> {
    /// Consumes until told to stop.
    pub fn run(shared: &Shared, number: usize) -> Result<(), Failure> {
        let epoch_resets = shared.epoch_resets.load(Ordering::Relaxed);
        let consumer: BaseConsumer<Context> = shared.consumer_config.create_with_context(Context::default())?;
        let mut session = Session {
            shared,
            number,
            consumer: &consumer,
            subscribed: BTreeSet::new(),
            ids: TopicIds::default(),
            cursors: BTreeMap::new(),
            batch: OpenBatch::default(),
            submission: None,
            has_problem: true,
        };
        session.follow_topics()?;
        let result = session.consume(epoch_resets);
        session.flush();
        result
    }

    fn consume(&mut self, epoch_resets: usize) -> Result<(), Failure> {
        let mut maintained_at = Instant::now();
        while !self.shared.is_stopping() {
            let timeout = match (self.batch.is_empty(), &self.submission) {
                (true, _) => IDLE_POLL,
                (false, Some(_)) => BUSY_POLL,
                (false, None) => Duration::ZERO,
            };
            let is_quiet = self.gather(timeout)?;
            self.follow_group()?;
            self.confirm(self.batch.is_full());
            if self.submission.is_none() && (is_quiet || self.batch.is_full() || self.batch.is_stale()) {
                self.send();
            }
            if maintained_at.elapsed() >= MAINTAIN_EVERY {
                self.follow_topics()?;
                if self.shared.epoch_resets.load(Ordering::Relaxed) != epoch_resets {
                    return Err("a partition's leader epoch went back".into());
                }
                self.unblock()?;
                self.publish();
                maintained_at = Instant::now();
            }
        }
        Ok(())
    }

    /// Reads a few records. Returns whether there were no more.
    fn gather(&mut self, mut timeout: Duration) -> Result<bool, Failure> {
        for _ in 0..RECORDS_AT_ONCE {
            if self.batch.is_full() {
                break;
            }
            match self.consumer.poll(take(&mut timeout)) {
                None => return Ok(true),
                Some(Ok(message)) => self.accept(&message)?,
                Some(Err(error)) => self.handle(error)?,
            }
        }
        Ok(false)
    }

    fn accept(&mut self, message: &BorrowedMessage) -> Result<(), Failure> {
        self.recover();
        let (topic, number, at) = (message.topic(), message.partition(), OffsetAndEpoch::of(message));
        let cursor = self.cursors.get_mut(topic).and_then(|cursors| cursors.get_mut(&number));
        let Some(cursor) = cursor.filter(|cursor| cursor.blocked.is_none()) else { return Ok(()) };
        if !cursor.is_valid && cursor.read.epoch.is_some_and(|epoch| at.epoch > Some(epoch)) {
            let valid = self.shared.validate(&[((topic.to_owned(), number), cursor.read)].into(), &self.ids)?;
            if !valid.values().any(|valid| valid.offset == cursor.read.offset) {
                return Err(format!("{topic}/{number} may no longer have the records that were read").into());
            }
        }
        cursor.is_valid = true;
        let next = cursor.read.past(at);
        let mut item = record::read(message, topic, cursor.is_plain, self.shared);
        if let (Item::Event(prepared), Some(end)) = (&mut item, cursor.end_at_restore) {
            prepared.arrived_at = end.arrival(message);
        }
        match item {
            Item::Event(prepared) if self.shared.intake.is_blocked(&prepared) => {
                tracing::warn!(
                    "Kafka, {topic}/{number}: paused at offset {} until a schedule's backlog has room",
                    at.offset
                );
                cursor.blocked = Some((prepared, next));
                self.consumer.pause(&list([((topic.to_owned(), number), at)])?)?;
            }
            item => {
                cursor.read = next;
                self.batch.push(item);
            }
        }
        Ok(())
    }

    fn handle(&mut self, error: KafkaError) -> Result<(), Failure> {
        use RDKafkaErrorCode::{
            AllBrokersDown, AutoOffsetReset, BrokerTransportFailure, Resolve, UnknownTopicOrPartition,
        };
        let explained = self.consumer.context().explain(&error);
        match error {
            KafkaError::MessageConsumption(AutoOffsetReset) => {
                // It is also how a lost tail is reported. The error does not name the partition, and librdkafka has
                // stopped fetching it for good.
                self.take_blocked();
                self.flush();
                let read = self.offsets(|cursor| Some(cursor.read));
                self.shared.validate(&read, &self.ids)?;
                return Err("a partition no longer has the offset that was to be read next".into());
            }
            // Discovery reports these, and also sees when they are over.
            KafkaError::MessageConsumption(
                AllBrokersDown | BrokerTransportFailure | Resolve | UnknownTopicOrPartition,
            ) => {}
            KafkaError::MessageConsumption(_) => {
                self.has_problem = true;
                self.shared.report_consumer(self.number, Some(explained));
            }
            _ => return Err(explained.into()),
        }
        Ok(())
    }

    /// Takes the events that paused their partitions, full backlog or not, because Kafka may no longer have them.
    fn take_blocked(&mut self) {
        for cursor in self.cursors.values_mut().flat_map(BTreeMap::values_mut) {
            if let Some((prepared, next)) = cursor.blocked.take() {
                self.batch.push(Item::Event(prepared));
                cursor.read = next;
            }
        }
    }

    fn recover(&mut self) {
        if take(&mut self.has_problem) {
            self.shared.report_consumer(self.number, None);
        }
    }

    fn unblock(&mut self) -> KafkaResult<()> {
        for (topic, cursors) in &mut self.cursors {
            for (&number, cursor) in cursors {
                let Some((blocked, next)) = cursor.blocked.clone() else { continue };
                let mut prepared = self.shared.intake.prepare(blocked.event);
                prepared.arrived_at = blocked.arrived_at;
                if !self.shared.intake.is_blocked(&prepared) {
                    self.batch.push(Item::Event(prepared));
                    cursor.read = next;
                    cursor.blocked = None;
                    let sought =
                        self.consumer.seek_partitions(list([((topic.clone(), number), next)])?, SEEK_TIMEOUT)?;
                    sought.elements().iter().try_for_each(|partition| partition.error())?;
                    self.consumer.resume(&sought)?;
                }
            }
        }
        Ok(())
    }

    fn send(&mut self) {
        if !self.batch.is_empty() {
            let positions = self.offsets(|cursor| {
                (std::mem::replace(&mut cursor.sent, cursor.read) != cursor.read).then_some(cursor.read)
            });
            self.submission = Some(Submission::start(take(&mut self.batch), positions, &self.ids, self.shared));
        }
    }

    fn confirm(&mut self, wait: bool) {
        let Some(submission) = self.submission.take_if(|submission| submission.is_stored(wait, self.shared)) else {
            return;
        };
        for ((topic, number), next) in submission.positions {
            if let Some(cursor) = self.cursors.get_mut(&topic).and_then(|cursors| cursors.get_mut(&number)) {
                cursor.stored = next;
            }
        }
    }

    /// Stores all that was read. It gives up only at shutdown, which leaves the rest to be read again.
    fn flush(&mut self) {
        while self.submission.is_some() || !self.batch.is_empty() {
            if self.submission.is_none() {
                self.send();
            }
            self.confirm(true);
            if self.submission.is_some() && self.shared.is_stopping() {
                break;
            }
        }
        self.publish();
    }

    /// Shows the stored positions in the status, and to lag tools through the group.
    fn publish(&mut self) {
        let moved = self.offsets(|cursor| {
            (cursor.committed.replace(cursor.stored) != Some(cursor.stored)).then_some(cursor.stored)
        });
        if !moved.is_empty()
            && let Err(error) = list(moved).and_then(|moved| self.consumer.commit(&moved, CommitMode::Async))
        {
            tracing::debug!(%error, "could not commit offsets to the Kafka group");
        }
        // librdkafka's own position also passes transaction markers, which would otherwise show as lag for ever.
        let passed = self.consumer.position().map(|list| list.to_topic_map()).unwrap_or_default();
        let status = |topic: &String, partition: i32, cursor: &Cursor| {
            let paused = cursor.blocked.is_some();
            let position = match passed.get(&(topic.clone(), partition)) {
                Some(&Offset::Offset(passed)) if !paused && cursor.stored == cursor.read => {
                    passed.max(cursor.stored.offset)
                }
                _ => cursor.stored.offset,
            };
            PartitionStatus { topic: topic.clone(), partition, position, lag: None, paused }
        };
        let all = self
            .cursors
            .iter()
            .flat_map(|(topic, cursors)| cursors.iter().map(|(number, cursor)| status(topic, *number, cursor)));
        self.shared.status.set_partitions(self.number, all.collect());
    }

    fn offsets(&mut self, mut pick: impl FnMut(&mut Cursor) -> Option<OffsetAndEpoch>) -> Offsets {
        let mut offsets = Offsets::new();
        for (topic, cursors) in &mut self.cursors {
            offsets.extend(
                cursors
                    .iter_mut()
                    .filter_map(|(number, cursor)| pick(cursor).map(|next| ((topic.clone(), *number), next))),
            );
        }
        offsets
    }
}

impl Drop for Session<'_> {
    /// The consumer closes next, and would wait for ever on a change that nobody answers.
    fn drop(&mut self) {
        let context = self.consumer.context();
        context.closing.store(true, Ordering::Relaxed);
        let unanswered = context.change.lock().take();
        if let Some(Err(error)) = unanswered.map(|change| change.answer(self.consumer)) {
            tracing::debug!(%error, "could not answer the Kafka group while closing");
        }
        self.shared.status.set_partitions(self.number, Vec::new());
    }
}

// Which topics a session asks for, and the partitions that the group gives it or takes away.
impl Session<'_> {
    /// Subscribes by name. Given a pattern, librdkafka would read it as POSIX does, where `\d` is a letter.
    fn follow_topics(&mut self) -> Result<(), Failure> {
        let topics = self.shared.topics.lock().clone();
        self.check_ids(&topics)?;
        let named = self.shared.subscriptions.iter().filter(|entry| entry.pattern.is_none());
        let wanted: BTreeSet<String> = named.map(|entry| entry.text.clone()).chain(topics.0.into_keys()).collect();
        if wanted != self.subscribed {
            match wanted.is_empty() {
                true => self.consumer.unsubscribe(),
                false => self.consumer.subscribe(&wanted.iter().map(String::as_str).collect::<Vec<_>>())?,
            }
            self.subscribed = wanted;
        }
        Ok(())
    }

    fn check_ids(&self, newer: &TopicIds) -> Result<(), Failure> {
        self.ids.replaced_in(newer).map_or(Ok(()), |topic| Err(format!("topic {topic:?} was created again").into()))
    }

    fn follow_group(&mut self) -> Result<(), Failure> {
        let Some(mut change) = self.consumer.context().change.lock().clone() else { return Ok(()) };
        let elements = change.partitions.elements();
        let partitions: Vec<Partition> =
            elements.iter().map(|found| (found.topic().to_owned(), found.partition())).collect();
        // So that whoever reads these partitions next finds their positions current.
        self.flush();
        if change.gained {
            change = Change { gained: true, partitions: list(self.gain(partitions)?)? };
        } else {
            // A pause would outlast the assignment.
            self.consumer.resume(&change.partitions)?;
            for (topic, number) in partitions {
                if let Some(cursors) = self.cursors.get_mut(&topic) {
                    cursors.remove(&number);
                }
            }
            self.cursors.retain(|_, cursors| !cursors.is_empty());
            self.ids.0.retain(|topic, _| self.cursors.contains_key(topic));
        }
        change.answer(self.consumer)?;
        *self.consumer.context().change.lock() = None;
        self.recover();
        self.publish();
        Ok(())
    }

    fn gain(&mut self, partitions: Vec<Partition>) -> Result<Offsets, Failure> {
        let ids = self.shared.identify(&partitions)?;
        self.check_ids(&ids)?;
        let wanted = self.shared.resume_at(partitions.clone(), &ids)?;
        // Trouble with one partition must not hold up the others. Each is then checked at its first record.
        let valid = self.shared.validate(&wanted, &ids).unwrap_or_else(|error| {
            tracing::debug!(%error, "could not check Kafka positions");
            Offsets::new()
        });
        let offsets = if valid == wanted { wanted } else { self.shared.resume_at(partitions, &ids)? };
        let restore =
            self.shared.intake.restored_at().map(|at| self.shared.store_ends_at(at).map(|stored| (stored, at)));
        let restore = restore.transpose()?;
        self.ids.0.extend(ids.0);
        for (partition @ (topic, number), &next) in &offsets {
            let is_plain = self.shared.subscriptions.iter().any(|entry| entry.is_plain && entry.covers(topic));
            let is_valid = valid.get(partition) == Some(&next);
            let end_at_restore =
                restore.as_ref().and_then(|(stored, at)| EndAtRestore::of(self.ids.key(partition), stored, *at));
            let cursor = Cursor {
                is_plain,
                is_valid,
                end_at_restore,
                read: next,
                sent: next,
                stored: next,
                committed: None,
                blocked: None,
            };
            self.cursors.entry(topic.clone()).or_default().insert(*number, cursor);
        }
        Ok(offsets)
    }
}

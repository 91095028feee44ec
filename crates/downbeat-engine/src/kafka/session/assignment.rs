//! Which topics a session asks for, and the partitions that the group gives it or takes away.

use std::collections::BTreeSet;

use rdkafka::consumer::Consumer;

use super::{Cursor, Session};
use crate::kafka::context::Change;
use crate::kafka::offsets::{Offsets, list};
use crate::kafka::restore::EndAtRestore;
use crate::kafka::topic_ids::TopicIds;
use crate::kafka::{Failure, Partition};

impl Session<'_> {
    /// Subscribes by name. Given a pattern, librdkafka would read it as POSIX does, where `\d` is a letter.
    pub(super) fn follow_topics(&mut self) -> Result<(), Failure> {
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

    pub(super) fn follow_group(&mut self) -> Result<(), Failure> {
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

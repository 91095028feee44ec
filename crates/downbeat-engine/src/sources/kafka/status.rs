//! Gathers what the consumers tell an operator: problems, and how far behind each partition is.

use std::collections::BTreeMap;

use parking_lot::Mutex;

use super::offsets::Offsets;
use crate::sources::status::{KafkaStatus, PartitionStatus};

#[derive(Default)]
pub(super) struct StatusReports(Mutex<Notes>);

#[derive(Default)]
struct Notes {
    problems: BTreeMap<String, String>,
    /// By consumer.
    partitions: BTreeMap<usize, Vec<PartitionStatus>>,
    ends: Offsets,
}

impl StatusReports {
    /// Sets or clears the problem with `subject`. Only its beginning and its end are logged.
    pub fn report(&self, subject: &str, problem: Option<String>) {
        let problems = &mut self.0.lock().problems;
        match problem {
            Some(problem) => {
                if !problems.contains_key(subject) {
                    tracing::warn!("Kafka, {subject}: {problem}; retrying");
                }
                problems.insert(subject.to_owned(), problem);
            }
            None if problems.remove(subject).is_some() => tracing::info!("Kafka, {subject}: working again"),
            None => {}
        }
    }

    pub fn set_partitions(&self, consumer: usize, partitions: Vec<PartitionStatus>) {
        self.0.lock().partitions.insert(consumer, partitions);
    }

    /// Returns whether a partition's leader epoch has gone back.
    pub fn set_ends(&self, ends: Offsets) -> bool {
        let known = &mut self.0.lock().ends;
        let earlier = std::mem::replace(known, ends);
        earlier.iter().any(|(partition, then)| known.get(partition).is_some_and(|now| now.epoch < then.epoch))
    }

    pub fn status(&self, group: &str) -> KafkaStatus {
        let notes = self.0.lock();
        let mut partitions: Vec<_> = notes.partitions.values().flatten().cloned().collect();
        partitions.sort_by(|a, b| (&a.topic, a.partition).cmp(&(&b.topic, b.partition)));
        for status in &mut partitions {
            let end = notes.ends.get(&(status.topic.clone(), status.partition));
            status.lag = end.map(|end| (end.offset - status.position).max(0));
        }
        let problems = notes.problems.iter().map(|(subject, problem)| format!("{subject}: {problem}")).collect();
        KafkaStatus { group: group.to_owned(), problems, partitions }
    }
}

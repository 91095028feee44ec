//! What the consumers tell an operator: problems, and how far behind each partition is.

use std::collections::BTreeMap;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::offsets::Offsets;

#[derive(Clone, Debug, Default, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct KafkaStatus {
    pub group: String,
    /// What is wrong now. Each is being retried.
    pub problems: Vec<String>,
    /// Those that this node reads.
    pub partitions: Vec<PartitionStatus>,
}

#[derive(Clone, Debug, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct PartitionStatus {
    pub topic: String,
    pub partition: i32,
    /// The offset of the first record that is not yet in the store.
    pub position: i64,
    /// Records not yet in the store, as of a few seconds ago. Absent until the broker has been asked.
    pub lag: Option<i64>,
    /// Its next event is for a schedule whose backlog is full.
    pub paused: bool,
}

#[derive(Default)]
pub(super) struct Board(Mutex<Notes>);

#[derive(Default)]
struct Notes {
    problems: BTreeMap<String, String>,
    /// By consumer.
    partitions: BTreeMap<usize, Vec<PartitionStatus>>,
    ends: Offsets,
}

impl Board {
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

//! What sources tell an operator.

use serde::{Deserialize, Serialize};

#[derive(Default)]
pub struct SourcesStatus {
    pub kafka: Option<KafkaStatus>,
}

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

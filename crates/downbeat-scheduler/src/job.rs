//! Work that is too large for one transaction. It is decided in one commit, and then carried out a page at a time.

use downbeat_core::key::ScheduleKey;
use serde::{Deserialize, Serialize};

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum Job {
    /// The schedule has more queued runs or kept starts to release.
    Release(ScheduleKey),
    /// Deletes the kept starts below a position.
    DeleteKept { schedule: ScheduleKey, before: i64 },
    /// Cancels the pending runs of deleted schedules, from the last in the list. `after` is how far it has got there.
    CancelPending { schedules: Vec<ScheduleKey>, after: i64 },
    /// Carries out the stored pages of a large apply, or deletes them if it was never committed.
    Apply(Option<CommittedApply>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct CommittedApply {
    pub actor: String,
    pub set: Option<String>,
    pub is_serving: bool,
}

impl Job {
    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("a job has only plain fields")
    }
}

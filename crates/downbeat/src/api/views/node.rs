//! The node that answers. `/cluster` and `/audit` give the store's own `Cluster` and `AuditEntry`.

use downbeat_core::Time;
use downbeat_engine::{NodeStatus, Totals};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Status {
    pub version: String,
    /// The release of the time zone data.
    pub tzdb: String,
    pub now: Time,
    pub node: NodeStatus,
    /// In the whole store. Null while it cannot be reached.
    pub totals: Option<Totals>,
}

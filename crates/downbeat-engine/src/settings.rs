//! All that an operator can set.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

pub use downbeat_runner::Secret;
pub use downbeat_scheduler::History;
use downbeat_scheduler::SchedulerSettings;
use url::Url;

use crate::clock::{Clock, SystemClock};
pub use crate::kafka::KafkaSettings;

const SHORT_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct Settings {
    /// A file's path, or a `postgres://` URL.
    pub store: String,
    /// The PostgreSQL schema that holds the store, if the operator has named one.
    pub store_schema: Option<String>,
    pub node_name: String,
    pub clock: Arc<dyn Clock>,
    pub lease: Duration,
    /// Holds every start until an operator releases them.
    pub paused: bool,
    /// How long a shutdown waits for attempts that are out.
    pub drain: Duration,
    /// Where this node's API listens. No outbound call may go there.
    pub listen: Option<SocketAddr>,
    /// The root of the API as targets reach it, for completion callbacks.
    pub public_url: String,
    pub conductor: Option<ConductorSettings>,
    pub kafka: Option<KafkaSettings>,
    pub secrets: BTreeMap<String, Secret>,
    /// If there are any, the only hosts that outbound calls may go to: `host`, `host:port` or `*.domain`.
    pub allowed_hosts: Vec<String>,
    /// How long a target has to answer a start, unless the schedule has a `timeout`.
    pub request_timeout: Duration,
    /// For each HTTP host that `limits` does not name. Schedules with no call out may go past it.
    pub concurrency: usize,
    /// By target: `host:port`, `conductor`, `kafka:TOPIC` or `workflow:NAME`.
    pub limits: BTreeMap<String, Limit>,
    /// Runs that may wait for one target on one node.
    pub most_pending: usize,
    /// Events that may wait at one schedule on one node.
    pub most_waiting: usize,
    pub duplicate_window: Duration,
    pub most_duplicate_keys: usize,
    /// How many of the events that match nothing are kept each second.
    pub samples_per_second: u32,
    pub history: History,
}

#[derive(Clone)]
pub struct ConductorSettings {
    /// The API's root, with or without `/api`.
    pub url: Url,
    /// A key id and its secret.
    pub login: Option<(String, String)>,
}

/// On one node.
#[derive(Clone, Copy, Debug, Default, serde::Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Limit {
    pub concurrency: Option<NonZeroUsize>,
    /// Attempts a second.
    pub rate: Option<f64>,
}

impl Settings {
    /// The defaults.
    pub fn new(store: impl Into<String>) -> Settings {
        let defaults = SchedulerSettings::new(Arc::new(|| SystemClock.wall()));
        Settings {
            store: store.into(),
            store_schema: None,
            node_name: "downbeat".into(),
            clock: Arc::new(SystemClock),
            lease: Duration::from_secs(4),
            paused: false,
            drain: Duration::from_secs(8),
            listen: None,
            public_url: "http://127.0.0.1:8080".into(),
            conductor: None,
            kafka: None,
            secrets: BTreeMap::new(),
            allowed_hosts: Vec::new(),
            request_timeout: Duration::from_secs(600),
            concurrency: 64,
            limits: BTreeMap::new(),
            most_pending: defaults.most_queued as usize,
            most_waiting: defaults.most_waiting,
            duplicate_window: defaults.duplicate_window,
            most_duplicate_keys: defaults.most_duplicate_keys,
            samples_per_second: defaults.samples_per_second,
            history: defaults.history,
        }
    }

    /// The wait for an answer that no user's work comes before: Kafka's, and Conductor's to all but a start.
    pub fn short_timeout(&self) -> Duration {
        self.request_timeout.min(SHORT_TIMEOUT)
    }
}

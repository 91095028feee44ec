//! Prometheus metrics. Every label's values come from a fixed list, never from users.

use std::sync::atomic::AtomicU64;

use downbeat_core::run::RunState;
use downbeat_store::AsideKind;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::{Metric, Registry};

type Labelled<const N: usize> = Family<[(&'static str, &'static str); N], Counter>;
type Seconds = Gauge<f64, AtomicU64>;

const BUCKETS: [f64; 14] = [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 15.0, 60.0];

pub struct Metrics {
    registry: Registry,
    pub lateness: Histogram,
    pub commits: Histogram,
    pub runs: Labelled<1>,
    pub attempts: Labelled<2>,
    pub events: Labelled<1>,
    pub backlog: Gauge,
    pub backlog_age: Seconds,
    pub open_breakers: Gauge,
    pub waiting_events: Gauge,
    pub duplicate_window: Seconds,
    pub kafka_lag: Gauge,
    pub schedules: Gauge,
    pub shards_held: Gauge,
    pub shards_unowned: Gauge,
    pub clock_skew: Seconds,
    pub clock_steps: Counter,
    pub future_cursors: Counter,
    pub store_up: Gauge,
    pub actor_restarts: Counter,
}

fn add<M: Metric + Clone>(registry: &mut Registry, name: &str, help: &str, metric: M) -> M {
    registry.register(name, help, metric.clone());
    metric
}

impl Default for Metrics {
    fn default() -> Metrics {
        let mut registry = Registry::with_prefix("downbeat");
        macro_rules! add {
            ($name:literal, $help:literal) => {
                add!($name, $help, Default::default())
            };
            ($name:literal, $help:literal, $metric:expr) => {
                add(&mut registry, $name, $help, $metric)
            };
        }
        let metrics = Metrics {
            lateness: add!(
                "start_lateness_seconds",
                "From when a run was due to its first attempt",
                Histogram::new(BUCKETS)
            ),
            commits: add!("commit_seconds", "How long the transactions that record runs took", Histogram::new(BUCKETS)),
            runs: add!("runs", "Runs that ended, by state"),
            attempts: add!("attempts", "Attempts to start a run, by kind of target and outcome"),
            events: add!("events", "Events received, and what became of them at each schedule"),
            backlog: add!("backlog_runs", "Runs that are waiting to start"),
            backlog_age: add!("backlog_age_seconds", "How long the oldest run has been waiting to start"),
            open_breakers: add!("open_breakers", "Targets and schedules whose circuit breaker is open"),
            waiting_events: add!("waiting_events", "Events that wait for a join, a debounce or a batch"),
            duplicate_window: add!("duplicate_window_seconds", "How far back a redelivered event is recognised"),
            kafka_lag: add!("kafka_lag_records", "Records not yet taken from the assigned partitions"),
            schedules: add!("schedules", "Schedules that this node holds"),
            shards_held: add!("shards_held", "Shards that this node holds"),
            shards_unowned: add!("shards_unowned", "Shards that no live node holds"),
            clock_skew: add!("clock_skew_seconds", "This node's clock less the database's"),
            clock_steps: add!("clock_steps", "Steps of the wall clock, and suspends"),
            future_cursors: add!("future_cursors", "Wake-ups that found a schedule's cursor ahead of the clock"),
            store_up: add!("store_up", "Whether the last transaction reached the store"),
            actor_restarts: add!("actor_restarts", "Actors restarted after a panic"),
            registry,
        };
        // A series that first appears at 1 shows no increase, and the first failure would page nobody.
        for state in RunState::ALL.into_iter().filter(|state| state.has_ended()) {
            metrics.runs.get_or_create(&[("state", state.name())]).inc_by(0);
        }
        for outcome in ["received"].into_iter().chain(AsideKind::ALL.map(|kind| kind.name())) {
            metrics.events.get_or_create(&[("outcome", outcome)]).inc_by(0);
        }
        metrics
    }
}

impl Metrics {
    /// In the OpenMetrics text format.
    pub fn encode(&self) -> String {
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &self.registry).expect("writing to a string cannot fail");
        text
    }
}

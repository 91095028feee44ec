//! The settings of `serve`. Each line of the table below is a flag, a `DOWNBEAT_*` variable and a key in the
//! configuration file. No message repeats a value, since any of them may hold a password.

mod resolve;
mod sources;
mod tables;
mod values;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use downbeat_core::Invalid;
use downbeat_engine::Settings;
use downbeat_engine::kafka::StartFrom;
use downbeat_engine::settings::{KafkaSettings, Limit};
use tracing::level_filters::LevelFilter;
use url::Url;

pub use self::sources::{ServeArgs, store_in};
use self::sources::{Sources, flag};
use self::tables::{Properties, SharedSecret};
use self::values::Password;
use crate::access::Token;
use crate::logging::LogFormat;

macro_rules! settings {
    (|$engine:ident, $kafka:ident| $($heading:literal { $(#[doc = $help:literal] $name:ident: $type:ty $(= $default:expr)?,)* })*) => {
        pub struct Config {
            $($(#[doc = $help] pub $name: $type,)*)*
        }

        impl Default for Config {
            fn default() -> Config {
                let ($engine, $kafka) = (Settings::new("downbeat.db"), KafkaSettings::default());
                Config { $($($name: settings!(@or_default $($default)?),)*)* }
            }
        }

        impl Config {
            const NAMES: &[&str] = &[$($(stringify!($name),)*)*];

            fn flags() -> Vec<clap::Arg> {
                let defaults = Config::default();
                vec![$($(flag(stringify!($name), $help, &defaults.$name).help_heading($heading),)*)*]
            }

            /// Takes every sound setting, so that even the faults are logged in the format that was asked for.
            fn fill(&mut self, sources: &Sources) -> Vec<Invalid> {
                [$($(sources.set(stringify!($name), &mut self.$name),)*)*].into_iter().filter_map(Result::err).collect()
            }
        }
    };
    (@or_default) => { Default::default() };
    (@or_default $default:expr) => { $default };
}

settings! { |engine, kafka|
    "Server" {
        /// Where to listen. Any address but loopback needs a token
        listen: SocketAddr = ([127, 0, 0, 1], 8080).into(),
        /// An SQLite file, or a postgres:// URL
        store: String = engine.store,
        /// The PostgreSQL schema that holds the store [default: downbeat]
        store_schema: Option<String>,
        /// This server as targets and browsers reach it; by default, where it listens
        public_url: Option<Url>,
        /// Hold every start until an operator releases them
        paused: bool,
        /// This node's name in the cluster; by default, its host name and port
        node_name: Option<String>,
        /// How long a silent node keeps its shards
        lease: Duration = engine.lease,
        /// How long a shutdown waits for attempts that are out
        drain: Duration = engine.drain,
        /// How long a client may take to send or read each 64 KiB of a body
        body_timeout: Duration = Duration::from_secs(30),
        /// A folder of time zone data that is newer than the built-in data
        tzdb: Option<PathBuf>,
        /// text or json
        log_format: LogFormat = LogFormat::Text,
        /// error, warn, info or debug
        log_level: LevelFilter = LevelFilter::INFO,
    }
    "Access" {
        /// A token that may do everything
        admin_token: Option<Password>,
        /// More tokens: NAME = { role = "admin|read|publish", value|file|env = "...", prefixes = [...] }
        tokens: BTreeMap<String, Token>,
        /// A PEM certificate chain, to serve HTTPS
        tls_cert: Option<PathBuf>,
        /// The certificate's private key, as PEM
        tls_key: Option<PathBuf>,
    }
    "Targets" {
        /// The root of Conductor's API, with or without /api
        conductor_url: Option<Url>,
        /// The key id to log in to Conductor with
        conductor_key: Option<String>,
        /// That key's secret
        conductor_secret: Option<Password>,
        /// Secrets for definitions to name: NAME = { value|file|env = "...", hosts = [...], prefixes = [...] }
        secrets: BTreeMap<String, SharedSecret>,
        /// The only hosts that definitions may call: host, host:port or *.domain
        allowed_hosts: Vec<String>,
        /// How long a target has to answer, unless its schedule has a timeout
        request_timeout: Duration = engine.request_timeout,
        /// Requests out at once to one HTTP host and port
        concurrency: usize = engine.concurrency,
        /// Limits for single targets: "TARGET" = { concurrency = N, rate = PER_SECOND }
        limits: BTreeMap<String, Limit>,
        /// Runs that may wait for one target
        max_pending: usize = engine.most_pending,
    }
    "Events" {
        /// The size of the largest event
        max_event_bytes: usize = kafka.max_event_bytes,
        /// Events that may wait at one schedule
        max_waiting: usize = engine.most_waiting,
        /// How long a redelivered event is recognised
        duplicate_window: Duration = engine.duplicate_window,
        /// How many events are remembered for that
        max_duplicate_keys: usize = engine.most_duplicate_keys,
        /// How many events that match nothing are kept each second
        unmatched_samples: u32 = engine.samples_per_second,
        /// The only senders that the webhook handshake consents to
        webhook_origins: Vec<String>,
    }
    "Kafka" {
        /// The brokers, each as host:port
        kafka_brokers: Vec<String>,
        /// Topics of CloudEvents: names, or patterns that start with ^
        kafka_topics: Vec<String>,
        /// Topics whose records are not CloudEvents, and get wrapped
        kafka_plain_topics: Vec<String>,
        /// Where to begin in a newly listed topic: latest or earliest
        kafka_from: StartFrom = kafka.from,
        /// The consumer group; by default, one named for the store
        kafka_group: Option<String>,
        /// Consumers on this node
        kafka_consumers: usize = kafka.consumers,
        /// The topic that also gets what workflows emit
        kafka_emit_topic: Option<String>,
        /// A librdkafka setting, such as security.protocol=SASL_SSL
        kafka_property: Properties,
    }
    "History" {
        /// How long ended runs are kept
        history_age: Duration = engine.history.age,
        /// Ended runs kept for each schedule
        history_per_schedule: usize = engine.history.per_schedule,
        /// Ended runs kept in all
        history_total: usize = engine.history.total,
        /// How long failed runs are kept, whatever the other limits say
        history_failed_age: Duration = engine.history.failed_age,
    }
}

//! What follows from the settings together.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use downbeat_core::Invalid;
use downbeat_engine::Settings;
use downbeat_engine::settings::{ConductorSettings, History, KafkaSettings};
use url::Url;

use super::Config;
use super::tables::check_hosts;
use crate::access::{Caller, Role, SHORTEST_SAFE_TOKEN, Token};

fn host_name() -> String {
    whoami::hostname().unwrap_or_else(|_| "localhost".into())
}

impl Config {
    pub(super) fn conflicts(&self) -> Vec<Invalid> {
        let tokens = self.all_tokens();
        let has_twins = (1..tokens.len()).any(|end| tokens[..end].iter().any(|token| token.clashes_with(&tokens[end])));
        let uses_kafka = !(self.kafka_topics.is_empty() && self.kafka_plain_topics.is_empty());
        let is_exposed = !self.listen.ip().to_canonical().is_loopback();
        let rules = [
            (
                tokens.is_empty() && is_exposed,
                "--listen is beyond loopback, and no token is set",
                "set DOWNBEAT_ADMIN_TOKEN to a long random string, such as `openssl rand -hex 24` prints",
            ),
            (has_twins, "two tokens have the same value", "give each its own"),
            (
                self.tls_cert.is_some() != self.tls_key.is_some(),
                "HTTPS needs a certificate and its key",
                "give both --tls-cert and --tls-key",
            ),
            (
                self.conductor_key.is_some() != self.conductor_secret.is_some(),
                "logging in to Conductor needs a key and its secret",
                "give both --conductor-key and --conductor-secret",
            ),
            (
                self.conductor_key.is_some() && self.conductor_url.is_none(),
                "there is a key for Conductor, but no Conductor",
                "give --conductor-url",
            ),
            (
                (uses_kafka || self.kafka_emit_topic.is_some()) && self.kafka_brokers.is_empty(),
                "there are Kafka topics, but no broker",
                "give --kafka-brokers host:port",
            ),
            (self.lease < Duration::from_secs(1), "--lease is too short to be renewed in time", "make it 1s or more"),
        ];
        let broken = rules.into_iter().filter(|(is_broken, ..)| *is_broken);
        let hosts = check_hosts(&self.allowed_hosts).map_err(|invalid| invalid.within("--allowed-hosts"));
        let guessable = tokens.iter().filter_map(Token::guessable).filter(|_| is_exposed).map(|name| {
            Invalid::new(format!("--listen is beyond loopback, and the token {name:?} is short enough to be guessed"))
                .fix(format!(
                    "use {SHORTEST_SAFE_TOKEN} or more random characters, such as `openssl rand -hex 24` prints"
                ))
        });
        broken.map(|(_, cause, fix)| Invalid::new(cause).fix(fix)).chain(hosts.err()).chain(guessable).collect()
    }

    pub fn all_tokens(&self) -> Vec<Token> {
        let caller = Caller { name: "admin".into(), role: Role::Admin, scope: Default::default() };
        let admin = self.admin_token.as_ref().map(|token| Token::new(&token.0, caller));
        admin.into_iter().chain(self.tokens.values().cloned()).collect()
    }

    pub fn secret_prefixes(&self) -> BTreeMap<String, Vec<String>> {
        self.secrets.iter().map(|(name, shared)| (name.clone(), shared.prefixes.clone())).collect()
    }

    pub fn scheme(&self) -> &'static str {
        if self.tls_cert.is_some() { "https" } else { "http" }
    }

    /// `bound` has the port that the system chose, if `listen` left that to it.
    pub fn url(&self, bound: SocketAddr) -> Result<Url, Invalid> {
        let address =
            if bound.ip().is_unspecified() { format!("{}:{}", host_name(), bound.port()) } else { bound.to_string() };
        let own = || format!("{}://{address}", self.scheme()).parse().ok();
        let url = self.public_url.clone().or_else(own);
        url.ok_or_else(|| Invalid::new(format!("{address:?} cannot be part of a URL")).fix("give --public-url"))
    }

    pub fn engine_settings(&self, bound: SocketAddr, public_url: &Url) -> Settings {
        let login = self.conductor_key.clone().zip(self.conductor_secret.as_ref().map(|secret| secret.0.clone()));
        Settings {
            node_name: self.node_name.clone().unwrap_or_else(|| format!("{}:{}", host_name(), bound.port())),
            store_schema: self.store_schema.clone(),
            lease: self.lease,
            paused: self.paused,
            drain: self.drain,
            listen: Some(bound),
            public_url: public_url.as_str().trim_end_matches('/').into(),
            conductor: self.conductor_url.clone().map(|url| ConductorSettings { url, login }),
            kafka: (!self.kafka_brokers.is_empty()).then(|| self.kafka_settings()),
            secrets: self.secrets.iter().map(|(name, shared)| (name.clone(), shared.secret.clone())).collect(),
            allowed_hosts: self.allowed_hosts.clone(),
            request_timeout: self.request_timeout,
            concurrency: self.concurrency,
            limits: self.limits.clone(),
            most_pending: self.max_pending,
            most_waiting: self.max_waiting,
            duplicate_window: self.duplicate_window,
            most_duplicate_keys: self.max_duplicate_keys,
            samples_per_second: self.unmatched_samples,
            history: History {
                age: self.history_age,
                per_schedule: self.history_per_schedule,
                total: self.history_total,
                failed_age: self.history_failed_age,
            },
            ..Settings::new(&self.store)
        }
    }

    fn kafka_settings(&self) -> KafkaSettings {
        KafkaSettings {
            brokers: self.kafka_brokers.join(","),
            topics: self.kafka_topics.clone(),
            plain_topics: self.kafka_plain_topics.clone(),
            from: self.kafka_from,
            group: self.kafka_group.clone(),
            properties: self.kafka_property.0.clone(),
            consumers: self.kafka_consumers,
            emit_topic: self.kafka_emit_topic.clone(),
            max_event_bytes: self.max_event_bytes,
        }
    }
}

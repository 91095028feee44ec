//! Keeps the calls of all workflows together within each host's limit on concurrency.

use std::sync::{Arc, Weak};

use downbeat_runner::host_and_port;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use url::Url;

use crate::settings::Settings;

#[derive(Default)]
pub struct Turnstiles {
    /// By `host:port`. One lasts for as long as a call is out or waiting.
    known: Mutex<FxHashMap<String, Weak<Semaphore>>>,
}

impl Turnstiles {
    /// Waits, first come first served, until a call to `url` may go out. Keep the result until it is over.
    pub async fn pass(&self, url: &Url, settings: &Settings) -> OwnedSemaphorePermit {
        self.of(host_and_port(url), settings).acquire_owned().await.expect("nothing closes a turnstile")
    }

    fn of(&self, host: String, settings: &Settings) -> Arc<Semaphore> {
        let mut known = self.known.lock();
        if let Some(turnstile) = known.get(&host).and_then(Weak::upgrade) {
            return turnstile;
        }
        if known.len() == known.capacity() {
            known.retain(|_, turnstile| turnstile.strong_count() > 0);
        }
        let limit = settings.limits.get(&host).and_then(|limit| limit.concurrency);
        let permits = limit.map_or(settings.concurrency, usize::from).min(Semaphore::MAX_PERMITS);
        let turnstile = Arc::new(Semaphore::new(permits));
        known.insert(host, Arc::downgrade(&turnstile));
        turnstile
    }
}

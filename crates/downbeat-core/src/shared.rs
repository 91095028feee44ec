//! Parsed values shared by their text, so that a million schedules hold one copy of each cron and zone.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock};

use parking_lot::RwLock;

use crate::Invalid;

/// Above the 86,400 ways to write a daily cron.
const CAPACITY: usize = 100_000;

pub(crate) struct SharedByText<T>(LazyLock<RwLock<HashMap<Box<str>, Arc<T>>>>);

impl<T> SharedByText<T> {
    pub const fn new() -> Self {
        SharedByText(LazyLock::new(RwLock::default))
    }

    pub fn get(&self, text: &str, parse: impl FnOnce() -> Result<T, Invalid>) -> Result<Arc<T>, Invalid> {
        if let Some(known) = self.0.read().get(text) {
            return Ok(known.clone());
        }
        let parsed = Arc::new(parse()?);
        let mut known = self.0.write();
        if known.len() >= CAPACITY {
            known.clear();
        }
        known.insert(text.into(), parsed.clone());
        Ok(parsed)
    }

    pub fn clear(&self) {
        self.0.write().clear();
    }
}

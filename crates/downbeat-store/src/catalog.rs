//! Parsed revisions, shared for as long as anything uses them, so that each is parsed and held once.

use std::sync::{Arc, Weak};

use downbeat_core::definition;
use downbeat_core::key::{RevisionId, ScheduleKey};
use downbeat_core::schedule::Revision;
use parking_lot::Mutex;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::error::Result;
use crate::sql::{Sql, params};

pub type Revisions = FxHashMap<RevisionId, Arc<Revision>>;

#[derive(Default)]
pub struct Catalog(Mutex<Entries>);

#[derive(Default)]
struct Entries {
    known: FxHashMap<RevisionId, Weak<Revision>>,
    sweep_at: usize,
}

impl Catalog {
    /// Only for revisions that are committed: the id of one that is rolled back is given out again.
    pub fn add<'a>(&self, revisions: impl IntoIterator<Item = &'a Arc<Revision>>) {
        let mut entries = self.0.lock();
        entries.known.extend(revisions.into_iter().map(|revision| (revision.id, Arc::downgrade(revision))));
        if entries.known.len() > entries.sweep_at {
            entries.known.retain(|_, revision| revision.strong_count() > 0);
            entries.sweep_at = entries.known.len() * 2 + 1024;
        }
    }

    /// Leaves out one that is gone, or that cannot be read: a damaged definition stops only its own schedule.
    pub fn get(&self, sql: &mut Sql, ids: impl IntoIterator<Item = RevisionId>) -> Result<Revisions> {
        let (mut found, mut missing) = (Revisions::default(), FxHashSet::default());
        let entries = self.0.lock();
        for id in ids {
            if let Some(revision) = entries.known.get(&id).and_then(Weak::upgrade) {
                found.insert(id, revision);
            } else {
                missing.insert(id);
            }
        }
        drop(entries);
        let mut missing: Vec<_> = missing.into_iter().collect();
        missing.sort_unstable();
        let select = "SELECT id, schedule, name, json FROM revisions {and rows} WHERE id = $1";
        let loaded = sql.bulk_query(select, missing.into_iter().map(|id| params![id]), |row| {
            let (id, key): (RevisionId, ScheduleKey) = (row.get()?, row.get()?);
            let name = row.text()?;
            let schedule = definition::load(row.text().unwrap_or_default().unwrap_or_default());
            let schedule = schedule
                .inspect_err(|invalid| tracing::error!(schedule = name, %invalid, "a stored definition is unreadable"));
            Ok(schedule.ok().map(|schedule| Arc::new(Revision { id, key, schedule })))
        })?;
        self.add(loaded.iter().flatten());
        found.extend(loaded.into_iter().flatten().map(|revision| (revision.id, revision)));
        Ok(found)
    }
}

//! What a transaction records about events: their journal entries, and those that it sets aside.

use std::collections::BTreeMap;

use downbeat_core::key::Shard;

use crate::error::Result;
use crate::ledger::work::Work;
use crate::sql::params;
use crate::tables::journal::Entry;
use crate::tables::set_aside::{self, SetAside};

/// Those that have yet to be written.
#[derive(Default)]
pub struct EventRecords {
    journal: BTreeMap<Shard, Vec<u8>>,
    aside: Vec<SetAside>,
}

impl Work<'_> {
    pub fn note_event(&mut self, shard: Shard, entry: Entry) {
        self.outcome.effects.count_event(entry.fate.name());
        entry.append_to(self.event_records.journal.entry(shard).or_default());
    }

    pub fn set_aside(&mut self, record: SetAside) {
        self.outcome.effects.count_event(record.kind.name());
        self.keep_sample(record);
    }

    /// For a record that does not say what became of its event, and so is not counted as that.
    pub fn keep_sample(&mut self, record: SetAside) {
        let id = self.books.numbers.number(self.now);
        self.event_records.aside.push(SetAside { id, at: self.now, ..record });
    }

    pub fn write_event_records(&mut self) -> Result<()> {
        let EventRecords { journal, aside } = std::mem::take(&mut self.event_records);
        let (numbers, now) = (&mut self.books.numbers, self.now);
        let rows = journal.into_iter().map(|(shard, entries)| params![numbers.number(now), shard, now, entries]);
        self.sql.bulk("INSERT INTO journal {values $1, $2, $3, $4}", rows)?;
        set_aside::insert(self.sql, &aside)
    }
}

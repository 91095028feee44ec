//! Conductor's search of schedules. It wants substrings, exact counts, offsets and several orders, which no index of
//! both databases gives. So the first search reads the names into memory, and each later one reads what has changed.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use downbeat_core::Time;
use downbeat_core::key::{ScheduleKey, Shard};
use rustc_hash::{FxHashMap, FxHashSet};

use super::Reader;
use super::wanted::{Hits, Slice, Wanted};
use crate::error::Result;
use crate::sql::{Purpose, Row, Sql, params};
use crate::tables::names::Tag;

const COLUMNS: &str = "n.name, n.schedule, n.workflow, n.created_at, n.updated_at";
const NAMES_PER_READ: usize = 20_000;
/// After more saves than this, reading every name again is about as quick as following them.
const MOST_SAVES_FOLLOWED: i64 = 200_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ScheduleSort {
    Name,
    Workflow,
    Created,
    Updated,
    Paused,
}

#[derive(Default)]
pub struct Directory {
    /// The last serial that it has seen. Saves commit in the order of their serials.
    serial: Option<i64>,
    entries: BTreeMap<Box<str>, Entry>,
    workflows: FxHashMap<Box<str>, Arc<(String, String)>>,
}

struct Entry {
    key: ScheduleKey,
    /// The name in lower case, where that differs.
    folded: Option<Box<str>>,
    /// As written and in lower case. Nothing where it goes by the schedule's name.
    workflow: Option<Arc<(String, String)>>,
    created_at: Time,
    updated_at: Time,
}

type Named<'a> = (&'a str, &'a Entry);

impl Directory {
    fn refresh(&mut self, sql: &mut Sql) -> Result<()> {
        sql.transaction(Purpose::Snapshot, |sql, _| {
            let select = "SELECT last, (SELECT CAST(coalesce(sum(schedules), 0) AS BIGINT) FROM tallies) FROM serials";
            let (serial, count): (i64, usize) =
                sql.first(select, &[], |row| Ok((row.get()?, row.get()?)))?.unwrap_or_default();
            let known = self.serial.take().filter(|known| (0..=MOST_SAVES_FOLLOWED).contains(&(serial - known)));
            if let Some(known) = known {
                self.follow(sql, known, serial, count)?;
            }
            if known.is_none() || self.entries.len() != count || self.workflows.len() > 2 * count + NAMES_PER_READ {
                self.reload(sql)?;
            }
            self.serial = Some(serial);
            Ok(())
        })
    }

    /// A deletion takes no serial. It shows in the count, and for a while as a retired revision.
    fn follow(&mut self, sql: &mut Sql, known: i64, serial: i64, count: usize) -> Result<()> {
        let saved = "SELECT name FROM revisions {and rows} WHERE id > $1 AND id <= $2";
        let ranges = Shard::all().filter(|_| known < serial).map(|shard| params![shard.key(known), shard.key(serial)]);
        let saved: BTreeSet<String> = sql.bulk_query(saved, ranges, |row| row.get())?.into_iter().collect();
        let select = format!("SELECT {COLUMNS} FROM names n {{and rows}} WHERE n.name = $1");
        sql.bulk_query(&select, saved.into_iter().map(|name| params![name]), |row| self.add(row))?;
        if self.entries.len() != count {
            let deleted = "SELECT name FROM revisions v \
                WHERE check_at IS NOT NULL AND NOT EXISTS (SELECT 1 FROM names n WHERE n.name = v.name)";
            for name in sql.column::<String>(deleted, &[])? {
                self.entries.remove(&*name);
            }
        }
        Ok(())
    }

    fn reload(&mut self, sql: &mut Sql) -> Result<()> {
        *self = Directory::default();
        let select = format!("SELECT {COLUMNS} FROM names n WHERE n.name > $1 ORDER BY n.name LIMIT {NAMES_PER_READ}");
        loop {
            let last = self.entries.last_key_value().map(|(name, _)| name.to_string()).unwrap_or_default();
            if sql.query(&select, &params![last], |row| self.add(row))?.len() < NAMES_PER_READ {
                return Ok(());
            }
        }
    }

    fn add(&mut self, row: &mut Row) -> Result<()> {
        let (name, key) = (row.text()?.unwrap_or_default(), row.get()?);
        let workflow = row.text()?.map(|workflow| {
            let spellings = || Arc::new((workflow.to_owned(), workflow.to_lowercase()));
            self.workflows.entry(workflow.into()).or_insert_with(spellings).clone()
        });
        let folded = Some(name.to_lowercase()).filter(|folded| folded != name).map(Box::from);
        self.entries
            .insert(name.into(), Entry { key, folded, workflow, created_at: row.get()?, updated_at: row.get()? });
        Ok(())
    }

    /// In order of name.
    fn matching<'a>(&'a self, wanted: &'a Wanted) -> impl Iterator<Item = Named<'a>> {
        self.entries.iter().map(|(name, entry)| (&**name, entry)).filter(|&(name, entry)| {
            let name = (name, entry.folded.as_deref().unwrap_or(name));
            wanted.matches(name, entry.workflow.as_deref().map_or(name, |(written, folded)| (written, folded)))
        })
    }
}

fn workflow_of<'a>(&(name, entry): &Named<'a>) -> &'a str {
    entry.workflow.as_deref().map_or(name, |(written, _)| written)
}

impl Reader<'_> {
    /// The names of the matches, which are all counted.
    pub fn search_schedules(
        &mut self,
        wanted: &Wanted,
        paused: Option<bool>,
        slice: &Slice<ScheduleSort>,
    ) -> Result<Hits<String>> {
        let mut paused_keys: FxHashSet<ScheduleKey> = FxHashSet::default();
        if paused.is_some() || slice.sort.iter().any(|(field, _)| *field == ScheduleSort::Paused) {
            paused_keys.extend(self.sql.column::<ScheduleKey>("SELECT key FROM schedules WHERE paused = 1", &[])?);
        }
        let is_paused = |(_, entry): &Named| paused_keys.contains(&entry.key);
        let mut directory = self.directory.lock();
        directory.refresh(self.sql)?;
        let mut found: Vec<Named> =
            directory.matching(wanted).filter(|named| paused.is_none_or(|paused| paused == is_paused(named))).collect();
        let (total, end) = (found.len(), slice.start.saturating_add(slice.size));
        let order = |a: &Named, b: &Named| {
            let ascending = |field| match field {
                ScheduleSort::Name => a.0.cmp(b.0),
                ScheduleSort::Workflow => workflow_of(a).cmp(workflow_of(b)),
                ScheduleSort::Created => a.1.created_at.cmp(&b.1.created_at),
                ScheduleSort::Updated => a.1.updated_at.cmp(&b.1.updated_at),
                ScheduleSort::Paused => is_paused(a).cmp(&is_paused(b)),
            };
            slice.compare(ascending).then_with(|| a.0.cmp(b.0))
        };
        match slice.sort.first() {
            None | Some((ScheduleSort::Name, false)) => {}
            Some((ScheduleSort::Name, true)) => found.reverse(),
            Some(_) => {
                if end < total {
                    found.select_nth_unstable_by(end, order);
                    found.truncate(end);
                }
                found.sort_unstable_by(order);
            }
        }
        let items = found.iter().take(end).skip(slice.start).map(|(name, _)| (*name).to_owned()).collect();
        Ok(Hits { total, truncated: false, items })
    }

    /// The schedules that have tags, in order of name.
    pub fn tagged(&mut self) -> Result<Vec<(String, Vec<Tag>)>> {
        let select = "SELECT name, tags FROM names WHERE tags IS NOT NULL ORDER BY name";
        self.sql.query(select, &[], |row| Ok((row.get()?, row.json()?.unwrap_or_default())))
    }

    /// At least the schedules that match or once did, deleted ones too. Nothing if they are more than `most`.
    pub(super) fn keys_with_history(&mut self, wanted: &Wanted, most: usize) -> Result<Option<Vec<ScheduleKey>>> {
        let mut keys = BTreeSet::new();
        if let Some(names) = &wanted.names {
            for table in ["names {and rows} WHERE", "revisions {and rows} WHERE check_at IS NOT NULL AND"] {
                let names = names.iter().filter(|name| !name.contains('\0')).map(|name| params![&**name]);
                let select = format!("SELECT schedule FROM {table} name = $1");
                keys.extend(self.sql.bulk_query(&select, names, |row| row.get::<ScheduleKey>())?);
            }
        } else {
            let mut directory = self.directory.lock();
            directory.refresh(self.sql)?;
            keys.extend(directory.matching(wanted).take(most + 1).map(|(_, entry)| entry.key));
            let select =
                "SELECT DISTINCT schedule FROM revisions WHERE check_at IS NOT NULL AND lower(json) LIKE $1 LIMIT $2";
            for clue in wanted.clues().unwrap_or_default() {
                // Only these characters are sure to stand in the JSON as they are, and to be folded alike everywhere.
                let words = clue.split(|c: char| !c.is_ascii_alphanumeric() && c != '-' && c != '_');
                let pattern = format!("%{}%", words.max_by_key(|word| word.len()).unwrap_or_default().to_lowercase());
                keys.extend(self.sql.column::<ScheduleKey>(select, &params![pattern, most + 1])?);
            }
        }
        Ok((keys.len() <= most).then(|| keys.into_iter().collect()))
    }
}

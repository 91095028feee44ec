//! Compares each definition with what is stored, and makes a revision of those that differ.

use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use downbeat_core::calendar::Calendar;
use downbeat_core::definition::{ConductorForm, Definition, Dialect, Parsed};
use downbeat_core::key::{RevisionId, ScheduleKey, Shard};
use downbeat_core::schedule::{Revision, Timer};
use downbeat_core::{Invalid, Time};
use rustc_hash::{FxHashMap, FxHashSet};
use serde_json::Value;
use xxhash_rust::xxh3::xxh3_64;

use super::{ApplyOptions, Change, ChangeKind, Diff, Save, SaveRequest};
use crate::error::{Refusal, Result};
use crate::ledger::Tag;
use crate::ledger::work::{Account, Work};
use crate::query::{StoredSchedule, calendars_named};
use crate::sql::params;
use crate::tables::schedules::Standing;

const PREVIEWED_SLOTS: usize = 3;
const MOST_REFUSALS: usize = 100;
/// In `names.served`, for a name that was saved under format 1.
const SERVED_UNKNOWN: i64 = 0;

/// A name's row, with its current definition.
#[derive(Clone)]
struct Named {
    key: ScheduleKey,
    set: Option<String>,
    json: String,
    source: Option<String>,
    tags: Vec<Tag>,
    created_at: Time,
    updated_at: Time,
    /// A hash of the source that `serve` last applied.
    served: Option<i64>,
    /// Its row is to be written.
    dirty: bool,
}

impl Named {
    fn source(&self) -> &String {
        self.source.as_ref().unwrap_or(&self.json)
    }
}

/// The saves of one transaction. Their rows are gathered, and written together by [`Saving::write`].
pub struct Saving<'w, 'a> {
    work: &'w mut Work<'a>,
    dry_run: bool,
    named: FxHashMap<String, Named>,
    next_serial: i64,
    revisions: Vec<(Arc<Revision>, String, Option<String>)>,
    retired: Vec<RevisionId>,
    /// Those of the request in hand.
    past_one_offs: BTreeSet<(String, Time)>,
    filters_changed: bool,
}

/// How a save treats the pause state.
#[derive(Clone, Copy)]
enum Pausing<'a> {
    IfFileChanged,
    AsSent(Option<&'a str>),
}

impl<'w, 'a> Saving<'w, 'a> {
    pub fn begin(work: &'w mut Work<'a>, requests: &[SaveRequest], dry_run: bool) -> Result<Saving<'w, 'a>> {
        let mut names: Vec<&str> = requests.iter().flat_map(SaveRequest::names).collect();
        let next_serial = work.take_serials(names.len() + requests.len())?;
        names.sort_unstable();
        names.dedup();
        let select = "SELECT n.name, n.schedule, n.set_name, r.json, r.source, n.tags, n.created_at, n.updated_at, n.served \
            FROM names n JOIN schedules s ON s.key = n.schedule \
            JOIN revisions r ON r.id = s.revision {and rows} WHERE n.name = $1";
        let named = work.sql.bulk_query(select, names.into_iter().map(|name| params![name]), |row| {
            let (name, key, set, json, source) = (row.get()?, row.get()?, row.get()?, row.get()?, row.get()?);
            let (tags, created_at, updated_at) = (row.json()?.unwrap_or_default(), row.get()?, row.get()?);
            Ok((name, Named { key, set, json, source, tags, created_at, updated_at, served: row.get()?, dirty: false }))
        })?;
        work.open(named.iter().map(|(_, named)| named.key))?;
        Ok(Saving {
            work,
            dry_run,
            named: named.into_iter().collect(),
            next_serial,
            revisions: Vec::new(),
            retired: Vec::new(),
            past_one_offs: BTreeSet::new(),
            filters_changed: false,
        })
    }

    pub fn save(&mut self, SaveRequest { actor, save }: &SaveRequest) -> Result<Vec<Change>, Refusal> {
        match save {
            Save::Upsert(form) => {
                let definition = self.over_stored(form)?;
                self.check_calendars(std::slice::from_ref(&definition), &[])?;
                self.past_one_offs = self.work.past_one_offs(std::slice::from_ref(&definition))?;
                let change = self.put(actor, &definition, None, Pausing::AsSent(form.paused_reason.as_deref()))?;
                let Named { key, set, json, source, tags, created_at, updated_at, .. } =
                    self.named[&change.name].clone();
                let standing = self.work.accounts[&key].standing.clone();
                let saved = StoredSchedule { standing, json, source, set, tags, created_at, updated_at };
                Ok(vec![Change { saved: Some(Box::new(saved)), ..change }])
            }
            Save::Apply(Parsed { definitions, calendars }, ApplyOptions { set, is_serving, .. }) => {
                self.check_calendars(definitions, calendars)?;
                self.past_one_offs = self.work.past_one_offs(definitions)?;
                let mut changes = Vec::with_capacity(definitions.len() + calendars.len());
                for calendar in calendars {
                    changes.push(self.work.put_calendar(actor, calendar, set.as_deref())?);
                }
                let mut highest = FxHashMap::default();
                for (name, version) in definitions.iter().filter_map(|d| Some((&d.schedule.name, d.version.as_ref()?)))
                {
                    highest.entry(name).and_modify(|known| *known = version.max(*known)).or_insert(version);
                }
                let deleted = if *is_serving { self.deleted_served()? } else { FxHashMap::default() };
                for definition in definitions {
                    let (name, version) = (&definition.schedule.name, definition.version.as_ref());
                    if version.is_some_and(|version| version < highest[name]) {
                        changes.push(Change::new(name, ChangeKind::Superseded));
                    } else if *is_serving {
                        changes.push(self.serve(actor, definition, deleted.get(&**name).copied())?);
                    } else {
                        changes.push(self.put(actor, definition, set.as_deref(), Pausing::IfFileChanged)?);
                    }
                }
                Ok(changes)
            }
        }
    }

    fn stored(&self, name: &str) -> Option<Value> {
        serde_json::from_str(&self.named.get(name)?.json).ok()
    }

    /// For each schedule that was deleted after `serve` applied it, a hash of that source.
    fn deleted_served(&mut self) -> Result<FxHashMap<String, i64>> {
        let rows =
            self.work.sql.query("SELECT name, served FROM deleted_served", &[], |row| Ok((row.get()?, row.get()?)));
        Ok(rows?.into_iter().collect())
    }

    /// A restart with the same files must not undo a save or a delete that came in the meantime.
    fn serve(&mut self, actor: &str, definition: &Definition, deleted: Option<i64>) -> Result<Change> {
        let (name, hash) = (&*definition.schedule.name, xxh3_64(definition.source.as_bytes()).cast_signed());
        if deleted == Some(hash) && !self.named.contains_key(name) {
            return Ok(Change::new(name, ChangeKind::Superseded));
        }
        let order = || {
            let scheduled = Definition::from_value(self.stored(name)?).ok()?.version?;
            Some(scheduled.cmp_precedence(definition.version.as_ref()?))
        };
        let is_readable = |named: &Named| self.work.accounts.contains_key(&named.key);
        let is_superseded =
            match self.named.get(name).filter(|named| is_readable(named) && *named.source() != definition.source) {
                Some(named) if named.served.or(deleted) == Some(hash) => true,
                Some(named) if named.served == Some(SERVED_UNKNOWN) => order().is_some_and(Ordering::is_gt),
                _ => false,
            };
        let change = match is_superseded {
            true => Change::new(name, ChangeKind::Superseded),
            false => self.put(actor, definition, None, Pausing::IfFileChanged)?,
        };
        let named = self.named.get_mut(name).expect("it was there, or has just been added");
        named.dirty |= named.served.replace(hash) != Some(hash);
        Ok(change)
    }

    /// Reading a schedule and saving it again changes nothing, whatever the client added or dropped on the way.
    fn over_stored(&self, form: &ConductorForm) -> Result<Definition, Refusal> {
        let name = form.name();
        let Some(named) = self.named.get(name) else { return Ok(form.definition()?) };
        let Ok(stored) = ConductorForm::parse(&named.json) else {
            if self.stored(name).is_some_and(|stored| stored.get("document").is_some()) {
                let cause = format!("{name:?} is a Serverless Workflow document; change it with `downbeat apply`");
                return Err(Refusal::Conflict(cause));
            }
            return Ok(form.definition()?);
        };
        let form = form.clone().saved_over(&stored);
        let mut definition = form.definition()?;
        if form.differs_only_in_pause(&stored) {
            definition.source.clone_from(named.source());
        }
        Ok(definition)
    }

    fn check_calendars(&mut self, definitions: &[Definition], arriving: &[Calendar]) -> Result<(), Refusal> {
        let mut wanted: FxHashSet<&String> =
            definitions.iter().flat_map(|definition| &definition.schedule.policies.exclude).collect();
        let stored = calendars_named(self.work.sql, wanted.iter().copied())?;
        wanted.retain(|&name| arriving.iter().chain(&stored).all(|calendar| calendar.name != *name));
        let refusal = |definition: &Definition| {
            let name = definition.schedule.policies.exclude.iter().find(|name| wanted.contains(name))?;
            let invalid = Invalid::new(format!("there is no calendar named {name:?}"))
                .fix("apply the calendar first, or with it");
            let block = if definition.dialect == Dialect::Document { "document.metadata.downbeat" } else { "downbeat" };
            Some(definition.locate(invalid.within("exclude").within(block)))
        };
        let refusals: Vec<Invalid> = definitions.iter().filter_map(refusal).take(MOST_REFUSALS).collect();
        if refusals.is_empty() { Ok(()) } else { Err(Refusal::Invalid(refusals)) }
    }

    fn put(&mut self, actor: &str, definition: &Definition, set: Option<&str>, pausing: Pausing) -> Result<Change> {
        let name = &*definition.schedule.name;
        let before = self.named.get(name).map(|named| (named.key, named.source()));
        let kind = match before {
            None => ChangeKind::Created,
            Some((_, source)) if *source == definition.source => ChangeKind::Unchanged,
            Some(_) => ChangeKind::Updated,
        };
        let mut diff = self.dry_run.then(|| Diff {
            source_before: before.map(|(_, source)| source.clone()),
            next_before: before.map(|(key, _)| self.upcoming(key)).unwrap_or_default(),
            ..Diff::default()
        });
        let key = before.map(|(key, _)| key);
        // A definition that can no longer be read has no account, and is mended by saving over it.
        let key = match key.filter(|key| kind == ChangeKind::Unchanged && self.work.accounts.contains_key(key)) {
            Some(key) => key,
            None => {
                self.work.audit(actor, if key.is_some() { "update" } else { "create" }, name, None);
                self.revise(definition, key)?
            }
        };
        if let Pausing::AsSent(reason) = pausing {
            let paused = definition.schedule.paused;
            if kind == ChangeKind::Unchanged && self.work.accounts[&key].standing.state.paused != paused {
                self.work.audit(actor, if paused { "pause" } else { "resume" }, name, reason.map(str::to_owned));
            }
            self.work.set_paused(key, paused, reason)?;
        }
        let named = self.named.get_mut(name).expect("it was there, or has just been added");
        if set.is_some() && named.set.as_deref() != set {
            named.set = set.map(str::to_owned);
            named.updated_at = self.work.now;
            named.dirty = true;
        }
        if let Some(diff) = &mut diff {
            diff.source_after = Some(definition.source.clone());
            diff.next_after = self.upcoming(key);
        }
        let mut warnings = definition.warnings.clone();
        if kind != ChangeKind::Unchanged && self.will_never_fire(key) {
            warnings.push(Invalid::new("it has no slot in the future, and saving never runs the past").about(name));
        }
        Ok(Change { warnings, diff, ..Change::new(name, kind) })
    }

    /// Stores a new revision, of the schedule `key` or of a new one.
    fn revise(&mut self, definition: &Definition, key: Option<ScheduleKey>) -> Result<ScheduleKey> {
        let schedule = definition.schedule.clone();
        let id = RevisionId(Shard::of(schedule.name.as_bytes()).key(self.next_serial));
        self.next_serial += 1;
        let is_new = key.is_none();
        let key = key.unwrap_or(ScheduleKey(id.0));
        let revision = Arc::new(Revision { id, key, schedule });
        self.filters_changed |= revision.schedule.on.is_some();
        // Nothing is known of a definition that could no longer be read, so its one-off counts as accounted for.
        let mut is_new_one_off = is_new;
        let is_open = self.work.accounts.contains_key(&key);
        if is_open {
            let old = self.work.replace_revision(revision.clone())?;
            is_new_one_off = old.schedule.one_off() != revision.schedule.one_off();
            self.filters_changed |= old.schedule.on.is_some();
            self.retired.push(old.id);
        } else {
            let standing = Standing { revision: revision.clone(), state: Default::default() };
            let stored = (!is_new).then(|| (RevisionId(0), Default::default()));
            self.work.accounts.insert(key, Account { standing, stored, older: Vec::new(), rearm: false });
            self.work.schedules_added += i64::from(is_new);
            self.work.decide(key, |decider| decider.activate())?;
        }
        if let Some(at) = revision.schedule.one_off().filter(|&at| is_new_one_off && at <= self.work.now)
            && !self.past_one_offs.contains(&(revision.schedule.name.to_string(), at))
        {
            self.work.decide(key, |decider| decider.admit_past_one_off(at))?;
        }
        let json = &definition.json;
        let source = (definition.source != *json).then(|| definition.source.clone());
        let (old, updated_at) = (self.named.remove(&*revision.schedule.name), self.work.now);
        let (set, tags, created_at, served) =
            old.map_or((None, Vec::new(), updated_at, None), |old| (old.set, old.tags, old.created_at, old.served));
        let named = Named {
            key,
            set,
            json: json.clone(),
            source: source.clone(),
            tags,
            created_at,
            updated_at,
            served,
            dirty: true,
        };
        self.named.insert(revision.schedule.name.to_string(), named);
        self.revisions.push((revision, json.clone(), source));
        Ok(key)
    }

    fn upcoming(&self, key: ScheduleKey) -> Vec<Time> {
        let Some(Standing { revision, state }) = self.work.accounts.get(&key).map(|account| &account.standing) else {
            return Vec::new();
        };
        let slots = state.timetable(&revision.schedule).preview(state.cursor.max(self.work.now), PREVIEWED_SLOTS, &[]);
        let times = slots.into_iter().filter_map(|slot| slot.starts_at).chain(state.chain_due(&revision.schedule));
        times.filter(|_| !state.paused).collect()
    }

    fn will_never_fire(&self, key: ScheduleKey) -> bool {
        let Standing { revision, state } = &self.work.accounts[&key].standing;
        let can_run_out = revision.schedule.end.is_some() || matches!(&*revision.schedule.timers, [Timer::At(_)]);
        let runs_late = revision.schedule.one_off().is_some_and(|at| state.previous_slot == Some(at));
        can_run_out
            && !(runs_late || state.extra.one_off_due)
            && !revision.schedule.timers.is_empty()
            && state.timetable(&revision.schedule).next(state.cursor).is_none()
    }

    pub fn write(mut self) -> Result<()> {
        let work = &mut *self.work;
        self.revisions.sort_unstable_by_key(|(revision, ..)| revision.id);
        let revisions = self.revisions.iter().map(|(revision, json, source)| {
            params![revision.id, revision.key, &*revision.schedule.name, &**json, source.as_deref()]
        });
        work.sql
            .bulk("INSERT INTO revisions (id, schedule, name, json, source) {values $1, $2, $3, $4, $5}", revisions)?;
        work.retire(&self.retired)?;
        let dirty: BTreeMap<&String, &Named> = self.named.iter().filter(|(_, named)| named.dirty).collect();
        let names = dirty.into_iter().map(|(name, named)| {
            let schedule = &work.accounts[&named.key].standing.revision.schedule;
            let calendars = Some(&schedule.policies.exclude)
                .filter(|names| !names.is_empty())
                .map(|names| Value::from(&names[..]).to_string());
            params![
                &**name,
                named.key,
                name.to_lowercase(),
                schedule.workflow(),
                named.set.as_deref(),
                schedule.on.is_some(),
                calendars,
                named.updated_at,
                named.served
            ]
        });
        let upsert = "INSERT INTO names (name, schedule, folded, workflow, set_name, listens, calendars, created_at, updated_at, served) \
            {values $1, $2, $3, $4, $5, $6, $7, $8, $8, $9} ON CONFLICT (name) DO UPDATE SET workflow = excluded.workflow, \
            set_name = excluded.set_name, listens = excluded.listens, calendars = excluded.calendars, updated_at = excluded.updated_at, \
             served = excluded.served";
        work.sql.bulk(upsert, names)?;
        work.outcome.saved.extend(self.revisions.into_iter().map(|(revision, ..)| revision));
        if self.filters_changed { work.change_filters() } else { Ok(()) }
    }
}

//! Compares each definition with what is stored, and makes a revision of those that differ.

use std::collections::BTreeMap;
use std::sync::Arc;

use downbeat_core::calendar::Calendar;
use downbeat_core::definition::{ConductorForm, Definition, Dialect, Parsed};
use downbeat_core::key::{RevisionId, ScheduleKey, Shard};
use downbeat_core::schedule::{Revision, Timer};
use downbeat_core::{Invalid, Time};
use rustc_hash::{FxHashMap, FxHashSet};
use serde_json::Value;

use super::{Change, ChangeKind, Diff, Save, SaveRequest};
use crate::error::{Refusal, Result};
use crate::ledger::Tag;
use crate::ledger::work::{Account, Work};
use crate::query::{StoredSchedule, calendars_named};
use crate::sql::params;
use crate::tables::schedules::Standing;

const PREVIEWED_SLOTS: usize = 3;
const MOST_REFUSALS: usize = 100;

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
    /// Its row is to be written.
    dirty: bool,
}

/// The saves of one transaction. Their rows are gathered, and written together by [`Saving::write`].
pub struct Saving<'w, 'a> {
    work: &'w mut Work<'a>,
    dry_run: bool,
    named: FxHashMap<String, Named>,
    next_serial: i64,
    revisions: Vec<(Arc<Revision>, String, Option<String>)>,
    retired: Vec<RevisionId>,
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
        let select = "SELECT n.name, n.schedule, n.set_name, r.json, r.source, n.tags, n.created_at, n.updated_at \
            FROM names n JOIN schedules s ON s.key = n.schedule \
            JOIN revisions r ON r.id = s.revision {and rows} WHERE n.name = $1";
        let named = work.sql.bulk_query(select, names.into_iter().map(|name| params![name]), |row| {
            let (name, key, set, json, source) = (row.get()?, row.get()?, row.get()?, row.get()?, row.get()?);
            let (tags, created_at, updated_at) = (row.json()?.unwrap_or_default(), row.get()?, row.get()?);
            Ok((name, Named { key, set, json, source, tags, created_at, updated_at, dirty: false }))
        })?;
        work.open(named.iter().map(|(_, named)| named.key))?;
        Ok(Saving {
            work,
            dry_run,
            named: named.into_iter().collect(),
            next_serial,
            revisions: Vec::new(),
            retired: Vec::new(),
            filters_changed: false,
        })
    }

    pub fn save(&mut self, SaveRequest { actor, save }: &SaveRequest) -> Result<Vec<Change>, Refusal> {
        match save {
            Save::Upsert(form) => {
                let definition = self.over_stored(form)?;
                self.check_calendars(std::slice::from_ref(&definition), &[])?;
                let change = self.put(actor, &definition, None, Pausing::AsSent(form.paused_reason.as_deref()))?;
                let Named { key, set, json, source, tags, created_at, updated_at, .. } =
                    self.named[&change.name].clone();
                let standing = self.work.accounts[&key].standing.clone();
                let saved = StoredSchedule { standing, json, source, set, tags, created_at, updated_at };
                Ok(vec![Change { saved: Some(Box::new(saved)), ..change }])
            }
            Save::Apply { parsed: Parsed { definitions, calendars }, set, .. } => {
                self.check_calendars(definitions, calendars)?;
                let mut changes = Vec::with_capacity(definitions.len() + calendars.len());
                for calendar in calendars {
                    changes.push(self.work.put_calendar(actor, calendar, set.as_deref())?);
                }
                let mut highest = FxHashMap::default();
                for (name, version) in definitions.iter().filter_map(|d| Some((&d.schedule.name, d.version.as_ref()?)))
                {
                    highest.entry(name).and_modify(|known| *known = version.max(*known)).or_insert(version);
                }
                for definition in definitions {
                    let (name, version) = (&definition.schedule.name, definition.version.as_ref());
                    if version.is_some_and(|version| version < highest[name] || self.has_higher(name, version)) {
                        changes.push(Change::new(name, ChangeKind::Superseded));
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

    fn has_higher(&self, name: &str, version: &semver::Version) -> bool {
        let stored = self.stored(name).and_then(|stored| Definition::from_value(stored).ok());
        stored.and_then(|stored| stored.version).is_some_and(|stored| stored > *version)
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
            definition.source.clone_from(named.source.as_ref().unwrap_or(&named.json));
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
        let before = self.named.get(name).map(|named| (named.key, named.source.as_ref().unwrap_or(&named.json)));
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
        let is_open = self.work.accounts.contains_key(&key);
        if is_open {
            let old = self.work.replace_revision(revision.clone())?;
            self.filters_changed |= old.schedule.on.is_some();
            self.retired.push(old.id);
        } else {
            let standing = Standing { revision: revision.clone(), state: Default::default() };
            let stored = (!is_new).then(|| (RevisionId(0), Default::default()));
            self.work.accounts.insert(key, Account { standing, stored, older: Vec::new(), rearm: false });
            self.work.schedules_added += i64::from(is_new);
            self.work.decide(key, |decider| decider.activate())?;
        }
        let json = &definition.json;
        let source = (definition.source != *json).then(|| definition.source.clone());
        let (old, updated_at) = (self.named.remove(&*revision.schedule.name), self.work.now);
        let (set, tags, created_at) =
            old.map_or((None, Vec::new(), updated_at), |old| (old.set, old.tags, old.created_at));
        self.named.insert(
            revision.schedule.name.to_string(),
            Named { key, set, json: json.clone(), source: source.clone(), tags, created_at, updated_at, dirty: true },
        );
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
        can_run_out
            && !revision.schedule.timers.is_empty()
            && state.timetable(&revision.schedule).next(state.cursor).is_none()
    }

    pub fn write(mut self) -> Result<()> {
        let (now, work) = (self.work.now, &mut *self.work);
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
                now
            ]
        });
        let upsert = "INSERT INTO names (name, schedule, folded, workflow, set_name, listens, calendars, created_at, updated_at) \
            {values $1, $2, $3, $4, $5, $6, $7, $8, $8} ON CONFLICT (name) DO UPDATE SET workflow = excluded.workflow, \
            set_name = excluded.set_name, listens = excluded.listens, calendars = excluded.calendars, updated_at = excluded.updated_at";
        work.sql.bulk(upsert, names)?;
        work.outcome.saved.extend(self.revisions.into_iter().map(|(revision, ..)| revision));
        if self.filters_changed { work.change_filters() } else { Ok(()) }
    }
}

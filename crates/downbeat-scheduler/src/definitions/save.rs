//! Compares each definition with what is stored, and makes a revision of those that differ.

use std::cmp::Ordering;
use std::collections::BTreeSet;
use std::sync::Arc;

use downbeat_core::definition::{ConductorForm, Definition, Parsed};
use downbeat_core::key::{RevisionId, ScheduleKey, Shard};
use downbeat_core::schedule::{Revision, Timer};
use downbeat_core::{Invalid, Time};
use downbeat_store::query::StoredSchedule;
use downbeat_store::tables::calendars::{add_exclusions, delete_exclusions};
use downbeat_store::tables::names::{self, NameRow, SERVED_UNKNOWN};
use downbeat_store::tables::one_offs::PastOneOff;
use downbeat_store::tables::{revisions, runs, settings};
use downbeat_store::{CurrentSchedule, Refusal, Result};
use rustc_hash::FxHashMap;
use serde_json::Value;
use xxhash_rust::xxh3::xxh3_64;

use super::{ApplyOptions, Change, ChangeKind, Diff, Save, SaveRequest, calendars, one_offs};
use crate::operations::set_paused;
use crate::retention;
use crate::transaction::Transaction;

const PREVIEWED_SLOTS: usize = 3;
/// When a schedule gains an overlap policy, so many of its unfinished runs count as having their turn.
const MOST_ADOPTED_RUNS: usize = 1000;

fn source_of(row: &NameRow) -> &String {
    row.source.as_ref().unwrap_or(&row.json)
}

/// For each definition, whether a higher version of it is among them.
pub fn outranked(definitions: &[Definition]) -> Vec<bool> {
    let mut highest = FxHashMap::default();
    for (name, version) in definitions.iter().filter_map(|it| Some((&it.schedule.name, it.version.as_ref()?))) {
        highest.entry(name).and_modify(|known| *known = version.max(*known)).or_insert(version);
    }
    definitions
        .iter()
        .map(|it| it.version.as_ref().is_some_and(|version| version < highest[&it.schedule.name]))
        .collect()
}

/// The saves of one transaction. Their rows are gathered, and written together by [`Saving::write`].
pub struct Saving<'t, 'a> {
    tx: &'t mut Transaction<'a>,
    dry_run: bool,
    named: FxHashMap<String, NameRow>,
    /// The names whose rows are to be written.
    dirty: BTreeSet<String>,
    next_serial: i64,
    revisions: Vec<(Arc<Revision>, String, Option<String>)>,
    retired: Vec<RevisionId>,
    /// The names of replaced definitions that may have excluded calendars.
    excluded_before: Vec<String>,
    /// One-offs that are remembered in the store, and those that these saves take out of their definitions.
    past_one_offs: BTreeSet<(String, Time)>,
    replaced_one_offs: Vec<PastOneOff>,
}

/// How a save treats the pause state.
#[derive(Clone, Copy)]
enum Pausing<'a> {
    IfFileChanged,
    AsSent(Option<&'a str>),
}

impl<'t, 'a> Saving<'t, 'a> {
    /// `names` has one entry for each definition that will be saved.
    pub fn begin(tx: &'t mut Transaction<'a>, mut names: Vec<&str>, dry_run: bool) -> Result<Saving<'t, 'a>> {
        let next_serial = settings::take_serials(tx.sql(), names.len())?;
        names.sort_unstable();
        names.dedup();
        let named = names::rows(tx.sql(), names)?;
        tx.lock_schedules(named.iter().map(|(_, named)| named.key))?;
        Ok(Saving {
            tx,
            dry_run,
            named: named.into_iter().collect(),
            dirty: BTreeSet::new(),
            next_serial,
            revisions: Vec::new(),
            retired: Vec::new(),
            excluded_before: Vec::new(),
            past_one_offs: BTreeSet::new(),
            replaced_one_offs: Vec::new(),
        })
    }

    pub fn save(&mut self, SaveRequest { actor, save }: &SaveRequest) -> Result<Vec<Change>, Refusal> {
        match save {
            Save::Upsert(form) => {
                let definition = self.over_stored(form)?;
                calendars::check(self.tx.sql(), std::slice::from_ref(&definition), &[])?;
                self.past_one_offs.extend(one_offs::remembered(self.tx, std::slice::from_ref(&definition))?);
                let change = self.put(actor, &definition, None, Pausing::AsSent(form.paused_reason.as_deref()))?;
                let NameRow { key, set, json, source, tags, created_at, updated_at, .. } =
                    self.named[&change.name].clone();
                let current = self.tx.locked(key).clone();
                let saved = StoredSchedule { current, json, source, set, tags, created_at, updated_at };
                Ok(vec![Change { saved: Some(Box::new(saved)), ..change }])
            }
            Save::Apply(Parsed { definitions, calendars }, options) => {
                calendars::check(self.tx.sql(), definitions, calendars)?;
                let mut changes = calendars::put(self.tx, actor, calendars, options.set.as_deref())?;
                changes.extend(self.apply(actor, definitions, &outranked(definitions), options)?);
                Ok(changes)
            }
        }
    }

    /// `superseded` says which of the definitions are only to be reported.
    pub fn apply(
        &mut self,
        actor: &str,
        definitions: &[Definition],
        superseded: &[bool],
        options: &ApplyOptions,
    ) -> Result<Vec<Change>> {
        self.past_one_offs.extend(one_offs::remembered(self.tx, definitions)?);
        let served = definitions.iter().filter(|_| options.is_serving).map(|definition| &*definition.schedule.name);
        let deleted = FxHashMap::from_iter(names::served_before_delete(self.tx.sql(), served)?);
        let apply = |(definition, &is_superseded): (&Definition, &bool)| match options {
            _ if is_superseded => Ok(Change::new(&definition.schedule.name, ChangeKind::Superseded)),
            ApplyOptions { is_serving: true, .. } => {
                self.serve(actor, definition, deleted.get(&*definition.schedule.name).copied())
            }
            ApplyOptions { set, .. } => self.put(actor, definition, set.as_deref(), Pausing::IfFileChanged),
        };
        definitions.iter().zip(superseded).map(apply).collect()
    }

    fn stored(&self, name: &str) -> Option<Value> {
        serde_json::from_str(&self.named.get(name)?.json).ok()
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
        let is_readable = |named: &NameRow| self.tx.schedule(named.key).is_some();
        let is_superseded =
            match self.named.get(name).filter(|named| is_readable(named) && *source_of(named) != definition.source) {
                Some(named) if named.served.or(deleted) == Some(hash) => true,
                Some(named) if named.served == Some(SERVED_UNKNOWN) => order().is_some_and(Ordering::is_gt),
                _ => false,
            };
        let change = match is_superseded {
            true => Change::new(name, ChangeKind::Superseded),
            false => self.put(actor, definition, None, Pausing::IfFileChanged)?,
        };
        let named = self.named.get_mut(name).expect("it was there, or has just been added");
        if named.served.replace(hash) != Some(hash) {
            self.dirty.insert(name.to_owned());
        }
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
            definition.source.clone_from(source_of(named));
        }
        Ok(definition)
    }

    fn put(&mut self, actor: &str, definition: &Definition, set: Option<&str>, pausing: Pausing) -> Result<Change> {
        let name = &*definition.schedule.name;
        let before = self.named.get(name).map(|named| (named.key, source_of(named)));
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
        // A definition that can no longer be read is not locked, and is mended by saving over it.
        let key = match key.filter(|key| kind == ChangeKind::Unchanged && self.tx.schedule(*key).is_some()) {
            Some(key) => key,
            None => {
                self.tx.audit(actor, if key.is_some() { "update" } else { "create" }, name, None);
                self.revise(definition, key)?
            }
        };
        if let Pausing::AsSent(reason) = pausing {
            let paused = definition.schedule.paused;
            if kind == ChangeKind::Unchanged && self.tx.locked(key).state.paused != paused {
                self.tx.audit(actor, if paused { "pause" } else { "resume" }, name, reason.map(str::to_owned));
            }
            set_paused(self.tx, key, paused, reason)?;
        }
        let named = self.named.get_mut(name).expect("it was there, or has just been added");
        if set.is_some() && named.set.as_deref() != set {
            named.set = set.map(str::to_owned);
            named.updated_at = self.tx.now();
            self.dirty.insert(name.to_owned());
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
        let (schedule, name, now) = (definition.schedule.clone(), definition.schedule.name.to_string(), self.tx.now());
        let id = RevisionId(Shard::of(name.as_bytes()).key(self.next_serial));
        self.next_serial += 1;
        let (is_new, key) = (key.is_none(), key.unwrap_or(ScheduleKey(id.0)));
        let revision = Arc::new(Revision { id, key, schedule });
        let old = self.tx.schedule(key).map(|current| current.revision.clone());
        if !is_new && old.as_ref().is_none_or(|old| !old.schedule.policies.exclude.is_empty()) {
            self.excluded_before.push(name.clone());
        }
        // Nothing is known of a definition that could no longer be read, so its one-off counts as accounted for.
        let is_new_one_off = old.as_ref().map_or(is_new, |old| old.schedule.one_off() != revision.schedule.one_off());
        if let Some(old) = old {
            self.replace(&old, &revision)?;
        } else {
            self.tx.set_revision(revision.clone(), !is_new);
            self.tx.decide(key, |decider| decider.activate())?;
        }
        if let Some(at) = revision.schedule.one_off().filter(|&at| is_new_one_off && at <= now)
            && !self.past_one_offs.contains(&(name.clone(), at))
        {
            self.tx.decide(key, |decider| decider.admit_past_one_off(at))?;
        }
        let json = definition.json.clone();
        let source = (definition.source != json).then(|| definition.source.clone());
        self.revisions.push((revision, json.clone(), source.clone()));
        let (set, tags, created_at, served) = self
            .named
            .remove(&name)
            .map_or((None, Vec::new(), now, None), |old| (old.set, old.tags, old.created_at, old.served));
        self.named.insert(name.clone(), NameRow { key, set, json, source, tags, created_at, updated_at: now, served });
        self.dirty.insert(name);
        Ok(key)
    }

    /// Settles what is due under the old definition, then moves to the new one without losing a slot or a turn.
    fn replace(&mut self, old: &Revision, new: &Arc<Revision>) -> Result<()> {
        self.tx.decide(old.key, |decider| decider.settle_fully())?;
        if old.schedule.one_off() != new.schedule.one_off()
            && let Some(past) = one_offs::to_remember(self.tx, old.key)
        {
            self.past_one_offs.insert((past.name.clone(), past.at));
            self.replaced_one_offs.push(past);
        }
        self.tx.set_revision(new.clone(), true);
        self.retired.push(old.id);
        let mut under_way = Vec::new();
        if new.schedule.is_exclusive() && !old.schedule.is_exclusive() {
            self.tx.insert_runs()?;
            under_way = runs::lock_unfinished(self.tx.sql(), old.key, MOST_ADOPTED_RUNS)?;
            runs::track(self.tx.sql(), &under_way)?;
        }
        self.tx.decide(old.key, |decider| {
            decider.state.details.running.extend(under_way.iter().filter(|run| !run.is_queued()).map(|run| run.id));
            decider.take_over_from(old);
        })
    }

    fn upcoming(&self, key: ScheduleKey) -> Vec<Time> {
        let Some(CurrentSchedule { revision, state }) = self.tx.schedule(key) else {
            return Vec::new();
        };
        let slots = state.timetable(&revision.schedule).preview(state.cursor.max(self.tx.now()), PREVIEWED_SLOTS, &[]);
        let times = slots.into_iter().filter_map(|slot| slot.starts_at).chain(state.chain_due(&revision.schedule));
        times.filter(|_| !state.paused).collect()
    }

    fn will_never_fire(&self, key: ScheduleKey) -> bool {
        let CurrentSchedule { revision, state } = self.tx.locked(key);
        let can_run_out = revision.schedule.end.is_some() || matches!(&*revision.schedule.timers, [Timer::At(_)]);
        let runs_late = revision.schedule.one_off().is_some_and(|at| state.previous_slot == Some(at));
        can_run_out
            && !(runs_late || state.details.one_off_due)
            && !revision.schedule.timers.is_empty()
            && state.timetable(&revision.schedule).next(state.cursor).is_none()
    }

    pub fn write(mut self) -> Result<()> {
        let tx = self.tx;
        self.revisions.sort_unstable_by_key(|(revision, ..)| revision.id);
        revisions::insert(
            tx.sql(),
            self.revisions.iter().map(|(revision, json, source)| (&**revision, &**json, source.as_deref())),
        )?;
        retention::retire(tx, &self.retired)?;
        downbeat_store::tables::one_offs::insert(tx.sql(), self.replaced_one_offs)?;
        let rows = self.dirty.iter().map(|name| &self.named[name]);
        let rows: Vec<_> = rows.map(|row| (tx.locked(row.key).revision.clone(), row)).collect();
        names::upsert(tx.sql(), rows.iter().map(|(revision, row)| (&revision.schedule, *row)))?;
        delete_exclusions(tx.sql(), self.excluded_before.iter().map(String::as_str))?;
        let schedules = rows.iter().map(|(revision, _)| &revision.schedule);
        add_exclusions(
            tx.sql(),
            schedules.flat_map(|it| it.policies.exclude.iter().map(|calendar| (&**calendar, &*it.name))),
        )
    }
}

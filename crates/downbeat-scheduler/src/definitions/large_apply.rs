//! An apply that is too large for one transaction, and is still all or nothing.
//!
//! It is checked whole, stored as pages, and then committed by marking its job. The request carries the pages out one
//! transaction at a time. If it is cut short, the job finishes a committed apply and deletes the pages of any other.
//! Large applies take turns, across all nodes.

use std::borrow::Cow;
use std::time::Duration;

use downbeat_core::Invalid;
use downbeat_core::calendar::Calendar;
use downbeat_core::definition::{Definition, Parsed};
use downbeat_core::key::{Shard, ShardSet};
use downbeat_store::tables::jobs::{self, JobRow};
use downbeat_store::tables::{calendars as calendar_table, names, settings};
use downbeat_store::{Refusal, Result, Sql, StoreError};
use rustc_hash::FxHashSet;
use serde::{Deserialize, Serialize};

use super::save::{Saving, outranked};
use super::{ApplyOptions, Change, MOST_SAVED, Save, SaveRequest, calendars, delete, weight_of};
use crate::job::{CommittedApply, Job};
use crate::scheduler::{Mode, Scheduler};
use crate::transaction::Transaction;

/// A request that has made no step for this long has been cut short.
const TIMEOUT: Duration = Duration::from_secs(30);

/// The definitions of a page each come with whether the request has a higher version.
enum Page {
    Calendars(Vec<Calendar>),
    Definitions(Vec<Definition>, Vec<bool>),
    Prune(Vec<String>),
    PruneCalendars(Vec<String>),
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
enum StoredPage<'a> {
    Calendars(Vec<Cow<'a, str>>),
    /// Each is its JSON, and its source where that differs.
    Definitions(Vec<(Cow<'a, str>, Option<Cow<'a, str>>)>),
    Prune(Cow<'a, [String]>),
    PruneCalendars(Cow<'a, [String]>),
}

enum Stage {
    /// Another large apply may be under way.
    Waiting(Parsed),
    Planning(Parsed),
    /// So many pages have been stored.
    Storing(usize),
    /// It is committed, and so many pages are done.
    Applying(usize),
}

pub struct LargeApply {
    actor: String,
    options: ApplyOptions,
    stage: Stage,
    /// Its job, and the node that carries it out. A dry run has none.
    job: Option<(i64, i64)>,
    pages: Vec<Page>,
    next_to_store: String,
    changes: Vec<Change>,
}

impl LargeApply {
    /// Gives the request back if one transaction can take it.
    pub fn new(sql: &mut Sql, request: SaveRequest) -> Result<Result<LargeApply, SaveRequest>> {
        let pruned = if let Save::Apply(_, options) = &request.save { options.pruned_set() } else { None };
        let members = pruned.map_or(Ok(Vec::new()), |set| names::in_set(sql, set, MOST_SAVED + 1))?;
        let is_large = request.weight().max(members.len()) > MOST_SAVED;
        Ok(match request {
            SaveRequest { actor, save: Save::Apply(parsed, options) } if is_large => {
                let stage = if options.dry_run { Stage::Planning(parsed) } else { Stage::Waiting(parsed) };
                let (pages, next_to_store, changes) = Default::default();
                Ok(LargeApply { actor, options, stage, job: None, pages, next_to_store, changes })
            }
            small => Err(small),
        })
    }

    pub fn job(&self) -> Option<i64> {
        self.job.map(|(id, _)| id)
    }

    /// Whether the last step found another large apply under way.
    pub fn is_waiting(&self) -> bool {
        matches!(self.stage, Stage::Waiting(_))
    }

    /// What it changed, once it is done.
    pub fn take_changes(&mut self) -> Option<Vec<Change>> {
        matches!(self.stage, Stage::Applying(done) if done == self.pages.len())
            .then(|| std::mem::take(&mut self.changes))
    }

    /// The slow work before each [`Scheduler::continue_apply`], which any thread can do.
    pub fn prepare(&mut self, sql: &mut Sql) -> Result<(), Refusal> {
        if let Stage::Planning(parsed) = &mut self.stage {
            self.pages = plan(sql, std::mem::take(parsed), &self.options)?;
            self.stage = if self.options.dry_run { Stage::Applying(0) } else { Stage::Storing(0) };
        }
        if let Stage::Storing(stored) = self.stage {
            self.next_to_store = self.pages.get(stored).map(Page::to_json).unwrap_or_default();
        }
        Ok(())
    }

    fn committed(&self) -> CommittedApply {
        CommittedApply { actor: self.actor.clone(), set: self.options.set.clone(), is_serving: self.options.is_serving }
    }

    fn keep_job(&self, tx: &mut Transaction) -> Result<()> {
        let (Some((id, node)), due_at) = (self.job, tx.now() + TIMEOUT) else { return Ok(()) };
        let outcome = if matches!(self.stage, Stage::Applying(..)) {
            "is being finished in the background"
        } else {
            "changed nothing"
        };
        match jobs::renew(tx.sql(), id, node, due_at)? {
            true => Ok(()),
            false => Err(StoreError::Unavailable(format!("the apply was interrupted, and {outcome}"))),
        }
    }
}

fn job_row(tx: &Transaction, (id, node): (i64, i64), committed: Option<CommittedApply>) -> JobRow {
    JobRow { id, shard: Shard(0), due_at: tx.now() + TIMEOUT, node: Some(node), json: Job::Apply(committed).to_json() }
}

impl Scheduler {
    /// Makes one transaction of it. After an error, call [`Scheduler::abandon_apply`].
    pub fn continue_apply(&mut self, apply: &mut LargeApply) -> Result<(), Refusal> {
        match (&mut apply.stage, apply.job) {
            (Stage::Waiting(parsed), _) => {
                apply.job = self.change(|tx| Ok(begin(tx)?))?;
                if apply.job.is_some() {
                    apply.stage = Stage::Planning(std::mem::take(parsed));
                }
            }
            (&mut Stage::Storing(stored), Some(job)) => {
                apply.stage = self.change(|tx| {
                    apply.keep_job(tx)?;
                    if stored < apply.pages.len() {
                        jobs::insert_page(tx.sql(), job.0, stored, &apply.next_to_store)?;
                        return Ok(Stage::Storing(stored + 1));
                    }
                    settings::take_serials(tx.sql(), 0)?;
                    jobs::clear_overrides(tx.sql())?;
                    let row = job_row(tx, job, Some(apply.committed()));
                    jobs::upsert(tx.sql(), row)?;
                    Ok(Stage::Applying(0))
                })?;
            }
            (&mut Stage::Applying(done), job) if done < apply.pages.len() => {
                let changes = self.write(Mode::of_request(apply.options.dry_run), ShardSet::default(), |tx| {
                    apply.keep_job(tx)?;
                    if let Some((id, _)) = job {
                        jobs::delete_page(tx.sql(), id, done)?;
                        if done + 1 == apply.pages.len() {
                            jobs::delete_page(tx.sql(), id, PLACEHOLDER)?;
                            jobs::delete(tx.sql(), id)?;
                        }
                    }
                    Ok(apply.pages[done].apply(tx, &apply.committed(), apply.options.dry_run)?)
                })?;
                apply.changes.extend(changes);
                (apply.pages[done], apply.stage) = (Page::Prune(Vec::new()), Stage::Applying(done + 1));
            }
            _ => {}
        }
        Ok(())
    }

    /// Lets the job of an unfinished apply go on at once, where it would wait for the request to time out.
    pub fn abandon_apply(&mut self, job: i64) -> Result<(), Refusal> {
        self.change(|tx| Ok(jobs::disown(tx.sql(), job)?))
    }

    /// Whether any large apply is unfinished.
    pub fn is_applying(&mut self) -> Result<bool> {
        self.read(|sql, _| jobs::any_page(sql))
    }
}

/// The number of an empty last page. It shows other applies that this one is under way, before it has any pages.
const PLACEHOLDER: usize = i32::MAX as usize;

/// Returns nothing if another is under way.
fn begin(tx: &mut Transaction) -> Result<Option<(i64, i64)>> {
    settings::take_serials(tx.sql(), 0)?;
    if jobs::any_page(tx.sql())? {
        return Ok(None);
    }
    let job = (tx.new_id(), tx.node_id());
    let row = job_row(tx, job, None);
    jobs::upsert(tx.sql(), row)?;
    jobs::insert_page(tx.sql(), job.0, PLACEHOLDER, &Page::Prune(Vec::new()).to_json())?;
    Ok(Some(job))
}

/// Makes every check that could refuse the request. There is at least one page.
fn plan(sql: &mut Sql, parsed: Parsed, options: &ApplyOptions) -> Result<Vec<Page>, Refusal> {
    calendars::check(sql, &parsed.definitions, &parsed.calendars)?;
    let (pruned, pruned_calendars) =
        options.pruned_set().map_or(Ok(Default::default()), |set| delete::left_out(sql, set, &parsed))?;
    let (pruned, outranked): (Vec<_>, _) =
        (pruned.into_iter().map(|(name, _)| name).collect(), outranked(&parsed.definitions));
    if !pruned_calendars.is_empty() {
        let applied =
            || parsed.definitions.iter().zip(&outranked).filter(|(_, outranked)| !**outranked).map(|it| &it.0.schedule);
        let replaced: FxHashSet<&str> =
            applied().map(|it| &*it.name).chain(pruned.iter().map(String::as_str)).collect();
        for calendar in &pruned_calendars {
            let staying = calendar_table::users(sql, calendar, replaced.len() + 1)?
                .into_iter()
                .find(|it| !replaced.contains(&**it));
            let arriving = || applied().find(|it| it.policies.exclude.contains(calendar)).map(|it| it.name.to_string());
            if let Some(user) = staying.or_else(arriving) {
                return Err(calendars::still_excluded(&user, calendar));
            }
        }
    }
    let calendars = in_pages(parsed.calendars, |calendar| weight_of(calendar.json()));
    let definitions =
        in_pages(parsed.definitions.into_iter().zip(outranked), |(it, _)| weight_of(&it.source)).map(|page| {
            let (definitions, outranked) = page.into_iter().unzip();
            Page::Definitions(definitions, outranked)
        });
    // Deleting a calendar takes round trips of its own.
    let last =
        in_pages(pruned_calendars, |_| MOST_SAVED / 10).map(Page::PruneCalendars).chain([Page::Prune(Vec::new())]);
    Ok(calendars
        .map(Page::Calendars)
        .chain(definitions)
        .chain(in_pages(pruned, |_| 1).map(Page::Prune))
        .chain(last)
        .collect())
}

fn in_pages<T>(items: impl IntoIterator<Item = T>, weight: impl Fn(&T) -> usize) -> impl Iterator<Item = Vec<T>> {
    let mut items = items.into_iter();
    std::iter::from_fn(move || {
        let (mut page, mut total) = (Vec::new(), 0);
        while total < MOST_SAVED
            && let Some(item) = items.next()
        {
            total += weight(&item);
            page.push(item);
        }
        (!page.is_empty()).then_some(page)
    })
}

impl Page {
    fn to_json(&self) -> String {
        let stored = match self {
            Page::Calendars(calendars) => StoredPage::Calendars(calendars.iter().map(|it| it.json().into()).collect()),
            Page::Definitions(definitions, outranked) => {
                let applied = definitions.iter().zip(outranked).filter(|(_, outranked)| !**outranked);
                let texts =
                    applied.map(|(it, _)| (Cow::from(&it.json), (it.source != it.json).then(|| Cow::from(&it.source))));
                StoredPage::Definitions(texts.collect())
            }
            Page::Prune(names) => StoredPage::Prune(names.into()),
            Page::PruneCalendars(names) => StoredPage::PruneCalendars(names.into()),
        };
        serde_json::to_string(&stored).expect("a page has only text")
    }

    fn from_json(json: &[u8]) -> Result<Page, Invalid> {
        let damaged = |error: serde_json::Error| Invalid::new(error.to_string());
        Ok(match serde_json::from_slice(json).map_err(damaged)? {
            StoredPage::Calendars(all) => {
                Page::Calendars(all.iter().map(|it| Calendar::from_json(it)).collect::<Result<_, _>>()?)
            }
            StoredPage::Definitions(all) => {
                let outranked = vec![false; all.len()];
                let read = |(json, source): (Cow<str>, Option<Cow<str>>)| {
                    let mut definition = Definition::from_value(serde_json::from_str(&json).map_err(damaged)?)?;
                    (definition.source, definition.json) = (source.as_ref().unwrap_or(&json).to_string(), json.into());
                    Ok(definition)
                };
                Page::Definitions(all.into_iter().map(read).collect::<Result<_, Invalid>>()?, outranked)
            }
            StoredPage::Prune(names) => Page::Prune(names.into()),
            StoredPage::PruneCalendars(names) => Page::PruneCalendars(names.into()),
        })
    }

    /// A save or a delete since the apply was committed is newer, and stands.
    fn apply(
        &self,
        tx: &mut Transaction,
        CommittedApply { actor, set, is_serving }: &CommittedApply,
        dry_run: bool,
    ) -> Result<Vec<Change>> {
        settings::take_serials(tx.sql(), 0)?;
        match self {
            Page::Definitions(definitions, outranked) => {
                let names = || definitions.iter().map(|definition| &*definition.schedule.name);
                let newer = overridden(tx, names(), dry_run)?;
                let mut saving = Saving::begin(tx, names().collect(), dry_run)?;
                let superseded: Vec<_> =
                    names().zip(outranked).map(|(name, &lower)| lower || newer.contains(name)).collect();
                let options = ApplyOptions { set: set.clone(), is_serving: *is_serving, ..ApplyOptions::default() };
                let changes = saving.apply(actor, definitions, &superseded, &options)?;
                saving.write().map(|()| changes)
            }
            Page::Calendars(arriving) => calendars::put(tx, actor, arriving, set.as_deref()),
            Page::Prune(names) => {
                let newer = overridden(tx, names.iter().map(String::as_str), dry_run)?;
                let names = names.iter().map(String::as_str).filter(|&name| !newer.contains(name));
                let mut members = names::still_in_set(tx.sql(), names, set.as_deref().unwrap_or_default())?;
                members.sort_unstable();
                delete::prune(tx, actor, &members)
            }
            // The earlier pages of a dry run were rolled back, so the calendars still have users.
            Page::PruneCalendars(names) if dry_run => Ok(names.iter().map(|name| calendars::deleted(name)).collect()),
            Page::PruneCalendars(names) => {
                let deleted = names.iter().filter_map(|name| match calendars::delete(tx, actor, name) {
                    Err(Refusal::Store(error)) => Some(Err(error)),
                    result => result.ok().map(Ok),
                });
                deleted.collect()
            }
        }
    }
}

fn overridden<'a>(
    tx: &mut Transaction,
    names: impl Iterator<Item = &'a str>,
    dry_run: bool,
) -> Result<FxHashSet<String>> {
    Ok(jobs::overrides_among(tx.sql(), names.filter(|_| !dry_run))?.into_iter().collect())
}

/// One step of [`Job::Apply`]. Returns false if there was no page left.
pub fn apply_stored_page(tx: &mut Transaction, job: i64, committed: Option<&CommittedApply>) -> Result<bool> {
    let Some(json) = jobs::take_page(tx.sql(), job)? else { return Ok(false) };
    match committed.map(|committed| (committed, Page::from_json(&json))) {
        Some((committed, Ok(page))) => drop(page.apply(tx, committed, false)?),
        Some((_, Err(invalid))) => {
            tracing::error!(%invalid, "a page of an interrupted apply is damaged; apply it again")
        }
        None => {}
    }
    Ok(true)
}

//! Saving and deleting the calendars that schedules exclude.

use downbeat_core::Invalid;
use downbeat_core::calendar::Calendar;
use downbeat_core::definition::{Definition, Dialect};
use downbeat_store::tables::{calendars, jobs, settings};
use downbeat_store::{Refusal, Result, Sql};
use rustc_hash::{FxHashMap, FxHashSet};

use super::{Change, ChangeKind};
use crate::scheduler::Scheduler;
use crate::transaction::Transaction;

const MOST_REFUSALS: usize = 100;

impl Scheduler {
    pub fn delete_calendar(&mut self, actor: &str, name: &str) -> Result<(), Refusal> {
        self.change(|tx| {
            settings::take_serials(tx.sql(), 0)?;
            if jobs::any_page(tx.sql())? {
                return Err(Refusal::Conflict(
                    "a large apply is under way, and may need the calendar; try again".into(),
                ));
            }
            delete(tx, actor, &name.replace('\0', "\u{fffd}")).map(drop)
        })
    }
}

fn change(name: &str, kind: ChangeKind) -> Change {
    Change { is_calendar: true, ..Change::new(name, kind) }
}

/// Refuses definitions that exclude a calendar which is neither stored nor `arriving`.
pub fn check(sql: &mut Sql, definitions: &[Definition], arriving: &[Calendar]) -> Result<(), Refusal> {
    let mut wanted: FxHashSet<&String> = definitions.iter().flat_map(|it| &it.schedule.policies.exclude).collect();
    let stored = calendars::named(sql, wanted.iter().copied())?;
    arriving.iter().chain(&stored).for_each(|calendar| _ = wanted.remove(&calendar.name));
    let refusal = |definition: &Definition| {
        let name = definition.schedule.policies.exclude.iter().find(|name| wanted.contains(name))?;
        let invalid =
            Invalid::new(format!("there is no calendar named {name:?}")).fix("apply the calendar first, or with it");
        let block = if definition.dialect == Dialect::Document { "document.metadata.downbeat" } else { "downbeat" };
        Some(definition.locate(invalid.within("exclude").within(block)))
    };
    let refusals: Vec<Invalid> = definitions.iter().filter_map(refusal).take(MOST_REFUSALS).collect();
    if refusals.is_empty() { Ok(()) } else { Err(Refusal::Invalid(refusals)) }
}

pub fn put(tx: &mut Transaction, actor: &str, arriving: &[Calendar], set: Option<&str>) -> Result<Vec<Change>> {
    let (stored, now) = (calendars::named(tx.sql(), arriving.iter().map(|calendar| &calendar.name))?, tx.now());
    let stored: FxHashMap<_, _> = stored.iter().map(|calendar| (&calendar.name, calendar.json())).collect();
    calendars::upsert(tx.sql(), arriving, set, now)?;
    let changes = arriving.iter().map(|calendar| {
        let kind = match stored.get(&calendar.name) {
            None => ChangeKind::Created,
            Some(&json) if json == calendar.json() => return change(&calendar.name, ChangeKind::Unchanged),
            Some(_) => ChangeKind::Updated,
        };
        tx.audit(actor, "save calendar", &calendar.name, None);
        change(&calendar.name, kind)
    });
    Ok(changes.collect())
}

pub fn still_excluded(user: &str, name: &str) -> Refusal {
    Refusal::Conflict(format!("the schedule {user:?} still excludes the calendar {name:?}"))
}

pub fn deleted(name: &str) -> Change {
    change(name, ChangeKind::Deleted)
}

pub fn delete(tx: &mut Transaction, actor: &str, name: &str) -> Result<Change, Refusal> {
    if let Some(user) = calendars::users(tx.sql(), name, 1)?.pop() {
        return Err(still_excluded(&user, name));
    }
    if !calendars::delete(tx.sql(), name)? {
        return Err(Refusal::NotFound(format!("there is no calendar named {name:?}")));
    }
    tx.audit(actor, "delete calendar", name, None);
    Ok(deleted(name))
}

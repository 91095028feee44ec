//! Saving and deleting definitions. Each request is checked whole before any of it is done, so requests can share a
//! transaction. One that is too large for a transaction is a [`LargeApply`].

mod calendars;
mod delete;
mod large_apply;
mod one_offs;
mod save;

use downbeat_core::definition::{ConductorForm, Parsed};
use downbeat_core::key::ShardSet;
use downbeat_core::{Invalid, Time};
use downbeat_store::Refusal;
use downbeat_store::query::StoredSchedule;
use downbeat_store::tables::jobs;
use serde::{Deserialize, Serialize};

pub(crate) use self::delete::cancel_pending;
pub use self::large_apply::LargeApply;
pub(crate) use self::large_apply::apply_stored_page;
use self::save::Saving;
use crate::scheduler::{Mode, Scheduler};

/// The most definitions that one transaction saves or deletes, counting a large one as several.
pub const MOST_SAVED: usize = 1000;

pub struct SaveRequest {
    /// Who asked, for the audit log.
    pub actor: String,
    pub save: Save,
}

pub enum Save {
    /// Files. An unchanged source does nothing, and the pause state changes only if a file's own `paused` did.
    Apply(Parsed, ApplyOptions),
    /// Conductor's save: `paused` is set as sent, and a stored `downbeat` block stays unless one is sent.
    Upsert(Box<ConductorForm>),
}

#[derive(Clone, Debug, Default)]
pub struct ApplyOptions {
    pub set: Option<String>,
    /// Deletes the set's members that are not applied.
    pub prune: bool,
    pub dry_run: bool,
    /// These are the files that a node applies each time it starts.
    pub is_serving: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "camelCase")]
pub enum ChangeKind {
    Created,
    Updated,
    Unchanged,
    /// A higher version of the document came in the same request, or it was saved or deleted since `serve` applied this.
    Superseded,
    Deleted,
}

#[derive(Clone, Debug)]
pub struct Change {
    pub name: String,
    pub is_calendar: bool,
    pub kind: ChangeKind,
    pub warnings: Vec<Invalid>,
    /// Only in a dry run.
    pub diff: Option<Diff>,
    /// Only for an upsert, whose reply is the schedule as it left it.
    pub saved: Option<Box<StoredSchedule>>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Diff {
    pub source_before: Option<String>,
    pub source_after: Option<String>,
    pub next_before: Vec<Time>,
    pub next_after: Vec<Time>,
}

/// See [`MOST_SAVED`].
fn weight_of(source: &str) -> usize {
    1 + source.len() / 2048
}

impl SaveRequest {
    /// Whether it may share a transaction with other requests.
    pub fn can_share(&self) -> bool {
        !matches!(&self.save, Save::Apply(_, options) if options.prune || options.dry_run)
    }

    /// See [`MOST_SAVED`].
    pub fn weight(&self) -> usize {
        let Save::Apply(Parsed { definitions, calendars }, _) = &self.save else { return 1 };
        let calendars = calendars.iter().map(|calendar| weight_of(calendar.json()));
        definitions.iter().map(|definition| weight_of(&definition.source)).chain(calendars).sum()
    }

    fn names(&self) -> Vec<&str> {
        match &self.save {
            Save::Apply(parsed, _) => parsed.definitions.iter().map(|definition| &*definition.schedule.name).collect(),
            Save::Upsert(form) => vec![form.name()],
        }
    }
}

impl ApplyOptions {
    /// The set whose other members are to be deleted.
    pub fn pruned_set(&self) -> Option<&str> {
        self.set.as_deref().filter(|_| self.prune)
    }
}

impl Change {
    fn new(name: &str, kind: ChangeKind) -> Change {
        Change { name: name.to_owned(), is_calendar: false, kind, warnings: Vec::new(), diff: None, saved: None }
    }
}

impl Scheduler {
    /// One transaction for all of `requests`, which must be a single one or all [`SaveRequest::can_share`].
    pub fn save(&mut self, requests: &[SaveRequest]) -> Vec<Result<Vec<Change>, Refusal>> {
        let dry_run = matches!(requests, [SaveRequest { save: Save::Apply(_, options), .. }] if options.dry_run);
        let results = self.write(Mode::of_request(dry_run), ShardSet::default(), |tx| {
            let mut saving = Saving::begin(tx, requests.iter().flat_map(SaveRequest::names).collect(), dry_run)?;
            let mut results = Vec::with_capacity(requests.len());
            for request in requests {
                match saving.save(request) {
                    Err(Refusal::Store(error)) => return Err(error.into()),
                    result => results.push(result),
                }
            }
            saving.write()?;
            if let ([SaveRequest { actor, save: Save::Apply(parsed, options) }], [Ok(changes)]) =
                (requests, &mut results[..])
                && let Some(set) = options.pruned_set()
            {
                let (schedules, calendars) = delete::left_out(tx.sql(), set, parsed)?;
                changes.extend(delete::prune(tx, actor, &schedules)?);
                for name in calendars {
                    changes.push(calendars::delete(tx, actor, &name)?);
                }
            }
            let changes =
                results.iter().flatten().flatten().filter(|it| !it.is_calendar && it.kind != ChangeKind::Superseded);
            jobs::add_overrides(tx.sql(), changes.map(|change| &*change.name))?;
            Ok(results)
        });
        results.unwrap_or_else(|refusal| vec![Err(refusal); requests.len()])
    }
}

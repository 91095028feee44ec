//! Saving definitions. Each request is checked whole before any of it is done, so requests can share a transaction.

mod replace;
mod saving;

use downbeat_core::definition::{ConductorForm, Parsed};
use downbeat_core::{Invalid, Time};
use serde::{Deserialize, Serialize};

use self::saving::Saving;
use super::work::Work;
use super::{Ledger, Mode};
use crate::error::{Refusal, Result, StoreError};
use crate::query::StoredSchedule;
use crate::sql::params;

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

impl SaveRequest {
    /// Whether it may share a transaction with other requests.
    pub fn can_share(&self) -> bool {
        !matches!(&self.save, Save::Apply(_, options) if options.prune || options.dry_run)
    }

    pub fn weight(&self) -> usize {
        self.names().count()
    }

    fn names(&self) -> Box<dyn Iterator<Item = &str> + '_> {
        match &self.save {
            Save::Apply(parsed, _) => Box::new(parsed.definitions.iter().map(|definition| &*definition.schedule.name)),
            Save::Upsert(form) => Box::new(Some(form.name()).filter(|name| !name.contains('\0')).into_iter()),
        }
    }
}

impl Change {
    pub(super) fn new(name: &str, kind: ChangeKind) -> Change {
        Change { name: name.to_owned(), is_calendar: false, kind, warnings: Vec::new(), diff: None, saved: None }
    }
}

impl Ledger {
    /// One transaction for all of `requests`, which must be a single one or all [`SaveRequest::can_share`].
    pub fn save(&mut self, requests: &[SaveRequest]) -> Vec<Result<Vec<Change>, Refusal>> {
        let dry_run = matches!(requests, [SaveRequest { save: Save::Apply(_, options), .. }] if options.dry_run);
        let results = self.write(if dry_run { Mode::Rehearsing } else { Mode::Changing }, |work, _| {
            let mut saving = Saving::begin(work, requests, dry_run)?;
            let mut results = Vec::with_capacity(requests.len());
            for request in requests {
                match saving.save(request) {
                    Err(Refusal::Store(error)) => return Err(error.into()),
                    result => results.push(result),
                }
            }
            saving.write()?;
            if let (
                [SaveRequest { actor, save: Save::Apply(parsed, ApplyOptions { set: Some(set), prune: true, .. }) }],
                [Ok(changes)],
            ) = (requests, &mut results[..])
            {
                changes.extend(work.prune_set(actor, set, parsed)?);
            }
            Ok(results)
        });
        results.unwrap_or_else(|refusal| vec![Err(refusal); requests.len()])
    }
}

impl Work<'_> {
    /// Returns the first of `count` serials. Until the commit, no other node saves or deletes.
    pub fn take_serials(&mut self, count: usize) -> Result<i64> {
        let first = self.sql.value("UPDATE serials SET last = last + $1 RETURNING last - $1 + 1", &params![count])?;
        first.ok_or_else(|| StoreError::Damaged("its serials are missing".into()))
    }

    /// Until the commit, no other node saves or deletes.
    pub fn lock_saves(&mut self) -> Result<()> {
        self.take_serials(0)?;
        Ok(())
    }
}

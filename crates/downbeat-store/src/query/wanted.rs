//! What both of Conductor's searches are asked, and what they answer.

use std::cmp::Ordering;
use std::collections::BTreeSet;

use downbeat_core::schedule::Schedule;

use super::Scope;

/// Which schedules. Every condition that is set must hold, and the `_part`s are in lower case.
#[derive(Clone, Debug, Default)]
pub struct Wanted {
    pub names: Option<BTreeSet<String>>,
    pub workflows: Option<BTreeSet<String>>,
    pub name_part: Option<String>,
    pub workflow_part: Option<String>,
    /// Of the schedule's name or the workflow's.
    pub either_part: Option<String>,
    pub scope: Scope,
}

/// A part of the matches, in the order of `sort`: fields, each with whether it descends.
#[derive(Clone, Debug)]
pub struct Slice<Field> {
    pub start: usize,
    pub size: usize,
    pub sort: Vec<(Field, bool)>,
}

#[derive(Clone, Debug)]
pub struct Hits<T> {
    pub total: usize,
    /// There may be matches that the search did not reach.
    pub truncated: bool,
    pub items: Vec<T>,
}

/// A name as it is written, and in lower case.
pub(super) type Spellings<'a> = (&'a str, &'a str);

impl Wanted {
    pub(super) fn is_any(&self) -> bool {
        self.clues().is_none()
    }

    pub(super) fn matches(&self, (name, folded_name): Spellings, (workflow, folded_workflow): Spellings) -> bool {
        self.names.as_ref().is_none_or(|names| names.contains(name))
            && self.workflows.as_ref().is_none_or(|workflows| workflows.contains(workflow))
            && self.name_part.as_ref().is_none_or(|part| folded_name.contains(part))
            && self.workflow_part.as_ref().is_none_or(|part| folded_workflow.contains(part))
            && self.either_part.as_ref().is_none_or(|part| folded_name.contains(part) || folded_workflow.contains(part))
            && self.scope.covers(name)
    }

    pub(super) fn holds(&self, schedule: &Schedule) -> bool {
        let (name, workflow) = (&schedule.name, schedule.workflow_or_name());
        self.matches((name, &name.to_lowercase()), (workflow, &workflow.to_lowercase()))
    }

    /// Texts of which every match has at least one in its name or its workflow's.
    pub(super) fn clues(&self) -> Option<Vec<&String>> {
        let listed = self.names.as_ref().or(self.workflows.as_ref()).map(Vec::from_iter);
        let part = [&self.name_part, &self.workflow_part, &self.either_part].into_iter().flatten().next();
        let prefixes = || (!self.scope.is_everything()).then(|| self.scope.prefixes().iter().collect());
        listed.or(part.map(|part| vec![part])).or_else(prefixes)
    }
}

impl<Field: Copy> Slice<Field> {
    pub(super) fn compare(&self, ascending: impl Fn(Field) -> Ordering) -> Ordering {
        let by =
            |&(field, descends): &(Field, bool)| if descends { ascending(field).reverse() } else { ascending(field) };
        self.sort.iter().map(by).find(|order| order.is_ne()).unwrap_or(Ordering::Equal)
    }
}

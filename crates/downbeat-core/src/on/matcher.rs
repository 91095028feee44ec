//! Finds the triggers that an event matches without trying each.
//!
//! Every filter is filed in a tree under its literal conditions, one level for each. An event walks down by its own
//! attributes and fields, so the cost follows the event and the filters it nearly matches, not the number of filters.
//! Below its literals, a filter whose expression starts with a comparison is filed under that too.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::comparisons::{ComparisonIndex, ComparisonKey};
use super::filter::Subject;
use super::view::View;
use super::{EventTrigger, Verdict};
use crate::event::{Event, raw};
use crate::schedule::Revision;

/// Enough to tell filters apart, and it bounds the depth of the tree.
const MAX_LEVELS: usize = 16;

#[derive(Clone, Debug, Default)]
pub struct Matcher {
    revisions: Vec<Arc<Revision>>,
    index: Index,
}

impl Matcher {
    /// Revisions without an event trigger are left out.
    pub fn new(mut revisions: Vec<Arc<Revision>>) -> Matcher {
        revisions.retain(|revision| revision.schedule.on.is_some());
        let index = Index::new(revisions.iter().filter_map(|revision| revision.schedule.on.as_deref()));
        Matcher { revisions, index }
    }

    /// Every hit and fault, in the order of the revisions.
    pub fn matches(&self, event: &Event) -> Vec<(Arc<Revision>, Verdict)> {
        Matcher::matches_among([self], event, |_, _| true)
    }

    /// The same over several matchers, for the revisions that count. `counts` is given the matcher's number.
    pub fn matches_among<'a>(
        matchers: impl IntoIterator<Item = &'a Matcher>,
        event: &Event,
        counts: impl Fn(usize, &Revision) -> bool,
    ) -> Vec<(Arc<Revision>, Verdict)> {
        let (view, mut verdicts) = (View::new(event), Vec::new());
        for (number, matcher) in matchers.into_iter().enumerate() {
            let candidates = matcher.index.candidates(&view);
            verdicts.reserve_exact(candidates.len().min(4));
            let revisions = candidates.into_iter().map(|candidate| &matcher.revisions[candidate]);
            for revision in revisions.filter(|revision| counts(number, revision)) {
                match revision.schedule.on.as_ref().map(|trigger| trigger.test_view(&view)) {
                    None | Some(Verdict::Miss) => {}
                    Some(verdict) => verdicts.push((Arc::clone(revision), verdict)),
                }
            }
        }
        verdicts
    }

    /// Whether one of Downbeat's own events passes all of some filter but its expressions, which are not evaluated.
    pub fn may_match_own(&self, event: &Event, counts: impl Fn(&Revision) -> bool) -> bool {
        let (view, mut candidates) = (View::new(event), Candidates::new());
        self.index.walk(&view, false, &mut candidates);
        let revisions = candidates.into_iter().map(|candidate| &*self.revisions[candidate]);
        let mut filters = revisions.filter(|it| counts(it)).flat_map(|it| &it.schedule.on).flat_map(|on| on.filters());
        filters.any(|filter| filter.hears_own_events && filter.passes_without_expressions(&view))
    }
}

type Candidates = SmallVec<[usize; 8]>;
type ByValue = FxHashMap<String, Index>;

#[derive(Clone, Debug, Default)]
pub(super) struct Index {
    /// The triggers with a filter whose literals all lie on the way here.
    triggers: Vec<usize>,
    /// The same, for those whose first expression starts with a comparison.
    comparisons: FxHashMap<ComparisonKey, ComparisonIndex>,
    attributes: FxHashMap<String, ByValue>,
    /// By the first step of the path, then by the whole path.
    fields: FxHashMap<String, FxHashMap<Vec<String>, ByValue>>,
}

impl Index {
    pub fn new<'a>(triggers: impl Iterator<Item = &'a EventTrigger>) -> Index {
        let mut root = Index::default();
        for (number, trigger) in triggers.enumerate() {
            for filter in trigger.filters() {
                let mut literals: Vec<_> = filter.literals().collect();
                literals.sort();
                let leaf = literals.into_iter().take(MAX_LEVELS).fold(&mut root, Index::child);
                let first_expression = filter.conditions.iter().find(|condition| condition.expression().is_some());
                if !first_expression
                    .is_some_and(|condition| ComparisonIndex::insert(&mut leaf.comparisons, condition, number))
                {
                    leaf.triggers.push(number);
                }
            }
        }
        root
    }

    fn child(&mut self, (subject, value): (&Subject, &str)) -> &mut Index {
        let by_value = match subject {
            Subject::Attribute(name) => self.attributes.entry(name.clone()).or_default(),
            Subject::Field(path) if path.is_empty() => return self,
            Subject::Field(path) => self.fields.entry(path[0].clone()).or_default().entry(path.clone()).or_default(),
        };
        by_value.entry(value.to_owned()).or_default()
    }

    /// The numbers of the triggers worth testing, in order.
    pub fn candidates(&self, view: &View) -> Candidates {
        let mut found = Candidates::new();
        self.walk(view, true, &mut found);
        found.sort_unstable();
        found.dedup();
        found
    }

    fn walk(&self, view: &View, evaluates: bool, found: &mut Candidates) {
        found.extend_from_slice(&self.triggers);
        self.comparisons.values().for_each(|index| index.add_candidates(view, evaluates, found));
        if !self.attributes.is_empty() {
            let children = view.event.attributes().filter_map(|(name, value)| self.attributes.get(name)?.get(value));
            children.for_each(|child| child.walk(view, evaluates, found));
        }
        if !self.fields.is_empty() {
            let paths = view.members().iter().filter_map(|(name, _)| self.fields.get(&**name)).flatten();
            let children = paths.filter_map(|(path, by_value)| by_value.get(&*raw::canonical(view.field(path)?)));
            children.for_each(|child| child.walk(view, evaluates, found));
        }
    }
}

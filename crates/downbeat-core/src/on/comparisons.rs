//! Filters whose expressions compare the same thing with different literals share one evaluation of that thing.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::filter::{Condition, Subject};
use super::view::{View, compile};
use crate::expr::{Datum, Expr, Throttle};

/// The subject of a comparison, the kind of test, and the jq of its left side.
pub(super) type ComparisonKey = (Subject, std::mem::Discriminant<super::filter::Test>, String);

/// The triggers whose comparisons have one left side, by the literal on the right.
#[derive(Clone, Debug)]
pub(super) struct ComparisonIndex {
    /// One of the conditions that it stands for. They all have the same input.
    condition: Condition,
    /// Gives every result of the left side, in an array.
    left: Expr,
    throttle: Arc<Throttle>,
    triggers: FxHashMap<Literal, Vec<usize>>,
}

/// A hash key that is equal for values that jq finds equal.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Literal {
    Text(String),
    Number(u64),
    Bool(bool),
    Other,
}

impl Literal {
    fn of(value: &Datum) -> Literal {
        let text = value.as_str().map(|text| Literal::Text(text.into()));
        // Adding zero takes the sign off a negative zero.
        let number = || value.as_f64().map(|number| Literal::Number((number + 0.0).to_bits()));
        text.or_else(number).or_else(|| value.as_bool().map(Literal::Bool)).unwrap_or(Literal::Other)
    }
}

impl ComparisonIndex {
    /// Adds a trigger to the index of its condition's left side. Returns false if the condition has no comparison to share.
    pub fn insert(
        comparisons: &mut FxHashMap<ComparisonKey, ComparisonIndex>,
        condition: &Condition,
        trigger: usize,
    ) -> bool {
        let Some((left, literal)) = condition.expression().and_then(Expr::leading_comparison) else { return false };
        let Ok(left) = compile(&format!("[{left}\n]")) else { return false };
        let key = (condition.subject.clone(), std::mem::discriminant(&condition.test), left.text().to_owned());
        let new = || ComparisonIndex {
            condition: condition.clone(),
            left,
            throttle: Arc::default(),
            triggers: FxHashMap::default(),
        };
        comparisons.entry(key).or_insert_with(new).triggers.entry(Literal::of(literal)).or_default().push(trigger);
        true
    }

    /// If the left side fails, every trigger is a candidate, so that each filter reports the failure itself.
    pub fn add_candidates(&self, view: &View, evaluates: bool, found: &mut impl Extend<usize>) {
        match (evaluates && self.triggers.len() > 1).then(|| self.read(view)).flatten() {
            Some(value) => found.extend(self.triggers.get(&value).into_iter().flatten().copied()),
            None => found.extend(self.triggers.values().flatten().copied()),
        }
    }

    fn read(&self, view: &View) -> Option<Literal> {
        let input = self.condition.sole_input(view)?;
        match self.throttle.run(|| view.eval(&self.left, &input)).ok()?.as_array()? {
            [only] => Some(Literal::of(only)),
            _ => None,
        }
    }
}

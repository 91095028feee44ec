//! Filters whose expressions compare the same thing with different literals share one evaluation of that thing.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::filter::{Condition, Subject};
use super::view::{View, compile};
use crate::expr::{Datum, Expr, Ration};

/// What a probe reads, the form in which it reads it, and its jq.
pub(super) type ProbeKey = (Subject, std::mem::Discriminant<super::filter::Test>, String);

#[derive(Clone, Debug)]
pub(super) struct Probe {
    /// One of the conditions that it stands for. They all have the same input.
    condition: Condition,
    /// Gives every result of the left side, in an array.
    left: Expr,
    ration: Arc<Ration>,
    triggers: FxHashMap<Literal, Vec<usize>>,
}

/// Values that jq finds equal have the same one.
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

impl Probe {
    /// Files a trigger under its condition's probe. Returns false if the condition has no comparison to share.
    pub fn file(probes: &mut FxHashMap<ProbeKey, Probe>, condition: &Condition, trigger: usize) -> bool {
        let Some((left, literal)) = condition.expression().and_then(Expr::leading_comparison) else { return false };
        let Ok(left) = compile(&format!("[{left}\n]")) else { return false };
        let key = (condition.subject.clone(), std::mem::discriminant(&condition.test), left.text().to_owned());
        let new =
            || Probe { condition: condition.clone(), left, ration: Arc::default(), triggers: FxHashMap::default() };
        probes.entry(key).or_insert_with(new).triggers.entry(Literal::of(literal)).or_default().push(trigger);
        true
    }

    /// Where the probe fails, each filter must be run to give its own account of the failure.
    pub fn add_candidates(&self, view: &View, found: &mut impl Extend<usize>) {
        match (self.triggers.len() > 1).then(|| self.read(view)).flatten() {
            Some(value) => found.extend(self.triggers.get(&value).into_iter().flatten().copied()),
            None => found.extend(self.triggers.values().flatten().copied()),
        }
    }

    fn read(&self, view: &View) -> Option<Literal> {
        let input = self.condition.sole_input(view)?;
        match self.ration.spend(|| view.eval(&self.left, &input)).ok()?.as_array()? {
            [only] => Some(Literal::of(only)),
            _ => None,
        }
    }
}

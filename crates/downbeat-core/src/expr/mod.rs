//! jq expressions that cannot hang, overflow the stack or exhaust memory, and that reach nothing outside their input.
//!
//! jaq parses and interprets. The values are our own, because every bound rests on them: each knows its size and
//! depth, and charges [`fuel`] for each operation on it.

mod arithmetic;
mod comparison;
mod compile;
mod datum;
mod fuel;
mod indexing;
mod json;
mod library;
mod patterns;
mod roots;
mod syntax;
mod throttle;

use std::fmt;
use std::sync::{Arc, LazyLock};

use jaq_core::{Ctx, Vars};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::Invalid;
use compile::Compiled;
pub use datum::{Datum, Members};
pub use fuel::Limit;
pub(crate) use throttle::Throttle;

/// How many expressions, and how much of their text, are remembered so that equal ones share one program.
const CACHED: usize = 50_000;
const CACHED_BYTES: usize = 4 << 20;
const MAX_MESSAGE_BYTES: usize = 4096;

#[derive(Clone)]
pub struct Expr(Arc<Compiled>);

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ExprError {
    /// An error in jq's own sense, such as adding a number to a string.
    #[error("{0}")]
    Failed(String),
    #[error("the expression gave more than one result; wrap it in [ ] for an array, or in first( )")]
    Several,
    #[error("the expression went past the limit of {0}")]
    Limit(Limit),
}

#[derive(Default)]
struct Cache {
    by_source: FxHashMap<String, Expr>,
    bytes: usize,
}

static CACHE: LazyLock<Mutex<Cache>> = LazyLock::new(Mutex::default);

impl Expr {
    /// Compiles jq, with or without `${ }` around it. `variables` are the names, without `$`, of the values that
    /// [`Expr::eval`] will be given. The function `now` exists only where there is a variable of that name.
    pub fn compile(text: &str, variables: &[&str]) -> Result<Expr, Invalid> {
        let text = unwrapped(text).unwrap_or(text).trim();
        let source = format!("{}\n{text}", variables.join(" "));
        if let Some(known) = CACHE.lock().by_source.get(&source) {
            return Ok(known.clone());
        }
        let expr = Expr(Arc::new(compile::compile(text, variables)?));
        let mut cache = CACHE.lock();
        if cache.by_source.len() >= CACHED || cache.bytes >= CACHED_BYTES {
            *cache = Cache::default();
        }
        cache.bytes += source.len();
        cache.by_source.insert(source, expr.clone());
        Ok(expr)
    }

    /// Whether the whole of `text` stands inside `${ }`.
    pub fn is_wrapped(text: &str) -> bool {
        unwrapped(text).is_some()
    }

    /// The jq, without `${ }`.
    pub fn text(&self) -> &str {
        &self.0.text
    }

    /// Its steps, if it is no more than `.a.b.c`.
    pub fn plain_path(&self) -> Option<&[String]> {
        self.0.plain_path.as_deref()
    }

    /// The names that it looks up directly in `.`, from left to right.
    pub fn roots(&self) -> &[String] {
        &self.0.roots
    }

    /// If it starts `LEFT == literal` and goes on, if at all, with `and`: the jq of that left side, and the literal.
    /// The first call parses the text again, so that only event filters pay for this.
    pub fn leading_comparison(&self) -> Option<(&str, &Datum)> {
        let comparison = self.0.comparison.get_or_init(|| compile::leading_comparison(self.text()));
        comparison.as_ref().map(|comparison| (&*comparison.left, &comparison.literal))
    }

    pub fn uses_variable(&self, name: &str) -> bool {
        self.0.variables.iter().any(|variable| variable.name == name)
    }

    /// The one result, or null if there is none. `variables` are in the order that they were named in.
    pub fn eval(&self, input: &Datum, variables: &[Datum]) -> Result<Datum, ExprError> {
        self.eval_with(input, |position| variables.get(position).cloned().unwrap_or_default())
    }

    /// As [`Expr::eval`], but asks only for the variables that the expression uses, by position.
    pub fn eval_with(&self, input: &Datum, mut variable: impl FnMut(usize) -> Datum) -> Result<Datum, ExprError> {
        if let Some(found) = self.0.plain_path.as_deref().and_then(|path| follow(input, path)) {
            return Ok(found.clone());
        }
        let values: Vec<Datum> = self.0.variables.iter().map(|used| variable(used.position)).collect();
        let given_bytes = values.iter().map(Datum::size).fold(input.size(), usize::saturating_add);
        fuel::run(given_bytes, || {
            let filter = &self.0.filter;
            let context = Ctx::<fuel::Fueled>::new(fuel::Counted(&filter.lut), Vars::new(values));
            let mut results = filter.id.run((context, input.clone())).map(|result| result.map_err(failure));
            let first = results.next().transpose()?.unwrap_or_default();
            results.next().transpose()?.map_or(Ok(first), |_| Err(ExprError::Several))
        })
    }
}

fn unwrapped(text: &str) -> Option<&str> {
    text.trim().strip_prefix("${")?.strip_suffix('}')
}

fn follow<'a>(input: &'a Datum, path: &[String]) -> Option<&'a Datum> {
    path.iter().try_fold(input, |value, key| value.get(key))
}

/// A long message is withheld and not cut, since half a secret could no longer be recognised and removed.
fn failure(exception: jaq_core::Exn<Datum>) -> ExprError {
    let raised = exception.get_err().map_or(Datum::Null, jaq_core::Error::into_val);
    ExprError::Failed(match raised.size() {
        size if size > MAX_MESSAGE_BYTES => format!("the expression raised an error of about {size} bytes"),
        _ => raised.to_text().into_owned(),
    })
}

impl PartialEq for Expr {
    fn eq(&self, other: &Expr) -> bool {
        self.text() == other.text()
    }
}

impl Eq for Expr {}

impl fmt::Debug for Expr {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "${{ {} }}", self.text())
    }
}

//! Gives each evaluation fuel, counted in steps, and ends it when that runs out or it reaches another limit.
//!
//! jaq has no way to be stopped from outside, and jq's `try` must not catch a limit, so a limit unwinds the stack.
//! That runs no panic hook and prints nothing. Outside an evaluation nothing is counted.

use std::cell::Cell;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::time::Instant;

use super::{Datum, ExprError};

#[cfg(not(panic = "unwind"))]
compile_error!("expressions are stopped at their limits by unwinding");

/// Steps that every evaluation may take. It gets one more for each byte that it is given, up to `MAX_STEPS`.
const BASE_STEPS: usize = 1_000_000;
const MAX_STEPS: usize = 4_000_000;
const BYTES_PER_STEP: usize = 32;
const NANOS_PER_STEP: u128 = 50;
/// Well under half of a 2 MB thread, which leaves room for the caller and for unwinding.
const STACK_BYTES: usize = 768 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Limit {
    Steps(usize),
    Recursion,
    Size,
    Depth,
    Digits,
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Limit::Steps(steps) => write!(f, "{steps} steps"),
            Limit::Recursion => write!(f, "{} KiB of stack for recursion", STACK_BYTES >> 10),
            Limit::Size => write!(f, "{} MiB for one value", Datum::MAX_SIZE >> 20),
            Limit::Depth => write!(f, "{} levels of nesting", Datum::MAX_DEPTH),
            Limit::Digits => write!(f, "{} digits in a number", Datum::MAX_DIGITS),
        }
    }
}

thread_local! {
    /// Zero outside an evaluation.
    static ALLOWED: Cell<usize> = const { Cell::new(0) };
    static TAKEN: Cell<usize> = const { Cell::new(0) };
    static STACK_START: Cell<usize> = const { Cell::new(0) };
    static BASE: Cell<usize> = const { Cell::new(BASE_STEPS) };
    static OVERRAN: Cell<bool> = const { Cell::new(false) };
}

fn stack_position() -> usize {
    let marker = 0u8;
    std::ptr::from_ref(std::hint::black_box(&marker)).addr()
}

pub fn run(given_bytes: usize, call: impl FnOnce() -> Result<Datum, ExprError>) -> Result<Datum, ExprError> {
    ALLOWED.set(BASE.get().saturating_add(given_bytes / 1000 * 1000).min(MAX_STEPS));
    TAKEN.set(0);
    STACK_START.set(stack_position());
    let result = catch_unwind(AssertUnwindSafe(call));
    ALLOWED.set(0);
    result.unwrap_or_else(|reason| {
        Err(match reason.downcast::<Limit>() {
            Ok(limit) => {
                OVERRAN.set(true);
                ExprError::Limit(*limit)
            }
            Err(_) => ExprError::Failed("jq cannot work on these values".into()),
        })
    })
}

/// Gives each evaluation in `call` these steps in place of the usual ones. Also returns whether any met a limit.
pub fn with_steps<T>(base_steps: Option<usize>, call: impl FnOnce() -> T) -> (T, bool) {
    struct Restore;
    impl Drop for Restore {
        fn drop(&mut self) {
            BASE.set(BASE_STEPS);
        }
    }
    let _restore = Restore;
    BASE.set(base_steps.unwrap_or(BASE_STEPS));
    OVERRAN.set(false);
    (call(), OVERRAN.get())
}

pub fn is_running() -> bool {
    ALLOWED.get() != 0
}

/// Ends the evaluation, if there is one, unless `holds`.
pub fn require(holds: bool, limit: Limit) {
    if !holds && is_running() {
        resume_unwind(Box::new(limit));
    }
}

pub fn charge(steps: usize) {
    let taken = TAKEN.get().saturating_add(steps);
    TAKEN.set(taken);
    require(taken <= ALLOWED.get(), Limit::Steps(ALLOWED.get()));
}

pub fn charge_bytes(bytes: usize) {
    charge(bytes / BYTES_PER_STEP);
}

/// Whether `steps` more would stay within the limit, were they `factor` times cheaper than feared.
pub fn require_room(steps: usize, factor: usize) {
    require(TAKEN.get().saturating_add(steps / factor) <= ALLOWED.get(), Limit::Steps(ALLOWED.get()));
}

/// Charges a call whose steps cannot be counted by the time that it took, but never more than `worst_steps`, so
/// that a thread which merely lost the processor does not fail.
pub fn timed<T>(worst_steps: usize, call: impl FnOnce() -> T) -> T {
    let start = Instant::now();
    let result = call();
    charge(usize::try_from(start.elapsed().as_nanos() / NANOS_PER_STEP).unwrap_or(usize::MAX).min(worst_steps));
    result
}

/// jaq's types for an evaluation that uses fuel.
pub struct Fueled;

impl jaq_core::DataT for Fueled {
    type V<'a> = Datum;
    type Data<'a> = Counted<'a>;
}

/// The interpreter asks for its table of terms once for each term that it runs, which is what a step is.
#[derive(Clone)]
pub struct Counted<'a>(pub &'a jaq_core::Lut<Fueled>);

impl<'a> jaq_core::data::HasLut<'a, Fueled> for Counted<'a> {
    fn lut(&self) -> &'a jaq_core::Lut<Fueled> {
        charge(1);
        require(STACK_START.get().abs_diff(stack_position()) <= STACK_BYTES, Limit::Recursion);
        self.0
    }
}

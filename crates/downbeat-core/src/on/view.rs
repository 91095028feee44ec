//! One event while it is being matched. Each form of it is parsed when first needed, once for all filters.

use std::cell::OnceCell;

use crate::Invalid;
use crate::event::Event;
use crate::event::raw::Members;
use crate::expr::{Datum, Expr};

pub(super) struct View<'a> {
    pub event: &'a Event,
    members: OnceCell<Members<'a>>,
    envelope: OnceCell<Result<Datum, String>>,
    payload: OnceCell<Result<Datum, String>>,
}

impl<'a> View<'a> {
    pub fn new(event: &'a Event) -> View<'a> {
        View { event, members: OnceCell::new(), envelope: OnceCell::new(), payload: OnceCell::new() }
    }

    /// The payload's members; none if it is not an object.
    pub fn members(&self) -> &Members<'a> {
        self.members.get_or_init(|| self.event.data().and_then(Members::of).unwrap_or_default())
    }

    /// The JSON at `path` in the payload, unless it is missing.
    pub fn field(&self, path: &[String]) -> Option<&'a str> {
        let Some((first, rest)) = path.split_first() else { return self.event.data() };
        rest.iter().try_fold(self.members().get(first)?, |json, name| Members::of(json)?.get(name))
    }

    /// The same, for an expression to run on.
    pub fn field_value(&self, path: &[String]) -> Option<Result<Datum, String>> {
        if path.is_empty() { Some(self.payload()) } else { self.field(path).map(datum) }
    }

    pub fn envelope_has(&self, name: &str) -> bool {
        match name {
            "data" => self.event.data().is_some(),
            "data_base64" => self.event.data_base64().is_some(),
            _ => self.event.attribute(name).is_some(),
        }
    }

    pub fn envelope(&self) -> Result<Datum, String> {
        self.envelope.get_or_init(|| datum(self.event.json())).clone()
    }

    pub fn payload(&self) -> Result<Datum, String> {
        self.payload.get_or_init(|| datum(self.event.data().unwrap_or("null"))).clone()
    }

    /// Runs an expression from [`compile`].
    pub fn eval(&self, expr: &Expr, input: &Datum) -> Result<Datum, String> {
        let event = if expr.uses_variable("event") { self.envelope()? } else { Datum::default() };
        let data = if expr.uses_variable("data") { self.payload()? } else { Datum::default() };
        expr.eval(input, &[event, data]).map_err(|error| error.to_string())
    }

    pub fn holds(&self, expr: &Expr, input: &Datum) -> Result<bool, String> {
        let result = self.eval(expr, input)?;
        result.as_bool().ok_or_else(|| format!("expected true or false, and the expression gave {}", result.kind()))
    }
}

/// An expression that runs on one event, before any run exists.
pub(super) fn compile(text: &str) -> Result<Expr, Invalid> {
    Expr::compile(text, &["event", "data"])
}

pub(super) fn datum(json: &str) -> Result<Datum, String> {
    Datum::parse(json).map_err(|invalid| invalid.to_string())
}

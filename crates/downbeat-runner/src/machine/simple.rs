//! Tasks that end in the turn in which they begin.

use downbeat_core::event::{Event, OWN_TYPE_PREFIX};
use downbeat_core::expr::Datum;

use super::scope::Scope;
use super::{Advance, Machine};
use crate::WorkflowError;
use crate::error::{Fallible, Standard};
use crate::limits::{EVENT_BYTES, SHOWN_BYTES};
use crate::program::Flow;
use crate::step::cut;
use crate::template::Template;

impl<'a> Machine<'a> {
    pub(super) fn switch(&mut self, cases: &[(Option<Template>, Flow)], scope: &Scope) -> Advance {
        for (when, then) in cases {
            if self.holds(when.as_ref(), scope.input, scope)? {
                return self.finish(scope.input.clone(), *then, scope);
            }
        }
        self.finish(scope.input.clone(), scope.task.then, scope)
    }

    pub(super) fn raise(&self, error: &Template, scope: &Scope) -> Fallible<WorkflowError> {
        let error = self.eval(error, scope.input, scope)?;
        let text =
            |member| error.get(member).filter(|value| !value.is_null()).map(|value| cut(&value.to_text(), SHOWN_BYTES));
        let (Some(kind), Some(status)) = (text("type"), text("status").and_then(|status| status.trim().parse().ok()))
        else {
            return Err(Standard::Expression.error("an error needs a type, and a status that is a whole number"));
        };
        let [title, detail, instance] = ["title", "detail", "instance"].map(text);
        Ok(WorkflowError { kind, status, title, detail, instance, passing: None })
    }

    /// The event is checked here, so that a bad one fails its task and is not lost on the way out.
    pub(super) fn emit(&mut self, attributes: &Template, scope: &Scope) -> Fallible<Datum> {
        let given = self.eval(attributes, scope.input, scope)?;
        let defaults = [
            ("specversion", Datum::from("1.0")),
            ("id", scope.key(&self.start.run_id).into()),
            ("source", self.program.source.as_str().into()),
            ("time", self.now.to_string().into()),
        ];
        let given = given.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null());
        let event = Datum::object(defaults.into_iter().chain(given.map(|(name, value)| (&**name, value.clone()))));
        let json = self.vault.publish(&event).to_json();
        if json.len() > EVENT_BYTES {
            return Err(
                Standard::Runtime.error(format_args!("the event goes past the limit of {} MiB", EVENT_BYTES >> 20))
            );
        }
        let checked = Event::from_json(json.as_bytes())
            .map_err(|error| Standard::Validation.error(format_args!("not a valid event: {error}")))?;
        if checked.is_own() {
            return Err(
                Standard::Validation.error(format_args!("types that start {OWN_TYPE_PREFIX:?} are Downbeat's own"))
            );
        }
        self.emits.push(json);
        self.unsaved = true;
        Ok(event)
    }
}

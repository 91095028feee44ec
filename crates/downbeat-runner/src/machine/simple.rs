//! Tasks with no tasks inside them.

use downbeat_core::Time;
use downbeat_core::event::{Event, OWN_TYPE_PREFIX};
use downbeat_core::expr::Datum;
use futures::channel::oneshot;

use super::scope::Scope;
use super::{Advance, Machine};
use crate::WorkflowError;
use crate::call::Outgoing;
use crate::error::{Fallible, Standard};
use crate::limits::{EVENT_BYTES, SHOWN_BYTES};
use crate::program::{Call, Flow};
use crate::secrets::Revealed;
use crate::step::cut;
use crate::template::{Template, bounded};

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
        Ok(WorkflowError { kind, status, title: text("title"), detail: text("detail"), instance: text("instance") })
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

    pub(super) fn call(
        &mut self,
        call: &'a Call,
        reply: &mut Option<oneshot::Receiver<Fallible<Datum>>>,
        deadline: Option<Time>,
        scope: &Scope,
    ) -> Advance {
        if let Some(receiver) = reply {
            let Some(result) = receiver.try_recv().map_err(|error| Standard::Runtime.error(error))? else {
                return Ok(None);
            };
            self.unsaved = true;
            return Ok(Some((bounded(result?)?, Flow::Continue)));
        }
        let eval = |template: Option<&Template>| {
            template.map_or_else(|| Ok(Revealed::default()), |template| self.eval_for_request(template, scope))
        };
        let operation = call.operation.as_ref();
        let (sender, receiver) = oneshot::channel();
        let outgoing = Outgoing {
            call,
            key: scope.key(&self.start.run_id),
            deadline,
            request: eval(Some(&call.request))?,
            authentication: eval(call.authentication.as_ref())?,
            document_uri: eval(operation.map(|operation| &operation.document_uri))?,
            document_authentication: eval(operation.and_then(|operation| operation.document_authentication.as_ref()))?,
            reply: Some(sender),
        };
        self.calls.push_back(outgoing);
        *reply = Some(receiver);
        Ok(None)
    }
}

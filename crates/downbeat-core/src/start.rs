//! What a target is sent for a run.

use std::fmt::Write;

use serde_json::{Map, Value, json};

use crate::Time;
use crate::definition::INJECTED;
use crate::expr::{Datum, Expr};
use crate::run::Run;
use crate::schedule::{Delay, Schedule, Timer};

/// One attempt at starting a run. An error is an expression's, and says which.
#[derive(Clone, Copy)]
pub struct Start<'a> {
    pub schedule: &'a Schedule,
    pub run: &'a Run,
    pub sent_at: Time,
}

impl Start<'_> {
    /// The workflow's input, as JSON.
    pub fn input(&self) -> Result<String, String> {
        let computed = self.schedule.policies.input.as_ref().map(|input| self.evaluate("input", input)).transpose()?;
        match (computed, &self.schedule.request) {
            (None, None) => Ok(self.own_input().to_owned()),
            (Some(input), None) => Ok(input.to_json()),
            (None, Some(_)) => Ok(self.with_injected_keys(self.own_input())),
            (Some(input), Some(_)) => {
                let members = input
                    .as_object()
                    .ok_or_else(|| format!("the input expression must give an object, not {input}"))?;
                let own = members.iter().filter(|(key, _)| !INJECTED.contains(&key.as_ref()));
                Ok(self
                    .with_injected_keys(&Datum::object(own.map(|(key, value)| (key.clone(), value.clone()))).to_json()))
            }
        }
    }

    /// The body for Conductor's start API, and the correlation id under which the workflow can be found again.
    pub fn conductor_request(&self, name: &str, version: Option<i32>) -> Result<(String, String), String> {
        let rest = self.schedule.request.as_ref().and_then(|request| request.rest.as_deref());
        let mut fields: Map<String, Value> =
            serde_json::from_str(rest.map_or("{}", |rest| rest.get())).unwrap_or_default();
        let literal =
            fields.get("correlationId").and_then(Value::as_str).filter(|id| !id.is_empty()).map(str::to_owned);
        let correlation_id = self.correlation_id()?.or(literal).unwrap_or_else(|| self.run.id.to_string());
        fields.insert("name".into(), name.into());
        if let Some(version) = version {
            fields.insert("version".into(), version.into());
        }
        fields.insert("correlationId".into(), correlation_id.clone().into());
        if fields.get("idempotencyKey").and_then(Value::as_str).is_none_or(str::is_empty) {
            fields.insert("idempotencyKey".into(), self.run.id.to_string().into());
            fields.insert("idempotencyStrategy".into(), "RETURN_EXISTING".into());
        }
        let mut input = self.input()?;
        if self.schedule.request.is_none() {
            // Conductor takes only an object, and a lost reply is traced by the injected run id.
            if self.schedule.policies.input.is_some() && !input.starts_with('{') {
                return Err(format!("the input expression must give an object, not {input}"));
            }
            input = self.with_injected_keys(if input.starts_with('{') { &input } else { "{}" });
        }
        let mut body = Value::Object(fields).to_string();
        body.pop();
        Ok((format!("{body},\"input\":{input}}}"), correlation_id))
    }

    /// What the `correlationId` expression gives, if there is one.
    pub fn correlation_id(&self) -> Result<Option<String>, String> {
        self.text("correlationId", self.schedule.policies.correlation_id.as_ref())
    }

    /// An expression over the run, as text. Null counts as nothing.
    pub fn text(&self, field: &str, expression: Option<&Expr>) -> Result<Option<String>, String> {
        let result = expression.map(|expression| self.evaluate(field, expression)).transpose()?;
        Ok(result
            .filter(|result| !result.is_null())
            .map(|result| result.as_str().map_or_else(|| result.to_json(), str::to_owned)))
    }

    /// The trigger that gave this run: for a cron, the expression, a space and the zone.
    pub fn trigger(&self) -> String {
        let timer = self.run.detail().and_then(|detail| detail.timer).unwrap_or(0);
        match (self.schedule.timers.get(timer), self.schedule.after.as_deref()) {
            (Some(Timer::Cron(cron, zone)), _) => format!("{} {zone}", cron.text()),
            (Some(Timer::Every(period)), _) => format!("every {period}"),
            (Some(Timer::At(at)), _) => format!("at {at}"),
            (None, Some(Delay::Fixed(period))) => format!("after {period}"),
            (None, _) => self.run.cause.name().to_owned(),
        }
    }

    fn own_input(&self) -> &str {
        match &self.schedule.request {
            Some(request) => request.input.as_deref().map_or("{}", |input| input.get()),
            None => self.run.events.as_deref().unwrap_or("{}"),
        }
    }

    /// Splices the keys into the text of an object, which keeps big inputs cheap and their numbers exact.
    fn with_injected_keys(&self, object: &str) -> String {
        let members =
            object.trim().strip_prefix('{').and_then(|rest| rest.strip_suffix('}')).unwrap_or_default().trim();
        let events = self.run.events.as_deref();
        let mut input = String::with_capacity(members.len() + events.map_or(0, str::len) + 256);
        let [name, scheduled, executed, id, cron, events_key] = INJECTED;
        let _ = write!(
            input,
            r#"{{{members}{}"{name}":{},"{scheduled}":{},"{executed}":{},"{id}":"{}","{cron}":{}"#,
            if members.is_empty() { "" } else { "," },
            Value::from(&*self.schedule.name),
            self.run.scheduled_at.millis(),
            self.sent_at.millis(),
            self.run.id,
            Value::from(self.trigger()),
        );
        if let Some(events) = events {
            let _ = write!(input, r#","{events_key}":{events}"#);
        }
        input.push('}');
        input
    }

    fn evaluate(&self, field: &str, expression: &Expr) -> Result<Datum, String> {
        let (run, zone) = (self.run, self.schedule.zone_of(self.run));
        let mut context = json!({
            "id": run.id, "schedule": self.schedule.name, "cause": run.cause,
            "slot": run.scheduled_at, "localSlot": zone.show(run.scheduled_at), "zone": zone.name(),
            "previousSlot": run.previous_slot,
        })
        .to_string();
        context.pop();
        let _ =
            write!(context, r#","events":{},"input":{}}}"#, run.events.as_deref().unwrap_or("[]"), self.own_input());
        let context = Datum::parse(&context).map_err(|invalid| invalid.to_string())?;
        expression.eval(&context, &[]).map_err(|error| format!("the {field} expression failed: {error}"))
    }
}

//! Schedules in Conductor's shape: defaults are filled in, and what is unset is left out.

use downbeat_core::Time;
use downbeat_core::definition::{ConductorForm, RequestForm};
use downbeat_core::schedule::{Schedule, Timer};
use downbeat_engine::StoredSchedule;
use serde_json::{Map, Value, json};

/// `now` keeps a slot that is being recorded, or was missed, from showing as the next.
pub fn schedule(stored: StoredSchedule, now: Time) -> ConductorForm {
    let (schedule, mut state) = (&stored.current.revision.schedule, stored.current.state);
    let mut form = form_of(&stored.json, schedule);
    let fields = &mut form.fields;
    fill(
        fields,
        [("runCatchupScheduleInstances", json!(false)), ("zoneId", json!("UTC")), ("cronSchedules", json!([]))],
    );
    for cron in fields["cronSchedules"].as_array_mut().into_iter().flatten().filter_map(Value::as_object_mut) {
        fill(cron, [("zoneId", json!("UTC"))]);
    }
    state.cursor = state.cursor.max(now);
    let tags = (!stored.tags.is_empty()).then(|| json!(stored.tags));
    let set_here = [
        ("paused", Some(state.paused.into())),
        ("nextRunTime", state.next_slot(schedule).map(|slot| slot.millis().into())),
        ("pausedReason", state.details.paused_reason.map(Value::from)),
        ("createTime", Some(stored.created_at.millis().into())),
        ("updatedTime", Some(stored.updated_at.millis().into())),
        ("createdBy", Some("".into())),
        ("updatedBy", Some("".into())),
        ("tags", tags),
    ];
    fields.extend(set_here.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?))));
    form.request = Some(request(form.request.take(), schedule));
    form.block = form.block.take().filter(|block| block.as_object().is_none_or(|block| !block.is_empty()));
    form
}

/// Conductor's command line needs a request on every schedule, so one that has none gets a stand-in.
pub fn request(own: Option<RequestForm>, schedule: &Schedule) -> RequestForm {
    let mut request = own.unwrap_or_else(|| RequestForm::naming(schedule.workflow_or_name()));
    let input = request.input.is_none().then(|| ("input", json!({})));
    fill(&mut request.fields, input.into_iter().chain([("taskToDomain", json!({})), ("priority", json!(0))]));
    request
}

/// A document shows its name and its cron.
fn form_of(json: &str, schedule: &Schedule) -> ConductorForm {
    ConductorForm::without_mistaken_keys(json).unwrap_or_else(|_| {
        let mut form = ConductorForm::default();
        fill(&mut form.fields, [("name", json!(schedule.name)), ("description", json!(schedule.describe_trigger()))]);
        if let Some(Timer::Cron(cron, zone)) = schedule.timers.iter().find(|timer| matches!(timer, Timer::Cron(..))) {
            fill(&mut form.fields, [("cronExpression", json!(cron.text())), ("zoneId", json!(zone.name()))]);
        }
        form
    })
}

fn fill(fields: &mut Map<String, Value>, defaults: impl IntoIterator<Item = (&'static str, Value)>) {
    for (key, value) in defaults {
        fields.entry(key).or_insert(value);
    }
}

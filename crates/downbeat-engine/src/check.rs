//! What is checked before a save, beyond what parsing checks.

use downbeat_core::Invalid;
use downbeat_core::definition::{Definition, Dialect, Parsed, dialect_of};
use downbeat_core::schedule::Schedule;
use downbeat_core::target::{HeaderValue, Target};
use downbeat_store::StoreError;
use rustc_hash::FxHashSet;
use serde_json::Value;
use url::Url;

use crate::targets::{Destination, Targets, compile};

const MOST_ERRORS: usize = 100;

/// Refuses documents that the built-in runner is the target of, and could not run. Needs no server.
pub fn check_documents(parsed: &Parsed) -> Result<(), Vec<Invalid>> {
    let runs_itself =
        parsed.definitions.iter().filter(|definition| definition.schedule.target == Target::Workflow(None));
    let errors = runs_itself.flat_map(|definition| {
        let errors = compile(&definition.json).err().unwrap_or_default();
        errors.into_iter().map(|error| definition.locate(error))
    });
    let errors: Vec<Invalid> = errors.take(MOST_ERRORS).collect();
    if errors.is_empty() { Ok(()) } else { Err(errors) }
}

/// For each schedule, why this node would fail its runs. Settings and documents come and go, so it is only a warning.
/// `arriving` is what is saved with them.
pub async fn unmet_needs(
    targets: &Targets,
    schedules: &[&Schedule],
    arriving: &[Definition],
) -> Result<Vec<Option<Invalid>>, StoreError> {
    let arriving = arriving.iter().filter(|definition| definition.dialect == Dialect::Document);
    let arriving: FxHashSet<&str> = arriving.map(|definition| &*definition.schedule.name).collect();
    let wanted = schedules.iter().filter_map(|schedule| match targets.destination(schedule) {
        Destination::Workflow(name) if !arriving.contains(name) => Some(name.to_owned()),
        _ => None,
    });
    let missing = unregistered(targets, wanted.collect()).await?;
    Ok(schedules.iter().map(|schedule| unmet_need(targets, schedule, &missing)).collect())
}

/// Those of `names` that no stored document has.
async fn unregistered(targets: &Targets, mut names: FxHashSet<String>) -> Result<FxHashSet<String>, StoreError> {
    if names.is_empty() {
        return Ok(names);
    }
    let reading = targets.node.read(move |reader| {
        for stored in reader.schedules_named(&Vec::from_iter(&names))? {
            if dialect_of(&stored.json) == Some(Dialect::Document) {
                names.remove(&*stored.current.revision.schedule.name);
            }
        }
        Ok(names)
    });
    reading.await
}

fn unmet_need(targets: &Targets, schedule: &Schedule, missing: &FxHashSet<String>) -> Option<Invalid> {
    let settings = &targets.node.settings;
    let cause = match targets.destination(schedule) {
        Destination::Workflow(name) if missing.contains(name) => match schedule.target {
            Target::Requested => {
                format!("there is no Conductor and no document named {name:?}: set --conductor-url, or apply one")
            }
            _ => format!("there is no document named {name:?}: apply it"),
        },
        Destination::Kafka(_) if settings.kafka.is_none() => "there is no Kafka: set --kafka-brokers".to_owned(),
        Destination::Conductor(..) if settings.conductor.is_none() => {
            "there is no Conductor: set --conductor-url".to_owned()
        }
        Destination::Http(target) => {
            let url = Url::parse(&target.url).ok()?;
            let unusable_secret = target.headers.iter().find_map(|(_, value)| match value {
                HeaderValue::Secret { name, .. } => targets.secret_for(name, &url).err(),
                HeaderValue::Text(_) => None,
            });
            targets.outbound.check(&url).err().map(|forbidden| forbidden.to_string()).or(unusable_secret)?
        }
        _ => return None,
    };
    Some(will_fail(schedule, &cause))
}

/// The same warning, for a secret that a document lists.
pub fn missing_secret(targets: &Targets, definition: &Definition) -> Option<Invalid> {
    let may_list_one = definition.schedule.target == Target::Workflow(None) && definition.json.contains("\"secrets\"");
    let document: Value = may_list_one.then(|| serde_json::from_str(&definition.json).ok())??;
    let mut names = document["use"]["secrets"].as_array()?.iter().filter_map(Value::as_str);
    let missing = names.find(|name| !targets.node.settings.secrets.contains_key(*name))?;
    Some(will_fail(&definition.schedule, &format!("the configuration has no secret named {missing:?}")))
}

fn will_fail(schedule: &Schedule, cause: &str) -> Invalid {
    Invalid::new(format!("its runs will fail, because {cause}")).about(&*schedule.name)
}

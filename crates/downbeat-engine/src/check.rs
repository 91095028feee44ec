//! What is checked before a save, beyond what parsing checks.

use downbeat_core::Invalid;
use downbeat_core::definition::{Definition, Parsed};
use downbeat_core::target::{HeaderValue, Target};
use downbeat_runner::Program;
use serde_json::Value;
use url::Url;

use crate::targets::{Destination, Targets};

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

pub fn compile(json: &str) -> Result<Program, Vec<Invalid>> {
    Program::compile(&serde_json::from_str(json).map_err(|error| vec![Invalid::new(error.to_string())])?)
}

/// Why this node, as it is set up, would fail the definition's runs. Settings change, so it is only a warning.
pub fn unmet_need(targets: &Targets, definition: &Definition) -> Option<Invalid> {
    let settings = &targets.node.settings;
    let cause = match targets.destination(&definition.schedule) {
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
        Destination::Workflow(_) if definition.schedule.target == Target::Workflow(None) => {
            let has_secrets = definition.json.contains("\"secrets\"");
            let document: Value = has_secrets.then(|| serde_json::from_str(&definition.json).ok())??;
            let mut names = document["use"]["secrets"].as_array()?.iter().filter_map(Value::as_str);
            format!(
                "the configuration has no secret named {:?}",
                names.find(|name| !settings.secrets.contains_key(*name))?
            )
        }
        _ => return None,
    };
    Some(Invalid::new(format!("its runs will fail, because {cause}")).about(&*definition.schedule.name))
}

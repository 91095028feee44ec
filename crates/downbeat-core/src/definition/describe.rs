//! A schedule in one line each for when and where.

use crate::schedule::{Delay, Schedule, Timer};
use crate::target::Target;

impl Schedule {
    /// Such as `at 09:00 on Monday to Friday (Europe/Berlin)`. Several triggers are joined by semicolons.
    pub fn describe_trigger(&self) -> String {
        let timers = self.timers.iter().map(|timer| match timer {
            Timer::Cron(cron, zone) => format!("{} ({zone})", cron.describe()),
            Timer::Every(period) => match period.describe() {
                one_unit if one_unit.starts_with("1 ") && !one_unit.contains(" and ") => {
                    format!("every {}", &one_unit[2..])
                }
                length => format!("every {length}"),
            },
            Timer::At(at) => format!("once, at {at}"),
        });
        let after = self.after.as_deref().map(|delay| match delay {
            Delay::Fixed(period) => format!("{} after each run ends", period.describe()),
            Delay::Computed(expression) => format!("${{ {} }} after each run ends", expression.text().trim()),
        });
        let triggers: Vec<String> =
            timers.chain(after).chain(self.on.as_ref().map(|on| format!("on {}", on.describe()))).collect();
        if triggers.is_empty() { "only on request".into() } else { triggers.join("; ") }
    }

    /// Such as `POST https://example.com/hook`. A URL's query is left out, as it may hold a key.
    pub fn describe_target(&self) -> String {
        let versioned = |name: &str, version: Option<i32>| match version {
            Some(version) => format!("{name}, version {version}"),
            None => name.to_owned(),
        };
        match (&self.target, &self.request) {
            (Target::Http(http), _) => format!("POST {}", http.url.split(['?', '#']).next().unwrap_or_default()),
            (Target::Kafka(kafka), _) => format!("Kafka topic {}", kafka.topic),
            (Target::Conductor { name, version }, _) => format!("Conductor workflow {}", versioned(name, *version)),
            (Target::Workflow(Some(name)), _) => format!("workflow {name}"),
            (Target::Requested, Some(request)) => format!("workflow {}", versioned(&request.name, request.version)),
            (Target::Workflow(None) | Target::Requested, _) => "its own tasks".into(),
        }
    }
}

//! A schedule in one line each for when, where and by what rules.

use crate::Time;
use crate::cron::DstMark;
use crate::schedule::{Catchup, Delay, Overlap, Schedule, Timer};
use crate::target::Target;
use crate::zone::Zone;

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

    /// The rules that decide whether a slot runs.
    pub fn describe_policies(&self) -> String {
        let policies = &self.policies;
        let catchup = match policies.catchup {
            _ if policies.one_off_runs_late && matches!(*self.timers, [Timer::At(_)]) => "runs however late",
            Catchup::None => "does not catch up after downtime",
            Catchup::Latest => "runs the latest slot after downtime",
            Catchup::All => "runs every slot after downtime",
        };
        let overlap = match policies.overlap {
            Overlap::Allow => "runs may overlap",
            Overlap::Skip => "skips a run while another is under way",
            Overlap::BufferOne => "queues one run while another is under way",
            Overlap::BufferAll => "queues runs while another is under way",
            Overlap::Replace => "a new run cancels the one under way",
        };
        let rules = [
            (!self.timers.is_empty()).then(|| catchup.to_owned()),
            Some(overlap.to_owned()),
            (!policies.exclude.is_empty()).then(|| format!("excludes {}", policies.exclude.join(", "))),
            policies.pause_after_failures.map(|failures| format!("pauses at failure {failures} in a row")),
        ];
        rules.into_iter().flatten().collect::<Vec<_>>().join("; ")
    }

    /// The zone in which a previewed slot is meant, and how a change of its clocks touched the slot.
    pub fn clock_of(&self, slot: Time) -> (&Zone, Option<DstMark>) {
        let (before, dst) = (slot.just_before(), self.policies.dst);
        let of_timer = self.timers.iter().find_map(|timer| match timer {
            Timer::Cron(cron, zone) if cron.next(before, zone, dst) == Some(slot) => {
                Some((zone, cron.mark(slot, zone, dst)))
            }
            Timer::Cron(cron, zone) => cron.next_skipped(before, slot, zone, dst).map(|_| (zone, None)),
            _ => None,
        });
        of_timer.unwrap_or((&self.policies.zone, None))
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

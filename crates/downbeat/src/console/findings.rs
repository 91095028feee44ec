//! "Why did this not run?", answered in a few sentences at the top of a page.

use downbeat_core::Time;
use downbeat_core::run::RunState;
use downbeat_engine::{Cluster, NodeStatus};

use super::words::{counted, sentence};
use crate::api::views::RunView;

/// The gravest comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tone {
    Bad,
    Warn,
    Busy,
    Good,
    Calm,
}

pub struct Finding {
    pub tone: Tone,
    pub headline: String,
    /// A time, with the words that lead up to it.
    pub time: Option<(&'static str, Time)>,
    pub detail: String,
    /// Label and path.
    pub link: Option<(&'static str, String)>,
}

impl Tone {
    /// Its class in the style sheet.
    pub fn name(self) -> &'static str {
        ["bad", "warn", "busy", "good", "calm"][self as usize]
    }

    pub fn says(self, headline: impl Into<String>) -> Finding {
        Finding { tone: self, headline: headline.into(), time: None, detail: String::new(), link: None }
    }
}

impl Finding {
    pub fn because(self, detail: impl Into<String>) -> Finding {
        Finding { detail: detail.into(), ..self }
    }

    pub fn at(self, words: &'static str, time: impl Into<Option<Time>>) -> Finding {
        Finding { time: time.into().map(|time| (words, time)), ..self }
    }

    pub fn see(self, label: &'static str, path: impl Into<String>) -> Finding {
        Finding { link: Some((label, path.into())), ..self }
    }

    pub fn see_run(self, run: &RunView) -> Finding {
        self.see("See the run", format!("/runs/{}", run.id))
    }
}

pub fn of_hold(status: &NodeStatus) -> Option<Finding> {
    let detail = "No run starts on any node until the hold is released. The time counts as downtime.";
    status.on_hold.then(|| Tone::Bad.says("Every start is on hold").because(detail))
}

/// What stops or slows many schedules at once.
pub fn of_system(status: &NodeStatus, cluster: &Cluster, with_kafka: bool) -> Vec<Finding> {
    let mut findings = Vec::from_iter(of_hold(status));
    if !cluster.unowned.is_empty() {
        let headline = format!("No node holds {}", counted(cluster.unowned.len(), "shard"));
        findings.push(Tone::Bad.says(headline).because("Their schedules start nothing until a node takes them."));
    }
    if !status.ready {
        findings
            .push(Tone::Warn.says("This node is not ready").because("It is loading its schedules, or shutting down."));
    }
    if status.open_breakers > 0 {
        let headline = format!("This node is backing off from {}", counted(status.open_breakers, "target"));
        let finding = Tone::Warn.says(headline).because("Starts kept failing there. Runs wait on disk meanwhile.");
        findings.push(finding.see("See pending runs", "/runs?state=pending"));
    }
    if status.conductor_finds_nothing {
        let detail = "A start whose reply is lost will start its workflow twice. Check Conductor's indexing.";
        findings.push(Tone::Warn.says("Conductor's search finds no started workflow").because(detail));
    }
    let problems = status.kafka.iter().filter(|_| with_kafka).flat_map(|kafka| &kafka.problems);
    findings.extend(problems.map(|problem| Tone::Bad.says("Kafka cannot be read").because(sentence(problem))));
    findings
}

/// The state of a run. `subject` is its name in the headline.
pub fn of_run(subject: &str, run: &RunView, now: Time) -> Finding {
    let says = |tone: Tone, what: &str| tone.says(format!("{subject} {what}"));
    let finding = match (run.state, run.next_attempt_at) {
        (RunState::Pending, None) => {
            return says(Tone::Warn, "waits for its turn")
                .because("Under the overlap policy, earlier runs must end first.");
        }
        (RunState::Pending, Some(due)) if run.attempts > 0 => {
            let what = format!("has not started after {}", counted(run.attempts, "attempt"));
            says(Tone::Bad, &what).at(if due > now { "next attempt" } else { "next attempt was due" }, due)
        }
        (RunState::Pending, Some(due)) if due + downbeat_engine::OVERDUE_AFTER < now => {
            let detail = "The target is slow to answer, or the run is held back while the target is busy or failing.";
            return says(Tone::Warn, "waits for its target").at("due", due).because(detail);
        }
        (RunState::Pending, due) => says(Tone::Busy, "is starting").at("due", due),
        (RunState::Running, _) => says(Tone::Busy, "has started and not yet ended").at("started", run.started_at),
        (RunState::Succeeded, _) => says(Tone::Good, "succeeded").at("", run.ended_at),
        (RunState::Failed, _) => says(Tone::Bad, "failed").at("", run.ended_at),
        (RunState::Cancelled, _) => says(Tone::Calm, "was cancelled").at("", run.ended_at),
        (RunState::Skipped, _) => says(Tone::Warn, "was skipped").at("", run.ended_at),
        (RunState::Missed, _) => says(Tone::Warn, "was missed").at("", run.scheduled_at),
    };
    finding.because(sentence(run.reason.as_deref().unwrap_or_default()))
}

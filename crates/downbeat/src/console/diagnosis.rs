//! The findings on one schedule: its state now, and what became of one of its slots.

use std::ops::RangeInclusive;

use downbeat_core::Time;
use downbeat_core::run::RunState;
use downbeat_engine::{AuditEntry, CurrentSchedule, SlotRecords, StoredSchedule};

use super::findings::{Finding, Tone, of_run};
use super::words::{counted, sentence};
use crate::api::views::{RunView, ScheduleStatus, ScheduleView};

/// `runs` and `changes` are the latest, newest first.
pub fn of_schedule(
    current: &CurrentSchedule,
    view: &ScheduleView,
    runs: &[RunView],
    changes: &[AuditEntry],
    now: Time,
) -> Vec<Finding> {
    let mut findings = Vec::from_iter(obstacle(current, view, changes, now));
    // For a failing schedule, show the latest run that was tried, since later ones are only queued.
    let is_untried = |run: &&RunView| run.state == RunState::Pending && run.attempts == 0;
    let telling = runs.iter().find(|run| !is_untried(run)).filter(|_| view.failing).or(runs.first());
    if let Some(run) = telling {
        let subject = if run.id == runs[0].id { "The last run" } else { "An earlier run" };
        findings.push(of_run(subject, run, now).see_run(run));
    }
    if let ([_, ..], queued @ 1..) = (&*current.state.details.running, current.state.details.queued) {
        let finding = Tone::Warn.says(format!("{} in the queue", counted(queued, "run")));
        let ahead = format!("/runs/{}", current.state.details.running[0]);
        findings.push(finding.because("Runs take turns, and one has not ended.").see("See that run", ahead));
    }
    if view.kept_starts > 0 {
        let detail = if view.paused { "They go in order when it is resumed." } else { "They are going in order." };
        findings
            .push(Tone::Warn.says(format!("{} kept from a pause", counted(view.kept_starts, "start"))).because(detail));
    }
    if findings.is_empty() {
        findings.push(Tone::Calm.says("It has not run yet").at("the first slot is", view.next_run_at));
    }
    findings
}

/// What keeps new runs from being recorded.
fn obstacle(current: &CurrentSchedule, view: &ScheduleView, changes: &[AuditEntry], now: Time) -> Option<Finding> {
    let schedule = &current.revision.schedule;
    if view.paused {
        let pause = last_switch(changes, now).filter(|change| change.action == "pause");
        let headline = pause.map_or("Paused".into(), |pause| format!("Paused by {}", pause.actor));
        let reason = sentence(view.paused_reason.as_deref().unwrap_or("No reason was given."));
        Some(Tone::Warn.says(headline).at("", pause.map(|pause| pause.at)).because(reason))
    } else if let Some(slot) = current.overdue_slot(now) {
        let detail = "No node has recorded the slot. Its shard may have no node, or that node may be stuck.";
        Some(Tone::Bad.says("Overdue").at("due", slot).because(detail).see("See the nodes", "/nodes"))
    } else if let Some(start) = schedule.start.filter(|&start| start > now) {
        Some(Tone::Calm.says("Its start time has not come").at("it starts", start))
    } else if let Some(end) = schedule.end.filter(|&end| end < now) {
        Some(Tone::Warn.says("Its end time has passed").at("it ended", end))
    } else {
        match view.state {
            ScheduleStatus::Finished => Some(Tone::Calm.says("It has no slots left")),
            ScheduleStatus::Manual => Some(Tone::Calm.says("It has no trigger, and runs only on request")),
            ScheduleStatus::Active | ScheduleStatus::Paused => None,
        }
    }
}

fn last_switch(changes: &[AuditEntry], until: Time) -> Option<&AuditEntry> {
    changes.iter().find(|change| change.at <= until && matches!(&*change.action, "pause" | "resume"))
}

/// What became of the slots in one minute.
pub fn of_minute(
    stored: &StoredSchedule,
    minute: RangeInclusive<Time>,
    records: &SlotRecords,
    changes: &[AuditEntry],
    now: Time,
) -> Vec<Finding> {
    let CurrentSchedule { revision, state } = &stored.current;
    let (timetable, (from, to)) = (state.timetable(&revision.schedule), minute.into_inner());
    let slot = timetable.first(from.just_before(), to).map(|slot| slot.at);
    // A range of missed slots also spans the minutes between them.
    let runs = records.runs.iter().map(RunView::from).filter(|run| slot.is_some() || run.missed.is_none());
    let findings: Vec<_> = runs.map(|run| of_run("The run for that time", &run, now).see_run(&run)).collect();
    if !findings.is_empty() {
        return findings;
    }
    let changed = "The definition was saved after that time, and may have had other slots then.";
    vec![match slot {
        _ if to < stored.created_at => {
            Tone::Calm.says("The schedule did not exist yet").at("it was created", stored.created_at)
        }
        None => {
            let next = timetable.next(to).map(|slot| slot.at);
            let finding = Tone::Calm.says("The schedule has no slot in that minute").at("the next after it is", next);
            finding.because(if to < stored.updated_at { changed } else { "" })
        }
        Some(slot) if slot > now => Tone::Calm.says("That slot is still to come").at("", slot),
        Some(_) if records.pruned => Tone::Calm.says("The runs of that time have been pruned from history"),
        Some(slot) if slot > state.cursor && !state.paused => Tone::Bad.says("No node has recorded that slot yet"),
        Some(slot) => match last_switch(changes, slot).filter(|change| change.action == "pause") {
            None if slot < stored.updated_at => {
                Tone::Warn.says("It was paused, or that was not yet a slot").because(changed)
            }
            None => Tone::Warn.says("The schedule was paused at that time"),
            Some(pause) => {
                let finding = Tone::Warn.says(format!("The schedule was paused at that time, by {}", pause.actor));
                finding.because(sentence(pause.note.as_deref().unwrap_or_default()))
            }
        },
    }]
}

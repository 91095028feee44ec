//! What to do with one schedule, from how it stands on the two servers.

use anyhow::{Result, bail};
use downbeat_core::Time;
use downbeat_core::schedule::Timer;

use super::report::{Entry, Outcome};
use super::source::Record;

/// The pause reasons that the import gives here.
const AWAITS_CUT_OVER: &str = "imported from Conductor, and waiting for the cut-over";
const PAUSED_THERE: &str = "imported from Conductor, where it was paused";
const NEVER_RAN_THERE: &str = "imported from Conductor, where its five-field cron never fired";
/// The one that it gives there. A pause overwrites the time of the last save, so that is kept in it.
const MOVED: &str = "moved to Downbeat; last saved ";

pub enum Step {
    Nothing,
    /// Save it here, paused for `reason`.
    Copy {
        reason: String,
        may_cut_over: bool,
    },
}

pub fn moved_reason(saved_at: Time) -> String {
    format!("{MOVED}{saved_at}")
}

/// When it was last saved, if it is a cut-over that has paused it on Conductor.
pub fn saved_before_move(there: &Record) -> Option<Time> {
    there.form.paused_reason.as_ref().filter(|_| there.form.is_paused())?.strip_prefix(MOVED)?.parse().ok()
}

pub fn decide(there: &Record, here: Option<&Record>, entry: &mut Entry) -> Result<Step> {
    let reason_here = here.filter(|here| here.form.is_paused()).and_then(|here| here.form.paused_reason.as_deref());
    let copy = |reason: &str, may_cut_over| Ok(Step::Copy { reason: reason.to_owned(), may_cut_over });
    if saved_before_move(there).is_some() {
        if reason_here == Some(AWAITS_CUT_OVER) {
            entry.notes.push("an earlier cut-over was interrupted, and left it paused on both servers".into());
            return copy(AWAITS_CUT_OVER, true);
        }
        entry.outcome = Outcome::AlreadyMoved;
        entry
            .notes
            .extend(here.is_none().then(|| "it has since been deleted here, or went to another Downbeat".into()));
        return Ok(Step::Nothing);
    }
    if let Some(here) = here {
        let is_same = there.form.clone().saved_over(&here.form).differs_only_in_pause(&here.form);
        let is_import =
            reason_here.is_some_and(|reason| [AWAITS_CUT_OVER, PAUSED_THERE, NEVER_RAN_THERE].contains(&reason));
        match (here.form.is_paused(), there.form.is_paused()) {
            (false, false) => {
                bail!("a schedule of this name is already running here as well; pause or delete one of the two")
            }
            (false, true) => {
                entry.outcome = Outcome::AlreadyMoved;
                entry.notes.push("it is paused on Conductor and running here".into());
                return Ok(Step::Nothing);
            }
            _ if is_same
                || is_import
                || (reason_here.is_some() && reason_here == there.form.paused_reason.as_deref()) => {}
            _ => bail!("a different schedule of this name is already here; delete that one, or rename either"),
        }
    }
    let has_five_fields =
        |timer: &Timer| matches!(timer, Timer::Cron(cron, _) if cron.text().split_whitespace().count() == 5);
    let timers = there.form.definition()?.schedule.timers;
    if there.form.is_paused() {
        entry.outcome = Outcome::StaysPaused;
        entry.notes.push("it is paused on Conductor".into());
        return copy(
            there.form.paused_reason.as_deref().filter(|reason| !reason.is_empty()).unwrap_or(PAUSED_THERE),
            false,
        );
    }
    if timers.iter().all(has_five_fields) {
        entry.outcome = Outcome::StaysPaused;
        entry
            .notes
            .push("Conductor never fires a five-field cron, and Downbeat does; resume it if it should run".into());
        return copy(NEVER_RAN_THERE, false);
    }
    if timers.iter().any(has_five_fields) {
        entry.notes.push("one of its crons has five fields, which Conductor never fires and Downbeat does".into());
    }
    copy(AWAITS_CUT_OVER, true)
}

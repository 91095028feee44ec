//! Numbers, lengths of time and JSON as people read them.

use std::time::Duration;

use downbeat_core::Time;
use downbeat_core::on::Awaiting;

use crate::api::views::RunView;
use crate::layout;
use crate::terminal::words;

/// `1,234,567`.
pub fn number(count: impl ToString) -> String {
    let digits = count.to_string();
    let groups: Vec<_> = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy).collect();
    groups.join(",")
}

/// `1 run`, `2,000 runs`.
pub fn counted(count: impl ToString, unit: &str) -> String {
    words::counted(number(count), unit)
}

/// In one unit, to about two digits: `40 ms`, `1.5 s`, `12 min`.
pub fn length(duration: Duration) -> String {
    let seconds = duration.as_secs_f64();
    let (amount, unit) = match duration.as_secs() {
        0 => return format!("{} ms", duration.as_millis()),
        1..60 => (seconds, "s"),
        60..3600 => (seconds / 60.0, "min"),
        3600..172_800 => (seconds / 3600.0, "h"),
        _ => (seconds / 86_400.0, "days"),
    };
    format!("{} {unit}", if amount < 10.0 { (amount * 10.0).round() / 10.0 } else { amount.round() })
}

/// `5 min ago`, `in 2.5 h`.
pub fn relative(time: Time, now: Time) -> String {
    let seconds = time.since(now).max(now.since(time)).as_secs();
    let rounded = Duration::from_secs(if seconds < 60 { seconds } else { (seconds + 30) / 60 * 60 });
    match seconds {
        0 => "now".into(),
        _ if time > now => format!("in {}", length(rounded)),
        _ => format!("{} ago", length(rounded)),
    }
}

/// From its slot to its start.
pub fn delay(run: &RunView) -> String {
    run.started_at.map(|started| length(started.since(run.scheduled_at))).unwrap_or_default()
}

pub fn took(run: &RunView) -> String {
    run.started_at.zip(run.ended_at).map(|(started, ended)| length(ended.since(started))).unwrap_or_default()
}

pub fn awaited(awaiting: &Awaiting) -> String {
    if awaiting.waits_for.is_empty() {
        "the end of its debounce or batch".into()
    } else {
        awaiting.waits_for.join(", ")
    }
}

pub fn sentence(text: impl ToString) -> String {
    let text = text.to_string();
    let mut letters = text.chars();
    letters.next().into_iter().flat_map(char::to_uppercase).chain(letters).collect()
}

/// JSON is indented, unless it is so long that only its start is shown.
pub fn indented(json: &str) -> String {
    const LONGEST: usize = 100_000;
    if json.len() > LONGEST {
        return format!("{}\u{2026} ({})", &json[..json.floor_char_boundary(LONGEST)], counted(json.len(), "byte"));
    }
    layout::indented(json)
}

/// A definition that came as one line of JSON is indented; any other is as it was written.
pub fn readable_source(source: &str) -> String {
    if source.trim().contains('\n') { source.to_owned() } else { layout::indented(source) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lengths_have_one_unit() {
        let shown = [0, 40, 1500, 12_400, 90_000, 7_200_000, 259_200_000].map(|ms| length(Duration::from_millis(ms)));
        assert_eq!(shown, ["0 ms", "40 ms", "1.5 s", "12 s", "1.5 min", "2 h", "3 days"]);
        assert_eq!([counted(1, "run"), counted(1_234_567, "run")], ["1 run", "1,234,567 runs"]);
    }
}

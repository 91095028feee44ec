//! Counts, lengths of time and instants, as a person would say them.

use std::time::Duration;

use downbeat_core::Time;

/// `1 run`, `2 runs`.
pub fn counted(count: impl ToString, noun: &str) -> String {
    let count = count.to_string();
    format!("{count} {noun}{}", if count == "1" { "" } else { "s" })
}

/// The two largest units, such as `3m 20s`.
pub fn length(duration: Duration) -> String {
    let seconds = duration.as_secs();
    let units = [(seconds / 86_400, "d"), (seconds / 3600 % 24, "h"), (seconds / 60 % 60, "m"), (seconds % 60, "s")];
    let largest = units.into_iter().skip_while(|(count, _)| *count == 0).take(2).filter(|(count, _)| *count > 0);
    let parts: Vec<String> = largest.map(|(count, unit)| format!("{count}{unit}")).collect();
    if parts.is_empty() { format!("{}ms", duration.as_millis()) } else { parts.join(" ") }
}

/// `in 5m`, `2h 3m ago` or `now`.
pub fn relative(time: Time, now: Time) -> String {
    match (time.since(now), now.since(time)) {
        (ahead, _) if ahead.as_secs() > 0 => format!("in {}", length(ahead)),
        (_, behind) if behind.as_secs() > 0 => format!("{} ago", length(behind)),
        _ => "now".into(),
    }
}

/// To the second, for a column.
pub fn instant(time: Time) -> String {
    Time::from_millis(time.millis() - time.millis().rem_euclid(1000)).to_string()
}

/// `2027-01-31T09:00:00Z (in 5m)`.
pub fn instant_and_relative(time: Time, now: Time) -> String {
    format!("{} ({})", instant(time), relative(time, now))
}

/// The start of a long text, for a cell.
pub fn shortened(text: &str, characters: usize) -> String {
    match text.char_indices().nth(characters) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.to_owned(),
    }
}

/// For a command that is offered to be pasted into a shell.
pub fn shell_word(text: &str) -> String {
    let is_plain = !text.is_empty() && text.chars().all(|c| c.is_alphanumeric() || "-_.:/@+".contains(c));
    if is_plain { text.to_owned() } else { format!("'{}'", text.replace('\'', r"'\''")) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_length_keeps_its_two_largest_units() {
        let lengths = [12, 1000, 200_000, 3_605_000, 93_784_000].map(|millis| length(Duration::from_millis(millis)));
        assert_eq!(lengths, ["12ms", "1s", "3m 20s", "1h", "1d 2h"]);
    }
}

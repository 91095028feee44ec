//! What the commands print. Results go to standard output and all else to standard error.
//!
//! Text can reach either only as a [`Line`] or as JSON, and both make it inert, so no caller has to remember to.

mod line;
mod progress;
mod table;
pub mod words;

use std::io::{self, IsTerminal, Write};

use anstyle::{AnsiColor, Style};
pub use line::Line;
pub use progress::{progress_bar, spinner};
use serde::Serialize;
pub use table::Table;

pub const GOOD: Style = AnsiColor::Green.on_default();
pub const BAD: Style = AnsiColor::Red.on_default().bold();
pub const NOTABLE: Style = AnsiColor::Yellow.on_default();
pub const STRONG: Style = Style::new().bold();
pub const FAINT: Style = Style::new().dimmed();

/// What a shell reports for a program that `SIGPIPE` ended.
const CLOSED_PIPE: i32 = 141;

pub fn print(line: impl Into<Line>) {
    write_out(&format!("{}\n", line.into()));
}

/// An empty line before each part of a report but the first.
pub fn separate(index: usize) {
    if index > 0 {
        print("");
    }
}

pub fn print_json(value: &impl Serialize) {
    write_json(serde_json::to_string_pretty(value));
}

/// For a stream of values, one on each line.
pub fn print_json_line(value: &impl Serialize) {
    write_json(serde_json::to_string(value));
}

/// A source file: on a terminal as inert lines, and otherwise byte for byte, so that it can be applied again.
pub fn print_verbatim(text: &str) {
    if io::stdout().is_terminal() {
        text.lines().for_each(|line| print(line.replace('\t', "    ")));
    } else {
        exit_on_error(io::stdout().write_all(text.as_bytes()).and_then(|()| io::stdout().flush()));
    }
}

pub fn note(line: impl Into<Line>) {
    // With standard error gone, there is nowhere to say so.
    let _ = writeln!(anstream::stderr(), "{}", line.into());
}

pub fn warn(message: impl ToString) {
    labelled(NOTABLE, "warning: ", &message.to_string());
}

pub fn error(message: impl ToString) {
    labelled(BAD, "error: ", &message.to_string());
}

/// Asks only where someone can answer. A script is taken to mean what it says.
pub fn confirm(question: &str) -> bool {
    if !(io::stdin().is_terminal() && io::stderr().is_terminal()) {
        return true;
    }
    let _ = write!(io::stderr(), "{} [y/N] ", inert(question));
    let mut answer = String::new();
    io::stdin().read_line(&mut answer).is_ok() && matches!(&*answer.trim().to_lowercase(), "y" | "yes")
}

/// Users' text, with everything that a terminal would act on written as an escape.
pub fn inert(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        if is_active(c) { shown.extend(c.escape_default()) } else { shown.push(c) }
    }
    shown
}

pub fn is_active(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

fn labelled(style: Style, label: &str, message: &str) {
    let mut lines = message.lines();
    note(Line::styled(style, label) + lines.next().unwrap_or_default());
    lines.for_each(|line| note(format!("  {line}")));
}

/// serde_json escapes only ASCII's control characters.
fn write_json(json: serde_json::Result<String>) {
    let json = json.expect("the views are plain data");
    let mut shown = String::with_capacity(json.len() + 1);
    for c in json.chars() {
        if c > '~' && is_active(c) { shown += &format!("\\u{:04x}", u32::from(c)) } else { shown.push(c) }
    }
    write_out(&(shown + "\n"));
}

fn write_out(text: &str) {
    exit_on_error(anstream::stdout().write_all(text.as_bytes()));
}

fn exit_on_error(written: io::Result<()>) {
    match written {
        Ok(()) => {}
        Err(cause) if cause.kind() == io::ErrorKind::BrokenPipe => std::process::exit(CLOSED_PIPE),
        Err(cause) => {
            error(format!("the output cannot be written: {cause}"));
            std::process::exit(1);
        }
    }
}

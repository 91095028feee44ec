//! Logs go to standard error, one line an entry, as text or as JSON.

use std::io::{self, Write};

use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;

use crate::terminal;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LogFormat {
    Text,
    Json,
}

pub fn start(format: LogFormat, level: LevelFilter) {
    // Libraries log statements and requests whole, with whatever secrets those hold.
    let filter = Targets::new().with_default(level.min(LevelFilter::WARN));
    let registry =
        tracing_subscriber::registry().with(filter.with_targets([("downbeat", level), ("librdkafka", level)]));
    let layer = tracing_subscriber::fmt::layer().with_writer(|| OneLine).with_ansi(false).with_target(false);
    match format {
        LogFormat::Text => registry.with(layer).init(),
        LogFormat::Json => registry.with(layer.json().flatten_event(true)).init(),
    }
    std::panic::set_hook(Box::new(|panic| tracing::error!("{panic}")));
}

/// Is handed one whole entry at a time. Users' text in it can neither start a line nor steer a terminal.
struct OneLine;

impl Write for OneLine {
    fn write(&mut self, entry: &[u8]) -> io::Result<usize> {
        let mut line = String::with_capacity(entry.len());
        for character in String::from_utf8_lossy(entry).trim_end_matches('\n').chars() {
            if terminal::is_active(character) {
                // This spelling is also JSON's.
                line += &format!("\\u{:04x}", u32::from(character));
            } else {
                line.push(character);
            }
        }
        line.push('\n');
        // A reader that has gone away is no reason to stop scheduling.
        let _ = io::stderr().write_all(line.as_bytes());
        Ok(entry.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

//! Crons, zones, durations, calendars and definitions, through the crate's public interface.

mod calendars;
mod cron_examples;
mod cron_properties;
mod periods;
mod zones;

use downbeat_core::Time;
use downbeat_core::zone::Zone;

fn at(text: &str) -> Time {
    text.parse().unwrap()
}

fn zone(name: &str) -> Zone {
    Zone::parse(name).unwrap()
}

//! Column plots as inline SVG. Places are percentages, so a plot fills any width and its text keeps its size.

use std::time::Duration;

use askama::Template;
use downbeat_core::Time;
use downbeat_core::zone::Zone;
use downbeat_engine::Load;

use super::times::Format;
use super::words::{counted, length, number};

const LATENESS_COLUMNS: u32 = 60;
const HOUR: Duration = Duration::from_secs(3600);
/// The lines of the lateness scale, in milliseconds. Between two of them it is logarithmic.
const LATENESS_LINES: [u64; 8] = [0, 10, 100, 1000, 10_000, 60_000, 600_000, 86_400_000];
/// What a column of the lateness plot may span, in seconds. The longest makes the plot a day.
const COLUMN_SECONDS: [u64; 17] = [1, 2, 3, 4, 6, 10, 15, 20, 30, 40, 60, 90, 120, 240, 480, 720, 1440];

#[derive(Template)]
#[template(path = "parts/plot.html")]
pub struct Plot {
    pub summary: String,
    /// From the bottom up, evenly spaced.
    lines: Vec<String>,
    columns: Vec<Column>,
    /// Every so many columns have their time written below.
    labelled: usize,
    format: Format,
}

struct Column {
    from: Time,
    /// Heights in percent.
    front: f64,
    behind: f64,
    note: String,
}

impl Plot {
    /// `starts` holds when each run started and how late. A column shows their median in front of their worst.
    pub fn lateness(mut starts: Vec<(Time, Duration)>, now: Time) -> Option<Plot> {
        starts.sort_unstable_by_key(|&(_, late)| late);
        let (worst, oldest) = (starts.last()?.1, starts.iter().map(|&(at, _)| at).min()?);
        let fits = |seconds: &u64| now.since(oldest).as_secs() < seconds * u64::from(LATENESS_COLUMNS - 1);
        let width = Duration::from_secs(COLUMN_SECONDS.into_iter().find(fits).unwrap_or(1440));
        let start = floor(now, width) - width * (LATENESS_COLUMNS - 1);
        let top = LATENESS_LINES.iter().position(|&line| u128::from(line) >= worst.as_millis());
        let lines = &LATENESS_LINES[..=top.unwrap_or(LATENESS_LINES.len() - 1).max(3)];

        let column = |index: u32| {
            let from = start + width * index;
            let within = starts.iter().filter(|(at, _)| (from..from + width).contains(at));
            let lates: Vec<Duration> = within.map(|&(_, late)| late).collect();
            let Some(&worst) = lates.last() else {
                return Column { from, front: 0.0, behind: 0.0, note: "no starts".into() };
            };
            let median = lates[lates.len() / 2];
            let note = format!("{}, median {}, worst {}", counted(lates.len(), "start"), length(median), length(worst));
            Column { from, front: height_between(lines, median), behind: height_between(lines, worst), note }
        };
        let median = length(starts[starts.len() / 2].1);
        Some(Plot {
            summary: format!(
                "Median {median}, worst {}, over the latest {}",
                length(worst),
                counted(starts.len(), "start")
            ),
            lines: lines
                .iter()
                .map(|&line| if line == 0 { "0".into() } else { length(Duration::from_millis(line)) })
                .collect(),
            columns: (0..LATENESS_COLUMNS).map(column).collect(),
            labelled: 15,
            format: if width.as_secs() < 60 { Format::SECOND } else { Format::MINUTE },
        })
    }

    pub fn load(Load { start, hours, is_estimate }: Load) -> Option<Plot> {
        let most = hours.into_iter().max().filter(|&most| most > 0)?;
        let step = round_step(most.div_ceil(4));
        let steps = most.div_ceil(step);
        let about = if is_estimate { "About " } else { "" };
        let column = |(index, slots): (u32, u64)| Column {
            from: start + HOUR * index,
            front: if slots == 0 { 0.0 } else { (100.0 * slots as f64 / (step * steps) as f64).max(1.0) },
            behind: 0.0,
            note: format!("{about}{}", counted(slots, "slot")),
        };
        let (total, source) = (hours.iter().sum::<u64>(), if is_estimate { ", estimated from a sample" } else { "" });
        Some(Plot {
            summary: format!("{about}{}, up to {} an hour{source}", counted(total, "slot"), number(most)),
            lines: (0..=steps).map(|line| short_number(line * step)).collect(),
            columns: (0..).zip(hours).map(column).collect(),
            labelled: 6,
            format: Format::MINUTE,
        })
    }

    fn column_width(&self) -> f64 {
        100.0 / self.columns.len() as f64
    }

    fn left(&self, column: usize, inset: f64) -> String {
        percent((column as f64 + inset) * self.column_width())
    }

    fn line_depth(&self, line: usize) -> String {
        percent(100.0 - 100.0 * line as f64 / (self.lines.len() - 1) as f64)
    }

    fn time(&self, column: &Column) -> String {
        self.format.show(column.from, &Zone::utc())
    }
}

impl Column {
    /// Class and height, from the back.
    fn bars(&self) -> impl Iterator<Item = (&str, f64)> {
        [("behind", self.behind), ("front", self.front)].into_iter().filter(|&(_, height)| height > 0.0)
    }
}

fn percent(value: f64) -> String {
    format!("{value:.2}%")
}

fn floor(time: Time, unit: Duration) -> Time {
    Time::from_millis(time.millis() - time.millis().rem_euclid(downbeat_core::time::millis(unit)))
}

/// Always above zero, so that a punctual start still shows.
fn height_between(lines: &[u64], late: Duration) -> f64 {
    let late = late.as_millis() as f64;
    let share = |pair: &[u64]| {
        let [low, high, late] = [pair[0] as f64, pair[1] as f64, late].map(f64::ln_1p);
        ((late - low) / (high - low)).clamp(0.0, 1.0)
    };
    (100.0 * lines.windows(2).map(share).sum::<f64>() / (lines.len() - 1) as f64).max(1.5)
}

/// The least of 1, 2, 5, 10, 20, ... that is at least `least`.
fn round_step(least: u64) -> u64 {
    let power = 10u64.pow(least.ilog10());
    [1, 2, 5].into_iter().map(|digit| digit * power).find(|&step| step >= least).unwrap_or(10 * power)
}

fn short_number(count: u64) -> String {
    let unit = [(1e9, "G"), (1e6, "M"), (1e3, "k")].into_iter().find(|&(size, _)| count as f64 >= size);
    unit.map_or_else(|| count.to_string(), |(size, letter)| format!("{}{letter}", count as f64 / size))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_start_lands_in_its_column_at_its_height() {
        let now: Time = "2027-01-02T12:00:30Z".parse().unwrap();
        let start = |ago, late| (now - Duration::from_secs(ago), Duration::from_millis(late));
        let plot = Plot::lateness(vec![start(0, 10), start(0, 1000), start(0, 10), start(50, 100)], now).unwrap();
        assert_eq!(plot.lines, ["0", "10 ms", "100 ms", "1 s"]);
        let heights = |index: usize| (plot.columns[index].front.round(), plot.columns[index].behind.round());
        assert_eq!([heights(59), heights(9), heights(10)], [(33.0, 100.0), (67.0, 67.0), (0.0, 0.0)]);
    }

    #[test]
    fn the_load_scale_has_round_lines_above_the_busiest_hour() {
        let load = |slots| Plot::load(Load { start: Time::EPOCH, hours: [slots; 24], is_estimate: false });
        let plot = load(1700).unwrap();
        assert_eq!(plot.lines, ["0", "500", "1k", "1.5k", "2k"]);
        assert_eq!(plot.columns[0].front, 85.0);
        assert!(load(0).is_none());
    }
}

//! Progress indicators for slow commands. They draw only on a terminal, and vanish when dropped.

use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::inert;

const REDRAW: Duration = Duration::from_millis(120);

pub fn progress_bar(doing: &str, total: u64) -> ProgressBar {
    start(ProgressBar::new(total), "{msg} {wide_bar} {human_pos}/{human_len}, {eta} left", doing)
}

pub fn spinner(doing: &str) -> ProgressBar {
    start(ProgressBar::new_spinner(), "{spinner} {msg} ({elapsed})", doing)
}

fn start(bar: ProgressBar, template: &str, doing: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("both templates are well formed");
    let bar = bar.with_style(style).with_message(inert(doing)).with_finish(ProgressFinish::AndClear);
    bar.enable_steady_tick(REDRAW);
    bar
}

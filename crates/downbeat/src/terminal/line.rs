//! One line of inert text, with styles.

use std::fmt;
use std::ops::Add;

use anstyle::Style;
use unicode_width::UnicodeWidthStr;

use super::inert;

/// Made from any text with `into`, or with [`Line::styled`], and joined with `+`.
#[derive(Clone, Debug, Default)]
pub struct Line {
    shown: String,
    width: usize,
}

impl Line {
    pub fn styled(style: Style, text: impl AsRef<str>) -> Line {
        let text = inert(text.as_ref());
        Line { width: text.width(), shown: format!("{style}{text}{style:#}") }
    }

    /// In terminal columns.
    pub fn width(&self) -> usize {
        self.width
    }
}

impl<T: AsRef<str>> From<T> for Line {
    fn from(text: T) -> Line {
        Line::styled(Style::new(), text)
    }
}

impl<T: Into<Line>> Add<T> for Line {
    type Output = Line;
    fn add(self, other: T) -> Line {
        let other = other.into();
        Line { shown: self.shown + &other.shown, width: self.width + other.width }
    }
}

impl fmt::Display for Line {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.shown)
    }
}

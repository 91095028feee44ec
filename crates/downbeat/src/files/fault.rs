//! A message about a place in a file.

use std::fmt;

use downbeat_core::Invalid;
use serde::Serialize;
use unicode_width::UnicodeWidthStr;

use crate::terminal::inert;

/// How much of a long line is shown on each side of the column.
const EXCERPT_CHARACTERS: usize = 70;

#[derive(Clone, Debug, Serialize)]
pub struct Fault {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub file: Option<String>,
    #[serde(flatten)]
    pub message: Invalid,
    /// The source line, cut at the column.
    #[serde(skip)]
    excerpt: Option<Box<(String, String)>>,
}

#[derive(Debug)]
pub struct Faults(pub Vec<Fault>);

impl Fault {
    pub(super) fn new(file: &str, content: &str, message: Invalid) -> Fault {
        let excerpt = message.position.and_then(|(line, column)| {
            let mut lines = content.trim_start_matches('\u{feff}').lines().flat_map(|line| line.split('\r'));
            let line = lines.nth((line as usize).checked_sub(1)?)?;
            let column = (column as usize).saturating_sub(1);
            let first = column.saturating_sub(EXCERPT_CHARACTERS);
            let part =
                |skip, take| inert(&line.chars().skip(skip).take(take).collect::<String>().replace('\t', "    "));
            Some(Box::new((part(first, column - first), part(column, EXCERPT_CHARACTERS))))
        });
        Fault { file: Some(file.to_owned()), message, excerpt }
    }

    pub(super) fn nowhere(message: Invalid) -> Fault {
        Fault { file: None, message: Invalid { position: None, ..message }, excerpt: None }
    }

    /// `file:line:column: what is wrong`, on one line.
    pub fn headline(&self) -> String {
        let place = match (&self.file, self.message.position) {
            (Some(file), Some((line, column))) => format!("{file}:{line}:{column}: "),
            (Some(file), None) => format!("{file}: "),
            (None, _) => String::new(),
        };
        inert(&format!("{place}{}", Invalid { position: None, ..self.message.clone() }))
    }
}

/// The headline, then the source line with a caret under the column.
impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.headline())?;
        let Some(((before, after), (line, _))) = self.excerpt.as_deref().zip(self.message.position) else {
            return Ok(());
        };
        write!(f, "\n{line:>5} | {before}{after}\n{:>5} | {:indent$}^", "", "", indent = before.width())
    }
}

impl fmt::Display for Faults {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0.iter().map(Fault::to_string).collect::<Vec<_>>().join("\n"))
    }
}

impl std::error::Error for Faults {}

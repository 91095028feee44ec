//! The one error for bad input: where it is, what is wrong, and what to try.

use std::error::Error;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::fields::{MAX_NAME_CHARS, quoted};

const MOST_LISTED: usize = 60;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
pub struct Invalid {
    /// The schedule or calendar that it is in, once that is known.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub subject: Option<String>,
    /// The path of the field, such as `schedule.on.all[1].with.type`. Empty for the input as a whole.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub field: String,
    pub cause: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fix: Option<String>,
    /// Line and column in the source, counted from 1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub position: Option<(u32, u32)>,
}

impl Invalid {
    pub fn new(cause: impl Into<String>) -> Invalid {
        Invalid { cause: cause.into(), ..Invalid::default() }
    }

    pub fn fix(self, fix: impl Into<String>) -> Invalid {
        Invalid { fix: Some(fix.into()), ..self }
    }

    /// Puts `parent` in front of the field's path, as the error travels outwards. An index is written `[3]`.
    pub fn within(mut self, parent: impl fmt::Display) -> Invalid {
        let dot = if self.field.is_empty() || self.field.starts_with('[') { "" } else { "." };
        self.field = format!("{parent}{dot}{}", self.field);
        self
    }

    pub fn about(self, subject: impl Into<String>) -> Invalid {
        Invalid { subject: Some(subject.into()), ..self }
    }

    /// An unknown key or word, with the nearest known one as the fix.
    pub fn unknown(what: &str, found: &str, known: &[&str]) -> Invalid {
        // A document chooses the names of its tasks and functions, so both sides may be long and many.
        let start = |name: &str| name.chars().take(MAX_NAME_CHARS).collect::<String>();
        let wanted = start(found).to_lowercase();
        let likenesses = known.iter().map(|name| (strsim::jaro_winkler(&wanted, &start(name).to_lowercase()), name));
        let fix = match likenesses.max_by(|a, b| a.0.total_cmp(&b.0)) {
            Some((likeness, name)) if likeness > 0.75 => format!("did you mean {:?}?", start(name)),
            _ => {
                let listed: Vec<String> = known.iter().take(MOST_LISTED).map(|name| start(name)).collect();
                format!("use one of {}{}", listed.join(", "), if known.len() > MOST_LISTED { ", ..." } else { "" })
            }
        };
        Invalid::new(format!("unknown {what} {}", quoted(found))).fix(fix)
    }
}

impl fmt::Display for Invalid {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if let Some((line, column)) = self.position {
            write!(f, "line {line}, column {column}: ")?;
        }
        if let Some(subject) = &self.subject {
            write!(f, "{subject:?}: ")?;
        }
        if !self.field.is_empty() {
            write!(f, "{}: ", self.field)?;
        }
        f.write_str(&self.cause)?;
        self.fix.iter().try_for_each(|fix| write!(f, "; {fix}"))
    }
}

impl std::error::Error for Invalid {}

/// An error, and then each that lies behind it.
pub fn causes<'a>(error: &'a (dyn Error + 'static)) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    std::iter::successors(Some(error), |&error| error.source())
}

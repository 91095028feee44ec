//! Finds a field's line and column. It reads the source again, so a valid definition pays nothing for positions.

use serde_saphyr::granit_parser::{Event, Parser};

use crate::Invalid;

/// Where a definition starts in the whole text, counted from 1.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Origin {
    line: u32,
    column: u32,
}

impl Origin {
    pub const START: Origin = Origin { line: 1, column: 1 };

    pub fn after(self, text: &str) -> Origin {
        let (line, column, rest) = match text.rsplit_once('\n') {
            Some((lines, rest)) => (self.line + 1 + lines.matches('\n').count() as u32, 1, rest),
            None => (self.line, self.column, text),
        };
        Origin { line, column: column + rest.chars().count() as u32 }
    }

    /// Turns a position within the definition, or the lack of one, into a position in the whole text.
    pub fn place(self, error: Invalid) -> Invalid {
        let position = match error.position.unwrap_or((1, 1)) {
            (0 | 1, column) => (self.line, self.column + column.saturating_sub(1)),
            (line, column) => (self.line + line - 1, column),
        };
        Invalid { position: Some(position), ..error }
    }
}

/// Points an error at its field, or at the nearest parent of it that the source has.
pub(crate) fn locate(error: Invalid, source: &str, origin: Option<Origin>) -> Invalid {
    match origin {
        Some(origin) => origin.place(Invalid { position: find(&error.field, source), ..error }),
        None => error,
    }
}

/// A list or mapping that is being read, with the length of its own path.
struct Open {
    path_length: usize,
    is_list: bool,
    /// In a mapping, keys and values both count.
    nodes: usize,
}

/// JSON is YAML too, so one walk serves both.
fn find(field: &str, source: &str) -> Option<(u32, u32)> {
    let (mut path, mut open, mut nearest) = (String::new(), Vec::<Open>::new(), None);
    for (event, span) in Parser::new_from_str(source).map_while(Result::ok) {
        if matches!(event, Event::SequenceEnd { .. } | Event::MappingEnd { .. }) {
            open.pop();
        } else if event.is_node() {
            let starts_a_field = open.last_mut().is_none_or(|parent| parent.step(&event, &mut path));
            let rest = field.strip_prefix(&path).filter(|_| starts_a_field);
            if rest.is_some_and(|rest| path.is_empty() || rest.is_empty() || rest.starts_with(['.', '['])) {
                nearest = Some((span.start.line() as u32, span.start.col() as u32 + 1));
            }
            if rest == Some("") {
                break;
            }
            let is_list = matches!(event, Event::SequenceStart { .. });
            if is_list || matches!(event, Event::MappingStart { .. }) {
                open.push(Open { path_length: path.len(), is_list, nodes: 0 });
            }
        }
    }
    nearest
}

impl Open {
    /// Moves `path` on if `node` is an item or a key, and says whether it was.
    fn step(&mut self, node: &Event, path: &mut String) -> bool {
        let index = self.nodes;
        self.nodes += 1;
        let step = match node.scalar().map_or("?", |(key, _)| key) {
            _ if self.is_list => format!("[{index}]"),
            _ if index % 2 == 1 => return false,
            key if self.path_length == 0 => key.to_owned(),
            key => format!(".{key}"),
        };
        path.truncate(self.path_length);
        path.push_str(&step);
        true
    }
}

//! Aligned columns without borders, so that `grep` and `awk` work on them.

use super::{FAINT, Line, STRONG, print};

const GAP: usize = 2;
/// A longer cell pushes the rest of its own row along, and leaves the other rows narrow.
const WIDEST_COLUMN: usize = 80;

#[derive(Default)]
pub struct Table {
    rows: Vec<Vec<Line>>,
    widths: Vec<usize>,
}

impl Table {
    pub fn new(headings: &[&str]) -> Table {
        let mut table = Table::default();
        table.row(headings.iter().map(|heading| Line::styled(STRONG, heading)));
        table
    }

    pub fn row<Cell: Into<Line>>(&mut self, cells: impl IntoIterator<Item = Cell>) {
        let mut cells: Vec<Line> = cells.into_iter().map(Cell::into).collect();
        while cells.pop_if(|last| last.width() == 0).is_some() {}
        self.widths.resize(self.widths.len().max(cells.len()), 0);
        for (width, cell) in self.widths.iter_mut().zip(&cells) {
            if cell.width() <= WIDEST_COLUMN {
                *width = cell.width().max(*width);
            }
        }
        self.rows.push(cells);
    }

    /// A row of a table that describes one thing.
    pub fn field(&mut self, label: &str, value: impl Into<Line>) {
        self.row([Line::styled(FAINT, label), value.into()]);
    }

    pub fn optional_field(&mut self, label: &str, value: Option<impl Into<Line>>) {
        value.into_iter().for_each(|value| self.field(label, value));
    }

    /// Prints the rows added since the last call. Columns never narrow, so later rows line up where they can.
    pub fn print(&mut self) {
        for cells in self.rows.drain(..) {
            let (mut line, mut padding) = (Line::default(), 0);
            for (cell, width) in cells.into_iter().zip(&self.widths) {
                line = line + " ".repeat(padding);
                padding = width.saturating_sub(cell.width()) + GAP;
                line = line + cell;
            }
            print(line);
        }
    }
}

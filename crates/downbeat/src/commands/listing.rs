//! What the commands that print a list share.

use anyhow::Result;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::client::Client;
use crate::terminal::{self, Line, Table};

pub trait Listed: Serialize + DeserializeOwned {
    const HEADINGS: &[&str];
    /// For "no ...".
    const PLURAL: &str;
    fn cells(&self) -> Vec<Line>;
}

pub fn table_of<'a, T: Listed + 'a>(items: impl IntoIterator<Item = &'a T>) -> Table {
    let mut table = Table::new(T::HEADINGS);
    items.into_iter().for_each(|item| table.row(item.cells()));
    table
}

/// A part of a longer report, left out if it would be empty.
pub fn print_section<T: Listed>(title: &str, items: &[T]) {
    if !items.is_empty() {
        print_title(title);
        table_of(items).print();
    }
}

pub fn print_title(title: &str) {
    terminal::print("");
    terminal::print(Line::styled(terminal::STRONG.underline(), title));
}

/// A table appears a page at a time, so a list of a million starts at once and takes little memory.
pub async fn print_list<T: Listed>(client: &Client, path: &[&str], query: &impl Serialize, most: usize) -> Result<()> {
    if client.json {
        terminal::print_json(&client.list::<T>(path, query, most).await?);
        return Ok(());
    }
    let (mut table, mut count) = (Table::new(T::HEADINGS), 0);
    let print_page = |items: Vec<T>| {
        count += items.len();
        items.iter().for_each(|item| table.row(item.cells()));
        if count > 0 {
            table.print();
        }
    };
    let next = client.pages(path, query, most, print_page).await?;
    if count == 0 {
        terminal::note(format!("No {}.", T::PLURAL));
    } else if next.is_some() {
        terminal::note(format!("Stopped at {count}; --limit shows more."));
    }
    Ok(())
}

/// A cell with nothing in it still shows, so that `awk` counts the columns right.
pub fn or_dash(value: Option<impl Into<Line>>) -> Line {
    value.map_or_else(|| Line::styled(terminal::FAINT, "-"), Into::into)
}

/// The JSON of `value` if that was asked for, otherwise `text`.
pub fn print_result(client: &Client, value: &impl Serialize, text: impl Into<Line>) {
    if client.json { terminal::print_json(value) } else { terminal::print(text) }
}

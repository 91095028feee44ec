//! Which files a list of paths stands for.

use std::collections::HashSet;
use std::io;
use std::path::{Path, PathBuf};

use downbeat_core::Invalid;
use walkdir::WalkDir;

use super::Fault;

const STANDARD_INPUT: &str = "-";

pub struct Found {
    path: PathBuf,
    /// It was not named itself, so it may turn out to be about something else.
    pub in_folder: bool,
}

impl Found {
    pub fn named(path: &Path) -> Found {
        Found { path: path.to_owned(), in_folder: false }
    }

    pub fn label(&self) -> String {
        if self.path == Path::new(STANDARD_INPUT) { "<stdin>".into() } else { self.path.display().to_string() }
    }

    pub fn read(&self) -> Result<String, Vec<Fault>> {
        let text = match self.path == Path::new(STANDARD_INPUT) {
            true => io::read_to_string(io::stdin()),
            false => std::fs::read_to_string(&self.path),
        };
        text.map_err(|error| {
            let message = match error.kind() {
                io::ErrorKind::InvalidData => Invalid::new("it is not UTF-8 text").fix("save it as UTF-8"),
                io::ErrorKind::NotFound => Invalid::new("there is no such file or folder"),
                _ => Invalid::new(format!("it cannot be read: {error}")),
            };
            vec![Fault::new(&self.label(), "", message)]
        })
    }
}

/// In the order given, and by name within a folder. A file that is reached twice counts once.
pub fn find(paths: &[PathBuf]) -> (Vec<Found>, Vec<Fault>) {
    let (mut found, mut faults) = (Vec::new(), Vec::new());
    for root in paths {
        if !root.is_dir() {
            found.push(Found::named(root));
            continue;
        }
        // A ConfigMap's files are links into a hidden folder, so links are followed.
        let walk = WalkDir::new(root).follow_links(true).sort_by_file_name().into_iter();
        for entry in walk.filter_entry(|entry| entry.depth() == 0 || !is_hidden(entry.path())) {
            match entry {
                Ok(entry) if entry.file_type().is_file() && is_json_or_yaml(entry.path()) => {
                    found.push(Found { path: entry.into_path(), in_folder: true });
                }
                Ok(_) => {}
                Err(error) => {
                    let path = error.path().unwrap_or(root);
                    let may_hold_definitions =
                        is_json_or_yaml(path) || (path.is_dir() && !path.ends_with("lost+found"));
                    if let Some(cause) = error.io_error().filter(|_| may_hold_definitions && !is_hidden(path)) {
                        let message = Invalid::new(format!("it cannot be read: {cause}"));
                        faults.push(Fault::new(&path.display().to_string(), "", message));
                    }
                }
            }
        }
    }
    let mut seen = HashSet::new();
    found.retain(|found| seen.insert(found.path.canonicalize().unwrap_or_else(|_| found.path.clone())));
    (found, faults)
}

fn is_hidden(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
}

fn is_json_or_yaml(path: &Path) -> bool {
    path.extension().is_some_and(|found| ["json", "yaml", "yml"].iter().any(|known| found.eq_ignore_ascii_case(known)))
}

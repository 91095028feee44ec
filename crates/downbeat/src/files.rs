//! Reads definitions from the files and folders named on the command line, for `validate`, `apply` and `serve`.

mod fault;
mod find;

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use downbeat_core::Invalid;
use downbeat_core::definition::{self, Definition, Parsed};
use downbeat_engine::check_documents;
pub use fault::{Fault, Faults};
use find::Found;

#[derive(Default)]
pub struct Files {
    pub parsed: Parsed,
    /// JSON and YAML files of a folder that hold no definition, each with the reason.
    pub passed_over: Vec<Fault>,
    texts: Vec<Text>,
    /// For each name, its places in `parsed.definitions` and in `texts`. Versions of a document share a name.
    definitions: HashMap<Box<str>, Vec<(usize, usize)>>,
    calendars: HashMap<String, usize>,
}

struct Text {
    file: String,
    content: String,
}

/// Either every definition is valid, or these are the faults. `-` is standard input.
pub fn read(paths: &[PathBuf]) -> Result<Files, Faults> {
    let (found, mut faults) = find::find(paths);
    let mut files = Files::default();
    for found in found {
        faults.extend(files.add(&found).err().unwrap_or_default());
    }
    if faults.is_empty() { Ok(files) } else { Err(Faults(faults)) }
}

/// One file, or standard input for `-`, whatever it holds.
pub fn read_text(path: &Path) -> Result<String, Faults> {
    Found::named(path).read().map_err(Faults)
}

/// For a definition that was made from flags.
impl From<Definition> for Files {
    fn from(definition: Definition) -> Files {
        Files { parsed: Parsed { definitions: vec![definition], calendars: Vec::new() }, ..Files::default() }
    }
}

impl Files {
    pub fn is_empty(&self) -> bool {
        self.texts.is_empty()
    }

    /// How many files held definitions.
    pub fn len(&self) -> usize {
        self.texts.len()
    }

    pub fn warnings(&self) -> impl Iterator<Item = Fault> {
        self.parsed.definitions.iter().flat_map(|definition| &definition.warnings).map(|warning| self.place(warning))
    }

    /// Finds the file and line of what a store or a server said about one of these definitions.
    pub fn place(&self, message: &Invalid) -> Fault {
        let places = message.subject.as_deref().and_then(|name| self.definitions.get(name));
        let versions = places.into_iter().flatten().map(|&(index, text)| (&self.parsed.definitions[index], text));
        let Some((definition, text)) = versions.max_by_key(|(definition, _)| &definition.version) else {
            return Fault::nowhere(message.clone());
        };
        self.texts[text].fault(definition.locate(message.clone()))
    }

    fn add(&mut self, found: &Found) -> Result<(), Vec<Fault>> {
        let text = Text { file: found.label(), content: found.read()? };
        let read = definition::read(&text.content).and_then(|parsed| check_documents(&parsed).map(|()| parsed));
        let mut errors = match read {
            Ok(parsed) if !parsed.is_empty() => return self.keep(text, parsed),
            Ok(_) => vec![Invalid::new("it holds no definition")],
            Err(errors) => errors,
        };
        if !(found.in_folder && definition::is_unrelated(&text.content)) {
            errors.sort_by_key(|error| error.position);
            return Err(errors.into_iter().map(|error| text.fault(error)).collect());
        }
        self.passed_over.push(text.fault(Invalid::new("passed over, as it holds no schedule, document or calendar")));
        Ok(())
    }

    fn keep(&mut self, text: Text, parsed: Parsed) -> Result<(), Vec<Fault>> {
        let (here, mut errors) = (self.texts.len(), Vec::new());
        let also_in =
            |file: &str| Invalid::new(format!("it is also defined in {file}")).fix("rename or remove one of them");
        for calendar in parsed.calendars {
            let earlier = self.calendars.insert(calendar.name.clone(), here);
            errors.extend(earlier.map(|earlier| also_in(&self.texts[earlier].file).about(&calendar.name)));
            self.parsed.calendars.push(calendar);
        }
        for definition in parsed.definitions {
            let earlier = self.file_that_has(&definition);
            errors.extend(earlier.map(|file| definition.locate(also_in(file).within(definition.name_field()))));
            let places = self.definitions.entry(definition.schedule.name.clone()).or_default();
            places.push((self.parsed.definitions.len(), here));
            self.parsed.definitions.push(definition);
        }
        let faults: Vec<Fault> = errors.into_iter().map(|error| text.fault(error)).collect();
        self.texts.push(text);
        if faults.is_empty() { Ok(()) } else { Err(faults) }
    }

    fn file_that_has(&self, definition: &Definition) -> Option<&str> {
        let places = self.definitions.get(&definition.schedule.name)?;
        let (_, text) = places.iter().find(|(index, _)| self.parsed.definitions[*index].clashes_with(definition))?;
        Some(&self.texts.get(*text)?.file)
    }
}

impl Text {
    fn fault(&self, message: Invalid) -> Fault {
        Fault::new(&self.file, &self.content, message)
    }
}

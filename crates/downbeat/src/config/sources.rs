//! Where settings come from: a flag, else a variable, else the configuration file.

use std::path::{Path, PathBuf};

use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, Command, value_parser};
use downbeat_core::Invalid;
use toml::{Table, Value};

use super::Config;
use super::values::Setting;

/// The command line as typed. clap checks no value, because its errors would repeat it.
pub struct ServeArgs(ArgMatches);

fn key(name: &str) -> String {
    name.replace('_', "-")
}

fn variable(name: &str) -> String {
    format!("DOWNBEAT_{}", name.to_uppercase())
}

pub fn flag<T: Setting>(name: &'static str, help: &str, default: &T) -> Arg {
    let default = default.show().map(|shown| format!(" [default: {shown}]")).unwrap_or_default();
    let flag = Arg::new(name).long(key(name)).env(variable(name)).hide_env_values(true);
    T::shape(flag.value_name(T::KIND).help(format!("{}{default}", help.trim())))
}

impl clap::Args for ServeArgs {
    fn augment_args(command: Command) -> Command {
        let paths = Arg::new("paths").value_name("PATH").num_args(0..).help("Files and folders of definitions");
        let config = flag("config", "A TOML file of settings, each named as its flag is", &None::<PathBuf>);
        let command = command.arg(paths.value_parser(value_parser!(PathBuf))).arg(config);
        command.args(Config::flags()).args_override_self(true)
    }

    fn augment_args_for_update(command: Command) -> Command {
        ServeArgs::augment_args(command)
    }
}

impl clap::FromArgMatches for ServeArgs {
    fn from_arg_matches(matches: &ArgMatches) -> Result<ServeArgs, clap::Error> {
        Ok(ServeArgs(matches.clone()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        self.0 = matches.clone();
        Ok(())
    }
}

impl ServeArgs {
    pub fn paths(&self) -> Vec<PathBuf> {
        self.0.get_many("paths").into_iter().flatten().cloned().collect()
    }

    /// The settings that are sound, and what is wrong with the rest.
    pub fn config(&self) -> (Config, Vec<Invalid>) {
        let path = self.0.get_one::<String>("config").map_or("", String::as_str);
        let mut sources = Sources { matches: &self.0, path, file: Table::new() };
        let mut faults = Vec::new();
        for (written, value) in read_file(path).map_err(|invalid| faults.push(invalid.within(path))).unwrap_or_default()
        {
            let known: Vec<String> = Config::NAMES.iter().copied().map(key).collect();
            if !known.contains(&key(&written)) {
                let known: Vec<&str> = known.iter().map(String::as_str).collect();
                faults.push(Invalid::unknown("setting", &written, &known).within(path));
            }
            sources.file.insert(key(&written), value);
        }
        let mut config = Config::default();
        faults.extend(config.fill(&sources));
        if faults.is_empty() {
            faults = config.conflicts();
        }
        (config, faults)
    }
}

/// The store and its schema for a server that has only this configuration file, or none if `path` is empty.
pub fn store_in(path: &str) -> Result<(String, Option<String>), Invalid> {
    let file = read_file(path).map_err(|invalid| invalid.within(path))?;
    let read = |name: &str| {
        let value = file.iter().find(|(written, _)| key(written) == name).map(|(_, value)| value);
        value.map(String::read).transpose().map_err(|invalid| invalid.within(format!("{path}: {name}")))
    };
    Ok((read("store")?.unwrap_or_else(|| Config::default().store), read("store-schema")?))
}

fn read_file(path: &str) -> Result<Table, Invalid> {
    if path.is_empty() { Ok(Table::new()) } else { parse_toml(&read_text(path.as_ref())?) }
}

pub fn read_text(path: &Path) -> Result<String, Invalid> {
    let text =
        std::fs::read_to_string(path).map_err(|error| Invalid::new(format!("the file cannot be read: {error}")))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

/// The parser's own wording quotes the line.
pub fn parse_toml(text: &str) -> Result<Table, Invalid> {
    text.parse().map_err(|error: toml::de::Error| {
        let before = text.bytes().take(error.span().map_or(0, |span| span.start));
        let line = before.filter(|&byte| byte == b'\n').count() + 1;
        Invalid::new(format!("line {line} is not TOML: {}", error.message())).fix("write name = \"text in quotes\"")
    })
}

pub struct Sources<'a> {
    matches: &'a ArgMatches,
    path: &'a str,
    file: Table,
}

impl Sources<'_> {
    pub fn set<T: Setting>(&self, name: &str, setting: &mut T) -> Result<(), Invalid> {
        let lines: Vec<&str> =
            self.matches.get_many::<String>(name).into_iter().flatten().map(String::as_str).collect();
        let given = Value::from(lines.join("\n"));
        let (value, place) = match (self.matches.value_source(name), self.file.get(&key(name))) {
            (Some(ValueSource::CommandLine), _) => (&given, format!("--{}", key(name))),
            (Some(ValueSource::EnvVariable), _) if lines != [""] || !T::EMPTY_IS_UNSET => (&given, variable(name)),
            (_, Some(value)) => (value, format!("{}: {}", self.path, key(name))),
            _ => return Ok(()),
        };
        *setting = T::read(value).map_err(|invalid| invalid.within(place))?;
        Ok(())
    }
}

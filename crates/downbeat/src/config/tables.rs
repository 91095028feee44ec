//! The settings that have named entries. In a flag or a variable, each entry is a line.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::{Arg, ArgAction};
use downbeat_core::Invalid;
use downbeat_engine::Scope;
use downbeat_engine::settings::{Limit, Secret};
use toml::{Table, Value};

use super::sources::{parse_toml, read_text};
use super::values::{Password, Setting, expected, parsed, word};
use crate::access::{Caller, Role, Token};

pub trait Entry: Sized {
    const KEYS: &[&str];

    fn read(name: &str, fields: &Table) -> Result<Self, Invalid>;
}

impl<T: Entry> Setting for BTreeMap<String, T> {
    const KIND: &str = "TOML";

    fn read(value: &Value) -> Result<Self, Invalid> {
        let entries = match value {
            Value::String(text) => parse_toml(text)?,
            Value::Table(entries) => entries.clone(),
            _ => return Err(expected("a table with an entry for each name")),
        };
        let read = |name: &str, fields: &Value| {
            let fields = fields.as_table().ok_or_else(|| expected(&format!("a table of {}", T::KEYS.join(", "))))?;
            match fields.keys().find(|key| !T::KEYS.contains(&key.as_str())) {
                Some(unknown) => Err(Invalid::unknown("key", unknown, T::KEYS)),
                None => T::read(name, fields),
            }
        };
        let entry = |(name, fields): (String, Value)| match read(&name, &fields) {
            Ok(entry) => Ok((name, entry)),
            Err(invalid) => Err(invalid.within(name)),
        };
        entries.into_iter().map(entry).collect()
    }

    fn shape(flag: Arg) -> Arg {
        flag.action(ArgAction::Append)
    }
}

fn field<T>(fields: &Table, key: &str, read: impl FnOnce(&Value) -> Result<T, Invalid>) -> Result<Option<T>, Invalid> {
    fields.get(key).map(read).transpose().map_err(|invalid| invalid.within(key))
}

/// What is written in place, kept in a file, or held by a variable.
fn confidential(fields: &Table) -> Result<Value, Invalid> {
    let from_file = |path: &Value| Ok(read_text(&PathBuf::read(path)?)?.trim_end_matches(['\r', '\n']).into());
    let from_variable = |name: &Value| {
        let value = std::env::var(String::read(name)?).ok().filter(|value| !value.is_empty());
        value.map(Value::from).ok_or_else(|| Invalid::new("that variable is not set"))
    };
    match (fields.get("value"), field(fields, "file", from_file)?, field(fields, "env", from_variable)?) {
        (Some(value), None, None) => Ok(value.clone()),
        (None, Some(value), None) | (None, None, Some(value)) => Ok(value),
        _ => Err(Invalid::new("it needs exactly one of value, file and env")),
    }
}

/// None if the key is left out.
fn prefixes(fields: &Table) -> Result<Vec<String>, Invalid> {
    match field(fields, "prefixes", Vec::read)? {
        Some(prefixes) if prefixes.is_empty() => {
            Err(Invalid::new("it has no prefix").fix("list some, or leave the key out").within("prefixes"))
        }
        prefixes => Ok(prefixes.unwrap_or_default()),
    }
}

impl Entry for Token {
    const KEYS: &[&str] = &["role", "value", "file", "env", "prefixes"];

    fn read(name: &str, fields: &Table) -> Result<Token, Invalid> {
        let roles = |text: &str| word(text, [Role::Admin, Role::Read, Role::Publish]);
        let role = field(fields, "role", |role| parsed(role, "admin, read or publish", roles))?;
        let role =
            role.ok_or_else(|| Invalid::new("it has no role").fix("add role = \"admin\", \"read\" or \"publish\""))?;
        let scope = Scope::new(prefixes(fields)?);
        let Password(value) = Password::read(&confidential(fields)?)?;
        Ok(Token::new(&value, Caller { name: name.into(), role, scope }))
    }
}

pub struct SharedSecret {
    pub secret: Secret,
    /// A scoped token may use the secret if it covers one of these, or the secret's name.
    pub prefixes: Vec<String>,
}

impl Entry for SharedSecret {
    const KEYS: &[&str] = &["value", "file", "env", "hosts", "prefixes"];

    fn read(_: &str, fields: &Table) -> Result<SharedSecret, Invalid> {
        let hosts = field(fields, "hosts", Vec::read)?;
        let advice = "add hosts = [\"api.example.com\"], the hosts that it may be sent to";
        let hosts = hosts.ok_or_else(|| Invalid::new("it has no hosts").fix(advice))?;
        check_hosts(&hosts).map_err(|invalid| invalid.within("hosts"))?;
        let written = confidential(fields)?;
        // A file or a variable holds a secret of several parts as a JSON object.
        let parts = written.as_str().filter(|_| !fields.contains_key("value"));
        let parts = parts.and_then(|text| serde_json::from_str(text).ok()).map(serde_json::Value::Object);
        let value = parts.or_else(|| serde_json::to_value(written).ok()).ok_or_else(|| expected("text or a table"))?;
        Ok(SharedSecret { secret: Secret { value, hosts }, prefixes: prefixes(fields)? })
    }
}

pub fn check_hosts(hosts: &[String]) -> Result<(), Invalid> {
    match hosts.iter().any(|host| host.contains(['/', '@'])) {
        true => Err(Invalid::new("it holds a URL").fix("write host, host:port or *.domain")),
        false => Ok(()),
    }
}

impl Entry for Limit {
    const KEYS: &[&str] = &["concurrency", "rate"];

    fn read(target: &str, fields: &Table) -> Result<Limit, Invalid> {
        let has_port = target.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok());
        if !(has_port || target == "conductor" || target.starts_with("kafka:") || target.starts_with("workflow:")) {
            let advice = "write \"host:port\", \"conductor\", \"kafka:TOPIC\" or \"workflow:NAME\"";
            return Err(Invalid::new("this names no target").fix(advice));
        }
        let rate = |text: &str| text.parse().ok().filter(|rate| (0.001..=1e9).contains(rate));
        Ok(Limit {
            concurrency: field(fields, "concurrency", usize::read)?.and_then(NonZeroUsize::new),
            rate: field(fields, "rate", |value| parsed(value, "a number of attempts a second, from 0.001", rate))?,
        })
    }
}

#[derive(Default)]
pub struct Properties(pub Vec<(String, String)>);

impl Setting for Properties {
    const KIND: &str = "KEY=VALUE";

    fn read(value: &Value) -> Result<Properties, Invalid> {
        let mut properties = Properties::default();
        match value {
            Value::Table(table) => properties.add("", table)?,
            lines => {
                let lines = match lines.as_str() {
                    Some(text) => text.lines().filter(|line| !line.trim().is_empty()).map(Into::into).collect(),
                    None => Vec::<String>::read(lines)?,
                };
                for line in lines {
                    let (key, value) = line.split_once('=').ok_or_else(|| expected("written KEY=VALUE"))?;
                    properties.0.push((key.trim().into(), value.into()));
                }
            }
        }
        Ok(properties)
    }

    fn shape(flag: Arg) -> Arg {
        flag.action(ArgAction::Append)
    }
}

impl Properties {
    /// TOML reads the dots of a bare key as nested tables.
    fn add(&mut self, prefix: &str, table: &Table) -> Result<(), Invalid> {
        for (key, value) in table {
            match value {
                Value::Table(inner) => self.add(&format!("{prefix}{key}."), inner)?,
                _ => self.0.push((format!("{prefix}{key}"), String::read(value).map_err(|error| error.within(key))?)),
            }
        }
        Ok(())
    }
}

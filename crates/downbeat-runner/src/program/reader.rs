//! Reads the top of a document, and the kinds of value that all its parts share.

use std::collections::HashMap;
use std::sync::Arc;

use downbeat_core::Invalid;
use downbeat_core::expr::{Datum, Expr};
use downbeat_core::fields::{self, Fields, Report};
use serde_json::{Map, Value};

use super::{Action, Flow, Program, Shaping, Task, schema};
use crate::limits::REUSED_BYTES;
use crate::machine::period;
use crate::template::{ARGUMENTS, Template, percent_encoded};

const REUSABLE: [&str; 8] =
    ["authentications", "errors", "functions", "retries", "secrets", "timeouts", "extensions", "catalogs"];

pub struct Reader<'a> {
    reusable: Fields<'a>,
    secrets: Vec<&'a str>,
    /// The variables in scope.
    pub variables: Vec<&'a str>,
    /// Each with how many levels of tasks it has, or `None` if it was refused.
    pub functions: HashMap<&'a str, Option<(Arc<Task>, usize)>>,
    /// The functions that are being read, outermost first.
    pub calling: Vec<&'a str>,
    pub depth: usize,
    pub deepest: usize,
    /// Faults in `use`, whose paths do not start at the task that led to them.
    elsewhere: Vec<Invalid>,
    /// How much of `use` has been read, counting each part once for every place that names it.
    reused_bytes: usize,
}

pub fn read(document: &Value, report: &mut Report) -> Option<Program> {
    let top = Fields::open(document, report)?;
    let nothing = Map::new();
    let reusable = top.nested("use", report, |value, report| Fields::closed(value, &REUSABLE, report));
    let mut reader = Reader::new(reusable.unwrap_or(Fields(&nothing)), report);
    if document["evaluate"]["language"].as_str().is_some_and(|language| language != "jq") {
        report.refuse("evaluate.language", "the built-in runner evaluates only jq", "write the expressions in jq");
    }
    let (input, output) = (reader.shaping(top, "input", "from", report), reader.shaping(top, "output", "as", report));
    let timeout = top.nested("timeout", report, |value, report| reader.timeout(value, report));
    let tasks = needed(top, "do", report, |value, report| reader.list(value, "/do", report));
    report.errors.append(&mut reader.elsewhere);

    let part = |key: &str| document["document"][key].as_str().map(percent_encoded).unwrap_or_default();
    let root = Task {
        name: String::new(),
        path: String::new(),
        kind: "do",
        definition: document.into(),
        condition: None,
        input,
        output,
        export: Shaping::default(),
        timeout,
        then: Flow::Continue,
        action: Action::Do(tasks?),
    };
    Some(Program {
        root,
        secrets: reader.secrets.iter().map(|name| (*name).to_owned()).collect(),
        source: format!("/workflows/{}/{}", part("namespace"), part("name")),
        fingerprint: blake3::hash(format!("{}{}", document["do"], document["use"]).as_bytes()).to_hex()[..16].into(),
    })
}

/// Reads a field that must be there and may hold several faults.
pub fn needed<'a, T>(
    fields: Fields<'a>,
    key: &str,
    report: &mut Report,
    read: impl FnOnce(&'a Value, &mut Report) -> Option<T>,
) -> Option<T> {
    fields.required(key, report, |_| Ok(()))?;
    fields.nested(key, report, read)
}

/// The one key of a mapping such as a task or a case, with its value.
pub fn named<'a>(value: &'a Value, report: &mut Report) -> Option<(&'a str, &'a Value)> {
    let only = value.as_object().filter(|members| members.len() == 1).and_then(|members| members.iter().next());
    let error = || fields::expected("one name with its definition", value).fix("indent the definition under the name");
    report.keep(only.map(|(name, value)| (name.as_str(), value)).ok_or_else(error))
}

impl<'a> Reader<'a> {
    fn new(reusable: Fields<'a>, report: &mut Report) -> Reader<'a> {
        let secrets = report.within("use", |report| {
            for lacking in ["extensions", "catalogs"].into_iter().filter(|key| reusable.has(key)) {
                report.refuse(
                    lacking,
                    format!("the built-in runner has no {lacking}"),
                    "put the tasks in use.functions",
                );
            }
            reusable.nested("secrets", report, |list, report| {
                report.items(list, |name, report| report.keep(fields::name(name)))
            })
        });
        Reader {
            reusable,
            secrets: secrets.unwrap_or_default(),
            variables: ARGUMENTS.to_vec(),
            functions: HashMap::new(),
            calling: Vec::new(),
            depth: 0,
            deepest: 0,
            elsewhere: Vec::new(),
            reused_bytes: 0,
        }
    }

    /// Reads what `use.<section>` holds under `name`.
    pub fn reused<T>(
        &mut self,
        section: &str,
        name: &str,
        report: &mut Report,
        read: impl FnOnce(&mut Self, &'a Value, &mut Report) -> Option<T>,
    ) -> Option<T> {
        if self.elsewhere.len() >= fields::MAX_MESSAGES {
            return None;
        }
        let defined = self.reusable.get(section).and_then(Value::as_object);
        let Some(value) = defined.and_then(|defined| defined.get(name)) else {
            let known: Vec<&str> = defined.into_iter().flat_map(Map::keys).map(String::as_str).collect();
            return report.keep(Err(undefined(name, section, &known)));
        };
        if self.reused_bytes > REUSED_BYTES {
            let cause = format!("what is taken from `use` goes past the limit of {} MiB in all", REUSED_BYTES >> 20);
            return report.keep(Err(Invalid::new(cause).fix("make the parts that are reused smaller")));
        }
        self.reused_bytes += Datum::from(value).size();
        let mut own = Report::default();
        let result = own.within(format_args!("use.{section}.{name}"), |own| read(self, value, own));
        own.errors.retain(|error| !self.elsewhere.contains(error));
        self.elsewhere.append(&mut own.errors);
        result
    }

    /// Reads something that is either written in place or named from `use.<section>`.
    pub fn inline_or_reused<T>(
        &mut self,
        section: &str,
        value: &'a Value,
        report: &mut Report,
        read: impl FnOnce(&mut Self, &'a Value, &mut Report) -> Option<T>,
    ) -> Option<T> {
        match value {
            Value::String(name) => self.reused(section, name, report, read),
            _ => read(self, value, report),
        }
    }

    pub fn check_secret(&self, name: &str) -> Result<(), Invalid> {
        if self.secrets.contains(&name) { Ok(()) } else { Err(undefined(name, "secrets", &self.secrets)) }
    }

    /// A field that is always jq, with or without `${ }`.
    pub fn expression(&self, value: &Value) -> Result<Template, Invalid> {
        let Value::String(text) = value else { return self.template(value) };
        let expr = Expr::compile(text, &self.variables)?;
        for after in text.split("$secrets.").skip(1).filter(|_| expr.uses_variable("secrets")) {
            let name = after.split(|c: char| !c.is_ascii_alphanumeric() && c != '_').next();
            name.filter(|name| !name.is_empty()).map_or(Ok(()), |name| self.check_secret(name))?;
        }
        Ok(Template::Expression(expr))
    }

    pub fn condition(&self, value: &Value) -> Result<Template, Invalid> {
        match value {
            Value::String(_) | Value::Bool(_) => self.expression(value),
            _ => Err(fields::expected("a jq condition", value).fix("write one such as .total > 100")),
        }
    }

    /// A value in which the strings inside `${ }` are jq.
    pub fn template(&self, value: &Value) -> Result<Template, Invalid> {
        Ok(match value {
            Value::String(text) if Expr::is_wrapped(text) => self.expression(value)?,
            Value::Array(items) => {
                let item = |(at, item)| self.template(item).map_err(|error| error.within(format_args!("[{at}]")));
                Template::Array(items.iter().enumerate().map(item).collect::<Result<_, _>>()?).folded()
            }
            Value::Object(members) => {
                let member = |(key, member): (&String, _)| match self.template(member) {
                    Ok(member) => Ok((key.as_str().into(), member)),
                    Err(error) => Err(error.within(key)),
                };
                Template::Object(members.iter().map(member).collect::<Result<_, _>>()?).folded()
            }
            literal => Template::Literal(Datum::from(literal)),
        })
    }

    pub fn mapping(&self, value: &Value) -> Result<Template, Invalid> {
        if value.is_object() || value.as_str().is_some_and(Expr::is_wrapped) {
            return self.template(value);
        }
        Err(fields::expected("a mapping or an expression", value).fix("write keys with values, or jq inside ${ }"))
    }

    pub fn duration(&self, value: &Value) -> Result<Template, Invalid> {
        let duration = self.template(value)?;
        duration.literal().map(period).transpose()?;
        Ok(duration)
    }

    pub fn timeout(&mut self, value: &'a Value, report: &mut Report) -> Option<Template> {
        self.inline_or_reused("timeouts", value, report, |reader, value, report| {
            Fields::closed(value, &["after"], report)?.required("after", report, |after| reader.duration(after))
        })
    }

    pub fn shaping(&self, owner: Fields<'a>, key: &str, transform: &str, report: &mut Report) -> Shaping {
        let shaping = owner.nested(key, report, |value, report| {
            let fields = Fields::closed(value, &["schema", transform], report)?;
            let transform = fields.optional(transform, report, |value| self.expression(value));
            Some(Shaping { transform, schema: fields.nested("schema", report, schema::read) })
        });
        shaping.unwrap_or_default()
    }

    /// Reads with more variables in scope.
    pub fn binding<T>(&mut self, names: &[&'a str], read: impl FnOnce(&mut Self) -> T) -> T {
        self.variables.extend(names);
        let result = read(self);
        self.variables.truncate(self.variables.len() - names.len());
        result
    }
}

pub fn variable_name(value: &Value) -> Result<&str, Invalid> {
    let name = fields::text(value)?;
    let is_word = name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    if is_word && name.starts_with(|c: char| !c.is_ascii_digit()) {
        return Ok(name);
    }
    Err(fields::expected("the name of a variable", value).fix("use letters, digits and _, without the $"))
}

fn undefined(name: &str, section: &str, known: &[&str]) -> Invalid {
    let error = Invalid::new(format!("{} is not in use.{section}", fields::quoted(name)));
    let nearest = Invalid::unknown("name", name, known).fix.filter(|_| !known.is_empty());
    error.fix(nearest.unwrap_or_else(|| "add it there".into()))
}

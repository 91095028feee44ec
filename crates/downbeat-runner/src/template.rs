//! Values with expressions in them. Only the document is ever compiled, so text in data stays text.

use std::borrow::Cow;
use std::sync::Arc;

use downbeat_core::Invalid;
use downbeat_core::expr::{Datum, Expr, Limit};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use crate::WorkflowError;
use crate::error::{Fallible, Standard, failed_expression};

/// The variables that every expression has. Those of enclosing loops and catches follow.
pub const ARGUMENTS: [&str; 8] = ["context", "input", "output", "secrets", "task", "workflow", "runtime", "now"];
const SECRETS: usize = 3;

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

pub type Variables<'a> = &'a dyn Fn(usize) -> Datum;

#[derive(Clone)]
pub enum Template {
    Literal(Datum),
    Expression(Expr),
    Array(Vec<Template>),
    Object(Vec<(Arc<str>, Template)>),
    /// A URI whose `{name}`s are filled from the input.
    Uri(String),
    Secret(String),
}

impl Template {
    pub fn object<'k>(members: impl IntoIterator<Item = (&'k str, Option<Template>)>) -> Template {
        Template::Object(members.into_iter().filter_map(|(key, value)| Some((key.into(), value?))).collect()).folded()
    }

    /// As a literal if nothing in it varies.
    pub fn folded(self) -> Template {
        let is_fixed = match &self {
            Template::Array(items) => items.iter().all(|item| item.literal().is_some()),
            Template::Object(members) => members.iter().all(|(_, member)| member.literal().is_some()),
            _ => false,
        };
        let fixed = is_fixed.then(|| self.eval(&Datum::Null, &|_| Datum::Null).ok()).flatten();
        fixed.map_or(self, Template::Literal)
    }

    pub fn literal(&self) -> Option<&Datum> {
        if let Template::Literal(value) = self { Some(value) } else { None }
    }

    pub fn names_secrets(&self) -> bool {
        match self {
            Template::Literal(_) | Template::Uri(_) => false,
            Template::Expression(expr) => expr.uses_variable(ARGUMENTS[SECRETS]),
            Template::Array(items) => items.iter().any(Template::names_secrets),
            Template::Object(members) => members.iter().any(|(_, member)| member.names_secrets()),
            Template::Secret(_) => true,
        }
    }

    pub fn eval(&self, input: &Datum, variables: Variables) -> Fallible<Datum> {
        let value = match self {
            Template::Literal(value) => value.clone(),
            Template::Expression(expr) => {
                expr.eval_with(input, variables).map_err(|error| failed_expression(expr.text(), &error))?
            }
            Template::Array(items) => {
                let mut size = 0;
                items.iter().map(|item| counted(item.eval(input, variables)?, &mut size)).collect::<Fallible<_>>()?
            }
            Template::Object(members) => {
                let mut size = 0;
                let member = |(key, member): &(Arc<str>, Template)| {
                    Ok((key.clone(), counted(member.eval(input, variables)?, &mut size)?))
                };
                Datum::object(members.iter().map(member).collect::<Fallible<Vec<_>>>()?)
            }
            Template::Uri(uri) => expand(uri, |name| input.get(name))?.into(),
            Template::Secret(name) => variables(SECRETS).get(name).cloned().unwrap_or_default(),
        };
        bounded(value)
    }
}

/// Stops at the part that takes the whole past the limit, before the rest are made.
fn counted(part: Datum, size: &mut usize) -> Fallible<Datum> {
    *size += part.size();
    if *size > Datum::MAX_SIZE { Err(too_much(Limit::Size)) } else { Ok(part) }
}

pub fn bounded(value: Datum) -> Fallible<Datum> {
    value.excess().map_or(Ok(value), |limit| Err(too_much(limit)))
}

fn too_much(limit: Limit) -> Box<WorkflowError> {
    Standard::Runtime.error(format_args!("the data went past the limit of {limit}"))
}

pub fn percent_encoded(text: &str) -> Cow<'_, str> {
    utf8_percent_encode(text, RESERVED).into()
}

/// RFC 6570's simple expansion. A value can never leave the part of the URI that it is put in.
pub fn expand<'a>(uri: &str, value_of: impl Fn(&str) -> Option<&'a Datum>) -> Fallible<String> {
    let (mut expanded, mut rest) = (String::new(), uri);
    while let Some((before, (name, after))) = rest.split_once('{').and_then(|(a, b)| Some((a, b.split_once('}')?))) {
        expanded.push_str(before);
        let refuse = |what| Err(Standard::Expression.error(format_args!("{{{name}}} in the URI cannot be {what}")));
        match value_of(name) {
            None | Some(Datum::Null) => {}
            Some(Datum::Array(_) | Datum::Object(_)) => return refuse("an array or object"),
            Some(dots) if matches!(dots.as_str(), Some("." | "..")) && !expanded.contains('?') => {
                return refuse(". or ..");
            }
            Some(value) => expanded.push_str(&percent_encoded(&value.to_text())),
        }
        rest = after;
    }
    Ok(expanded + rest)
}

pub fn check_url(text: &str) -> Result<url::Url, Invalid> {
    let fix = "write one such as https://example.com/orders";
    match url::Url::parse(text) {
        Ok(url) if matches!(url.scheme(), "http" | "https") => Ok(url),
        Ok(_) => Err(Invalid::new("the URL does not start with http:// or https://").fix(fix)),
        Err(error) => Err(Invalid::new(format!("not a valid URL: {error}")).fix(fix)),
    }
}

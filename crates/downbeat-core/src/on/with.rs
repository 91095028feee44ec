//! Reads a filter's `with`: decides for each value whether it is a literal, a pattern or an expression.

use std::sync::LazyLock;

use regex::{Regex, RegexBuilder};
use serde_json::{Map, Value};

use super::filter::{Condition, Subject, Test, media_type};
use super::view::compile;
use crate::event::{percent_decoded, raw};
use crate::expr::Expr;
use crate::{Invalid, Time};

const MAX_COMPILED_PATTERN_BYTES: usize = 1 << 20;

/// `{name}`, but not a repetition such as `a{2}` or a class such as `\p{Greek}`.
static URI_TEMPLATE: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"(?:^.?|[^\\].|\\[^pPxuUb])\{[A-Za-z_][\w.-]*\}").expect("a valid pattern"));

pub(super) struct With<'a> {
    pub conditions: Vec<Condition>,
    pub warnings: &'a mut Vec<Invalid>,
}

impl With<'_> {
    pub fn read(&mut self, with: &Map<String, Value>, place: &str) -> Result<(), Invalid> {
        for (name, value) in with {
            let place = format!("{place}.{name}");
            if name == "data" {
                self.field(Vec::new(), value, place)?;
            } else {
                let name = name.to_ascii_lowercase();
                let test = self.attribute(&name, value, &place).map_err(|invalid| invalid.within(&place))?;
                self.conditions.push(Condition { place, subject: Subject::Attribute(name), test });
            }
        }
        self.conditions.sort_by_key(|condition| {
            (condition.expression().is_some(), matches!(condition.subject, Subject::Field(_)))
        });
        Ok(())
    }

    fn attribute(&mut self, name: &str, value: &Value, place: &str) -> Result<Test, Invalid> {
        let text = match value {
            Value::String(text) => text,
            Value::Number(_) | Value::Bool(_) => {
                return Ok(Test::Equals(raw::canonical(&value.to_string()).into_owned()));
            }
            _ => {
                return Err(Invalid::new("an attribute is compared with text, a pattern or an expression")
                    .fix("for a choice of values write a pattern such as \"a|b\"; put payload fields under `data`"));
            }
        };
        if Expr::is_wrapped(text) {
            let expr = compile(text)?;
            return Ok(if expr.roots().is_empty() { Test::Holds(expr) } else { Test::HoldsForEnvelope(expr) });
        }
        if text.contains('{') && URI_TEMPLATE.is_match(text) {
            return Err(Invalid::new(format!("{text:?} is a URI template, and a filter has nothing to fill it with"))
                .fix("write the value out, or use a pattern such as [^/]+ for the part that varies"));
        }
        if is_pattern(text) {
            return self.pattern(text, place);
        }
        if text.contains('*') {
            let warning = Invalid::new(format!("{text:?} is a literal, so its * matches only a star"));
            self.warnings.push(warning.fix("write .* to match any text").within(place));
        }
        Ok(match (name, percent_decoded(text)) {
            ("time", _) => Test::Instant(text.trim().parse().or_else(|_| text.parse().map(Time::timestamp))?),
            ("datacontenttype", _) => Test::MediaType(media_type(text)),
            (_, Some(decoded)) => Test::EitherOf([text.clone(), decoded]),
            (_, None) => Test::Equals(text.clone()),
        })
    }

    fn field(&mut self, path: Vec<String>, value: &Value, place: String) -> Result<(), Invalid> {
        let test = match value {
            Value::Object(members) if members.is_empty() => Ok(Test::IsObject),
            Value::Object(members) => {
                return members.iter().try_for_each(|(name, value)| {
                    self.field([&path[..], std::slice::from_ref(name)].concat(), value, format!("{place}.{name}"))
                });
            }
            Value::Null if path.is_empty() => Err(Invalid::new("no payload is null").fix("leave `data` out")),
            Value::String(text) if Expr::is_wrapped(text) && path.is_empty() => self.payload_expression(text, &place),
            Value::String(text) if Expr::is_wrapped(text) => compile(text).map(Test::Holds),
            Value::String(text) if is_pattern(text) && path.is_empty() => self.pattern(text, &place),
            literal => Ok(Test::Equals(raw::canonical(&literal.to_string()).into_owned())),
        };
        let test = test.map_err(|invalid| invalid.within(&place))?;
        self.conditions.push(Condition { place, subject: Subject::Field(path), test });
        Ok(())
    }

    fn payload_expression(&mut self, text: &str, place: &str) -> Result<Test, Invalid> {
        let expr = compile(text)?;
        if !expr.roots().iter().any(|root| root == "data") {
            return Ok(Test::Holds(expr));
        }
        let warning = Invalid::new(
            "this starts from .data, so it runs on the envelope, unless the payload has a `data` of its own",
        );
        self.warnings.push(warning.fix("write $data or $event to leave no doubt").within(place));
        Ok(Test::HoldsForData(expr))
    }

    fn pattern(&mut self, text: &str, place: &str) -> Result<Test, Invalid> {
        let build = |pattern: &str| {
            RegexBuilder::new(pattern).dot_matches_new_line(true).size_limit(MAX_COMPILED_PATTERN_BYTES).build()
        };
        // Alone first: `a)|(b` would compile once wrapped, and be anchored at one end only.
        let regex = build(text).and_then(|_| build(&format!("^(?:{text})$"))).map_err(|error| {
            let error = error.to_string();
            let cause = error.lines().last().unwrap_or_default().trim_start_matches("error: ");
            Invalid::new(format!("{text:?} is read as a pattern, and does not compile: {cause}"))
                .fix("put a backslash before each character that is meant as itself")
        })?;
        let warning = Invalid::new(format!("{text:?} is read as a pattern, which must cover the whole value"));
        self.warnings.push(warning.within(place));
        Ok(Test::Pattern(text.to_owned(), regex))
    }
}

fn is_pattern(text: &str) -> bool {
    text.contains(['\\', '[', '(', '|'])
        || text.contains(".*")
        || text.contains(".+")
        || text.starts_with('^')
        || text.ends_with('$')
}

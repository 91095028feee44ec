//! One entry of a filter's `correlate`: where its key comes from, and what it must be.

use std::borrow::Cow;

use serde_json::Value;

use super::parse::object;
use super::view::{View, compile, datum};
use crate::Invalid;
use crate::event::raw;
use crate::expr::Expr;

#[derive(Clone, Debug)]
pub(super) struct Correlation {
    pub name: usize,
    /// Where it is in the definition.
    pub place: String,
    from: Source,
    expect: Option<Expectation>,
}

#[derive(Clone, Debug, PartialEq)]
enum Source {
    /// Read straight from the event's text, without jq. Never empty.
    Path(Vec<String>),
    Expr(Expr),
}

#[derive(Clone, Debug)]
enum Expectation {
    Constant(String),
    Expr(Expr),
}

/// A key as it was found.
enum Found<'a> {
    Attribute(Cow<'a, str>),
    Json(Cow<'a, str>),
}

impl Correlation {
    pub fn parse(value: &Value, name: usize, place: String) -> Result<Correlation, Invalid> {
        let fields = object(value, &["from", "expect"])?;
        let from = fields.get("from").and_then(Value::as_str).map(str::trim).filter(|text| !text.is_empty());
        let from = from.ok_or_else(|| Invalid::new("a key needs a source").fix("write one such as ${ .data.order }"));
        let from = from.and_then(Source::parse).map_err(|invalid| invalid.within("from"))?;
        let expect = match fields.get("expect") {
            None | Some(Value::Null) => None,
            Some(Value::String(text)) if Expr::is_wrapped(text) => {
                Some(Expectation::Expr(compile(text).map_err(|invalid| invalid.within("expect"))?))
            }
            Some(constant) => Some(Expectation::Constant(raw::canonical_text(&constant.to_string()).into_owned())),
        };
        Ok(Correlation { name, place, from, expect })
    }

    pub fn reads_like(&self, other: &Correlation) -> bool {
        self.name == other.name && self.from == other.from
    }

    /// The key as canonical text, or nothing if it is not the expected one.
    pub fn read(&self, view: &View) -> Result<Option<Box<str>>, String> {
        let found = self.from.find(view)?.filter(|found| !matches!(found, Found::Json(json) if json == "null"));
        let found = found.ok_or("the event has no value for this key")?;
        let text = match &found {
            Found::Attribute(text) => Cow::Borrowed(&**text),
            Found::Json(json) => raw::canonical_text(json),
        };
        let expected = match &self.expect {
            None => true,
            Some(Expectation::Constant(constant)) => *constant == text,
            Some(Expectation::Expr(expr)) => {
                let input = match &found {
                    Found::Attribute(text) => (&**text).into(),
                    Found::Json(json) => datum(json)?,
                };
                let result = view.eval(expr, &input)?;
                result.as_bool().unwrap_or_else(|| !result.is_null() && raw::canonical_text(&result.to_json()) == text)
            }
        };
        Ok(expected.then(|| text.into()))
    }
}

impl Source {
    fn parse(text: &str) -> Result<Source, Invalid> {
        if text.chars().all(|character| character.is_alphanumeric() || matches!(character, '_' | '-')) {
            return Ok(Source::Path(vec![text.to_owned()]));
        }
        let expr = compile(text)?;
        Ok(expr
            .plain_path()
            .filter(|path| !path.is_empty())
            .map(<[_]>::to_vec)
            .map_or(Source::Expr(expr), Source::Path))
    }

    fn find<'a>(&self, view: &View<'a>) -> Result<Option<Found<'a>>, String> {
        match self {
            Source::Path(path) => Ok(follow(path, view)),
            Source::Expr(expr) => {
                let in_payload = |name: &String| !view.envelope_has(name) && view.members().get(name).is_some();
                let root = if expr.roots().first().is_some_and(in_payload) { view.payload() } else { view.envelope() };
                Ok(Some(Found::Json(view.eval(expr, &root?)?.to_json().into())))
            }
        }
    }
}

fn follow<'a>(path: &[String], view: &View<'a>) -> Option<Found<'a>> {
    let field = |path| view.field(path).map(|json| Found::Json(json.into()));
    let attribute = |name: &str| view.event.attribute(name).map(Found::Attribute);
    match path {
        [first, rest @ ..] if first == "data" => field(rest),
        // Attribute names were folded to lower case on the way in.
        [name] => attribute(name).or_else(|| field(path)).or_else(|| attribute(&name.to_ascii_lowercase())),
        [first, ..] if view.envelope_has(first) => None,
        _ => field(path),
    }
}

//! Data to and from JSON. Numbers keep every digit that they came with.

use std::fmt::{self, Write};

use hifijson::num::LexWrite as _;
use hifijson::str::LexAlloc as _;
use hifijson::token::{Expect, Lex};
use hifijson::{Error, SliceLexer};
use jaq_json::Num;
use serde_json::Value;

use super::datum::{Datum, Members, Nested};
use super::fuel::{self, Limit};
use crate::Invalid;

/// The largest value that a jq error shows in full.
const SHOWN_BYTES: usize = 100;

enum Unreadable {
    Syntax(Error),
    Past(Limit),
}

impl<E: Into<Error>> From<E> for Unreadable {
    fn from(error: E) -> Unreadable {
        Unreadable::Syntax(error.into())
    }
}

impl Datum {
    pub fn parse(json: &str) -> Result<Datum, Invalid> {
        fuel::charge_bytes(json.len());
        let mut lexer = SliceLexer::new(json.trim_start_matches('\u{feff}').as_bytes());
        let read = lexer.exactly_one(Lex::ws_peek, |next, lexer| read(next, lexer, Datum::MAX_DEPTH));
        read.map_err(|error| {
            let offset = json.len() - lexer.as_slice().len();
            Invalid::new(match error {
                Unreadable::Syntax(error) => format!("not JSON: {error} at byte {offset}"),
                Unreadable::Past(limit) => format!("the JSON goes past the limit of {limit} at byte {offset}"),
            })
        })
    }

    /// Compact JSON. As in jq, NaN is written as null and an infinity as the largest float.
    pub fn to_json(&self) -> String {
        fuel::charge_bytes(self.size());
        let mut json = String::with_capacity(self.size() + self.size() / 8);
        let _cannot_fail = write(self, &mut json);
        json
    }

    /// An integer beyond 64 bits becomes the nearest float; [`Datum::to_json`] keeps it exact.
    pub fn to_value(&self) -> Value {
        match self {
            Datum::Null => Value::Null,
            Datum::Bool(value) => (*value).into(),
            Datum::Number(Num::Int(int)) => (*int).into(),
            Datum::Number(_) => serde_json::from_str(&self.to_json()).unwrap_or_default(),
            Datum::String(text) => text.as_str().into(),
            Datum::Array(array) => array.children.iter().map(Datum::to_value).collect(),
            Datum::Object(object) => object.children.iter().map(|(key, value)| (&**key, value.to_value())).collect(),
        }
    }
}

impl From<&Value> for Datum {
    fn from(value: &Value) -> Datum {
        match value {
            Value::Null => Datum::Null,
            Value::Bool(value) => Datum::Bool(*value),
            Value::Number(number) => match number.as_i128() {
                Some(int) => Datum::Number(Num::from_integral(int)),
                None => number.as_f64().map_or(Datum::Null, Datum::from),
            },
            Value::String(text) => text.as_str().into(),
            Value::Array(items) => items.iter().map(Datum::from).collect(),
            Value::Object(members) => Datum::object(members.iter().map(|(key, value)| (key.as_str(), value.into()))),
        }
    }
}

fn read(next: u8, lexer: &mut SliceLexer, levels: usize) -> Result<Datum, Unreadable> {
    Ok(match next {
        b'n' | b't' | b'f' => lexer.null_or_bool().ok_or(Expect::Value)?.map_or(Datum::Null, Datum::Bool),
        b'0'..=b'9' | b'-' => match lexer.num_string().validated()?.0 {
            digits if digits.len() > Datum::MAX_DIGITS => return Err(Unreadable::Past(Limit::Digits)),
            digits => Num::from_str_radix(digits, 10)
                .map_or_else(|| Datum::Number(Num::Dec(digits.to_owned().into())), Datum::number),
        },
        b'"' => lexer.discarded().str_string()?.into_owned().into(),
        b'[' | b'{' if levels == 0 => return Err(Unreadable::Past(Limit::Depth)),
        b'[' => {
            let mut array = Nested::new(Vec::new());
            lexer
                .discarded()
                .seq(b']', Lex::ws_peek, |next, lexer| read(next, lexer, levels - 1).map(|item| array.push(item)))?;
            Datum::Array(array.into())
        }
        b'{' => {
            let mut object = Nested::new(Members::default());
            lexer.discarded().seq(b'}', Lex::ws_peek, |_, lexer| {
                lexer.expect(Lex::ws_peek, b'"').ok_or(Expect::String)?;
                let key = lexer.str_string()?;
                lexer.expect(Lex::ws_peek, b':').ok_or(Expect::Colon)?;
                object.insert(key.into(), read(lexer.ws_peek().ok_or(Expect::Value)?, lexer, levels - 1)?);
                Ok::<(), Unreadable>(())
            })?;
            Datum::Object(object.into())
        }
        _ => return Err(Expect::Value.into()),
    })
}

fn write(datum: &Datum, out: &mut impl Write) -> fmt::Result {
    fuel::charge(1);
    datum.charge_digits();
    match datum {
        Datum::Null => out.write_str("null"),
        Datum::Bool(value) => write!(out, "{value}"),
        Datum::Number(Num::Float(float)) => write!(out, "{}", Value::from(float.clamp(f64::MIN, f64::MAX))),
        Datum::Number(number) => write!(out, "{number}"),
        Datum::String(text) => write_string(text, out),
        Datum::Array(array) => {
            out.write_char('[')?;
            for (position, item) in array.children.iter().enumerate() {
                out.write_str(if position == 0 { "" } else { "," })?;
                write(item, out)?;
            }
            out.write_char(']')
        }
        Datum::Object(object) => {
            out.write_char('{')?;
            for (position, (key, value)) in object.children.iter().enumerate() {
                out.write_str(if position == 0 { "" } else { "," })?;
                write_string(key, out)?;
                out.write_char(':')?;
                write(value, out)?;
            }
            out.write_char('}')
        }
    }
}

fn write_string(text: &str, out: &mut impl Write) -> fmt::Result {
    if text.bytes().any(|byte| byte < b' ' || byte == b'"' || byte == b'\\') {
        fuel::charge(text.len() / 8);
        return out.write_str(&serde_json::to_string(text).map_err(|_| fmt::Error)?);
    }
    ["\"", text, "\""].into_iter().try_for_each(|part| out.write_str(part))
}

/// JSON. Inside an evaluation this is how jaq words its errors, and there a large value is named and not shown.
impl fmt::Display for Datum {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if fuel::is_running() && self.size() > SHOWN_BYTES {
            write!(f, "a large {}", self.kind())
        } else {
            write(self, f)
        }
    }
}

impl fmt::Debug for Datum {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write(self, f)
    }
}

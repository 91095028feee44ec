//! The functions that an expression may call: jaq's, less those that reach outside or cannot be charged fuel, plus ours.

use std::sync::LazyLock;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use jaq_core::load::parse::Def;
use jaq_core::native::{Fun, bome, unary, v};
use jaq_core::{Error, Native, RunPtr, ValR, ValT};
use rustc_hash::FxHashMap;

use super::fuel::{self, Fueled, Limit};
use super::syntax::{self, Name, PATH_GUARD, Uses};
use super::{Datum, indexing, patterns};

/// jaq's functions that read the environment, the clock or the host's zone, write to the log or stop the process;
/// that take a time set by a number, or long to set up; and that we replace under another name.
const LEFT_OUT: &str = "env now halt halt_error debug debug_empty stderr stderr_empty localtime strflocaltime \
    jn yn escape_html unescape_html @htmld matches split_matches split_ scan_ capture_of_match";
/// jaq's functions that `library.jq` wraps, and the names by which it calls them.
const WRAPPED: [(&str, &str); 4] =
    [("reverse", "reverse_"), ("ltrimstr", "ltrimstr_"), ("rtrimstr", "rtrimstr_"), ("strftime", "strftime_")];

pub enum Function {
    Defined(Def, Uses<'static>),
    /// Made on demand, as jaq's natives cannot be cloned.
    Native,
}

pub static FUNCTIONS: LazyLock<FxHashMap<Name<'static>, Function>> = LazyLock::new(|| {
    let ours = jaq_core::load::parse(include_str!("library.jq"), |parser| parser.defs()).expect("library.jq parses");
    let theirs = jaq_core::defs().chain(jaq_std::defs()).filter(|def| is_offered(def.name));
    let defined = theirs.chain(ours).map(|mut def| {
        let uses = syntax::prepare(&mut def.body).expect("the library is within the limits");
        ((def.name, def.args.len()), Function::Defined(def, uses))
    });
    defined.chain(natives().map(|(name, args, _)| ((name, args.len()), Function::Native))).collect()
});

fn is_offered(name: &str) -> bool {
    !LEFT_OUT.split(' ').any(|left_out| left_out == name)
}

/// Where two have one name, jaq calls the first.
pub fn natives() -> impl Iterator<Item = Fun<Fueled>> {
    let theirs = jaq_core::funs().chain(jaq_std::funs()).filter(|(name, ..)| is_offered(name));
    let renamed = theirs.map(|(name, args, native)| {
        (WRAPPED.iter().find(|(wrapped, _)| *wrapped == name).map_or(name, |(_, inner)| inner), args, native)
    });
    let ours = OURS.iter().map(|(name, arity, run)| (*name, v(*arity), Native::<Fueled>::new(*run)));
    ours.chain([path_guard()]).chain(renamed)
}

/// Passes its input on, and ends the evaluation if the path that is being traced has grown too long.
fn path_guard() -> Fun<Fueled> {
    let guard = Native::<Fueled>::new(|cv| bome(Ok(cv.1))).with_update(|cv, update| update(cv.1)).with_paths(|cv| {
        let length = cv.1.1.iter().count();
        fuel::charge(length / 8);
        fuel::require(length <= Datum::MAX_DEPTH, Limit::Depth);
        jaq_core::box_iter::box_once(Ok(cv.1))
    });
    (PATH_GUARD, v(0), guard)
}

const OURS: &[(&str, usize, RunPtr<Fueled>)] = &[
    ("null", 0, |_| bome(Ok(Datum::Null))),
    ("true", 0, |_| bome(Ok(true.into()))),
    ("false", 0, |_| bome(Ok(false.into()))),
    ("nan", 0, |_| bome(Ok(f64::NAN.into()))),
    ("infinite", 0, |_| bome(Ok(f64::INFINITY.into()))),
    ("not", 0, |cv| bome(Ok((!ValT::as_bool(&cv.1)).into()))),
    ("type", 0, |cv| bome(Ok(cv.1.kind().into()))),
    ("length", 0, |cv| bome(length(cv.1))),
    ("brief_", 0, |cv| bome(Ok(cv.1.to_string().into()))),
    ("tonumber", 0, |cv| bome(to_number(cv.1))),
    ("tojson", 0, |cv| bome(Ok(cv.1.to_json().into()))),
    ("fromjson", 0, |cv| bome(text(&cv.1).and_then(|json| Datum::parse(json).map_err(Error::str)))),
    ("decode_base64", 0, |cv| bome(decode_base64(&cv.1))),
    ("delpaths", 1, |cv| unary(cv, indexing::delete_paths)),
    ("has", 1, |cv| unary(cv, has)),
    ("contains", 1, |cv| unary(cv, contains)),
    ("indices", 1, |cv| unary(cv, |whole, part| indices(&whole, &part))),
    ("join", 1, |cv| unary(cv, |items, separator| join(items, &separator))),
    ("test", 2, |cv| binary(cv, patterns::test)),
    ("pieces_", 2, |cv| binary(cv, patterns::pieces)),
];

fn binary<'a>(
    (mut context, input): jaq_core::Cv<'a, Fueled>,
    function: fn(&Datum, &Datum, &Datum) -> ValR<Datum>,
) -> jaq_core::ValXs<'a, Datum> {
    let second = context.pop_var();
    bome(function(&input, &context.pop_var(), &second))
}

/// A string that is about to be read through.
pub fn text(value: &Datum) -> ValR<&str, Datum> {
    let text = value.as_str().ok_or_else(|| Error::typ(value.clone(), "string"))?;
    fuel::charge_bytes(text.len());
    Ok(text)
}

fn length(value: Datum) -> ValR<Datum> {
    Ok(match &value {
        Datum::Null => 0usize.into(),
        Datum::Bool(_) => return Err(Error::str(format_args!("{value} has no length"))),
        Datum::Number(_) if value < 0usize.into() => return -value,
        Datum::Number(_) => value,
        Datum::String(_) => text(&value)?.chars().count().into(),
        Datum::Array(array) => array.children.len().into(),
        Datum::Object(object) => object.children.len().into(),
    })
}

/// As in jq, it takes more than JSON does: `"09"` from a date, `"+1"`, `".5"` and `"5."`.
fn to_number(value: Datum) -> ValR<Datum> {
    let refusal = || Error::str(format_args!("cannot read {value} as a number"));
    let written = match value {
        Datum::Number(_) => return Ok(value),
        Datum::String(_) => text(&value)?.trim(),
        _ => return Err(refusal()),
    };
    let sign = if written.starts_with('-') { "-" } else { "" };
    let unsigned = written.strip_prefix(['-', '+']).unwrap_or(written);
    let starts_with_digit = |text: &str| text.starts_with(|c: char| c.is_ascii_digit());
    if !starts_with_digit(unsigned.strip_prefix('.').unwrap_or(unsigned)) {
        return Err(refusal());
    }
    let digits = unsigned.strip_suffix('.').unwrap_or(unsigned).trim_start_matches('0');
    let zero = if starts_with_digit(digits) { "" } else { "0" };
    Datum::parse(&format!("{sign}{zero}{digits}")).map_err(|_| refusal())
}

/// Padding is optional, as in jq: the parts of a JSON Web Token have none.
fn decode_base64(encoded: &Datum) -> ValR<Datum> {
    let bytes = STANDARD_NO_PAD
        .decode(text(encoded)?.trim_end_matches('='))
        .map_err(|_| Error::typ(encoded.clone(), "base64"))?;
    Ok(String::from_utf8_lossy(&bytes).into_owned().into())
}

fn has(container: Datum, key: Datum) -> ValR<Datum> {
    Ok(Datum::Bool(match (&container, key.as_f64()) {
        (Datum::Null, _) => false,
        (Datum::Object(_), None) => container.get(text(&key)?).is_some(),
        (Datum::Array(array), Some(index)) => (0.0..array.children.len() as f64).contains(&index),
        _ => return Err(Error::index(container, key)),
    }))
}

fn contains(whole: Datum, part: Datum) -> ValR<Datum> {
    if whole.kind() != part.kind() {
        return Err(Error::str(format_args!("cannot check whether {whole} contains {part}")));
    }
    Ok(includes(&whole, &part).into())
}

fn includes(whole: &Datum, part: &Datum) -> bool {
    fuel::charge(1);
    match (whole, part) {
        (Datum::String(whole), Datum::String(part)) => {
            fuel::charge_bytes(whole.len() + part.len());
            whole.contains(part.as_str())
        }
        (Datum::Array(whole), Datum::Array(part)) => {
            part.children.iter().all(|wanted| whole.children.iter().any(|item| includes(item, wanted)))
        }
        (Datum::Object(_), Datum::Object(part)) => part.children.iter().all(|(key, wanted)| {
            fuel::charge_bytes(key.len());
            whole.get(key).is_some_and(|member| includes(member, wanted))
        }),
        _ => whole == part,
    }
}

fn indices(whole: &Datum, part: &Datum) -> ValR<Datum> {
    match whole {
        Datum::Null => Ok(Datum::Null),
        Datum::String(whole) => {
            let part = text(part)?;
            let starts_here = |byte: usize| {
                fuel::charge(usize::from(byte.is_multiple_of(8)) + part.len() / 256);
                !part.is_empty() && whole[byte..].starts_with(part)
            };
            let starts = whole.char_indices().enumerate().filter(|(_, (byte, _))| starts_here(*byte));
            Ok(starts.map(|(position, _)| position.into()).collect())
        }
        Datum::Array(whole) => {
            let run = part.as_array().unwrap_or(std::slice::from_ref(part));
            fuel::charge(whole.children.len());
            let starts = whole.children.windows(run.len().max(1)).enumerate().filter(|(_, window)| *window == run);
            Ok(starts.map(|(position, _)| position.into()).collect())
        }
        _ => Err(Error::index(whole.clone(), part.clone())),
    }
}

fn join(items: Datum, separator: &Datum) -> ValR<Datum> {
    items.values().enumerate().try_fold(Datum::from(""), |joined, (position, item)| {
        let item = match item? {
            nested @ (Datum::Array(_) | Datum::Object(_)) => return Err(Error::typ(nested, "text to join")),
            Datum::Null => Datum::Null,
            scalar => scalar.into_string(),
        };
        (if position == 0 { joined } else { (joined + separator.clone())? }) + item
    })
}

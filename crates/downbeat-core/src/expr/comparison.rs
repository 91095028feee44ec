//! Finds the `SOMETHING == literal` that an expression starts with. While that is false, the whole of it is.

use jaq_core::load::lex::StrPart;
use jaq_core::load::parse::{BinaryOp, Term};
use jaq_core::load::span;
use jaq_core::ops::Cmp;

use super::Datum;

pub struct Comparison {
    /// The jq on the left of `==`.
    pub left: Box<str>,
    pub literal: Datum,
}

/// `term` is what `text` parsed to.
pub fn find(text: &str, term: &Term<&str>, parses: impl Fn(&str) -> bool) -> Option<Comparison> {
    let right = match term {
        Term::BinOp(first, BinaryOp::And, _) => return find(text, first, parses),
        Term::BinOp(_, BinaryOp::Cmp(Cmp::Eq), right) => right,
        _ => return None,
    };
    let (written, literal) = match &**right {
        Term::Num(written) => (*written, Datum::parse(written).ok()?),
        Term::Call(written @ ("true" | "false"), arguments) if arguments.is_empty() => {
            (*written, Datum::Bool(*written == "true"))
        }
        Term::Str(None, parts) => match parts[..] {
            [StrPart::Str(written)] => (written, written.into()),
            _ => return None,
        },
        _ => return None,
    };
    // A term does not know its own text. Before the left side there can only be brackets that close after it.
    let (before, _) = text[..span(text, written).start].rsplit_once("==")?;
    let mut unbracketed = std::iter::successors(Some(before), |left| left.trim_start().strip_prefix('('));
    Some(Comparison { left: unbracketed.find(|left| parses(left))?.trim().into(), literal })
}

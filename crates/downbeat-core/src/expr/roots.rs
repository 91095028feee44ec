//! Which names an expression looks up directly in its input. That tells an event filter what `.` was meant to be.

use jaq_core::load::lex::StrPart;
use jaq_core::load::parse::{BinaryOp, Term};

use super::syntax::key;

/// Functions whose argument runs on the parts of their input, and not on the input itself.
const MAPPING: [&str; 9] =
    ["map", "map_values", "with_entries", "sort_by", "group_by", "unique_by", "min_by", "max_by", "walk"];

pub fn find(term: &Term<&str>, roots: &mut Vec<String>) {
    let same_input: Vec<&Term<&str>> = match term {
        Term::Path(base, path) if matches!(**base, Term::Id) => {
            return roots.extend(path.0.first().and_then(key));
        }
        Term::BinOp(left, BinaryOp::Pipe(None), right) if matches!(**left, Term::Id) => vec![right],
        Term::BinOp(left, BinaryOp::Pipe(None), _) => vec![left],
        Term::BinOp(left, _, right) => vec![left, right],
        Term::Path(inner, _)
        | Term::Arr(Some(inner))
        | Term::Neg(inner)
        | Term::Label(_, inner)
        | Term::Fold(_, inner, ..)
        | Term::TryCatch(inner, _)
        | Term::Def(_, inner) => vec![inner],
        Term::IfThenElse(branches, otherwise) => {
            branches.iter().flat_map(|(when, then)| [when, then]).chain(otherwise.as_deref()).collect()
        }
        Term::Obj(members) => members.iter().filter_map(|(_, value)| value.as_ref()).collect(),
        Term::Str(_, pieces) => {
            pieces.iter().filter_map(|piece| if let StrPart::Term(term) = piece { Some(term) } else { None }).collect()
        }
        Term::Call("any" | "all", arguments) if arguments.len() == 1 => Vec::new(),
        Term::Call(name, arguments) if !MAPPING.contains(name) => arguments.iter().take(1).collect(),
        _ => Vec::new(),
    };
    same_input.into_iter().for_each(|inner| find(inner, roots));
}

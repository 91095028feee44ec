//! One pass over a parsed expression: notes what it uses, and reshapes it so that jaq's stack stays bounded.
//!
//! Stack depth is checked only while jaq runs a term, and not while it frees a linked list, which it does by
//! recursion, so the two lists that a loop could lengthen without end are kept short: paths, and closures.

use std::mem::take;

use jaq_core::load::lex::StrPart;
use jaq_core::load::parse::{BinaryOp, Def, Pattern, Term};
use jaq_core::ops::Math;
use jaq_core::path::Part;

use crate::Invalid;

/// A name that no expression can write.
pub const PATH_GUARD: &str = "!guard";
const MAX_PATH_PARTS: usize = 64;
const MAX_PARTS_IN_ALL: usize = 2000;
/// jaq adds up the parts of an object or a string in a chain as deep as they are many. More than this are halved.
const PARTS_IN_A_CHAIN: usize = 8;

/// A function's name and arity.
pub type Name<'a> = (&'a str, usize);

/// It may list more than is needed: a local name is not told from a global one.
#[derive(Default)]
pub struct Uses<'a> {
    pub functions: Vec<Name<'a>>,
    /// With their `$`.
    pub variables: Vec<&'a str>,
    longest_path: usize,
    path_parts: usize,
}

pub fn prepare<'a>(term: &mut Term<&'a str>) -> Result<Uses<'a>, Invalid> {
    let mut uses = Uses::default();
    uses.term(term);
    if uses.longest_path > MAX_PATH_PARTS || uses.path_parts > MAX_PARTS_IN_ALL {
        let limit = format!("{MAX_PATH_PARTS} parts in a path or pattern and {MAX_PARTS_IN_ALL} in all");
        return Err(Invalid::new(format!("the expression goes past the limit of {limit}")));
    }
    Ok(uses)
}

/// The keys of an expression that is no more than `.a.b.c`.
pub fn plain_path(term: &Term<&str>) -> Option<Box<[String]>> {
    match term {
        Term::Id => Some(Box::default()),
        Term::Path(root, path) if matches!(**root, Term::Id) => path.0.iter().map(key).collect(),
        _ => None,
    }
}

/// The name in a step such as `.a` or `["a"]`.
pub fn key<O>((part, _): &(Part<Term<&str>>, O)) -> Option<String> {
    match part {
        Part::Index(Term::Str(None, parts)) => match parts[..] {
            [StrPart::Str(key)] => Some(key.to_owned()),
            _ => None,
        },
        _ => None,
    }
}

fn pipe<'a>(first: Term<&'a str>, second: Term<&'a str>) -> Term<&'a str> {
    Term::BinOp(first.into(), BinaryOp::Pipe(None), second.into())
}

fn split_commas<'a>(term: Term<&'a str>, items: &mut Vec<Term<&'a str>>) {
    match term {
        Term::BinOp(left, BinaryOp::Comma, right) => {
            [left, right].into_iter().for_each(|side| split_commas(*side, items))
        }
        item => items.push(item),
    }
}

/// A long list becomes a shallow tree, which takes little stack to run.
fn join_commas<'a>(items: &mut [Term<&'a str>]) -> Term<&'a str> {
    if let [only] = items {
        return take(only);
    }
    let (left, right) = items.split_at_mut(items.len() / 2);
    Term::BinOp(join_commas(left).into(), BinaryOp::Comma, join_commas(right).into())
}

impl<'a> Uses<'a> {
    fn terms<'t>(&mut self, terms: impl IntoIterator<Item = &'t mut Term<&'a str>>)
    where
        'a: 't,
    {
        terms.into_iter().for_each(|term| self.term(term));
    }

    fn term(&mut self, term: &mut Term<&'a str>) {
        match term {
            Term::Id | Term::Recurse | Term::Num(_) | Term::Break(_) => {}
            Term::Var(name) => self.variables.push(name),
            Term::Call(name, arguments) => {
                self.functions.push((name, arguments.len()));
                self.terms(arguments);
            }
            Term::Obj(members) if members.len() > PARTS_IN_A_CHAIN => {
                *term = self.sum_of_halves(take(members), Term::Obj);
            }
            Term::Str(format, parts) if parts.len() > PARTS_IN_A_CHAIN => {
                *term = self.sum_of_halves(take(parts), |half| Term::Str(*format, half));
            }
            Term::Str(format, parts) => {
                self.functions.extend(format.map(|format| (format, 0)));
                self.terms(
                    parts.iter_mut().filter_map(|part| if let StrPart::Term(term) = part { Some(term) } else { None }),
                );
            }
            Term::Arr(items) => self.terms(items.as_deref_mut()),
            Term::Obj(members) => self.terms(members.iter_mut().flat_map(|(key, value)| value.iter_mut().chain([key]))),
            Term::Neg(inner) | Term::Label(_, inner) => self.term(inner),
            Term::BinOp(_, BinaryOp::Comma, _) => {
                let mut items = Vec::new();
                split_commas(take(term), &mut items);
                self.terms(&mut items);
                *term = join_commas(&mut items);
            }
            Term::BinOp(left, operator, right) => {
                if let BinaryOp::Pipe(Some(pattern)) = operator {
                    self.pattern(pattern, 0);
                }
                self.terms([&mut **left, right]);
            }
            Term::Fold(_, items, pattern, arguments) => {
                self.pattern(pattern, 0);
                self.terms(arguments.iter_mut().chain([&mut **items]));
                arguments.get_mut(1).into_iter().for_each(|update| self.guard(update));
            }
            Term::TryCatch(attempt, handler) => self.terms(handler.as_deref_mut().into_iter().chain([&mut **attempt])),
            Term::IfThenElse(branches, otherwise) => {
                self.terms(branches.iter_mut().flat_map(|(test, then)| [test, then]).chain(otherwise.as_deref_mut()));
            }
            Term::Def(definitions, body) => {
                definitions.iter_mut().for_each(|definition| self.definition(definition));
                self.term(body);
            }
            Term::Path(root, path) => {
                self.longest_path = self.longest_path.max(path.0.len());
                self.path_parts += path.0.len();
                self.term(root);
                for (part, _) in &mut path.0 {
                    match part {
                        Part::Index(index) => self.term(index),
                        Part::Range(from, to) => self.terms(from.iter_mut().chain(to)),
                    }
                }
            }
        }
    }

    fn sum_of_halves<T>(&mut self, mut parts: Vec<T>, make: impl Fn(Vec<T>) -> Term<&'a str>) -> Term<&'a str> {
        let (mut second, mut first) = (make(parts.split_off(parts.len() / 2)), make(parts));
        self.terms([&mut first, &mut second]);
        Term::BinOp(first.into(), BinaryOp::Math(Math::Add), second.into())
    }

    fn definition(&mut self, definition: &mut Def<&'a str>) {
        self.term(&mut definition.body);
        self.guard(&mut definition.body);
        // A tail call that passes a filter would chain closures without using stack, so it is made an ordinary call.
        if definition.args.iter().any(|argument| !argument.starts_with('$')) {
            definition.body = pipe(take(&mut definition.body), Term::Id);
        }
    }

    fn guard(&mut self, repeated: &mut Term<&'a str>) {
        self.functions.push((PATH_GUARD, 0));
        *repeated = pipe(Term::Call(PATH_GUARD, Vec::new()), take(repeated));
    }

    fn pattern(&mut self, pattern: &mut Pattern<&'a str>, depth: usize) {
        self.longest_path = self.longest_path.max(depth);
        self.path_parts += 1;
        match pattern {
            Pattern::Var(_) => {}
            Pattern::Arr(items) => items.iter_mut().for_each(|item| self.pattern(item, depth + 1)),
            Pattern::Obj(members) => members.iter_mut().for_each(|(key, member)| {
                self.term(key);
                self.pattern(member, depth + 1);
            }),
        }
    }
}

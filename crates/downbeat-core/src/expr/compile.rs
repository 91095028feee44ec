//! From text to a jaq program that holds only the functions that it uses, about a hundredth of the whole library.

use std::sync::OnceLock;

use jaq_core::compile::Undefined;
use jaq_core::load::parse::{Def, Term};
use jaq_core::load::{Arena, File, Lexer, Loader, Parser};

use super::comparison::{self, Comparison};
use super::fuel::Fueled;
use super::library::{self, FUNCTIONS, Function};
use super::roots;
use super::syntax::{self, Name, Uses};
use crate::Invalid;

const MAX_TEXT_BYTES: usize = 16 << 10;
/// jaq's parser and compiler recurse once or twice a token. Past this many, they get a stack of their own.
const TOKENS_ON_ANY_STACK: usize = 40;
const STACK_BYTES_PER_TOKEN: usize = 32 << 10;
/// What the expression is called while it is compiled, as the last of the definitions.
const MAIN: &str = "expression_";

pub struct Compiled {
    pub text: Box<str>,
    pub plain_path: Option<Box<[String]>>,
    pub roots: Vec<String>,
    pub comparison: OnceLock<Option<Comparison>>,
    /// Those that it uses, in the order in which `filter` takes them.
    pub variables: Box<[Variable]>,
    pub filter: jaq_core::Filter<Fueled>,
}

pub struct Variable {
    pub name: String,
    /// Its place among all that were offered.
    pub position: usize,
}

pub fn compile(text: &str, variables: &[&str]) -> Result<Compiled, Invalid> {
    if text.len() > MAX_TEXT_BYTES {
        let cause = format!("the expression goes past the limit of {} KiB", MAX_TEXT_BYTES >> 10);
        return Err(Invalid::new(cause).fix("split it over several tasks"));
    }
    with_stack_for(text, || build(text, variables))
        .unwrap_or_else(|| Err(Invalid::new("the expression is too large to compile").fix("make it shorter")))
}

pub fn leading_comparison(text: &str) -> Option<Comparison> {
    with_stack_for(text, || comparison::find(text, &parse(text).ok()?, |left| parse(left).is_ok()))?
}

/// Calls `read` on a stack that is deep enough to parse and compile `text`. Nothing if there is no such thread.
fn with_stack_for<T: Send>(text: &str, read: impl FnOnce() -> T + Send) -> Option<T> {
    let most_tokens = text.split(|c: char| !c.is_ascii_alphanumeric()).count();
    if most_tokens <= TOKENS_ON_ANY_STACK {
        return Some(read());
    }
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().stack_size((1 << 20) + most_tokens * STACK_BYTES_PER_TOKEN);
        thread.spawn_scoped(scope, read).ok()?.join().ok()
    })
}

fn build(text: &str, offered: &[&str]) -> Result<Compiled, Invalid> {
    let mut body = parse(text)?;
    let plain_path = syntax::plain_path(&body);
    let mut roots = Vec::new();
    roots::find(&body, &mut roots);
    let mut needs = Needs::default();
    needs.add(&syntax::prepare(&mut body)?);
    needs.definitions.push(Def { name: MAIN, args: Vec::new(), body });

    let is_used = |name: &str| needs.variables.iter().any(|used| used[1..] == *name);
    let used = offered.iter().enumerate().filter(|(_, name)| is_used(name));
    let variables: Box<[_]> = used.map(|(position, name)| Variable { name: (*name).to_owned(), position }).collect();
    let names: Vec<String> = variables.iter().map(|variable| format!("${}", variable.name)).collect();

    let arena = Arena::default();
    let modules = Loader::new(needs.definitions).load(&arena, File { code: MAIN, path: () });
    let natives = needs.has_natives.then(library::natives).into_iter().flatten();
    let filter = jaq_core::Compiler::<&str, Fueled>::default()
        .with_funs(natives.filter(|(name, args, _)| needs.functions.contains(&(name, args.len()))).collect::<Vec<_>>())
        .with_global_vars(names.iter().map(String::as_str))
        .compile(modules.map_err(|_| Invalid::new("the expression cannot be loaded"))?)
        .map_err(|errors| {
            let first = errors.iter().flat_map(|(_, errors)| errors).next();
            first.map_or_else(Invalid::default, |(name, what)| undefined(name, what, offered))
        })?;
    Ok(Compiled { text: text.into(), plain_path, roots, comparison: OnceLock::new(), variables, filter })
}

fn parse(text: &str) -> Result<Term<&str>, Invalid> {
    let mistake = |expected: &str, found: &str| {
        let rest = &text[jaq_core::load::span(text, found).start..];
        let place = match rest.chars().take(20).collect::<String>() {
            start if start.is_empty() => "at the end".to_owned(),
            start => format!("at {start:?}"),
        };
        let expected = if expected == "nothing" { "an operator or the end" } else { expected };
        Invalid::new(format!("invalid jq: expected {expected} {place}"))
    };
    let tokens = Lexer::new(text).lex().map_err(|errors| mistake(errors[0].0.as_str(), errors[0].1))?;
    Parser::new(&tokens).parse(Parser::term).map_err(|errors| {
        let (expected, found) = &errors[0];
        mistake(expected.as_str(), jaq_core::load::lex::Token::opt_as_str(*found, text))
    })
}

/// The part of the library that an expression reaches, each definition after those that it calls.
#[derive(Default)]
struct Needs<'a> {
    functions: Vec<Name<'a>>,
    definitions: Vec<Def<&'a str>>,
    variables: Vec<&'a str>,
    has_natives: bool,
}

impl<'a> Needs<'a> {
    fn add(&mut self, uses: &Uses<'a>) {
        self.variables.extend(&uses.variables);
        for name in &uses.functions {
            let Some(function) = FUNCTIONS.get(name).filter(|_| !self.functions.contains(name)) else { continue };
            self.functions.push(*name);
            match function {
                Function::Native => self.has_natives = true,
                Function::Defined(definition, uses) => {
                    self.add(uses);
                    self.definitions.push(definition.clone());
                }
            }
        }
    }
}

fn undefined(name: &str, what: &Undefined, variables: &[&str]) -> Invalid {
    match what {
        Undefined::Var if name == "$now" => {
            Invalid::new("there is no `now` here").fix("use a time that is in the data, such as an event's")
        }
        Undefined::Var if variables.is_empty() => Invalid::new(format!("there is no variable {name} here")),
        Undefined::Var => {
            let known: Vec<String> = variables.iter().map(|variable| format!("${variable}")).collect();
            Invalid::unknown("variable", name, &known.iter().map(String::as_str).collect::<Vec<_>>())
        }
        Undefined::Filter(arity) => {
            let nearest = FUNCTIONS.keys().min_by_key(|known| (strsim::levenshtein(name, known.0), **known));
            let invalid = Invalid::new(format!("unknown jq function {name}/{arity}"));
            match nearest.filter(|known| strsim::levenshtein(name, known.0) <= name.len() / 4) {
                Some((known, arity)) => invalid.fix(format!("did you mean {known}/{arity}?")),
                None => invalid
                    .fix("put text in double quotes and a dot before a field; nothing outside the input can be read"),
            }
        }
        other => Invalid::new(format!("unknown {} {name}", other.as_str())),
    }
}

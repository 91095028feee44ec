//! jq's regular expressions, compiled once and charged fuel.

use std::cell::RefCell;
use std::rc::Rc;

use jaq_core::{Error, ValR};
use regex::{Captures, Regex, RegexBuilder};
use regex_syntax::hir::{Hir, HirKind};
use rustc_hash::FxHashMap;

use super::library::text;
use super::{Datum, fuel};

const MAX_PATTERN_BYTES: usize = 1024;
const MAX_COMPILED_BYTES: usize = 4 << 20;
const MAX_NESTING: u32 = 32;
const CACHED: usize = 64;
const WORST_STEPS_TO_COMPILE: usize = 100_000;
/// How many pairs of a character and a pattern position the slowest engine tests in one step.
const PLACES_PER_STEP: usize = 4;
/// A search cannot be stopped midway. It is begun if it would fit while being this much faster than its worst case.
const BENEFIT_OF_DOUBT: usize = 8;

struct Pattern {
    regex: Regex,
    /// How many places in it a search may be at, at once.
    places: usize,
}

thread_local! {
    static CACHE: RefCell<FxHashMap<String, Rc<Pattern>>> = RefCell::default();
}

fn places(pattern: &Hir) -> usize {
    match pattern.kind() {
        HirKind::Literal(literal) => literal.0.len(),
        HirKind::Repetition(repeat) => {
            places(&repeat.sub).saturating_mul(repeat.max.unwrap_or(repeat.min).max(1) as usize)
        }
        kind => kind.subs().iter().map(places).fold(1, usize::saturating_add),
    }
}

fn compile(pattern: &str, flags: &str) -> ValR<Rc<Pattern>, Datum> {
    if pattern.len() > MAX_PATTERN_BYTES {
        return Err(Error::str(format_args!("the regex goes past the limit of {MAX_PATTERN_BYTES} bytes")));
    }
    if let Some(flag) = flags.chars().find(|flag| !"gnixspl".contains(*flag)) {
        return Err(Error::str(format_args!("unknown regex flag {flag:?}")));
    }
    let modes = [('i', "(?i)"), ('x', "(?x)"), ('p', "(?s)")].into_iter().filter(|(flag, _)| flags.contains(*flag));
    let source: String = modes.map(|(_, mode)| mode).chain([pattern]).collect();
    if let Some(known) = CACHE.with_borrow(|cache| cache.get(&source).cloned()) {
        return Ok(known);
    }
    let compiled = fuel::timed(WORST_STEPS_TO_COMPILE, || {
        let regex = RegexBuilder::new(&source).size_limit(MAX_COMPILED_BYTES).nest_limit(MAX_NESTING).build()?;
        Ok(Rc::new(Pattern { regex, places: regex_syntax::parse(&source).map_or(1, |parsed| places(&parsed)) }))
    });
    let compiled = compiled.map_err(|error: regex::Error| Error::str(format_args!("invalid regex: {error}")))?;
    CACHE.with_borrow_mut(|cache| {
        if cache.len() >= CACHED {
            cache.clear();
        }
        cache.insert(source, compiled.clone());
    });
    Ok(compiled)
}

impl Pattern {
    fn search<T>(&self, bytes: usize, search: impl FnOnce() -> T) -> T {
        let worst_steps = bytes.saturating_mul(self.places) / PLACES_PER_STEP;
        fuel::require_room(worst_steps, BENEFIT_OF_DOUBT);
        fuel::timed(worst_steps, search)
    }

    /// The whole match and each group. `offset` is how many characters come before the match.
    fn describe(&self, found: &Captures, offset: usize) -> Datum {
        let whole = found.get_match();
        let group = |(group, name): (Option<regex::Match>, Option<&str>)| {
            let before = |group: regex::Match| whole.as_str()[..group.start() - whole.start()].chars().count();
            fuel::charge_bytes(whole.len());
            Datum::object([
                ("offset", group.map_or(Datum::from(-1isize), |group| (offset + before(group)).into())),
                ("length", group.map_or(0, |group| group.as_str().chars().count()).into()),
                ("string", group.map_or(Datum::Null, |group| group.as_str().into())),
                ("name", name.map_or(Datum::Null, Datum::from)),
            ])
        };
        found.iter().zip(self.regex.capture_names()).map(group).collect()
    }
}

fn flag_text(flags: &Datum) -> ValR<&str, Datum> {
    if flags.is_null() { Ok("") } else { text(flags) }
}

pub fn test(input: &Datum, pattern: &Datum, flags: &Datum) -> ValR<Datum> {
    let (input, pattern) = (text(input)?, compile(text(pattern)?, flag_text(flags)?)?);
    Ok(pattern.search(input.len(), || pattern.regex.is_match(input)).into())
}

/// The input in pieces: the text before a match, the match as an array of its groups, and so on to the last text.
pub fn pieces(input: &Datum, pattern: &Datum, flags: &Datum) -> ValR<Datum> {
    let (input, flags) = (text(input)?, flag_text(flags)?);
    let pattern = compile(text(pattern)?, flags)?;
    let (every, skip_empty) = (flags.contains('g'), flags.contains('n'));
    let mut matches = pattern.regex.captures_iter(input);
    let (mut pieces, mut end, mut offset) = (Vec::new(), 0, 0);
    while let Some(found) = pattern.search(input.len() - end, || matches.next()) {
        let whole = found.get_match();
        fuel::charge(1);
        if skip_empty && whole.is_empty() {
            continue;
        }
        let between = &input[end..whole.start()];
        offset += between.chars().count();
        pieces.extend([between.into(), pattern.describe(&found, offset)]);
        offset += whole.as_str().chars().count();
        end = whole.end();
        if !every {
            break;
        }
    }
    Ok(pieces.into_iter().chain([input[end..].into()]).collect())
}

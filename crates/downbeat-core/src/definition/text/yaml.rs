//! Definitions written as YAML 1.2.

use serde_json::Value;
use serde_saphyr::granit_parser::{Parser, ScalarStyle};
use serde_saphyr::{MessageFormatter, UserMessageFormatter, alias_limits, budget, options};

use super::MAX_ENTRY_BYTES;
use super::strict::{self, MAX_DEPTH, Strict};
use crate::Invalid;

/// How many times its written size a document may grow through aliases. A limit in proportion also bounds a stream
/// of many small documents.
const MAX_GROWTH: usize = 32;

/// The text of each document that has content. YAML forbids these markers inside any value, so lines are enough.
pub(super) fn documents(text: &str) -> Vec<&str> {
    let mut documents = Vec::new();
    let (mut start, mut offset) = (0, 0);
    // Comments and directives above a stream's first marker belong to the document below it.
    let (mut has_content, mut is_preamble) = (false, true);
    for line in text.split_inclusive('\n') {
        let marked = line.strip_prefix("---").or_else(|| line.strip_prefix("..."));
        let rest = marked.filter(|rest| rest.is_empty() || rest.starts_with([' ', '\t', '\r', '\n']));
        if let Some(rest) = rest {
            if has_content {
                documents.push(&text[start..offset]);
            }
            if has_content || !is_preamble || start == offset {
                start = offset + line.len() - if rest.trim().is_empty() { 0 } else { rest.len() };
            }
            (has_content, is_preamble) = (false, line.starts_with('.'));
        }
        let content = rest.unwrap_or(line).trim_start();
        has_content |= !content.is_empty() && !content.starts_with(['#', '%']);
        offset += line.len();
    }
    documents.extend(has_content.then(|| &text[start..]));
    documents
}

pub(super) fn parse(text: &str) -> Result<Value, Invalid> {
    let grown = (text.len() * MAX_GROWTH).min(MAX_ENTRY_BYTES);
    let options = options! {
        strict_booleans: true,
        allow_numeric_underscores: false,
        leading_zero_numbers_as_strings: true,
        emit_comments: false,
        with_snippet: false,
        // One deeper than `Strict` allows, so that both formats refuse nesting in the same words.
        budget: budget! { max_depth: MAX_DEPTH + 1, max_total_scalar_bytes: grown, enforce_alias_anchor_ratio: false },
        alias_limits: alias_limits! { max_total_replayed_events: grown / 8 },
    };
    no_break_space(text).map_or(Ok(()), Err)?;
    match serde_saphyr::from_str_with_options(text, options) {
        Ok(Strict(value)) => rounded_integer(text).map_or(Ok(value), Err),
        Err(error) => Err(explain(&error, text)),
    }
}

/// An integer too long even for 128 bits reaches [`Strict`] as a float, with its last digits already lost.
fn rounded_integer(text: &str) -> Option<Invalid> {
    const DIGITS_IN_128_BITS: usize = 38;
    let is_too_long = |digits: &str| digits.len() > DIGITS_IN_128_BITS && digits.bytes().all(|b| b.is_ascii_digit());
    text.split(|c: char| !c.is_ascii_digit()).find(|digits| is_too_long(digits))?;
    let error = Invalid::new("invalid YAML: the number does not fit in 64 bits").fix("put it in quotes");
    at_plain_scalar(text, |value| is_too_long(value.trim_start_matches(['-', '+'])), error)
}

/// Text copied from a web page has these for spaces. YAML reads them as letters, which would make a key another key.
fn no_break_space(text: &str) -> Option<Invalid> {
    const SPACE: char = '\u{a0}';
    text.find(SPACE)?;
    let stands_for_a_space =
        |value: &str| value.trim_start_matches('-').starts_with(SPACE) || value.contains(":\u{a0}");
    let error = Invalid::new("invalid YAML: a no-break space (U+00A0) stands where a space belongs");
    let error = error.fix("type ordinary spaces, or put the text in quotes");
    // The parser gives no scalar that a syntax error cuts short, so there the lines are searched.
    at_plain_scalar(text, stands_for_a_space, error.clone()).or_else(|| {
        Parser::new_from_str(text).find_map(Result::err)?;
        let line = text.lines().position(|line| stands_for_a_space(line.trim_start_matches(' ')))?;
        Some(Invalid { position: Some((line as u32 + 1, 1)), ..error })
    })
}

/// `error`, at the first unquoted scalar that is faulty.
fn at_plain_scalar(text: &str, is_faulty: impl Fn(&str) -> bool, error: Invalid) -> Option<Invalid> {
    let (_, span) = Parser::new_from_str(text).map_while(Result::ok).find(|(event, _)| match event.scalar() {
        Some((value, ScalarStyle::Plain { .. })) => is_faulty(value),
        _ => false,
    })?;
    Some(Invalid { position: Some((span.start.line() as u32, span.start.col() as u32 + 1)), ..error })
}

fn explain(error: &serde_saphyr::Error, text: &str) -> Invalid {
    let position = error.location().map(|at| (at.line() as u32, at.column() as u32));
    let line = position.and_then(|(line, _)| text.lines().nth((line as usize).checked_sub(1)?)).unwrap_or_default();
    let cause = UserMessageFormatter.format_message(error.original_error()).replace(char::is_control, " ");
    let is_too_big =
        error.budget_breach().is_some() || ["too large", "replay", "recursion"].iter().any(|word| cause.contains(word));
    let fix = strict::fix(&cause).unwrap_or(if is_too_big {
        "use fewer aliases or less nesting"
    } else {
        likely_fix(line, text)
    });
    Invalid { position, ..Invalid::new(format!("invalid YAML: {cause}")).fix(fix) }
}

fn likely_fix(line: &str, text: &str) -> &'static str {
    let value = line.split_once(": ").map_or("", |(_, value)| value.trim());
    let is_quoted = |before: &str| before.trim_end().ends_with(['"', '\'']);
    if line.starts_with("```") {
        "remove the lines of ``` that Markdown puts round code"
    } else if text.trim_start().starts_with("//") || text.trim_start().starts_with("/*") {
        "remove the comment at the top: JSON has none, and YAML's start with #"
    } else if value.starts_with('@') || (value.starts_with('*') && value.contains(' ')) {
        "put the value in quotes, as in cron: '*/5 * * * *'"
    } else if line.match_indices("${").any(|(offset, _)| !is_quoted(&line[..offset])) {
        "put the expression in quotes, as in '${ {id: .id} }'"
    } else if line.trim_start_matches(' ').starts_with('\t') {
        "indent with spaces, not tabs"
    } else {
        "check the indentation, and put quotes round text that holds \": \" or starts with a symbol"
    }
}

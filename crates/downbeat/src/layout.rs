//! JSON and changes to a definition, laid out for reading on a terminal or a page.

use std::time::Duration;

use similar::{ChangeTag, TextDiff};

/// After this a diff is still right, but may be longer than it need be.
const DIFF_TIMEOUT: Duration = Duration::from_millis(50);
const CONTEXT_LINES: usize = 2;

/// Changed lines and their neighbours.
pub struct Hunk {
    /// Such as `@@ -1,4 +1,4 @@`.
    pub header: String,
    /// Each starts with `+`, `-` or a space.
    pub lines: Vec<(ChangeTag, String)>,
}

/// JSON is laid out alike on both sides, since a save through Conductor's API stores it on one line.
pub fn diff(before: &str, after: &str) -> Vec<Hunk> {
    let [before, after] =
        [before, after].map(|source| indented(source).lines().flat_map(|line| [line, "\n"]).collect::<String>());
    let diff = TextDiff::configure().timeout(DIFF_TIMEOUT).diff_lines(&before, &after);
    let mut unified = diff.unified_diff();
    let hunks = unified.context_radius(CONTEXT_LINES).iter_hunks().map(|hunk| {
        let lines = hunk.iter_changes().map(|line| (line.tag(), format!("{} {}", line.tag(), line.value().trim_end())));
        Hunk { header: hunk.header().to_string(), lines: lines.collect() }
    });
    hunks.collect()
}

/// Indents JSON without reading it, so that numbers keep every digit. Other text stays as it is.
pub fn indented(json: &str) -> String {
    const DEEPEST: usize = 20;
    if serde_json::from_str::<serde::de::IgnoredAny>(json).is_err() {
        return json.to_owned();
    }
    let (mut out, mut depth, mut in_string, mut escaped, mut previous) = (String::new(), 0, false, false, ' ');
    for c in json.chars() {
        if in_string {
            in_string = escaped || c != '"';
            escaped = !escaped && c == '\\';
        } else if c.is_whitespace() {
            continue;
        } else {
            let (opened, closes) = (matches!(previous, '{' | '['), matches!(c, '}' | ']'));
            depth = depth + usize::from(opened) - usize::from(closes);
            if opened != closes || previous == ',' {
                out.push('\n');
                out.push_str(&"  ".repeat(depth.min(DEEPEST)));
            } else if previous == ':' {
                out.push(' ');
            }
            in_string = c == '"';
            previous = c;
        }
        out.push(c);
    }
    out
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_diff_shows_the_last_digit_of_a_long_number_and_no_change_of_layout() {
        let hunks = diff(
            r#"{"a":1,"id":123456789012345678901234567890}"#,
            "{ \"a\": 1,\n\"id\": 123456789012345678901234567891 }\n",
        );
        let changed = hunks.iter().flat_map(|hunk| &hunk.lines).filter(|(tag, _)| *tag != ChangeTag::Equal);
        assert_eq!(
            changed.map(|(_, line)| line).collect::<Vec<_>>(),
            [r#"-   "id": 123456789012345678901234567890"#, r#"+   "id": 123456789012345678901234567891"#]
        );
    }

    #[test]
    fn indenting_changes_only_white_space() {
        let json = r#"{"a":[1,{},[]],"b, \"c\\":{"d":"{ :"}}"#;
        let value: serde_json::Value = serde_json::from_str(json).unwrap();
        assert_eq!(indented(json), format!("{value:#}"));
        assert_eq!(indented("[123456789012345678901234567890]"), "[\n  123456789012345678901234567890\n]");
        assert_eq!(indented("a: ]"), "a: ]");
    }
}

use downbeat_core::Invalid;
use downbeat_core::definition::{Definition, Parsed, is_unrelated, read};
use rand::prelude::*;
use serde_json::json;

use crate::conductor;

const NIGHTLY: &str = "\
# Runs the backup.
document: {dsl: '1.0.3', namespace: ops, name: nightly, version: '1.0.0'}
schedule:
  cron: 0 2 * * *  # quiet hours
do:
  - backup: {set: {done: yes}}
";

fn error(text: &str) -> Invalid {
    let mut errors = read(text).unwrap_err();
    assert!(errors.len() == 1 && errors[0].fix.is_some(), "{errors:?}");
    errors.remove(0)
}

fn only(text: &str) -> Definition {
    let mut definitions = read(text).unwrap().definitions;
    assert_eq!(definitions.len(), 1, "{text}");
    definitions.remove(0)
}

#[test]
fn a_stream_gives_each_definition_its_own_source() {
    let second = NIGHTLY.replace("1.0.0", "1.1.0");
    let json = conductor(json!({})).to_string();
    let calendar = "calendar: {name: off, dates: [2027-12-25]}\n";
    let parsed =
        read(&format!("---\n{NIGHTLY}---\n# nothing\n---\n---\n{second}...\n{calendar}--- {json}\n---\n")).unwrap();
    let sources: Vec<&str> = parsed.definitions.iter().map(|definition| definition.source.trim()).collect();
    assert_eq!(sources, [NIGHTLY.trim(), second.trim(), &json]);
    assert_eq!(parsed.calendars[0].name, "off");
    assert!(parsed.definitions[0].json.contains(r#""done":"yes""#));
}

#[test]
fn an_array_gives_each_definition_its_own_source() {
    let (first, second) = (format!("{:#}", conductor(json!({}))), conductor(json!({"name": "m n"})).to_string());
    let definitions = read(&format!("[\n\t{first},\r\n{second}]")).unwrap().definitions;
    assert_eq!((&definitions[0].source, &definitions[1].source), (&first, &second));
    assert_eq!((&definitions[0].json, &definitions[1].json), (&conductor(json!({})).to_string(), &second));
}

#[test]
fn definitions_joined_into_one_text_keep_their_sources() {
    let json = format!("{:#}", conductor(json!({"name": "nightly"})));
    let forms = [NIGHTLY, &json].into_iter().flat_map(|text| {
        let text = text.trim_end();
        [
            text.to_owned(),
            format!("\u{feff}\n{text}  "),
            format!("{text}\n\n").replace('\n', "\r\n"),
            format!("# A header.\n---\n{text}\n# A footer."),
            format!("---\n{text}\n...\n"),
        ]
    });
    let forms = forms.chain([format!("[{json}]"), format!("--- {json}\n"), "calendar: {name: nightly}".into()]);
    let mut all = Parsed::default();
    for (index, form) in forms.enumerate() {
        let parsed = read(&form.replace("nightly", &format!("n{index}"))).unwrap();
        all.definitions.extend(parsed.definitions);
        all.calendars.extend(parsed.calendars);
    }
    let again = read(&all.to_text()).unwrap();
    let sources = |parsed: &Parsed| parsed.definitions.iter().map(|one| one.source.clone()).collect::<Vec<_>>();
    assert_eq!((sources(&again), again.calendars), (sources(&all), all.calendars));
}

#[test]
fn only_well_formed_texts_about_something_else_are_unrelated() {
    for text in ["", "# Nothing.", r#"{"name": "w", "tasks": []}"#, "kind: Pod\n---\nkind: Job", "- hosts: all", "[1]"]
    {
        assert!(is_unrelated(text), "{text}");
    }
    let mixed = format!("kind: Pod\n---\n{NIGHTLY}");
    for text in
        [r#"{"name": "n", "cronExpresion": 1}"#, r#"{"name": "n""#, "name: n", "Documnet: {}", "- do: []", &mixed]
    {
        assert!(!is_unrelated(text), "{text}");
    }
}

#[test]
fn lone_carriage_returns_end_lines() {
    let stream = format!("{NIGHTLY}---\n{}", NIGHTLY.replace("nightly", "other"));
    assert_eq!(read(&stream.replace('\n', "\r")).unwrap().definitions.len(), 2);
    assert_eq!(error(&NIGHTLY.replace("0 2 *", "0 25 *").replace('\n', "\r")).position, Some((4, 3)));
}

#[test]
fn what_comes_along_from_a_web_page_is_named() {
    let schedule = "name: n\ncronExpression: '@daily'\nstartWorkflowRequest: {name: w}\n";
    for (text, line, words) in [
        (format!("{schedule}downbeat:\n\u{a0}\u{a0}overlap: skip"), 5, "no-break space"),
        (schedule.replacen(": ", ":\u{a0}", 1), 1, "no-break space"),
        (format!("```yaml\n{schedule}```"), 1, "Markdown"),
        (format!("// Daily.\n{:#}", conductor(json!({}))), 3, "comment"),
    ] {
        let error = error(&text);
        assert!(error.to_string().contains(words) && error.position.unwrap().0 == line, "{error}");
    }
    only(&format!("{schedule}description: 10\u{a0}km\nnote: '\u{a0}a:\u{a0}b'\nmore: |\n  \u{a0}c\n"));
}

#[test]
fn files_as_people_save_them_read_like_clean_ones() {
    let clean = only(NIGHTLY).json;
    let headed = format!("# A header.\n%YAML 1.2\n---\n{NIGHTLY}");
    assert_eq!(only(&headed).source, headed);
    for text in [
        format!("\u{feff}{NIGHTLY}"),
        format!("---\n{NIGHTLY}---\n").replace('\n', "\r\n"),
        format!("~\n---\n{NIGHTLY}"),
        format!("\u{feff}\r\n{clean}\r\n"),
        headed,
    ] {
        assert_eq!(only(&text).json, clean);
    }
    for empty in ["", " \n", "# nothing\n", "---\n", "[]"] {
        assert!(read(empty).unwrap().definitions.is_empty());
    }
}

#[test]
fn anchors_merge_keys_and_odd_keys_work() {
    let text = "x-base: &base {name: w, version: 1}\nname: n\ncronExpression: '@daily'\n\
                startWorkflowRequest:\n  <<: *base\n  version: 2\n  input: {on: *base, 404: gone, true: 1_000, zip: 01234}\n";
    let request = only(text).schedule.request.unwrap();
    assert_eq!((&*request.name, request.version), ("w", Some(2)));
    assert_eq!(
        request.input.unwrap().get(),
        r#"{"on":{"name":"w","version":1},"404":"gone","true":"1_000","zip":"01234"}"#
    );
}

#[test]
fn every_error_of_a_text_has_its_subject_line_and_column() {
    let yaml = format!(
        "{NIGHTLY}---\n{}---\na: [\n---\ncalendar:\n  name: c\n  dates:\n  - 2027-01-01\n  - soon\n",
        NIGHTLY.replace("0 2 *", "0 25 *").replace("'1.0.0'", "one")
    );
    let places = |text: &str| -> Vec<String> {
        let place = |error: Invalid| {
            format!("{} {} {:?}", error.subject.unwrap_or_default(), error.field, error.position.unwrap())
        };
        read(text).unwrap_err().into_iter().map(place).collect()
    };
    let expected = [
        "ops.nightly document.version (9, 57)",
        "ops.nightly schedule.cron (11, 3)",
        "  (15, 4)",
        "c calendar.dates[1] (21, 5)",
    ];
    assert_eq!(places(&yaml), expected);
    assert_eq!(places(&yaml.replace('\n', "\r\n")), expected);

    let json = "[{\"name\": \"é\", \"cronExpression\": \"@daily\"}, {\"name\": \"b\", \"zoneId\": \"Mars\",\n\
                \t\"cronExpression\": \"@daily\", \"startWorkflowRequest\": {}}]";
    assert_eq!(
        places(json),
        ["é startWorkflowRequest (1, 2)", "b zoneId (1, 59)", "b startWorkflowRequest.name (2, 30)"]
    );
    assert_eq!(read(&format!("[{}]", ["{}"; 500].join(","))).unwrap_err().len(), 100);
}

#[test]
fn a_later_check_can_locate_its_error() {
    let located = only(&format!("\n---\n{NIGHTLY}")).locate(Invalid::new("no").within("do[0].backup.set"));
    assert_eq!((located.subject.as_deref(), located.position), (Some("ops.nightly"), Some((8, 14))));
    assert_eq!(Definition::from_value(conductor(json!({"zoneId": "Mars"}))).unwrap_err().position, None);
}

#[test]
fn one_name_and_version_may_be_defined_once() {
    let twice = error(&format!("{NIGHTLY}---\n{NIGHTLY}"));
    assert!(twice.cause.contains("same name and version") && twice.position.unwrap().0 == 9, "{twice}");
    assert_eq!(error(&format!("{NIGHTLY}---\n{}", conductor(json!({"name": "ops.nightly"})))).field, "name");
    assert_eq!(error("calendar: {name: c}\n---\ncalendar: {name: c}").field, "calendar.name");
}

#[test]
fn a_broken_text_says_what_to_try() {
    for (text, line, says) in [
        ("schedule:\n  cron: */5 * * * *\n", 2, "in quotes"),
        ("schedule:\n  cron: * * * * *\n", 2, "in quotes"),
        ("schedule:\n  cron: @daily\n", 2, "in quotes"),
        ("do:\n  set: ${ {a: .b} }\n", 2, "expression in quotes"),
        ("do:\n  set: {a: ${ .b }}\n", 2, "expression in quotes"),
        ("schedule:\n\tcron: x\n", 2, "not tabs"),
        ("name: a\nname: b\n", 2, "remove one"),
        ("{\"name\": \"a\",\n \"name\": \"b\"}", 2, "duplicate key \"name\""),
        ("[{\"name\": \"a\"},\n {\"paused\": tru}]", 2, "invalid JSON"),
        ("name: a\nid: 123456789012345678901234567890\n", 2, "in quotes"),
        ("name: a\nid: -12345678901234567890123456789012345678901234567890\n", 2, "64 bits"),
        ("name: a\n# \0\n", 2, "NUL"),
        ("- name: a\n", 1, "---"),
        ("just words", 1, "expected a definition"),
        ("{\"name\": \"w\", \"tasks\": []}", 1, "Conductor workflow"),
        ("id: old\nspecVersion: '0.8'\n", 1, "before version 1.0"),
    ] {
        let error = error(text);
        assert!(error.position.unwrap().0 == line && error.to_string().contains(says), "{text}: {error}");
    }
}

#[test]
fn input_past_a_limit_is_refused() {
    let nested = |depth: usize| format!("{}{}", "[".repeat(depth), "]".repeat(depth));
    assert!(read(&format!("{NIGHTLY}x-deep: {}", nested(63))).is_ok());
    for depth in [64, 100_000] {
        assert!(error(&format!("{NIGHTLY}x-deep: {}", nested(depth))).to_string().contains("nest"));
        assert!(error(&format!("[{{\"name\": {}}}]", nested(depth))).cause.contains("64 levels"));
    }
    let doubling = (1..40).map(|n| format!("x-{n}: &a{n} [*a{0}, *a{0}]\n", n - 1)).collect::<String>();
    let repeating = format!("x-0: &a {}\nx-1: [{}]\n", "x".repeat(10_000), "*a,".repeat(1000));
    for bomb in [format!("x-0: &a0 []\n{doubling}"), repeating] {
        let error = error(&format!("{NIGHTLY}{bomb}"));
        assert!(error.to_string().contains("fewer aliases"), "{error}");
    }
    assert!(error(&format!("{{\"name\": \"{}\"}}", "x".repeat(8 << 20))).cause.contains("8 MiB"));
}

#[test]
fn a_damaged_text_is_read_or_refused_with_a_place() {
    let whole: Vec<char> =
        format!("{NIGHTLY}---\n{:#}\n---\ncalendar: {{name: c}}", conductor(json!({}))).chars().collect();
    let stray: Vec<char> = "{}[]:,\"'\\&*!|>#%-.? \t\r\né0\u{feff}".chars().collect();
    let mut rng = StdRng::seed_from_u64(6);
    for _ in 0..1000 {
        let mut text = whole.clone();
        for _ in 0..3 {
            *text.choose_mut(&mut rng).unwrap() = *stray.choose(&mut rng).unwrap();
        }
        match read(&String::from_iter(text)) {
            Ok(parsed) => {
                assert!(parsed.definitions.iter().all(|read| downbeat_core::definition::load(&read.json).is_ok()))
            }
            Err(errors) => assert!(errors.iter().all(|error| error.position.is_some() && error.fix.is_some())),
        }
    }
}

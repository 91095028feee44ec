//! What the runner cannot do is refused when the document is compiled, with the place and the reason.

use downbeat_runner::Program;
use serde_json::json;

use crate::world::yaml;

fn assert_refused(document: &str, field: &str, words: &str) {
    let errors = Program::compile(&yaml(document)).unwrap_err();
    assert!(
        errors.len() == 1 && errors[0].field == field && errors[0].to_string().contains(words),
        "{document}: {errors:?}"
    );
}

#[test]
fn a_task_is_refused_by_name_and_path() {
    for (task, field, words) in [
        ("{listen: {to: {}}}", ".listen", r#"the task "x" needs `listen`"#),
        ("{run: {shell: {}}}", ".run", r#"the task "x" needs `run`"#),
        ("{call: grpc, with: {}}", ".call", "`call: grpc`"),
        ("{call: 'log:1.0@default'}", ".call", "a catalog"),
        ("{call: nothing}", ".call", "not in use.functions"),
        ("{sett: {a: 1}}", ".sett", r#"did you mean "set""#),
        ("{set: {a: 1}, wait: PT1S}", ".wait", "unknown key"),
        ("{set: {a: ['${ .a | }']}}", ".set.a[0]", "invalid jq"),
        ("{set: {a: '${ $item }'}}", ".set.a", "unknown variable"),
        ("{set: {a: '${ $secrets.key }'}}", ".set.a", "not in use.secrets"),
        ("{set: {a: 1}, then: frist}", ".then", r#"did you mean "first""#),
        ("{wait: 5s}", ".wait", "ISO 8601"),
        ("{do: []}", ".do", "empty"),
        ("{for: {in: ., each: $x}, do: [{a: {wait: PT1S}}]}", ".for.each", "without the $"),
        ("{fork: {branches: [{a: {wait: PT1S, then: a}}]}}", ".fork.branches[0].a.then", "no task"),
        ("{try: [{a: {wait: PT1S}}]}", ".catch", "missing"),
        ("{raise: {error: {type: t, status: bad}}}", ".raise.error.status", "whole number"),
        ("{emit: {event: {with: {source: s}}}}", ".emit.event.with.type", "missing"),
        ("{wait: PT1S, input: {schema: {resource: {}}}}", ".input.schema.resource", "fetches no schemas"),
        ("{wait: PT1S, input: {schema: {document: {type: 5}}}}", ".input.schema.document", "JSON Schema"),
        ("{wait: PT1S, input: {schema: {document: {$ref: 'other.json'}}}}", ".input.schema.document", "JSON Schema"),
        ("{wait: PT1S, input: {schema: {document: {items: {$ref: '#'}}}}}", ".input.schema.document", "itself"),
        ("{call: http, with: {method: gte, endpoint: 'http://a.test'}}", ".with.method", "unknown method"),
        ("{call: http, with: {method: get, endpoint: 'ftp://a.test/{x}'}}", ".with.endpoint", "http://"),
        ("{call: http, with: {method: get, endpoint: 'http://a.test/${ .x }'}}", ".with.endpoint", "whole URI"),
    ] {
        assert_refused(&format!("do: [{{first: {{wait: PT1S}}}}, {{x: {task}}}]"), &format!("do[1].x{field}"), words);
    }
}

#[test]
fn a_fault_in_something_reused_is_told_once_where_it_stands() {
    let call = "{a: {call: http, with: {method: get, endpoint: {uri: 'http://a.test', authentication: {use: key}}}}}";
    for (policy, field, words) in [
        ("{digest: {}}", "digest", "no digest"),
        ("{oauth2: {grant: password}}", "oauth2.grant", "client_credentials"),
        ("{bearer: {use: absent}}", "bearer.use", "not in use.secrets"),
    ] {
        let document = format!("use: {{authentications: {{key: {policy}}}}}\ndo: [{call}, {call}]");
        assert_refused(&document, &format!("use.authentications.key.{field}"), words);
    }
    assert_refused(
        "use: {functions: {f: {call: g}, g: {call: f}}}\ndo: [{a: {call: f}}]",
        "use.functions.g.call",
        "calls itself",
    );
    assert_refused("use: {extensions: []}\ndo: [{a: {wait: PT1S}}]", "use.extensions", "no extensions");
    assert_refused("evaluate: {language: js}\ndo: [{a: {wait: PT1S}}]", "evaluate.language", "only jq");
}

#[test]
fn every_fault_is_listed_and_nesting_is_bounded() {
    assert_eq!(Program::compile(&yaml("do: [{a: {run: {}}}, {b: {listen: {}}}, 5]")).unwrap_err().len(), 3);
    for document in [json!(null), json!([]), json!({}), json!({"do": 1, "use": 1, "document": 1})] {
        assert!(!Program::compile(&document).unwrap_err().is_empty());
    }
    let chain: serde_json::Map<_, _> =
        (0..1000).map(|n| (format!("f{n}"), json!({"call": format!("f{}", n + 1)}))).collect();
    let errors = Program::compile(&json!({"use": {"functions": chain}, "do": [{"a": {"call": "f0"}}]})).unwrap_err();
    assert!(errors[0].cause.contains("limit of 20 levels"));
}

#[test]
fn a_small_document_cannot_stand_for_a_vast_one() {
    let cause = |document| Program::compile(&document).unwrap_err()[0].cause.clone();
    let twice = |n: usize| json!({"allOf": vec![json!({"$ref": format!("#/$defs/{}", n + 1)}); 2]});
    let doubling: serde_json::Map<_, _> =
        (0..15).map(|n| (n.to_string(), twice(n))).chain([("15".into(), json!({}))]).collect();
    let schema = json!({"schema": {"document": {"$ref": "#/$defs/0", "$defs": doubling}}});
    assert!(cause(json!({"input": schema, "do": [{"a": {"wait": "PT1S"}}]})).contains("10000 parts"));

    let raises = |count| vec![json!({"a": {"raise": {"error": "big"}}}); count];
    let reusable = json!({"errors": {"big": {"type": "t", "status": 1, "detail": "x".repeat(100_000)}}});
    assert!(cause(json!({"use": reusable, "do": raises(100)})).contains("4 MiB"));
    assert!(cause(json!({"use": reusable, "do": raises(1001)})).contains("1000 tasks"));
}

#[test]
fn a_vast_document_gives_few_and_short_faults() {
    let (long, other) = ("a".repeat(1 << 20), "b".repeat(1 << 20));
    let jumps = json!({"do": [{"first": {"wait": "PT1S", "then": long}}, {other: {"wait": "PT1S"}}]});
    let errors = Program::compile(&jumps).unwrap_err();
    assert!(errors[0].cause.contains("no task") && errors[1].cause.contains("255 characters"));

    let lost = |n: usize| json!({format!("task{n}"): {"wait": "PT1S", "then": "?"}});
    let list = json!({"do": (0..1000).map(lost).collect::<Vec<_>>()});
    let functions: serde_json::Map<_, _> = (0..20).map(|n| (format!("f{n}"), list.clone())).collect();
    let calls: Vec<_> = functions.keys().map(|name| json!({"a": {"call": name}})).collect();
    for document in [json!({"do": vec![json!({"a": list}); 20]}), json!({"use": {"functions": functions}, "do": calls})]
    {
        let errors = Program::compile(&document).unwrap_err();
        assert!(errors.len() == 100 && errors.iter().all(|error| error.to_string().len() < 1000), "{}", errors[0]);
    }
}

//! Flow, data and errors, with no calls.

use std::time::Duration;

use downbeat_runner::limits;
use serde_json::{Value, json};

use crate::world::{STARTED_AT, World, pure};

fn seconds(world: &World) -> Vec<u64> {
    world.log.lock().waits.iter().map(Duration::as_secs).collect()
}

#[tokio::test]
async fn data_flows_through_input_output_and_context() {
    let document = r#"
input: { from: .order }
do:
  - price:
      input: { from: .lines }
      set: { total: '${ map(.cost) | add }', fixed: [1, text] }
      output: { as: '. + {lines: ($input | length)}' }
      export: { as: '$context + {total: $output.total, raw: ($task.output | keys)}' }
output:
  as: { last: '${ . }', context: '${ $context | del(.lines) }', whole: '${ $workflow.input | keys }' }
"#;
    let output = pure(document, json!({"order": {"id": 7, "lines": [{"cost": 2}, {"cost": 3}]}})).await.unwrap();
    let context = json!({"id": 7, "total": 5, "raw": ["fixed", "total"]});
    assert_eq!(
        output,
        json!({"last": {"total": 5, "fixed": [1, "text"], "lines": 2}, "context": context, "whole": ["order"]})
    );
}

#[tokio::test]
async fn expressions_see_the_runtime_arguments() {
    let document = r#"
document: { name: report }
do:
  - a/b:
      set: >-
        ${ [$context, $task.name, $task.reference, $workflow.id, $workflow.definition.document.name,
            $workflow.startedAt.iso8601, $task.startedAt.epoch.seconds == now, $runtime.name, $runtime.metadata.cause] }
"#;
    let expected = json!([{}, "a/b", "/do/0/a~1b", "run-1", "report", STARTED_AT, true, "Downbeat", "cron"]);
    assert_eq!(pure(document, json!([1])).await.unwrap(), expected);
}

#[tokio::test]
async fn text_in_data_is_never_evaluated() {
    let document = "do: [{a: {set: '${ . }'}}, {b: {wait: PT1S}}, {c: {set: {copy: '${ .note }'}}}]";
    assert_eq!(pure(document, json!({"note": "${ 1 + 1 }"})).await.unwrap(), json!({"copy": "${ 1 + 1 }"}));
}

#[tokio::test]
async fn switch_if_and_then_steer() {
    let document = "
do:
  - choose:
      switch:
        - otherwise: { then: inner }
        - low: { when: . < 3, then: more }
  - more: { set: '${ . + 1 }', then: choose }
  - inner:
      do:
        - skipped: { if: . > 100, set: '${ -1 }', then: end }
        - leave: { set: '${ . * 2 }', then: exit }
        - unreached: { set: '${ -2 }' }
  - noCase: { switch: [{ never: { when: 'false', then: end } }], then: last }
  - jumped: { set: '${ -3 }' }
  - last: { do: [{ stop: { set: '${ . + 1 }', then: end } }] }
  - after: { set: '${ -4 }' }
output: { as: '[.]' }
";
    let world = World::echo();
    assert_eq!(world.run(document, json!(2)).await.unwrap(), json!([7]));
    assert_eq!(world.step_names(), ["choose", "more", "choose", "leave", "inner", "noCase", "stop", "last"]);
}

#[tokio::test]
async fn loops_nest_and_stop_on_while_or_exit() {
    let document = r#"
do:
  - rows:
      for: { each: row, at: r, in: '["a", "b", "c"]' }
      while: $r < 2
      do:
        - cells:
            for: { in: '[10, 20, 30]' }
            do:
              - add: { set: '${ . + ["\($row)\($item + $index)"] }' }
              - enough: { switch: [{ second: { when: $index == 1, then: exit } }] }
"#;
    assert_eq!(pure(document, json!([])).await.unwrap(), json!(["a10", "a21", "b10", "b21"]));
    let error = pure("do: [{l: {for: {in: .x}, do: [{a: {set: {a: 1}}}]}}]", json!({})).await.unwrap_err();
    assert_eq!(error.to_string(), "Expression Error (400) at /do/0/l: `for.in` gave null, not an array");
}

#[tokio::test]
async fn a_fork_keeps_branch_order_and_waits_as_one_row() {
    let document = "
do:
  - both:
      fork:
        branches:
          - slow: { wait: PT5S, output: { as: '1' } }
          - quick: { wait: { seconds: '${ .pause }' }, output: { as: '2' } }
          - none: { wait: PT0S, output: { as: '3' } }
";
    let world = World::echo();
    assert_eq!(world.run(document, json!({"pause": 2})).await.unwrap(), json!([1, 2, 3]));
    assert_eq!(seconds(&world), [2, 3]);
}

#[tokio::test]
async fn the_first_branch_to_succeed_wins_a_race_even_after_downtime() {
    let document = "
do:
  - race:
      fork:
        compete: true
        branches:
          - broken: { raise: { error: { type: broken, status: 500 } } }
          - slow: { wait: PT5S, output: { as: '1' } }
          - quick: { wait: PT2S, output: { as: '2' } }
";
    let mut world = World::echo();
    world.downtime = Duration::from_secs(60);
    assert_eq!(world.run(document, json!({})).await.unwrap(), json!(2));
    let error = pure(&document.replace("true", "false"), json!({})).await.unwrap_err();
    assert_eq!(error.instance.unwrap(), "/do/0/race/fork/branches/0/broken");
}

#[tokio::test]
async fn a_skipped_branch_does_not_win_a_race() {
    let race = async |rival: &str| {
        let branches = format!("[{{off: {{if: 'false', set: {{won: off}}}}}}, {{rival: {rival}}}]");
        pure(&format!("do: [{{race: {{fork: {{compete: true, branches: {branches}}}}}}}]"), json!("input")).await
    };
    assert_eq!(race("{wait: PT1S, output: {as: '2'}}").await.unwrap(), json!(2));
    assert_eq!(race("{raise: {error: {type: broken, status: 500}}}").await.unwrap_err().kind, "broken");
    assert_eq!(race("{if: 'false', wait: PT1S}").await.unwrap(), json!("input"));
}

#[tokio::test]
async fn functions_take_arguments_and_reuse_errors() {
    let document = r#"
use:
  errors: { tooBig: { type: 'https://example.com/big', status: 413, detail: '${ "\(.n) is too big" }' } }
  functions:
    double:
      do:
        - check: { if: .n > 5, raise: { error: tooBig } }
        - twice: { set: { n: '${ .n * 2 }' } }
do:
  - first: { call: double, with: { n: '${ .start }' } }
  - second: { call: double }
"#;
    assert_eq!(pure(document, json!({"start": 2})).await.unwrap(), json!({"n": 8}));
    let error = serde_json::to_value(pure(document, json!({"start": 3})).await.unwrap_err()).unwrap();
    let instance = "/use/functions/double/do/0/check";
    assert_eq!(
        error,
        json!({"type": "https://example.com/big", "status": 413, "detail": "6 is too big", "instance": instance})
    );
}

#[tokio::test]
async fn catch_takes_only_the_errors_that_it_describes() {
    let caught = async |catch: &str| {
        let document = format!(
            "do: [{{t: {{try: [{{bad: {{set: '${{ .a.b }}'}}}}], catch: {catch}}}}}, {{n: {{set: '${{ [.] }}'}}}}]"
        );
        pure(&document, json!({"a": 1})).await.ok()
    };
    for kind in ["serverlessworkflow.io/dsl/errors/types", "open-workflow-specification.org/spec/1.0.0/errors"] {
        let catch = format!("{{errors: {{with: {{type: 'https://{kind}/expression', status: '400'}}}}}}");
        assert_eq!(caught(&catch).await, Some(json!([{"a": 1}])));
    }
    assert_eq!(caught("{as: e, do: [{s: {set: '${ $e.instance }'}}]}").await, Some(json!(["/do/0/t/try/0/bad"])));
    assert_eq!(caught("{then: end}").await, Some(json!({"a": 1})));
    for catch in ["{errors: {with: {status: 503}}}", "{when: $error.status > 400}", "{exceptWhen: .a == 1}"] {
        assert_eq!(caught(catch).await, None, "{catch}");
    }
}

#[tokio::test]
async fn retries_back_off_within_their_limits() {
    let waits = async |policy: &str| {
        let failing = "try: [{bad: {raise: {error: {type: t, status: 503}}}}], catch: {retry: policy}";
        let world = World::echo();
        let error =
            world.run(&format!("use: {{retries: {{policy: {policy}}}}}\ndo: [{{t: {{{failing}}}}}]"), json!({})).await;
        assert_eq!(error.unwrap_err().status, 503);
        seconds(&world)
    };
    assert_eq!(waits("{delay: PT2S, limit: {attempt: {count: 3}}}").await, [2, 2, 2]);
    assert_eq!(waits("{delay: PT2S, backoff: {linear: {}}, limit: {attempt: {count: 3}}}").await, [2, 4, 6]);
    assert_eq!(waits("{delay: PT2S, backoff: {exponential: {}}, limit: {duration: PT20S}}").await, [2, 4, 8]);
    assert_eq!(waits("{limit: {duration: PT2S}}").await, [1, 1]);
    assert!(waits("{delay: PT2S, exceptWhen: $error.status == 503}").await.is_empty());
    let jittered =
        waits("{delay: PT100S, jitter: {from: {seconds: 0}, to: PT50S}, limit: {attempt: {count: 9}}}").await;
    assert!(jittered.iter().all(|wait| (100..=150).contains(wait)) && jittered.iter().any(|wait| *wait != jittered[0]));
}

#[tokio::test]
async fn tasks_attempts_and_workflows_time_out() {
    for (document, waits, instance) in [
        ("use: {timeouts: {short: {after: PT3S}}}\ndo: [{w: {wait: P1M, timeout: short}}]", vec![3], Some("/do/0/w")),
        ("timeout: {after: PT3S}\ndo: [{w: {wait: PT2S, then: w}}]", vec![2, 1], None),
        (
            "do: [{t: {try: [{w: {wait: P1D}}], catch: {retry: {limit: {attempt: {count: 1, duration: PT4S}}}}}}]",
            vec![4, 4],
            Some("/do/0/t"),
        ),
    ] {
        let world = World::echo();
        let error = world.run(document, json!({})).await.unwrap_err();
        assert_eq!((error.status, error.instance.as_deref(), seconds(&world)), (408, instance, waits));
    }
    let mut late = World::echo();
    late.downtime = Duration::from_secs(60);
    assert!(late.run("do: [{w: {wait: PT1S, timeout: {after: PT3S}}}]", json!({})).await.is_ok());
}

#[tokio::test]
async fn schemas_check_input_output_and_context() {
    for (key, what) in [("input", "input"), ("output", "output"), ("export", "context")] {
        let schema =
            "{schema: {document: {properties: {n: {$ref: '#/$defs/whole'}}, $defs: {whole: {type: integer}}}}}";
        let document = format!("do: [{{a: {{set: '${{ . }}', {key}: {schema}}}}}]");
        assert!(pure(&document, json!({"n": 1})).await.is_ok());
        let error = pure(&document, json!({"n": "one"})).await.unwrap_err();
        assert!(error.kind.ends_with("/validation"));
        assert!(error.detail.unwrap().starts_with(&format!("the {what} does not fit its schema at /n")));
    }
}

#[tokio::test]
async fn emit_outputs_the_event_that_it_sends() {
    let document = "document: {namespace: shop, name: greet}
do: [{tell: {emit: {event: {with: {type: '${ .type }', data: {to: '${ .name }'}}}}}}]";
    let world = World::echo();
    let event = world.run(document, json!({"type": "greeted", "name": "Ada"})).await.unwrap();
    assert_eq!([&event["source"], &event["time"], &event["data"]["to"]], ["/workflows/shop/greet", STARTED_AT, "Ada"]);
    assert!(event["id"].as_str().unwrap().starts_with("run-1-"));
    assert_eq!(world.log.lock().emits, [event]);
    assert_eq!(world.log.lock().checkpoints, 0);
    for input in [json!({}), json!({"type": "downbeat.run.failed"})] {
        assert!(pure(document, input).await.unwrap_err().kind.ends_with("/validation"));
    }
}

#[tokio::test]
async fn an_endless_loop_fails_at_its_limit_and_lets_others_run() {
    let document = "do: [{t: {try: [{spin: {set: {a: 1}, then: spin}}], catch: {}}}]";
    let world = World::echo();
    let mut turns = 0;
    let error = tokio::select! {
        result = world.run(document, json!({})) => result.unwrap_err(),
        () = async { loop { turns += 1; tokio::task::yield_now().await } } => unreachable!(),
    };
    assert_eq!(error.detail.unwrap(), "the run went past the limit of 100000 tasks");
    assert!(turns > 100);
    let log = world.log.lock();
    assert!(log.steps.len() <= limits::STEPS as usize && log.steps.last().unwrap().error.is_some());
}

#[tokio::test]
async fn growing_data_and_runaway_expressions_fail_at_their_limits() {
    for (set, limit) in
        [("['${ . }', '${ . }']", "16 MiB"), ("['${ . }']", "200 levels"), ("'${ def f: f; f }'", "steps")]
    {
        let error = pure(&format!("do: [{{grow: {{set: {set}, then: grow}}}}]"), json!(1)).await.unwrap_err();
        assert!(error.to_string().contains(limit), "{error}");
    }
}

#[tokio::test]
async fn steps_show_times_and_capped_data() {
    let world = World::echo();
    world.run(r#"do: [{big: {wait: PT2S, output: {as: '"é" * 100000'}}}]"#, json!({"a": 1})).await.unwrap();
    let mut step = serde_json::to_value(&world.log.lock().steps[0]).unwrap();
    let Value::String(output) = step["output"].take() else { panic!("{step}") };
    assert!(output.len() < limits::SHOWN_BYTES + 50 && output.ends_with("é... (about 200002 bytes)"));
    let expected = json!({"task": "/do/0/big", "name": "big", "kind": "wait", "input": {"a": 1}, "output": null,
        "startedAt": STARTED_AT, "endedAt": "2027-01-04T09:00:02Z"});
    assert_eq!(step, expected);
}

#[tokio::test]
async fn the_deepest_nesting_allowed_resumes_and_still_bounds_expressions() {
    let mut task = "{wait: PT1S, output: {as: 'def f: 1 + f; f'}}".to_owned();
    for level in 1..limits::NESTING {
        task = match level % 2 {
            0 => format!("{{\"try\": [{{t: {task}}}], catch: {{when: 'false'}}}}"),
            _ => format!("{{for: {{in: '[1]'}}, do: [{{t: {task}}}]}}"),
        };
    }
    let error = pure(&format!("do: [{{t: {task}}}]"), json!({})).await.unwrap_err();
    assert!(error.to_string().contains("recursion"), "{error}");
}

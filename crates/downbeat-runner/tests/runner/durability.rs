//! A run that is cut off anywhere ends as if it had not been.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use downbeat_runner::{Ending, run};
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::world::{Crash, World, header, program, reply, start};

const SHIPPING: &str = r#"
do:
  - each:
      for: { each: order, in: .orders }
      do:
        - both:
            fork:
              branches:
                - pay:
                    try:
                      - charge: { call: http, with: { method: post, endpoint: '${ "http://api.test/flaky/\($order)" }' } }
                    catch:
                      retry: { delay: PT1S, limit: { attempt: { count: 3 } } }
                - pack:
                    do:
                      - pick: { call: http, with: { method: post, endpoint: 'http://api.test/pick' } }
                      - dry: { wait: PT5S }
                      - wrap: { call: http, with: { method: post, endpoint: 'http://api.test/wrap/x' } }
            export: { as: '$context | .done += [{order: $order, keys: $output}]' }
        - tell: { emit: { event: { with: { type: shipped, data: '${ $order }' } } } }
  - again: { call: http, with: { method: get, endpoint: 'http://api.test/poll' }, export: { as: '$context | .polls += [$output]' } }
  - more: { if: $context.polls | length < 2, set: { a: 1 }, then: again }
output: { as: $context }
"#;

/// Answers with the idempotency key, and fails each flaky call twice first.
fn shop() -> World {
    let seen = Mutex::new(HashMap::<String, usize>::new());
    World::new(move |request| {
        let key = header(request, "Idempotency-Key");
        let times = *seen.lock().entry(key.into()).and_modify(|times| *times += 1).or_insert(1);
        if request.url.contains("flaky") && times < 3 { reply(503, json!("busy")) } else { reply(200, json!(key)) }
    })
}

/// The output, the distinct requests, the events, and the tasks that succeeded.
async fn outcome(world: &World) -> (Value, BTreeSet<(String, String)>, Vec<Value>, Vec<String>) {
    let output = world.run(SHIPPING, json!({"orders": [1, 2, 3]})).await.unwrap();
    let log = world.log.lock();
    assert_eq!(log.repeated, [""; 0]);
    let requests = log.requests.iter().map(|request| (header(request, "Idempotency-Key").into(), request.url.clone()));
    let events = log.emits.iter().map(|event| json!([event["id"], event["data"]]));
    let mut steps: Vec<_> =
        log.steps.iter().filter(|step| step.error.is_none()).map(|step| step.task.clone()).collect();
    steps.sort();
    (output, requests.collect(), events.collect(), steps)
}

#[tokio::test]
async fn a_crash_at_any_checkpoint_changes_nothing_and_repeats_no_finished_call() {
    let calm = shop();
    let expected = outcome(&calm).await;
    let keys: BTreeSet<_> = expected.1.iter().map(|(key, _)| key).collect();
    assert_eq!((keys.len(), expected.2.len(), calm.urls().len()), (11, 3, 17));
    let commits = calm.log.lock().commits;
    assert!(commits > 12);
    for at in 0..commits {
        for crash in [Crash::BeforeCommit, Crash::AfterCommit] {
            let mut world = shop();
            world.crash = Some((at, crash));
            assert_eq!(outcome(&world).await, expected, "commit {at}");
            assert_eq!(world.log.lock().crashes, 1);
            // Only the two calls that can be under way at once may come twice.
            assert!(world.urls().len() <= calm.urls().len() + 2, "commit {at}");
        }
    }
}

#[tokio::test]
async fn each_call_is_stored_before_the_next_is_sent_and_a_dropped_run_resumes() {
    let ask = |name| format!("{{{name}: {{call: http, with: {{method: post, endpoint: 'http://api.test/{name}'}}}}}}");
    let document = format!("do: [{}, {}]", ask("first"), ask("second"));
    let stuck = Arc::new(World::new(|request| reply(200, json!(1)).filter(|_| request.url.ends_with("first"))));
    let task = tokio::spawn({
        let (world, program) = (stuck.clone(), program(&document));
        async move { run(&program, start(&json!({}), None), &*world).await }
    });
    while stuck.urls().len() < 2 {
        tokio::task::yield_now().await;
    }
    task.abort();

    let next = World::echo();
    next.log.lock().states = stuck.log.lock().states.clone();
    next.run(&document, json!({})).await.unwrap();
    assert_eq!(next.urls(), ["http://api.test/second"]);
    assert_eq!(next.log.lock().requests[0].headers, stuck.log.lock().requests[1].headers);
}

#[tokio::test]
async fn a_state_is_small_exact_and_tied_to_its_workflow() {
    let document = "do: [{a: {do: [{b: {wait: PT1S}}]}}]";
    let input = format!(r#"{{"id":123456789012345678901234567890,"note":"{}"}}"#, "x".repeat(5000));
    let world = World::echo();
    let resume = async |document: &str, state: Option<&str>| {
        let start = downbeat_runner::Start { input: input.clone(), ..start(&Value::Null, state.map(String::from)) };
        run(&program(document), start, &world).await
    };
    let Ending::Waiting { until, checkpoint } = resume(document, None).await else { panic!() };
    assert!(checkpoint.state.contains(&input) && checkpoint.state.len() < input.len() + 1000);
    let Ending::Waiting { until: still, .. } = resume(document, Some(&checkpoint.state)).await else {
        panic!("woke early")
    };
    assert_eq!(still, until);
    for (document, state, detail) in
        [("do: [{a: {wait: PT1S}}]", &*checkpoint.state, "changed"), (document, "{}", "cannot be read")]
    {
        let Ending::Faulted { error, .. } = resume(document, Some(state)).await else { panic!() };
        assert!(error.to_string().contains(detail));
    }
}

#[tokio::test]
async fn a_checkpoint_that_the_first_release_stored_resumes_under_the_same_key() {
    let document = r#"
do:
  - each:
      for: { in: '[1]' }
      do:
        - both:
            fork:
              branches:
                - quick: { call: http, with: { method: post, endpoint: '${ .api + "/quick" }' } }
                - guard:
                    try: [{ slow: { call: http, with: { method: post, endpoint: '${ .api + "/slow" }' } } }]
                    catch: {}
"#;
    let mut world = World::new(|request| reply(200, json!(header(request, "Idempotency-Key"))));
    world.adjust = |start| start.run_id = "01a2e6d6-6a55-7000-8df5-5b5ae9b123d5".into();
    world.log.lock().states.push(include_str!("first_release_checkpoint.json").into());
    let key = "01a2e6d6-6a55-7000-8df5-5b5ae9b123d5-7cda077721cdb8992029";
    assert_eq!(world.run(document, json!({})).await.unwrap(), json!(["quick", key]));
    assert_eq!(world.urls(), ["http://127.0.0.1:35595/slow"]);
}

#[tokio::test]
async fn a_long_loop_hands_its_events_over_as_it_goes() {
    let document = r#"do: [{l: {for: {in: '[range(500)]'}, do: [{e: {emit: {event: {with: {type: t, data: '${ "x" * 2000 }'}}}}}]}}]"#;
    let world = World::echo();
    world.run(document, json!({})).await.unwrap();
    let log = world.log.lock();
    assert_eq!(log.emits.iter().map(|event| event["id"].as_str()).collect::<BTreeSet<_>>().len(), 500);
    assert!((2..10).contains(&log.checkpoints));
}

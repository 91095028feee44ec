//! `downbeat.retry`, and the time-outs that give a call longer.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use downbeat_core::schedule::Overlap;
use downbeat_runner::{NoReply, Start, limits};
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::world::{Answer, Crash, World, body, header, reply};

const ASK: &str = "call: http, with: {method: post, endpoint: 'http://api.test/ask'}";

fn with_retry(start: &mut Start) {
    start.retry.is_explicit = true;
}

fn status(status: u16) -> Answer {
    reply(status, json!(status))
}

fn unanswered() -> Answer {
    Some(Err(NoReply::Unanswered))
}

/// Gives these answers in turn, and then the last for ever.
fn answering(answers: Vec<Answer>, adjust: fn(&mut Start)) -> World {
    let last = answers.last().unwrap().clone();
    let answers = Mutex::new(answers.into_iter());
    let mut world = World::new(move |_| answers.lock().next().unwrap_or(last.clone()));
    world.adjust = adjust;
    world
}

/// The output or the error's text, and how many requests it took.
async fn outcome(world: &World, task: &str) -> (Result<Value, String>, usize) {
    let result = world.run(&format!("do: [{{a: {{{task}}}}}]"), json!({})).await;
    (result.map_err(|error| error.to_string()), world.urls().len())
}

async fn assert_fails(world: &World, task: &str, words: &str, requests: usize) {
    let (result, sent) = outcome(world, task).await;
    assert!(result.as_ref().is_err_and(|error| error.contains(words)), "{result:?}");
    assert_eq!(sent, requests, "{result:?}");
}

#[tokio::test]
async fn only_passing_failures_are_tried_again_and_only_with_retry() {
    let answers = || vec![status(503), Some(Err(NoReply::Passing("refused".into()))), status(200)];
    let world = answering(answers(), with_retry);
    assert_eq!(outcome(&world, ASK).await, (Ok(json!(200)), 3));
    assert_eq!(world.log.lock().waits, [1, 2].map(Duration::from_secs));
    assert_eq!(world.step_names(), ["a"]);

    assert_fails(&answering(answers(), |_| {}), ASK, "/do/0/a: POST http://api.test/ask answered 503", 1).await;
    for lasting in [status(404), status(409), Some(Err(NoReply::Lasting("forbidden".into())))] {
        assert_fails(&answering(vec![lasting], with_retry), ASK, "/do/0/a: POST", 1).await;
    }
}

#[tokio::test]
async fn each_call_has_its_own_attempts_and_max_age() {
    let limited = |start: &mut Start| {
        with_retry(start);
        start.retry.attempts = Some(3);
        start.retry.max_age = Duration::from_secs(10);
    };
    let twice = format!("do: [{{b: {{{ASK}}}}}, {{w: {{wait: P2D}}}}, {{c: {{{ASK}}}}}]");
    let world = answering([503, 503, 200, 503].map(status).into(), limited);
    assert_fails(&world, &twice, "/c: gave up after attempt 3: POST http://api.test/ask answered 503", 6).await;

    let brief = |start: &mut Start| {
        with_retry(start);
        start.retry.max_age = Duration::from_secs(4);
    };
    assert_fails(&answering(vec![status(503)], brief), ASK, "attempt 3, as no other could start by", 3).await;
    let mut late = answering(vec![status(503)], brief);
    late.downtime = Duration::from_secs(60);
    assert_fails(&late, ASK, "attempt 1, as no other could start by", 1).await;
}

#[tokio::test]
async fn the_documents_own_catch_comes_first() {
    let caught =
        |catch: &str| format!("try: [{{i: {{try: [{{b: {{{ASK}}}}}], catch: {{when: 'false'}}}}}}], catch: {catch}");
    for (catch, output, requests, failures) in [
        ("{do: [{c: {set: {caught: 1}}}]}", json!({"caught": 1}), 1, 0),
        ("{when: '$error.instance | endswith(\"/b\")'}", json!({}), 1, 0),
        ("{errors: {with: {status: 404}}}", json!(200), 4, 3),
        ("{exceptWhen: '$error.status == 503'}", json!(200), 4, 3),
        ("{retry: {limit: {attempt: {count: 1}}}, do: [{c: {set: {caught: 1}}}]}", json!({"caught": 1}), 2, 0),
        ("{retry: {limit: {attempt: {count: 1}}}}", json!(200), 4, 2),
        (&*format!("{{do: [{{c: {{{ASK}}}}}]}}"), json!(200), 4, 2),
    ] {
        let world = answering([503, 503, 503, 200].map(status).into(), with_retry);
        assert_eq!(outcome(&world, &caught(catch)).await, (Ok(output), requests), "{catch}");
        assert_eq!(world.log.lock().failures.len(), failures, "{catch}");
    }
}

#[tokio::test]
async fn a_time_out_around_a_call_ends_the_attempts_and_its_own_does_not() {
    let soon = "timeout: {after: PT2S}";
    let around = format!("do: [{{b: {{{ASK}}}}}], {soon}");
    assert_fails(&answering(vec![status(503)], with_retry), &around, "Timeout Error (408) at /do/0/a:", 2).await;

    let world = answering([503, 503, 503, 200].map(status).into(), with_retry);
    assert_eq!(outcome(&world, &format!("{ASK}, {soon}")).await, (Ok(json!(200)), 4));
}

#[tokio::test]
async fn a_call_may_take_what_is_left_of_the_first_time_out_around_it() {
    let tasks = format!("[{{w: {{wait: PT10M}}}}, {{b: {{{ASK}}}}}]");
    let hour = "timeout: {after: PT1H}";
    let unlimited: fn(&mut Start) = |_| {};
    let limited: fn(&mut Start) = |start| start.deadline = Some(start.started_at + Duration::from_mins(40));
    for (document, adjust, minutes) in [
        (format!("do: {tasks}"), limited, 30),
        (format!("{{do: {tasks}, {hour}}}"), unlimited, 50),
        (format!("{{do: {tasks}, {hour}}}"), limited, 30),
        (format!("do: [{{a: {{do: {tasks}, {hour}}}}}]"), unlimited, 50),
        (
            format!("do: [{{a: {{try: {tasks}, catch: {{retry: {{limit: {{attempt: {{duration: PT1H}}}}}}}}}}}}]"),
            unlimited,
            50,
        ),
        (format!("{{use: {{functions: {{f: {{{ASK}}}}}}}, do: [{{a: {{call: f, {hour}}}}}]}}"), unlimited, 60),
    ] {
        let world = answering(vec![status(200)], adjust);
        world.run(&document, json!({})).await.unwrap();
        assert_eq!(world.log.lock().requests[0].timeout.as_secs() / 60, minutes, "{document}");
    }
}

#[tokio::test]
async fn an_unanswered_call_is_sent_three_times_at_most_and_once_if_runs_may_not_overlap() {
    let world = answering(vec![unanswered(), status(409), unanswered()], with_retry);
    assert_fails(&world, ASK, "gave up after attempt 4; the call may have run", 4).await;

    let skipping = |start: &mut Start| {
        with_retry(start);
        start.overlap = Overlap::Skip;
    };
    let world = answering(vec![status(503), unanswered()], skipping);
    assert_fails(&world, ASK, "attempt 2, as another might overlap it; the call may have run", 2).await;

    let signed = "call: http, with: {method: post, endpoint: {uri: 'http://api.test/ask',
        authentication: {oauth2: {authority: 'http://slow.test', client: {id: a, secret: b}}}}}";
    let answers = [vec![unanswered(); 4], vec![reply(200, json!({"access_token": "token"})), status(200)]].concat();
    assert_eq!(outcome(&answering(answers, skipping), signed).await, (Ok(json!(200)), 6));
}

#[tokio::test]
async fn a_conflict_after_a_crash_is_waited_out_for_a_calls_time_even_without_retry() {
    let twice = format!("do: [{{b: {{{ASK}}}}}, {{c: {{{ASK}}}}}]");
    let mut world = answering([200, 409, 409, 201].map(status).into(), |_| {});
    world.crash = Some((0, Crash::AfterCommit));
    assert_eq!(outcome(&world, &twice).await, (Ok(json!(201)), 4));

    let mut world = answering([409, 201].map(status).into(), |_| {});
    world.crash = Some((1, Crash::AfterCommit));
    assert_eq!(outcome(&world, &format!("do: [{{w: {{wait: PT1S}}}}, {{b: {{{ASK}}}}}]")).await, (Ok(json!(201)), 2));

    let starting_over: fn(&mut Start) = |start| start.starts_over = start.state.is_none();
    assert_fails(&answering([200, 409].map(status).into(), starting_over), &twice, "/c: POST", 2).await;
    let world = answering(vec![status(409)], starting_over);
    assert_fails(&world, ASK, "gave up after attempt 11", 11).await;
    assert!(world.log.lock().waits.iter().sum::<Duration>() <= limits::CALL_TIME);
}

const ORDERS: &str = r#"
do:
  - each:
      for: { in: '[1, 2]' }
      do:
        - both:
            fork:
              branches:
                - pay:
                    call: http
                    with: { method: post, endpoint: 'http://api.test/flaky', body: '${ [$item, $context, now] }' }
                - pack:
                    do:
                      - pick:
                          call: http
                          with: { method: post, endpoint: 'http://api.test/pick' }
                          export: { as: '$context | .picked += 1' }
                      - dry: { wait: PT2S }
output: { as: $context }
"#;

#[tokio::test]
async fn a_retry_sends_the_same_request_and_keeps_the_other_branches_across_any_crash() {
    for crash in std::iter::once(None).chain((0..8).map(|at| Some((at, Crash::AfterCommit)))) {
        let seen = Mutex::new(HashMap::<String, usize>::new());
        let mut world = World::new(move |request| {
            let key = header(request, "Idempotency-Key");
            let times = *seen.lock().entry(key.into()).and_modify(|times| *times += 1).or_insert(1);
            if request.url.contains("flaky") && times < 3 { status(503) } else { reply(200, json!(key)) }
        });
        (world.adjust, world.crash) = (with_retry, crash);
        assert_eq!(world.run(ORDERS, json!({})).await.unwrap(), json!({"picked": 2}));
        let log = world.log.lock();
        assert_eq!((log.repeated.len(), log.crashes), (0, usize::from(crash.is_some())));
        let keys: BTreeSet<_> = log.requests.iter().map(|request| header(request, "Idempotency-Key")).collect();
        assert_eq!(keys.len(), 4);
        if crash.is_none() {
            let bodies: BTreeSet<_> = log.requests.iter().map(body).filter(|body| !body.is_empty()).collect();
            assert_eq!((log.requests.len(), bodies.len()), (8, 2));
        }
    }
}

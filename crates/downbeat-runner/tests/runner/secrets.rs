//! Secrets reach the hosts that they list, and nothing that is stored or shown.

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use downbeat_runner::{Ending, Secret, run};
use serde_json::{Value, json};

use crate::world::{World, body, header, program, reply, start, typed};

const TOKEN: &str = "t0p/secret+\"42\"";
const PASSWORD: &str = "hunter2hunter2";

fn with_secrets(mut world: World) -> World {
    let secret = |value| Secret { value, hosts: vec!["api.test".into(), "*.eu.test:8443".into()] };
    world.secrets =
        vec![("token", secret(json!(TOKEN))), ("login", secret(json!({"username": "ada", "password": PASSWORD})))];
    world
}

fn document(tasks: &str) -> String {
    format!("use: {{secrets: [token, login]}}\ndo: [{tasks}]")
}

/// Runs it, and checks that nothing kept holds a secret in any form that the tests send.
async fn guarded(world: &World, tasks: &str, input: Value) -> Result<Value, String> {
    let result = world.run(&document(tasks), input).await.map_err(|error| error.to_string());
    let log = world.log.lock();
    let kept = format!("{result:?} {:?} {:?} {:?}", log.states, log.steps, log.emits);
    let encoded = [TOKEN, PASSWORD, &format!("ada:{PASSWORD}")].map(|text| STANDARD_NO_PAD.encode(text));
    for form in ["t0p", "T0P", PASSWORD].into_iter().chain(encoded.iter().map(String::as_str)) {
        assert!(!kept.contains(form), "{form} in {kept}");
    }
    result
}

fn call(uri: &str, authentication: &str, rest: &str) -> String {
    format!(
        "{{ask: {{call: http, with: {{method: post, endpoint: {{uri: '{uri}', authentication: {authentication}}}, {rest}}}}}}}"
    )
}

#[tokio::test]
async fn credentials_are_sent_and_their_echo_is_removed() {
    let basic = format!("Basic {}", STANDARD_NO_PAD.encode(format!("ada:{PASSWORD}")));
    let computed = r#"headers: {Authorization: '${ "Basic " + ("ada:" + $secrets.login.password | @base64) }'}"#;
    for (authentication, rest, sent) in [
        ("{bearer: {use: token}}", "output: response", format!("Bearer {TOKEN}")),
        ("{bearer: {token: '${ $secrets.token }'}}", "query: {t: '${ $secrets.token }'}", format!("Bearer {TOKEN}")),
        ("{basic: {use: login}}", "body: '${ $secrets }'", basic.clone()),
        ("null", computed, basic),
        ("{basic: {username: a, password: '${ .word }'}}", "", "Basic YTpi".into()),
    ] {
        let world = with_secrets(World::echo());
        guarded(&world, &(call("http://api.test", authentication, rest) + ", {w: {wait: PT1S}}"), json!({"word": "b"}))
            .await
            .unwrap();
        assert_eq!(header(&world.log.lock().requests[0], "authorization"), sent);
    }
}

#[tokio::test]
async fn an_echo_is_removed_from_raw_output_and_errors() {
    let world = with_secrets(World::new(|_| reply(200, json!(PASSWORD))));
    let raw = guarded(&world, &call("http://api.test", "null", "output: raw"), json!({})).await.unwrap();
    assert_eq!(
        STANDARD_NO_PAD.decode(raw.as_str().unwrap().trim_end_matches('=')).unwrap(),
        b"\"[secret login.password]\""
    );
    let world = with_secrets(World::new(|request| reply(401, json!(request.headers))));
    let error = guarded(&world, &call("http://api.test/x", "{basic: {use: login}}", ""), json!({})).await.unwrap_err();
    assert!(error.contains("Basic [secret]"), "{error}");
}

#[tokio::test]
async fn an_echo_is_removed_however_its_json_is_escaped() {
    for (echo, status, media_type, rest) in [
        (r#"{"bad": "t0p\/secret+\"42\""}"#, 401, "application/json", ""),
        (r#"{"bad": "t0p/secret\u002B\u002242\u0022"}"#, 401, "application/json", ""),
        (r#"{"bad": "t0p/secret\u002B\u002242\u0022"}"#, 200, "application/json", "output: raw"),
        (r#"<script>bad("t0p\/secret+\"42\"")</script>"#, 200, "text/html", ""),
    ] {
        let world = with_secrets(World::new(move |_| typed(status, media_type, echo.as_bytes())));
        let shown = match guarded(&world, &call("http://api.test", "{bearer: {use: token}}", rest), json!({})).await {
            Ok(Value::String(raw)) if !rest.is_empty() => {
                String::from_utf8(STANDARD_NO_PAD.decode(raw.trim_end_matches('=')).unwrap()).unwrap()
            }
            other => format!("{other:?}"),
        };
        assert!(shown.contains("[secret") && !shown.contains("t0p"), "{shown}");
    }
}

#[tokio::test]
async fn a_secret_travels_through_data_waits_and_events_only_by_name() {
    let tasks = format!(
        r#"{{keep: {{set: {{auth: '${{ "Key " + $secrets.token }}', same: '${{ .given == $secrets.token }}'}}, export: {{as: .}}}}}},
        {{w: {{wait: PT1S}}}}, {}, {{tell: {{emit: {{event: {{with: {{type: t, data: '${{ $context }}'}}}}}}, output: {{as: .data}}}}}}"#,
        call("http://api.test", "null", "headers: {X-Key: '${ .auth }'}")
    );
    let world = with_secrets(World::echo());
    let shown = json!({"auth": "Key [secret token]", "same": true});
    assert_eq!(guarded(&world, &tasks, json!({"given": TOKEN})).await.unwrap(), shown);
    let log = world.log.lock();
    assert_eq!((header(&log.requests[0], "x-key"), &log.emits[0]["data"]), (&*format!("Key {TOKEN}"), &shown));
}

#[tokio::test]
async fn a_value_computed_from_a_secret_is_never_kept() {
    for tasks in [
        "{a: {set: '${ $secrets.token | @base64 }'}}",
        "{a: {set: '${ $secrets.token }'}}, {w: {wait: PT1S}}, {b: {set: '${ ascii_upcase }'}}",
        "{a: {set: '${ $secrets.token[:5] | error }'}}",
        "{a: {raise: {error: {type: t, status: 1, detail: '${ $secrets.token }'}}}}",
    ] {
        assert!(guarded(&with_secrets(World::echo()), tasks, json!({})).await.is_err(), "{tasks}");
    }
}

#[tokio::test]
async fn a_request_with_a_secret_goes_only_to_its_hosts() {
    let sends = async |tasks: String| {
        let world = with_secrets(World::echo());
        let result = guarded(&world, &tasks, json!({"forged": "[secret token]"})).await;
        assert!(
            result.is_ok() || result.as_ref().is_err_and(|error| error.contains("may not be sent to")),
            "{result:?}"
        );
        world.urls().len() == 1
    };
    for (uri, allowed) in [
        ("https://API.test:9/a", true),
        ("https://a.eu.test:8443", true),
        ("https://a.eu.test", false),
        ("https://aeu.test:8443", false),
        ("https://api.test.other.test", false),
        ("https://api.test@other.test", false),
    ] {
        assert_eq!(sends(call(uri, "{bearer: {use: token}}", "")).await, allowed, "{uri}");
    }
    let elsewhere = |body| call("http://other.test", "null", &format!("body: '${{ {body} }}'"));
    assert!(!sends(elsewhere("$secrets.token | explode")).await);
    assert!(
        !sends(format!("{{a: {{set: '${{ $secrets }}'}}}}, {{w: {{wait: PT1S}}}}, {}", elsewhere(".token | @base64")))
            .await
    );
    assert!(sends(format!("{{a: {{set: '${{ . + $secrets }}'}}}}, {}", elsewhere(".forged"))).await);
}

#[tokio::test]
async fn a_waiting_run_uses_a_rotated_secret() {
    let tasks = format!(
        "{{a: {{set: '${{ $secrets }}'}}}}, {{w: {{wait: PT1S}}}}, {}",
        call("http://api.test", "null", "body: '${ .token }'")
    );
    let mut world = with_secrets(World::echo());
    let Ending::Waiting { checkpoint, .. } = run(&program(&document(&tasks)), start(&json!({}), None), &world).await
    else {
        panic!()
    };
    world.log.lock().states.push(checkpoint.state);
    world.secrets[0].1.value = json!("rotated");
    guarded(&world, &tasks, json!({})).await.unwrap();
    assert_eq!(body(&world.log.lock().requests[0]), r#""rotated""#);
}

#[tokio::test]
async fn a_missing_secret_fails_the_run_before_its_first_task() {
    let world = World::echo();
    let error = world.run(&document(&call("http://api.test", "null", "")), json!({})).await.unwrap_err();
    assert_eq!((error.status, world.urls().len()), (403, 0));
}

fn oauth2(authority: &str, client: &str) -> String {
    format!(
        "{{oauth2: {{authority: '{authority}', scopes: [a, b], client: {{id: ada, secret: '${{ $secrets.login.password }}', {client}}}}}}}"
    )
}

fn authority() -> World {
    with_secrets(World::new(|request| match request.url.rsplit('/').next() {
        Some("token") if request.url.contains("denied") => reply(400, json!(body(request))),
        Some("token") => reply(200, json!({"access_token": "t0p-access", "expires_in": 100})),
        Some("revoked") => reply(401, json!({})),
        _ => reply(200, json!(request.headers)),
    }))
}

#[tokio::test]
async fn an_oauth2_token_is_shared_until_it_expires_or_is_refused() {
    let ask = |path: &str| call(&format!("http://api.test/{path}"), &oauth2("http://api.test/shared/", ""), "");
    let (ok, revoked) = (ask("ok"), ask("revoked"));
    let tasks = format!(
        "{{f: {{fork: {{branches: [{ok}, {ok}]}}}}}}, {{w: {{wait: PT95S}}}}, {ok}, {{t: {{try: [{revoked}], catch: {{}}}}}}, {ok}"
    );
    let world = authority();
    guarded(&world, &tasks, json!({})).await.unwrap();
    let ends: Vec<_> = world.urls().iter().map(|url| url.rsplit('/').next().unwrap().to_owned()).collect();
    assert_eq!(ends, ["token", "ok", "ok", "token", "ok", "revoked", "token", "revoked", "token", "ok"]);
    let log = world.log.lock();
    assert_eq!(log.requests[0].url, "http://api.test/shared/oauth2/token");
    assert_eq!(
        body(&log.requests[0]),
        format!("grant_type=client_credentials&client_id=ada&client_secret={PASSWORD}&scope=a%20b")
    );
    assert_eq!(header(&log.requests[1], "authorization"), "Bearer t0p-access");
}

#[tokio::test]
async fn oauth2_failures_are_told_without_the_credentials() {
    for (api, issuer, client, status, sent) in [
        ("http://api.test", "http://api.test/denied", "", "(401)", 1),
        ("http://api.test", "http://other.test", "", "(403)", 0),
        ("http://other.test", "http://api.test/basic", "authentication: client_secret_basic", "(403)", 1),
    ] {
        let world = authority();
        let error = guarded(&world, &call(api, &oauth2(issuer, client), ""), json!({})).await.unwrap_err();
        assert!(error.contains(status) && world.urls().len() == sent, "{error}");
        let is_basic = |request| header(request, "authorization").starts_with("Basic ");
        assert_eq!(world.log.lock().requests.iter().any(is_basic), !client.is_empty());
    }
}

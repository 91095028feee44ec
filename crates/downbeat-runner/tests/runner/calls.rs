//! HTTP and OpenAPI calls.

use std::time::Instant;

use downbeat_runner::{NoReply, limits};
use serde_json::{Value, json};

use crate::world::{Answer, World, body, header, reply, typed};

fn calling(with: &str) -> String {
    format!("do: [{{ask: {{call: http, with: {{{with}}}}}}}]")
}

async fn answered(answer: Answer, options: &str) -> Result<Value, String> {
    let document = calling(&format!("method: get, endpoint: 'http://me:pw@api.test/a?key=k', {options}"));
    World::new(move |_| answer.clone()).run(&document, json!({})).await.map_err(|error| error.to_string())
}

#[tokio::test]
async fn one_call_costs_no_checkpoint_and_keeps_data_as_data() {
    let with =
        "method: post, endpoint: 'http://api.test/{name}/{none}?n={n}', query: {tag: '${ .tags }', no: '${ null }'},
        headers: {X-Count: '${ .n }', Content-Length: 1}, body: {name: '${ .name }'}";
    let world = World::echo();
    world.run(&calling(with), json!({"name": "a/b?c", "n": 2, "tags": ["x&y", "é"]})).await.unwrap();
    let log = world.log.lock();
    let [request] = &log.requests[..] else { panic!() };
    assert_eq!((&*request.method, &*request.url), ("POST", "http://api.test/a%2Fb%3Fc/?n=2&tag=x%26y&tag=%C3%A9"));
    assert_eq!(
        ["x-count", "content-type", "content-length"].map(|name| header(request, name)),
        ["2", "application/json", ""]
    );
    assert_eq!(body(request), r#"{"name":"a/b?c"}"#);
    assert!(header(request, "idempotency-key").starts_with("run-1-"));
    assert_eq!((log.checkpoints, request.timeout), (0, limits::CALL_TIME));
}

#[tokio::test]
async fn data_that_would_change_the_request_is_refused() {
    let document = calling("method: get, endpoint: 'http://api.test/a/{id}', headers: {X-Note: '${ .note }'}");
    for input in [json!({"id": ".."}), json!({"id": [1]}), json!({"note": "a\r\nX-Admin: 1"})] {
        let world = World::echo();
        assert!(world.run(&document, input).await.unwrap_err().kind.ends_with("/expression"));
        assert!(world.urls().is_empty());
    }
}

#[tokio::test]
async fn a_body_follows_its_content_type() {
    for (media_type, given, sent) in
        [("application/x-www-form-urlencoded", "{a: b c}", "a=b%20c"), ("text/plain", "hi", "hi")]
    {
        let with =
            format!("method: put, endpoint: 'http://api.test', headers: {{content-type: {media_type}}}, body: {given}");
        assert_eq!(World::echo().run(&calling(&with), json!({})).await.unwrap()["body"], sent);
    }
}

#[tokio::test]
async fn a_reply_is_read_by_its_type() {
    assert_eq!(answered(typed(200, "application/hal+json", b"\xef\xbb\xbf[1]"), "").await, Ok(json!([1])));
    assert_eq!(answered(typed(200, "text/plain", b"[1]"), "").await, Ok(json!("[1]")));
    assert_eq!(answered(typed(200, "image/png", b"a\xff"), "").await, Ok(json!("Yf8=")));
    assert_eq!(answered(typed(204, "application/json", b""), "").await, Ok(Value::Null));
    assert_eq!(answered(reply(200, json!(1)), "output: raw").await, Ok(json!("MQ==")));
    let whole = answered(reply(302, json!(1)), "output: response, redirect: true").await.unwrap();
    assert_eq!(
        [&whole["statusCode"], &whole["content"], &whole["request"]["method"]],
        [&json!(302), &json!(1), &json!("GET")]
    );
    assert_eq!(whole["headers"], json!({"content-type": "application/json; charset=utf-8"}));
}

#[tokio::test]
async fn a_failed_call_is_a_communication_error() {
    let huge = vec![b' '; limits::REPLY_BYTES + 1];
    for (answer, status, detail) in [
        (reply(404, json!("gone")), 404, r#"GET http://api.test/a answered 404: "gone""#),
        (typed(302, "text/plain", b""), 302, "GET http://api.test/a answered 302"),
        (Some(Err(NoReply::Passing("refused".into()))), 500, "GET http://api.test/a failed: refused"),
        (typed(200, "text/plain", &huge), 500, "GET http://api.test/a failed: the reply goes past the limit of 4 MiB"),
        (typed(200, "application/json", b"<p>"), 500, "the reply cannot be read: not JSON: value expected at byte 0"),
    ] {
        assert_eq!(answered(answer, "").await, Err(format!("Communication Error ({status}) at /do/0/ask: {detail}")));
    }
}

#[tokio::test]
async fn a_time_out_or_a_lost_race_gives_up_a_call() {
    let hang = "call: http, with: {method: get, endpoint: 'http://api.test'}";
    let ticking = || {
        let mut world = World::new(|_| None);
        world.ticking = Some(Instant::now());
        world
    };
    let error = ticking().run(&format!("do: [{{a: {{{hang}, timeout: {{after: PT0.02S}}}}}}]"), json!({})).await;
    assert_eq!(error.unwrap_err().status, 408);
    let race = format!(
        "do: [{{r: {{fork: {{compete: true, branches: [{{a: {{{hang}}}}}, {{b: {{wait: PT0.02S}}}}]}}}}}}, {{w: {{wait: P1D}}}}]"
    );
    assert_eq!(ticking().run(&race, json!(5)).await.unwrap(), json!(5));
}

#[tokio::test]
async fn branches_call_at_once_up_to_a_limit() {
    let branches = vec!["{b: {call: http, with: {method: get, endpoint: 'http://api.test'}}}"; 100].join(",");
    let document = format!("do: [{{all: {{fork: {{branches: [{branches}]}}}}}}]");
    let stuck = World::new(|_| None);
    tokio::select! {
        _ = stuck.run(&document, json!({})) => unreachable!(),
        () = async { for _ in 0..200 { tokio::task::yield_now().await } } => {}
    }
    assert_eq!(stuck.urls().len(), limits::CALLS_AT_ONCE);
    assert_eq!(World::echo().run(&document, json!({})).await.unwrap().as_array().unwrap().len(), 100);
}

const SWAGGER: &str = r##"{"swagger": "2.0", "host": "pets.test", "basePath": "/v2", "schemes": ["https"],
  "parameters": {"id": {"name": "id", "in": "path"}},
  "paths": {"/pets/{id}": {"parameters": [{"$ref": "#/parameters/id"}], "put": {"operationId": "save", "parameters": [
    {"name": "tags", "in": "query"}, {"name": "X-Trace", "in": "header"}, {"name": "pet", "in": "body"}]}}}}"##;
const OPENAPI: &str = "
openapi: 3.0.0
servers: [{url: '/{version}', variables: {version: {default: v3}}}]
paths:
  /pets:
    post:
      operationId: save
      parameters: [{name: tags, in: query}]
      requestBody: {content: {application/json: {}}}
";

async fn operate(name: &'static str, operation: &str, parameters: Value) -> (World, Result<Value, String>) {
    let world = World::new(move |request| match request.url.rsplit('.').next() {
        Some("json") => typed(200, "application/json", SWAGGER.as_bytes()),
        Some("yaml") => typed(200, "text/yaml", OPENAPI.as_bytes()),
        _ => reply(200, json!([request.method, request.url, header(request, "x-trace"), body(request)])),
    });
    let with =
        format!("document: {{endpoint: 'http://docs.test/{name}'}}, operationId: {operation}, parameters: '${{ . }}'");
    let result = world.run(&format!("do: [{{ask: {{call: openapi, with: {{{with}}}}}}}]"), parameters).await;
    (world, result.map_err(|error| error.detail.unwrap()))
}

#[tokio::test]
async fn a_swagger_operation_places_its_parameters_and_the_document_is_cached() {
    let parameters = json!({"id": "a b", "tags": [1, 2], "X-Trace": "t", "pet": {"name": "Rex"}});
    let (first, output) = operate("api.json", "save", parameters).await;
    assert_eq!(output, Ok(json!(["PUT", "https://pets.test/v2/pets/a%20b?tags=1%2C2", "t", r#"{"name":"Rex"}"#])));
    let (second, _) = operate("api.json", "save", json!({"id": 1})).await;
    assert_eq!((first.urls().len(), second.urls().len()), (2, 1));
    for (operation, parameters, detail) in [
        ("save", json!({}), r#"the operation needs the parameter "id""#),
        ("save", json!({"id": 1, "x": 1}), r#"the operation has no parameter "x""#),
        ("saev", json!({}), r#"unknown operationId "saev"; did you mean "save"?"#),
    ] {
        assert_eq!(operate("api.json", operation, parameters).await.1, Err(detail.into()));
    }
    assert!(operate("page.html", "save", json!({})).await.1.unwrap_err().ends_with("no usable OpenAPI document"));
}

#[tokio::test]
async fn an_openapi_3_body_is_given_whole_or_by_its_members() {
    for parameters in [json!({"tags": [1, 2], "body": {"name": "Rex"}}), json!({"tags": [1, 2], "name": "Rex"})] {
        let expected = json!(["POST", "http://docs.test/v3/pets?tags=1&tags=2", "", r#"{"name":"Rex"}"#]);
        assert_eq!(operate("api.yaml", "save", parameters).await.1, Ok(expected));
    }
}

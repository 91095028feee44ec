"""What the built-in runner does, shows and refuses."""

import base64
import json
from urllib.parse import parse_qs

from harness import Reply, cloud_event, document, downbeat, schedule
from harness.flows import call, emit, ended, on_one, results, run_now, set_aside

UNSUPPORTED = """\
document: { dsl: '1.0.3', namespace: test, name: unsupported, version: '1.0.0' }
do:
  - backUp:
      run: { shell: { command: ls } }
  - hear:
      listen: { to: { any: [] } }
  - ask:
      call: grpc
      with: {}
"""


def test_secrets_reach_only_their_hosts_and_show_nowhere(start_node, receiver):
    token, password, client_secret, issued = "tok-9f8e7d", "pass-1a2b3c", "client-5e6f7a", "issued-0c1d2e"
    client = {"authority": receiver.url, "client": {"id": "downbeat", "secret": client_secret}}
    values = {"token": token, "login": json.dumps({"username": "ada", "password": password})}
    values |= {"client": json.dumps(client), "foreign": "foreign-3b4c5d"}
    hosts = dict.fromkeys(values, receiver.address) | {"foreign": "api.example.com"}
    node = start_node(
        *(f'--secrets={name} = {{ env = "{name}", hosts = ["{hosts[name]}"] }}' for name in values), env=values
    )
    receiver.on("/echo", lambda request: Reply(body={"got": request.headers["authorization"], "pad": "x" * 10_000}))
    receiver.on("/oauth2/token", Reply(body={"access_token": issued, "expires_in": 3600}))

    def signed(scheme, secret):
        return call({"uri": f"{receiver.url}/echo", "authentication": {scheme: {"use": secret}}})

    tasks = [{"bearer": signed("bearer", "token")}, {"basic": signed("basic", "login")}]
    tasks += [{"oauth2": signed("oauth2", "client")}, {"keep": {"set": {"kept": "${ $secrets.token }"}}}]
    tasks += [{"rest": {"wait": "PT0.1S"}}, {"stray": signed("bearer", "foreign")}]
    node.apply(document("signed", None, do=tasks) | {"use": {"secrets": list(values)}})

    run = ended(node, run_now(node, "test.signed"))

    basic = base64.b64encode(f"ada:{password}".encode()).decode()
    sent = [request.headers["authorization"] for request in receiver.requests("/echo")]
    assert sent == [f"Bearer {token}", f"Basic {basic}", f"Bearer {issued}"]
    assert parse_qs(receiver.requests("/oauth2")[0].body.decode())["client_secret"] == [client_secret]
    first, *_, keep, _, stray = run["steps"]
    assert (first["task"], first["input"]) == ("/do/0/bearer", {}) and first["startedAt"] <= first["endedAt"]
    assert "Bearer [secret token]" in first["output"] and len(first["output"]) < 4200
    assert keep["output"] == {"kept": "[secret token]"}
    assert (run["state"], stray["error"]["status"]) == ("failed", 403)
    shown = node.cli("runs", "show", run["id"]).stdout
    assert "stray" in shown
    stored = b"".join(path.read_bytes() for path in node.home.glob("downbeat.db*")).decode(errors="replace")
    for secret in (token, password, basic, client_secret, issued, "foreign-3b4c5d"):
        assert secret not in json.dumps(run) + shown + node.log + stored


def test_emit_starts_another_workflow_but_never_its_own_and_text_in_events_stays_text(node):
    text = "${ $secrets | halt } {order}"
    node.apply(
        document("first", on_one("asked"), do=[{"tell": emit("told", "${ .[0].data }")}]),
        document("second", on_one("told"), do=[{"again": emit("asked", "${ .[0].data }")}]),
    )

    node.send(cloud_event("asked", {"text": text, "total": 2**70}))

    [run] = results(node, "test.second")
    assert json.dumps(run["output"]["data"]) == json.dumps({"text": text, "total": 2**70})
    assert "loop" in set_aside(node, "refused")[0]["reason"]
    assert len(node.runs()) == 2


def test_the_ending_of_a_run_is_an_event_only_for_filters_that_ask_for_it(node):
    node.apply(
        document("count", None, do=[{"sum": {"set": "${ {total: 1180591620717411303424} }"}}]),
        document("follow", on_one("downbeat.run.succeeded", subject="test.count")),
        document("every", {"on": {"any": []}}),
    )

    run_id = run_now(node, "test.count")

    told = results(node, "test.follow")[0]["events"][0]["data"]
    assert (told["runId"], json.dumps(told["output"])) == (run_id, json.dumps({"total": 2**70}))
    assert node.runs("test.every") == []


def test_what_the_runner_lacks_is_refused_by_task_and_line_unless_it_is_not_the_target(node):
    reply = node.http.post("/api/v1/apply", content=UNSUPPORTED)

    assert reply.status_code == 400
    errors = reply.json()["errors"]
    assert [error["position"][0] for error in errors] == [4, 6, 8]
    assert all(f'"{name}"' in error["cause"] for name, error in zip(("backUp", "hear", "ask"), errors, strict=True))
    assert node.items("/api/v1/schedules") == []
    checked = downbeat("validate", node.write("unsupported.yaml", UNSUPPORTED), expect=1)
    assert "backUp" in checked.stdout + checked.stderr

    elsewhere = ", metadata: { downbeat: { target: { conductor: { name: back_up } } } } }"
    node.apply(UNSUPPORTED.replace(" }\ndo:", f"{elsewhere}\ndo:"))


def test_an_endless_loop_a_huge_reply_and_a_runaway_expression_fail_their_own_run(node, receiver):
    cases = {
        "loop": ({"set": {"a": 1}, "then": "task"}, "limit of 100000 tasks"),
        "reply": (call(receiver.on("/huge", Reply(body=b"x" * (5 << 20)))), "limit of 4194304 bytes"),
        "steps": ({"set": "${ def again: again; again }"}, "limit of 1000000 steps"),
        "size": ({"set": '${ "x" * 4000000000 }'}, "limit of 16 MiB"),
    }
    node.apply(
        document("well", None), *(document(name, None, do=[{"task": task}]) for name, (task, _) in cases.items())
    )

    runs = {name: run_now(node, f"test.{name}") for name in (*cases, "well")}

    for name, (_, limit) in cases.items():
        run = ended(node, runs[name])
        assert run["state"] == "failed" and limit in run["reason"], name
    assert ended(node, runs["well"])["state"] == "succeeded"


def test_a_conductor_schedule_runs_a_registered_document(node):
    def nightly(name, workflow):
        return schedule(name) | {"startWorkflowRequest": {"name": workflow, "input": {"format": "pdf"}}}

    note = {"format": "${ .format }", "by": "${ ._startedByScheduler }", "trigger": "${ $runtime.metadata.trigger }"}
    node.apply(document("report", None, do=[{"note": {"set": note}}]))
    node.post("/api/scheduler/schedules", nightly("nightly", "test.report"))
    node.post("/api/scheduler/schedules", nightly("lost", "test.absent"))

    run = results(node, "nightly")[0]
    assert run["output"] == {"format": "pdf", "by": "nightly", "trigger": run["cause"]}
    assert 'apply a document named "test.absent"' in node.wait_for_runs("lost", "failed")[0]["reason"]


def test_a_conductor_schedule_is_never_taken_for_a_document(node):
    lookalike = schedule("filing", "0 0 0 1 1 *")
    lookalike["startWorkflowRequest"]["input"] = {"document": "a.pdf"}
    bare = {"name": "bare", "cronExpression": "0 0 0 1 1 *", "downbeat": {"target": {"workflow": {"name": "filing"}}}}
    node.apply(lookalike, bare)

    for name in ("filing", "bare"):
        assert node.get(f"/api/v1/schedules/{name}")["dialect"] == "conductor"
        run_now(node, name)
        assert "there is no workflow to start" in node.wait_for_runs(name, "failed")[0]["reason"]


def test_an_input_expression_keeps_every_digit(node, receiver):
    number = 123456789012345678901234567890
    exact = schedule("exact", "0 0 0 1 1 *", receiver.url, input="${ .input + {_executionId: 1} }")
    exact["startWorkflowRequest"]["input"] = {"id": number}
    node.apply(exact)

    run_id = run_now(node, "exact")

    sent = receiver.wait_for(1)[0].json
    assert (sent["id"], sent["_executionId"]) == (number, run_id)

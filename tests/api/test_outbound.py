"""Where definitions may send requests and secrets. The rule on link-local addresses has a unit test in the engine."""

import json

from harness import Receiver, Reply, document, http_target, schedule

YEARLY = "0 0 0 1 1 *"


def both_callers(name, url):
    """An HTTP target, and a workflow's call."""
    call = {"call": {"call": "http", "with": {"method": "post", "endpoint": url}}}
    return schedule(f"test.{name}-target", YEARLY, url), document(f"{name}-call", None, do=[call])


def outcomes(node, definitions, state):
    """Applies and runs each definition, and returns the runs once they have reached `state`."""
    names = [change["name"] for change in node.apply(*definitions)["changes"]]
    for name in names:
        node.post(f"/api/v1/schedules/{name}/run")
    return [node.get(f"/api/v1/runs/{node.wait_for_runs(name, state)[0]['id']}") for name in names]


def test_no_call_reaches_downbeats_own_listener(node):
    for index, host in enumerate(("127.0.0.1", "localhost")):
        for run in outcomes(node, both_callers(f"own{index}", f"http://{host}:{node.port}/api/v1/hold"), "failed"):
            assert "own listener" in run["reason"]
    assert not node.get("/api/v1/status")["node"]["onHold"]


def test_calls_keep_to_the_allow_list_and_follow_no_redirect(stack, start_node, receiver):
    other = stack.enter_context(Receiver())
    node = start_node("--allowed-hosts", receiver.address)
    outcomes(node, both_callers("listed", receiver.url), "succeeded")
    for run in outcomes(node, both_callers("unlisted", other.url), "failed"):
        assert "not among the allowed hosts" in run["reason"]
    moved = receiver.on("/moved", Reply(307, headers={"Location": f"{receiver.url}/elsewhere"}))
    for run in outcomes(node, both_callers("moved", moved), "failed"):
        assert "307" in run["reason"]
    assert other.requests() == receiver.requests("/elsewhere") == []


def test_secrets_go_only_to_their_hosts_and_are_never_shown(stack, start_node, receiver):
    other = stack.enter_context(Receiver())
    sources = {"inline": 'value = "hunter2-inline"', "filed": 'file = "key.txt"', "passed": 'env = "PASSED"'}
    config = "".join(
        f'secrets.{name} = {{ {source}, hosts = ["{receiver.address}"] }}\n' for name, source in sources.items()
    )
    node = start_node(
        *("--config", "downbeat.toml", "--log-level", "debug"),
        files={"downbeat.toml": config, "key.txt": "hunter2-filed\n"},
        env={"PASSED": "hunter2-passed"},
    )
    echo = receiver.on("/echo", lambda request: Reply(400, {"saw": request.headers["authorization"]}))

    def senders(prefix, url):
        for name in sources:
            headers = {"Authorization": {"secret": name, "prefix": "Bearer "}}
            yield schedule(f"{prefix}-{name}", YEARLY, target=http_target(url, headers=headers))
        endpoint = {"uri": url, "authentication": {"bearer": {"use": "filed"}}}
        call = {"call": {"call": "http", "with": {"method": "post", "endpoint": endpoint}}}
        yield document(prefix, None, do=[call]) | {"use": {"secrets": ["filed"]}}

    runs = outcomes(node, [*senders("bound", echo), *senders("stray", other.url)], "failed")
    sent = sorted(request.headers["authorization"] for request in receiver.requests())
    assert sent == [f"Bearer hunter2-{name}" for name in ("filed", "filed", "inline", "passed")]
    assert other.requests() == []
    assert ["may not" in run["reason"] for run in runs] == [False] * 4 + [True] * 4

    pages = [node.http.get(f"/api/v1/{page}").text for page in ("schedules", "audit", "status", "cluster")]
    assert node.terminate() == 0
    stored = b"".join(file.read_bytes() for file in node.home.glob("downbeat.db*"))
    assert b"stray-inline" in stored and b"hunter2" not in stored
    assert "hunter2" not in json.dumps([runs, pages, node.log])


def test_a_secret_that_a_target_echoes_with_escapes_is_removed(start_node, receiver):
    node = start_node(f'--secrets=key = {{ value = "k3y/a+b", hosts = ["{receiver.address}"] }}')
    url = receiver.on("/", Reply(400, rb'{"bad": "k3y\/a\u002Bb"}'))
    node.apply(schedule("echoed", YEARLY, target=http_target(url, headers={"X-Key": {"secret": "key"}})))

    node.post("/api/v1/schedules/echoed/run")

    assert node.wait_for_runs("echoed", "failed")[0]["reason"].endswith('{"bad":"[secret]"}')


def test_a_document_that_lists_a_missing_secret_is_saved_with_a_warning(node):
    (change,) = node.post("/api/v1/apply", document("needy", None) | {"use": {"secrets": ["absent"]}})["changes"]
    assert 'no secret named "absent"' in change["warnings"][0]["cause"]

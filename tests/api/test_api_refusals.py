"""Bad requests get a problem that names the fault, and leave nothing behind."""

import json
import socket

from harness import Proxy, cloud_event, document, eventually, schedule

GOOD = schedule("good")
PING = cloud_event("ping")
STRUCTURED, BATCH = "application/cloudevents+json", "application/cloudevents-batch+json"
UNKNOWN_RUN = "01a2d6a0-de2f-7000-869c-3212eb8f76be"

# The request, its body, the status, and words that the problem must hold.
CASES = [
    ("POST /apply", [GOOD, schedule("bad", "0 0 25 * * *")], 400, '"bad": cronExpression'),
    ("POST /apply", [GOOD, schedule("bad") | {"zoneId": "Europe/Berlim"}], 400, "Europe/Berlin"),
    ("POST /apply", [GOOD, schedule("bad", overlapp="skip")], 400, 'did you mean "overlap"'),
    ("POST /apply", [GOOD, schedule("bad", exclude=["nowhere"])], 400, "no calendar"),
    ("POST /apply", [GOOD, document("bad", {"every": "5 minutes"})], 400, "schedule.every"),
    ("POST /apply", [GOOD, document("bad", None, do=[{"x": {"run": {"shell": {"command": "ls"}}}}])], 400, "run"),
    ("POST /apply", b"name: a\nname: b\n", 400, "line 2"),
    ("POST /apply", b"name: \xff", 400, "UTF-8"),
    ("POST /apply?dryrun=true", [GOOD], 400, "dryRun"),
    ("POST /apply?dryRun", [GOOD], 400, "dryRun"),
    ("POST /apply?prune=true", [GOOD], 400, "needs a set"),
    ("POST /apply?set=a%00", [GOOD], 400, "control character"),
    ("POST /apply?set=kept&prune=true", [], 400, "no definition"),
    ("POST /apply?set=kept&prune=true", b"# nothing\n", 400, "no definition"),
    ("GET /schedules?limit=0", b"", 400, "limit"),
    ("GET /schedules?paused=maybe", b"", 400, "paused"),
    ("GET /schedules/a%00b", b"", 404, "no schedule"),
    ("POST /schedules/absent/pause", b"", 404, "absent"),
    ("POST /schedules/test.kept/pause", b"[]", 400, "JSON object"),
    ("POST /schedules/test.kept/pause", {"reasons": "x"}, 400, "reason"),
    ("POST /schedules/test.kept/resume", {"after": "2020-01-01T00:00:00Z"}, 409, "not paused"),
    ("POST /schedules/test.kept/backfill", {"from": "yesterday", "to": "today"}, 400, "from: "),
    ("GET /runs?state=done", b"", 400, "succeeded"),
    ("GET /runs?cursor=x", b"", 400, "cursor"),
    ("GET /runs/7", b"", 404, "not a run id"),
    (f"POST /runs/{UNKNOWN_RUN}/retry", b"", 404, "no run"),
    ("POST /runs/cancel", {"filter": {}}, 400, "filter.state"),
    ("POST /runs/retry", {"ids": [UNKNOWN_RUN] * 1001}, 400, "1000"),
    ("GET /preview", b"", 400, "cron"),
    ("GET /preview?cron=0+0+30+2+*", b"", 400, "never"),
    ("GET /preview?cron=@daily&count=1001", b"", 400, "count"),
    ("POST /events", (STRUCTURED, PING | {"id": ""}), 400, "id"),
    ("POST /events", (BATCH, [PING, PING | {"source": None}]), 400, "[1].source"),
    ("POST /events", (BATCH, [PING, PING | {"data": "x" * 2000}]), 413, "[1]"),
    ("POST /events", ("application/cloudevents+avro", PING), 415, "avro"),
    ("POST /set-aside/x/replay", b"", 404, "set-aside"),
    ("GET /nothing", b"", 404, "openapi.json"),
]


def test_each_bad_request_is_explained_and_stores_nothing(start_node, store):
    node = start_node("--max-event-bytes", 1000, store=store)
    node.post("/api/v1/apply?set=kept", document("kept", {"on": {"one": {"with": {"type": "ping"}}}}))

    def stored():
        return [node.items(f"/api/v1/{kind}") for kind in ("schedules", "runs", "audit", "set-aside", "calendars")]

    before = stored()
    for request, sent, status, words in CASES:
        method, path = request.split()
        kind, body = sent if isinstance(sent, tuple) else ("application/json", sent)
        content = body if isinstance(body, bytes) else json.dumps(body)
        reply = node.http.request(method, f"/api/v1{path}", content=content, headers={"Content-Type": kind})
        assert (reply.status_code, reply.headers["Content-Type"]) == (status, "application/problem+json"), request
        assert words in reply.json()["detail"], request
    assert stored() == before


def test_an_oversized_body_is_refused_before_it_is_sent(node):
    for path in ("apply", "events", "runs/retry"):
        with socket.create_connection(("127.0.0.1", node.port), timeout=60) as client:
            client.sendall(
                f"POST /api/v1/{path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {10**9}\r\n\r\n".encode()
            )
            assert client.recv(1000).startswith(b"HTTP/1.1 413")


def test_while_the_store_is_away_callers_are_told_to_come_back(stack, start_node, postgres, database):
    proxy = stack.enter_context(Proxy(postgres.port))
    node = start_node(store=proxy.url(database))
    proxy.cut()
    for method, path, body in (("GET", "runs", None), ("POST", "apply", GOOD)):
        reply = node.http.request(method, f"/api/v1/{path}", json=body)
        assert (reply.status_code, reply.headers["Retry-After"]) == (503, "1")
    eventually(lambda: node.http.get("/ready").status_code == 503, "the probe to fail")
    assert node.get("/health") and node.get("/api/v1/status")["totals"] is None
    proxy.heal()
    node.wait_ready()
    assert node.items("/api/v1/schedules") == []

"""Sending events over HTTP, and asking what became of them."""

import json

from harness import Reply, cloud_event, document, eventually

EVENTS = "/api/v1/events"
TRACEPARENT = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"


def on(kind):
    return {"on": {"one": {"with": {"type": kind}}}}


def join(*kinds):
    return {"on": {"all": [{"with": {"type": k}, "correlate": {"order": {"from": "${ .data.order }"}}} for k in kinds]}}


def binary_headers(event):
    return {f"ce-{name}": value for name, value in event.items()}


def test_each_mode_starts_a_run_and_carries_the_trace(start_node, store, receiver):
    node = start_node(store=store)
    node.apply(document("hears", on("ping"), receiver.url))
    events = [cloud_event("ping", id=f"shop/{number}%", traceparent=TRACEPARENT) for number in range(5)]
    assert node.http.post(EVENTS, json={}, headers=binary_headers(events[0])).status_code == 202
    node.post(EVENTS, events[1])
    node.send(events[2])
    assert node.send(*events[3:], events[2]) == {"accepted": 3}
    runs = node.wait_for_runs("test.hears", count=5)
    assert [start.headers.get("traceparent") for start in receiver.requests()] == [TRACEPARENT] * 5

    started, duplicate = node.get(f"{EVENTS}/shop%2F2%25", source="/tests")["outcomes"]
    assert (started["outcome"], started["run"], duplicate["outcome"]) == ("started", runs[2]["id"], "duplicate")
    run = node.get(f"/api/v1/runs/{started['run']}")
    assert (run["events"], run["traceparent"]) == ([events[2]], TRACEPARENT)
    assert node.http.get(f"{EVENTS}/shop%2F2%25", params={"source": "/other"}).status_code == 404


def test_a_waiting_event_is_listed_and_an_expired_one_can_be_replayed(start_node, store, receiver):
    node = start_node(store=store)
    brief = document("brief", join("paid", "shipped"), receiver.url, events={"expire": "PT0.2S"})
    node.apply(document("patient", join("paid", "packed"), receiver.url), brief)
    node.send(*(cloud_event("paid", {"order": order}, id=order) for order in "ab"))
    waiting = node.items("/api/v1/correlations", schedule="test.patient", limit=1)
    assert [(event["eventId"], event["has"], event["waitsFor"]) for event in waiting] == [
        (order, ["paid"], ["packed"]) for order in "ab"
    ]

    eventually(lambda: len(node.items("/api/v1/set-aside", kind="expired", limit=1)) == 2, "both to expire")
    (expired,) = node.get(f"{EVENTS}/a")["setAside"]
    assert (expired["schedule"], json.loads(expired["body"])["id"]) == ("test.brief", "a")
    node.apply(document("brief", join("paid", "shipped"), receiver.url))
    node.send(cloud_event("shipped", {"order": "a"}))
    replay = f"/api/v1/set-aside/{expired['id']}/replay"
    assert [node.http.post(replay).status_code for _ in range(2)] == [202, 409]
    assert [event["type"] for event in receiver.wait_for(1)[0].json] == ["paid", "shipped"]


def test_a_full_backlog_asks_senders_to_come_back(start_node, receiver):
    node = start_node("--max-pending", 2)
    node.apply(document("hears", on("ping"), receiver.on("/", Reply(503))))

    def refusal():
        reply = node.http.post(EVENTS, json=cloud_event("ping"))
        return reply if reply.status_code != 202 else None

    reply = eventually(refusal, "a refusal")
    assert (reply.status_code, reply.headers["Retry-After"]) == (429, "1")
    node.send(cloud_event("unrelated"))


def test_the_handshake_consents_only_to_listed_origins(start_node):
    node = start_node("--webhook-origins", "grid.example")
    consent = node.http.options(EVENTS, headers={"WebHook-Request-Origin": "Grid.example"}).headers
    assert (consent["WebHook-Allowed-Origin"], consent["WebHook-Allowed-Rate"]) == ("Grid.example", "*")
    assert "POST" in consent["Allow"]
    refusal = node.http.options(EVENTS, headers={"WebHook-Request-Origin": "other.example"})
    assert (refusal.status_code, refusal.headers.get("WebHook-Allowed-Origin")) == (403, None)

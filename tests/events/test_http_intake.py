"""`POST /api/v1/events`, with events made by the official SDK."""

import json

from cloudevents.core.bindings import http as binding
from cloudevents.core.formats.json import JSONFormat
from cloudevents.core.v1.event import CloudEvent

from harness import Reply, cloud_event, document, eventually
from harness.flows import on_all, on_one, outcomes, started

EVENTS = "/api/v1/events"
STRUCTURED = {"content-type": "application/cloudevents+json"}
BATCH = {"content-type": "application/cloudevents-batch+json"}


def sdk_event(event_id):
    attributes = {"specversion": "1.0", "id": event_id, "source": "/shop", "type": "placed", "time": None}
    attributes |= {"subject": "café 100%", "tenant": "north", "datacontenttype": "application/json"}
    return CloudEvent({name: value for name, value in attributes.items() if value}, {"order": 2**70, "note": "größer"})


def test_all_three_modes_give_the_same_event_and_a_copy_in_another_mode_is_a_duplicate(node, receiver):
    node.apply(document("orders", on_one("placed", tenant="north", subject="café 100%"), receiver.url))
    events = [sdk_event(name) for name in ("binary", "structured", "batch-1", "batch-2")]
    messages = [binding.to_binary_event(events[0]), binding.to_structured_event(events[1])]
    messages.append(binding.HTTPMessage(BATCH, b"[" + b",".join(map(JSONFormat().write, events[2:])) + b"]"))
    messages.append(binding.to_structured_event(events[0]))

    replies = [node.http.post(EVENTS, headers=message.headers, content=message.body) for message in messages]

    assert [(reply.status_code, reply.json()["accepted"]) for reply in replies] == [
        (202, count) for count in (1, 1, 2, 1)
    ]
    assert started(receiver, 4) == [["batch-1"], ["batch-2"], ["binary"], ["structured"]]
    received = {request.json[0]["id"]: request.json[0] for request in receiver.requests()}
    assert received == {event.get_id(): json.loads(JSONFormat().write(event)) for event in events}
    assert outcomes(node, "binary") == ["started", "duplicate"]

    request = receiver.requests()[0]
    start = binding.from_http_event(binding.HTTPMessage(request.headers, request.body))
    assert (start.get_type(), start.get_subject()) == ("downbeat.run.start", "test.orders")


def test_a_malformed_event_is_refused_by_attribute_or_index_and_a_bad_batch_stores_nothing(node, receiver):
    node.apply(document("orders", on_one("placed"), receiver.url))
    good = cloud_event("placed")
    binary = {"ce-specversion": "1.0", "ce-id": "1", "ce-source": "/shop", "content-type": "application/json"}
    cases = [
        (STRUCTURED, good | {"id": ""}, 400, "id"),
        (STRUCTURED, good | {"time": "yesterday"}, 400, "time"),
        (STRUCTURED, good | {"specversion": "0.1"}, 400, "specversion"),
        (STRUCTURED, good | {"data_base64": "%%"}, 400, "data_base64"),
        (binary, {}, 400, "type"),
        (binary | {"ce-type": "placed"}, "{broken", 400, "data"),
        (BATCH, [good, good | {"source": None}], 400, "[1].source"),
        (BATCH, [good, good | {"data": "x" * 2**20}], 413, "[1]"),
        (STRUCTURED, good | {"data": "x" * 2**20}, 413, None),
        ({"content-type": "application/cloudevents+avro"}, good, 415, None),
    ]
    for headers, body, status, field in cases:
        reply = node.http.post(EVENTS, headers=headers, content=body if isinstance(body, str) else json.dumps(body))
        assert (reply.status_code, reply.headers["content-type"]) == (status, "application/problem+json"), reply.text
        assert field is None or reply.json()["errors"][0]["field"] == field

    assert node.runs() == []


def test_an_acknowledged_event_survives_a_kill(start_node, store, receiver):
    node = start_node(store=store)
    node.apply(document("pair", on_all("paid", "shipped"), receiver.url))
    paid = cloud_event("paid", id="paid")
    node.send(paid)
    node.kill()

    node.start().send(paid, cloud_event("shipped", id="shipped"))

    assert started(receiver, 1) == [["paid", "shipped"]]
    assert node.items("/api/v1/correlations") == []


def test_a_full_backlog_refuses_only_its_own_events_until_it_drains(start_node, receiver):
    node = start_node("--max-pending", 3)
    stuck = receiver.on("/stuck", Reply(503))
    node.apply(document("stuck", on_one("stuck"), stuck), document("well", on_one("well")))
    accepted = []

    def refusal():
        event = cloud_event("stuck")
        reply = node.http.post(EVENTS, json=event, headers=STRUCTURED)
        accepted.extend([event["id"]] if reply.status_code == 202 else [])
        return reply.status_code == 429 and reply

    reply = eventually(refusal, "a 429")
    assert int(reply.headers["retry-after"]) > 0
    assert "test.stuck" in reply.json()["detail"]
    node.send(cloud_event("well"))
    node.wait_for_runs("test.well")

    receiver.on("/stuck", Reply(204))
    node.wait_for_runs("test.stuck", count=len(accepted))
    assert started(receiver, len(accepted)) == sorted([event_id] for event_id in accepted)
    node.send(cloud_event("stuck"))


def test_the_webhook_handshake_consents_only_to_listed_origins_and_calls_nothing_back(start_node, receiver):
    node = start_node("--webhook-origins", "grid.example.com")

    def ask(origin):
        headers = {"WebHook-Request-Origin": origin, "WebHook-Request-Callback": receiver.url}
        return node.http.options(EVENTS, headers=headers)

    consent = ask("grid.example.com")
    assert consent.is_success
    assert consent.headers["webhook-allowed-origin"] == "grid.example.com"
    assert "webhook-allowed-rate" in consent.headers
    assert "POST" in consent.headers["allow"]
    assert "webhook-allowed-origin" not in ask("other.example.com").headers
    assert receiver.requests() == []

"""What an operator can ask about an event, and do about it."""

import json

from harness import cloud_event, document
from harness.flows import on_all, outcomes, replay_path, set_aside, started, trace


def test_a_join_shows_what_it_waits_for_and_then_which_run_it_started(start_node, store, receiver):
    node = start_node(store=store)
    node.apply(document("fulfil", on_all("paid", "packed", "booked", key=".data.order"), receiver.url))
    paid = cloud_event("paid", {"order": 7}, id="paid-7")

    node.send(paid, paid, cloud_event("packed", {"order": 7}, id="packed-7"))
    node.send(cloud_event("packed", {"order": 7}, id="spare-7"), cloud_event("booked", {"order": 8}, id="booked-8"))

    waiting = node.items("/api/v1/correlations", schedule="test.fulfil")
    assert [(row["eventId"], row["keys"], row["has"], row["waitsFor"]) for row in waiting] == [
        ("paid-7", {"key": "7"}, ["paid", "packed"], ["booked"]),
        ("packed-7", {"key": "7"}, ["paid", "packed"], ["booked"]),
        ("spare-7", {"key": "7"}, ["packed"], ["paid", "booked"]),
        ("booked-8", {"key": "8"}, ["booked"], ["paid", "packed"]),
    ]
    assert sorted(outcomes(node, "paid-7")) == ["duplicate", "waiting"]

    node.send(cloud_event("booked", {"order": 7}))

    [run] = node.wait_for_runs("test.fulfil")
    last = trace(node, "paid-7")["outcomes"][-1]
    assert (last["outcome"], last["schedule"], last["run"]) == ("started", "test.fulfil", run["id"])
    assert run["id"] in node.cli("event", "trace", "paid-7").stdout
    assert [row["eventId"] for row in node.items("/api/v1/correlations")] == ["spare-7", "booked-8"]


def test_an_expired_event_is_recorded_and_can_be_replayed_once(start_node, store, receiver):
    node = start_node(store=store)

    def join(expire):
        return document("pair", on_all("paid", "packed", key="order"), receiver.url, events={"expire": expire})

    node.apply(join("PT0.2S"))
    node.send(cloud_event("paid", id="early", order="1"))
    [expired] = set_aside(node, "expired")
    assert trace(node, "early")["setAside"] == [expired]

    node.apply(join("PT1H"))
    node.send(cloud_event("packed", id="late", order="1"))
    assert node.runs() == []
    node.post(replay_path(expired))

    assert started(receiver, 1) == [["early", "late"]]
    assert node.http.post(replay_path(expired)).status_code == 409


def test_an_event_that_started_nothing_says_why(node, receiver):
    trigger = on_all("paid", "packed", key=".data.order")
    node.apply(document("pair", trigger, receiver.url, events={"whilePaused": "skip"}))
    node.send(cloud_event("paid", {}, id="keyless"), cloud_event("packed", {}), cloud_event("other", id="stray"))
    node.post("/api/v1/schedules/test.pair/pause")
    node.send(cloud_event("paid", {"order": 1}, id="while-paused"))

    [keyless], [stray] = (trace(node, event_id)["setAside"] for event_id in ("keyless", "stray"))
    assert keyless["kind"] == "refused" and "correlate.key" in keyless["reason"]
    assert (stray["kind"], json.loads(stray["body"])["type"]) == ("unmatched", "other")
    assert outcomes(node, "while-paused") == ["skipped"]
    assert node.runs() == []

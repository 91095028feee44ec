"""Schedules and workflows that share a host. The delivery queue's own tests have the timings, on a simulated clock."""

import threading

import pytest

from harness import Reply, cloud_event, consistently, document, eventually
from harness.flows import call, ended, on_one, run_now


@pytest.fixture
def answer():
    event = threading.Event()
    yield event
    event.set()


def flood(node, kind, count):
    node.send(*(cloud_event(kind) for _ in range(count)))


@pytest.mark.parametrize("noisy", ["one schedule", "many schedules", "a workflow"])
def test_calls_that_hang_leave_room_for_another_schedule(start_node, receiver, answer, noisy):
    node, url = start_node("--concurrency", 16), receiver.on("/hangs", Reply(until=answer))
    definitions, events = {
        "one schedule": ([document("noisy", on_one("go"), url)], 100),
        "many schedules": ([document(f"noisy-{n}", on_one("go"), url) for n in range(100)], 1),
        "a workflow": ([document("noisy", on_one("go"), do=[{"ask": call(url)}])], 100),
    }[noisy]
    node.apply(*definitions, document("quiet", None, receiver.url + "/quiet"))
    flood(node, "go", events)
    receiver.wait_for(16, "/hangs")

    for _ in range(3):
        assert ended(node, run_now(node, "test.quiet"))["state"] == "succeeded"


@pytest.mark.parametrize("reply", [Reply(503), Reply(hang_up=True)], ids=["503", "hang-up"])
def test_refusals_hold_back_only_the_schedule_that_gets_them(node, receiver, reply):
    node.apply(
        document("noisy", on_one("go"), receiver.on("/no", reply)), document("quiet", None, receiver.url + "/ok")
    )
    flood(node, "go", 500)
    eventually(lambda: node.metric("downbeat_open_breakers") == 1, "the schedule's breaker to open")

    for _ in range(3):
        assert ended(node, run_now(node, "test.quiet"))["attempts"] == 1
    assert len(receiver.requests("/no")) < 200
    assert "is failing" not in node.log

    receiver.on("/no", Reply())
    node.wait_for_runs("test.noisy", count=500)


@pytest.mark.parametrize("limit", ["concurrency = 1", "rate = 0.01"])
def test_a_hosts_limit_covers_starts_and_workflows_calls_together(start_node, receiver, answer, limit):
    node = start_node("--limits", f'"{receiver.address}" = {{ {limit} }}')
    url = receiver.on("/", Reply(until=answer))
    node.apply(document("start", on_one("go"), url), document("flow", on_one("go"), do=[{"ask": call(url)}]))

    flood(node, "go", 5)

    receiver.wait_for()
    consistently(lambda: len(receiver.requests()) == 1, "the limit", seconds=1)


def test_an_after_expression_that_is_edited_during_a_run_reads_that_runs_output(start_node, store, receiver, answer):
    node, url = start_node(store=store), receiver.on("/", Reply(body={"old": "P1D", "new": "PT0.1S"}, until=answer))
    node.apply(document("job", {"after": "${ .old }"}, url))
    receiver.wait_for()

    node.apply(document("job", {"after": "${ .new }"}, url))
    answer.set()

    assert len(receiver.wait_for(3)) >= 3

"""Input at a documented limit is taken. Past it, a node with little memory to spare refuses it and says why."""

import json
import resource

import psutil
import pytest

from harness import cloud_event, document, eventually, schedule
from harness.flows import on_all, set_aside, wanted

MIB = 1 << 20
SPARE_MEMORY = 400 * MIB
YEARLY = "0 0 0 1 1 *"
BATCH = "application/cloudevents-batch+json"


@pytest.fixture
def node(start_node):
    node = start_node("--max-waiting", 3)
    cap = psutil.Process(node.child.pid).memory_info().data + SPARE_MEMORY
    resource.prlimit(node.child.pid, resource.RLIMIT_DATA, (cap, cap))
    return node


def nested(levels):
    return json.loads("[" * levels + "]" * levels)


def with_input(value):
    """The value stands three levels down."""
    return schedule("a", YEARLY) | {"startWorkflowRequest": {"name": "a", "input": {"a": value}}}


def filters(strategy, count):
    return document("a", {"on": {strategy: [wanted(f"t{number}") for number in range(count)]}})


def keys(count):
    correlate = {f"k{number}": {"from": "id"} for number in range(count)}
    return document("a", {"on": {"one": wanted("t") | {"correlate": correlate}}})


def tasks(count):
    return document("a", None, do=[{f"t{number}": {"set": {"a": 1}}} for number in range(count)])


def refusal(node, path, content, kind="application/json"):
    reply = node.http.post(f"/api/v1/{path}", content=content, headers={"Content-Type": kind})
    assert reply.status_code in (400, 413), reply.text[:500]
    return reply.text


DEFINITIONS = [
    (255, lambda size: schedule("é" * size, YEARLY)),
    (64, lambda size: with_input(nested(size - 3))),
    (32, lambda size: filters("all", size)),
    (1000, lambda size: filters("any", size)),
    (64, keys),
    (1000, lambda size: schedule("a", None) | {"cronSchedules": [{"cronExpression": YEARLY}] * size}),
    (1024, lambda size: schedule("a", "0 0 0 1 1".ljust(size - 1) + "*")),
    (1000, tasks),
]


def test_a_definition_may_reach_each_limit_and_not_pass_it(node):
    for limit, build in DEFINITIONS:
        node.call("POST", "/api/v1/apply?dryRun=true", build(limit))
        assert str(limit) in refusal(node, "apply", json.dumps(build(limit + 1)))
    assert "16 KiB" in refusal(node, "apply", json.dumps(schedule("a", YEARLY, input="${ 1" + "+1" * 8192 + " }")))
    assert "8 MiB" in refusal(node, "apply", json.dumps(with_input("x" * 8 * MIB)))


def test_vast_input_is_refused_within_the_cap(node):
    aliases = "".join(f"a{level + 1}: &a{level + 1} [{f'*a{level}, ' * 9}]\n" for level in range(12))
    assert "aliases" in refusal(node, "apply", f"a0: &a0 [x]\n{aliases}")
    assert "64 levels" in refusal(node, "apply", "[" * 100_000 + "]" * 100_000)
    assert len(json.loads(refusal(node, "apply", b"[{}" + b",0" * 12 * MIB + b"]"))["errors"]) == 100
    # Sent in chunks, so that no length is announced.
    for path, limit in (("apply", 64), ("events", 16), ("runs/retry", 1)):
        assert str(limit * MIB) in refusal(node, path, iter([b" " * MIB] * limit + [b" "]), BATCH)
    assert node.items("/api/v1/schedules") == []


def test_an_event_may_nest_100_levels(node):
    node.send(cloud_event("a", nested(100)))
    for levels in (101, 100_000):
        text = json.dumps(cloud_event("a", "DATA")).replace('"DATA"', "[" * levels + "]" * levels)
        assert "100 levels" in refusal(node, "events", text)


def test_past_the_waiting_limit_the_oldest_events_are_set_aside(node):
    node.apply(document("pairs", on_all("a", "b")))
    for number in range(5):
        node.send(cloud_event("a", id=str(number)))
    assert all("too many events" in record["reason"] for record in set_aside(node, "refused", 2))
    eventually(lambda: len(node.items("/api/v1/correlations")) == 3, "three to wait")
    assert [bool(node.get(f"/api/v1/events/{number}")["setAside"]) for number in range(5)] == [True] * 2 + [False] * 3

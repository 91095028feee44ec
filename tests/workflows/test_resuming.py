"""Runs of the built-in runner that outlive their node, or are stopped."""

import threading
from collections import Counter
from datetime import datetime

import pytest

from harness import Reply, consistently, document, eventually
from harness.flows import call, ended, run_now


@pytest.fixture
def never():
    """A reply that does not come while the test lasts."""
    over = threading.Event()
    yield Reply(until=over)
    over.set()


def steps(node, run_id):
    return [step["name"] for step in node.get(f"/api/v1/runs/{run_id}")["steps"]]


def test_kills_inside_a_loop_a_fork_and_a_retry_repeat_no_finished_call(start_node, store, receiver, never):
    def echo(request):
        return Reply(body=request.json)

    item = receiver.on("/item", echo, echo, never, echo)
    quick, slow = receiver.on("/quick", echo), receiver.on("/slow", never, echo)
    flaky = receiver.on("/flaky", Reply(503), never, Reply(503), echo)
    gather = {"export": {"as": "$context | .seen += [$output]"}}
    retry = {"retry": {"delay": "PT0.05S", "limit": {"attempt": {"count": 2}}}}
    tasks = [
        {"loop": {"for": {"in": "${ [1, 2, 3, 4] }"}, "do": [{"item": call(item, "${ $item }") | gather}]}},
        {"both": {"fork": {"branches": [{"slow": call(slow, "s")}, {"quick": call(quick, "q")}]}} | gather},
        {"insist": {"try": [{"flaky": call(flaky, "f") | gather}], "catch": retry}},
    ]
    node = start_node(store=store)
    node.apply(document("long", None, do=tasks) | {"output": {"as": "$context.seen"}})
    run_id = run_now(node, "test.long")

    for prefix, count, last_stored in [("/item", 3, "item"), ("/slow", 1, "quick"), ("/flaky", 2, "flaky")]:
        receiver.wait_for(count, prefix)
        eventually(lambda step=last_stored: step in steps(node, run_id), f"the step {last_stored}")
        node.kill()
        node.start()

    run = ended(node, run_id)
    assert (run["state"], run["output"]) == ("succeeded", [1, 2, 3, 4, ["s", "q"], "f"])
    sent = Counter((request.json, request.headers["idempotency-key"]) for request in receiver.requests())
    assert {body: count for (body, _), count in sent.items()} == {1: 1, 2: 1, 3: 2, 4: 1, "q": 1, "s": 2, "f": 4}
    assert len(sent) == len({key for _, key in sent}) == 7
    assert steps(node, run_id) == [*["item"] * 4, "loop", "quick", "slow", "both", *["flaky"] * 3, "insist"]


def test_a_slow_first_call_shows_as_running_and_is_sent_again_only_after_a_kill(node, receiver, never):
    release = threading.Event()
    node.apply(document("slow", None, do=[{"ask": call(receiver.on("/ask", never, Reply(body=7, until=release)))}]))
    run_id = run_now(node, "test.slow")
    [running] = node.wait_for_runs("test.slow", "running")
    receiver.wait_for(1)

    node.kill()
    node.start()
    release.set()

    run = ended(node, run_id)
    assert (run["output"], run["startedAt"]) == (7, running["startedAt"])
    first, second = (request.headers["idempotency-key"] for request in receiver.requests())
    assert first == second


def test_a_wait_keeps_its_deadline_across_a_kill(start_node, receiver):
    def waiting(name, duration):
        tasks = [{"before": call(f"{receiver.url}/before")}, {"rest": {"wait": duration}}]
        return document(name, None, do=[*tasks, {"after": call(f"{receiver.url}/after/{name}")}])

    node = start_node(clock_offset=0)
    node.apply(waiting("hour", "PT1H"), waiting("day", "P1D"))
    hour, day = run_now(node, "test.hour"), run_now(node, "test.day")
    eventually(lambda: steps(node, hour) == steps(node, day) == ["before"], "both to wait")
    node.kill()
    node.set_clock(3600)
    node.start()

    rest = ended(node, hour)["steps"][1]
    assert (datetime.fromisoformat(rest["endedAt"]) - datetime.fromisoformat(rest["startedAt"])).total_seconds() >= 3600
    assert [request.path for request in receiver.requests()] == ["/before", "/before", "/after/hour"]
    assert node.get(f"/api/v1/runs/{day}")["state"] == "running"


def test_a_run_shows_when_it_wakes_only_while_it_waits(node, receiver, never):
    slow = [{"rest": {"wait": "PT0.1S"}}, {"slow": call(receiver.on("/slow", never))}]
    node.apply(document("day", None, do=[{"rest": {"wait": "P1D"}}]), document("busy", None, do=slow))
    day, busy = run_now(node, "test.day"), run_now(node, "test.busy")
    eventually(lambda: "wakesAt" in node.get(f"/api/v1/runs/{day}"), "the wait to be stored")
    receiver.wait_for(1)

    run = node.get(f"/api/v1/runs/{day}")
    assert (datetime.fromisoformat(run["wakesAt"]) - datetime.fromisoformat(run["startedAt"])).days == 1
    assert f"Waits until  {run['wakesAt'][:19]}" in node.cli("runs", "show", day).stdout
    assert f'datetime="{run["wakesAt"]}"' in node.http.get(f"/runs/{day}").text
    node.post(f"/api/v1/runs/{day}/cancel")
    assert not any("wakesAt" in node.get(f"/api/v1/runs/{run_id}") for run_id in (day, busy))


def test_cancel_stops_a_run_in_a_call_or_in_a_wait(node, receiver):
    release = threading.Event()
    after = {"after": call(f"{receiver.url}/after")}
    node.apply(
        document("calling", None, do=[{"slow": call(receiver.on("/slow", Reply(until=release)))}, after]),
        document("waiting", None, do=[{"mark": {"set": {"a": 1}}}, {"rest": {"wait": "PT1H"}}, after]),
    )
    runs = [run_now(node, "test.calling"), run_now(node, "test.waiting")]
    receiver.wait_for(1, "/slow")
    eventually(lambda: len(node.runs(state="running")) == 2, "both to show as running")

    for run_id in runs:
        node.post(f"/api/v1/runs/{run_id}/cancel")
    release.set()

    consistently(lambda: not receiver.requests("/after"), "the silence after a cancel", seconds=1)
    assert [ended(node, run_id)["state"] for run_id in runs] == ["cancelled"] * 2
    assert ["may have run" in ended(node, run_id)["reason"] for run_id in runs] == [True, False]


def test_time_outs_of_a_task_a_workflow_and_a_schedule(node, receiver, never):
    hang, soon = call(receiver.on("/hang", never)), {"timeout": {"after": "PT0.3S"}}
    caught = {"errors": {"with": {"status": 408}}, "do": [{"note": {"set": {"at": "${ $error.instance }"}}}]}
    node.apply(
        document("task", None, do=[{"guard": {"try": [{"hang": hang | soon}], "catch": caught}}]),
        document("workflow", None, do=[{"rest": {"wait": "PT1H"}}]) | soon,
        document("calling", None, do=[{"hang": hang}], timeout="PT1S"),
        document("waiting", None, do=[{"rest": {"wait": "PT1H"}}], timeout="PT1S"),
    )

    runs = [run_now(node, f"test.{name}") for name in ("task", "workflow", "calling", "waiting")]

    task, workflow, *by_schedule = (ended(node, run_id) for run_id in runs)
    assert task["output"] == {"at": "/do/0/guard/try/0/hang"}
    assert workflow["state"] == "failed" and workflow["reason"].startswith("Timeout Error (408)")
    assert [(run["state"], "timed out" in run["reason"]) for run in by_schedule] == [("failed", True)] * 2
    assert ["may have run" in run["reason"] for run in (workflow, *by_schedule)] == [False, True, False]
    assert "may have run" in task["steps"][0]["error"]["detail"]

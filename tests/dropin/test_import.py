"""`downbeat import`, from a real Conductor."""

import json
import time
import uuid
from collections import Counter

import pytest

from harness import Reply, eventually, reserve_port, schedule
from harness.gateway import Gateway

YEARLY = "0 0 9 1 1 *"


@pytest.fixture
def prefix(conductor):
    """Keeps a test's schedules apart on the shared Conductor."""
    prefix = f"i{uuid.uuid4().hex[:8]}-"
    yield prefix
    names = [found["name"] for found in conductor.scheduler.call("GET", "/schedules")]
    conductor.scheduler.call("PUT", "/bulk/pause", [name for name in names if name.startswith(prefix)])


def run_import(node, url, prefix, *flags, expect=0):
    done = node.cli("import", "--from-conductor", url, "--prefix", prefix, "--json", *flags, expect=expect)
    return {entry["name"].removeprefix(prefix): entry for entry in json.loads(done.stdout)["schedules"]}


def outcomes(report):
    return {name: entry["outcome"] for name, entry in report.items()}


def paused_on(server, prefix):
    listed = (each for each in server.scheduler.call("GET", "/schedules") if each["name"].startswith(prefix))
    return {each["name"].removeprefix(prefix): each["paused"] for each in listed}


def test_it_reports_what_it_could_not_take_and_leaves_paused_what_was(start_node, conductor, prefix):
    node = start_node()
    request = {"name": "report", "version": 2, "input": {"id": 10**25}, "taskToDomain": {"*": "eu"}, "priority": 3}
    for name, fields in {
        "full": {"zoneId": "Asia/Tokyo", "description": "Yearly", "startWorkflowRequest": request},
        "a/b": {"cronSchedules": [{"cronExpression": YEARLY, "zoneId": "Europe/London"}]},
        "resting": {"paused": True, "pausedReason": "audit"},
        "unix": {"cronExpression": "0 9 1 1 *"},
        "broken": {"cronExpression": "0 0 25 * * *"},
        "taken": {},
    }.items():
        conductor.scheduler.save(schedule(prefix + name, YEARLY) | fields)
    node.apply(schedule(prefix + "taken", "@daily") | {"paused": True})
    left = {"resting": "staysPaused", "unix": "staysPaused", "broken": "notTaken", "taken": "notTaken"}
    before = paused_on(conductor, prefix)

    planned = run_import(node, conductor.url, prefix, "--dry-run", expect=1)
    assert outcomes(planned) == left | {"full": "imported", "a/b": "imported"}
    assert ("25" in planned["broken"]["notes"][0], "already here" in planned["taken"]["notes"][0]) == (True, True)
    assert paused_on(node, prefix) == {"taken": True}

    assert run_import(node, conductor.url, prefix, expect=1) == planned
    assert paused_on(node, prefix) == dict.fromkeys(("a/b", "full", "resting", "taken", "unix"), True)
    own = {"paused", "pausedReason", "createTime", "updatedTime"}
    here, there = (server.scheduler.get(prefix + "full") for server in (node, conductor))
    assert {key: here[key] for key in here.keys() - own} == {key: there[key] for key in there.keys() - own}

    refused = run_import(node, conductor.url, prefix, "--cut-over", expect=1)
    assert "--conductor-url" in refused["full"]["notes"][0]
    node.arguments = ["--conductor-url", conductor.api]
    node.restart()
    table = node.cli(
        "import", "--from-conductor", conductor.api, "--prefix", prefix, "--cut-over", "--dry-run", expect=1
    )
    assert ("cut over" in table.stdout, "2 of 6 schedules" in table.stderr) == (True, True)
    assert paused_on(conductor, prefix) == before

    moved = run_import(node, conductor.url, prefix, "--cut-over", expect=1)
    assert outcomes(moved) == left | {"full": "cutOver", "a/b": "cutOver"}
    assert paused_on(conductor, prefix) == before | {"full": True, "a/b": True}
    assert node.scheduler.names(paused=False) == [prefix + "a/b", prefix + "full"]
    assert node.scheduler.get(prefix + "resting")["pausedReason"] == "audit"

    node.scheduler.on("PUT", prefix + "full", "/pause")
    again = run_import(node, conductor.url, prefix, "--cut-over", expect=1)
    assert outcomes(again) == left | {"full": "alreadyMoved", "a/b": "alreadyMoved"}
    assert (node.scheduler.names(paused=False), node.runs()) == ([prefix + "a/b"], [])


def started_slots(conductor, workflow):
    slots = {}
    for each in conductor.workflows(workflow):
        slots.setdefault(each["input"]["_startedByScheduler"], []).append(each["input"]["_scheduledTime"])
    return slots


@pytest.mark.parametrize("trouble", ["none", "an interruption, and then no history"])
def test_a_live_cut_over_loses_no_slot_and_doubles_none(start_node, conductor, stack, prefix, trouble):
    node, workflow = start_node("--conductor-url", conductor.api), conductor.define_workflow(prefix + "work")
    periods = {prefix + "fast": 1, prefix + "a, b": 2}
    for name, period in periods.items():
        fields = {"runCatchupScheduleInstances": True, "startWorkflowRequest": {"name": workflow}}
        conductor.scheduler.save(schedule(name, f"*/{period} * * * * *") | fields)
    eventually(lambda: len(started_slots(conductor, workflow)) == 2, "Conductor to start both")

    gateway = stack.enter_context(Gateway(conductor, "s3cret"))
    flags = ("--cut-over", "--conductor-key", "key", "--conductor-secret", "s3cret")
    if trouble != "none":
        gateway.on("/api/scheduler/search", Reply(hang_up=True))
        assert set(outcomes(run_import(node, gateway.url, prefix, *flags, expect=1)).values()) == {"notTaken"}
        assert {*paused_on(conductor, prefix).values(), *paused_on(node, prefix).values()} == {True}
        gateway.on("/api/scheduler/search", Reply(body={"totalHits": 0, "results": []}))
    assert set(outcomes(run_import(node, gateway.url, prefix, *flags)).values()) == {"cutOver"}

    moved_at = time.time() * 1000
    for name in periods:
        eventually(lambda name=name: node.scheduler.executions(f"scheduledTime>{moved_at:.0f}", freeText=name))
    node.scheduler.call("PUT", "/bulk/pause", list(periods))
    eventually(lambda: not any(node.get(f"/api/v1/schedules/{name}/backfill")["items"] for name in periods))
    eventually(lambda: {run["state"] for run in node.runs()} == {"succeeded"}, "every start")
    for name, slots in started_slots(conductor, workflow).items():
        assert Counter(slots) == Counter(range(min(slots), max(slots) + 1, periods[name] * 1000)), name
        assert 0 < len(node.runs(name)) < len(slots)


def test_an_unreachable_conductor_is_named(node):
    failure = node.cli("import", "--from-conductor", f"http://127.0.0.1:{reserve_port()}", expect=1)
    assert "--from-conductor" in failure.stderr

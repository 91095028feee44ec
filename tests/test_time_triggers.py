"""Time schedules through the real binary: the guide's examples, crashes, shutdown and steps of the clock."""

import random
import threading
import time
from datetime import UTC, datetime

import pytest

from harness import Reply, consistently, document, downbeat, eventually, schedule


def call(url, method="post"):
    return [{"work": {"call": "http", "with": {"method": method, "endpoint": url}}}]


def instant(text):
    return datetime.fromisoformat(text).timestamp()


def test_twenty_kills_leave_one_run_id_for_every_slot_and_none_early(start_node, receiver):
    node, pauses = start_node(), random.Random(3)
    names = [f"tick-{number}" for number in range(5)]
    url = receiver.on("/tick", Reply(204, delay=0.15))
    node.apply(*(schedule(name, "* * * * * *", url, catchup="all") for name in names))
    receiver.wait_for(len(names))
    for _ in range(20):
        time.sleep(pauses.uniform(0, 0.7))
        node.kill()
        time.sleep(pauses.uniform(0, 0.6))
        node.start()
    last_start = time.time()

    for name in names:
        eventually(lambda name=name: receiver.check_slots(name)[-1] > last_start, f"every slot of {name}")
        slots = [run["scheduledAt"] for run in node.runs(name)]
        assert len(slots) == len(set(slots))
    assert all(start.headers["idempotency-key"] == start.run_id for start in receiver.requests())
    assert not node.runs(state="missed")


def test_a_start_is_a_cloud_event_with_the_injected_inputs(start_node, store, receiver):
    node = start_node(store=store)
    request = {"startWorkflowRequest": {"name": "report", "input": {"big": 2**70, "_scheduledTime": "mine"}}}
    node.apply(schedule("nightly é", "* * * * * *", receiver.url) | request | {"zoneId": "Asia/Tokyo"})
    start = receiver.wait_for()[0]

    assert (start.headers["ce-type"], start.schedule, start.run_id[14]) == ("downbeat.run.start", "nightly é", "7")
    assert start.json == {
        "big": 2**70,
        "_startedByScheduler": "nightly é",
        "_scheduledTime": start.slot * 1000,
        "_executedTime": start.json["_executedTime"],
        "_executionId": start.run_id,
        "_schedulerCron": "* * * * * * Asia/Tokyo",
    }
    run = node.wait_for_runs("nightly é")[-1]
    assert start.slot * 1000 <= start.json["_executedTime"] == round(instant(run["startedAt"]) * 1000)


def test_the_guides_three_time_examples_run_when_their_time_comes(start_node, receiver):
    midnight = datetime(2031, 5, 6, tzinfo=UTC).timestamp()
    offset = midnight - time.time() - 7200
    node = start_node(clock_offset=offset)
    node.apply(
        document("periodic-task", {"every": {"minutes": 5}}, do=call(f"{receiver.url}/task", "get")),
        document("daily-report", {"cron": "0 0 * * *"}, do=call(f"{receiver.url}/reports")),
        document("recurring-job", {"after": {"hours": 1}}, do=call(f"{receiver.url}/job")),
    )
    first = node.wait_for_runs("test.recurring-job")[0]
    assert [request.path for request in receiver.requests()] == ["/job"]
    assert instant(node.schedule("test.recurring-job")["nextRunAt"]) - instant(first["endedAt"]) >= 3600
    periodic = node.schedule("test.periodic-task")
    assert instant(periodic["nextRunAt"]) - instant(periodic["createdAt"]) == pytest.approx(300)

    node.set_clock(offset + 7200)

    assert instant(node.wait_for_runs("test.daily-report")[0]["scheduledAt"]) == midnight
    node.wait_for_runs("test.recurring-job", count=2)
    node.wait_for_runs("test.periodic-task")
    assert node.runs("test.periodic-task", "missed")[0]["missed"]["count"] >= 23
    assert {(request.method, request.path) for request in receiver.requests()} == {
        ("GET", "/task"),
        ("POST", "/reports"),
        ("POST", "/job"),
    }
    assert eventually(lambda: node.metric("downbeat_clock_steps_total")) == 1


def test_a_backward_step_repeats_no_slot(start_node, receiver):
    node = start_node(clock_offset=0)
    node.apply(schedule("tick", "* * * * * *", receiver.url))
    receiver.wait_for(2)
    node.set_clock(-3)
    eventually(lambda: node.metric("downbeat_clock_steps_total"), "the step to be noticed")
    receiver.wait_for(len(receiver.requests()) + 2)
    assert len(receiver.check_slots("tick")) >= 4


def test_sigterm_waits_for_the_attempt_that_is_out(node, receiver):
    answer = threading.Event()
    node.apply(schedule("slow", None, receiver.on("/slow", Reply(until=answer)), schedule={"manual": True}))
    node.post("/api/v1/schedules/slow/run")
    receiver.wait_for()
    threading.Timer(1, answer.set).start()

    assert node.terminate() == 0
    node.start()

    assert [run["state"] for run in node.runs("slow")] == ["succeeded"]
    consistently(lambda: len(receiver.requests()) == 1, "the one start", seconds=1)


def test_a_second_process_on_the_file_is_refused(node):
    second = downbeat("serve", "--listen", "127.0.0.1:0", "--store", node.store, expect=None)
    assert second.returncode != 0
    assert "in use by another Downbeat process" in second.stderr


def test_a_conductor_schedule_with_nowhere_to_go_says_what_to_set(node):
    node.apply(schedule("report"))
    assert "--conductor-url" in node.wait_for_runs("report", "failed")[0]["reason"]
    node.apply(document("report", None), schedule("report") | {"startWorkflowRequest": {"name": "test.report"}})
    node.wait_for_runs("report")

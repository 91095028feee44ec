"""Scheduled documents from the specification and from other runtimes run as their authors meant."""

import itertools
import re
import time
from datetime import datetime

import pytest

from harness import cloud_event, document
from harness.flows import on_one, results

RECOVER = "com.example.hospital.events.patients.recover"
COVERED = set()


def covers(*names):
    COVERED.update(names)
    return pytest.mark.parametrize("sample", names, indirect=True)


@pytest.fixture
def sample(request, samples, receiver):
    """The file's text, with its hosts replaced by the receiver."""
    text = (samples / f"serverless-workflow/{request.param}.yaml").read_text()
    return re.sub(r"https://[\w.]*example\.com", receiver.url, text)


def seconds(text):
    return datetime.fromisoformat(text).timestamp()


def timed_runs(node, sample, name):
    node.apply(sample)
    node.wait_for_runs(name, count=3)
    node.post(f"/api/v1/schedules/{name}/pause")
    runs = [node.get(f"/api/v1/runs/{run['id']}") for run in node.runs(name)[::-1][:3]]
    assert results(node, name)[0]["output"] == {"recovered": True}
    return list(itertools.pairwise(runs))


def test_every_sample_is_covered(samples):
    assert {path.stem for path in (samples / "serverless-workflow").iterdir()} == COVERED


@covers("quarkus-quartz-cron")
def test_a_six_field_cron_runs_each_second(node, sample):
    for earlier, later in timed_runs(node, sample, "test.cron-driven-schedule"):
        assert seconds(later["scheduledAt"]) - seconds(earlier["scheduledAt"]) == 1


@covers("sdk-java-every-start")
def test_every_ten_milliseconds(node, sample):
    for earlier, later in timed_runs(node, sample, "test.every-driven-schedule"):
        assert seconds(later["scheduledAt"]) - seconds(earlier["scheduledAt"]) == pytest.approx(0.01, abs=1e-4)


@covers("sdk-java-after-start")
def test_fifty_milliseconds_after_each_ending(node, sample):
    for earlier, later in timed_runs(node, sample, "test.after-driven-schedule"):
        assert seconds(later["scheduledAt"]) - seconds(earlier["endedAt"]) > 0.0499


@covers("spec-schedule-cron")
def test_a_backup_at_midnight(start_node, sample, receiver):
    until_midnight = 86400 - time.time() % 86400
    node = start_node(clock_offset=until_midnight - 600)
    node.apply(sample)
    node.terminate()
    node.set_clock(until_midnight)
    node.start()

    [run] = results(node, "examples.cron-schedule")
    assert seconds(run["scheduledAt"]) % 86400 == 0
    assert [(request.method, request.path) for request in receiver.requests()] == [("POST", "/api/v1/backup/start")]


@covers("spec-schedule-event-driven")
def test_a_low_heartbeat_calls_the_nurse(node, sample, receiver):
    patient = {"id": "p1", "name": "Ada", "room": {"number": 12}, "vitals": {"bpm": 31}}
    node.apply(sample)
    node.send(cloud_event("com.example.hospital.events.patients.heartbeat.low", {"patient": patient, "timestamp": "t"}))

    [request] = receiver.wait_for(1, "/api/v1/notify")
    told = {"patientId": "p1", "patientName": "Ada", "roomNumber": 12, "vitals": {"heartRate": 31, "timestamp": "t"}}
    assert told.items() < request.json.items()


@covers("spec-set", "spec-set-expression")
def test_set_sees_the_event_that_started_the_run(node, sample):
    event = cloud_event("io.serverlessworkflow.samples.events.trigger.v1", {"a": 1})
    node.apply(sample)
    node.send(event)

    assert results(node, "test.set")[0]["output"] == ({"startEvent": event} if "startEvent" in sample else event)


@covers("sdk-java-listen-start")
def test_each_recovery_starts_a_run(node, sample):
    node.apply(sample)
    node.send(*(cloud_event(RECOVER, {"name": name}) for name in ("Javierito", "Fulanito")))

    runs = results(node, "test.event-driven-schedule", 2)
    assert sorted(run["output"]["recovered"] for run in runs) == ["Fulanito", "Javierito"]


@covers("sdk-java-listen-start-all")
def test_both_recoveries_start_one_run(node, sample):
    node.apply(sample)
    node.send(*(cloud_event(RECOVER, {"name": name}) for name in ("Fulanito", "Menganito", "Javierito")))

    assert [run["output"] for run in results(node, "test.event-driven-schedule-all")] == [["Javierito", "Fulanito"]]


@covers("quarkus-lab-events")
def test_a_message_is_emitted_in_upper_case(node, sample):
    node.apply(sample)
    node.apply(document("hear", on_one("demo.message.uppercased", source="demo/workshop")))
    node.send(cloud_event("demo.message.incoming", {"message": "hello"}))

    assert results(node, "test.hear")[0]["events"][0]["data"] == {"message": "HELLO"}

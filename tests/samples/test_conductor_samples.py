"""The schedules among Conductor's own examples."""

import json
import re
import time

from harness import Reply, eventually


def test_each_schedule_saves_unchanged(node, samples):
    files = sorted(samples.glob("conductor/*-schedule.json"))
    assert len(files) >= 8
    for file in files:
        sent = json.loads(file.read_text())
        saved = node.call("POST", "/api/scheduler/schedules", content=file.read_bytes())
        defaults = {"input": {}, "taskToDomain": {}, "priority": 0}
        sent["startWorkflowRequest"] = defaults | sent["startWorkflowRequest"]
        assert {key: saved[key] for key in sent} == sent, file.name
        assert saved["nextRunTime"] > saved["createTime"]


def test_one_starts_its_workflow_on_conductor(start_node, conductor, receiver, samples):
    receiver.on("/todos", Reply(body=[{"id": 1}]))
    workflow = (samples / "conductor/daily-report-workflow.json").read_text()
    conductor.register(json.loads(re.sub(r'https?://[^/"]+', receiver.url, workflow)))
    # The sample fires once a minute, so the node's clock is moved on to just before that.
    node = start_node("--conductor-url", conductor.api, clock_offset=0)
    sample = (samples / "conductor/every-minute-schedule.json").read_bytes()
    saved = node.call("POST", "/api/scheduler/schedules", content=sample)
    node.set_clock(max(0, saved["nextRunTime"] / 1000 - time.time() - 2))

    record = eventually(lambda: node.scheduler.executions("state IN (EXECUTED)", sort="scheduledTime:ASC"))[0]
    eventually(lambda: conductor.workflow(record["workflowId"])["status"] == "COMPLETED", "the workflow to complete")
    assert conductor.workflow(record["workflowId"])["input"]["_scheduledTime"] == saved["nextRunTime"]
    assert receiver.requests("/todos")[0].query == {"userId": "1"}

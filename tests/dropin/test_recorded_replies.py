"""Requests that were recorded against Conductor, sent again in order. Downbeat differs only where this file says."""

import json
from pathlib import Path

from harness import Reply, eventually

RECORDING = json.loads(Path(__file__).with_name("replies.json").read_text())
VARIES = RECORDING["variesBetweenRuns"]
ADDED = {"nextRunTime", "runState", "runCause"}
# The body of the 200 that Downbeat gives in place of Conductor's refusal.
ACCEPTED = {"pause by GET is refused": None, "resume an active schedule": None, "tags are not in OSS": []}
REWORDED = {"empty bulk list": "from 1 to 1000", "preview of an invalid cron": "cron"}


def comparable(value):
    if isinstance(value, list):
        return [comparable(item) for item in value]
    if not isinstance(value, dict):
        return value
    # Conductor leaves out a priority that was sent blank, until the schedule is next read.
    fields = {"priority": 0} | value if "taskToDomain" in value else value
    return {key: type(item) if key in VARIES else comparable(item) for key, item in fields.items() if key not in ADDED}


def test_the_recorded_replies(start_node, store, receiver):
    starts = receiver.on("/api/workflow", lambda _: Reply(body=b"97c180fb-e76a-4fbd-8767-c0089f8d3524"))
    node = start_node("--conductor-url", starts.removesuffix("/workflow"), store=store)
    for exchange in RECORDING["exchanges"]:
        note, expected = exchange["note"], exchange["replyBody"]
        if "waitSecondsBefore" in exchange:
            eventually(lambda: node.scheduler.executions("state IN (EXECUTED)"), "a start")
        reply = node.http.request(exchange["method"], exchange["path"], json=exchange["requestBody"])
        body = reply.json() if reply.content else None
        if note in ACCEPTED:
            assert (reply.status_code, body) == (200, ACCEPTED[note]), note
        elif note in REWORDED:
            assert (reply.status_code, body["status"], body["retryable"]) == (400, 400, False), note
            assert REWORDED[note] in body["message"]
            assert [set(error) for error in body["validationErrors"]] == [{"path", "message"}]
        else:
            if "waitSecondsBefore" in exchange:
                assert body["totalHits"] >= 1
                body["totalHits"] = expected["totalHits"]
            assert (reply.status_code, reply.headers.get("content-type")) == (
                exchange["status"],
                exchange["contentType"],
            )
            assert comparable(body) == comparable(expected), note

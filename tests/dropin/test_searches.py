"""Both searches, in the spellings of every client."""

import time
from datetime import UTC, datetime

from harness import Reply, eventually, schedule

HOUR = 3_600_000


def starting(name, workflow, cron="0 0 9 1 1 *", **options):
    return schedule(name, cron, **options) | {"startWorkflowRequest": {"name": workflow}}


def test_the_schedule_search(start_node, store):
    scheduler = start_node(store=store).scheduler
    assert scheduler.names() == []
    for name, workflow in (("c_report", "Mailer"), ("Ärger", "billing"), ("b-Report", "billing"), ("a%", "zip")):
        scheduler.save(starting(name, workflow))
        time.sleep(0.002)
    scheduler.on("PUT", "c_report", "/pause")

    for query, found in [
        ({}, ["a%", "b-Report", "c_report", "Ärger"]),
        ({"scheduleName": "REPORT", "name": "REPORT"}, ["b-Report", "c_report"]),
        ({"scheduleName": "är"}, ["Ärger"]),
        ({"scheduleName": "%"}, ["a%"]),
        ({"scheduleName": "\0"}, []),
        ({"workflowName": "billing"}, ["b-Report", "Ärger"]),
        ({"workflowName": "bill"}, []),
        ({"freeText": "mail*"}, ["c_report"]),
        ({"freeText": "*", "paused": "false", "sort": "name:DESC"}, ["Ärger", "b-Report", "a%"]),
        ({"paused": "true"}, ["c_report"]),
        ({"sort": "createTime:ASC", "start": 1, "size": 2}, ["Ärger", "b-Report"]),
        ({"sort": "startWorkflowRequest:DESC,createTime:ASC"}, ["a%", "Ärger", "b-Report", "c_report"]),
        ({"sort": "paused:DESC", "size": 1}, ["c_report"]),
        ({"start": 9}, []),
    ]:
        assert scheduler.names(**query) == found, query
    assert scheduler.call("GET", "/schedules/search", size=1)["totalHits"] == 4

    scheduler.on("DELETE", "Ärger")
    scheduler.save(starting("a%", "billing"))
    scheduler.save(starting("new", "billing"))
    assert scheduler.call("GET", "/schedules/search", workflowName="billing", size=0) == {"totalHits": 3, "results": []}


def test_a_search_sees_what_another_node_saved_and_deleted(start_node, database):
    one, other = (start_node(store=database) for _ in range(2))
    one.scheduler.save(starting("old", "report"))
    assert other.scheduler.names() == ["old"]
    one.scheduler.on("DELETE", "old")
    one.apply(*(starting(f"new-{number:04}", "report") for number in range(1200)))
    listed = other.scheduler.call("GET", "/schedules")
    assert [found["name"] for found in listed] == [f"new-{number:04}" for number in range(1200)]


def test_the_execution_search(start_node, store, receiver):
    node = start_node(store=store)
    replies = {"good": 200, "refused": 400, "waiting": 503}
    for name, status in replies.items():
        url = receiver.on(f"/{name}", Reply(status))
        node.scheduler.save(starting(name, f"{name}_Flow", "@hourly", url=url) | {"paused": True})
    hour = int(time.time() * 1000) // HOUR * HOUR
    slots = {"good": hour - 2 * HOUR, "refused": hour - 3 * HOUR, "waiting": hour - HOUR}
    for name, slot in slots.items():
        node.post(f"/api/v1/schedules/{name}/backfill", dict.fromkeys(("from", "to"), rfc3339(slot)))
    good = node.wait_for_runs("good")[0]["id"]
    node.wait_for_runs("refused", "failed")
    node.scheduler.on("DELETE", "good")

    for query, found in [
        ({}, ["waiting", "good", "refused"]),
        ({"query": "*", "sort": ""}, ["waiting", "good", "refused"]),
        ({"query": "good"}, ["good"]),
        ({"query": "scheduleName IN (good,refused)"}, ["good", "refused"]),
        ({"query": "state IN (FAILED,POLLED)"}, ["waiting", "refused"]),
        ({"query": "scheduleName IN (good,refused) AND status IN (EXECUTED)"}, ["good"]),
        ({"query": "status IN (COMPLETED,TIMED_OUT)"}, ["good"]),
        ({"query": "workflowName=D_flow"}, ["good", "refused"]),
        ({"query": "workflowType IN ( good_Flow , waiting )"}, ["good"]),
        ({"query": f"executionId={good}"}, ["good"]),
        ({"query": f"executionId='{good}'"}, ["good"]),
        ({"query": "executionId='ef50a089-7cf0-4eab-9722-2d166b983e3c'"}, []),
        ({"query": f"scheduledTime>{slots['refused']} AND scheduledTime<{slots['waiting']}"}, ["good"]),
        ({"query": f"startTime<{slots['good']}"}, ["refused"]),
        ({"query": f"startTime>{slots['good']}"}, ["waiting"]),
        ({"freeText": "GOO"}, ["good"]),
        ({"freeText": good}, ["good"]),
        ({"freeText": "absent"}, []),
        ({"sort": "startTime:ASC"}, ["refused", "good", "waiting"]),
        ({"sort": "scheduleName:ASC", "start": 1}, ["refused", "waiting"]),
        ({"sort": "workflowName", "size": 2}, ["waiting", "refused"]),
        ({"sort": "state:ASC"}, ["good", "refused", "waiting"]),
    ]:
        assert [record["scheduleName"] for record in node.scheduler.executions(**query)] == found, query

    waiting, good, refused = eventually(lambda: (now := node.scheduler.executions())[0].get("reason") and now)
    assert (waiting["state"], waiting["runState"], "503" in waiting["reason"]) == ("POLLED", "pending", True)
    assert (refused["state"], refused["runState"], "400" in refused["reason"]) == ("FAILED", "failed", True)
    assert (good["state"], good["runState"], good["runCause"]) == ("EXECUTED", "succeeded", "backfill")


def rfc3339(millis):
    return datetime.fromtimestamp(millis / 1000, UTC).isoformat()

"""What Conductor's guide to scheduling says of the server, in the order that it says it."""

import time
import uuid
from datetime import UTC, datetime

from harness import consistently, eventually, schedule

DAY = 86_400_000


def millis(text):
    return int(datetime.fromisoformat(text).timestamp() * 1000)


def first_run_from(node, start, **fields):
    return node.scheduler.save(schedule("probe", None) | {"scheduleStartTime": millis(start)} | fields)["nextRunTime"]


def test_a_save_creates_or_updates_by_name_and_shows_the_next_run(node):
    before = time.time() * 1000
    created = node.scheduler.save(schedule("demo", "0 * * * * *") | {"zoneId": "UTC", "paused": False})
    assert created["nextRunTime"] % 60_000 == 0
    assert before < created["nextRunTime"] <= time.time() * 1000 + 60_000

    updated = node.scheduler.save(schedule("demo", "@daily"))
    assert (updated["createTime"], updated["nextRunTime"] % DAY) == (created["createTime"], 0)
    assert [found["cronExpression"] for found in node.scheduler.call("GET", "/schedules")] == ["@daily"]


def test_a_client_that_drops_the_list_of_crons_does_not_lose_it(node):
    crons = [{"cronExpression": "@daily", "zoneId": "Asia/Tokyo"}, {"cronExpression": "@hourly", "zoneId": "UTC"}]
    read = node.scheduler.save(schedule("several", "@yearly") | {"cronSchedules": crons})
    del read["cronSchedules"]

    assert node.scheduler.save(read | {"description": "edited"})["cronSchedules"] == crons
    assert node.scheduler.save(read | {"cronExpression": "@monthly"})["cronSchedules"] == []


def test_crons_and_zones(node):
    nine = "0 0 9 * * MON-FRI"
    saturday = "2098-01-04T00:00Z"
    assert first_run_from(node, saturday, cronExpression=nine) == millis("2098-01-06T09:00Z")
    assert first_run_from(node, saturday, cronExpression=nine, zoneId="America/New_York") == millis("2098-01-06T14:00Z")

    legacy = {"cronExpression": "* * * * * *", "zoneId": "Asia/Tokyo"}
    crons = [{"cronExpression": nine, "zoneId": "America/New_York"}, {"cronExpression": nine}]
    assert first_run_from(node, saturday, **legacy, cronSchedules=crons) == millis("2098-01-06T09:00Z")
    assert first_run_from(node, "2098-01-06T09:01Z", **legacy, cronSchedules=crons) == millis("2098-01-06T14:00Z")
    assert first_run_from(node, saturday, **legacy, cronSchedules=[]) == millis(saturday)

    # Clocks go forward on 9 March and back on 2 November.
    in_new_york = {"cronExpression": "0 30 2 * * *", "zoneId": "America/New_York"}
    assert first_run_from(node, "2098-03-09T00:00Z", **in_new_york) == millis("2098-03-10T06:30Z")
    in_new_york["cronExpression"] = "0 30 1 * * *"
    assert first_run_from(node, "2098-11-02T00:00Z", **in_new_york) == millis("2098-11-02T05:30Z")


def test_the_preview_is_in_utc_and_gives_five_times_at_most(node):
    times = node.scheduler.call("GET", "/nextFewSchedules", cronExpression="0 0 9 * * *", limit=50)
    assert times == [times[0] + day * DAY for day in range(5)]
    assert datetime.fromtimestamp(times[0] / 1000, UTC).hour == 9
    assert node.scheduler.call("GET", "/nextFewSchedules", cronExpression="@yearly", limit=2)[1:] != []


def test_only_catch_up_replays_downtime(node, receiver):
    for name in ("replays", "moves-on"):
        node.scheduler.save(schedule(name, url=receiver.url) | {"runCatchupScheduleInstances": name == "replays"})
        node.wait_for_runs(name)
    node.kill()
    time.sleep(3)
    node.start()
    back = time.time()
    eventually(lambda: receiver.check_slots("replays")[-1] > back, "every slot to be replayed")
    missed = eventually(lambda: node.scheduler.executions("scheduleName IN (moves-on) AND state IN (FAILED)"))
    assert (missed[0]["runState"], "downtime" in missed[0]["reason"]) == ("missed", True)
    assert missed[0]["scheduledTime"] / 1000 not in [r.slot for r in receiver.requests() if r.schedule == "moves-on"]


def test_bounds_are_inclusive_also_with_catch_up_and_the_schedule_stays(node, receiver):
    start = int(time.time()) + 3
    bounds = {"scheduleStartTime": start * 1000, "scheduleEndTime": (start + 1) * 1000}
    saved = node.scheduler.save(schedule("bounded", url=receiver.url) | bounds | {"runCatchupScheduleInstances": True})
    slots = [slot for slot in (start, start + 1) if slot * 1000 > saved["createTime"]]
    eventually(lambda: time.time() > start + 2.5 and len(receiver.requests()) >= len(slots))
    assert receiver.check_slots("bounded") == slots
    assert "nextRunTime" not in node.scheduler.get("bounded")


def test_pause_resume_history_and_the_injected_inputs(node, receiver):
    request = {"name": "report", "input": {"region": "eu", "_executionId": "mine"}}
    crons = [{"cronExpression": "0 0 0 1 1 *"}, {"cronExpression": "* * * * * *", "zoneId": "Asia/Tokyo"}]
    node.scheduler.save(
        schedule("demo", None, receiver.url) | {"cronSchedules": crons, "startWorkflowRequest": request}
    )
    receiver.wait_for(1)

    node.scheduler.on("PUT", "demo", "/pause", reason="maintenance")
    paused = node.scheduler.get("demo")
    assert (paused["paused"], paused["pausedReason"], "nextRunTime" in paused) == (True, "maintenance", False)
    assert node.scheduler.names(paused=False, size=20) == []
    count = len(node.scheduler.executions(freeText="demo", size=20))
    consistently(lambda: len(node.scheduler.executions(freeText="demo", size=20)) == count > 0, "no new execution")

    resumed_at = time.time()
    node.scheduler.on("PUT", "demo", "/resume")
    start = receiver.wait_for(count + 1)[count]
    assert start.slot > resumed_at
    [record] = eventually(lambda: node.scheduler.executions(f"executionId={start.run_id} AND state IN (EXECUTED)"))
    assert start.json == {
        "region": "eu",
        "_startedByScheduler": "demo",
        "_scheduledTime": record["scheduledTime"],
        "_executedTime": record["executionTime"],
        "_executionId": str(uuid.UUID(record["executionId"])),
        "_schedulerCron": "* * * * * * Asia/Tokyo",
    }
    assert (record["zoneId"], record["executionTime"] >= record["scheduledTime"]) == ("Asia/Tokyo", True)

    node.scheduler.on("DELETE", "demo")
    assert node.scheduler.request("GET", "/schedules/demo").status_code == 404
    assert len(node.scheduler.executions(freeText="demo")) > count


def test_slots_overlap_unless_told_otherwise(node, receiver):
    target = {"http": {"url": receiver.url, "completion": "callback"}}
    node.scheduler.save(schedule("slow", target=target))
    node.wait_for_runs("slow", "running", 2)

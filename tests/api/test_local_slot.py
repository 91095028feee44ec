"""`.localSlot` and `.zone` in a run's expressions."""

from datetime import UTC, datetime, timedelta

from harness import cloud_event, document, schedule

INPUT = "${ {slot, localSlot, zone} }"


def test_each_cron_gives_its_own_zone(start_node, store, receiver):
    node = start_node(store=store)
    crons = [{"cronExpression": "0 0 8 * * *", "zoneId": zone} for zone in ("Asia/Tokyo", "America/New_York")]
    crons.append({"cronExpression": "0 0 8 * * *"})
    node.apply(schedule("daily", None, receiver.url, input=INPUT) | {"cronSchedules": crons})
    node.post("/api/v1/schedules/daily/backfill", {"from": "2020-06-30T20:00:00Z", "to": "2020-07-01T20:00:00Z"})

    sent = [start.json for start in receiver.wait_for(3)]
    assert sorted((each["slot"], each["localSlot"], each["zone"]) for each in sent) == [
        ("2020-06-30T23:00:00Z", "2020-07-01T08:00:00+09:00", "Asia/Tokyo"),
        ("2020-07-01T08:00:00Z", "2020-07-01T08:00:00+00:00", "UTC"),
        ("2020-07-01T12:00:00Z", "2020-07-01T08:00:00-04:00", "America/New_York"),
    ]


def test_every_kind_of_trigger_has_the_schedules_zone_in_both_dialects(node, receiver):
    triggers = {
        "cron": {"cron": "* * * * * *"},
        "every": {"every": "PT1S"},
        "after": {"after": "PT1S"},
        "on": {"on": {"one": {"with": {"type": "ping"}}}},
        "manual": {"manual": True},
        "at": {"at": (datetime.now(UTC) + timedelta(seconds=5)).isoformat()},
    }
    definitions = []
    for kind, trigger in triggers.items():
        options = {"schedule": trigger, "input": INPUT}
        definitions.append(schedule(kind, None, receiver.url, **options) | {"zoneId": "Asia/Tokyo"})
        definitions.append(document(kind, None, zone="Asia/Tokyo", **options))
    assert not any("warnings" in change for change in node.apply(*definitions)["changes"])
    node.send(cloud_event("ping"))
    for name in ("manual", "test.manual"):
        node.post(f"/api/v1/schedules/{name}/run")

    for name in (prefix + kind for kind in triggers for prefix in ("", "test.")):
        seen = node.get(f"/api/v1/runs/{node.wait_for_runs(name)[0]['id']}")["input"]
        slot, local = datetime.fromisoformat(seen["slot"]), datetime.fromisoformat(seen["localSlot"])
        assert (seen["zone"], local, local.utcoffset()) == ("Asia/Tokyo", slot, timedelta(hours=9)), name

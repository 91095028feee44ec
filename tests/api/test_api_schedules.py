"""Applying, finding and operating on schedules, on both stores."""

from datetime import UTC, datetime, timedelta
from urllib.parse import quote

from harness import Reply, consistently, document, eventually, schedule

YEARLY = "0 0 0 1 1 *"
SCHEDULES = "/api/v1/schedules"


def names(items):
    return [item["name"] for item in items]


def changes(reply):
    return {change["name"]: change["change"] for change in reply["changes"]}


def test_apply_says_what_changed_and_prunes_only_its_set(start_node, store):
    node = start_node(store=store)

    def apply(*definitions, **query):
        return node.call("POST", "/api/v1/apply", definitions, params=query)

    a, b, other = (schedule(name, YEARLY) for name in ("a", "b", "other"))
    assert changes(apply(a, b, set="team")) == {"a": "created", "b": "created"}
    assert changes(apply(other, a)) == {"other": "created", "a": "unchanged"}

    changed = schedule("a", "0 0 0 2 1 *")
    rehearsal = apply(changed, set="team", prune="true", dryRun="true")
    assert changes(rehearsal) == {"a": "updated", "b": "deleted"}
    diff = rehearsal["changes"][0]["diff"]
    assert (diff["nextBefore"][0][4:10], diff["nextAfter"][0][4:10]) == ("-01-01", "-01-02")
    assert names(node.items(SCHEDULES)) == ["a", "b", "other"]

    assert changes(apply(changed, set="team", prune="true")) == changes(rehearsal)
    assert names(node.items(SCHEDULES)) == ["a", "other"]
    trail = [(entry["actor"], entry["action"]) for entry in node.items("/api/v1/audit", schedule="b", limit=1)]
    assert trail == [("local", "delete"), ("local", "create")]


def test_ten_thousand_apply_at_once_and_can_be_paged_and_searched(start_node, store):
    node = start_node(store=store)
    wanted = [f"Job-{number:05}" for number in range(10_000)]
    paused = wanted[::4]
    applied = node.apply(*(schedule(name, YEARLY) | {"paused": index % 4 == 0} for index, name in enumerate(wanted)))
    assert len(applied["changes"]) == node.get("/api/v1/status")["totals"]["schedules"] == 10_000

    assert names(node.items(SCHEDULES, search="B-099", limit=30)) == wanted[9900:]
    assert names(node.items(SCHEDULES, paused="true", search="-09", limit=99)) == paused[2250:]
    assert node.items(SCHEDULES, search="%") == node.items(SCHEDULES, search="job_") == []
    page = node.get(SCHEDULES, limit=5000, cursor=wanted[0])
    assert (names(page["items"]), page["next"]) == (wanted[1:1001], wanted[1000])


def test_every_name_can_be_fetched_paused_and_deleted(start_node, store):
    node = start_node(store=store)
    odd = [
        "a/b",
        "a/pause",
        "/",
        "100%",
        "%2F",
        "%2541",
        "a:b",
        " a b ",
        "a+b",
        "a?b#c",
        "{x}",
        "夜間",
        "search",
        "...",
    ]
    node.apply(*(schedule(name, YEARLY) for name in odd))
    assert names(node.items(SCHEDULES, limit=1)) == sorted(odd)
    for name in odd:
        path = f"{SCHEDULES}/{quote(name, safe='')}"
        assert node.get(path)["name"] == name
        assert node.post(f"{path}/pause", {"reason": name})["pausedReason"] == name
        assert names(node.items(SCHEDULES, paused="true")) == [name]
        node.call("DELETE", path)
        assert node.http.get(path).status_code == 404
    assert node.items(SCHEDULES) == []


def test_a_schedule_shows_its_state_its_source_and_whether_it_is_failing(start_node, store, receiver):
    node = start_node(store=store)
    source = "# Kept as written\nname: flaky\ncronExpression: '@yearly'\nstartWorkflowRequest: {name: x}\n"
    source += f"downbeat: {{target: {{http: {{url: '{receiver.on('/flaky', Reply(400), Reply())}'}}}}}}\n"
    node.apply(source)
    node.apply(document("library", None), document("past", None, schedule={"at": "2020-01-01T00:00:00Z"}))
    states = {item["name"]: item["state"] for item in node.items(SCHEDULES)}
    assert states == {"flaky": "active", "test.library": "manual", "test.past": "finished"}
    shown = node.schedule("flaky")
    assert (shown["source"].strip(), shown["dialect"], shown["lastRun"]) == (source.strip(), "conductor", None)
    assert shown["nextRunAt"] == f"{datetime.now(UTC).year + 1}-01-01T00:00:00Z"

    for state, failing in (("failed", ["flaky"]), ("succeeded", [])):
        run = node.post(f"{SCHEDULES}/flaky/run")
        node.wait_for_runs("flaky", state)
        assert names(node.items(SCHEDULES, failing="true")) == failing
        assert len(node.items(SCHEDULES, failing="false")) == 3 - len(failing)
        assert node.schedule("flaky")["lastRun"]["id"] == run["id"]


def test_previews_show_daylight_saving_calendars_and_jitter(node):
    query = {"cron": "30 2 * * *", "zone": "Europe/Berlin", "from": "2027-03-27T01:30:00Z", "count": 1}
    assert node.get("/api/v1/preview", **query)["times"] == ["2027-03-29T00:30:00Z"]
    assert node.get("/api/v1/preview", **query, gap="run")["times"] == ["2027-03-28T01:00:00Z"]

    calendar = {"calendar": {"name": "closed", "dates": ["2040-01-02"]}}
    node.apply(calendar, schedule("daily", "0 0 9 * * *", exclude=["closed"], jitter="PT30M"))
    preview = node.get(f"{SCHEDULES}/daily/preview", **{"from": "2040-01-01T00:00:00Z"}, count=3)
    assert [slot["slot"] for slot in preview["slots"]] == [f"2040-01-0{day}T09:00:00Z" for day in (1, 2, 3)]
    assert "closed" in preview["slots"][1]["skipped"]
    for day, time in zip((1, 3), preview["times"], strict=True):
        assert (
            timedelta(0) < datetime.fromisoformat(time) - datetime(2040, 1, day, 9, tzinfo=UTC) <= timedelta(minutes=30)
        )

    assert node.items("/api/v1/calendars") == [{"name": "closed", "definition": calendar}]
    assert node.http.delete("/api/v1/calendars/closed").status_code == 409
    node.call("DELETE", f"{SCHEDULES}/daily")
    node.call("DELETE", "/api/v1/calendars/closed")
    assert node.items("/api/v1/calendars") == []


def test_backfills_report_progress_and_a_takeover_runs_each_later_slot(start_node, store, receiver):
    node = start_node(store=store)
    stuck = schedule("stuck", YEARLY, target={"http": {"url": receiver.url, "completion": "callback"}}, overlap="skip")
    node.apply(schedule("moved", YEARLY, f"{receiver.url}/moved") | {"paused": True}, stuck)
    year = datetime.now(UTC).year

    assert node.post(f"{SCHEDULES}/moved/resume", {"after": f"{year - 2}-01-01T00:00:00Z"})["state"] == "active"
    runs = node.wait_for_runs("moved", count=2)
    assert [run["scheduledAt"][:4] for run in runs] == [str(year), str(year - 1)]
    years = {"from": f"{year - 3}-01-01T00:00:00Z", "to": f"{year}-01-01T00:00:00Z"}
    eventually(lambda: not node.items(f"{SCHEDULES}/moved/backfill"), "the takeover's end")
    assert node.post(f"{SCHEDULES}/moved/backfill", years)["total"] == 2

    backfill = node.post(f"{SCHEDULES}/stuck/backfill", years)
    node.wait_for_runs("stuck", "running")
    assert node.items(f"{SCHEDULES}/stuck/backfill") == [backfill | {"total": 4, "done": 0}]
    node.call("DELETE", f"{SCHEDULES}/stuck/backfill/{backfill['id']}")
    assert node.items(f"{SCHEDULES}/stuck/backfill") == []


def test_on_hold_nothing_starts_and_a_catch_up_can_be_called_off(start_node, receiver):
    node = start_node("--paused")
    node.apply(*(schedule(name, url=f"{receiver.url}/{name}", catchup="all") for name in ("kept", "dropped")))
    consistently(lambda: not receiver.requests(), "the hold", seconds=1.5)
    node.post(f"{SCHEDULES}/dropped/pause")
    (catch_up,) = node.items(f"{SCHEDULES}/dropped/backfill")
    node.call("DELETE", f"{SCHEDULES}/dropped/backfill/{catch_up['id']}")
    node.post("/api/v1/runs/cancel", {"filter": {"schedule": "dropped", "state": "pending"}})
    node.post("/api/v1/release")
    node.post(f"{SCHEDULES}/dropped/resume")
    node.post("/api/v1/hold")
    trail = node.items("/api/v1/audit")
    assert [entry["action"] for entry in trail[:3]] == ["hold", "resume", "release"]
    assert node.get("/api/v1/status")["node"]["onHold"]
    node.post("/api/v1/release")

    released = datetime.fromisoformat(trail[2]["at"]).timestamp()
    receiver.wait_for(2, "/dropped")
    eventually(lambda: min(start.slot for start in receiver.requests("/kept")) < released, "the catch-up")
    assert min(start.slot for start in receiver.requests("/dropped")) > released

"""Each operating policy, once through the real binary. The store's suite has them on a clock that it moves."""

import itertools
import threading
import time
from datetime import UTC, datetime, timedelta

import pytest

from harness import Receiver, Reply, consistently, document, eventually, http_target, reserve_port, schedule
from harness.flows import run_now

MANUAL = {"manual": True}
NEW_YEAR = "0 0 0 1 1 *"


def by_hand(name, url, **options):
    return schedule(name, None, url, schedule=MANUAL, **options)


def states(node, name):
    return [run["state"] for run in reversed(node.runs(name))]


def complete(node, start, state="succeeded", token=None):
    headers = {"Authorization": f"Bearer {token or start.headers['ce-callbacktoken']}"}
    return node.http.post(start.headers["ce-callbackurl"], json={"state": state}, headers=headers)


@pytest.mark.parametrize(
    ("overlap", "while_first_runs", "after_it_ends"),
    [
        ("allow", ["running", "running", "running"], ["succeeded", "running", "running"]),
        ("skip", ["running", "skipped", "skipped"], ["succeeded", "skipped", "skipped"]),
        ("bufferOne", ["running", "pending", "skipped"], ["succeeded", "running", "skipped"]),
        ("bufferAll", ["running", "pending", "pending"], ["succeeded", "running", "pending"]),
    ],
)
def test_overlap_with_callbacks(node, receiver, overlap, while_first_runs, after_it_ends):
    node.apply(by_hand("job", "", overlap=overlap, target=http_target(receiver.url, completion="callback")))
    node.post("/api/v1/schedules/job/pause")
    first, *_ = (run_now(node, "job") for _ in range(3))
    eventually(lambda: states(node, "job") == while_first_runs, str(while_first_runs))
    start = next(start for start in receiver.requests() if start.run_id == first)

    assert complete(node, start, token="0" * 64).status_code in (401, 403)
    assert complete(node, start).is_success

    eventually(lambda: states(node, "job") == after_it_ends, str(after_it_ends))
    assert complete(node, start, "failed").status_code == 409


def test_replace_stops_the_workflow_under_way(node, receiver):
    never = threading.Event()
    url = receiver.on("/first", Reply(until=never), Reply())
    steps = [{name: {"call": "http", "with": {"method": "get", "endpoint": url + name}}} for name in ("a", "b")]
    node.apply(document("job", None, do=steps, overlap="replace"))
    run_now(node, "test.job")
    receiver.wait_for()
    second = run_now(node, "test.job")
    eventually(lambda: states(node, "test.job") == ["cancelled", "succeeded"], "the replacement")
    never.set()
    consistently(lambda: len(receiver.requests("/firstb")) == 1, "only the second run going on", seconds=0.5)
    assert second in node.runs("test.job", "cancelled")[0]["reason"]


def test_retries_back_off_obey_retry_after_and_give_up(start_node, store, receiver):
    node = start_node(store=store)
    node.apply(
        by_hand("busy", receiver.on("/busy", Reply(429, headers={"Retry-After": "2"}), Reply(hang_up=True), Reply())),
        by_hand("broken", receiver.on("/broken", Reply(500, b"out of\norder")), retry={"attempts": 2}),
        by_hand("refused", receiver.on("/refused", Reply(400))),
    )
    for name in ("busy", "broken", "refused"):
        run_now(node, name)

    assert node.wait_for_runs("busy")[0]["attempts"] == 3
    attempts = receiver.requests("/busy")
    assert attempts[1].at - attempts[0].at >= 2
    assert len({attempt.run_id for attempt in attempts}) == 1
    assert node.wait_for_runs("broken", "failed")[0]["reason"].endswith("500 Internal Server Error: out of order")
    assert (len(receiver.requests("/broken")), node.wait_for_runs("refused", "failed")[0]["attempts"]) == (2, 1)


def test_failed_runs_are_retried_and_pending_ones_cancelled_in_bulk(node, receiver):
    node.apply(by_hand("job", receiver.on("/job", Reply(400))), by_hand("stuck", f"http://127.0.0.1:{reserve_port()}"))
    failed = {run_now(node, "job") for _ in range(3)}
    for _ in range(30):
        run_now(node, "stuck")
    node.wait_for_runs("job", "failed", 3)
    receiver.on("/job", Reply())

    for _ in range(2):
        node.post("/api/v1/runs/retry", {"filter": {"schedule": "job", "state": "failed"}})
    node.post("/api/v1/runs/cancel", {"filter": {"schedule": "stuck", "state": "pending"}})

    assert {run["retryOf"] for run in node.wait_for_runs("job", count=3)} == failed
    assert (len(node.runs("job")), states(node, "stuck")) == (6, ["cancelled"] * 30)
    eventually(lambda: node.metric("downbeat_backlog_runs") == 0, "an empty backlog")


def test_a_run_times_out_whether_it_waits_for_a_callback_a_reply_or_its_target(node, receiver):
    node.apply(
        by_hand("callback", "", timeout="PT1S", target=http_target(receiver.url, completion="callback")),
        by_hand("reply", receiver.on("/silent", Reply(delay=20)), timeout="PT1S"),
        by_hand("target", f"http://127.0.0.1:{reserve_port()}", timeout="PT2S"),
    )
    for name, count in (("callback", 1), ("reply", 1), ("target", 40)):
        for _ in range(count):
            run_now(node, name)
    for name, count in (("callback", 1), ("reply", 1), ("target", 40)):
        assert all("timed out" in run["reason"] for run in node.wait_for_runs(name, "failed", count))


def test_a_target_that_comes_back_gets_every_run_and_is_spared_meanwhile(node, stack):
    port = reserve_port()
    node.apply(schedule("job", "0 0 * * * *", f"http://127.0.0.1:{port}"))
    ids = {run_now(node, "job") for _ in range(150)}
    eventually(lambda: node.metric("downbeat_open_breakers") == 1, "the breaker to open")
    assert sum(run["attempts"] for run in node.runs("job")) < 100

    receiver = stack.enter_context(Receiver(port))

    node.wait_for_runs("job", count=150)
    assert sorted(start.run_id for start in receiver.requests()) == sorted(ids)


def test_limits_on_a_target_hold_and_spare_the_others(start_node, stack, receiver):
    narrow, paced, answer = stack.enter_context(Receiver()), stack.enter_context(Receiver()), threading.Event()
    limits = f'[limits."{narrow.address}"]\nconcurrency = 2\n[limits."{paced.address}"]\nrate = 5\n'
    node = start_node("--config", "downbeat.toml", "--max-pending", 8, files={"downbeat.toml": limits})
    node.apply(
        schedule("narrow", "* * * * * *", narrow.on("/", Reply(until=answer))),
        by_hand("paced", paced.url),
        by_hand("free", receiver.url),
    )
    began = time.time()
    for name in ["paced"] * 6 + ["narrow"] * 5 + ["free"]:
        run_now(node, name)

    node.wait_for_runs("free")
    assert paced.wait_for(6)[-1].at - began >= 0.99
    assert "backlog is full" in node.wait_for_runs("narrow", "skipped")[0]["reason"]
    assert node.http.post("/api/v1/schedules/narrow/run").status_code == 429
    assert len(narrow.requests()) == 2
    answer.set()
    node.wait_for_runs("narrow", count=9)


def test_backfill_shows_progress_leaves_out_what_ran_and_can_be_cancelled(start_node, store, receiver):
    node, answer = start_node(store=store), threading.Event()
    node.apply({"calendar": {"name": "off", "dates": ["2020-01-02"]}})
    node.apply(schedule("job", "0 0 9 * * *", receiver.url, exclude=["off"]))
    backfill = "/api/v1/schedules/job/backfill"
    assert node.post(backfill, {"from": "2020-01-01T09:00:00Z", "to": "2020-01-03T09:00:00Z"})["total"] == 3
    eventually(lambda: states(node, "job") == ["succeeded", "skipped", "succeeded"], "three slots")

    receiver.on("/", Reply(until=answer))
    long = node.post(backfill, {"from": "2020-01-01T00:00:00Z", "to": "2021-12-31T23:59:59Z"})
    assert long["total"] == 731 - 2
    assert node.schedule("job")["backfills"][0]["done"] < 10
    node.call("DELETE", f"{backfill}/{long['id']}")
    answer.set()

    eventually(lambda: not node.runs("job", "pending"), "the recorded runs to end")
    slots = [start.slot for start in receiver.requests()]
    assert len(slots) == len(set(slots)) < 200


def test_catchup_starts_its_slots_in_order(node, receiver):
    delays = itertools.cycle([0.05, 0])
    url = receiver.on("/", lambda _: Reply(delay=next(delays)))
    node.apply(document("job", {"every": {"milliseconds": 100}}, url, catchup="all"))
    receiver.wait_for()
    node.kill()
    time.sleep(2)
    node.start()
    eventually(lambda: node.runs("test.job") and not node.schedule("test.job")["backfills"], "the catch-up to end")
    replayed = {run["id"] for run in node.runs("test.job") if run["cause"] == "catchup"}
    slots = [start.slot for start in receiver.requests() if start.run_id in replayed]
    assert len(slots) >= 19
    assert slots == sorted(slots)


def test_jitter_is_what_the_preview_said(node, receiver):
    node.apply(schedule("job", "*/2 * * * * *", receiver.url, jitter="PT10S"))
    said = {
        datetime.fromisoformat(slot["slot"]).timestamp(): datetime.fromisoformat(slot["startsAt"]).timestamp()
        for slot in node.get("/api/v1/schedules/job/preview", count=1000)["slots"]
    }
    assert len(said) == 1000
    assert all(slot <= start < slot + 2 for slot, start in said.items())
    assert len({round(start - slot, 3) for slot, start in said.items()}) > 500
    assert all(start.at >= said[start.slot] for start in receiver.wait_for(3)[1:])


def test_input_and_correlation_id_expressions(node, receiver):
    soon = (datetime.now(UTC) + timedelta(seconds=3)).replace(microsecond=0).isoformat().replace("+00:00", "Z")
    options = {"input": "${ {day: .slot[:10], run: .id} }", "correlationId": '${ "for-" + .slot }'}
    node.apply(document("once", None, receiver.url, schedule={"at": soon}, **options))
    node.apply(by_hand("faulty", receiver.url, input="${ .slot + 1 }"))
    run_now(node, "faulty")

    start = receiver.wait_for()[0]
    assert (start.json, start.headers["ce-correlationid"]) == ({"day": soon[:10], "run": start.run_id}, f"for-{soon}")
    assert node.schedule("test.once")["state"] == "finished"
    assert "input expression" in node.wait_for_runs("faulty", "failed")[0]["reason"]


def test_failures_pause_the_schedule_and_raise_events_for_a_webhook(node, receiver):
    alerts = {"on": {"any": [{"with": {"type": f"downbeat.{kind}"}} for kind in ("run.failed", "schedule.paused")]}}
    node.apply(
        document("alerts", alerts, target=http_target(receiver.on("/alerts", Reply(), Reply(400)), forward=True)),
        schedule("job", NEW_YEAR, receiver.on("/job", Reply(400, b"no such report")), pauseAfterFailures=2),
    )
    for _ in range(2):
        run_now(node, "job")

    told = receiver.wait_for(3, "/alerts")
    assert sorted(alert.headers["ce-type"] for alert in told) == ["downbeat.run.failed"] * 2 + [
        "downbeat.schedule.paused"
    ]
    assert all(alert.json["schedule"] == "job" and "no such report" in alert.json["reason"] for alert in told)
    assert node.schedule("job")["paused"]
    node.wait_for_runs("test.alerts", "failed", 2)
    consistently(lambda: len(receiver.requests("/alerts")) == 3, "no alert about the alerts", seconds=1)


def test_a_combination_that_cannot_work_is_refused_with_the_reason(node, receiver):
    reply = node.http.post("/api/v1/apply", json=schedule("job", NEW_YEAR, receiver.url, overlap="replace"))
    assert reply.is_client_error
    assert "cancel" in reply.text
    assert node.items("/api/v1/schedules") == []


def test_the_calls_of_many_workflows_share_their_hosts_limit(start_node, receiver):
    node, answer = start_node("--concurrency", 3), threading.Event()
    call = {"call": "http", "with": {"method": "get", "endpoint": receiver.on("/", Reply(until=answer))}}
    node.apply(*(document(f"job-{number}", {"after": "PT1H"}, do=[{"call": call}]) for number in range(10)))
    receiver.wait_for(3)
    consistently(lambda: len(receiver.requests()) == 3, "the limit", seconds=1)
    answer.set()
    node.wait_for_runs("", count=10)

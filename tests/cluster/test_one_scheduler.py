"""Whichever node is asked, three nodes act as one scheduler."""

import itertools
import threading
from collections import Counter

from cluster.load import HALVES, check_joins, half, join, once_settled
from cluster.nodes import at_once
from harness import Reply, consistently, document, eventually, http_target, schedule

NEW_YEAR = "0 0 0 1 1 *"
# Enough names that every node holds some.
NAMES = [f"job-{number}" for number in range(9)]


def test_halves_and_copies_sent_to_different_nodes_at_once_join_once(cluster, receiver):
    orders, together = 100, threading.Barrier(len(cluster), timeout=60)
    cluster[0].apply(join(f"{receiver.url}/join"))

    def send_all(place):
        for order in range(orders):
            together.wait()
            cluster[place].send(half((*HALVES, HALVES[order % 2])[(place + order) % 3], order))

    at_once(send_all, range(len(cluster)))

    def duplicates():
        return sum(node.metric("downbeat_events_total", outcome="duplicate") for node in cluster)

    eventually(lambda: duplicates() == orders, "every copy to be recognised")
    once_settled(lambda: check_joins(receiver, orders))
    assert len(cluster[1].runs("test.join")) == orders


def test_any_node_serves_any_call(cluster, receiver):
    turns = itertools.cycle(cluster)

    def paths():
        return {(start.schedule, start.path) for start in receiver.requests()}

    for path in ("/old", "/new"):
        next(turns).apply(*(schedule(name, url=receiver.url + path) for name in NAMES))
        eventually(lambda path=path: paths() >= {(name, path) for name in NAMES}, f"starts at {path}")

    for name in NAMES:
        next(turns).post(f"/api/v1/schedules/{name}/pause")
        assert all(node.schedule(name)["paused"] for node in cluster)
    recorded = len(next(turns).runs())
    consistently(lambda: len(next(turns).runs()) == recorded, "the pause", seconds=1.5)

    refusing = receiver.on("/refusing", Reply(400))
    next(turns).apply(*(schedule(name, NEW_YEAR, refusing) for name in NAMES))
    for name in NAMES:
        run = next(turns).post(f"/api/v1/schedules/{name}/run")["id"]
        assert next(turns).wait_for_runs(name, "failed")[0]["id"] == run
        next(turns).post(f"/api/v1/runs/{run}/retry")
    receiver.wait_for(2 * len(NAMES), "/refusing")

    next(turns).apply(*(schedule(name, url=f"{receiver.url}/resumed") for name in NAMES))
    for name in NAMES:
        next(turns).post(f"/api/v1/schedules/{name}/resume")
    eventually(lambda: paths() >= {(name, "/resumed") for name in NAMES}, "starts after the resume")
    for name in NAMES:
        next(turns).call("DELETE", f"/api/v1/schedules/{name}")
        assert next(turns).http.get(f"/api/v1/schedules/{name}").status_code == 404
    eventually(lambda: not any(node.metric("downbeat_schedules") for node in cluster), "every actor to stop")


def test_runs_take_turns_whichever_node_starts_completes_or_cancels_them(cluster, receiver):
    target = http_target(receiver.url, completion="callback")
    cluster[0].apply(*(schedule(name, NEW_YEAR, overlap="bufferAll", target=target) for name in NAMES))

    def take_turns(name):
        at_once(lambda node: node.post(f"/api/v1/schedules/{name}/run"), cluster)
        for turn, node in enumerate(cluster):
            [run] = node.wait_for_runs(name, "running")
            starts = {start.run_id: start for start in receiver.requests() if start.schedule == name}
            assert len(starts) == turn + 1
            ending = {"state": "succeeded", "token": starts[run["id"]].headers["ce-callbacktoken"]}
            node.post(f"/api/v1/runs/{run['id']}/{'complete' if turn else 'cancel'}", ending if turn else None)

    at_once(take_turns, NAMES)

    assert Counter(run["state"] for run in cluster[0].runs()) == {"succeeded": 2 * len(NAMES), "cancelled": len(NAMES)}


def test_a_backfill_asked_of_every_node_runs_each_slot_once_through_a_handover(cluster, receiver):
    held, hours = threading.Event(), 10 * 24
    url = receiver.on("/hourly", Reply(until=held))
    cluster[0].apply(schedule("hourly", "0 0 * * * *", url) | {"paused": True})
    span = {"from": "2024-01-01T00:00:00Z", "to": "2024-01-10T23:00:00Z"}

    replies = at_once(lambda node: node.http.post("/api/v1/schedules/hourly/backfill", json=span), cluster)
    assert sum(reply.is_success for reply in replies) == 1, [reply.text for reply in replies]
    receiver.wait_for(1)
    holder = cluster.holder_of_the_runs()
    holder.child.terminate()
    others = cluster.without(holder)
    eventually(lambda: not others.members().get(holder.port, {}).get("shards"), "the handover")
    held.set()

    others[0].wait_for_runs("hourly", count=hours)
    assert len(receiver.check_slots("hourly", period=3600)) == len(others[1].runs()) == hours


def test_a_workflow_resumes_from_its_checkpoint_on_another_node(cluster, receiver):
    held = threading.Event()
    receiver.on("/first", Reply(body={"ticket": 7}))
    receiver.on("/second", Reply(until=held), Reply(body={"ticket": 8}))
    steps = [
        {name: {"call": "http", "with": {"method": "post", "endpoint": f"{receiver.url}/{name}", "body": "${ . }"}}}
        for name in ("first", "second", "third")
    ]
    cluster[0].apply(document("job", None, do=steps))
    cluster[1].post("/api/v1/schedules/test.job/run")
    receiver.wait_for(1, "/second")

    holder = cluster.holder_of_the_runs()
    holder.kill()
    cluster.without(holder)[0].wait_for_runs("test.job")
    held.set()

    first, cut_short, repeated, third = receiver.requests()
    assert [call.path for call in (first, cut_short, repeated, third)] == ["/first", "/second", "/second", "/third"]
    assert repeated.headers["idempotency-key"] == cut_short.headers["idempotency-key"]
    assert [repeated.json, third.json] == [{"ticket": 7}, {"ticket": 8}]

"""What a pause keeps, and what a restart with the same files leaves alone."""

import json
import threading

from harness import Reply, cloud_event, consistently, document, eventually
from harness.flows import on_all, on_one, outcomes


def orders(numbers):
    return [cloud_event("order", {"n": n}, id=f"order-{n}") for n in numbers]


def sent(receiver, prefix):
    return [request.json[0]["data"]["n"] for request in receiver.requests(prefix)]


def kept(node, name="test.ship"):
    return node.schedule(name)["keptStarts"]


def test_events_survive_a_schedule_pausing_itself_and_go_to_the_mended_target(start_node, store, receiver):
    node = start_node(store=store)
    node.apply(document("ship", on_one("order"), receiver.on("/broken", Reply(400)), pauseAfterFailures=3))
    node.send(*orders(range(-3, 0)))
    eventually(lambda: node.schedule("test.ship")["paused"], "the pause")
    node.send(*orders(range(100)))
    assert outcomes(node, "order-7") == ["kept"]
    assert "100 starts from a pause" in node.cli("schedule", "get", "test.ship").stdout

    node.cli("schedule", "resume", "test.ship")
    eventually(lambda: node.schedule("test.ship")["paused"], "the second pause")
    assert (sent(receiver, "/broken")[3:], kept(node)) == ([0, 1, 2], 97)

    node.kill()
    node.start()
    node.apply(document("ship", on_one("order"), receiver.url + "/mended", pauseAfterFailures=3))
    node.cli("schedule", "resume", "test.ship")
    node.send(*orders(range(100)))
    node.wait_for_runs("test.ship", count=97)
    assert (sent(receiver, "/mended"), kept(node)) == (list(range(3, 100)), 0)


def test_a_new_pause_keeps_the_rest_and_discard_drops_it(start_node, store, receiver):
    node, answer = start_node(store=store), threading.Event()
    node.apply(document("ship", on_one("order"), receiver.on("/ship", Reply(until=answer))))
    node.cli("schedule", "pause", "test.ship")
    node.send(*orders(range(20)))
    node.cli("schedule", "resume", "test.ship")
    receiver.wait_for(1)
    node.cli("schedule", "pause", "test.ship")
    answer.set()
    node.wait_for_runs("test.ship")
    consistently(lambda: sent(receiver, "/ship") == [0], "the pause", seconds=1)

    node.cli("schedule", "resume", "test.ship", "--discard")
    node.send(*orders([20]))
    node.wait_for_runs("test.ship", count=2)
    assert (sent(receiver, "/ship"), outcomes(node, "order-7")) == ([0, 20], ["kept", "discarded"])
    assert "kept starts: 19" in node.cli("audit").stdout


def test_workflows_that_wait_do_not_hold_the_other_kept_starts_back(start_node, store):
    node = start_node(store=store)
    node.apply(document("nap", on_one("order"), do=[{"nap": {"wait": "P1D"}}]))
    node.cli("schedule", "pause", "test.nap")
    node.send(*orders(range(200)))
    node.cli("schedule", "resume", "test.nap")
    node.wait_for_runs("test.nap", "running", 200)


def test_two_nodes_keep_one_queue(start_node, database, receiver):
    nodes = [start_node(store=database) for _ in range(2)]
    nodes[0].apply(document("ship", on_all("order", "paid", key=".data.n"), receiver.url))
    nodes[1].cli("schedule", "pause", "test.ship")
    nodes[0].send(*orders(range(200)))
    nodes[1].send(*(cloud_event("paid", {"n": n}) for n in range(200)))
    eventually(lambda: kept(nodes[0]) == 200, "the joins")
    assert not receiver.requests()

    nodes[0].cli("schedule", "resume", "test.ship")
    receiver.wait_for(20)
    nodes[0].terminate()
    nodes[1].wait_for_runs("test.ship", count=200)
    assert sorted(sent(receiver, "")) == list(range(200))


def test_serve_moves_a_version_only_when_its_files_change(start_node, store):
    def version(number):
        definition = document("job", None)
        definition["document"]["version"] = number
        return definition

    def scheduled():
        return json.loads(node.schedule("test.job")["source"])["document"]["version"]

    node = start_node("job.json", store=store, files={"job.json": json.dumps(version("1.1.0"))})
    for applied in ("1.2.0", "1.0.0"):
        node.apply(version(applied))
        node.restart()
        assert scheduled() == applied

    for served in ("1.3.0", "0.9.0"):
        node.write("job.json", json.dumps(version(served)))
        node.restart()
        assert scheduled() == served


def test_a_paused_schedule_takes_events_although_its_target_is_full(start_node, receiver):
    node = start_node("--max-pending", 2)
    node.apply(document("ship", on_one("order"), receiver.on("/ship", Reply(503))))
    node.send(*orders(range(2)))
    eventually(lambda: node.metric("downbeat_backlog_runs") == 2, "a full backlog")
    node.cli("schedule", "pause", "test.ship")
    node.send(*orders(range(2, 5)))
    assert kept(node) == 3


def test_a_hold_does_not_use_up_a_timeout(start_node, store, receiver):
    node = start_node(store=store)
    node.apply(document("ship", on_one("order"), receiver.url, timeout="PT3S"))
    node.cli("hold")
    node.send(*orders([0]))
    consistently(lambda: not receiver.requests(), "the hold", seconds=3.5)
    node.cli("release")
    node.wait_for_runs("test.ship")


def test_waiting_behind_a_catch_up_does_not_use_up_a_timeout(start_node, store, receiver):
    node = start_node(store=store)
    url = receiver.on("/slow", Reply(delay=0.1))
    node.cli("hold")
    node.apply(document("tick", {"every": "PT0.02S"}, url, catchup="all", timeout="PT3S"))
    consistently(lambda: not receiver.requests(), "the hold", seconds=1)
    node.cli("release")
    eventually(lambda: node.schedule("test.tick")["backfills"], "the catch-up")
    node.apply(document("tick", None, url, timeout="PT3S"))
    eventually(lambda: not node.schedule("test.tick")["backfills"], "its end")
    assert {run["state"] for run in node.runs() if run["cause"] == "catchup"} == {"succeeded"}

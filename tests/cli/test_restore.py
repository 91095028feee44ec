"""A store that is made from a backup does not start again what may have run after the backup, and says so."""

import json

import pytest

from harness import Reply, cloud_event, consistently, document, downbeat, eventually, schedule
from harness.flows import ended, on_all, on_one, replay_path, run_now, set_aside, started


@pytest.fixture
def restore(start_node, tmp_path, request):
    """Backs a node's store up, and gives a released node on a store of the same kind that is made from the backup."""

    def restored(node):
        store = backup = tmp_path / "backup.db"
        downbeat("backup", backup, "--store", node.store)
        node.terminate()
        if node.store.startswith("postgres"):
            store = request.getfixturevalue("postgres").create_database()
            downbeat("migrate", "--from", backup, "--to", store)
        new = start_node(store=store)
        new.cli("release")
        return new

    return restored


def test_slots_that_ran_after_the_backup_are_missed(start_node, store, receiver, tmp_path, request):
    node, backup = start_node(store=store), tmp_path / "backup.db"
    node.apply(schedule("clock", "* * * * * *", receiver.url, catchup="all"), document("chain", {"after": "PT1S"}))
    receiver.wait_for(1)
    downbeat("backup", backup, "--store", store)
    receiver.wait_for(len(receiver.requests()) + 3)
    node.terminate()
    sent = len(receiver.requests())
    if store.startswith("postgres"):
        store = request.getfixturevalue("postgres").create_database()
        downbeat("migrate", "--from", backup, "--to", store)
    else:
        store = backup

    restored = start_node(store=store)
    restored.restart()
    consistently(lambda: len(receiver.requests()) == sent, "the hold", seconds=1.5)
    assert "on hold" in restored.cli("status").stdout
    restored.cli("release")

    assert "may have run" in restored.wait_for_runs("clock", "missed")[0]["reason"]
    receiver.wait_for(sent + 3)
    run_ids = {}
    for start in receiver.requests():
        assert run_ids.setdefault(start.slot, start.run_id) == start.run_id
    chained = len(restored.runs("test.chain"))
    eventually(lambda: len(restored.runs("test.chain")) > chained + 1, "the chain to go on")
    restored.restart()
    assert not restored.get("/api/v1/status")["node"]["onHold"]


def test_records_that_the_old_store_could_have_read_start_nothing(start_node, store, receiver, kafka, tmp_path):
    topic, backup = kafka.create_topic(), tmp_path / "backup.db"
    reading = ("--kafka-brokers", kafka.address, "--kafka-topics", topic, "--kafka-from", "earliest")

    def produce(*ids):
        kafka.produce(topic, [json.dumps(cloud_event(id[0], {"n": id[1]}, id=id)) for id in ids])

    node = start_node(*reading, store=store)
    node.apply(document("join", on_all("a", "b", key=".data.n"), receiver.url))
    produce("a1")
    eventually(lambda: node.items("/api/v1/correlations"), "the first half")
    downbeat("backup", backup, "--store", store)
    produce("b1", "a2")
    assert started(receiver, 1) == [["a1", "b1"]]
    node.terminate()
    produce("a3", "b3")

    restored = start_node(*reading, store=backup)
    doubtful = set_aside(restored, "refused", 4)
    assert all("may have run" in record["reason"] for record in doubtful)
    restored.cli("release")
    restored.restart()
    produce("b2")
    for record in doubtful:
        if json.loads(record["body"])["data"]["n"] == "3":
            restored.post(replay_path(record))
    assert started(receiver, 3) == [["a1", "b1"], ["a2", "b2"], ["a3", "b3"]]


def test_a_resume_says_that_it_sets_kept_starts_aside(start_node, store, receiver, restore):
    node = start_node(store=store)
    node.apply(document("job", on_one("a"), receiver.url))
    node.cli("schedule", "pause", "test.job")
    node.send(cloud_event("a", id="old"))
    eventually(lambda: node.schedule("test.job")["keptStarts"] == 1, "the kept start")
    assert "onResume" not in node.schedule("test.job")

    restored = restore(node)
    restored.send(cloud_event("a", id="new"))
    eventually(lambda: restored.schedule("test.job")["keptStarts"] == 2, "the new kept start")

    assert "1 kept start may have run" in restored.cli("schedule", "get", "test.job").stdout
    assert "1 kept start may have run" in restored.cli("schedule", "resume", "test.job").stderr
    assert started(receiver, 1) == [["new"]]
    assert "kept starts are set aside" in restored.log


def test_a_failure_from_before_the_backup_says_that_it_may_have_been_retried(start_node, store, receiver, restore):
    node = start_node(store=store)
    node.apply(document("job", None, receiver.on("/", Reply(400))))
    old = ended(node, run_now(node, "test.job"))["id"]

    restored = restore(node)
    new = ended(restored, run_now(restored, "test.job"))["id"]

    assert ["may have run" in run["reason"] for run in restored.runs("test.job")] == [False, True]
    assert "may have run" in ended(restored, old)["reason"]
    [warning] = restored.cli("runs", "retry", old, new).stderr.splitlines()
    assert old in warning and "may have run" in warning

"""From the last release to this one, with its nodes still running. Run this whenever the store's format changes."""

import time

import pytest

from cluster.load import Load
from cluster.nodes import Cluster, publish
from harness import Postgres, cloud_event, consistently, document, downbeat, downloads, eventually, schedule, sql
from harness.node import binary
from harness.postgres import as_role, connect, with_search_path

# No lease runs out in these tests, however busy the machine, so only a handover can move a shard.
FLAGS = ("--lease", "5m", "--drain", "1s", "--history-per-schedule", 1_000_000)


@pytest.fixture(scope="module")
def released():
    return downloads.released_binary()


@pytest.fixture(params=["moved out of sight", "moved within sight", "left in place"])
def old_store(request, stack, database):
    """A URL for each thing that the upgrade can do with the tables, as a running node of the last release sees it."""
    if request.param == "moved within sight":
        # The default search_path begins with the schema that has the role's name. Roles belong to the whole server.
        server = stack.enter_context(Postgres())
        sql(server.url(), "create role downbeat login")
        sql(server.url(), "create database own owner downbeat")
        return as_role(server.url("own"), "downbeat")
    if request.param == "left in place":
        sql(database, "create schema elsewhere")
        return with_search_path(database, "elsewhere")
    return database


def upgrade(cluster, load):
    """Replaces one node at a time. While the second still runs the last release, the first does all the work."""
    load.wait_for_progress()
    for count, node in enumerate(cluster, start=1):
        assert node.terminate() == 0
        node.program = binary()
        node.start()
        load.wait_for_progress()
        Cluster(cluster[:count]).wait_balanced()
    assert not [run for run in load.check() if run["state"] == "missed"]


def test_a_rolling_upgrade_under_load_loses_and_doubles_nothing(start_node, released, old_store, receiver):
    cluster = Cluster(start_node(*FLAGS, store=old_store, program=released) for _ in range(2)).wait_balanced()
    with Load(cluster, receiver) as load:
        upgrade(cluster, load)


def test_a_rolling_upgrade_reads_every_kafka_record_once(start_node, released, database, kafka, receiver):
    topic = kafka.create_topic(partitions=4)
    flags = (*FLAGS, "--kafka-brokers", kafka.address, "--kafka-topics", topic)
    cluster = Cluster(start_node(*flags, store=database, program=released) for _ in range(2)).wait_balanced()
    with Load(cluster, receiver, kafka=kafka, topic=topic, through_kafka=1) as load:
        receiver.wait_for(5, "/join")
        upgrade(cluster, load)


def test_a_node_of_the_last_release_commits_nothing_more_and_does_not_start_again(start_node, released, old_store):
    old = start_node(*FLAGS, store=old_store, program=released)
    old.apply(schedule("tick"), document("each", {"on": {"one": {"with": {"type": "paid"}}}}))

    start_node(store=old_store).terminate()

    # Every shard is free, and slots come due.
    def written():
        return [sql(old_store, f"table {name} order by 1") for name in ("nodes", "shards", "runs", "inbox", "names")]

    before = written()
    assert old.http.post("/api/v1/apply", json=schedule("late")).status_code == 503
    assert publish(old, cloud_event("paid")).status_code == 503
    consistently(lambda: written() == before and not before[0], "the store to stay as it is")
    serve = ("serve", "--listen", "127.0.0.1:0", "--store", old_store)
    assert "newer release" in downbeat(*serve, program=released, expect=1).stderr


def test_an_upgrade_waits_for_a_backup_while_the_old_node_works_on(start_node, released, database, receiver):
    old = start_node(*FLAGS, store=database, program=released)
    old.apply(schedule("tick", url=receiver.url, catchup="none"))

    with connect(database) as backup, backup.transaction():
        backup.execute("lock table runs in access share mode")
        new = start_node(*FLAGS, store=database, wait=False)
        eventually(lambda: "the migration waits" in new.log, "a try at the locks")
        receiver.wait_for(len(receiver.requests()) + 2)
        assert not new.is_ready()

    Cluster([new]).wait_balanced()
    receiver.wait_for(len(receiver.requests()) + 2)
    assert not new.runs("tick", "missed")


def test_copying_leaves_a_running_store_of_the_last_release_as_it_is(start_node, released, database, node, tmp_path):
    old = start_node(store=database, program=released)
    node.terminate()

    assert "is running on" in downbeat("migrate", "--from", node.store, "--to", database, expect=1).stderr
    assert "older release" in downbeat("backup", tmp_path / "copy.db", "--store", database, expect=1).stderr

    old.apply(schedule("job"))


def test_time_that_the_last_release_was_down_is_still_downtime(start_node, released, store, receiver):
    node = start_node("--lease", "1s", store=store, program=released)
    node.apply(schedule("tick", url=receiver.url, catchup="none"))
    receiver.wait_for(1)
    node.kill()
    time.sleep(3)

    node.program = binary()
    node.start().wait_for_runs("tick", "missed")

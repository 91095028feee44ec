"""One node of three dies, freezes, restarts or has the wrong time."""

import time

import pytest

from cluster.load import Load
from cluster.nodes import Cluster
from cluster.sessions import blocked_at, stalled, transaction_lock
from cluster.slots import second
from harness import eventually, sql
from harness.postgres import as_role

TEN_MINUTES = 600


def test_a_killed_node_loses_nothing(cluster, receiver):
    with Load(cluster, receiver) as load:
        load.wait_for_progress()
        cluster[0].kill()
        cluster.without(cluster[0]).wait_balanced()
        cluster[0].start()
        cluster.wait_balanced()
        load.check()


def test_a_node_that_thaws_after_its_lease_doubles_nothing(cluster, receiver):
    with Load(cluster, receiver) as load:
        load.wait_for_progress()
        cluster[0].freeze()
        cluster.without(cluster[0]).wait_balanced()
        load.wait_for_progress()
        cluster[0].thaw()
        cluster.wait_balanced()
        load.check()


def test_a_node_that_falls_silent_inside_a_statement_does_not_keep_its_locks(cluster, database):
    as_a_node = f"select pg_advisory_xact_lock_shared({transaction_lock(database)}) from shards for share"
    with stalled(database, as_a_node):
        cluster[0].kill()

        cluster.without(cluster[0]).wait_balanced()


def test_a_node_that_can_renew_its_lease_but_not_record_gives_up_its_shards(start_node, database):
    role = f"limited_{database.rpartition('/')[2]}"
    sql(database, f"create role {role} login in role postgres")
    healthy = start_node(store=database)
    limited = start_node(store=as_role(database, role))
    cluster = Cluster([healthy, limited]).wait_balanced()

    sql(database, f"alter role {role} connection limit 0")
    with blocked_at(database, "inbox", role) as writer:
        sql(database, "select pg_terminate_backend(%s)", writer)

    Cluster([healthy]).wait_balanced()
    sql(database, f"alter role {role} connection limit -1")
    cluster.wait_balanced()


def test_a_rolling_restart_misses_no_slot(start_cluster, database, receiver):
    # No lease runs out in this test, however busy the machine, so only a handover can move a shard.
    cluster = start_cluster(database, "--lease", "5m")
    with Load(cluster, receiver) as load:
        load.wait_for_progress()
        for node in cluster:
            assert node.terminate() == 0
            node.start()
        cluster.wait_balanced()
        history = load.check()

    assert not [run for run in history if run["state"] == "missed"]


def test_a_clock_ten_minutes_ahead_starts_nothing_early(start_node, database, receiver):
    offsets = (TEN_MINUTES, 0, None)
    cluster = Cluster(start_node(store=database, clock_offset=offset, wait=False) for offset in offsets).wait_balanced()
    ahead, stepping, _ = cluster

    def skew(node):
        return cluster.members()[node.port]["skewMs"] / 1000

    with Load(cluster, receiver) as load:
        load.wait_for_progress()
        stepping.set_clock(TEN_MINUTES)
        eventually(lambda: [skew(ahead), skew(stepping)] == pytest.approx([TEN_MINUTES] * 2, abs=5), "the skew")
        history = load.check()

    assert max(second(run["scheduledAt"]) for run in history) <= time.time()

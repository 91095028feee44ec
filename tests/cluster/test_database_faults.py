"""The database, or the way to it, fails under three nodes."""

import socket
import threading
import time

import pytest

from cluster.load import Load, once_settled
from cluster.nodes import at_once, publish
from cluster.slots import check_slots
from harness import PgBouncer, Postgres, Proxy, Reply, cloud_event, document, eventually, schedule, sql
from harness.flows import on_all
from harness.postgres import with_address


@pytest.fixture
def proxy(stack, postgres):
    return stack.enter_context(Proxy(postgres.port))


def check_refusing(cluster):
    """Every node stays up, and answers 503 to whatever needs the store."""
    calls = (
        lambda node: publish(node, cloud_event("unheard")),
        lambda node: node.http.post("/api/v1/apply", json=schedule("refused")),
        lambda node: node.http.post("/api/v1/schedules/all-0/pause"),
        lambda node: node.http.get("/api/v1/runs"),
    )
    replies = at_once(lambda asked: asked[0](asked[1]), [(call, node) for call in calls for node in cluster])
    assert [reply.status_code for reply in replies] == [503] * len(replies)
    eventually(lambda: not any(node.is_ready() for node in cluster), "every node to say that it is not ready")
    assert all(node.http.get("/health").status_code == 200 for node in cluster)


def test_a_database_that_restarts_and_then_crashes_behind_pgbouncer(stack, start_cluster, receiver):
    postgres = stack.enter_context(Postgres(password="sesame"))
    pooler = stack.enter_context(PgBouncer(postgres, pool_size=4))
    cluster = start_cluster(pooler.url(postgres.create_database()))
    with Load(cluster, receiver) as load:
        load.wait_for_progress()
        for stop in (postgres.terminate, postgres.kill):
            stop()
            postgres.start()
            load.wait_for_progress()
        cluster.wait_balanced()
        load.check()


def test_a_database_restart(stack, start_cluster, receiver):
    postgres = stack.enter_context(Postgres())
    cluster = start_cluster(postgres.create_database())
    with Load(cluster, receiver) as load:
        load.wait_for_progress()
        postgres.terminate()
        check_refusing(cluster)
        postgres.start()
        cluster.wait_balanced()
        load.check()


@pytest.mark.parametrize("fault", [Proxy.cut, Proxy.black_hole])
def test_nodes_without_their_database_send_nothing_and_recover(start_cluster, database, proxy, receiver, fault):
    cluster = start_cluster(proxy.url(database))
    with Load(cluster, receiver) as load:
        load.wait_for_progress()
        fault(proxy)
        lost_at = time.time()
        check_refusing(cluster)
        live = "select 1 from nodes where expires_at > extract(epoch from now()) * 1000"
        eventually(lambda: not sql(database, live), "every lease to run out")
        assert not [start for start in receiver.requests("/tick") if start.slot > lost_at]

        proxy.heal()
        cluster.wait_balanced()
        load.check()


def test_a_database_fault_does_not_leave_a_schedule_blocked_by_overlap(start_cluster, database, proxy, receiver):
    cluster = start_cluster(proxy.url(database))
    cluster[0].apply(schedule("job", url=receiver.url, overlap="skip"))
    began = time.time()

    def wait_for_a_start():
        now = time.time()
        eventually(lambda: any(start.slot > now for start in receiver.requests()), "firing to resume")

    # During a start and during a completion: before the commit, and with only the commit's reply lost.
    for statement in (b"INSERT INTO runs", b"UPDATE runs", b"COMMIT\0"):
        lost = proxy.replies_lost
        proxy.lose_replies(2, to=statement)
        eventually(lambda lost=lost: proxy.replies_lost >= lost + 2, f"two lost replies to {statement}")
        wait_for_a_start()

    is_cut = threading.Event()
    receiver.on("", lambda _: (proxy.cut(), is_cut.set(), Reply())[-1], Reply())
    eventually(lambda: is_cut.is_set() and not any(node.is_ready() for node in cluster), "a cut during a run")
    proxy.heal()
    cluster.wait_balanced()
    wait_for_a_start()

    ended, excuses = time.time(), ("skipped", "missed")
    once_settled(lambda: check_slots("job", began, ended, receiver.requests(), cluster[0].runs(), excuses))


def test_a_host_that_is_gone_and_one_that_only_reads_are_passed_over(stack, start_node, postgres, database):
    # With its queue full, a listener leaves new connections unanswered.
    gone = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=0))
    stack.enter_context(socket.create_connection(gone.getsockname()))
    standby = stack.enter_context(Postgres())
    sql(standby.url(), f"create database {database.rpartition('/')[2]}")
    sql(standby.url(), "alter role postgres set default_transaction_read_only = on")
    hosts = f"127.0.0.1:{gone.getsockname()[1]},{standby.address},{postgres.address}"

    node = start_node(store=with_address(database, hosts))

    node.apply(schedule("job"))
    assert sql(database, "select name from names") == [("job",)]


def test_a_large_event_for_many_schedules_takes_several_transactions(start_node, database):
    node = start_node(store=database)
    node.apply(*(document(f"join-{number}", on_all("first", "second")) for number in range(20)))

    node.send(cloud_event("first", "x" * 1_000_000))

    assert sql(database, "select count(*) from waiting group by xmin::text") == [(5,)] * 4

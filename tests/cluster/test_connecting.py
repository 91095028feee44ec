"""Starting on PostgreSQL: TLS, passwords, the schema, and moving in from SQLite."""

import time
from urllib.parse import quote

import pytest

from cluster.load import check_joins, half, join, once_settled
from cluster.slots import check_slots
from harness import Certificates, Postgres, consistently, downbeat, eventually, reserve_port, schedule, sql
from harness.postgres import connect

SECRET = "hunter2"
PASSWORD = f"{SECRET} @/?#%é"
WRONG = quote(f"{SECRET}-wrong", safe="")


@pytest.fixture(scope="module")
def secure():
    """It refuses plain connections. Its certificate is for 127.0.0.1 and localhost."""
    with Postgres(password=PASSWORD, tls=True) as server:
        yield server


def url_with(secure, options, tmp_path):
    """A database as reached by another name, which its certificate does not have, if `options` begins with `!`."""
    url = secure.create_database()
    if options.startswith("!"):
        url, options = url.replace("@127.0.0.1", "@other.test"), f"hostaddr=127.0.0.1&{options[1:]}"
    return f"{url}?{options.format(ca=secure.certificates.ca, stranger=Certificates(tmp_path).ca)}"


def refusal(store, tmp_path):
    """What a node says as it fails to start."""
    flags = ("--listen", "127.0.0.1:0", "--log-level", "debug")
    done = downbeat("serve", *flags, env={"DOWNBEAT_STORE": store}, cwd=tmp_path, expect=1)
    assert SECRET not in done.stdout + done.stderr
    assert not [path for path in tmp_path.iterdir() if SECRET in path.name]
    return done.stderr


@pytest.mark.parametrize(
    "options",
    [
        "",
        "sslmode=allow",
        "sslmode=prefer",
        "!sslmode=require",
        "!sslmode=verify-ca&sslrootcert={ca}",
        "sslmode=verify-full&sslrootcert={ca}",
    ],
)
def test_tls_connects(start_node, secure, options, tmp_path):
    node = start_node("--log-level", "debug", store=url_with(secure, options, tmp_path))
    node.apply(schedule("job"))

    paths = ("/api/v1/status", "/api/v1/cluster", "/api/v1/audit", "/metrics", "/")
    assert SECRET not in "".join(node.http.get(path).text for path in paths) + node.log


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("sslmode=disable", "no encryption"),
        ("sslmode=require&sslrootcert={stranger}", "certificate verify failed"),
        ("sslmode=verify-ca&sslrootcert={stranger}", "certificate verify failed"),
        ("sslmode=verify-full", "certificate verify failed"),
        ("!sslmode=verify-full&sslrootcert={ca}", "hostname mismatch"),
        ("sslmode=verify-ca", "needs sslrootcert"),
        ("sslmode=verify", "verify-full"),
    ],
)
def test_tls_refuses(secure, options, cause, tmp_path):
    assert cause in refusal(url_with(secure, options, tmp_path), tmp_path)


def test_a_server_without_tls_serves_only_the_modes_that_allow_it(start_node, database, tmp_path):
    assert "does not support TLS" in refusal(f"{database}?sslmode=require", tmp_path)
    start_node(store=f"{database}?sslmode=disable")


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("postgres://postgres:{wrong}@{address}/postgres", "password authentication failed"),
        ("postgres://{address}/postgres?user=postgres&password={wrong}", "password authentication failed"),
        ("postgres://postgres:{right}@{address}/absent", 'database "absent" does not exist'),
        ("postgres://postgres:{right}@127.0.0.1:{closed}/postgres", "refused"),
        ("postgres://postgres:{right}@127.0.0.1:port/postgres", "port"),
        ("postgres://postgres:{right}@{address}/postgres?colour=red", "colour"),
        ("postgres:/postgres:{wrong}@{address}/postgres", "postgres://"),
        ("mysql://postgres:{wrong}@{address}/postgres", "postgres://"),
    ],
)
def test_a_wrong_url_fails_with_its_cause_and_without_the_password(secure, url, cause, tmp_path):
    store = url.format(right=quote(PASSWORD, safe=""), wrong=WRONG, address=secure.address, closed=reserve_port())
    assert cause in refusal(store, tmp_path)


def test_a_database_that_cannot_hold_every_character_is_refused(secure, tmp_path):
    sql(secure.url(), "create database narrow encoding 'LATIN1' locale 'C' template template0")
    assert "UTF8" in refusal(secure.url("narrow"), tmp_path)


def test_nodes_that_start_together_migrate_once_and_a_newer_schema_is_refused(cluster, database, tmp_path):
    [(versions, newest)] = sql(database, "select count(*), max(version) from downbeat_schema")
    assert versions == newest
    assert sql(database, "select count(distinct number) from nodes") == [(len(cluster),)]

    sql(database, "insert into downbeat_schema values (%s, 0)", newest + 1)
    assert "newer release" in refusal(database, tmp_path)


def test_a_running_node_notices_a_newer_schema_and_writes_nothing_more(start_node, database, receiver):
    node = start_node(store=database)
    node.apply(schedule("tick", url=receiver.url))
    receiver.wait_for(1)

    # What every migration does, in this order.
    with connect(database) as newer, newer.transaction():
        newer.execute("lock table downbeat_schema, nodes")
        newer.execute("delete from nodes")
        newer.execute("insert into downbeat_schema select max(version) + 1, 0 from downbeat_schema")
        runs = newer.execute("select * from runs order by id").fetchall()

    eventually(lambda: not node.is_ready() and "newer release" in node.log, "the node to stand down")
    assert node.http.post("/api/v1/apply", json=schedule("late")).status_code == 503
    consistently(lambda: sql(database, "select * from runs order by id") == runs and not sql(database, "table nodes"))


def test_migrate_keeps_cursors_waiting_events_duplicate_keys_and_history(node, start_cluster, database, receiver):
    node.apply(schedule("tick", url=f"{receiver.url}/tick", catchup="all"), join(f"{receiver.url}/join"))
    began, orders = time.time(), 20
    node.send(*(half("paid", order) for order in range(orders)), half("shipped", 0))
    before = node.wait_for_runs("tick") + node.wait_for_runs("test.join")
    migrate = ("migrate", "--from", node.store, "--to", database)
    assert "in use" in downbeat(*migrate, expect=1).stderr
    node.terminate()

    downbeat(*migrate)
    assert "not empty" in downbeat(*migrate, expect=1).stderr
    cluster = start_cluster(database)
    cluster[1].send(half("paid", 0), *(half("shipped", order) for order in range(orders)))

    ended = time.time()
    once_settled(lambda: check_joins(receiver, orders))
    once_settled(lambda: check_slots("tick", began, ended, receiver.requests("/tick"), cluster[2].runs(), ()))
    after = cluster[0].runs()
    assert all(run in after for run in before)
    assert len(cluster[0].runs("test.join")) == orders

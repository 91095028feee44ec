"""`backup` under load, restoring it, and `migrate`."""

import sqlite3
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from harness import Reply, cloud_event, consistently, document, downbeat, eventually, schedule, sql
from harness.flows import on_all

YEARLY = "0 0 0 1 1 *"


def test_a_backup_under_load_is_of_one_moment_and_restores_on_hold(start_node, store, receiver, tmp_path):
    node = start_node(store=store)
    listeners = [document(name, {"on": {"one": {"with": {"type": "tick"}}}}) for name in ("a", "b")]
    node.apply(schedule("clock", "* * * * * *", receiver.on("/clock", Reply()), catchup="all"), *listeners)
    acknowledged, stop = [], threading.Event()

    def load():
        while not stop.wait(0.01):
            batch = [cloud_event("tick") for _ in range(5)]
            node.send(*batch)
            acknowledged.extend(batch)

    with ThreadPoolExecutor() as pool:
        sender = pool.submit(load)
        try:
            receiver.wait_for(1)
            eventually(lambda: len(acknowledged) >= 50, "some load")
            before = list(acknowledged)
            downbeat("backup", tmp_path / "backup.db", "--store", store)
        finally:
            stop.set()
        sender.result()
    assert "already exists" in downbeat("backup", tmp_path / "backup.db", "--store", store, expect=1).stderr
    node.terminate()
    sent = len(receiver.requests())

    restored = start_node("--paused", store=tmp_path / "backup.db")
    consistently(lambda: len(receiver.requests()) == sent, "the hold", seconds=1.5)
    assert "on hold" in restored.cli("status").stdout
    restored.cli("release")

    def settled():
        runs = Counter((run["schedule"], run["state"]) for run in restored.runs() if run["schedule"] != "clock")
        assert runs.keys() == {("test.a", "succeeded"), ("test.b", "succeeded")}
        # A batch reaches both schedules in one transaction, so a torn copy would leave the counts apart.
        assert runs["test.a", "succeeded"] == runs["test.b", "succeeded"] >= len(before)
        return runs["test.a", "succeeded"] % 5 == 0

    eventually(settled, "the restored runs")
    receiver.wait_for(sent + 2)
    slots = sorted(run["scheduledAt"] for run in restored.runs("clock"))
    assert len(slots) == len(set(slots))


def test_backup_finds_the_store_as_serve_does(node, tmp_path):
    node.cli("backup", "default.db")
    (tmp_path / "downbeat.toml").write_text(f'store = "{node.store}"')
    downbeat("backup", "configured.db", "--config", "downbeat.toml", cwd=tmp_path)
    assert (node.home / "default.db").stat().st_size == (tmp_path / "configured.db").stat().st_size
    assert "there is no store at" in downbeat("backup", "none.db", cwd=tmp_path, expect=1).stderr


def test_migrate_moves_a_stopped_store_to_postgres(start_node, node, database):
    node.apply(document("d", None), schedule("s", YEARLY) | {"paused": True})
    node.cli("schedule", "run", "test.d", "--wait")
    schedules, runs = node.items("/api/v1/schedules"), node.runs()
    migrate = ["migrate", "--from", node.store, "--to", database]

    assert "in use" in downbeat(*migrate, expect=1).stderr
    node.terminate()
    downbeat(*migrate)
    assert "not empty" in downbeat(*migrate, expect=1).stderr

    moved = start_node(store=database)
    assert (moved.items("/api/v1/schedules"), moved.runs()) == (schedules, runs)


def test_backup_and_migrate_take_the_stores_schema(start_node, node, database, tmp_path):
    node.apply(schedule("s", YEARLY))
    node.terminate()
    downbeat("migrate", "--from", node.store, "--to", database, "--store-schema", "Team A")
    assert sql(database, 'select name from "Team A".names') == [("s",)]
    (tmp_path / "downbeat.toml").write_text(f'store = "{database}"\nstore-schema = "Team A"')

    downbeat("backup", "flag.db", "--store", database, "--store-schema", "Team A", cwd=tmp_path)
    downbeat("backup", "variable.db", "--store", database, env={"DOWNBEAT_STORE_SCHEMA": "Team A"}, cwd=tmp_path)
    downbeat("backup", "file.db", "--config", "downbeat.toml", cwd=tmp_path)
    downbeat("migrate", "--from", database, "--to", "moved.db", "--store-schema", "Team A", cwd=tmp_path)

    for name in ("flag", "variable", "file", "moved"):
        with closing(sqlite3.connect(tmp_path / f"{name}.db")) as copy:
            assert copy.execute("select name from names").fetchall() == [("s",)]
    assert "--store-schema" in downbeat("backup", tmp_path / "none.db", "--store", database, expect=1).stderr
    assert not sql(database, "select 1 from pg_namespace where nspname = 'downbeat'")


def test_a_schema_is_refused_with_a_file(node, tmp_path):
    node.terminate()
    for command in (
        ("serve", "--listen", "127.0.0.1:0", "--store", node.store),
        ("backup", "copy.db", "--store", node.store),
        ("migrate", "--from", node.store, "--to", "copy.db"),
    ):
        refused = downbeat(*command, "--store-schema", "other", cwd=tmp_path, expect=1)
        assert "--store-schema is for PostgreSQL" in refused.stderr


def test_large_rows_are_copied_a_few_at_a_time(node, database, tmp_path):
    node.apply(document("join", on_all("first", "second")))
    for _ in range(20):
        node.send(cloud_event("first", "x" * 1_000_000))
    node.terminate()

    downbeat("migrate", "--from", node.store, "--to", database)
    downbeat("backup", tmp_path / "back.db", "--store", database)

    # The rows of one statement share a command id.
    assert sorted(sql(database, "select count(*) from waiting group by cmin::text")) == [(2,), (9,), (9,)]
    with closing(sqlite3.connect(tmp_path / "back.db")) as back:
        assert back.execute("select count(*) from waiting where length(event) > 1000000").fetchone() == (20,)

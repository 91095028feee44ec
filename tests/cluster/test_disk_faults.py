"""An SQLite store on a disk that is full, or that has damaged it."""

import contextlib
import itertools
import resource
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from cluster.load import check_joins, half, join, once_settled
from cluster.nodes import publish
from cluster.slots import check_slots
from harness import cloud_event, document, eventually, schedule
from harness.flows import on_all

PAGE = 4096


def limit_file_size(node, size):
    resource.prlimit(node.child.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


def test_the_log_starts_over_although_reads_always_overlap(node):
    node.apply(*(document(f"join-{number}", on_all("first", "second")) for number in range(8)))
    log, stop = Path(f"{node.store}-wal"), threading.Event()

    def read_in_relay():
        readers = [sqlite3.connect(node.store, isolation_level=None) for _ in range(2)]
        for taking, leaving in itertools.cycle([readers, readers[::-1]]):
            taking.execute("BEGIN").execute("SELECT count(*) FROM settings").fetchall()
            leaving.rollback()
            if stop.wait(0.02):
                break
        for reader in readers:
            reader.close()

    def write_until(condition):
        for _ in range(200):
            node.send(cloud_event("first", "x" * 500_000))
            if condition(log.stat().st_size >> 20):
                return
            time.sleep(0.03)
        pytest.fail(f"the log has {log.stat().st_size >> 20} MiB")

    with ThreadPoolExecutor() as pool:
        reading = pool.submit(read_in_relay)
        try:
            write_until(lambda megabytes: megabytes > 100)
            write_until(lambda megabytes: megabytes <= 64)
        finally:
            stop.set()
        reading.result()


def test_a_full_disk_acknowledges_nothing_that_it_did_not_store(node, receiver):
    node.apply(schedule("tick", url=f"{receiver.url}/tick", catchup="all"), join(f"{receiver.url}/join"))
    began, orders = time.time(), 0
    limit_file_size(node, Path(f"{node.store}-wal").stat().st_size + 1_000_000)
    while (reply := publish(node, half("paid", orders, padding="x" * 50_000))).status_code == 202:
        orders += 1
        assert orders < 1000, "the limit had no effect"

    assert reply.status_code == 503
    assert "space" in reply.json()["detail"]
    eventually(lambda: "space" in node.log, "the cause in the log")
    assert node.http.post("/api/v1/apply", json=schedule("refused") | {"description": "x" * 60_000}).status_code == 503
    assert node.schedule("tick")

    limit_file_size(node, resource.RLIM_INFINITY)
    freed = time.time()
    eventually(lambda: any(start.slot > freed for start in receiver.requests("/tick")), "firing to resume unaided")
    node.kill()
    node.start()
    node.send(*(half("shipped", order) for order in range(orders + 1)))
    once_settled(lambda: check_joins(receiver, orders))
    once_settled(lambda: check_slots("tick", began, freed, receiver.requests("/tick"), node.runs(), ()))
    assert node.http.get("/api/v1/schedules/refused").status_code == 404


def damage(path, part):
    with contextlib.closing(sqlite3.connect(path)) as connection:
        connection.execute("pragma wal_checkpoint(truncate)")
        roots = [
            page for (page,) in connection.execute("select rootpage from sqlite_schema where tbl_name = ?", [part])
        ]
    with Path(path).open("r+b") as file:
        if part == "second half":
            file.truncate(Path(path).stat().st_size // 2)
        for page in [1] if part == "header" else roots:
            file.seek((page - 1) * PAGE)
            file.write(b"\xff" * PAGE)


@pytest.mark.parametrize("part", ["header", "second half", "schedules", "runs", "waiting", "journal"])
def test_a_damaged_file_is_named_as_such_and_acknowledges_nothing(node, receiver, part):
    node.apply(join(f"{receiver.url}/join"))
    node.send(half("paid", 0))
    node.terminate()
    damage(node.store, part)

    node.start(wait=False)
    eventually(lambda: "damaged" in node.log and "backup" in node.log, "the cause and the cure in the log")
    eventually(lambda: not node.running or node.log.count("listening on") == 2, "it to stop or to listen")

    if node.running:
        reply = publish(node, half("shipped", 0))
        assert reply.is_server_error and "damaged" in reply.json()["detail"]
        assert not node.is_ready()
    else:
        assert node.child.returncode == 1
    assert not receiver.requests()

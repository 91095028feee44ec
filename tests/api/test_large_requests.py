"""Large requests take turns within a bound on memory, slow ones time out, and neither holds up a small one."""

import json
import re
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest

from harness import cloud_event, eventually, schedule

KIB, MIB = 1 << 10, 1 << 20
YEARLY = "0 0 0 1 1 *"
ROUTES = [
    "POST /api/v1/events",
    "POST /api/v1/apply",
    "POST /api/v1/schedules/a/pause",
    "POST /api/v1/hold",
    "POST /api/v1/set-aside/1/replay",
    "POST /api/token",
    "POST /api/scheduler/schedules",
    "PUT /api/scheduler/bulk/pause",
    "PUT /api/scheduler/schedules/a/tags",
    "POST /editor",
    "POST /schedules/a/pause",
    "POST /login",
]


@pytest.fixture
def begin():
    """Sends a request's head and the start of its body. Without a length, the body is chunked."""
    with ExitStack() as connections:

        def begin(node, route, length, start=b""):
            host, port = node.address.split(":")
            client = connections.enter_context(socket.create_connection((host, int(port)), timeout=60))
            framing = "Transfer-Encoding: chunked" if length is None else f"Content-Length: {length}"
            head = (
                f"{route} HTTP/1.1\r\nHost: {node.address}\r\nAuthorization: Bearer {node.token}\r\n{framing}\r\n\r\n"
            )
            client.sendall(head.encode() + start)
            return client

        yield begin


@contextmanager
def feeding(client, part):
    stop = threading.Event()

    def feed():
        with suppress(OSError):
            while not stop.wait(0.05):
                client.sendall(part)

    thread = threading.Thread(target=feed)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def until_closed(client):
    return b"".join(iter(lambda: client.recv(MIB), b""))


def peak_memory(node):
    return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{node.child.pid}/status").read_text())[1]) * KIB


def with_input(name, value):
    return schedule(name, YEARLY) | {"startWorkflowRequest": {"name": name, "input": {"a": value}}}


def test_a_stalled_upload_times_out_on_every_route(start_node, begin):
    node = start_node("--body-timeout", "1s", token="a-token-that-is-long-enough")
    clients = {(route, "sized"): begin(node, route, 100, b"{") for route in ROUTES}
    clients |= {(route, "chunked"): begin(node, route, None, b"1\r\n{\r\n") for route in ROUTES}
    for case, client in clients.items():
        reply = until_closed(client)
        assert reply.startswith(b"HTTP/1.1 408"), case
        assert b"--body-timeout" in reply, case


@pytest.mark.parametrize("part", [1, 64 * KIB], ids=["within a step", "in all"])
def test_a_trickling_upload_times_out(start_node, begin, part):
    client = begin(start_node("--body-timeout", "200ms"), "POST /api/v1/apply", 64 * MIB)
    with feeding(client, b" " * part):
        assert client.recv(1000).startswith(b"HTTP/1.1 408")


def test_stalled_uploads_give_up_their_memory_and_stop_no_other_request(start_node, begin):
    node = start_node("--body-timeout", "1h")
    before = peak_memory(node)
    for _ in range(24):
        begin(node, "POST /api/v1/events", 16 * MIB, b" " * 15 * MIB)
    assert peak_memory(node) - before < 200 * MIB
    for route, length, count in (("events", MIB, 64), ("apply", MIB, 32), ("apply", 64 * MIB, 1)):
        for _ in range(count):
            begin(node, f"POST /api/v1/{route}", length, b" " * 100 * KIB)
    for size in (1, 500 * KIB, 2 * MIB):
        assert node.apply(with_input(f"s{size}", "x" * size))["changes"][0]["change"] == "created"
        assert node.send(*[cloud_event("a", "x" * (size // 4)) for _ in range(4)]) == {"accepted": 4}


def test_a_large_apply_that_finds_no_room_is_refused_and_the_command_sends_it_again(start_node, begin):
    node = start_node("--body-timeout", "2s")
    large = json.dumps(with_input("large", "x" * 2 * MIB))
    node.write("large.json", large)
    # The start is more than sockets buffer, so the node has begun to read it.
    upload = begin(node, "POST /api/v1/apply", 64 * MIB, b" " * 16 * MIB)
    with ThreadPoolExecutor() as pool:
        with feeding(upload, b" " * 64 * KIB):
            command = pool.submit(node.cli, "apply", "large.json")
            for _ in range(2):
                refusal = node.http.post("/api/v1/apply", content=large)
                assert (refusal.status_code, refusal.headers["Retry-After"]) == (429, "1")
            node.apply(with_input("small", "x"), with_input("medium", "x" * 500 * KIB))
            node.send(*[cloud_event("a", "x" * 500 * KIB) for _ in range(4)])
            node.post("/api/v1/schedules/small/pause")
            node.call("DELETE", "/api/v1/schedules/medium")
            assert not command.done()
        upload.close()
        assert "1 created" in command.result().stdout


def test_six_large_applies_all_succeed_in_the_memory_of_a_few(start_node):
    """Each takes over 150 MB once parsed."""
    node = start_node()
    before = peak_memory(node)
    for number in range(6):
        node.write(f"{number}.json", json.dumps(with_input(f"s{number}", [0] * 1_500_000)))
    with ThreadPoolExecutor(6) as pool:
        for done in pool.map(lambda number: node.cli("apply", "--dry-run", f"{number}.json"), range(6)):
            assert "1 created" in done.stdout
    assert peak_memory(node) - before < 400 * MIB


def test_long_replies_come_whole_and_unread_ones_are_cut_off(start_node, store, begin):
    node = start_node("--body-timeout", "3s", store=store)
    names = [f"s{number:04}" for number in range(2100)]
    applied = node.apply(*[with_input(name, "x" * 6 * KIB) for name in names])
    assert [change["name"] for change in applied["changes"]] == names
    unread = [begin(node, "GET /api/scheduler/schedules", 0) for _ in range(4)]
    assert all(client.recv(1000).startswith(b"HTTP/1.1 200") for client in unread)
    assert node.get("/api/scheduler/schedules/search", size=2)["totalHits"] == len(names)

    def listed():
        return [found["name"] for found in node.get("/api/scheduler/schedules")]

    # It waits for the place of a list that was cut off.
    assert eventually(listed, "the whole list") == names

"""Calls on kept-alive connections that the server closes."""

import socket
import socketserver
import struct
import threading
from http.client import parse_headers

import pytest

from harness import Reply, document
from harness.flows import call, ended, run_now

METHODS = ("get", "post", "put", "patch", "delete")


class OneRequestEach(socketserver.StreamRequestHandler):
    """Answers one request and keeps the connection open, then closes it just as the next request arrives."""

    def handle(self):
        self.rfile.readline()
        headers = parse_headers(self.rfile)
        body = self.rfile.read(int(headers.get("Content-Length", 0)))
        self.server.served.append((headers["Idempotency-Key"], body))
        self.server.gate.wait()
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")
        if not self.connection.recv(1 << 16):
            return
        self.server.closed.append(self.client_address)
        if self.server.manner == "408":
            self.wfile.write(b"HTTP/1.1 408 Request Timeout\r\nConnection: close\r\nContent-Length: 0\r\n\r\n")
        elif self.server.manner == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.connection.close()


@pytest.fixture(params=["close", "reset", "408"])
def server(request):
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), OneRequestEach) as server:
        server.daemon_threads, server.manner, server.served, server.closed = True, request.param, [], []
        server.url, server.gate = f"http://127.0.0.1:{server.server_address[1]}", threading.Barrier(1)
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_connection_that_closes_as_it_is_reused_fails_no_call(node, server):
    tasks = [{f"{method}{turn}": call(server.url, method, method=method)} for method in METHODS for turn in range(2)]
    node.apply(document("chatty", None, do=tasks))

    run = ended(node, run_now(node, "test.chatty"))

    assert (run["state"], run["reason"]) == ("succeeded", None)
    assert [body.decode() for _, body in server.served] == [f'"{method}"' for method in METHODS for _ in range(2)]
    assert len({key for key, _ in server.served}) == len(tasks)
    assert server.closed


def test_a_pool_full_of_closing_connections_fails_no_call(node, server):
    server.gate = threading.Barrier(4)
    node.apply(
        document("wide", None, do=[{"all": {"fork": {"branches": [{f"b{n}": call(server.url)} for n in range(4)]}}}]),
        document("single", None, do=[{"ask": call(server.url)}]),
    )
    assert ended(node, run_now(node, "test.wide"))["state"] == "succeeded"
    server.gate = threading.Barrier(1)

    assert ended(node, run_now(node, "test.single"))["state"] == "succeeded"
    assert (len(server.served), len(server.closed)) == (5, 1)


def test_a_server_that_always_hangs_up_gets_a_call_once_or_twice_if_a_connection_was_open(node, receiver):
    broken = {"broken": call(receiver.on("/broken", Reply(hang_up=True)))}
    node.apply(document("new", None, do=[broken]), document("reused", None, do=[{"well": call(receiver.url)}, broken]))

    for name, requests in (("new", 1), ("reused", 2)):
        run = ended(node, run_now(node, f"test.{name}"))
        assert run["state"] == "failed" and "the connection failed" in run["reason"]
        keys = [request.headers["idempotency-key"] for request in receiver.requests("/broken")]
        assert sum(key.startswith(run["id"]) for key in keys) == requests

"""An HTTP server that records every request and replies as a test tells it to."""

import contextlib
import itertools
import json
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self
from urllib.parse import parse_qsl, unquote, urlsplit

from harness.waiting import eventually


@dataclass(frozen=True)
class Request:
    at: float
    method: str
    path: str
    query: dict[str, str]
    headers: dict[str, str]  # names in lower case
    body: bytes

    @property
    def json(self) -> Any:
        return json.loads(self.body)

    @property
    def run_id(self) -> str:
        return self.headers["ce-id"]

    @property
    def schedule(self) -> str:
        return unquote(self.headers.get("ce-subject", ""))

    @property
    def slot(self) -> float:
        return datetime.fromisoformat(self.headers["ce-time"]).timestamp()


@dataclass(frozen=True)
class Reply:
    """`body` is sent as JSON unless it is bytes."""

    status: int = 200
    body: object = b""
    headers: Mapping[str, str] = field(default_factory=dict)
    delay: float = 0
    until: threading.Event | None = None  # holds the reply back until this is set
    hang_up: bool = False  # closes the connection in place of replying


Responder = Callable[[Request], Reply]


class Receiver:
    """Replies 200 with no body, except where `on` says otherwise."""

    def __init__(self, port: int = 0) -> None:
        self._requests: list[Request] = []
        self._routes: list[tuple[str, Responder]] = [("", lambda _: Reply())]
        self._server = _Server(("127.0.0.1", port), _Handler)
        self._server.respond = self._respond
        self.port = self._server.server_port
        self.address = f"127.0.0.1:{self.port}"
        self.url = f"http://{self.address}"

    def on(self, prefix: str, *replies: Reply | Responder) -> str:
        """Paths under `prefix` get these replies in turn, then the last for ever. The newest rule wins.

        Returns the URL of `prefix`.
        """
        turns = itertools.chain(replies, itertools.repeat(replies[-1]))

        def respond(request: Request) -> Reply:
            reply = next(turns)
            return reply if isinstance(reply, Reply) else reply(request)

        self._routes.insert(0, (prefix, respond))
        return self.url + prefix

    def requests(self, prefix: str = "") -> list[Request]:
        return [request for request in self._requests if request.path.startswith(prefix)]

    def wait_for(self, count: int = 1, prefix: str = "", timeout: float = 60) -> list[Request]:
        def enough() -> list[Request]:
            requests = self.requests(prefix)
            assert len(requests) >= count, f"{len(requests)} of them"
            return requests

        return eventually(enough, f"{count} request(s) to {prefix or 'the receiver'}", timeout, pause=0.02)

    def check_slots(self, schedule: str, period: float = 1) -> list[float]:
        """Asserts that from its first slot to its last none is missing, early, or has two run ids. Returns them."""
        run_ids = defaultdict(set)
        for start in self.requests():
            if start.schedule == schedule:
                assert start.at >= start.slot, f"{schedule} started {start.slot - start.at:.3f} s early"
                run_ids[start.slot].add(start.run_id)
        assert run_ids, f"{schedule} never started"
        doubled = {slot: ids for slot, ids in run_ids.items() if len(ids) > 1}
        assert not doubled, f"{schedule} has slots with several runs: {doubled}"
        slots = sorted(run_ids)
        gaps = [(before, after) for before, after in itertools.pairwise(slots) if abs(after - before - period) > 0.001]
        assert not gaps, f"{schedule} has slots that are not {period} s apart: {gaps}"
        return slots

    def _respond(self, request: Request) -> Reply:
        self._requests.append(request)
        return next(respond for prefix, respond in self._routes if request.path.startswith(prefix))(request)

    def __enter__(self) -> Self:
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._server.closed = True
        self._server.shutdown()
        self._server.server_close()


class _Server(ThreadingHTTPServer):
    request_queue_size = 4096
    closed = False
    respond: Responder


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: _Server

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):  # tests kill senders on purpose
            super().handle()

    def serve(self) -> None:
        at, url, length = time.time(), urlsplit(self.path), int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(length)
        if len(body) < length or self.server.closed:
            raise ConnectionAbortedError
        headers = {name.lower(): value for name, value in self.headers.items()}
        query = dict(parse_qsl(url.query, keep_blank_values=True))
        self.send(self.server.respond(Request(at, self.command, url.path, query, headers, body)))

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = do_OPTIONS = serve

    def send(self, reply: Reply) -> None:
        time.sleep(reply.delay)
        if reply.until:
            reply.until.wait()
        if reply.hang_up:
            raise ConnectionAbortedError
        body, headers = reply.body, {name.lower(): value for name, value in reply.headers.items()}
        if not isinstance(body, bytes):
            body = json.dumps(body).encode()
            headers.setdefault("content-type", "application/json")
        self.send_response_only(reply.status)
        for name, value in {"content-length": str(len(body)), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_: Any, **__: Any) -> None:
        pass

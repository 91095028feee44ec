"""A TCP proxy that fails the way networks do."""

import contextlib
import socket
import threading
from typing import Self

from harness.postgres import with_address


class Proxy:
    """Forwards `address` to a loopback port, until told to misbehave."""

    def __init__(self, upstream_port: int) -> None:
        self._upstream = ("127.0.0.1", upstream_port)
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        self.port = self._listener.getsockname()[1]
        self.address = f"127.0.0.1:{self.port}"
        self.replies_lost = 0
        self.rewrites: dict[bytes, bytes] = {}  # made in replies, which must be short enough to come in one piece
        self._lock = threading.Lock()
        self._sockets: set[socket.socket] = set()
        self._flowing = threading.Event()
        self.heal()

    def url(self, upstream_url: str) -> str:
        """The same URL, through this proxy."""
        return with_address(upstream_url, self.address)

    def cut(self) -> None:
        """Closes every connection, and each new one until `heal`."""
        with self._lock:
            self._is_cut = True
            _shut(*self._sockets)

    def black_hole(self) -> None:
        """Keeps connections open but passes nothing, not even a close, until `heal`."""
        self._flowing.clear()

    def lose_replies(self, count: int = 1, to: bytes = b"") -> None:
        """The next `count` requests that contain `to` reach the server, but the client gets a close for an answer."""
        with self._lock:
            self._to_lose, self._marker = count, to

    def heal(self) -> None:
        self._is_cut = False
        self.lose_replies(0)
        self._flowing.set()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._connect, args=(self._listener.accept()[0],), daemon=True).start()

    def _connect(self, client: socket.socket) -> None:
        with contextlib.suppress(OSError), client, socket.create_connection(self._upstream) as server:
            with self._lock:
                if self._is_cut:
                    return
                self._sockets |= {client, server}
            doomed = threading.Event()
            replies = threading.Thread(target=self._pump, args=(server, client, doomed, True), daemon=True)
            replies.start()
            self._pump(client, server, doomed, False)
            replies.join()
            with self._lock:
                self._sockets -= {client, server}

    def _pump(self, source: socket.socket, sink: socket.socket, doomed: threading.Event, is_reply: bool) -> None:
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(65536):
                self._flowing.wait()
                with self._lock:
                    if is_reply and doomed.is_set():
                        self.replies_lost += 1
                        break
                    if not is_reply and self._to_lose and self._marker in data and not doomed.is_set():
                        self._to_lose -= 1
                        doomed.set()
                for old, new in self.rewrites.items() if is_reply else ():
                    data = data.replace(old, new)
                sink.sendall(data)
        self._flowing.wait()
        _shut(source, sink)

    def __enter__(self) -> Self:
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.cut()
        self._flowing.set()
        _shut(self._listener)
        self._listener.close()


def _shut(*sockets: socket.socket) -> None:
    for each in sockets:
        with contextlib.suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)

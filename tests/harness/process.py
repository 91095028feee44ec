"""A child process with a folder, a port and a log: what every server in the harness has in common."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import ClassVar, Self

import httpx
import psutil

from harness.waiting import eventually

PROJECT = Path(__file__).resolve().parents[2]
_reservations: list[socket.socket] = []


def reserve_port() -> int:
    """A loopback port that stays ours, even while its server restarts, and refuses connections until one listens.

    Linux lets a server with SO_REUSEADDR bind beside our idle socket, but hands the port to nobody else.
    """
    holder = socket.socket()
    holder.bind(("127.0.0.1", 0))
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    _reservations.append(holder)
    return int(holder.getsockname()[1])


def run(*command: object, cwd: Path | None = None, user: str | None = None, stdin: str = "") -> str:
    """Runs a command to its end and returns its output; a failure shows all that it printed."""
    words = [str(word) for word in command]
    done = subprocess.run(words, cwd=cwd, user=user, input=stdin, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"{' '.join(words)} exited with {done.returncode}:\n{done.stdout}{done.stderr}")
    return done.stdout


def inherited_environment() -> dict[str, str]:
    """Ours, less any Downbeat setting that the developer has exported."""
    return {name: value for name, value in os.environ.items() if not name.startswith("DOWNBEAT_")}


def http_client(base_url: str) -> httpx.Client:
    """Ignores proxy variables, and drops idle connections well before a server would."""
    return httpx.Client(base_url=base_url, timeout=60, trust_env=False, limits=httpx.Limits(keepalive_expiry=1))


def answers(client: httpx.Client, url: str) -> bool:
    try:
        return client.get(url, timeout=5).status_code == 200
    except httpx.TransportError:
        return False


class Server:
    """Subclasses supply `command`, and override `prepare` and `is_ready` where they need to."""

    in_use: ClassVar[list["Server"]] = []
    stop_signal = signal.SIGTERM
    start_timeout = 120
    user: str | None = None

    def __init__(self) -> None:
        # Not pytest's tmp_path: servers that drop root could not reach it.
        self.home = Path(tempfile.mkdtemp(prefix=f"downbeat-test-{type(self).__name__.lower()}-"))
        self.home.chmod(0o755)
        if self.user:
            shutil.chown(self.home, self.user)
        self.port = reserve_port()
        self.address = f"127.0.0.1:{self.port}"
        self.log_file = self.home / "output.log"
        self.log_file.touch()
        self._child: subprocess.Popen[bytes] | None = None

    def command(self) -> Sequence[object]:
        raise NotImplementedError

    def environment(self) -> Mapping[str, str]:
        return {}

    def prepare(self) -> None:
        """Runs once, before the first start."""

    def is_ready(self) -> bool:
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def write(self, name: str, text: str) -> Path:
        """Puts a file in the server's folder, which is also its working directory."""
        path = self.home / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def start(self, wait: bool = True) -> Self:
        assert not self.running, f"{self} is already running"
        if self._child is None:
            self.prepare()
            Server.in_use.append(self)
        with self.log_file.open("ab") as log:
            self._child = subprocess.Popen(
                [str(word) for word in self.command()],
                cwd=self.home,
                env={**inherited_environment(), **self.environment()},
                user=self.user,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        return self.wait_ready() if wait else self

    def wait_ready(self) -> Self:
        with contextlib.suppress(AssertionError):
            eventually(lambda: not self.running or self.is_ready(), timeout=self.start_timeout, pause=0.05)
            if self.running:
                return self
        raise RuntimeError(f"{self} did not become ready (exit code {self.child.poll()}):\n{self.log_tail()}")

    @property
    def child(self) -> subprocess.Popen[bytes]:
        assert self._child, f"{self} was never started"
        return self._child

    @property
    def running(self) -> bool:
        return self._child is not None and self._child.poll() is None

    @property
    def log(self) -> str:
        """All that it has printed, over every restart."""
        return self.log_file.read_text(errors="replace")

    def log_tail(self, lines: int = 60) -> str:
        return "\n".join(self.log.splitlines()[-lines:])

    def freeze(self) -> None:
        self.child.send_signal(signal.SIGSTOP)

    def thaw(self) -> None:
        self.child.send_signal(signal.SIGCONT)

    def kill(self) -> None:
        """`kill -9`, for it and its children."""
        if self.running:
            with contextlib.suppress(psutil.NoSuchProcess):
                for descendant in psutil.Process(self.child.pid).children(recursive=True):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        descendant.kill()
            self.child.kill()
            self.child.wait()

    def terminate(self, timeout: float = 60) -> int:
        """Asks it to shut down, and returns its exit code."""
        self.child.send_signal(self.stop_signal)
        return self.child.wait(timeout)

    def restart(self) -> Self:
        """Starts it again with the same port and files, after a clean shutdown if it still runs."""
        self.terminate()
        return self.start()

    def close(self) -> None:
        self.kill()
        if self in Server.in_use:
            Server.in_use.remove(self)
        shutil.rmtree(self.home, ignore_errors=True)

    def __enter__(self) -> Self:
        try:
            return self.start()
        except BaseException:
            self.close()
            raise

    def __exit__(self, *_: object) -> None:
        self.close()

    def __str__(self) -> str:
        return f"{type(self).__name__} on {self.address}"

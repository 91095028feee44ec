"""A private PostgreSQL cluster, with fsync on."""

import contextlib
import itertools
import os
import shutil
import signal
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

import psutil
import psycopg

from harness.process import Server, run
from harness.tls import Certificates

# PostgreSQL and PgBouncer refuse to run as root.
UNPRIVILEGED = "postgres" if os.geteuid() == 0 else None


def connect(url: str) -> psycopg.Connection[tuple[Any, ...]]:
    """A session in which bare names also reach a store in the default schema. No node's session has that help."""
    connection = psycopg.connect(url, autocommit=True, prepare_threshold=None)
    connection.execute("select set_config('search_path', current_setting('search_path') || ', downbeat', false)")
    return connection


def sql(url: str, statement: str, *parameters: object) -> list[tuple[Any, ...]]:
    with connect(url) as connection:
        cursor = connection.execute(statement, parameters or None)
        return cursor.fetchall() if cursor.description else []


def with_address(url: str, address: str) -> str:
    """The same URL, through a proxy or pooler at `address`."""
    parts = urlsplit(url)
    credentials, at, _ = parts.netloc.rpartition("@")
    return parts._replace(netloc=credentials + at + address).geturl()


def as_role(url: str, role: str) -> str:
    """The same URL for another role, on a server that asks for no password."""
    parts = urlsplit(url)
    return parts._replace(netloc=f"{role}@{parts.netloc.rpartition('@')[2]}").geturl()


def with_search_path(url: str, path: str) -> str:
    return f"{url}?options={quote(f'-c search_path={path}', safe='')}"


def _program(name: str) -> Path:
    return max(Path("/usr/lib/postgresql").glob(f"*/bin/{name}"), key=lambda path: float(path.parts[-3]))


class Postgres(Server):
    """With `password` it demands SCRAM; with `tls` it refuses plain connections, and `certificates.ca` signed it."""

    user = UNPRIVILEGED
    stop_signal = signal.SIGINT  # SIGTERM would wait for every client to leave.

    def __init__(self, password: str = "", tls: bool = False, settings: Mapping[str, object] | None = None) -> None:
        super().__init__()
        self.password = password
        self.tls = tls
        self.settings = {"max_connections": 300, **(settings or {})}
        self._numbers = itertools.count(1)
        if tls:
            self.certificates = Certificates(self.home)
            if self.user:
                shutil.chown(self.certificates.key, self.user)
            self.settings |= {
                "ssl": "on",
                "ssl_cert_file": self.certificates.certificate,
                "ssl_key_file": self.certificates.key,
            }

    def prepare(self) -> None:
        initdb = [_program("initdb"), "-D", "data", "-U", "postgres", "-E", "UTF8", "--locale=C.UTF-8", "--no-sync"]
        if self.password:
            initdb.append(f"--pwfile={self.write('password', self.password)}")
        run(*initdb, cwd=self.home, user=self.user)
        kind, method = "hostssl" if self.tls else "host", "scram-sha-256" if self.password else "trust"
        self.write("data/pg_hba.conf", f"{kind} all all 127.0.0.1/32 {method}\n")

    def command(self) -> Sequence[object]:
        settings = [f"--{name}={value}" for name, value in self.settings.items()]
        return [_program("postgres"), "-D", "data", "-h", "127.0.0.1", "-p", self.port, "-k", "", *settings]

    def is_ready(self) -> bool:
        try:
            return bool(sql(self.url(), "select 1"))
        except psycopg.OperationalError:
            return False

    def url(self, database: str = "postgres") -> str:
        """Connects as the superuser."""
        password = f":{quote(self.password, safe='')}" if self.password else ""
        return f"postgres://postgres{password}@{self.address}/{database}"

    def create_database(self) -> str:
        """The URL of a new, empty database."""
        name = f"test_{next(self._numbers)}"
        sql(self.url(), f"create database {name}")
        return self.url(name)

    def drop_database(self, url: str) -> None:
        sql(self.url(), f"drop database {urlsplit(url).path[1:]} with (force)")

    def freeze(self) -> None:
        super().freeze()
        self._signal_backends(signal.SIGSTOP)

    def thaw(self) -> None:
        self._signal_backends(signal.SIGCONT)
        super().thaw()

    def _signal_backends(self, number: int) -> None:
        """Each connection has a process of its own."""
        for backend in psutil.Process(self.child.pid).children() if self.running else []:
            with contextlib.suppress(psutil.NoSuchProcess):
                backend.send_signal(number)

    def kill(self) -> None:
        """A crash: no checkpoint, and recovery at the next start. Unlike SIGKILL it frees the shared memory."""
        if self.running:
            self.child.send_signal(signal.SIGQUIT)
            self.thaw()
            self.child.wait()

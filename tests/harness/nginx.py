"""nginx: with a configuration under test, or as a receiver too fast to be a benchmark's limit."""

from collections.abc import Iterator, Sequence

from harness.process import Server
from harness.waiting import eventually


class Nginx(Server):
    """Subclasses or callers set `site`, the inside of the `http` block, before it starts."""

    site = ""

    @property
    def url(self) -> str:
        return f"http://{self.address}"

    def prepare(self) -> None:
        temporary = (f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "scgi", "uwsgi"))
        self.write(
            "nginx.conf",
            f"""daemon off;
            pid nginx.pid;
            worker_rlimit_nofile 16384;
            events {{ worker_connections 16000; }}
            http {{ access_log off; {" ".join(temporary)} {self.site} }}""",
        )

    def command(self) -> Sequence[object]:
        return ["nginx", "-p", self.home, "-c", "nginx.conf", "-e", "stderr"]

    def kill(self) -> None:
        # A killed worker would be replaced before its master died.
        if self.running:
            self.terminate()


class Sink(Nginx):
    """Answers 204 to everything, and logs when each request came, its path, and the nginx `variables` asked for."""

    def __init__(self, *variables: str) -> None:
        super().__init__()
        self._arrivals = self.write("arrivals", "")
        self._counted: dict[str, tuple[int, int]] = {}
        self.site = f"""
            log_format arrival '{" ".join(["$msec", "$request_uri", *variables])}';
            server {{
                listen {self.address} backlog=4096;
                access_log arrivals arrival buffer=256k flush=100ms;
                keepalive_requests 1000000000;
                client_max_body_size 0;
                return 204;
            }}"""

    def count(self, prefix: str = "/") -> int:
        """Reads only what is new, so that polling takes next to nothing from a benchmark."""
        position, count = self._counted.get(prefix, (0, 0))
        with self._arrivals.open("rb") as log:
            log.seek(position)
            lines, newline, _ = log.read().rpartition(b"\n")
        count += lines.count(f" {prefix}".encode())
        self._counted[prefix] = (position + len(lines + newline), count)
        return count

    def wait_for(self, count: int, prefix: str = "/", timeout: float = 60) -> None:
        eventually(lambda: self.count(prefix) >= count, f"{count} requests to {prefix}", timeout, pause=0.2)

    def arrivals(self, prefix: str = "/") -> Iterator[list[str]]:
        """A row per request: time in seconds, path, then the variables."""
        with self._arrivals.open() as log:
            yield from (line.split() for line in log if f" {prefix}" in line and line.endswith("\n"))

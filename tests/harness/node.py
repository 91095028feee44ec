"""The real Downbeat binary: `downbeat serve` as a server, and its other commands."""

import json
import os
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from harness.definitions import Json
from harness.process import Server, answers, http_client, inherited_environment
from harness.scheduler import Scheduler
from harness.waiting import eventually


def binary() -> Path:
    return Path(os.environ["DOWNBEAT_BINARY"])


def downbeat(
    *arguments: object,
    expect: int | None = 0,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    stdin: str = "",
    program: Path | None = None,
) -> subprocess.CompletedProcess[str]:
    """Runs one command to its end, and checks its exit code unless `expect` is `None`."""
    done = subprocess.run(
        [program or binary(), *map(str, arguments)],
        env={**inherited_environment(), **(env or {})},
        cwd=cwd,
        input=stdin,
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )
    assert expect in (None, done.returncode), f"{done.args} exited with {done.returncode}:\n{done.stdout}{done.stderr}"
    return done


class Node(Server):
    """`downbeat serve ARGUMENTS` in a folder of its own, where the default store and `files` are.

    `program`, `arguments` and `env` may be changed between starts. `token` becomes the admin token, and the helpers
    send it. `clock_offset` shifts its wall clock by that many seconds; give 0 to be able to `set_clock` later.
    """

    def __init__(
        self,
        *arguments: object,
        store: str | Path | None = None,
        env: Mapping[str, str] | None = None,
        files: Mapping[str, str] | None = None,
        token: str = "",
        clock_offset: float | None = None,
        program: Path | None = None,
    ) -> None:
        super().__init__()
        self.url = f"http://{self.address}"
        self.store = str(store or self.home / "downbeat.db")
        self.program = program or binary()
        self.arguments = list(arguments)
        self.env = dict(env or {})
        self.token = token
        self.http = http_client(self.url)
        self.scheduler = Scheduler(self.http, "/api/scheduler")
        if token:
            self.env["DOWNBEAT_ADMIN_TOKEN"] = token
            self.http.headers["Authorization"] = f"Bearer {token}"
        for name, text in (files or {}).items():
            self.write(name, text)
        if clock_offset is not None:
            self.env |= {
                "LD_PRELOAD": str(next(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"))),
                "FAKETIME_TIMESTAMP_FILE": str(self.home / "clock"),
                "FAKETIME_CACHE_DURATION": "1",
                "FAKETIME_DONT_FAKE_MONOTONIC": "1",
                "FAKETIME_FORCE_MONOTONIC_FIX": "0",
            }
            self.set_clock(clock_offset)

    def command(self) -> Sequence[object]:
        return [self.program, "serve", "--listen", self.address, "--store", self.store, *self.arguments]

    def environment(self) -> Mapping[str, str]:
        return self.env

    def is_ready(self) -> bool:
        return answers(self.http, "/ready")

    def close(self) -> None:
        self.http.close()
        super().close()

    def set_clock(self, offset: float) -> None:
        """Steps the wall clock to `offset` seconds from real time, within two seconds. The monotonic one runs on."""
        assert "LD_PRELOAD" in self.env, "create the node with clock_offset=0"
        self.write("clock.new", f"{offset:+f}\n").replace(self.home / "clock")

    def cli(self, *arguments: object, expect: int | None = 0, stdin: str = "") -> subprocess.CompletedProcess[str]:
        """Runs a client command against this node."""
        env = {"DOWNBEAT_SERVER": self.url} | ({"DOWNBEAT_TOKEN": self.token} if self.token else {})
        return downbeat(*arguments, expect=expect, env=env, cwd=self.home, stdin=stdin)

    def call(self, method: str, path: str, body: object = None, **options: Any) -> Any:
        """The JSON of a reply that must be a success. Use `http` to see other replies."""
        reply = self.http.request(method, path, json=body, **options)
        assert reply.is_success, f"{method} {path} gave {reply.status_code}: {reply.text}"
        return reply.json() if reply.content else None

    def get(self, path: str, **query: object) -> Any:
        return self.call("GET", path, params=query or None)

    def post(self, path: str, body: object = None) -> Any:
        return self.call("POST", path, body)

    def items(self, path: str, **query: object) -> list[Json]:
        """Every page of a list."""
        page = self.get(path, **query)
        found = list(page["items"])
        while page["next"]:
            page = self.get(path, **query, cursor=page["next"])
            found += page["items"]
        return found

    def apply(self, *definitions: Json | str) -> Any:
        """Takes definitions, or the text of one file."""
        if isinstance(text := definitions[0], str):
            return self.call("POST", "/api/v1/apply", content=text, headers={"Content-Type": "application/yaml"})
        return self.post("/api/v1/apply", definitions)

    def schedule(self, name: str) -> Any:
        return self.get(f"/api/v1/schedules/{name}")

    def runs(self, schedule: str = "", state: str = "") -> list[Json]:
        """Newest first."""
        filters = {name: value for name, value in (("schedule", schedule), ("state", state)) if value}
        return self.items("/api/v1/runs", limit=500, **filters)

    def wait_for_runs(self, schedule: str, state: str = "succeeded", count: int = 1, timeout: float = 60) -> list[Json]:
        def enough() -> list[Json]:
            runs = self.runs(schedule)
            matching = [run for run in runs if run["state"] == state]
            assert len(matching) >= count, f"{len(matching)} of them; the newest runs are {runs[:3]}"
            return matching

        return eventually(enough, f"{count} {state} run(s) of {schedule}", timeout)

    def send(self, *events: Json) -> Any:
        """One event in structured mode, or several as a batch."""
        kind, body = ("cloudevents", events[0]) if len(events) == 1 else ("cloudevents-batch", events)
        headers = {"Content-Type": f"application/{kind}+json"}
        return self.call("POST", "/api/v1/events", content=json.dumps(body), headers=headers)

    def metric(self, name: str, **labels: str) -> float:
        """The sum of the samples with this name and at least these labels; 0 while there is none."""
        families = text_string_to_metric_families(self.http.get("/metrics").raise_for_status().text)
        samples = (sample for family in families for sample in family.samples)
        return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())

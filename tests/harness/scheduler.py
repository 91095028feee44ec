"""Conductor's scheduler API, on Downbeat or on Conductor itself."""

from typing import Any
from urllib.parse import quote

import httpx

from harness.definitions import Json


class Scheduler:
    """`http` is a client, and `root` what it takes to reach `/api/scheduler`."""

    def __init__(self, http: httpx.Client, root: str) -> None:
        self._http, self._root = http, root

    def request(self, method: str, path: str, body: object = None, **query: Any) -> httpx.Response:
        return self._http.request(method, self._root + path, json=body, params=query or None)

    def call(self, method: str, path: str, body: object = None, **query: Any) -> Any:
        """The JSON of a reply that must be a 200."""
        reply = self.request(method, path, body, **query)
        assert reply.status_code == 200, f"{method} {path} gave {reply.status_code}: {reply.text}"
        return reply.json() if reply.content else None

    def on(self, method: str, name: str, action: str = "", body: object = None, **query: Any) -> Any:
        """A call to one schedule, such as `on("PUT", name, "/pause")`."""
        return self.call(method, f"/schedules/{quote(name, safe='')}{action}", body, **query)

    def save(self, schedule: Json) -> Any:
        return self.call("POST", "/schedules", schedule)

    def get(self, name: str) -> Any:
        return self.on("GET", name)

    def names(self, **query: Any) -> list[str]:
        """What the schedule search finds."""
        return [found["name"] for found in self.call("GET", "/schedules/search", **{"start": 0, **query})["results"]]

    def executions(self, query: str = "", **others: Any) -> list[Json]:
        return list(self.call("GET", "/search/executions", query=query, **others)["results"])

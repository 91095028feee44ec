"""A real Conductor OSS server, on its default SQLite store, with its own scheduler on."""

from collections.abc import Mapping, Sequence
from typing import Any

from harness import downloads
from harness.clients import FRUGAL_JVM
from harness.process import Server, answers, http_client
from harness.scheduler import Scheduler

PAGE = 1000


class Conductor(Server):
    """`api` is the root that `--conductor-url` takes; `http` is a client based on it."""

    start_timeout = 300

    def __init__(self, settings: Mapping[str, object] | None = None, jvm: Sequence[str] = FRUGAL_JVM) -> None:
        super().__init__()
        self.url = f"http://{self.address}"
        self.api = f"{self.url}/api"
        self.http = http_client(self.api)
        self.scheduler = Scheduler(self.http, "/scheduler")
        self._jvm = jvm
        self._settings = {
            "server.address": "127.0.0.1",
            "server.port": self.port,
            "conductor.scheduler.enabled": "true",
            "conductor.scheduler.initialDelayMs": 1000,
            "conductor.integrations.ai.enabled": "false",
            "management.health.elasticsearch.enabled": "false",
            **(settings or {}),
        }

    def command(self) -> Sequence[object]:
        settings = [f"--{name}={value}" for name, value in self._settings.items()]
        return [downloads.jdk() / "java", *self._jvm, "-Xmx1g", "-jar", downloads.conductor_server_jar(), *settings]

    def is_ready(self) -> bool:
        return answers(self.http, f"{self.url}/health")

    def register(self, definition: Mapping[str, Any]) -> None:
        self.http.put("/metadata/workflow", json=[definition]).raise_for_status()

    def define_workflow(self, name: str, ending: str | None = "COMPLETED") -> str:
        """Registers a workflow that ends at once as `COMPLETED` or `FAILED`, or with `None` runs until terminated."""
        task = {"type": "TERMINATE", "inputParameters": {"terminationStatus": ending}} if ending else {"type": "WAIT"}
        tasks = [{"name": "only", "taskReferenceName": "only", **task}]
        self.register({"name": name, "version": 1, "schemaVersion": 2, "ownerEmail": "a@example.com", "tasks": tasks})
        return name

    def workflow(self, workflow_id: str) -> Any:
        return self.http.get(f"/workflow/{workflow_id}", params={"includeTasks": False}).raise_for_status().json()

    def search(self, name: str, start: int = 0, size: int = PAGE) -> Any:
        query = f"workflowType='{name}'"
        page: dict[str, str | int] = {"query": query, "sort": "startTime:ASC", "start": start, "size": size}
        return self.http.get("/workflow/search", params=page).raise_for_status().json()

    def workflows(self, name: str) -> list[Any]:
        """Every execution of a workflow, with its input and status, oldest first."""
        summaries: list[Any] = []
        while page := self.search(name, start=len(summaries))["results"]:
            summaries += page
            if len(page) < PAGE:
                break
        return [self.workflow(summary["workflowId"]) for summary in summaries]

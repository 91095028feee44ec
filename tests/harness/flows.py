"""Short ways to write triggers and tasks, and to ask a node about events and runs."""

from typing import Any

from harness.definitions import Json
from harness.node import Node
from harness.receiver import Receiver
from harness.waiting import eventually


def wanted(kind: str, key: str = "", **attributes: Any) -> Json:
    """An event filter, correlated by the expression `key` if there is one."""
    return {"with": {"type": kind, **attributes}} | ({"correlate": {"key": {"from": key}}} if key else {})


def on_one(kind: str, key: str = "", **attributes: Any) -> Json:
    return {"on": {"one": wanted(kind, key, **attributes)}}


def on_all(*kinds: str, key: str = "") -> Json:
    return {"on": {"all": [wanted(kind, key) for kind in kinds]}}


def call(url: str, body: object = None, **arguments: Any) -> Json:
    """A task that POSTs."""
    given = {"method": "post", "endpoint": url, **arguments}
    return {"call": "http", "with": given if body is None else given | {"body": body}}


def emit(kind: str, data: object, **attributes: Any) -> Json:
    return {"emit": {"event": {"with": {"type": kind, "data": data, **attributes}}}}


def started(receiver: Receiver, count: int, prefix: str = "") -> list[list[str]]:
    """Waits for that many runs, and gives the ids of each one's events, sorted by run."""

    def enough() -> list[list[str]]:
        runs = {request.run_id: [event["id"] for event in request.json] for request in receiver.requests(prefix)}
        assert len(runs) >= count, f"only {sorted(runs.values())}"
        return sorted(runs.values())

    return eventually(enough, f"{count} run(s) at {prefix or 'the receiver'}")


def trace(node: Node, event_id: str) -> Any:
    return node.get(f"/api/v1/events/{event_id}")


def outcomes(node: Node, event_id: str) -> list[str]:
    return [entry["outcome"] for entry in trace(node, event_id)["outcomes"]]


def set_aside(node: Node, kind: str, count: int = 1) -> list[Json]:
    """Waits for that many. Oldest first."""

    def enough() -> list[Json]:
        records = node.items("/api/v1/set-aside", kind=kind)
        assert len(records) >= count, records
        return records[::-1]

    return eventually(enough, f"{count} {kind} event(s)")


def replay_path(record: Json) -> str:
    return f"/api/v1/set-aside/{record['id']}/replay"


def kafka_status(node: Node) -> Any:
    return node.get("/api/v1/status")["node"]["kafka"]


def kafka_problems(node: Node) -> str:
    return "\n".join(kafka_status(node)["problems"])


def run_now(node: Node, schedule: str) -> str:
    return str(node.post(f"/api/v1/schedules/{schedule}/run")["id"])


def ended(node: Node, run_id: str) -> Any:
    """Waits for the run to end, and gives all that is known of it."""
    eventually(lambda: node.get(f"/api/v1/runs/{run_id}")["endedAt"], f"the end of run {run_id}")
    return node.get(f"/api/v1/runs/{run_id}")


def results(node: Node, schedule: str, count: int = 1) -> list[Json]:
    """Waits for that many runs to succeed, and gives them in full, oldest first."""
    return [ended(node, run["id"]) for run in reversed(node.wait_for_runs(schedule, count=count))]

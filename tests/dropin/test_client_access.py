"""Roles and scopes on Conductor's routes."""

import pytest

from harness import eventually, schedule
from harness.process import http_client
from harness.scheduler import Scheduler

CONFIG = """
[tokens]
reader = { role = "read", value = "reader-token-0123456789" }
sender = { role = "publish", value = "sender-token-0123456789" }
team = { role = "admin", value = "team-token-0123456789", prefixes = ["team."] }
"""
READS = [
    "/schedules",
    "/schedules/search",
    "/schedules/tags?tag=a",
    "/search/executions",
    "/nextFewSchedules?cronExpression=@daily",
]
READS_OF_ONE = ["/schedules/other", "/schedules/other/tags"]
CHANGES = [
    ("POST", "/schedules", schedule("other", "@daily")),
    *((method, f"/schedules/other/{action}", None) for method in ("GET", "PUT") for action in ("pause", "resume")),
    *((method, "/schedules/other/tags", []) for method in ("PUT", "DELETE")),
    *(("GET", f"/admin/{action}", None) for action in ("pause", "resume", "requeue")),
    ("POST", "/admin/pause", None),
    ("DELETE", "/schedules/other", None),
]


@pytest.fixture
def guarded(start_node, stack):
    node = start_node("--config", "tokens.toml", files={"tokens.toml": CONFIG}, token="admin-token-0123456789")

    def holding(name):
        http = stack.enter_context(http_client(node.url))
        http.headers.update({"X-Authorization": f"{name}-token-0123456789"} if name else {})
        return Scheduler(http, "/api/scheduler")

    return node, holding


def test_each_route_needs_its_role(guarded):
    node, holding = guarded
    node.scheduler.save(schedule("other", "@yearly"))
    for name, reading, changing in (("", 401, 401), ("wrong", 401, 401), ("sender", 403, 403), ("reader", 200, 403)):
        scheduler = holding(name)
        assert {scheduler.request("GET", path).status_code for path in READS + READS_OF_ONE} == {reading}, name
        changes = [*CHANGES, ("PUT", "/bulk/pause", ["other"]), ("PUT", "/bulk/resume", ["other"])]
        assert {scheduler.request(*change).status_code for change in changes} == {changing}, name
    assert holding("wrong").request("GET", "/schedules").json()["error"] == "INVALID_TOKEN"
    assert {holding("admin").request(*change).status_code for change in CHANGES} == {200}


def test_a_scope_hides_and_protects_other_names(guarded, receiver):
    node, holding = guarded
    team = holding("team")
    for scheduler, name in ((node.scheduler, "other"), (team, "team.own")):
        scheduler.save(schedule(name, url=receiver.url))
        scheduler.on("PUT", name, "/tags", [{"key": "a", "value": "b"}])
        eventually(lambda name=name: node.scheduler.executions(name), "a run")
    other_run = node.scheduler.executions("other")[0]["executionId"]

    assert {team.request("GET", path).status_code for path in READS_OF_ONE} == {403}
    assert {team.request(*change).status_code for change in CHANGES} == {403}
    runs_anothers_document = schedule("team.proxy") | {"startWorkflowRequest": {"name": "other.document"}}
    assert team.request("POST", "/schedules", runs_anothers_document).status_code == 403

    assert team.names() == [found["name"] for found in team.call("GET", "/schedules")] == ["team.own"]
    assert [found["name"] for found in team.call("GET", "/schedules/tags", tag="a:b")] == ["team.own"]
    assert {record["scheduleName"] for record in team.executions()} == {"team.own"}
    assert team.executions("other") == team.executions(f"executionId={other_run}") == []
    bulk = team.call("PUT", "/bulk/pause", ["other", "team.own"])
    assert (list(bulk["bulkErrorResults"]), bulk["bulkSuccessfulResults"]) == (["other"], ["team.own"])
    assert node.scheduler.names(paused=True) == ["team.own"]

"""Conductor's real Python, JavaScript and Java clients, without a login and with one."""

from pathlib import Path

import pytest
from conductor.client.ai.schedule import InvalidCronExpression, ScheduleNotFound
from conductor.client.configuration.configuration import Configuration
from conductor.client.configuration.settings.authentication_settings import AuthenticationSettings
from conductor.client.http.models import SaveScheduleRequest, StartWorkflowRequest
from conductor.client.orkes.models.metadata_tag import MetadataTag
from conductor.client.orkes_clients import OrkesClients

from harness import Reply, eventually, schedule
from harness.clients import run_java, run_javascript

pytestmark = pytest.mark.filterwarnings("ignore:Call to deprecated function")

HERE = Path(__file__).parent
YEARLY = "0 0 9 1 1 *"


@pytest.fixture(params=["", "client-token-0123456789"], ids=["open", "key-and-secret"])
def server(request, start_node, receiver):
    """A node whose history has one execution in each of Conductor's states, and one that was skipped."""
    node = start_node(token=request.param)
    for name, status, overlap in (("executed", 200, "allow"), ("failed", 400, "allow"), ("polled", 503, "skip")):
        node.apply(schedule(name, YEARLY, receiver.on(f"/{name}", Reply(status)), overlap=overlap))
        node.post(f"/api/v1/schedules/{name}/run")
    node.http.post("/api/v1/schedules/polled/run")
    states = ["failed", "pending", "skipped", "succeeded"]
    eventually(lambda: sorted(run["state"] for run in node.runs()) == states, "the history")
    return node


def test_python(server):
    login = AuthenticationSettings(key_id="any", key_secret=server.token) if server.token else None
    settings = Configuration(server_api_url=f"{server.url}/api", authentication_settings=login)
    client = OrkesClients(settings).get_scheduler_client()
    start = StartWorkflowRequest(name="report", version=1, input={"region": "eu"})
    client.save_schedule(SaveScheduleRequest("py/1", YEARLY, zone_id="Asia/Tokyo", start_workflow_request=start))
    saved = client.get_schedule("py/1")
    assert (saved.zone_id, saved.paused, saved.start_workflow_request.input) == ("Asia/Tokyo", False, {"region": "eu"})
    assert [found.name for found in client.get_all_schedules("report")] == ["py/1"]

    client.pause_schedule("py/1", reason="maintenance")
    assert client.get_schedule("py/1").paused_reason == "maintenance"
    client.resume_schedule("py/1")
    assert not client.get_schedule("py/1").paused

    tags = [MetadataTag("team", "billing"), MetadataTag("tier", "1")]
    client.set_scheduler_tags(tags, "py/1")
    client.delete_scheduler_tags(tags[1:], "py/1")
    assert [(tag.key, tag.value) for tag in client.get_scheduler_tags("py/1")] == [("team", "billing")]
    assert [tag.key for tag in client.get_schedule("py/1").tags] == ["team"]

    assert len(client.get_next_few_schedule_execution_times(YEARLY, limit=3)) == 3
    found = client.search_schedule_executions(size=10, sort="scheduleName:ASC,state:ASC")
    assert [record.state for record in found.results] == ["EXECUTED", "FAILED", "FAILED", "POLLED"]

    client.pause_all_schedules()
    eventually(lambda: server.get("/api/v1/status")["node"]["onHold"], "the hold")
    client.resume_all_schedules()
    client.requeue_all_execution_records()
    client.delete_schedule("py/1")
    with pytest.raises(ScheduleNotFound):
        client.pause("py/1")
    with pytest.raises(InvalidCronExpression):
        client.preview_next("bad")


def test_javascript(server):
    assert run_javascript(HERE / "client.mjs", f"{server.url}/api", server.token).endswith("done\n")


def test_java(server):
    assert run_java(HERE / "Client.java", f"{server.url}/api", server.token).endswith("done\n")

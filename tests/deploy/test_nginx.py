"""The nginx file, in real nginx: what it forwards, and Conductor's Python client going through it."""

import pytest
from conductor.client.configuration.configuration import Configuration
from conductor.client.configuration.settings.authentication_settings import AuthenticationSettings
from conductor.client.http.models import SaveScheduleRequest, StartWorkflowRequest
from conductor.client.orkes_clients import OrkesClients

from harness import Nginx, Receiver, eventually
from harness.deployed import DEPLOY, relocate
from harness.process import http_client


@pytest.fixture
def gateway(stack):
    def start(downbeat, conductor):
        nginx = Nginx()
        places = {":8000": f":{nginx.port}", ":8080": f":{downbeat.port}", ":8081": f":{conductor.port}"}
        nginx.site = relocate((DEPLOY / "nginx/downbeat.conf").read_text(), places)
        stack.enter_context(nginx)
        return stack.enter_context(http_client(nginx.url))

    return start


def test_each_side_gets_its_routes_and_conductor_never_sees_the_token(stack, gateway):
    downbeat, conductor = (stack.enter_context(Receiver()) for _ in range(2))
    client = gateway(downbeat, conductor)
    ours = ["/api/token", "/api/scheduler/schedules", "/api/scheduler/schedules/a%2Fb%20c/pause"]
    theirs = ["/", "/api/workflow", "/api/token/userInfo", "/api/schedulers", "/api/v1/apply", "/metrics"]
    for path in ours + theirs:
        client.get(path, headers={"X-Authorization": "secret"}).raise_for_status()
    for side, paths, token in ((downbeat, ours, "secret"), (conductor, theirs, None)):
        assert [(r.path, r.headers.get("x-authorization")) for r in side.requests()] == [(p, token) for p in paths]


def test_unknown_host_names_stop_at_nginx(gateway, receiver):
    reply = gateway(receiver, receiver).get("/api/scheduler/schedules", headers={"Host": "rebound.example"})
    assert (reply.status_code, receiver.requests()) == (421, [])


def test_its_own_pages_may_call_downbeat_and_other_sites_may_not(gateway, node, receiver):
    client = gateway(node, receiver)
    body = {"name": "nightly", "cronExpression": "0 0 2 * * *", "startWorkflowRequest": {"name": "report"}}
    for origin, status in (("http://other.example", 403), (str(client.base_url).rstrip("/"), 200)):
        assert client.post("/api/scheduler/schedules", json=body, headers={"Origin": origin}).status_code == status


def test_one_base_url_serves_conductors_client(gateway, start_node, conductor):
    node = start_node("--conductor-url", conductor.api, token="gateway-admin-token-0123456789")
    client = gateway(node, conductor)
    assert client.get("/api/scheduler/schedules").status_code == 401

    workflow = conductor.define_workflow("through_nginx")
    login = AuthenticationSettings(key_id="admin", key_secret=node.token)
    clients = OrkesClients(
        Configuration(server_api_url=str(client.base_url.join("/api")), authentication_settings=login)
    )
    start = StartWorkflowRequest(name=workflow)
    request = SaveScheduleRequest(name="tick", cron_expression="* * * * * *", start_workflow_request=start)
    clients.get_scheduler_client().save_schedule(request)

    started = eventually(lambda: conductor.workflows(workflow), "a workflow on Conductor")[0]
    assert clients.get_workflow_client().get_workflow(started["workflowId"]).input["_startedByScheduler"] == "tick"
    assert conductor.http.get("/scheduler/schedules/tick").status_code == 404

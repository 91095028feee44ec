"""Who may do what: tokens, roles, scopes, and browsers on loopback."""

import re
import ssl

import httpx
import pytest

from harness import Certificates, Node, cloud_event, document, eventually, http_target, schedule

YEARLY = "0 0 0 1 1 *"
SOME_RUN = "01a2d6a0-de2f-7000-869c-3212eb8f76be"
TOKENS = """
[tokens]
ops = { role = "admin", value = "admin-token" }
viewer = { role = "read", file = "read.txt" }
shop = { role = "publish", env = "SHOP_TOKEN" }
team = { role = "admin", value = "team-token", prefixes = ["a-", "test.a-"] }
"""
PUBLIC = {"GET /health", "GET /ready", "POST /api/token"}
# Conductor's API and the console are not in the OpenAPI document. True marks what makes a change.
OTHER_ROUTES = {
    "/api/scheduler/schedules": {"GET": False, "POST": True},
    "/api/scheduler/schedules/{name}": {"GET": False, "DELETE": True},
    "/api/scheduler/schedules/{name}/tags": {"GET": False, "PUT": True, "DELETE": True},
    **{f"/api/scheduler/schedules/{{name}}/{verb}": {"GET": True, "PUT": True} for verb in ("pause", "resume")},
    **{f"/api/scheduler/bulk/{verb}": {"PUT": True} for verb in ("pause", "resume")},
    **{f"/api/scheduler/admin/{verb}": {"GET": True} for verb in ("pause", "resume", "requeue")},
    **{
        f"/api/{path}": {"GET": False}
        for path in ("scheduler/nextFewSchedules", "scheduler/search/executions", "version")
    },
    **{f"/{page}": {"GET": False} for page in ("", "find", "schedules", "schedules/{name}", "runs", "runs/{id}")},
    **{f"/{page}": {"GET": False} for page in ("events", "nodes")},
    **{
        f"/schedules/{{name}}/{verb}": {"POST": True}
        for verb in ("pause", "resume", "run", "backfill", "stop", "delete")
    },
    **{
        path: {"POST": True}
        for path in ("/runs/{id}/cancel", "/runs/{id}/retry", "/events/{id}/replay", "/editor/check")
    },
    "/editor": {"GET": True, "POST": True},
}
PUBLISHING = {"POST /api/v1/events", "OPTIONS /api/v1/events"}


@pytest.fixture
def start_guarded(start_node):
    files = {"downbeat.toml": TOKENS, "read.txt": "read-token\r\n"}
    return lambda **options: start_node(
        "--config", "downbeat.toml", files=files, env={"SHOP_TOKEN": "publish-token"}, **options
    )


def bearer(name):
    return {"Authorization": f"Bearer {name}-token"}


def routes(node, headers=None):
    """Each route that needs access, with the roles that have it."""
    documented = node.call("GET", "/api/v1/openapi.json", headers=headers)["paths"]
    own = {path: {method.upper(): method != "get" for method in methods} for path, methods in documented.items()}
    for path, methods in (own | OTHER_ROUTES).items():
        for method, changes in methods.items():
            if (route := f"{method} {path}") not in PUBLIC:
                role = "publish" if route in PUBLISHING else "admin" if changes else "read"
                yield method, re.sub(r"{\w+}", SOME_RUN, path), {role, "admin"}


def answer(node, method, path, headers):
    """The status, where being sent to the console's login counts as 401."""
    reply = node.http.request(method, path, headers=headers)
    return 401 if reply.headers.get("Location", "").startswith("/login") else reply.status_code


def test_every_route_admits_exactly_its_roles(start_guarded):
    node = start_guarded()
    walked = list(routes(node, bearer("read")))
    assert len(walked) > 70
    for method, path, allowed in walked:
        for headers in ({}, bearer("wrong"), {"X-Authorization": ""}):
            assert answer(node, method, path, headers) == 401, (method, path, headers)
        for role in ("read", "publish", "admin"):
            status = answer(node, method, path, bearer(role))
            assert status < 500 and status != 401 and (status != 403) == (role in allowed), (method, path, role, status)
    assert node.get("/health") and node.get("/ready")


def test_without_tokens_no_route_serves_another_site(node):
    hostile = [
        {"Origin": "http://other.example"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site", "Origin": "http://127.0.0.1:1"},
        {"Host": "rebound.example"},
        {"Host": "localhost.rebound.example", "Sec-Fetch-Site": "same-origin"},
    ]
    for method, path, _ in routes(node):
        for headers in hostile:
            assert answer(node, method, path, headers) == 403, (method, path, headers)
    friendly = [{"Origin": node.url}, {"Sec-Fetch-Site": "same-origin"}, {"Host": "LocalHost"}, {"Host": "[::1]:80"}]
    for headers in friendly:
        node.call("POST", "/api/v1/release", headers=headers)
    assert node.call("GET", "/ready", headers={"Host": "pod.example"})
    assert node.http.post("/api/token", json={"keyId": "a", "keySecret": "b"}).status_code == 404


def test_tokens_also_come_as_conductor_and_webhooks_send_them(start_guarded, receiver):
    node = start_guarded()
    assert node.http.post("/api/token", json={"keyId": "a", "keySecret": "wrong"}).status_code == 401
    login = {"X-Authorization": node.post("/api/token", {"keyId": "a", "keySecret": "admin-token"})["token"]}
    hears = document("hears", {"on": {"any": []}}, target=http_target(receiver.url, completion="callback"))
    node.call("POST", "/api/v1/apply", hears, headers=login)

    event = cloud_event("ping")
    assert node.http.post("/api/v1/events?access_token=read-token", json=event).status_code == 403
    node.call("POST", "/api/v1/events?access_token=publish-token", event, headers={"Origin": "grid.example"})
    assert node.http.get("/api/v1/runs?access_token=admin-token").status_code == 401

    start = receiver.wait_for(1)[0].headers
    assert node.http.get("/api/v1/runs", headers={"X-Authorization": start["ce-callbacktoken"]}).status_code == 401
    assert node.http.post(start["ce-callbackurl"], json={"state": "failed"}, headers=bearer("team")).status_code == 404
    assert node.call("POST", start["ce-callbackurl"], {"state": "succeeded"}, headers=login)["state"] == "succeeded"
    assert [entry["actor"] for entry in node.call("GET", "/api/v1/audit", headers=login)["items"]] == ["ops"]
    assert "-token" not in node.log


def test_a_corrected_event_must_be_of_a_type_in_the_scope(start_guarded):
    node = start_guarded()
    node.http.headers.update(bearer("team"))
    waits = {"on": {"all": [{"with": {"type": "a-ping"}}, {"with": {"type": "b-pong"}}]}}
    node.apply(document("a-waits", waits, events={"expire": "PT0.1S"}))
    node.send(cloud_event("a-ping"))
    eventually(lambda: node.items("/api/v1/set-aside"), "the event to expire")

    replay = f"/api/v1/set-aside/{node.items('/api/v1/set-aside')[0]['id']}/replay"
    assert [node.http.post(replay, json=cloud_event(kind)).status_code for kind in ("b-pong", "a-ping")] == [403, 202]


def test_a_scope_limits_reads_lists_and_writes(start_guarded, store, receiver):
    node = start_guarded(store=store)
    node.http.headers.update(bearer("admin"))
    inside, outside = ["a-1", "a-2", "test.a-waits"], ["A-1", "a", "a.", "b-1", "test.b-waits"]
    waits = {"on": {"all": [{"with": {"type": "ping"}}, {"with": {"type": "pong"}}]}}
    definitions = [
        document(name[5:], waits) if name.startswith("test.") else schedule(name, YEARLY, receiver.url)
        for name in inside + outside
    ]
    calendars = [{"calendar": {"name": name, "dates": ["2040-01-01"]}} for name in ("a-closed", "b-closed")]
    node.post("/api/v1/apply?set=a-mixed", definitions + calendars)
    own_run, other_run = (node.post(f"/api/v1/schedules/{name}/run")["id"] for name in ("a-1", "b-1"))
    node.post("/api/v1/schedules/b-1/pause")
    node.send(cloud_event("ping", id="shared"), cloud_event("unheard"))
    eventually(lambda: node.items("/api/v1/set-aside"), "the sample of an unmatched event")
    before = node.items("/api/v1/audit")

    node.http.headers.update(bearer("team"))
    seen = {
        ("schedules", "name"): inside,
        ("runs", "id"): [own_run],
        ("calendars", "name"): ["a-closed"],
        ("correlations", "schedule"): ["test.a-waits"],
        ("set-aside", "id"): [],
        ("audit", "subject"): ["a-1", *inside[::-1], "a-closed"],
    }
    for (kind, field), expected in seen.items():
        assert [item[field] for item in node.items(f"/api/v1/{kind}", limit=1)] == expected
    assert node.items("/api/v1/schedules", paused="true") == []
    assert [outcome["schedule"] for outcome in node.get("/api/v1/events/shared")["outcomes"]] == ["test.a-waits"]

    year = {"from": "2020-01-01T00:00:00Z", "to": "2020-01-01T00:00:00Z"}
    refused = [
        *(("GET", f"schedules/b-1{rest}", None) for rest in ("", "/preview", "/backfill")),
        *(("GET", f"{kind}?schedule=b-1", None) for kind in ("runs", "audit", "correlations")),
        *(("POST", f"schedules/b-1/{action}", None) for action in ("pause", "resume", "run")),
        *(
            ("DELETE", path, None)
            for path in ("schedules/b-1", f"schedules/b-1/backfill/{own_run}", "calendars/b-closed")
        ),
        ("POST", "schedules/b-1/backfill", year),
        ("POST", "apply", [schedule("a-3"), schedule("b-2")]),
        ("POST", "apply?dryRun=true", schedule("b-1")),
        ("POST", "apply", calendars[1]),
        ("POST", "apply", schedule("a-3", target={"workflow": {"name": "test.b-waits"}})),
        ("POST", "apply", schedule("a-3") | {"startWorkflowRequest": {"name": "test.b-waits"}}),
        ("POST", "apply?set=b-set", schedule("a-3")),
        ("POST", "apply?set=a-mixed&prune=true", schedule("a-3")),
        ("POST", "events", cloud_event("pong")),
        ("POST", "hold", None),
    ]
    for method, path, body in refused:
        assert node.http.request(method, f"/api/v1/{path}", json=body).status_code == 403, path
    for method, rest in (("GET", ""), ("POST", "/cancel"), ("POST", "/retry")):
        assert node.http.request(method, f"/api/v1/runs/{other_run}{rest}").status_code == 404
    assert node.post("/api/v1/runs/cancel", {"ids": [other_run]})["items"][0]["problem"]["status"] == 404
    assert node.call("GET", "/api/v1/audit", headers=bearer("admin"))["items"] == before

    node.post(
        "/api/v1/apply?set=a-own&prune=true", schedule("a-3", YEARLY, target={"workflow": {"name": "test.a-waits"}})
    )
    node.send(cloud_event("a-pong"))


def test_a_console_session_opens_pages_and_serves_no_other_site(start_guarded):
    node = start_guarded()
    assert node.http.get("/schedules").headers["Location"].startswith("/login")
    assert "Set-Cookie" not in node.http.post("/login", data={"token": "publish-token"}).headers
    cookie, *attributes = node.http.post("/login", data={"token": "admin-token"}).headers["Set-Cookie"].split("; ")
    assert {"HttpOnly", "SameSite=Strict"} <= set(attributes) and "admin-token" not in cookie
    node.http.cookies.clear()

    def status(method, path, cookie=cookie, **headers):
        return node.http.request(method, path, headers={"Cookie": cookie, **headers}).status_code

    assert status("GET", "/schedules") == 200
    assert status("POST", "/api/v1/hold", Origin=node.url) == 204
    assert status("POST", "/api/v1/hold", Origin="http://127.0.0.1:1") == 403
    assert status("GET", "/api/scheduler/admin/resume") == 401
    assert status("GET", "/api/v1/runs", cookie.replace("=", "=9")) == 401


def test_it_serves_https(stack):
    node = Node(token="tls-token")
    stack.callback(node.close)
    files = Certificates(node.home)
    node.arguments = ["--tls-cert", files.certificate, "--tls-key", files.key]
    trust = ssl.create_default_context(cafile=files.ca)
    plain = node.http
    node.http = httpx.Client(base_url=f"https://{node.address}", headers=plain.headers, verify=trust, trust_env=False)
    node.start()
    assert node.items("/api/v1/schedules") == []
    with plain, pytest.raises(httpx.TransportError):
        plain.get("/health")

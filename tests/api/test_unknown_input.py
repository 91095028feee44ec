"""Nothing that is sent is ignored: keys of definitions, query parameters and body fields."""

import json
import re
import sqlite3
import subprocess
from contextlib import closing

import jsonschema

from harness import cloud_event, document, http_target, schedule

YEARLY = "0 0 0 1 1 *"
SOME_RUN = "01a2d6a0-de2f-7000-869c-3212eb8f76be"
# Their bodies are definitions and CloudEvents, which have rules of their own.
OWN_RULES = {"POST /api/v1/apply", "POST /api/v1/events", "POST /api/v1/set-aside/{id}/replay"}
MISTAKES = {
    "zoneID": ("Asia/Tokyo", "zoneId"),
    "timezone": ("Asia/Tokyo", "zoneId"),
    "pasued": (True, "paused"),
    "catchup": ("all", "under downbeat"),
}


def refused_fields(reply):
    assert reply.status_code == 400, f"{reply.request.method} {reply.url}: {reply.text}"
    return [error["field"] for error in reply.json()["errors"]]


def test_every_route_refuses_what_it_does_not_know(node):
    paths = node.get("/api/v1/openapi.json")["paths"]
    own = [(method.upper(), path, spec) for path in paths for method, spec in paths[path].items() if "/v1/" in path]
    assert len(own) > 30
    for method, path, operation in own:
        url = re.sub(r"{\w+}", SOME_RUN, path)
        known = [parameter["name"] for parameter in operation.get("parameters", []) if parameter["in"] == "query"]
        for query in ("strange=1", "strange=", "strange", *known):
            assert refused_fields(node.http.request(method, f"{url}?{query}")) == [query.split("=")[0]]
        if f"{method} {path}" not in OWN_RULES:
            assert refused_fields(node.http.request(method, url, json={"strange": None})) == ["strange"]
    for action in ("cancel", "retry"):
        reply = node.http.post(f"/api/v1/runs/{action}", json={"filter": {"state": "failed", "schedules": "a"}})
        assert refused_fields(reply) == ["filter.schedules"] and 'did you mean "schedule"' in reply.json()["detail"]
    assert node.items("/api/v1/audit") == []


def test_a_route_without_a_body_takes_only_an_empty_one(node, receiver):
    node.apply(schedule("report", YEARLY, receiver.url))
    bodies = {b"": 200, b"{}": 200, b" { }\n": 200, b'{"input": {}}': 400, b"input=1": 400, b"[]": 400, b"{": 400}
    for body, status in bodies.items():
        assert node.http.post("/api/v1/schedules/report/run", content=body).status_code == status, body
    assert len(node.runs("report")) == 3


def test_probes_logins_events_and_outputs_keep_their_freedom(start_node, receiver):
    node = start_node(token="admin-0123456789abcdef")
    for path in ("/health", "/ready", "/metrics"):
        assert node.http.get(f"{path}?nocache=1&verbose").status_code == 200
    assert node.post("/api/token?a=b", {"keyId": "a", "keySecret": node.token, "more": 1}) == {"token": node.token}

    node.apply(document("hears", {"on": {"any": []}}, target=http_target(receiver.url, completion="callback")))
    node.send(cloud_event("ping", {"strange": 1}, extension="x"))
    start = receiver.wait_for(1)[0].headers
    del node.http.headers["Authorization"]
    assert node.http.get("/api/v1/runs?strange=1").status_code == 401
    ending = {"state": "succeeded", "token": start["ce-callbacktoken"]}
    assert refused_fields(node.http.post(start["ce-callbackurl"], json=ending | {"ouptut": 1})) == ["ouptut"]
    assert node.post(start["ce-callbackurl"], ending | {"output": {"strange": 1}})["state"] == "succeeded"


def test_schedules_are_listed_by_state(start_node, store):
    node = start_node(store=store)
    ended = {"scheduleEndTime": 1_600_000_000_000}
    # More than the store looks at in one step lie before the others.
    node.apply(*(schedule(f"active-{number:03}", YEARLY) for number in range(600)))
    node.apply(
        *(schedule(f"over-{number}", YEARLY) | ended for number in range(3)),
        schedule("resting", YEARLY) | ended | {"paused": True},
        document("by-hand", None),
        document("hears", {"on": {"any": []}}),
    )
    everything = node.items("/api/v1/schedules", limit=1000)
    for state, count in {"active": 601, "paused": 1, "finished": 3, "manual": 1}.items():
        expected = [found["name"] for found in everything if found["state"] == state]
        assert len(expected) == count
        listed = node.items("/api/v1/schedules", state=state, limit=250 if state == "active" else 2)
        assert [found["name"] for found in listed] == expected
        printed = json.loads(node.cli("schedule", "list", "--state", state, "--json").stdout)
        assert [found["name"] for found in printed["items"]] == expected
    assert [found["name"] for found in node.items("/api/v1/schedules", state="finished", search="-1")] == ["over-1"]
    assert node.items("/api/v1/schedules", state="paused", paused="false") == []
    assert refused_fields(node.http.get("/api/v1/schedules?state=over")) == ["state"]


def test_short_lists_have_pages_too(node):
    node.apply(*({"calendar": {"name": name, "dates": ["2040-01-01"]}} for name in "cab"))
    assert len(node.get("/api/v1/calendars", limit=2)["items"]) == 2
    assert [found["name"] for found in node.items("/api/v1/calendars", limit=2)] == ["a", "b", "c"]


def test_a_mistaken_key_is_refused_in_files_the_api_the_editor_and_the_schema(node):
    validator = jsonschema.Draft202012Validator(node.get("/api/v1/schema.json"))
    cases = [(schedule("a", YEARLY) | {key: value}, key, fix) for key, (value, fix) in MISTAKES.items()]
    misspelt = document("a", {"cron": "@daily"}, zone="Asia/Tokyo")
    misspelt["document"]["metdata"] = misspelt["document"].pop("metadata")
    for definition, key, fix in [*cases, (misspelt, "metdata", "metadata")]:
        node.write("a.json", json.dumps(definition))
        printed = node.cli("validate", "a.json", expect=1).stderr
        applied = node.http.post("/api/v1/apply", json=definition)
        edited = node.http.post("/editor", data={"source": json.dumps(definition)})
        assert (applied.status_code, edited.status_code) == (400, 422)
        assert key in printed and fix in printed and fix in applied.json()["errors"][0]["fix"]
        assert "has no effect here" in edited.text and not validator.is_valid(definition)
    assert node.items("/api/v1/schedules") == []


def test_what_is_read_from_either_api_can_be_saved_from_a_file(node, receiver):
    node.apply(schedule("report", YEARLY, receiver.url) | {"zoneId": "Asia/Tokyo"})
    exported = node.scheduler.get("report") | {"orgId": "0000", "queueMsgId": "report", "tags": []}
    assert jsonschema.Draft202012Validator(node.get("/api/v1/schema.json")).is_valid(exported)
    assert "warnings" not in node.apply(exported)["changes"][0]
    node.cli("schedule", "update", stdin=node.cli("schedule", "get", "report", "--json").stdout)
    assert (node.schedule("report")["zone"], node.schedule("report")["warnings"]) == ("Asia/Tokyo", [])


def assert_warns(node, name, key, fix):
    [warning] = node.schedule(name)["warnings"]
    assert warning["field"] == key and fix in warning["fix"]
    printed = node.cli("schedule", "get", name).stdout
    assert f"{key}: " in printed and "Next slots" in printed
    assert "A setting is ignored" in node.http.get(f"/schedules/{name}").text


def test_through_conductors_api_it_is_a_warning_until_it_is_mended(start_node, store, receiver):
    node = start_node(store=store)
    for key, (value, fix) in MISTAKES.items():
        node.scheduler.save(schedule(key, YEARLY, receiver.url))
        saved = node.scheduler.save(schedule(key, YEARLY, receiver.url) | {key: value})
        [warning] = saved["warnings"]
        assert key in warning and fix in warning and key not in saved
    node.restart()
    for key, (_, fix) in MISTAKES.items():
        assert_warns(node, key, key, fix)
        assert fix in node.scheduler.get(key)["warnings"][0]
        assert "warnings" not in node.scheduler.save(schedule(key, YEARLY, receiver.url))
        assert node.schedule(key)["warnings"] == []


def test_a_definition_that_was_stored_with_one_runs_and_shows_it(start_node, store, receiver):
    node = start_node(store=store)
    often = document("often", {"every": "PT1S"}, receiver.url)
    node.apply(schedule("tick", url=receiver.url) | {"x-key": "all"}, often | {"x-key": "all"})
    node.terminate()
    # As an earlier release would have stored them.
    rename = (
        "UPDATE revisions SET json = replace(json, 'x-key', 'catchup'), source = replace(source, 'x-key', 'catchup')"
    )
    if node.store.startswith("postgres://"):
        command = [
            "psql",
            "-v",
            "ON_ERROR_STOP=1",
            "-c",
            "SET search_path = downbeat, public",
            "-c",
            rename,
            node.store,
        ]
        subprocess.run(command, check=True, capture_output=True)
    else:
        with closing(sqlite3.connect(node.store)) as database, database:
            database.execute(rename)
    node.start()
    for name in ("tick", "test.often"):
        assert_warns(node, name, "catchup", "put it under")
        node.wait_for_runs(name, count=len(node.runs(name)) + 1)

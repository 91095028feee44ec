"""What Conductor's command line, Go SDK and two web UIs send. None of them is run; these are their requests."""

import json

from harness import consistently, document, eventually, schedule

YEARLY = "0 0 9 1 1 *"


def test_the_command_line(node):
    assert [node.http.get(path).status_code for path in ("/health", "/api/health")] == [200, 200]
    assert node.http.get("/api/health").json()["healthy"] is True
    assert node.http.get("/api/version").text.startswith("3.32.1+downbeat.")
    assert node.scheduler.request("GET", "/schedules/demo").status_code == 404
    node.scheduler.save(schedule("demo", "0 0 12 * * ?"))

    # Its fixed struct turns a file with several crons into this.
    refusal = node.scheduler.request("POST", "/schedules", schedule("multi") | {"cronExpression": ""}).json()
    assert (refusal["status"], refusal["validationErrors"][0]["path"]) == (400, "cronExpression")

    # Its list crashes on a schedule without a request.
    hook = {"name": "hook", "cronExpression": YEARLY, "downbeat": {"target": {"http": {"url": "http://127.0.0.1:9/"}}}}
    node.apply(hook, document("nightly", {"cron": "0 2 * * *"}))
    listed = node.scheduler.call("GET", "/schedules", workflowName="")
    assert [found["startWorkflowRequest"]["name"] for found in listed] == ["demo", "hook", "test.nightly"]
    assert node.scheduler.request("POST", "/schedules", listed[2]).status_code == 409

    search = {"start": 0, "size": 10, "freeText": "*", "sort": "startTime:DESC", "query": ""}
    assert node.scheduler.call("GET", "/search/executions", **search)["results"] == []


def test_the_go_sdk(node, receiver):
    node.scheduler.save(schedule("tick", url=receiver.url))
    node.scheduler.save(schedule("untagged", YEARLY))
    node.scheduler.on("PUT", "tick", "/tags", [{"key": "team", "value": "a:b"}, {"key": "limit", "value": 5}])
    assert [tag["value"] for tag in node.scheduler.on("GET", "tick", "/tags")] == ["a:b", "5"]
    for tag, found in (("team:a:b", ["tick"]), ("limit", ["tick"]), ("team:c", [])):
        assert [each["name"] for each in node.scheduler.call("GET", "/schedules/tags", tag=tag)] == found

    for action, paused in (("/pause", True), ("/resume", False)):
        node.scheduler.on("GET", "tick", action)
        assert node.scheduler.get("tick")["paused"] is paused

    assert node.scheduler.call("POST", "/admin/pause") == {"status": "done"}
    node.restart()
    count = len(receiver.requests())
    consistently(lambda: len(receiver.requests()) == count, "the hold, across a restart", 1.5)
    node.scheduler.call("GET", "/admin/resume")
    receiver.wait_for(count + 1)


def test_the_new_ui_sends_blanks_and_numbers_as_text(node):
    request = {"name": "report", "version": "2", "priority": "", "correlationId": "", "input": None}
    blanks = {"scheduleStartTime": "", "scheduleEndTime": "4102477200000", "paused": None, "unknown": 1}
    sent = schedule("edited", YEARLY) | blanks | {"startWorkflowRequest": request}
    saved = node.scheduler.call("POST", "/schedules", sent, overwrite=True)
    assert saved["startWorkflowRequest"] == {
        "name": "report",
        "version": 2,
        "input": {},
        "taskToDomain": {},
        "priority": 0,
    }
    assert (saved["scheduleEndTime"], saved["paused"], "scheduleStartTime" in saved) == (4102477200000, False, False)


def test_reading_and_saving_changes_nothing(start_node, store, receiver):
    node = start_node("--conductor-url", receiver.url, store=store)
    node.apply(
        "name: from-file\ncronExpression: '@yearly'  # kept\nstartWorkflowRequest: {name: a, input: {b: 1, a: 2}}\n"
        "downbeat: {overlap: skip}\n---\n"
        "name: no-request\ncronExpression: '@yearly'\ndownbeat: {target: {conductor: {name: b}}}\n"
    )
    node.scheduler.save(schedule("from-api", YEARLY))
    for name in ("from-file", "no-request", "from-api"):
        node.scheduler.on("PUT", name, "/pause", reason="why")
        before, read = node.schedule(name), node.scheduler.get(name)
        sent = {key: value for key, value in read.items() if key != "downbeat"}
        sent["startWorkflowRequest"] = read["startWorkflowRequest"] | {"idempotencyStrategy": "FAIL"}
        assert node.scheduler.save(json.loads(json.dumps(sent, sort_keys=True))) == read
        assert node.schedule(name) == before

    assert "downbeat" not in node.scheduler.save(schedule("from-file", YEARLY) | {"downbeat": {}})


def test_long_numbers_in_an_input_stay_exact(node, receiver):
    for number in (10**30, 10**30 + 1):
        request = {"name": "report", "input": {"id": number}}
        saved = node.scheduler.save(schedule("exact", url=receiver.url) | {"startWorkflowRequest": request})
        assert saved["startWorkflowRequest"]["input"] == {"id": number}
    eventually(lambda: any(start.json["id"] == number for start in receiver.requests()), "the number to be sent")


def test_any_name_can_be_reached(node, receiver):
    names = ["search", "tags", "pause", "prod:report", "a/b", "a/pause", "100% a+b", "%2F", "<é>?#"]
    for name in names:
        node.scheduler.save(schedule(name, url=receiver.url))
        assert node.scheduler.get(name)["name"] == name
    eventually(lambda: {start.schedule for start in receiver.requests()} == {*names}, "each to fire")
    assert node.scheduler.names() == sorted(names)
    for name in names:
        node.scheduler.on("PUT", name, "/pause")
        assert node.scheduler.names(paused=True) == [name]
        node.scheduler.on("DELETE", name)
    assert node.scheduler.call("GET", "/schedules/search") == {"totalHits": 0, "results": []}


def test_bad_input_is_refused_in_conductors_shape(node):
    good = schedule("bad", YEARLY)
    saves = [
        (good | {"cronExpression": "0 0 25 * * *"}, "cron"),
        (good | {"cronExpression": None}, "cron"),
        (good | {"cronSchedules": [{"cronExpression": YEARLY, "zoneId": "Mars/Base"}]}, "cronSchedules[0].zoneId"),
        (good | {"zoneId": "Berlin"}, "zoneId"),
        (good | {"name": ""}, "name"),
        (good | {"name": "n" * 256}, "255"),
        (good | {"name": "a\0b"}, "control character"),
        (good | {"startWorkflowRequest": None}, "startWorkflowRequest"),
        (good | {"startWorkflowRequest": "report"}, "startWorkflowRequest"),
        (good | {"scheduleEndTime": "soon"}, "scheduleEndTime"),
        (good | {"downbeat": {"overlp": "skip"}}, "overlap"),
        ([good], "downbeat apply"),
    ]
    replies = [(node.scheduler.request("POST", "/schedules", body), 400, words) for body, words in saves]
    replies += [
        (node.http.post("/api/scheduler/schedules", content=b'{"name": '), 400, "JSON"),
        (node.http.post("/api/scheduler/schedules", content=b"\xff"), 400, "UTF-8"),
        (node.scheduler.request("GET", "/nextFewSchedules"), 400, "cron"),
        (node.scheduler.request("GET", "/schedules/search", size="many"), 400, "size"),
        (node.scheduler.request("GET", "/search/executions", start=-1), 400, "start"),
        (node.scheduler.request("GET", "/search/executions", query="stat IN (FAILED)"), 400, "state"),
        (node.scheduler.request("GET", "/search/executions", query="startTime>today"), 400, "startTime"),
        (node.scheduler.request("PUT", "/bulk/pause", ["a"] * 1001), 400, "1000"),
        (node.scheduler.request("PUT", "/schedules/bad/tags", [{"key": "a", "type": "X"}]), 400, "METADATA"),
        (node.scheduler.request("PUT", "/schedules/bad/tags", [{"key": "a"}]), 404, "Schedule 'bad' not found"),
        (node.scheduler.request("PUT", "/schedules/bad/resume"), 404, "Schedule 'bad' not found"),
        (node.scheduler.request("POST", "/schedules/bad/resume"), 405, "POST"),
        (node.scheduler.request("GET", "/schedules/a/b"), 404, "%2F"),
    ]
    for reply, status, words in replies:
        assert (reply.status_code, reply.headers["content-type"]) == (status, "application/json"), reply.text
        assert (reply.json()["status"], words in reply.json()["message"]) == (status, True), reply.text
    assert node.scheduler.names() == []

"""Starting, following and terminating workflows on a real Conductor."""

import threading
import time
from collections import Counter
from dataclasses import replace
from datetime import datetime, timedelta

import pytest

from harness import Proxy, Reply, cloud_event, consistently, document, eventually, schedule
from harness.flows import run_now
from harness.gateway import Gateway

YEARLY = "0 0 9 1 1 *"


def once(node, run_id, state):
    def reached():
        run = node.get(f"/api/v1/runs/{run_id}")
        assert run["state"] == state, run
        return run

    return eventually(reached, f"the run to be {state}")


def check_one_workflow_a_slot(node, conductor, name):
    node.scheduler.on("PUT", name, "/pause")
    runs = eventually(lambda: (runs := node.runs(name)) and {run["state"] for run in runs} == {"succeeded"} and runs)
    workflows = conductor.workflows(name)
    assert sorted((each["input"]["_executionId"], each["workflowId"]) for each in workflows) == sorted(
        (run["id"], run["workflowId"]) for run in runs
    )
    slots = Counter(each["input"]["_scheduledTime"] for each in workflows)
    assert slots == Counter(range(min(slots), max(slots) + 1, 1000))


def test_a_start_has_the_request_and_the_five_inputs(start_node, conductor):
    node, name = start_node("--conductor-url", conductor.url), conductor.define_workflow("injected", None)
    request = {"name": name, "version": 1, "correlationId": "${scheduledTime}", "priority": 7, "input": {"a": None}}
    node.scheduler.save(schedule("tick") | {"zoneId": "Europe/Berlin", "startWorkflowRequest": request})
    record = eventually(lambda: node.scheduler.executions("state IN (EXECUTED)"), "a start")[0]
    workflow = conductor.workflow(record["workflowId"])
    assert (workflow["correlationId"], workflow["priority"], workflow["status"]) == ("${scheduledTime}", 7, "RUNNING")
    assert workflow["input"] == {
        "a": None,
        "_startedByScheduler": "tick",
        "_scheduledTime": record["scheduledTime"],
        "_executedTime": record["executionTime"],
        "_executionId": record["executionId"],
        "_schedulerCron": "* * * * * * Europe/Berlin",
    }
    assert workflow["createTime"] >= record["scheduledTime"]


def test_a_workflow_is_followed_to_its_end(start_node, conductor):
    node = start_node("--conductor-url", conductor.api)
    endings = {"completes": "COMPLETED", "fails": "FAILED", "is_stopped": None}
    names = [*(conductor.define_workflow(name, ending) for name, ending in endings.items()), "unregistered"]
    node.apply(*(schedule(name, YEARLY, overlap="skip") for name in names))
    completes, fails, is_stopped, unregistered = (run_now(node, name) for name in names)

    workflow_id = once(node, is_stopped, "running")["workflowId"]
    node.kill()
    conductor.http.delete(f"/workflow/{workflow_id}", params={"reason": "by hand"}).raise_for_status()
    node.start()
    assert "by hand" in once(node, is_stopped, "cancelled")["reason"]
    once(node, completes, "succeeded")
    assert "FAILED" in once(node, fails, "failed")["reason"]
    refused = once(node, unregistered, "failed")
    assert (refused["attempts"], "404" in refused["reason"]) == (1, True)
    states = {record["scheduleName"]: record["state"] for record in node.scheduler.executions()}
    assert states == dict.fromkeys(endings, "EXECUTED") | {"unregistered": "FAILED"}


def test_cancel_replace_and_time_out_terminate_the_workflow(start_node, conductor):
    node = start_node("--conductor-url", conductor.api)
    policies = {"cancelled": {"overlap": "skip"}, "replaced": {"overlap": "replace"}, "too_slow": {"timeout": "PT5S"}}
    node.apply(*(schedule(conductor.define_workflow(name, None), YEARLY, **each) for name, each in policies.items()))
    cancelled, replaced, too_slow = (run_now(node, name) for name in policies)

    once(node, cancelled, "running")
    node.post(f"/api/v1/runs/{cancelled}/cancel")
    once(node, replaced, "running")
    successor = once(node, run_now(node, "replaced"), "running")
    ended = [once(node, cancelled, "cancelled"), once(node, replaced, "cancelled"), once(node, too_slow, "failed")]
    first, second, third = (conductor.workflow(run["workflowId"]) for run in ended)
    assert {first["status"], second["status"], third["status"]} == {"TERMINATED"}
    assert "timed out" in third["reasonForIncompletion"]
    assert second["endTime"] <= conductor.workflow(successor["workflowId"])["createTime"]


def test_a_workflow_is_terminated_although_conductor_is_away_at_the_time_out(start_node, conductor, stack):
    gateway, name = stack.enter_context(Gateway(conductor)), conductor.define_workflow("outlasting", None)
    node = start_node("--conductor-url", gateway.url)
    node.apply(schedule(name, YEARLY, timeout="PT5S"))
    gateway.on("/api/workflow/", Reply(hang_up=True))
    followed = run_now(node, name)
    once(node, followed, "running")
    gateway.on(
        "/api/workflow", lambda r: replace(gateway.forward(r) if r.path == "/api/workflow" else Reply(), hang_up=True)
    )
    in_doubt = run_now(node, name)

    consistently(lambda: not any(run["endedAt"] for run in node.runs(name)), "the pursuit", seconds=6.5)
    gateway.on("", gateway.forward)

    for run_id in (followed, in_doubt):
        run = once(node, run_id, "failed")
        assert run["reason"] == "timed out: no ending within 5s"
        assert conductor.workflow(run["workflowId"])["status"] == "TERMINATED"


def test_a_workflow_that_cannot_be_terminated_is_given_up_and_the_run_says_so(start_node, receiver):
    receiver.on("/api/workflow", Reply(body=b"id-1"))
    receiver.on("/api/workflow/id-1", Reply(503))
    node = start_node("--conductor-url", receiver.url)
    node.apply(schedule("lost", YEARLY, timeout="PT2S", retry={"maxAge": "PT3S"}))

    run = once(node, run_now(node, "lost"), "failed")

    assert run["reason"].startswith("timed out") and "may still be running: Conductor answered 503" in run["reason"]
    assert datetime.fromisoformat(run["endedAt"]) - datetime.fromisoformat(run["scheduledAt"]) >= timedelta(seconds=5)
    assert len(receiver.requests()) < 10


def test_only_conductors_own_404_means_that_a_workflow_is_gone(start_node, conductor, stack):
    gateway, name = stack.enter_context(Gateway(conductor)), conductor.define_workflow("removed", None)
    gateway.on("/api/workflow/", Reply(404, {"message": "no route matched"}))
    node = start_node("--conductor-url", gateway.url)
    node.apply(schedule(name, YEARLY, overlap="skip"))
    run_id = run_now(node, name)
    eventually(lambda: "no route" in str(once(node, run_id, "running")["reason"]), "the proxy's answer")

    path = f"/workflow/{once(node, run_id, 'running')['workflowId']}/terminate-remove"
    conductor.http.delete(path, params={"archiveWorkflow": False}).raise_for_status()
    gateway.on("", gateway.forward)

    assert "no longer has" in once(node, run_id, "failed")["reason"]


def test_the_last_attempt_has_failed_only_if_its_workflow_is_not_found(start_node, conductor, stack):
    gateway, name = stack.enter_context(Gateway(conductor)), conductor.define_workflow("last_attempt")
    gateway.on("/api/workflow", lambda request: replace(gateway.forward(request), hang_up=True), Reply(502))
    gateway.on("/api/workflow/", gateway.forward)
    node = start_node("--conductor-url", gateway.url)
    node.apply(schedule(name, YEARLY, retry={"attempts": 1}))

    arrived = once(node, run_now(node, name), "succeeded")
    lost = once(node, run_now(node, name), "failed")

    assert [workflow["workflowId"] for workflow in conductor.workflows(name)] == [arrived["workflowId"]]
    assert lost["reason"].startswith("gave up after attempt 1: Conductor answered 502")
    assert [request.path for request in gateway.requests()].count("/api/workflow") == 2


def test_a_save_warns_of_runs_that_would_have_nowhere_to_go(start_node, store):
    node = start_node(store=store)

    def starting(workflow, **block):
        return schedule("nightly", YEARLY, **block) | {"startWorkflowRequest": {"name": workflow}}

    def applied(*definitions):
        return str([change.get("warnings") for change in node.apply(*definitions)["changes"]])

    def saved(definition):
        return str(node.scheduler.save(definition).get("warnings"))

    for warnings in (applied, saved):
        assert "--conductor-url" in warnings(starting("test.report"))
        assert "--conductor-url" in warnings(starting("nightly")), "a schedule is no document"
    assert "will fail" not in applied(starting("test.report"), document("report", None))
    for warnings in (applied, saved):
        assert "will fail" not in warnings(starting("test.report"))
        assert "no document named" in warnings(starting("w", target={"workflow": {"name": "test.other"}}))
        assert "--kafka-brokers" in warnings(starting("w", target={"kafka": {"topic": "starts"}}))
        applied(starting("test.report"))


def test_lost_replies_double_no_slot(start_node, conductor, stack):
    proxy, name = stack.enter_context(Proxy(conductor.port)), conductor.define_workflow("lost_replies")
    proxy.lose_replies(3, to=b"POST /api/workflow HTTP")
    node = start_node("--conductor-url", proxy.url(conductor.api))
    node.apply(schedule(name) | {"startWorkflowRequest": {"name": name, "correlationId": "the same for all"}})
    eventually(lambda: proxy.replies_lost == 3, "three lost replies")
    check_one_workflow_a_slot(node, conductor, name)


def test_a_kill_in_mid_start_neither_doubles_nor_loses_a_slot(start_node, conductor, stack):
    gateway, name = stack.enter_context(Gateway(conductor)), conductor.define_workflow("killed")
    node = start_node("--conductor-url", gateway.url)
    node.apply(schedule(name, catchup="all"))
    for reaches_conductor in (True, False):
        killed = threading.Event()

        def kill(request, reaches_conductor=reaches_conductor, killed=killed):
            if request.path != "/api/workflow" or killed.is_set():
                return gateway.forward(request)
            reply = gateway.forward(request) if reaches_conductor else Reply()
            node.kill()
            killed.set()
            return replace(reply, hang_up=True)

        gateway.on("/api/workflow", kill)
        eventually(killed.is_set, "a start")
        node.start()
    check_one_workflow_a_slot(node, conductor, name)


def hold_starts(gateway):
    """Starts reach Conductor, and their replies wait for the event that this returns."""
    answer = threading.Event()
    gateway.on("/api/workflow", lambda request: replace(gateway.forward(request), until=answer))
    gateway.on("/api/workflow/", gateway.forward)
    return answer


def starts(gateway):
    return [request for request in gateway.requests() if request.path == "/api/workflow"]


@pytest.mark.parametrize("how", ["cancel", "delete", "replace"])
def test_a_workflow_is_terminated_although_its_start_was_in_flight(start_node, store, conductor, stack, how):
    gateway, name = stack.enter_context(Gateway(conductor)), conductor.define_workflow(f"in_flight_{how}", None)
    answer, node = hold_starts(gateway), start_node("--conductor-url", gateway.url, store=store)
    node.apply(schedule(name, YEARLY, overlap="replace" if how == "replace" else "allow"))
    run_id = run_now(node, name)
    eventually(lambda: starts(gateway), "the start")

    if how == "cancel":
        node.post("/api/v1/runs/cancel", {"ids": [run_id]})
    elif how == "delete":
        node.call("DELETE", f"/api/v1/schedules/{name}")
    else:
        run_now(node, name)
    answer.set()

    assert conductor.workflow(once(node, run_id, "cancelled")["workflowId"])["status"] == "TERMINATED"


def test_cancel_says_what_is_true_of_starts_in_flight_from_any_node(start_node, database, conductor, stack):
    gateway, name = stack.enter_context(Gateway(conductor)), conductor.define_workflow("second_node", None)
    answer, first = hold_starts(gateway), start_node("--conductor-url", gateway.url, store=database)
    first.apply(*(schedule(f"job-{n}", YEARLY) | {"startWorkflowRequest": {"name": name}} for n in range(12)))
    ids = [run_now(first, f"job-{n}") for n in range(12)]
    eventually(lambda: len(starts(gateway)) == 12, "the starts")
    second = start_node("--conductor-url", gateway.url, store=database)

    said = second.cli("runs", "cancel", *ids).stdout
    assert (said.count("Cancelling"), said.endswith("Cancelled 0 runs.\n")) == (12, True)
    answer.set()

    ended = [conductor.workflow(once(second, run_id, "cancelled")["workflowId"]) for run_id in ids]
    assert ({workflow["status"] for workflow in ended}, len(starts(gateway))) == ({"TERMINATED"}, 12)


def test_cancel_fails_if_the_workflow_completed_first(start_node, conductor, stack):
    gateway, name = stack.enter_context(Gateway(conductor)), conductor.define_workflow("too_quick")
    node = start_node("--conductor-url", gateway.url)

    def answer_once_cancelled(request):
        eventually(lambda: node.runs(name)[0]["reason"], "the cancel")
        return gateway.forward(request)

    gateway.on("/api/workflow", answer_once_cancelled)
    gateway.on("/api/workflow/", gateway.forward)
    node.apply(schedule(name, YEARLY))

    said = node.cli("runs", "cancel", run_now(node, name), expect=None)

    assert (said.returncode != 0, said.stdout, "ended as succeeded" in said.stderr) == (True, "", True)


def test_a_start_that_conductor_leaves_unanswered_is_found_or_else_not_overlapped(start_node, conductor, stack):
    gateway, name = stack.enter_context(Gateway(conductor)), conductor.define_workflow("unanswered")
    answer, node = hold_starts(gateway), start_node("--conductor-url", gateway.url, "--request-timeout", "2s")
    stack.callback(answer.set)
    node.apply(schedule(name, YEARLY, overlap="skip"))
    once(node, run_now(node, name), "succeeded")

    gateway.on("/api/workflow", Reply(until=answer))
    gateway.on("/api/workflow/", gateway.forward)

    assert once(node, run_now(node, name), "failed")["reason"].endswith("it may have run")
    assert len(starts(gateway)) == 2


def lag_the_search(gateway, seconds):
    """Hides each workflow from searches for that long, as an index does. Returns the correlation ids found."""
    found = []

    def search(request):
        [wanted] = request.json
        sent = [start.at for start in starts(gateway) if start.json["correlationId"] == wanted]
        if not sent or time.time() < sent[0] + seconds:
            return Reply(body={wanted: []})
        found.append(wanted)
        return gateway.forward(request)

    gateway.on("/api/workflow/", lambda r: search(r) if r.path.endswith("/correlated") else gateway.forward(r))
    return found


@pytest.mark.parametrize("has_measured", [True, False])
def test_a_lost_reply_doubles_nothing_although_the_search_lags(start_node, store, conductor, stack, has_measured):
    gateway, name = stack.enter_context(Gateway(conductor)), conductor.define_workflow("lagging")
    lose = [gateway.forward] * has_measured + [lambda request: replace(gateway.forward(request), hang_up=True)]
    gateway.on("/api/workflow", *lose)
    found, node = lag_the_search(gateway, 4), start_node("--conductor-url", gateway.url, store=store)
    node.apply(schedule(name, YEARLY))
    if has_measured:
        run_now(node, name)
        eventually(lambda: found, "the first workflow to be found")

    once(node, run_now(node, name), "succeeded")

    assert len(starts(gateway)) == 1 + has_measured


def test_a_search_that_keeps_up_is_seldom_measured(start_node, conductor, stack):
    gateway, name = stack.enter_context(Gateway(conductor)), conductor.define_workflow("measured")
    node = start_node("--conductor-url", gateway.url)
    node.apply(schedule(name, YEARLY))
    for _ in range(20):
        once(node, run_now(node, name), "succeeded")
    assert 1 <= len({request.json[0] for request in gateway.requests(f"/api/workflow/{name}/correlated")}) <= 3
    node.cli("status", "--check")


def test_status_says_when_the_search_finds_nothing(start_node, conductor, stack):
    gateway, name = stack.enter_context(Gateway(conductor)), conductor.define_workflow("unindexed")
    lag_the_search(gateway, float("inf"))
    node = start_node("--conductor-url", gateway.url, clock_offset=0)
    node.apply(schedule(name, YEARLY))
    once(node, run_now(node, name), "succeeded")
    gateway.wait_for(1, f"/api/workflow/{name}/correlated")

    node.set_clock(300)

    eventually(lambda: "Conductor's search finds none" in node.cli("status").stdout, "the problem")
    assert "search finds no started workflow" in node.http.get("/").text


def test_it_logs_in_with_a_key_and_again_when_the_token_expires(start_node, conductor, stack):
    gateway, name = stack.enter_context(Gateway(conductor, "s3cret-value")), conductor.define_workflow("logged_in")
    login = {"DOWNBEAT_CONDUCTOR_KEY": "key", "DOWNBEAT_CONDUCTOR_SECRET": "s3cret-value"}
    node = start_node("--conductor-url", gateway.url, env=login)
    node.apply(schedule(name, YEARLY))
    for token in ("first", "first", "second"):
        gateway.token = token
        once(node, run_now(node, name), "succeeded")
    assert (len(gateway.requests("/api/token")), len(conductor.workflows(name))) == (2, 3)

    node.env["DOWNBEAT_CONDUCTOR_SECRET"] = "wrong-s3cret"
    node.restart()
    run_id = run_now(node, name)
    reason = eventually(lambda: node.get(f"/api/v1/runs/{run_id}")["reason"], "the refusal")
    assert ("401" in reason, "s3cret" in reason + node.log) == (True, False)

    # Open-source Conductor has no login, and a key does no harm there.
    node.arguments = ["--conductor-url", conductor.api]
    node.restart()
    once(node, run_now(node, name), "succeeded")


def test_a_reply_that_is_no_workflow_id_is_not_a_start(start_node, receiver):
    node = start_node("--conductor-url", receiver.on("", Reply(body=b"<html>Sign in</html>")))
    node.apply(schedule("misdirected", YEARLY))
    run_id = run_now(node, "misdirected")
    run = eventually(lambda: (run := node.get(f"/api/v1/runs/{run_id}"))["failedAttempts"] and run, "an attempt")
    assert (run["state"], "--conductor-url" in run["failedAttempts"][0]["reason"]) == ("pending", True)


def test_a_workflow_that_completes_as_it_is_terminated_has_succeeded(start_node, receiver):
    def status():
        return "COMPLETED" if any(request.method == "DELETE" for request in receiver.requests()) else "RUNNING"

    receiver.on("/api/workflow", Reply(body=b"id-1"))
    receiver.on(
        "/api/workflow/id-1",
        lambda r: Reply(200 if r.method == "GET" else 409, {"workflowId": "id-1", "status": status()}),
    )
    node = start_node("--conductor-url", receiver.url)
    node.apply(schedule("close", YEARLY, timeout="PT3S"))
    once(node, run_now(node, "close"), "succeeded")


def test_a_workflow_whose_input_is_kept_elsewhere_is_found(start_node, receiver):
    found = [{"workflowId": "id-1", "status": "RUNNING", "input": {}, "externalInputPayloadStoragePath": "in.json"}]
    receiver.on("/api/workflow", Reply(hang_up=True))
    receiver.on("/api/workflow/large/correlated", lambda request: Reply(body={request.json[0]: found}))
    node = start_node("--conductor-url", receiver.url)
    node.apply(schedule("large", YEARLY))
    once(node, run_now(node, "large"), "succeeded")
    assert [request.path for request in receiver.requests()].count("/api/workflow") == 1


def test_an_input_that_conductor_cannot_take_fails_the_run(start_node, receiver):
    node = start_node("--conductor-url", receiver.on("", Reply(body=b"id-1")))
    node.apply(document("listed", None, target={"conductor": {"name": "w"}}, input="${ [.id] }"))
    run_now(node, "test.listed")
    assert "must give an object" in node.wait_for_runs("test.listed", "failed")[0]["reason"]
    assert receiver.requests() == []


def test_a_trace_header_goes_on_to_conductor(start_node, receiver):
    trace = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"
    node = start_node("--conductor-url", receiver.on("", Reply(body=b"id-1")))
    node.apply(document("traced", {"on": {"any": []}}, target={"conductor": {"name": "w"}}))
    node.call("POST", "/api/v1/events", cloud_event("ping"), headers={"traceparent": trace})
    assert receiver.wait_for()[0].headers["traceparent"] == trace

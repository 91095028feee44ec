"""`downbeat.retry` and `downbeat.timeout` on workflows that the built-in runner executes."""

import threading
from collections import Counter
from datetime import datetime

from harness import Receiver, Reply, document, eventually, schedule
from harness.flows import call, ended, run_now

RETRY = {"attempts": 5}
NEVER_DUE = "0 0 0 1 1 *"


def keys(receiver, prefix):
    return [request.headers["idempotency-key"] for request in receiver.requests(prefix)]


def waiting(node, run_id):
    """The run, once it has been put aside after a failed attempt."""

    def put_aside():
        run = node.get(f"/api/v1/runs/{run_id}")
        return run.get("wakesAt") and run.get("failedAttempts") and run

    return eventually(put_aside, "the run to wait for its next attempt")


def test_a_run_resumes_at_the_failed_call_after_a_restart(start_node, store, receiver):
    def echo(request):
        return Reply(body=request.json)

    pay = receiver.on("/pay", echo, Reply(503, headers={"Retry-After": "2"}))
    branches = [
        {"pay": call(pay, "${ [$item, $context.done] }")},
        {"pack": call(receiver.on("/pack", echo), "${ $item }")},
    ]
    both = {"fork": {"branches": branches}, "export": {"as": "$context | .done += [$item]"}}
    loop = {"for": {"in": "${ [1, 2, 3] }"}, "do": [{"both": both}]}
    node = start_node(store=store)
    node.apply(document("orders", None, do=[{"each": loop}], retry={"maxAge": "PT1H"}))
    run_id = run_now(node, "test.orders")

    run = waiting(node, run_id)
    failed_at = datetime.fromisoformat(run["failedAttempts"][-1]["at"])
    assert (datetime.fromisoformat(run["wakesAt"]) - failed_at).total_seconds() >= 2
    assert run["state"] == "running" and "answered 503" in run["reason"]
    shown = eventually(lambda: "Waits until" in (text := node.cli("runs", "show", run_id).stdout) and text, "the wait")
    assert f"/pay: POST {pay} answered 503" in shown.partition("Failed attempts")[2]
    node.kill()
    receiver.on("/pay", Reply(429), echo)
    node.start()

    run = ended(node, run_id)
    assert (run["state"], run["reason"], run["output"]) == ("succeeded", None, [[3, [1, 2]], 3])
    assert [failure["attempt"] for failure in run["failedAttempts"]] == list(range(1, run["attempts"]))
    first, second, third = Counter(keys(receiver, "/pay")).values()
    assert (first, third) == (1, 1) and second >= run["attempts"] >= 3
    assert [request.json for request in receiver.requests("/pay")] == [[1, None], *[[2, [1]]] * second, [3, [1, 2]]]
    assert [request.json for request in receiver.requests("/pack")] == [1, 2, 3]


def test_which_failures_are_tried_again_and_when_a_run_gives_up(start_node, store, receiver):
    def asking(name, *replies, **options):
        return document(name, None, do=[{"ask": call(receiver.on(f"/{name}", *replies))}], **options)

    node = start_node(store=store)
    caught = {"try": [{"ask": call(receiver.on("/caught", Reply(503)))}], "catch": {}}
    later = Reply(503, headers={"Retry-After": "3600"})
    node.apply(
        *(asking(f"s{status}", Reply(status), Reply(), retry=RETRY) for status in (408, 425, 429, 500, 400, 409)),
        asking("plain", Reply(503), Reply()),
        asking("conflict", Reply(502), Reply(409), Reply(), retry=RETRY),
        asking("counted", Reply(503), retry={"attempts": 2}),
        asking("aged", later, retry={"maxAge": "PT1M"}),
        asking("timed", later, retry=RETRY, timeout="PT2S"),
        document("caught", None, do=[{"guard": caught}], retry=RETRY),
    )
    expected = dict.fromkeys(("s408", "s425", "s429", "s500"), (2, None)) | {
        "s400": (1, "answered 400"),
        "s409": (1, "answered 409"),
        "plain": (1, "answered 503"),
        "conflict": (3, None),
        "counted": (2, "gave up after attempt 2: POST"),
        "aged": (1, "gave up after attempt 1, as no other could start by"),
        "timed": (1, "timed out"),
        "caught": (1, None),
    }

    runs = {name: run_now(node, f"test.{name}") for name in expected}

    for name, (requests, reason) in expected.items():
        run = ended(node, runs[name])
        assert (run["state"], len(keys(receiver, f"/{name}"))) == ("failed" if reason else "succeeded", requests), name
        assert (reason or "") in (run["reason"] or ""), name


def test_a_server_that_is_down_a_token_and_an_openapi_document_are_waited_for(node, receiver):
    with Receiver() as down:
        pass
    api = {"openapi": "3.0.0", "servers": [{"url": down.url}], "paths": {"/pets": {"get": {"operationId": "list"}}}}
    receiver.on("/oauth2/token", Reply(503), Reply(body={"access_token": "issued"}))
    arguments = {
        "document": {"endpoint": receiver.on("/api.json", Reply(502), Reply(body=api))},
        "operationId": "list",
        "authentication": {"oauth2": {"authority": receiver.url, "client": {"id": "a", "secret": "b"}}},
    }
    node.apply(document("pets", None, do=[{"list": {"call": "openapi", "with": arguments}}], retry={"maxAge": "PT1H"}))
    run_id = run_now(node, "test.pets")
    eventually(lambda: "could not connect" in (node.get(f"/api/v1/runs/{run_id}")["reason"] or ""), "the refusal")

    with Receiver(down.port) as back:
        run = ended(node, run_id)

    assert run["state"] == "succeeded"
    assert [request.headers["authorization"] for request in back.requests()] == ["Bearer issued"]
    assert [request.path for request in receiver.requests()] == ["/api.json"] * 2 + ["/oauth2/token"] * 2


def test_a_schedule_that_starts_another_document_uses_its_own_retry_or_else_the_documents(node, receiver):
    def starting(name, workflow, **options):
        return schedule(name, NEVER_DUE, **options) | {"startWorkflowRequest": {"name": workflow}}

    tasks = [{"ask": call(receiver.on("/ask", Reply(503)))}]
    node.apply(
        document("plain", None, do=tasks),
        document("patient", None, do=tasks, retry={"attempts": 3}),
        document("targeting", None, target={"workflow": {"name": "test.plain"}}, retry={"attempts": 2}),
        starting("requesting", "test.plain", retry={"attempts": 2}),
        starting("overriding", "test.patient", retry={"attempts": 2}),
        starting("inheriting", "test.patient"),
    )
    expected = {"test.targeting": 2, "requesting": 2, "overriding": 2, "inheriting": 3}

    runs = {name: run_now(node, name) for name in expected}

    for name, attempts in expected.items():
        assert f"gave up after attempt {attempts}:" in ended(node, runs[name])["reason"]
        assert sum(key.startswith(runs[name]) for key in keys(receiver, "/ask")) == attempts


def test_a_run_that_waits_to_try_again_can_be_cancelled(node, receiver):
    ask = call(receiver.on("/ask", Reply(503, headers={"Retry-After": "3600"})))
    node.apply(document("patient", None, do=[{"ask": ask}], retry=RETRY))
    run_id = run_now(node, "test.patient")
    waiting(node, run_id)

    node.post(f"/api/v1/runs/{run_id}/cancel")

    assert (ended(node, run_id)["state"], len(receiver.requests())) == ("cancelled", 1)


def test_a_call_that_is_still_at_work_after_a_kill_does_not_fail_its_run(node, receiver):
    over = threading.Event()
    ask = receiver.on("/ask", Reply(until=over), Reply(409), Reply(body=7))
    node.apply(document("slow", None, do=[{"ask": call(ask)}]))
    run_id = run_now(node, "test.slow")
    node.wait_for_runs("test.slow", "running")
    receiver.wait_for(1)

    node.kill()
    node.start()
    over.set()

    assert ended(node, run_id)["output"] == 7
    assert list(Counter(keys(receiver, "/ask")).values()) == [3]


def test_a_revoked_token_is_replaced_without_failing_the_run(node, receiver):
    receiver.on("/oauth2/token", *(Reply(body={"access_token": token}) for token in ("first", "second")))
    oauth2 = {"authority": receiver.url, "client": {"id": "a", "secret": "b"}}
    ask = call({"uri": receiver.on("/ask", Reply(), Reply(401), Reply()), "authentication": {"oauth2": oauth2}}, "x")
    node.apply(document("signed", None, do=[{"before": ask}, {"after": ask}]))

    assert ended(node, run_now(node, "test.signed"))["state"] == "succeeded"
    sent = [(request.headers["authorization"], request.json) for request in receiver.requests("/ask")]
    assert sent == [("Bearer first", "x"), ("Bearer first", "x"), ("Bearer second", "x")]


def test_calls_that_take_over_a_minute(node, receiver):
    """No setting shortens a call's minute, so all that depends on it shares one."""
    late, hour = Reply(delay=63), {"timeout": {"after": "PT1H"}}

    def asking(name, *replies):
        return [{"ask": call(receiver.on(f"/{name}", *replies))}]

    node.apply(
        document("schedule", None, do=asking("schedule", late), timeout="PT1H"),
        document("workflow", None, do=asking("workflow", late)) | hour,
        document("task", None, do=[{"around": {"do": asking("task", late)} | hour}]),
        document("plain", None, do=asking("plain", late)),
        document("allow", None, do=asking("allow", late, Reply(409), Reply()), retry=RETRY),
        document("skip", None, do=asking("skip", late), retry=RETRY, overlap="skip"),
    )
    runs = {name: run_now(node, f"test.{name}") for name in ("schedule", "workflow", "task", "plain", "allow", "skip")}

    receiver.wait_for(3, "/allow", timeout=120)

    reasons = {name: ended(node, run_id)["reason"] for name, run_id in runs.items()}
    assert "no reply in 60 seconds" in reasons.pop("plain")
    assert "the call may have run" in reasons.pop("skip")
    assert set(reasons.values()) == {None}
    assert Counter(request.path for request in receiver.requests()) == {f"/{name}": 1 for name in runs} | {"/allow": 3}


def test_a_call_that_hangs_past_its_own_timeout_is_tried_again(node, receiver):
    def hanging(name, **options):
        hang = call(receiver.on(f"/{name}", Reply(until=answer), Reply(until=answer), Reply()))
        node.apply(document(name, None, do=[{"hang": hang | {"timeout": {"after": "PT2S"}}}], retry=RETRY, **options))
        return run_now(node, f"test.{name}")

    answer = threading.Event()
    free, exclusive = (ended(node, run_id) for run_id in [hanging("allow"), hanging("skip", overlap="skip")])
    answer.set()

    assert (free["state"], len(keys(receiver, "/allow"))) == ("succeeded", 3)
    assert "may have run" in exclusive["reason"] and len(keys(receiver, "/skip")) == 1

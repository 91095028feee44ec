"""Listing, completing, cancelling and retrying runs, on both stores."""

from datetime import datetime

from harness import Reply, document, http_target, schedule
from harness.flows import run_now

YEARLY = "0 0 0 1 1 *"
RUNS = "/api/v1/runs"


def ids(runs):
    return [run["id"] for run in runs]


def test_runs_are_listed_newest_first_even_after_their_schedule_is_gone(start_node, store, receiver):
    node = start_node(store=store)
    good, bad = schedule("good", YEARLY, receiver.url), schedule("bad", YEARLY, receiver.on("/bad", Reply(400)))
    node.apply(good, bad)
    made = [run_now(node, name) for name in ("good", "bad", "good")]
    node.wait_for_runs("good", count=2)
    node.call("DELETE", "/api/v1/schedules/good")
    assert ids(node.runs("good")) == [made[2], made[0]]
    node.apply(good)
    made.append(run_now(node, "good"))
    node.wait_for_runs("good", count=3)
    node.wait_for_runs("bad", "failed")

    for limit in (1, 2, 100):
        assert ids(node.items(RUNS, limit=limit, schedule="", state="")) == made[::-1]
        assert ids(node.items(RUNS, limit=limit, schedule="good")) == [made[3], made[2], made[0]]
        assert ids(node.items(RUNS, limit=limit, state="succeeded")) == [made[3], made[2], made[0]]
        assert ids(node.items(RUNS, limit=limit, state="failed")) == [made[1]]
    assert node.runs("good", "failed") == node.runs("never") == node.items(RUNS, to="2020-01-01T00:00:00Z") == []
    newest = node.get(f"{RUNS}/{made[3]}")
    assert ids(node.items(RUNS, **{"from": newest["scheduledAt"]})) == [made[3]]


def test_a_run_shows_its_input_its_attempts_and_its_steps(start_node, store, receiver):
    node = start_node(store=store)
    request = {"startWorkflowRequest": {"name": "x", "input": {"big": 2**70}}}
    node.apply(schedule("twice", YEARLY, receiver.on("/", Reply(500), Reply())) | request, document("own", None))
    twice, own = run_now(node, "twice"), run_now(node, "test.own")
    node.wait_for_runs("twice")
    run, (first, second) = node.get(f"{RUNS}/{twice}"), receiver.requests()
    assert (run["attempts"], run["input"], run["input"]["big"]) == (2, second.json, 2**70)
    assert ["500" in attempt["reason"] for attempt in run["failedAttempts"]] == [True]
    assert first.at < datetime.fromisoformat(run["startedAt"]).timestamp() <= second.at

    node.wait_for_runs("test.own")
    run = node.get(f"{RUNS}/{own}")
    assert ([step["name"] for step in run["steps"]], run["output"]) == (["finish"], {"finished": True})


def test_only_the_runs_own_token_completes_it(start_node, store, receiver):
    node = start_node(store=store)
    node.apply(schedule("job", YEARLY, target=http_target(receiver.url, completion="callback")))
    for _ in range(3):
        run_now(node, "job")
    (url, token), (second_url, second), (third_url, third) = (
        (start.headers["ce-callbackurl"], start.headers["ce-callbacktoken"]) for start in receiver.wait_for(3)
    )
    done = {"state": "succeeded"}
    for wrong in ({}, {"params": {"token": second}}, {"headers": {"Authorization": "Bearer nonsense"}}):
        assert node.http.post(url, json=done, **wrong).status_code == 401
    assert node.http.post(url, json={"state": "done"}, params={"token": token}).status_code == 400
    assert node.runs("job", "succeeded") == []

    assert node.call("POST", url, done, headers={"Authorization": f"Bearer {token}"})["state"] == "succeeded"
    assert node.call("POST", second_url, done, params={"token": second})["state"] == "succeeded"
    assert node.post(third_url, {"state": "failed", "reason": "no disk", "token": third})["reason"] == "no disk"
    assert node.http.post(third_url, json=done | {"token": third}).status_code == 409
    assert token not in node.log + node.http.get(url.removesuffix("/complete")).text


def test_runs_are_cancelled_and_retried_singly_and_in_bulk(start_node, store, receiver):
    node = start_node(store=store)
    node.apply(*(schedule(name, YEARLY, target=http_target(receiver.url, completion="callback")) for name in "ab"))
    made, other = [run_now(node, "a") for _ in range(4)], run_now(node, "b")
    node.wait_for_runs("a", "running", 4)

    assert node.post(f"{RUNS}/{made[0]}/cancel")["state"] == "cancelled"
    assert node.http.post(f"{RUNS}/{made[0]}/cancel").status_code == 409
    request = {"filter": {"schedule": "a", "state": "running", "limit": 2}}
    page = node.post(f"{RUNS}/cancel", request)
    assert ids(page["items"]) == made[2:]
    request["filter"]["cursor"] = page["next"]
    assert node.post(f"{RUNS}/cancel", request) == {"items": [{"id": made[1]}], "next": None}

    retry = node.post(f"{RUNS}/{made[0]}/retry")
    assert (retry["cause"], retry["retryOf"]) == ("retry", made[0])
    results = node.post(f"{RUNS}/retry", {"ids": [*made, other]})["items"]
    assert [result.get("problem", {}).get("status") for result in results] == [409, None, None, None, 409]
    retries = [retry["id"], *(result["retriedAs"] for result in results[1:4])]
    assert ids(node.wait_for_runs("a", "running", 4)) == retries[::-1]

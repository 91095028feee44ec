"""Calls that take long or get no answer, and what a cancel, a handover or a shutdown does to them."""

import socket
import threading
from collections import Counter
from pathlib import Path

import pytest

from cluster.nodes import Cluster
from harness import Receiver, Reply, consistently, document, eventually, http_target, reserve_port, schedule
from harness.flows import call, ended, run_now

YEARLY = "0 0 0 1 1 *"
# Enough schedules that some are in the half of the shards that a second node takes.
MANY = 16
ELEVEN_MINUTES = 660


@pytest.fixture
def answer():
    """Set it to let go the replies that wait for it."""
    event = threading.Event()
    yield event
    event.set()


def sends(receiver):
    return Counter(request.headers["idempotency-key"] for request in receiver.requests())


def shown(node, run_id):
    return node.get(f"/api/v1/runs/{run_id}")


def test_a_call_may_take_minutes_and_is_kept_alive(node, receiver, answer):
    node.apply(schedule("job", YEARLY, receiver.on("/", Reply(until=answer))))
    run_id = run_now(node, "job")
    receiver.wait_for()

    def has_keep_alive_timer():
        rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()]
        return any(row[2].endswith(f":{receiver.port:04X}") and row[5].startswith("02:") for row in rows)

    eventually(has_keep_alive_timer, "keep-alive probes")
    assert "[default: 10m]" in node.cli("serve", "--help").stdout.partition("--request-timeout")[2].split("--")[0]
    consistently(lambda: node.metric("downbeat_backlog_age_seconds") == 0, "a call not counting as a backlog")
    answer.set()
    assert ended(node, run_id)["attempts"] == 1


def test_an_unanswered_start_is_sent_three_times_or_under_an_overlap_rule_once(start_node, store, receiver, answer):
    node, url = start_node("--request-timeout", "1s", store=store), receiver.on("/", Reply(until=answer))
    rules = {"allow": 3, "skip": 1, "bufferOne": 1, "bufferAll": 1}
    node.apply(*(schedule(rule, YEARLY, url, overlap=rule) for rule in rules))
    node.apply(schedule("twice", YEARLY, url, retry={"attempts": 2}), schedule("timed", YEARLY, url, timeout="PT2S"))
    expected = {run_now(node, name): count for name, count in (rules | {"twice": 2, "timed": 1}).items()}

    for run in (ended(node, run_id) for run_id in expected):
        assert (run["state"], run["reason"].endswith("it may have run")) == ("failed", True), run

    assert sends(receiver) == expected
    assert node.metric("downbeat_attempts_total", outcome="unanswered") == sum(expected.values())
    assert "is failing" not in node.log, "slow calls opened the breaker"


def test_a_wait_that_runs_out_in_the_handshake_is_not_unanswered(start_node, stack):
    silent = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    node = start_node("--request-timeout", "300ms")
    url = f"https://127.0.0.1:{silent.getsockname()[1]}"
    node.apply(schedule("job", YEARLY, url, overlap="skip", retry={"attempts": 2}))

    assert ended(node, run_now(node, "job"))["reason"] == "gave up after attempt 2: could not connect within 300ms"


def test_a_closed_connection_is_sent_again_and_a_409_to_that_is_waited_out(start_node, store, receiver):
    node, busy = start_node(store=store), receiver.on("/busy", Reply(hang_up=True), Reply(409), Reply(409), Reply())
    node.apply(schedule("busy", YEARLY, busy, overlap="skip"))
    node.apply(schedule("refused", YEARLY, receiver.on("/refused", Reply(409))))
    busy, refused = run_now(node, "busy"), run_now(node, "refused")

    assert [ended(node, run_id)["state"] for run_id in (busy, refused)] == ["succeeded", "failed"]
    assert sends(receiver) == {busy: 4, refused: 1}


def test_a_start_is_sent_again_after_a_kill_and_a_409_to_that_is_waited_out(start_node, store, receiver, answer):
    node = start_node(store=store)
    node.apply(schedule("job", YEARLY, receiver.on("/", Reply(until=answer), Reply(409), Reply()), overlap="skip"))
    run_id = run_now(node, "job")
    receiver.wait_for()
    node.kill()
    node.start()

    assert (ended(node, run_id)["state"], sends(receiver)) == ("succeeded", {run_id: 3})


def test_a_callback_ends_an_unanswered_run(start_node, store, receiver, answer):
    node = start_node("--request-timeout", "1s", store=store)
    target = http_target(receiver.on("/", Reply(until=answer)), completion="callback")
    node.apply(schedule("job", YEARLY, overlap="skip", target=target))
    node.apply(schedule("silent", YEARLY, overlap="skip", target=target, timeout="PT3S"))
    run_id = run_now(node, "job")
    [start], silent = receiver.wait_for(), run_now(node, "silent")

    reason = ended(node, silent)["reason"]
    assert reason.startswith("timed out") and reason.endswith("it may have run")
    assert ended(node, run_now(node, "job"))["state"] == "skipped"
    node.post(start.headers["ce-callbackurl"], {"state": "succeeded", "token": start.headers["ce-callbacktoken"]})

    run = shown(node, run_id)
    assert (run["state"], run["reason"], sends(receiver)) == ("succeeded", None, {run_id: 1, silent: 1})


def test_a_slow_trial_does_not_keep_a_target_closed(node, stack, answer):
    port = reserve_port()
    node.apply(schedule("job", YEARLY, f"http://127.0.0.1:{port}"))
    for _ in range(6):
        run_now(node, "job")
    eventually(lambda: node.metric("downbeat_open_breakers") == 1, "the breaker to open")

    receiver = Receiver(port)
    receiver.on("/", Reply(until=answer), Reply())
    stack.enter_context(receiver)

    node.wait_for_runs("job", count=5, timeout=25)


@pytest.mark.parametrize("how", ["cancel", "delete"])
def test_the_next_run_does_not_overlap_the_call_of_a_cancelled_one(start_node, store, receiver, answer, how):
    node = start_node(store=store)
    job = schedule("job", YEARLY, receiver.on("/", Reply(until=answer)), overlap="bufferAll")
    node.apply(job)
    first = run_now(node, "job")
    receiver.wait_for()

    if how == "cancel":
        node.post("/api/v1/runs/cancel", {"ids": [first]})
    else:
        node.call("DELETE", "/api/v1/schedules/job")
        node.apply(job)
    second = run_now(node, "job")

    consistently(lambda: len(receiver.requests()) == 1, "one call at a time", seconds=1)
    answer.set()
    assert [ended(node, run_id)["state"] for run_id in (first, second)] == ["cancelled", "succeeded"]
    assert sends(receiver) == {first: 1, second: 1}


def test_a_run_that_has_its_turn_is_cancelled_on_hold_too(start_node, store, receiver):
    node = start_node(store=store)
    node.apply(schedule("job", YEARLY, receiver.on("/", Reply(503)), overlap="skip"))
    run_id = run_now(node, "job")
    receiver.wait_for()
    node.post("/api/v1/hold")
    eventually(lambda: shown(node, run_id)["nextAttemptAt"] < node.get("/api/v1/status")["now"], "the run to be due")

    assert node.cli("runs", "cancel", run_id).stdout == f"Cancelled {run_id}\n"


def test_a_start_that_a_shutdown_cuts_off_is_unanswered(start_node, store, receiver, answer):
    node, url = start_node("--drain", "1s", store=store), receiver.on("/", Reply(until=answer))
    node.apply(schedule("skip", YEARLY, url, overlap="skip", timeout="PT12S"), schedule("allow", YEARLY, url))
    exclusive, free = run_now(node, "skip"), run_now(node, "allow")
    receiver.wait_for(2)

    node.restart()

    assert all("shut down" in shown(node, run_id)["reason"] for run_id in (exclusive, free))
    assert ended(node, run_now(node, "skip"))["state"] == "skipped"
    run = ended(node, exclusive)
    assert (run["state"], run["reason"].endswith("it may have run")) == ("failed", True)
    assert sends(receiver) == {exclusive: 1, free: 1}


def test_what_a_shutdown_cut_off_goes_on_once_its_wait_is_over(start_node, receiver, answer):
    node = start_node("--drain", "1s", clock_offset=0)
    node.apply(
        schedule("start", YEARLY, receiver.on("/start", Reply(until=answer), Reply())),
        document("flow", None, do=[{"slow": call(receiver.on("/flow", Reply(until=answer), Reply()))}]),
    )
    runs = [run_now(node, name) for name in ("start", "test.flow")]
    receiver.wait_for(2)

    node.restart()
    consistently(lambda: len(receiver.requests()) == 2, "the wait")
    node.set_clock(ELEVEN_MINUTES)

    assert [ended(node, run_id)["state"] for run_id in runs] == ["succeeded"] * 2
    assert list(sends(receiver).values()) == [2, 2]


def test_a_workflow_that_a_shutdown_cut_off_waits_only_as_long_as_its_call_would_have(start_node, receiver, answer):
    node = start_node("--drain", "1s", clock_offset=0)
    node.apply(document("flow", None, do=[{"slow": call(receiver.on("/", Reply(until=answer), Reply()))}]))
    run_id = run_now(node, "test.flow")
    receiver.wait_for()

    node.restart()
    consistently(lambda: len(receiver.requests()) == 1, "the wait")
    node.set_clock(61)

    assert ended(node, run_id)["state"] == "succeeded"


def test_a_call_that_a_shutdown_cuts_off_is_sent_again_only_if_runs_may_overlap(start_node, store, receiver, answer):
    def flow(name, **options):
        slow = call(receiver.on(f"/{name}", Reply(until=answer), Reply())) | {"timeout": {"after": "PT8S"}}
        node.apply(document(name, None, do=[{"slow": slow}], **options))
        return run_now(node, f"test.{name}")

    node = start_node("--drain", "1s", store=store)
    runs = [flow("skip", overlap="skip"), flow("once", retry={"attempts": 1}), flow("allow")]
    receiver.wait_for(3)

    node.restart()

    assert all("shut down" in shown(node, run_id)["reason"] for run_id in runs)
    *failed, repeated = (ended(node, run_id) for run_id in runs)
    assert [(run["state"], run["reason"].endswith("it may have run")) for run in failed] == [("failed", True)] * 2
    assert (repeated["state"], repeated["attempts"]) == ("succeeded", 2)
    assert "shut down" in repeated["failedAttempts"][0]["reason"]
    assert [len(receiver.requests(path)) for path in ("/skip", "/once", "/allow")] == [1, 1, 2]


def start_long_calls(node, receiver, answer, **options):
    """Starts, and workflows that fork into a long call and a branch that reaches checkpoints. Returns the run ids."""
    url = receiver.on("/long", Reply(until=answer))
    branches = [{"long": call(url)}, {"other": call(receiver.url + "/other")}]
    node.apply(*(schedule(f"start-{n}", YEARLY, url, overlap="skip", **options) for n in range(MANY)))
    node.apply(*(document(f"flow-{n}", None, do=[{"both": {"fork": {"branches": branches}}}]) for n in range(MANY)))
    runs = [run_now(node, f"{kind}-{n}") for kind in ("start", "test.flow") for n in range(MANY)]
    receiver.wait_for(2 * MANY, "/long")
    receiver.wait_for(MANY, "/other")
    return runs


def test_a_node_that_joins_leaves_long_calls_to_the_node_that_made_them(start_node, database, receiver, answer):
    first, other = start_node("--request-timeout", "1s", store=database), threading.Event()
    receiver.on("/other", Reply(until=other))
    runs = start_long_calls(first, receiver, answer, timeout="PT10M")

    Cluster([first, start_node("--request-timeout", "1s", store=database)]).wait_balanced()
    other.set()

    consistently(lambda: max(sends(receiver).values()) == 1, "each call being sent once", seconds=3)
    answer.set()
    assert {ended(first, run_id)["state"] for run_id in runs} == {"succeeded"}
    assert max(sends(receiver).values()) == 1


@pytest.mark.parametrize("drain", ["1s", "2m"])
def test_a_node_that_leaves_does_not_have_its_long_calls_sent_again(start_node, database, receiver, answer, drain):
    first = start_node("--drain", drain, "--request-timeout", "1m", store=database)
    runs = start_long_calls(first, receiver, answer)
    eventually(lambda: sum(bool(shown(first, run_id)["steps"]) for run_id in runs) == MANY, "the checkpoints")
    second = start_node(store=database)

    first.child.terminate()

    eventually(lambda: second.metric("downbeat_shards_held") == 256, "the handover")
    consistently(lambda: max(sends(receiver).values()) == 1, "each call being sent once", seconds=4)
    answer.set()
    assert first.child.wait(60) == 0
    if drain == "2m":
        assert {ended(second, run_id)["state"] for run_id in runs} == {"succeeded"}
    consistently(lambda: max(sends(receiver).values()) == 1, "each call being sent once", seconds=1)


def test_a_node_that_leaves_passes_a_fork_on_only_when_all_its_calls_are_over(start_node, database, receiver, answer):
    first, other = start_node("--drain", "2m", store=database), threading.Event()
    short = [{"other": call(receiver.on("/other", Reply(until=other)))}, {"next": call(receiver.url + "/next")}]
    branches = [{"long": call(receiver.on("/long", Reply(until=answer)))}, {"short": {"do": short}}]
    first.apply(document("flow", None, do=[{"both": {"fork": {"branches": branches}}}]))
    run_id = run_now(first, "test.flow")
    receiver.wait_for(2)
    second = start_node(store=database)
    first.child.terminate()
    eventually(lambda: second.metric("downbeat_shards_held") == 256, "the handover")

    other.set()

    eventually(lambda: shown(second, run_id)["steps"], "the checkpoint")
    consistently(lambda: len(receiver.requests()) == 2, "no further call", seconds=2)
    answer.set()
    assert first.child.wait(60) == 0
    assert ended(second, run_id)["state"] == "succeeded"
    assert list(sends(receiver).values()) == [1, 1, 1]


def test_long_calls_are_sent_again_at_once_if_their_node_dies_after_the_handover(
    start_node, database, receiver, answer
):
    first = start_node(store=database)
    runs = start_long_calls(first, receiver, answer)
    second = start_node(store=database)
    Cluster([first, second]).wait_balanced()
    receiver.on("/long", Reply())

    first.kill()

    assert {ended(second, run_id)["state"] for run_id in runs} == {"succeeded"}
    assert len(receiver.requests("/long")) == 4 * MANY

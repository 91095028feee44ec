"""Pruning, holds, deletes and restarts neither lose a run nor repeat one."""

import json
import threading
from datetime import UTC, datetime

from harness import Reply, consistently, document, downbeat, eventually, schedule
from harness.flows import call, ended, run_now

YEARLY = "0 0 0 1 1 *"


def backfill(node, name, first_year, last_year, *options):
    span = ("--from", f"{first_year}-01-01T00:00:00Z", "--to", f"{last_year}-01-01T00:00:00Z")
    return node.cli("schedule", "backfill", name, *span, *options).stdout


def test_a_slot_that_was_run_again_is_not_retried_once_that_run_is_pruned(start_node, store, receiver):
    node = start_node("--history-per-schedule", "3", store=store)
    node.apply(schedule("job", YEARLY, receiver.on("/", Reply(400), Reply(400), Reply())))
    backfill(node, "job", 2000, 2001)
    untouched, repeated = (run["id"] for run in node.wait_for_runs("job", "failed", 2))
    backfill(node, "job", 2000, 2000, "--rerun")
    [repeat] = node.wait_for_runs("job")
    backfill(node, "job", 2002, 2020)
    eventually(lambda: node.http.get(f"/api/v1/runs/{repeat['id']}").status_code == 404, "the pruning")

    refusal = node.http.post(f"/api/v1/runs/{repeated}/retry")

    assert refusal.status_code == 409 and repeat["id"] in refusal.text
    assert node.post(f"/api/v1/runs/{untouched}/retry")["retryOf"] == untouched


def test_a_hold_does_not_use_up_the_time_of_runs_that_have_been_tried(start_node, store, receiver):
    node, url = start_node(store=store), receiver.on("/", Reply(503))
    ask, aged, timed = [{"ask": call(url)}], {"retry": {"maxAge": "PT6S"}}, {"timeout": "PT6S"}
    definitions = [
        document("aged", None, url, **aged),
        document("timed", None, url, **timed),
        document("aged-flow", None, do=ask, **aged),
        document("timed-flow", None, do=ask, retry={"attempts": 50}, **timed),
        document("own-flow", None, do=ask, retry={"attempts": 50}) | {"timeout": {"after": "PT6S"}},
    ]
    node.apply(*definitions)
    runs = [run_now(node, f"test.{definition['document']['name']}") for definition in definitions]
    eventually(lambda: all(run["reason"] for run in node.runs()), "a failed attempt at each")
    node.cli("hold")
    consistently(lambda: not any(run["endedAt"] for run in node.runs()), "the hold", seconds=7)
    receiver.on("/", Reply())

    node.cli("release")

    assert [(run["state"], run["reason"]) for run in (ended(node, id) for id in runs)] == [("succeeded", None)] * 5


def test_a_delete_ends_the_retries_of_a_workflow_and_says_what_goes_on(start_node, store, receiver):
    node, answer = start_node(store=store), threading.Event()
    replies = {"resting": Reply(503, headers={"Retry-After": "600"}), "calling": Reply(503, until=answer)}
    for name, reply in replies.items():
        node.apply(document(name, None, do=[{"ask": call(receiver.on(f"/{name}", reply))}], retry={"maxAge": "PT1H"}))
    runs = [run_now(node, f"test.{name}") for name in replies]
    eventually(lambda: node.get(f"/api/v1/runs/{runs[0]}").get("wakesAt"), "the back-off")
    node.wait_for_runs("test.calling", "running")

    resting, calling = node.cli("schedule", "delete", "test.resting", "test.calling").stdout.splitlines()
    answer.set()

    assert resting == "Deleted test.resting." and "1 run under way will go on" in calling
    assert [ended(node, run_id)["reason"] for run_id in runs] == ["its schedule was deleted"] * 2
    assert len(receiver.requests()) == 2


def test_a_restart_with_the_same_files_undoes_no_save_or_delete(start_node, store):
    def served(cron):
        return json.dumps([document(name, {"cron": cron}) for name in ("fixed", "gone")])

    def sources():
        names = [found["name"] for found in node.items("/api/v1/schedules")]
        return {name: json.loads(node.schedule(name)["source"])["schedule"]["cron"] for name in names}

    node = start_node("jobs.json", store=store, files={"jobs.json": served("0 0 1 1 *")})
    node.apply(document("fixed", {"cron": "0 0 2 2 *"}))
    node.cli("schedule", "delete", "test.gone")

    node.restart()
    assert sources() == {"test.fixed": "0 0 2 2 *"}
    assert any("passed over" in line and "test.gone" in line for line in node.log.splitlines())

    node.write("jobs.json", served("0 0 3 3 *"))
    node.restart()
    assert sources() == {"test.fixed": "0 0 3 3 *", "test.gone": "0 0 3 3 *"}
    assert any("updated from" in line and "test.fixed" in line for line in node.log.splitlines())


def test_a_one_off_that_came_during_a_pause_is_shown_and_can_be_discarded(start_node, store, receiver):
    node, at = start_node(store=store), {"at": datetime.now(UTC).isoformat(timespec="seconds")}
    node.apply(*(schedule(name, None, receiver.url, schedule=at) | {"paused": True} for name in ("kept", "dropped")))

    assert "resuming runs it late" in node.cli("schedule", "get", "kept").stdout
    node.cli("schedule", "resume", "dropped", "--discard")
    node.cli("schedule", "resume", "kept")

    node.wait_for_runs("kept")
    assert [(run["state"], "discarded" in run["reason"]) for run in node.runs("dropped")] == [("missed", True)]
    assert len(receiver.requests()) == 1


def test_the_advice_of_backfill_and_backup(node, receiver, tmp_path):
    node.apply(schedule("job", YEARLY, receiver.on("/", Reply(400))))
    backfill(node, "job", 2000, 2000)
    node.wait_for_runs("job", "failed")

    assert "`downbeat runs retry` repeats failed runs" in backfill(node, "job", 2000, 2000)
    said = downbeat("backup", tmp_path / "backup.db", "--store", node.store)
    assert "begins on hold" in said.stdout + said.stderr


def test_validate_refuses_settings_in_metadata_that_nothing_reads(tmp_path):
    def refusal(metadata, task):
        definition = document("job", None, do=[{"outer": {"do": [{"inner": {"set": {"a": 1}, "metadata": task}}]}}])
        definition["document"]["metadata"] = metadata
        (tmp_path / "job.json").write_text(json.dumps(definition))
        return downbeat("validate", tmp_path / "job.json", expect=1).stderr

    assert "under document.metadata.downbeat.events" in refusal({"whilePaused": "skip"}, {})
    assert "downbeat schedule pause" in refusal({"paused": True}, {})
    assert "do[0].outer.do[0].inner.metadata.downbeat" in refusal({}, {"downbeat": {"retry": {"attempts": 2}}})

"""`status`, `runs`, `event`, `hold` and `release`, and how the client meets a server that will not serve it."""

import json

from harness import Certificates, Node, Reply, cloud_event, document, downbeat, eventually, reserve_port, schedule

YEARLY = "0 0 0 1 1 *"
TOKEN = "a-long-enough-token-for-the-tests"


def report(node, *arguments):
    return json.loads(node.cli(*arguments, "--json").stdout)


def test_three_commands_say_why_a_run_did_not_happen(node, receiver):
    url = receiver.on("/s", Reply(503), Reply(400, b"no such team"))
    node.apply(schedule("refused", YEARLY, url), schedule("resting", YEARLY), document("fine", None))
    node.cli("schedule", "pause", "resting", "--reason", "until the audit")
    node.cli("schedule", "run", "refused")
    run = node.wait_for_runs("refused", "failed")[0]

    status = node.cli("status", "--check").stdout
    failing, paused = (status.split(title)[1].splitlines()[1] for title in ("Failing schedules", "Paused schedules"))
    assert failing.startswith("refused") and "400" in failing and paused == "resting  until the audit"
    got = node.cli("schedule", "get", "refused").stdout
    assert "failing" in got and run["id"] in got and url in got
    assert run["reason"] in node.cli("runs", "list", "refused", "--state", "failed", "--since", "1h").stdout
    assert node.cli("runs", "list", "refused", "--until", "1h").stdout == ""
    shown = node.cli("runs", "show", run["id"]).stdout
    assert "503" in shown.split("Failed attempts")[1] and f"downbeat runs retry {run['id']}" in shown
    assert report(node, "runs", "show", run["id"])["input"]["_startedByScheduler"] == "refused"
    node.cli("runs", "list", "refusd", expect=3)

    stepped = report(node, "schedule", "run", "test.fine", "--wait")
    assert "/do/0/finish" in node.cli("runs", "show", stepped["id"]).stdout


def test_missed_slots_come_with_the_command_that_runs_them(node, receiver):
    node.apply(schedule("s", "* * * * * *", receiver.on("/s", Reply())))
    node.cli("hold")
    assert "downbeat release" in node.cli("status", "--check", expect=1).stdout
    assert "on hold" in node.cli("schedule", "get", "s").stdout
    eventually(lambda: "overdue" in node.cli("schedule", "get", "s").stdout, "an overdue slot", pause=0.5)
    node.cli("release")
    record = node.wait_for_runs("s", "missed")[0]
    assert node.cli("runs", "list", "s", "--state", "missed").stdout.rstrip().endswith(record["reason"])

    assert record["id"] in node.cli("status", "--check").stdout.split("Missed in the last 24 hours")[1]
    remedy = node.cli("runs", "show", record["id"]).stdout.split("downbeat ")[-1].split()
    assert f"{record['missed']['count']} slots" in node.cli(*remedy, "--wait").stdout


def test_runs_are_retried_and_cancelled_by_id_or_by_filter(node, receiver):
    refusing, failing = receiver.on("/refusing", Reply(400)), receiver.on("/failing", Reply(503))
    node.apply(schedule("a", YEARLY, refusing), schedule("b", YEARLY, refusing), schedule("c", YEARLY, failing))
    for name in "aaabcc":
        node.post(f"/api/v1/schedules/{name}/run")
    first, *rest = sorted(run["id"] for run in node.wait_for_runs("a", "failed", 3))
    node.wait_for_runs("b", "failed")
    receiver.on("/refusing", Reply())

    assert node.cli("runs", "retry", first).stdout.startswith(f"Retried {first} as ")
    assert "already retried" in node.cli("runs", "retry", first, expect=1).stderr
    by_filter = ["runs", "retry", "--state", "failed", "--schedule", "a"]
    assert node.cli(*by_filter, "--dry-run").stdout.split() == rest
    assert [each["id"] for each in report(node, *by_filter)["items"]] == rest
    node.wait_for_runs("a", count=3)
    assert node.cli(*by_filter).stdout == "Retried 0 runs.\n" and len(node.runs("b")) == 1

    node.cli("runs", "cancel", "--schedule", "c", expect=2)
    assert "pending, running" in node.cli("runs", "cancel", "--state", "failed", expect=1).stderr
    assert node.cli("runs", "cancel", "--state", "pending").stdout.endswith("Cancelled 2 runs.\n")
    assert len(node.runs("c", "cancelled")) == 2


def test_events_are_sent_traced_and_replayed(node):
    halves = [{"with": {"type": kind}, "correlate": {"order": {"from": "${ .data.n }"}}} for kind in ("paid", "packed")]
    node.apply(document("ship", {"on": {"all": halves}}))

    node.cli("event", "send", "--type", "paid", "--id", "a/1", "--data", '{"n": 7}', "--attribute", "team=x")
    eventually(lambda: "packed with order=7" in node.cli("event", "waiting", "test.ship").stdout, "a waiting event")
    assert "packed with order=7" in node.cli("event", "trace", "a/1").stdout
    assert "a/1" in node.cli("schedule", "get", "test.ship").stdout
    lines = "\n".join(json.dumps(event) for event in [cloud_event("packed", {"n": 7}), cloud_event("early", id="e")])
    assert node.cli("event", "send", "-", stdin=lines).stdout == "Sent 2 events.\n"
    run = node.wait_for_runs("test.ship")[0]
    assert f"run {run['id']}" in node.cli("event", "trace", "a/1").stdout
    assert report(node, "runs", "show", run["id"])["events"][0]["team"] == "x"

    [record] = eventually(lambda: report(node, "event", "aside", "--kind", "unmatched")["items"], "a set-aside event")
    assert "no filter matched" in node.cli("event", "trace", "e").stdout
    node.apply(document("late", {"on": {"one": {"with": {"type": "early"}}}}))
    node.cli("event", "replay", record["id"])
    node.wait_for_runs("test.late")
    assert "replayed" in node.cli("event", "aside").stdout

    node.cli("event", "trace", "unheard-of", expect=3)
    assert (
        "event 2 of the file"
        in node.cli("event", "send", "-", stdin=json.dumps([cloud_event("a"), {}]), expect=1).stderr
    )
    assert "JSON" in node.cli("event", "send", "--type", "a", "--data", "{", expect=1).stderr


def test_a_server_that_is_absent_or_another_program_gets_advice(receiver):
    absent = downbeat("status", "--server", f"127.0.0.1:{reserve_port()}", expect=4).stderr
    assert "downbeat serve" in absent and "DOWNBEAT_SERVER" in absent
    for reply in (Reply(200, b"<html>"), Reply(404, b"<html>"), Reply(hang_up=True)):
        server = receiver.on("/", reply)
        assert "Check --server" in downbeat("schedule", "get", "a", "--server", server, expect=4).stderr
    assert "write it like" in downbeat("status", "--server", "ftp://127.0.0.1", expect=1).stderr


def test_a_missing_or_wrong_token_gets_advice(start_node):
    node = start_node(token=TOKEN)
    assert "Pass one with --token" in downbeat("status", "--server", node.url, expect=5).stderr
    wrong = downbeat("runs", "list", "--server", node.url, "--token", "mistaken", expect=5).stderr
    assert "DOWNBEAT_TOKEN" in wrong and "mistaken" not in wrong
    assert json.loads(downbeat("status", "--server", f"{node.url}/api/", "--token", TOKEN, "-j").stdout)["node"][
        "ready"
    ]
    assert TOKEN not in node.cli("status", "--help").stdout


def test_a_private_authority_is_trusted_only_with_ca_file(stack, tmp_path):
    tls = Certificates(tmp_path)
    node = Node("--tls-cert", tls.certificate, "--tls-key", tls.key)
    stack.callback(node.close)
    node.start(wait=False)
    status = ["status", "--server", f"https://{node.address}"]

    eventually(lambda: downbeat(*status, "--ca-file", tls.ca), "a ready node")
    assert "--ca-file" in downbeat(*status, expect=4).stderr

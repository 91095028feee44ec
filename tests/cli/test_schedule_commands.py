"""`apply`, `schedule` and `calendar`."""

import json
import threading

from harness import Reply, document, eventually, schedule

YEARLY = "0 0 0 1 1 *"
DAY = ["--from", "2020-01-01T00:00:00Z", "--to", "2020-01-01T23:59:59Z"]


def report(node, *arguments):
    return json.loads(node.cli(*arguments, "--json").stdout)


def names(node, *filters):
    return [each["name"] for each in report(node, "schedule", "list", *filters)["items"]]


def test_applying_what_was_served_changes_nothing(start_node):
    header = "document: {dsl: '1.0.3', namespace: n, name: %s, version: '1.0.0'}\ndo:\n  - a: {set: {b: 1}}"
    files = {
        "defs/array.json": json.dumps([schedule("a", YEARLY), schedule("b", YEARLY)], indent=1),
        "defs/bare.json": json.dumps(schedule("c", YEARLY)),
        "defs/windows.json": "\ufeff" + json.dumps(schedule("d", YEARLY), indent=2).replace("\n", "\r\n") + "\r\n",
        "defs/stream.yaml": f"# Two.\n---\n{header % 'e'}\n---\n{header % 'f'}",
        "defs/z.yaml": f"# One.\n---\n{header % 'g'}\n\n",
        "defs/calendar.yaml": "calendar: {name: off, dates: [2027-12-25]}",
    }
    node = start_node("defs", files=files)

    assert node.cli("apply", "defs").stdout == "Applied: 8 unchanged\n"
    assert node.cli("schedule", "get", "n.g", "--source").stdout == files["defs/z.yaml"]


def test_apply_saves_all_or_nothing_and_points_a_refusal_at_its_file(node):
    node.write("defs/a.json", json.dumps(schedule("a", YEARLY)))
    node.write("defs/b.json", json.dumps(schedule("b", YEARLY, exclude=["off"]), indent=1))

    refusal = node.cli("apply", "defs", expect=1).stderr

    assert 'defs/b.json:8:3: "b": downbeat.exclude: there is no calendar named "off"' in refusal
    assert names(node) == []
    node.write("defs/off.yaml", "calendar: {name: off, description: Holidays, dates: [2027-12-25]}")
    assert node.cli("apply", "defs").stdout.endswith("Applied: 3 created\n")
    assert node.cli("calendar", "list").stdout.splitlines()[1].split() == ["off", "-", "1", "0", "Holidays"]
    assert "still excludes" in node.cli("calendar", "delete", "off", expect=1).stderr
    node.cli("schedule", "delete", "b")
    node.cli("calendar", "delete", "off")
    assert report(node, "calendar", "list")["items"] == []


def test_a_dry_run_shows_the_diff_the_next_runs_and_what_pruning_deletes(node):
    node.write("defs/a.json", json.dumps(schedule("a", YEARLY)))
    gone = node.write("defs/b.json", json.dumps(schedule("b", YEARLY)))
    node.cli("apply", "defs", "--set", "team")
    node.write("defs/a.json", json.dumps(schedule("a", "0 0 0 1 7 *")))
    gone.unlink()

    shown = node.cli("apply", "defs", "--set", "team", "--prune", "--dry-run").stdout

    assert f'-   "cronExpression": "{YEARLY}"' in shown and '+   "cronExpression": "0 0 0 1 7 *"' in shown
    now, after = (line for line in shown.splitlines() if "next runs" in line)
    assert now.count("-01-01T00:00:00Z") == after.count("-07-01T00:00:00Z") == 3
    assert "deleted b" in shown and names(node) == ["a", "b"]
    node.cli("apply", "defs", "--prune", expect=2)
    node.cli("apply", "defs", "--set", "team", "--prune")
    assert names(node) == ["a"]


def test_conductors_command_lines_work_with_only_the_program_renamed(node):
    node.apply(document("report", None))
    saved = {"name": "demo", "cronExpression": "* * * * * *", "startWorkflowRequest": {"name": "test.report"}}
    node.write("demo.json", json.dumps(saved | {"paused": False}))

    node.cli("schedule", "update", "demo.json", expect=3)
    assert "Its next run is at" in node.cli("schedule", "create", "demo.json").stdout
    assert "schedule update" in node.cli("schedule", "create", "demo.json", expect=1).stderr
    assert report(node, "schedule", "get", "demo")["nextRunTime"] > 0
    assert names(node) == names(node, "test.report") == ["demo", "test.report"] and names(node, "other") == []
    node.wait_for_runs("demo")
    assert "demo" in node.cli("schedule", "search", "-w", "test.report", "-s", "COMPLETED", "-c", 1).stdout
    assert node.cli("schedule", "search", "-w", "other").stdout == ""

    node.cli("schedule", "pause", "demo", "--reason", "migrating")
    assert names(node, "--paused") == ["demo"] and "migrating" in node.cli("schedule", "get", "demo").stdout
    node.cli("schedule", "resume", "demo")
    assert names(node, "--paused") == []
    node.cli("schedule", "pause", "demo")
    node.cli("schedule", "update", stdin=json.dumps(saved))
    assert not node.schedule("demo")["paused"]
    assert '"absent"' in node.cli("schedule", "delete", "absent", "demo", expect=3).stderr
    node.cli("schedule", "get", "demo", expect=3)
    assert [line.split()[2] for line in node.cli("audit", "demo", "-n", 2).stdout.splitlines()][1] == "delete"


def test_a_schedule_is_made_from_flags_and_any_name_can_be_operated(node):
    for name in ["a/b c?d#e%2F", "größe+日本", "search", "..."]:
        flags = ["-n", name, "-c", "0 0 12 ? * *", "-w", "hello"]
        node.cli("schedule", "create", *flags, "-p")
        node.cli("schedule", "update", *flags, "-i", '{"k": 1}', "--version", 2, "--zone", "Asia/Tokyo")
        saved = json.loads(report(node, "schedule", "get", name)["source"])
        assert saved["startWorkflowRequest"] == {"name": "hello", "input": {"k": 1}, "version": 2}
        assert report(node, "schedule", "pause", name)["zone"] == "Asia/Tokyo"
        node.cli("schedule", "delete", name)
    assert names(node) == []


def test_a_list_follows_its_pages(node):
    node.apply(*(schedule(f"s{number:04}", YEARLY) for number in range(1100)))
    assert len(node.cli("schedule", "list").stdout.splitlines()) == 1101
    assert names(node, "--search", "S109", "--limit", 2) == ["s1090", "s1091"]


def test_run_and_backfill_wait_and_fail_with_their_runs(node, receiver):
    node.apply(schedule("s", "0 0 0/6 1 1 *", receiver.on("/s", Reply())))

    assert "succeeded" in node.cli("schedule", "run", "s", "--wait").stdout
    assert "4 slots" in node.cli("schedule", "backfill", "s", *DAY, "--wait").stdout
    assert len(receiver.requests()) == 5
    assert "--rerun" in node.cli("schedule", "backfill", "s", *DAY).stdout

    receiver.on("/s", Reply(400))
    assert "400" in node.cli("schedule", "run", "s", "--wait", expect=1).stderr
    assert "4 runs of the backfill" in node.cli("schedule", "backfill", "s", *DAY, "--rerun", "--wait", expect=1).stderr


def test_a_backfill_shows_its_progress_and_can_be_cancelled(node, receiver):
    release = threading.Event()
    url = receiver.on("/s", Reply(), Reply(until=release))
    node.apply(schedule("s", "0 0 * 1 1 *", url, overlap="bufferAll"))
    started = report(node, "schedule", "backfill", "s", *DAY)

    eventually(lambda: "1 of 24 slots done" in node.cli("schedule", "backfill", "s").stdout, "the first slot")
    assert started["id"] in node.cli("schedule", "get", "s").stdout
    node.cli("schedule", "backfill", "s", "--cancel")
    release.set()

    eventually(lambda: report(node, "schedule", "backfill", "s")["items"] == [], "the backfill's end")
    assert "no backfill under way" in node.cli("schedule", "backfill", "s", "--cancel").stderr
    assert len(receiver.requests()) <= 2

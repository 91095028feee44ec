"""What differs between a terminal and a pipe."""

import json
import os
import re
import subprocess
import threading

from harness import Reply, Terminal, cloud_event, document, schedule
from harness.node import binary

YEARLY = "0 0 0 1 1 *"
# Sets the window's title, clears the screen in two ways, forges a line and reverses the text.
ACTIVE = "\x1b]0;title\x07\x1b[2J\x9b2J\rforged\u202e"


def screen(node, *arguments, expect=0, **env):
    with Terminal(*arguments, env={"DOWNBEAT_SERVER": node.url, **env}) as terminal:
        return terminal.finish(expect)


def without_colour(text):
    return re.sub(r"\x1b\[[0-9;]*m", "", text).replace("\r\n", "\n")


def test_colour_appears_only_on_a_terminal_and_moves_no_column(node):
    node.apply(document("a", None), schedule("日本", YEARLY) | {"paused": True})
    piped, coloured = node.cli("schedule", "list").stdout, screen(node, "schedule", "list")

    assert "\x1b[33mpaused" in coloured and "\x1b" not in piped
    assert without_colour(coloured) == piped and "\ntest.a  manual" in piped and "\n日本    paused" in piped
    assert "\x1b" not in screen(node, "schedule", "list", NO_COLOR="1")


def test_users_text_stays_inert(node):
    fail = {"raise": {"error": {"type": "https://example.com/e", "status": 500, "title": ACTIVE}}}
    trigger = {"on": {"one": {"with": {"type": "t"}}}}
    node.apply(json.dumps(document("d", trigger, do=[{"fail": fail}]) | {"x": "\x9b\u202e"}, ensure_ascii=False))
    node.send(cloud_event("t", ACTIVE))
    run = node.wait_for_runs("test.d", "failed")[0]["id"]
    node.cli("schedule", "pause", "test.d", "--reason", ACTIVE)
    faulty = node.write(f"{ACTIVE}.yaml", "name: \x9b2J\u202e\ndownbeat: 1")

    commands = [
        "status",
        "audit",
        "schedule get test.d",
        "schedule get test.d --source",
        "runs list",
        f"runs show {run}",
    ]
    screens = [screen(node, *command.split(), *flags) for command in commands for flags in ([], ["--json"])]
    screens += [screen(node, "validate", faulty, expect=1), screen(node, "schedule", "get", ACTIVE, expect=3)]
    screens += [screen(node, "preview", "--cron", ACTIVE, expect=2)]

    for shown in screens:
        assert "202e" in shown, shown
        assert not re.search("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202e]", without_colour(shown)), shown
    assert json.loads(node.cli("schedule", "get", "test.d", "--json").stdout)["pausedReason"] == ACTIVE


def test_deleting_asks_first(node):
    node.apply(schedule("a", YEARLY))
    for answer, code, left in [("\n", 1, 1), ("y\n", 0, 0)]:
        with Terminal("schedule", "delete", "a", "--server", node.url) as terminal:
            terminal.wait_for("Delete a? [y/N]")
            terminal.type(answer)
            terminal.finish(code)
        assert len(node.items("/api/v1/schedules")) == left


def test_a_backfill_draws_its_progress(node, receiver):
    release = threading.Event()
    node.apply(schedule("s", "0 0 0/8 1 1 *", receiver.on("/s", Reply(), Reply(until=release)), overlap="bufferAll"))
    day = ["--from", "2020-01-01T00:00:00Z", "--to", "2020-01-01T23:59:59Z"]
    with Terminal("schedule", "backfill", "s", *day, "--server", node.url) as terminal:
        terminal.wait_for("1/3")
        release.set()
        assert "The backfill has ended" in terminal.finish()


def test_follow_prints_each_change_once_and_outlives_a_restart(node, receiver):
    node.apply(schedule("s", YEARLY, receiver.on("/s", Reply()), retry={"attempts": 1}))
    before = node.post("/api/v1/schedules/s/run")["id"]
    node.wait_for_runs("s")
    with Terminal("runs", "list", "--follow", "--state", "succeeded", "--server", node.url) as terminal:
        terminal.wait_for(before)
        node.terminate()
        terminal.wait_for("Still trying")
        node.start()
        receiver.on("/s", Reply(400))
        failed = json.loads(node.cli("schedule", "run", "s", "--wait", "--json", expect=1).stdout)["id"]
        receiver.on("/s", Reply())
        after = node.post("/api/v1/schedules/s/run")["id"]
        terminal.wait_for(after)
        assert [terminal.screen.count(run) for run in (before, failed, after)] == [1, 0, 1]


def test_a_closed_pipe_ends_a_command_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    for command in ["preview --cron @daily", "preview --cron @daily --json", "completions zsh", "schema"]:
        done = subprocess.run([binary(), *command.split()], stdout=writer, stderr=subprocess.PIPE, check=False)
        assert (done.returncode, done.stderr) == (141, b"")
    os.close(writer)

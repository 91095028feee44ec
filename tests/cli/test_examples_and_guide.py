"""The files in examples/ and the commands of the getting-started page do what they say."""

import json
import re
import shlex
import subprocess

from harness import PROJECT, Reply, downbeat, eventually
from harness.node import binary
from harness.process import inherited_environment

EXAMPLES = PROJECT / "examples"
PLACEHOLDER = "http://127.0.0.1:9000"


def example(folder, service):
    """Its files, with the placeholder for the reader's own service pointed at the test's."""
    files = (EXAMPLES / folder).iterdir()
    return {f"examples/{folder}/{file.name}": file.read_text().replace(PLACEHOLDER, service) for file in files}


def test_every_example_is_valid_without_a_warning():
    found = json.loads(downbeat("validate", EXAMPLES, "--json").stdout)
    files = [file for file in EXAMPLES.rglob("*") if file.suffix in (".json", ".yaml", ".yml")]
    assert found["warnings"] == [] and found["passedOver"] == []
    assert len(found["schedules"]) + len(found["calendars"]) >= len(files) > 0


def test_the_alert_example_forwards_failures_misses_and_pauses(start_node, receiver):
    node = start_node("examples", files=example("alerts", receiver.on("/", Reply()).rstrip("/")))
    alerts = receiver.wait_for(3)
    kinds = sorted(alert.headers["ce-type"] for alert in alerts if alert.schedule == "demo.always-fails")
    assert kinds[-3:] == ["downbeat.run.failed", "downbeat.run.failed", "downbeat.schedule.paused"]
    assert "The disk is full" in alerts[0].json["reason"]

    node.cli("hold")
    node.cli("schedule", "resume", "demo.always-fails")
    eventually(
        lambda: re.search(r"Next run .*\([2-9]s ago|overdue", node.cli("schedule", "get", "demo.always-fails").stdout)
    )
    node.cli("release")
    eventually(lambda: any(alert.headers["ce-type"] == "downbeat.run.missed" for alert in receiver.requests()))


def test_the_chaining_example_runs_one_workflow_with_the_others_output(start_node):
    node = start_node(EXAMPLES / "chaining")
    node.cli("schedule", "run", "etl.extract")
    loaded = node.get(f"/api/v1/runs/{node.wait_for_runs('etl.load')[0]['id']}")["output"]
    assert loaded["loaded"] == 42 and loaded["extractedBy"] in [run["id"] for run in node.runs("etl.extract")]


def test_the_getting_started_page_can_be_followed(start_node, receiver):
    service = receiver.on("/", Reply()).rstrip("/")
    page = (PROJECT / "docs/getting-started.md").read_text().replace(PLACEHOLDER, service)
    install, serve, *steps = re.findall(r"```sh\n(.*?)```", page, re.DOTALL)
    assert install.startswith("cargo install") and serve.startswith("downbeat serve")

    node = start_node(*shlex.split(serve)[2:], files=example("quickstart", service))
    env = inherited_environment() | {"DOWNBEAT_SERVER": node.url}
    script = "\n".join([f'downbeat() {{ {shlex.quote(str(binary()))} "$@"; }}', *steps])
    done = subprocess.run(
        ["bash", "-euxc", script], cwd=node.home, env=env, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr

    for row in re.findall(r"```text\n(.*?)```", page, re.DOTALL)[0].splitlines():
        name, state, *_, when = re.split(" {2,}", row)
        assert re.search(f"^{re.escape(name)} +{state} .* {re.escape(when)}$", done.stdout, re.MULTILINE)
    assert receiver.wait_for(1, "/standup")[0].json["team"] == "payments"
    assert node.schedule("standup")["trigger"].startswith("at 09:45")
    for name, output in [("demo.ship-order", {"shipped": 17}), ("sales-report", {"total": 245})]:
        assert node.get(f"/api/v1/runs/{node.wait_for_runs(name)[0]['id']}")["output"] == output
    node.wait_for_runs("demo.heartbeat")
    eventually(lambda: "run succeeded" in node.log, "a run in the log")

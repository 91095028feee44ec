"""The examples do what their comments and READMEs say."""

import json
import re
import shlex
import sys

import pytest

from harness import PROJECT, Server, cloud_event, document
from harness.flows import ended, on_one, results, run_now
from harness.process import run

WORKFLOWS = PROJECT / "examples/workflows"
ORDERS = PROJECT / "examples/order-fulfilment"


class StandIn(Server):
    def command(self):
        return [sys.executable, WORKFLOWS / "stand_in.py", self.port]


def test_the_example_workflows(stack, start_node):
    services = stack.enter_context(StandIn())
    files = {
        path.name: path.read_text().replace("127.0.0.1:9100", services.address) for path in WORKFLOWS.glob("*.yaml")
    }
    node = start_node(*files, files=files)
    node.apply(document("alarm", on_one("com.example.services.down"), do=[{"echo": {"set": "${ .[0].data }"}}]))

    node.send(cloud_event("com.example.export.requested", {"email": "dee@example.com"}))
    run_now(node, "examples.health-check")
    reminders = run_now(node, "examples.invoice-reminders")

    assert len(files) == 3
    assert ended(node, reminders)["output"] == {"reminded": ["A-101", "A-103"]}
    assert results(node, "test.alarm")[0]["output"] == {"down": [{"service": "search", "status": 503}]}
    link = results(node, "examples.export-on-request")[0]["output"]["link"]
    assert f"Your export is at {link}" in services.log
    assert set(re.findall(r"(\w+)@example.com", services.log)) == {"ada", "cho", "dee"}


def blocks(section, language="sh"):
    text = (ORDERS / "README.md").read_text().split(f"## {section}\n")[1].split("\n## ")[0]
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


@pytest.fixture
def follow(start_node):
    """Runs a section of the order README with the test's own addresses. Gives the node and what was printed."""

    def follow_section(section, broker=""):
        serve, *commands = (block.replace("127.0.0.1:9092", broker) for block in blocks(section))
        arguments = shlex.split(serve.replace("\\\n", "").replace("--listen 127.0.0.1:8080", ""))
        assert arguments[:2] == ["downbeat", "serve"]
        node = start_node(*arguments[2:], files={"fulfil-order.yaml": (ORDERS / "fulfil-order.yaml").read_text()})
        script = "".join(commands).replace("127.0.0.1:8080", node.address)
        return node, run("timeout", 60, "env", "no_proxy=*", "sh", "-ec", script)

    return follow_section


def test_order_fulfilment_with_curl(follow):
    node, printed = follow("With curl")

    [fulfilled] = results(node, "shop.fulfil-order")
    assert fulfilled["output"] == {"order": "A-1", "amount": 42, "warehouse": "Leeds", "carrier": "DHL"}
    for expected in ('"waitsFor":["com.example.shipping.booked"]', fulfilled["id"], "duplicate"):
        assert expected in printed


def test_order_fulfilment_with_kafka(follow, kafka):
    kafka.create_topic("orders")
    kafka.create_topic("fulfilled")

    _, printed = follow("With Kafka", kafka.address)

    assert json.loads(printed) == json.loads(blocks("With Kafka", "json")[0])

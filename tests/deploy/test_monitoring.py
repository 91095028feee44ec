"""The alert rules and the dashboard, against promtool and a real Prometheus that scrapes a real node."""

import json
import re
import shutil

import yaml

from harness import Server, cloud_event, document, eventually, schedule
from harness.deployed import DEPLOY, relocate
from harness.process import answers, http_client, run

FOLDER = DEPLOY / "prometheus"
ALERTS = yaml.safe_load((FOLDER / "alerts.yml").read_text())["groups"][0]["rules"]
PANELS = json.loads((DEPLOY / "grafana/downbeat.json").read_text())["panels"]
GRAFANA_VARIABLES = {"$job": "downbeat", "$__rate_interval": "1m", "$__range": "1h"}
QUERIES = [relocate(target["expr"], GRAFANA_VARIABLES) for panel in PANELS for target in panel["targets"]]


class Prometheus(Server):
    def __init__(self, address, token):
        super().__init__()
        self.http = http_client(f"http://{self.address}")
        places = {"127.0.0.1:8080": address, "15s": "1s"}
        self.write("prometheus.yml", relocate((FOLDER / "prometheus.yml").read_text(), places))
        self.write("downbeat-token", token)
        shutil.copy(FOLDER / "alerts.yml", self.home)

    def command(self):
        files = ["--config.file=prometheus.yml", "--storage.tsdb.path=data"]
        return ["prometheus", f"--web.listen-address={self.address}", *files]

    def is_ready(self):
        return answers(self.http, "/-/ready")

    def query(self, expression):
        reply = self.http.get("/api/v1/query", params={"query": expression}).json()
        assert reply["status"] == "success", f"{expression}: {reply}"
        return reply["data"]["result"]


def test_every_alert_has_a_unit_test_that_passes():
    tests = yaml.safe_load((FOLDER / "alerts.test.yml").read_text())["tests"]
    fired = {case["alertname"] for test in tests for case in test["alert_rule_test"] if case.get("exp_alerts")}
    assert fired == {rule["alert"] for rule in ALERTS}
    assert "SUCCESS" in run("promtool", "test", "rules", FOLDER / "alerts.test.yml")


def test_prometheus_loads_the_files_and_understands_every_panel(stack, receiver):
    prometheus = stack.enter_context(Prometheus(receiver.address, "token"))
    assert len(prometheus.http.get("/api/v1/rules").json()["data"]["groups"][0]["rules"]) == len(ALERTS)
    for query in QUERIES:
        prometheus.query(query)


def test_a_working_node_feeds_every_panel_and_alert(stack, start_node, receiver):
    node = start_node(token="monitoring-token-0123456789")
    prometheus = stack.enter_context(Prometheus(node.address, node.token))
    on_ping = {"on": {"one": {"with": {"type": "ping"}}}}
    node.apply(schedule("tick", url=receiver.url), document("hears", on_ping, receiver.url))
    node.send(cloud_event("ping"))

    # increase() cannot see a counter's first step unless it was already there at zero.
    selectors = {found for rule in ALERTS for found in re.findall(r"downbeat_\w+(?:{.*?})?", rule["expr"])}
    for query in [*QUERIES, *selectors]:
        eventually(lambda query=query: prometheus.query(query), f"data for {query}")
    assert not prometheus.query('ALERTS{alertstate="firing"}')

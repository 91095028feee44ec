"""The Compose file: validated by Compose, then each service's settings run as a plain process."""

import json
import subprocess

import pytest
import yaml

from harness import Kafka, Postgres, cloud_event, document, eventually, reserve_port
from harness.deployed import DEPLOY, container, relocate
from harness.process import inherited_environment

SECRETS = {"DOWNBEAT_ADMIN_TOKEN": "compose-admin-token-0123456789", "POSTGRES_PASSWORD": "composepassword"}


def compose_config(variables):
    command = ["docker-compose", "--file", DEPLOY / "compose.yaml", "config"]
    env = {name: value for name, value in inherited_environment().items() if name not in SECRETS} | variables
    return subprocess.run(command, env=env, capture_output=True, text=True, check=False)


@pytest.fixture(scope="module")
def services():
    done = compose_config(SECRETS)
    assert done.returncode == 0, done.stderr
    return yaml.safe_load(done.stdout)["services"]


@pytest.mark.parametrize("left_out", SECRETS)
def test_compose_has_no_default_secrets(left_out):
    done = compose_config({name: value for name, value in SECRETS.items() if name != left_out})
    assert done.returncode != 0
    assert left_out in done.stderr


def test_ports_are_published_only_on_loopback(services):
    ports = [port for service in services.values() for port in service.get("ports", [])]
    assert len(ports) == 4
    assert all("127.0.0.1" in str(port) for port in ports)


@pytest.fixture
def broker(stack, services):
    """Kafka with the file's settings, named as its image would name them, and the topic that the file creates."""
    kafka = Kafka()
    outside, controller = (f"127.0.0.1:{reserve_port()}" for _ in range(2))
    places = {
        "kafka:19092": kafka.address,
        "//:19092": f"//{kafka.address}",
        "127.0.0.1:9092": outside,
        "//:9092": f"//{outside}",
        "kafka:9093": controller,
        "//:9093": f"//{controller}",
        "/var/lib/kafka": kafka.home,
    }
    for name, value in services["kafka"]["environment"].items():
        kafka.settings[name.removeprefix("KAFKA_").lower().replace("_", ".")] = relocate(value, places)
    stack.enter_context(kafka)
    kafka.tool("org.apache.kafka.tools.TopicCommand", *(relocate(w, places) for w in services["topics"]["command"]))
    return kafka, outside


def test_the_three_nodes_form_one_scheduler_that_hears_kafka(stack, services, broker, receiver):
    kafka, outside = broker
    postgres = stack.enter_context(Postgres(password=services["postgres"]["environment"]["POSTGRES_PASSWORD"]))
    places = {"kafka:19092": kafka.address, "postgres:5432": postgres.address}
    nodes = []
    for service in ("node-1", "node-2", "node-3"):
        settings = {name: relocate(value, places) for name, value in services[service]["environment"].items()}
        nodes.append(stack.enter_context(container(settings)))
    eventually(lambda: sorted(node.metric("downbeat_shards_held") for node in nodes) == [85, 85, 86], "even shares")

    nodes[0].apply(document("hears", {"on": {"one": {"with": {"type": "ping"}}}}, receiver.url))

    # A new group starts at the latest record, so one sent before the partitions are assigned is not heard.
    def ping_is_heard():
        kafka.produce("events", [json.dumps(cloud_event("ping"))], settings={"bootstrap.servers": outside})
        return receiver.requests()

    eventually(ping_is_heard, "a start from Kafka", pause=1)
    nodes[2].wait_for_runs("test.hears")

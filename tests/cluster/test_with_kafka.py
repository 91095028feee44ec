"""Three nodes that share a topic: a rebalance, and then every fault at once."""

import os

import pytest

from cluster.load import Load
from cluster.nodes import Cluster
from cluster.storm import Storm
from harness import Kafka, Postgres, Proxy, Reply, eventually

PARTITIONS = 6
SECONDS = float(os.environ.get("DOWNBEAT_STORM_SECONDS", 0))
SEED = int(os.environ.get("DOWNBEAT_STORM_SEED", 1))

pytestmark = pytest.mark.xdist_group("storm")


@pytest.fixture(scope="module")
def broker():
    """Not the shared one, since it gets killed. A short session lets it register again soon afterwards."""
    with Kafka({"broker.session.timeout.ms": 3000, "broker.heartbeat.interval.ms": 500}) as server:
        yield server


def wait_for_partitions(cluster):
    def are_shared_out():
        held = [len(node.get("/api/v1/status")["node"]["kafka"]["partitions"]) for node in cluster]
        assert held == [PARTITIONS // len(cluster)] * len(cluster)
        return True

    eventually(are_shared_out, "the partitions to be shared out", timeout=120)


def test_a_rebalance_under_load_loses_and_doubles_nothing(start_cluster, database, broker, receiver):
    topic = broker.create_topic(partitions=PARTITIONS)
    cluster = start_cluster(database, "--kafka-brokers", broker.address, "--kafka-topics", topic)
    receiver.on("/each", Reply(delay=0.3))
    wait_for_partitions(cluster)
    with Load(cluster, receiver, orders_per_second=60, kafka=broker, topic=topic, through_kafka=1) as load:
        receiver.wait_for(50, "/join")
        cluster[0].terminate()
        wait_for_partitions(cluster[1:])
        cluster[0].start()
        wait_for_partitions(cluster)
        eventually(lambda: load.orders >= 500, "a thousand events")
        load.check()


@pytest.mark.timeout(600 + 2 * SECONDS)
def test_a_storm_of_faults_loses_and_doubles_nothing(stack, start_node, broker, receiver):
    postgres = stack.enter_context(Postgres())
    database, topic = postgres.create_database(), broker.create_topic(partitions=PARTITIONS)
    target, *links = (stack.enter_context(Proxy(port)) for port in (receiver.port, *[postgres.port] * 3))
    consuming = {"env": {"DOWNBEAT_KAFKA_BROKERS": broker.address, "DOWNBEAT_KAFKA_TOPICS": topic}}
    # libfaketime stretches librdkafka's timed waits by the offset, so the node whose clock steps reads no topic.
    roles = zip(links, (consuming, consuming, {"clock_offset": 0}), strict=True)
    flags = ("--history-per-schedule", 1_000_000)
    cluster = Cluster(start_node(*flags, store=link.url(database), wait=False, **role) for link, role in roles)
    cluster.wait_balanced()
    wait_for_partitions(cluster[:-1])

    via = f"http://{target.address}"
    with Load(cluster, receiver, via, kafka=broker, topic=topic, through_kafka=0.5, seed=SEED) as load:
        Storm(SEED, cluster, links, postgres, broker, target).rage(SECONDS)
        cluster.wait_balanced()
        history = load.check(timeout=180 + SECONDS / 2)

    print(f"seed {SEED}: {load.orders} orders, {len(history)} records, {len(receiver.requests())} requests")

"""Consuming from a real Kafka: where reading begins and resumes, and what happens when something is wrong."""

import json
import sqlite3
import threading
import uuid
from contextlib import closing

import pytest
from confluent_kafka import ConsumerGroupTopicPartitions, Producer, TopicPartition
from confluent_kafka.admin import NewPartitions

from harness import Kafka
from harness.definitions import cloud_event, document
from harness.receiver import Reply
from harness.waiting import eventually


def events(*numbers, kind="a"):
    return [json.dumps(cloud_event(kind, {"n": number, "padding": "x" * 200})) for number in numbers]


def status(node):
    return node.get("/api/v1/status")["node"]["kafka"]


def set_aside(node):
    return sorted((item["kind"], item["origin"]) for item in node.items("/api/v1/set-aside") if item["origin"])


def expect_runs(receiver, numbers, path=""):
    """Each of `numbers` starts exactly one run, and nothing else starts any."""

    def check():
        runs = {start.run_id: start.json[0]["data"]["n"] for start in receiver.requests(path)}
        assert sorted(runs.values()) == list(numbers)
        return True

    eventually(check, "one run for each event")


@pytest.fixture
def consume(start_node, kafka, receiver):
    """Starts a node on which events of type `a`, and plain records, go to the receiver."""

    def start(topics, *arguments, brokers=kafka.address, definitions=None):
        on = {"on": {"any": [{"with": {"type": kind}} for kind in ("a", "kafka.record")]}}
        files = {"all.json": json.dumps(definitions or [document("each", on, receiver.url)])}
        return start_node("all.json", "--kafka-brokers", brokers, "--kafka-topics", topics, *arguments, files=files)

    return start


def test_a_new_group_starts_at_latest_and_passes_over_poison(consume, kafka, receiver):
    topic = kafka.create_topic(partitions=1)
    kafka.produce(topic, events(-1))
    node = consume(topic)
    kafka.produce(topic, [*events(0), None, "{broken"])
    # Python passes this argument on as the byte 0xff, which makes a header name that is not UTF-8.
    kafka.kcat("-P", "-t", topic, "-H", "\udcff=1", stdin=events(-2)[0])
    for number, codec in enumerate(["gzip", "snappy", "lz4", "zstd"], 1):
        kafka.produce(topic, events(number), settings={"compression.codec": codec})
    expect_runs(receiver, range(5))

    node.kill()
    kafka.produce(topic, events(5))
    node.start()
    expect_runs(receiver, range(6))
    assert set_aside(node) == [("unreadable", f"{topic}/0/3"), ("unreadable", f"{topic}/0/4")]
    group = ConsumerGroupTopicPartitions(status(node)["group"])

    def committed():
        reply = kafka.admin.list_consumer_group_offsets([group])[group.group_id].result(30)
        return [partition.offset for partition in reply.topic_partitions]

    eventually(lambda: committed() == [10], "the offset in the group")


def test_only_committed_records_are_read_and_markers_are_not_lag(consume, kafka, receiver):
    topic = kafka.create_topic(partitions=1)
    node = consume(topic)
    producer = Producer(kafka.client_settings({"transactional.id": topic}))
    producer.init_transactions(60)
    for number, finish in ((-1, producer.abort_transaction), (0, producer.commit_transaction)):
        producer.begin_transaction()
        producer.produce(topic, events(number)[0])
        producer.flush(60)
        finish(60)
    expect_runs(receiver, [0])
    eventually(lambda: [(p["position"], p["lag"]) for p in status(node)["partitions"]] == [(4, 0)], "no lag")


def test_what_appears_later_is_read_from_its_start(consume, kafka, receiver):
    prefix = uuid.uuid4().hex
    first, plain = kafka.create_topic(f"{prefix}-1", 1), f"plain-{prefix}"
    node = consume(f"^{prefix}-.*", "--kafka-plain-topics", plain)
    eventually(lambda: status(node)["problems"] == [f"topic {plain}: no such topic"], "the missing topic")
    kafka.produce(kafka.create_topic(plain, 1), ['{"n": 0}'], headers={})
    kafka.admin.create_partitions([NewPartitions(first, 2)])[first].result(60)
    eventually(lambda: len(kafka.end_offsets(first)) == 2, "the new partition")
    kafka.produce(first, events(1), partition=1)
    expect_runs(receiver, range(2))
    eventually(lambda: not status(node)["problems"], "the problem to clear")

    node.terminate()
    kafka.produce(kafka.create_topic(f"{prefix}-2", 1), events(2))
    node.start()
    expect_runs(receiver, range(3))


def test_records_that_kafka_forgot_are_a_recorded_gap(consume, kafka, receiver):
    topic = kafka.create_topic(partitions=1)
    node = consume(topic)
    node.terminate()
    kafka.produce(topic, events(-1, -2, 0))
    next(iter(kafka.admin.delete_records([TopicPartition(topic, 0, 2)]).values())).result(60)
    node.start()
    expect_runs(receiver, [0])

    node.terminate()
    kafka.create_again(topic)
    kafka.produce(topic, events(1))
    node.start()
    expect_runs(receiver, [0, 1])
    assert set_aside(node) == [("gap", f"{topic}/0/0")] * 2


@pytest.mark.parametrize("absence", ["terminate", "freeze"])
def test_a_topic_created_again_and_longer_is_read_from_its_start(consume, kafka, receiver, absence):
    topic = kafka.create_topic(partitions=1)
    node = consume(topic, "--kafka-from=earliest")
    kafka.produce(topic, events(0, 1))
    expect_runs(receiver, range(2))

    getattr(node, absence)()
    kafka.create_again(topic)
    kafka.produce(topic, events(*range(2, 7)))
    node.thaw() if node.running else node.start()

    expect_runs(receiver, range(7))
    [gap] = node.items("/api/v1/set-aside", kind="gap")
    assert "created again" in gap["reason"]


def test_a_topic_that_is_listed_in_other_words_loses_nothing_in_its_new_partitions(consume, kafka, receiver):
    topic = kafka.create_topic(partitions=1)
    node = consume(topic)
    node.terminate()
    kafka.admin.create_partitions([NewPartitions(topic, 2)])[topic].result(60)
    eventually(lambda: len(kafka.end_offsets(topic)) == 2, "the new partition")
    for number in range(2):
        kafka.produce(topic, events(number), partition=number)

    node.arguments[node.arguments.index(topic)] = f"^{topic}$"
    node.start()

    expect_runs(receiver, range(2))


def test_a_pattern_may_use_classes_that_posix_lacks(consume, kafka, receiver):
    prefix = uuid.uuid4().hex
    kafka.produce(kafka.create_topic(f"{prefix}-7", 1), events(0))
    consume(rf"^{prefix}-\d+$", "--kafka-from=earliest")
    expect_runs(receiver, [0])


@pytest.mark.parametrize("protocol", ["partition.assignment.strategy=cooperative-sticky", "group.protocol=consumer"])
def test_a_full_backlog_pauses_only_its_partition(consume, kafka, receiver, protocol):
    topic, gate = kafka.create_topic(partitions=2), threading.Event()
    slow = document("slow", {"on": {"one": {"with": {"type": "a"}}}}, receiver.on("/slow", Reply(until=gate)))
    other = document("other", {"on": {"one": {"with": {"type": "b"}}}})
    node = consume(topic, "--max-pending", 20, "--kafka-property", protocol, definitions=[slow, other])
    sent = []

    def fill():
        numbers = range(len(sent), len(sent) + 25)
        kafka.produce(topic, events(*numbers), partition=0)
        sent.extend(numbers)
        return [partition["paused"] for partition in status(node)["partitions"]] == [True, False]

    eventually(fill, "a paused partition", pause=0.5)
    kafka.produce(topic, events(0, kind="b"), partition=1)
    node.wait_for_runs("test.other")
    gate.set()
    expect_runs(receiver, sent)


def test_a_join_over_sasl_ssl_survives_a_kill(consume, kafka):
    topic, starts, pairs = kafka.create_topic(), kafka.create_topic(), 2000
    kafka.produce(topic, events(*range(pairs)) + events(*range(pairs), kind="b"))
    filters = [{"with": {"type": kind}, "correlate": {"n": {"from": ".data.n"}}} for kind in "ab"]
    join = document("join", {"on": {"all": filters}}, target={"kafka": {"topic": starts}})
    login = [f"--kafka-property={name}={value}" for name, value in kafka.secure_properties().items()]
    arguments = ["--kafka-from=earliest", "--kafka-consumers=2", *login]
    node = consume(topic, *arguments, brokers=kafka.secure_address, definitions=[join])
    eventually(lambda: any(kafka.end_offsets(starts).values()), "a first start", pause=0.01)
    node.kill()
    node.start()

    def joined():
        runs = {record.headers["ce_id"]: json.loads(record.value) for record in kafka.records(starts)}
        return sorted([event["data"]["n"] for event in run] for run in runs.values())

    eventually(lambda: joined() == [[number, number] for number in range(pairs)], "each pair once", pause=1)


def test_a_wrong_password_is_reported_and_not_shown(consume, kafka):
    properties = kafka.secure_properties() | {"sasl.password": "not-the-password"}
    login = [f"--kafka-property={name}={value}" for name, value in properties.items()]
    node = consume("events", *login, brokers=kafka.secure_address)
    eventually(lambda: "SASL authentication error" in str(status(node)["problems"]), "the refusal")
    assert "not-the-password" not in node.log + str(status(node))


def test_nothing_is_lost_while_the_store_or_the_broker_is_away(consume, stack, receiver):
    own = stack.enter_context(Kafka())
    topic = own.create_topic()
    node = consume(topic, brokers=own.address)
    own.produce(topic, events(0))
    expect_runs(receiver, [0])
    with closing(sqlite3.connect(node.store, timeout=60)) as store:
        store.execute("BEGIN IMMEDIATE")
        own.produce(topic, events(*range(1, 100)))
        eventually(lambda: "Kafka, store:" in node.log, "a failed batch")
    expect_runs(receiver, range(100))

    own.kill()
    eventually(lambda: any(problem.startswith("brokers") for problem in status(node)["problems"]), "the outage")
    own.start()
    own.produce(topic, events(100))
    expect_runs(receiver, range(101))
    eventually(lambda: not status(node)["problems"], "the problems to clear")

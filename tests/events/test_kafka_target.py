"""Runs and emitted events that go to a real broker, read back by the official SDK."""

import json
import uuid

import httpx
import pytest
from cloudevents.core.bindings import kafka as binding
from confluent_kafka.admin import NewTopic

from harness import cloud_event, document, eventually
from harness.flows import emit, ended, on_one, outcomes, results, run_now
from harness.kafka import PASSWORD


def read(kafka, topic, count):
    def enough():
        records = kafka.records(topic)
        return len(records) >= count and records

    return [
        binding.from_kafka_event(
            binding.KafkaMessage(
                {name: text.encode() for name, text in record.headers.items()}, record.key, record.value
            )
        )
        for record in eventually(enough, f"{count} record(s) in {topic}")
    ]


def test_a_run_is_one_keyed_cloud_event_and_may_end_by_callback(start_node, kafka):
    keyed, called_back = kafka.create_topic(), kafka.create_topic()
    node = start_node("--kafka-brokers", kafka.address)
    node.apply(
        document("keyed", on_one("placed"), target={"kafka": {"topic": keyed, "key": "${ .events[0].data.order }"}}),
        document("slow", on_one("placed"), target={"kafka": {"topic": called_back, "completion": "callback"}}),
    )
    placed = cloud_event("placed", {"order": "A-1"})

    node.send(placed)

    [run], [start] = node.wait_for_runs("test.keyed"), read(kafka, keyed, 1)
    assert (start.get_id(), start.get_type(), start.get_subject()) == (run["id"], "downbeat.run.start", "test.keyed")
    assert (start.get_extension("partitionkey"), start.get_data()) == ("A-1", [placed])
    assert kafka.kcat("-C", "-e", "-t", keyed, "-f", "%k") == "A-1"

    [run], [start] = node.wait_for_runs("test.slow", "running"), read(kafka, called_back, 1)
    headers = {"Authorization": f"Bearer {start.get_extension('callbacktoken')}"}
    ending = {"state": "failed", "reason": "out of stock"}
    httpx.post(start.get_extension("callbackurl"), json=ending, headers=headers, trust_env=False).raise_for_status()
    assert ending.items() <= ended(node, run["id"]).items()


def test_an_emitted_event_reaches_the_emit_topic_and_starts_one_run_though_it_comes_back(start_node, kafka):
    topic = kafka.create_topic()
    node = start_node("--kafka-brokers", kafka.address, "--kafka-emit-topic", topic, "--kafka-topics", topic)
    node.apply(
        document("first", None, do=[{"tell": emit("counted", "${ {total: 1180591620717411303424} }", subject="A-1")}]),
        document("second", on_one("counted"), do=[{"echo": {"set": "${ .[0].data }"}}]),
    )

    run_now(node, "test.first")

    [event] = read(kafka, topic, 1)
    assert (event.get_type(), event.get_source()) == ("counted", "/workflows/test/first")
    assert (event.get_extension("partitionkey"), event.get_data()) == ("A-1", {"total": 2**70})
    eventually(lambda: sorted(outcomes(node, event.get_id())) == ["duplicate", "started"], "the copy from Kafka")
    assert [json.dumps(run["output"]) for run in results(node, "test.second")] == [json.dumps({"total": 2**70})]


def test_starts_and_emitted_events_go_over_sasl_ssl_once_the_password_is_right(start_node, kafka):
    starts, emitted = kafka.create_topic(), kafka.create_topic()

    def flags(password):
        properties = kafka.secure_properties() | {"sasl.password": password}
        login = [f"--kafka-property={name}={value}" for name, value in properties.items()]
        return ["--kafka-brokers", kafka.secure_address, "--kafka-emit-topic", emitted, *login]

    node = start_node(*flags(f"{PASSWORD}-wrong"))
    node.apply(
        document("starts", None, target={"kafka": {"topic": starts}}),
        document("emits", None, do=[{"tell": emit("counted", 1)}]),
    )
    run_id = run_now(node, "test.starts")
    reason = eventually(lambda: node.get(f"/api/v1/runs/{run_id}")["reason"], "the refusal")
    assert "SASL authentication error" in reason

    node.kill()
    node.arguments = flags(PASSWORD)
    node.start()
    run_now(node, "test.emits")

    assert ended(node, run_id)["state"] == "succeeded"
    assert [start.get_id() for start in read(kafka, starts, 1)] == [run_id]
    assert [event.get_type() for event in read(kafka, emitted, 1)] == ["counted"]
    assert PASSWORD not in reason + node.log


def test_a_record_is_not_refused_for_the_size_of_its_batch(start_node, kafka):
    topic = uuid.uuid4().hex
    kafka.admin.create_topics([NewTopic(topic, 1, 1, config={"max.message.bytes": "3000"})])[topic].result(60)
    node = start_node("--kafka-brokers", kafka.address, "--kafka-property", "linger.ms=200")
    node.apply(document("narrow", on_one("placed"), target={"kafka": {"topic": topic}}))

    node.send(*(cloud_event("placed", "x" * size) for size in [1000] * 20 + [4000]))

    node.wait_for_runs("test.narrow", count=20)
    [refused] = node.wait_for_runs("test.narrow", "failed")
    assert "too large" in refused["reason"]
    assert [len(start.get_data()[0]["data"]) for start in read(kafka, topic, 20)] == [1000] * 20


def test_a_forwarded_event_without_data_is_a_record_without_a_value(start_node, kafka):
    topic = kafka.create_topic()
    node = start_node("--kafka-brokers", kafka.address)
    node.apply(document("relay", on_one("deleted"), target={"kafka": {"topic": topic, "forward": True}}))

    node.send(cloud_event("deleted"))

    node.wait_for_runs("test.relay")
    assert [(record.headers["ce_type"], record.value) for record in kafka.records(topic)] == [("deleted", None)]


@pytest.mark.parametrize("key", ["${ .schedule }", "${ .events[0].data % 2 }"])
@pytest.mark.parametrize("on_disk", [False, True])
def test_starts_with_one_key_are_produced_in_order(start_node, kafka, key, on_disk):
    topic, count = kafka.create_topic(), 900
    node = start_node("--kafka-brokers", kafka.address)
    node.apply(document("relay", on_one("placed"), target={"kafka": {"topic": topic, "key": key}}))
    if on_disk:
        node.post("/api/v1/hold")

    node.send(*(cloud_event("placed", number) for number in range(count)))
    if on_disk:
        node.restart()
        node.post("/api/v1/release")

    by_key = {}
    for start in read(kafka, topic, count):
        by_key.setdefault(start.get_extension("partitionkey"), []).append(start.get_data()[0]["data"])
    assert sum(map(len, by_key.values())) == count
    assert all(numbers == sorted(numbers) for numbers in by_key.values())

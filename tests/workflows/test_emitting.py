"""Emitted events that the topic for them cannot take."""

import uuid

from confluent_kafka.admin import NewTopic

from harness import document
from harness.flows import call, emit, ended, on_one, results, run_now


def test_an_event_that_kafka_refuses_fails_its_run_and_still_reaches_the_intake(start_node, store, kafka, receiver):
    topic = uuid.uuid4().hex
    kafka.admin.create_topics([NewTopic(topic, 1, 1, config={"max.message.bytes": "3000"})])[topic].result(60)
    node = start_node("--kafka-brokers", kafka.address, "--kafka-emit-topic", topic, store=store)
    tell = {"tell": emit("told", "x" * 4000)}
    following = {"last": [], "calling": [{"ask": call(receiver.url)}], "waiting": [{"rest": {"wait": "PT1H"}}]}
    node.apply(
        document("hear", on_one("told")), *(document(name, None, do=[tell, *rest]) for name, rest in following.items())
    )

    for name in following:
        run = ended(node, run_now(node, f"test.{name}"))
        assert run["state"] == "failed" and f"(told) cannot go to {topic}" in run["reason"], name
        assert [step["name"] for step in run["steps"]] == ["tell"]
    assert len(results(node, "test.hear", 3)) == 3
    assert receiver.requests() == []

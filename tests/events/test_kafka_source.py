"""Events read from a real broker."""

import json
import struct
import time
import uuid

import pytest
from cloudevents.core.bindings import kafka as binding
from cloudevents.core.v1.event import CloudEvent
from confluent_kafka import Consumer, Producer, TopicPartition
from confluent_kafka.admin import NewPartitions, NewTopic

from harness import Proxy, Reply, cloud_event, consistently, document, eventually, reserve_port
from harness.flows import (
    kafka_problems,
    kafka_status,
    on_all,
    on_one,
    replay_path,
    set_aside,
    started,
    trace,
)
from harness.kafka import PASSWORD, STRUCTURED

EARLIEST = ("--kafka-from", "earliest")


@pytest.fixture
def consume(start_node, kafka, receiver):
    """Starts a node that reads `topics`, and by default sends each event of type `job` to the receiver."""

    def start(topics, *flags, trigger=None, brokers=kafka.address, **options):
        files = {"jobs.json": json.dumps(document("jobs", trigger or on_one("job"), receiver.url))}
        listed = ("--kafka-topics", topics) if topics else ()
        return start_node("jobs.json", "--kafka-brokers", brokers, *listed, *flags, files=files, **options)

    return start


def jobs(*ids):
    return [json.dumps(cloud_event("job", {"padding": "x" * 500}, id=event_id)) for event_id in ids]


def alone(*ids):
    return sorted([event_id] for event_id in ids)


def test_both_modes_from_the_sdk_and_kcat_in_every_codec(consume, kafka, receiver):
    topic, ids = kafka.create_topic(), []
    node = consume(topic)

    for name, encode in [("sdk-binary", binding.to_binary_event), ("sdk-structured", binding.to_structured_event)]:
        attributes = {"specversion": "1.0", "id": name, "source": "/café 100%", "type": "job"}
        message = encode(CloudEvent(attributes | {"datacontenttype": "application/json"}, {"order": 2**70}))
        kafka.produce(topic, [message.value], message.headers)
        ids.append(name)
    headers = ["ce_specversion=1.0", "ce_id=kcat-binary", "ce_source=/kcat", "ce_type=job"]
    kafka.kcat("-P", "-t", topic, *(f"-H{header}" for header in headers), stdin='{"order": 1}')
    kafka.kcat("-P", "-t", topic, stdin=jobs("kcat-structured")[0])
    ids += ["kcat-binary", "kcat-structured"]
    for codec in ("gzip", "snappy", "lz4", "zstd"):
        kafka.produce(topic, jobs(codec), settings={"compression.type": codec})
        ids.append(codec)

    assert started(receiver, len(ids)) == alone(*ids)
    events = {request.json[0]["id"]: request.json[0] for request in receiver.requests()}
    for name in ("sdk-binary", "sdk-structured"):
        assert (events[name]["source"], events[name]["data"]) == ("/café 100%", {"order": 2**70})
    assert events["kcat-binary"]["data"] == {"order": 1}

    lag_tool = Consumer(kafka.client_settings({"group.id": kafka_status(node)["group"]}))
    partitions = [TopicPartition(topic, number) for number in range(4)]
    eventually(lambda: sum(max(at.offset, 0) for at in lag_tool.committed(partitions, 30)) == len(ids), "group offsets")
    lag_tool.close()


def test_lists_and_patterns_start_at_latest_and_take_new_topics_and_partitions_whole(consume, kafka, receiver):
    family = f"family-{uuid.uuid4().hex[:8]}"
    named, member, ignored = (kafka.create_topic(name, 1) for name in ("", f"{family}.a", f"not-{family}.a"))
    for topic in (named, member):
        kafka.produce(topic, jobs(f"before-{topic}"))
    node = consume(rf"{named},^{family}\..*")

    kafka.admin.create_partitions([NewPartitions(named, 2)])[named].result(60)
    newcomer = kafka.create_topic(f"{family}.b", 1)
    eventually(lambda: len(kafka.end_offsets(named)) == 2, "the new partition")
    for topic, partition in [(ignored, 0), (named, 0), (named, 1), (member, 0), (newcomer, 0)]:
        kafka.produce(topic, jobs(f"{topic}/{partition}"), partition=partition)

    assert started(receiver, 4) == alone(f"{named}/0", f"{named}/1", f"{member}/0", f"{newcomer}/0")
    assert len(node.runs()) == 4


def test_earliest_reads_only_committed_records_over_sasl_ssl(consume, kafka, receiver):
    topic = kafka.create_topic(partitions=1)
    producer = Producer(kafka.client_settings({"transactional.id": topic}))
    producer.init_transactions(60)
    for name, end in [("aborted", producer.abort_transaction), ("committed", producer.commit_transaction)]:
        producer.begin_transaction()
        producer.produce(topic, jobs(name)[0], headers=STRUCTURED)
        producer.flush(60)
        end(60)

    flags = [f"--kafka-property={name}={value}" for name, value in kafka.secure_properties().items()]
    node = consume(topic, *EARLIEST, *flags, brokers=kafka.secure_address)

    assert started(receiver, 1) == [["committed"]]
    eventually(lambda: [partition["lag"] for partition in kafka_status(node)["partitions"]] == [0], "no lag")
    assert len(node.runs()) == 1
    assert PASSWORD not in node.log + json.dumps(kafka_status(node))


def test_the_records_of_a_plain_topic_are_wrapped(consume, kafka, receiver):
    topic = kafka.create_topic(partitions=1)
    kafka.kcat("-P", "-t", topic, "-K:", stdin='k1:{"level": 3}\nk1:{"level": 3}\nk2:just text\n')

    node = consume("", "--kafka-plain-topics", topic, *EARLIEST, trigger=on_one("kafka.record", topic=topic))

    assert started(receiver, 3) == alone(*(f"{topic}/0/{offset}" for offset in range(3)))
    events = sorted((request.json[0] for request in receiver.requests()), key=lambda event: event["id"])
    seen = [(event["partitionkey"], event["data"]) for event in events]
    assert seen == [("k1", {"level": 3}), ("k1", {"level": 3}), ("k2", "just text")]
    assert "started" in node.cli("event", "trace", f"{topic}/0/2").stdout


def test_a_missing_broker_is_reported_and_stops_no_timer(start_node):
    nowhere = f"127.0.0.1:{reserve_port()}"
    files = {"tick.json": json.dumps(document("tick", {"every": "PT0.2S"}))}
    node = start_node("tick.json", "--kafka-brokers", nowhere, "--kafka-topics", "jobs", files=files)

    eventually(lambda: nowhere in kafka_problems(node), "the broker to be reported")
    node.wait_for_runs("test.tick", count=len(node.runs("test.tick")) + 2)
    assert node.terminate() == 0


def test_a_silent_broker_holds_up_neither_the_listener_nor_a_stop(consume, kafka, stack):
    proxy = stack.enter_context(Proxy(kafka.port))
    proxy.black_hole()
    node = consume("jobs", brokers=proxy.address, wait=False)

    eventually(lambda: "applied the definitions" in node.log, "the start", pause=0.01)
    assert node.terminate() == 0
    assert "listening on" not in node.log

    earlier = len(node.log)
    node.start()
    eventually(lambda: proxy.address in kafka_problems(node), "the broker to be reported")
    assert node.log.index("listening on") < node.log.index("Kafka, brokers", earlier)


def test_latest_is_when_a_topic_was_listed_however_late_the_brokers_answer(consume, kafka, receiver, stack):
    topic, proxy = uuid.uuid4().hex, stack.enter_context(Proxy(kafka.port))
    kafka.admin.create_topics([NewTopic(topic, 3, 1, config={"message.timestamp.type": "CreateTime"})])[topic].result(
        60
    )
    eventually(lambda: len(kafka.end_offsets(topic)) == 3, "the leaders")
    kafka.produce(topic, jobs("before"), partition=0)
    misdating = Producer(kafka.client_settings())
    misdating.produce(topic, jobs("misdated")[0], partition=1, timestamp=int(time.time() + 1800) * 1000)
    assert misdating.flush(60) == 0
    kafka.produce(topic, jobs("behind-the-misdated"), partition=1)
    kafka.produce(topic, jobs("before-on-a-quiet-partition"), partition=2)
    assert kafka.end_offsets(topic) == {0: 1, 1: 2, 2: 1}
    proxy.cut()
    node = consume(topic, brokers=proxy.address)

    kafka.produce(topic, jobs("while-cut-off"), partition=0)
    node.restart()
    proxy.heal()

    assert started(receiver, 1) == [["while-cut-off"]]
    eventually(lambda: [partition["lag"] for partition in kafka_status(node)["partitions"]] == [0] * 3, "no lag")
    assert len(node.runs()) == 1


def test_brokers_without_topic_ids_are_read_with_a_warning(consume, kafka, receiver, stack):
    topic, proxy = kafka.create_topic(partitions=1), stack.enter_context(Proxy(kafka.port))
    # The broker advertises the proxy, and Metadata (key 3) only up to version 9, as it did before Kafka 2.8.
    proxy.rewrites = {b"127.0.0.1" + struct.pack(">i", kafka.port): b"127.0.0.1" + struct.pack(">i", proxy.port)}
    proxy.rewrites |= {struct.pack(">3hx", 3, 0, newest): struct.pack(">3hx", 3, 0, 9) for newest in range(10, 20)}
    kafka.produce(topic, jobs("a", "b"))
    node = consume(topic, *EARLIEST, brokers=proxy.address)
    assert started(receiver, 2) == alone("a", "b")
    assert node.log.count(f"topic {topic}: the brokers give it no id, which takes Kafka 2.8") == 1

    node.terminate()
    kafka.create_again(topic)
    kafka.produce(topic, jobs("c"))
    node.start()

    assert started(receiver, 3) == alone("a", "b", "c")
    assert "created again" in set_aside(node, "gap")[0]["reason"]


def test_a_missing_topic_is_reported_and_read_from_its_start_once_it_exists(consume, kafka, receiver):
    topic = f"late-{uuid.uuid4().hex[:8]}"
    node = consume(topic)
    node.apply(document("tick", {"every": "PT0.2S"}))
    eventually(lambda: f"topic {topic}: no such topic" in kafka_problems(node), "the topic to be reported")
    node.wait_for_runs("test.tick", count=2)

    kafka.produce(kafka.create_topic(topic, 1), jobs("first"))

    assert started(receiver, 1) == [["first"]]
    eventually(lambda: not kafka_problems(node), "the problem to clear")


def test_a_join_and_its_offsets_survive_a_kill(consume, kafka, receiver, database):
    topic = kafka.create_topic()
    node = consume(topic, trigger=on_all("paid", "shipped", key="customerid"), store=database)

    def send(kind, customers):
        kafka.produce(topic, [json.dumps(cloud_event(kind, id=f"{kind}-{key}", customerid=key)) for key in customers])

    send("paid", [1, 2])
    send("shipped", [2])
    assert started(receiver, 1) == [["paid-2", "shipped-2"]]
    send("paid", range(3, 200))
    node.kill()
    send("paid", range(1, 200))
    send("shipped", range(1, 200))
    node.start()

    assert started(receiver, 199) == sorted([f"paid-{key}", f"shipped-{key}"] for key in range(1, 200))
    eventually(lambda: [partition["lag"] for partition in kafka_status(node)["partitions"]] == [0] * 4, "no lag")
    assert (len(node.runs()), node.items("/api/v1/correlations")) == (199, [])


def test_poison_records_are_accounted_for_once_and_can_be_corrected(consume, kafka, receiver):
    topic = kafka.create_topic(partitions=1)
    kafka.produce(topic, [*jobs("first"), json.dumps(cloud_event("job", id="no-data"))])
    kafka.produce(topic, [None], headers={})
    kafka.produce(topic, ['{"specversion": "1.0", "id'])
    kafka.produce(topic, ['{"order": 1}'], {"ce_specversion": "1.0", "ce_id": "no-source", "ce_type": "job"})
    kafka.produce(topic, jobs("last"))
    node = consume(topic, *EARLIEST)

    assert started(receiver, 3) == alone("first", "no-data", "last")
    eventually(lambda: node.metric("downbeat_events_total", outcome="tombstone") == 1, "the tombstone to be counted")
    node.restart()
    kafka.produce(topic, jobs("later"))
    assert started(receiver, 4) == alone("first", "no-data", "last", "later")

    broken, headless = set_aside(node, "unreadable", 2)
    assert (broken["origin"], broken["body"]) == (f"{topic}/0/3", '{"specversion": "1.0", "id')
    assert headless["reason"].startswith("source:")
    assert trace(node, "no-source")["setAside"] == [headless]
    assert node.http.post(replay_path(headless)).status_code == 409
    node.post(replay_path(headless), json.loads(headless["body"]) | {"source": "/mended"})
    assert ["no-source"] in started(receiver, 5)
    assert receiver.requests()[-1].json[0]["data"] == {"order": 1}


def test_a_full_backlog_pauses_only_its_partition_and_loses_nothing(consume, kafka, receiver):
    topic = kafka.create_topic(partitions=2)
    receiver.on("/", Reply(503))
    node = consume(topic, "--max-pending", 3)
    node.apply(document("other", on_one("other")))
    kafka.produce(topic, jobs("a", "b", "c"), partition=0)
    eventually(lambda: node.get("/api/v1/status")["node"]["backlog"] == 3, "a full backlog")

    kafka.produce(topic, jobs("d", "e"), partition=0)
    kafka.produce(topic, [json.dumps(cloud_event("other"))], partition=1)

    node.wait_for_runs("test.other")
    eventually(
        lambda: [partition["paused"] for partition in kafka_status(node)["partitions"]] == [True, False], "the pause"
    )
    consistently(lambda: len(node.runs("test.jobs")) == 3, "the limit", seconds=1)
    assert node.log.count("backlog is full") == 1, "a run that is tried again keeps its place"
    receiver.on("/", Reply(204))
    node.wait_for_runs("test.jobs", count=5)
    assert started(receiver, 5) == alone(*"abcde")


def test_an_offset_out_of_range_resumes_at_earliest_and_records_the_gap(consume, kafka, receiver):
    topic = kafka.create_topic(partitions=1)
    node = consume(topic)
    kafka.produce(topic, jobs("read"))
    started(receiver, 1)
    node.terminate()
    kafka.produce(topic, jobs("lost-1", "lost-2", "kept"))
    for deletion in kafka.admin.delete_records([TopicPartition(topic, 0, 3)]).values():
        deletion.result(60)

    node.start()

    assert started(receiver, 2) == alone("read", "kept")
    [gap] = set_aside(node, "gap")
    assert gap["origin"] == f"{topic}/0/1" and "offsets 1 to 2" in gap["reason"]
    eventually(lambda: not kafka_problems(node), "the problem to clear")

"""A partition loses its tail: reading goes on where the logs diverge, and the gap is recorded once."""

import json
import shutil
import sqlite3
from contextlib import closing

import pytest
from confluent_kafka import Producer

from harness import Kafka, Reply, cloud_event, document, eventually
from harness.flows import kafka_problems, kafka_status, set_aside, started
from harness.postgres import sql

# The node keeps its partitions however long the broker is away, so it is the running consumer that must notice.
STAYS_IN_GROUP = [f"--kafka-property={name}=300000" for name in ("session.timeout.ms", "max.poll.interval.ms")]


@pytest.fixture(scope="module")
def kafka():
    """Not the shared broker: this one is killed."""
    with Kafka({"broker.session.timeout.ms": 3000, "broker.heartbeat.interval.ms": 500}) as server:
        yield server


@pytest.fixture
def consume(start_node, kafka, receiver):
    def start(topics, *flags, **options):
        on = {"on": {"any": [{"with": {"type": kind}} for kind in ("job", "kafka.record")]}}
        files = {"jobs.json": json.dumps(document("jobs", on, receiver.url))}
        brokers = ("--kafka-brokers", kafka.address, "--kafka-topics", ",".join(topics))
        return start_node("jobs.json", *brokers, *flags, files=files, **options)

    return start


@pytest.fixture
def write(kafka):
    """Writes an event for each letter, and gives the runs that they should start."""

    def write(topics, letters):
        for topic in topics:
            events = [json.dumps(cloud_event("job", id=f"{topic}-{letter}")) for letter in letters]
            eventually(lambda topic=topic: kafka.end_offsets(topic), "a leader")
            kafka.produce(topic, events)
        return [[f"{topic}-{letter}"] for topic in topics for letter in letters]

    return write


def new_topics(kafka, count):
    return [kafka.create_topic(partitions=1) for _ in range(count)]


def expect(receiver, runs):
    assert started(receiver, len(runs)) == sorted(runs)


def expect_gaps(node, offsets):
    """Once all is read, each topic has one gap, which says that reading resumed at that offset."""
    eventually(lambda: {at["lag"] for at in kafka_status(node)["partitions"]} == {0}, "no lag")
    eventually(lambda: not kafka_problems(node), "the problem to clear")
    gaps = [(gap["origin"], gap["reason"].split("; ")[-1]) for gap in set_aside(node, "gap", len(offsets))]
    assert sorted(gaps) == sorted((f"{topic}/0/{at}", f"resuming at {at}") for topic, at in offsets.items())


def forget_epochs(node, topics):
    """Leaves the positions as format 1 had them."""
    statement = "UPDATE positions SET epoch = NULL WHERE " + " OR ".join(f"topic LIKE '{name}#_%'" for name in topics)
    if node.store.startswith("postgres"):
        [(schema,)] = sql(node.store, "SELECT schemaname FROM pg_tables WHERE tablename = 'positions'")
        sql(node.store, statement.replace("positions", f"{schema}.positions"))
    else:
        with closing(sqlite3.connect(node.store)) as store, store:
            store.execute(statement)


@pytest.mark.parametrize("absence", ["freeze", "terminate"])
def test_reading_goes_on_where_the_logs_diverge(consume, kafka, receiver, write, store, absence):
    topics = shorter, as_long, longer, unread, whole = new_topics(kafka, 5)
    write(topics, "ab")
    sizes = kafka.log_sizes(unread)
    write([unread], "cd")
    node = consume(topics, *STAYS_IN_GROUP, store=store)
    runs = write([shorter, as_long, longer], "c")
    sizes |= kafka.log_sizes(shorter, as_long, longer)
    runs += write([shorter, as_long, longer, whole], "de")
    expect(receiver, runs)

    getattr(node, absence)()
    kafka.lose_tails(sizes)
    runs += write([shorter, whole], "x") + write([as_long], "xy") + write([longer, unread], "xyz")
    node.thaw() if node.running else node.start()

    expect(receiver, runs)
    expect_gaps(node, {shorter: 3, as_long: 3, longer: 3, unread: 2})
    node.restart()
    expect(receiver, runs + write(topics, "w"))
    expect_gaps(node, {shorter: 3, as_long: 3, longer: 3, unread: 2})


def test_a_node_that_takes_over_finds_the_divergence_and_the_one_before_does_not_undo_it(
    consume, kafka, receiver, write, database
):
    [topic] = topics = new_topics(kafka, 1)
    first = consume(topics, store=database)
    runs = write(topics, "a")
    sizes = kafka.log_sizes(topic)
    runs += write(topics, "bc")
    expect(receiver, runs)
    first.wait_for_runs("test.jobs", count=3)

    first.freeze()
    kafka.lose_tails(sizes)
    runs += write(topics, "xyz")
    second = consume(topics, store=database)
    expect(receiver, runs)
    first.thaw()
    second.terminate()

    expect(receiver, runs + write(topics, "w"))
    expect_gaps(first, {topic: 1})


def test_a_paused_partition_keeps_the_event_that_it_holds_and_goes_on(consume, kafka, receiver, write, store):
    [topic] = topics = new_topics(kafka, 1)
    receiver.on("/", Reply(503))
    node = consume(topics, "--max-pending", 3, *STAYS_IN_GROUP, store=store)
    runs = write(topics, "abc")
    sizes = kafka.log_sizes(topic)
    eventually(lambda: node.get("/api/v1/status")["node"]["backlog"] == 3, "a full backlog")
    runs += write(topics, "d")
    eventually(lambda: [at["paused"] for at in kafka_status(node)["partitions"]] == [True], "the pause")

    kafka.lose_tails(sizes)
    runs += write(topics, "wxyz")
    set_aside(node, "gap")
    receiver.on("/", Reply(204))

    expect(receiver, runs)
    expect_gaps(node, {topic: 3})


def test_a_position_without_an_epoch_never_goes_back_to_the_earliest(consume, kafka, receiver, write, store):
    topics = shorter, quiet = new_topics(kafka, 2)
    write(topics, "ab")
    sizes = kafka.log_sizes(*topics)
    node = consume(topics, store=store)
    runs = write(topics, "cde")
    expect(receiver, runs)
    node.terminate()
    forget_epochs(node, topics)
    node.start()
    eventually(lambda: len(kafka_status(node)["partitions"]) == 2, "the partitions")
    node.terminate()
    forget_epochs(node, [shorter])

    kafka.lose_tails(sizes)
    runs += write([shorter], "x") + write([quiet], "wxyz")
    node.start()

    expect(receiver, runs)
    expect_gaps(node, {shorter: 2, quiet: 2})


@pytest.mark.parametrize("restarts", [0, 1], ids=["the same epoch", "an earlier epoch"])
def test_a_cluster_that_is_put_back_from_a_copy(consume, kafka, receiver, write, tmp_path, restarts):
    [topic] = topics = new_topics(kafka, 1)
    write(topics, "ab")
    data, copy = kafka.home / "data", tmp_path / "copy"
    kafka.terminate()
    shutil.copytree(data, copy)
    kafka.start()
    for _ in range(restarts):
        kafka.restart()
    node = consume(topics, *STAYS_IN_GROUP)
    runs = write(topics, "cde")
    expect(receiver, runs)

    node.freeze()
    kafka.kill()
    shutil.rmtree(data)
    shutil.move(copy, data)
    kafka.start()
    if not restarts:
        runs += write(topics, "x")
    node.thaw()

    assert "may have been passed over" in set_aside(node, "gap")[0]["reason"]
    expect(receiver, runs + write(topics, "y"))
    expect_gaps(node, {topic: 2})


def test_a_plain_record_at_a_reused_offset_is_new_and_transaction_markers_hide_no_divergence(consume, kafka, receiver):
    [plain] = new_topics(kafka, 1)

    def commit(count):
        eventually(lambda: kafka.end_offsets(plain), "a leader")
        producer = Producer(kafka.client_settings({"transactional.id": plain}))
        producer.init_transactions(60)
        end = kafka.end_offsets(plain)[0] + count + 1
        producer.begin_transaction()
        for _ in range(count):
            producer.produce(plain, "the same")
        producer.commit_transaction(60)
        eventually(lambda: kafka.end_offsets(plain) == {0: end}, "the marker")

    node = consume([plain], "--kafka-plain-topics", plain)
    commit(2)
    sizes = kafka.log_sizes(plain)
    commit(3)
    started(receiver, 5)
    node.terminate()

    kafka.lose_tails(sizes)
    commit(2)
    commit(1)
    node.start()

    expect(receiver, [[f"{plain}/0/{offset}"] for offset in (0, 1, 3, 4, 5, 3, 4, 6)])
    events = [request.json[0] for request in receiver.requests()]
    assert len({event["leaderepoch"] for event in events if event["id"] == f"{plain}/0/3"}) == 2
    expect_gaps(node, {plain: 2})


def test_a_partition_without_a_leader_holds_up_no_other_and_is_checked_when_it_returns(
    consume, kafka, receiver, write, stack
):
    other = stack.enter_context(kafka.second_broker())
    topics = here, away = kafka.create_topic(partitions=1), kafka.create_topic(partitions=1, broker=2)
    stack.callback(lambda: kafka.admin.delete_topics([away])[away].result(60))
    node = consume(topics)
    runs = write(topics, "a")
    sizes = other.log_sizes(away)
    runs += write(topics, "bc")
    expect(receiver, runs)
    node.terminate()
    other.terminate()

    node.start()
    runs += write([here], "d")
    expect(receiver, runs)
    node.freeze()
    other.lose_tails(sizes)
    runs += write([away], "xyz")
    node.thaw()

    expect(receiver, runs)
    expect_gaps(node, {away: 1})

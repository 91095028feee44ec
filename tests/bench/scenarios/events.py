"""Taking events in: how fast, how soon they start a run, and what waiting costs."""

import http.client
import json
import queue
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from confluent_kafka import Producer

from bench.figures import cpu_seconds, percentiles, resident_megabytes, restart_seconds, timed
from bench.trial import Result, Results, Trial
from bench.workloads import (
    BATCH_OF_EVENTS,
    ONE_EVENT,
    apply_all,
    on_one,
    order_event,
    order_join,
    send_all,
    sleep_until,
)
from bench.wrk import UNIQUE, post_load
from harness import Node, document, eventually, http_target
from harness.definitions import Json

EVENTS = "/api/v1/events"


def event_load(trial: Trial, node: Node, events: list[Json]) -> Result:
    """Sends these over and over under new ids, singly over 64 connections or as a batch over 8."""
    body, kind, connections = (events[0], ONE_EVENT, 64) if len(events) == 1 else (events, BATCH_OF_EVENTS, 8)
    cpu_before = cpu_seconds(node)
    load = post_load(node, EVENTS, body, kind, connections, trial.options.seconds)
    cpu_each = (cpu_seconds(node) - cpu_before) / (load["accepted"] * len(events))
    rate = round(load["requestsPerSecond"] * len(events))
    return {"batch": len(events), "perSecond": rate, "cpuMicrosecondsEach": round(cpu_each * 1e6, 2)} | load


def http_events(trial: Trial) -> Results:
    """Events over HTTP, singly and in batches of SIZE; every one is stored to wait for a partner, or starts a run."""
    url = f"{trial.sink.url}/started"
    for effect, definition in (("waits", order_join(http_target(url))), ("starts", on_one("one", url, type="paid"))):
        for batch in (1, trial.size):
            node = trial.node()
            node.apply(definition)
            events = [order_event("paid", f"{UNIQUE}-{number}") for number in range(batch)]
            yield {"each": effect} | event_load(trial, node, events)
            node.close()


def filters(trial: Trial) -> Results:
    """The cost of the same events against 10 filters and against SIZE. One event in a hundred matches."""
    subjects = [f"customer-{number}" if number < 10 else f"stranger-{number}" for number in range(1000)]
    events = [order_event("paid", f"{UNIQUE}-{subject}") | {"subject": subject} for subject in subjects]
    url, costs = f"{trial.sink.url}/started", []
    for count in (10, trial.size):
        node = trial.node()
        apply_all(node, (on_one(f"filter-{n}", url, type="paid", subject=f"customer-{n}") for n in range(count)))
        result = event_load(trial, node, events)
        costs.append(result["cpuMicrosecondsEach"])
        yield {"filters": count, "timesTheCostOf10": round(costs[-1] / costs[0], 2)} | result
        node.close()


def latency(trial: Trial, node: Node, send: Callable[[bytes], object]) -> Result:
    """Sends at a fixed rate whatever the replies do, after one second of warm-up.

    Each second's nth event goes to the nth schedule, so the order of arrivals at a path says which event caused each.
    """
    rate, rounds = trial.size, trial.options.seconds + 1
    apply_all(node, (on_one(f"hears-{n}", f"{trial.sink.url}/heard/{n}", type=f"kind-{n}") for n in range(rate)))
    sent = defaultdict(list)
    for second in range(rounds):
        if second < 2:
            trial.sink.wait_for(second * rate, "/heard/")
            began = time.time() - second
        for number in range(rate):
            body = json.dumps(order_event(f"kind-{number}", second)).encode()
            sleep_until(began + second + number / rate)
            sent[f"/heard/{number}"].append(time.time())
            send(body)
    trial.sink.wait_for(rate * rounds, "/heard/")
    arrived = defaultdict(list)
    for at, path, *_ in trial.sink.arrivals("/heard/"):
        arrived[path].append(float(at) + 0.0005)  # nginx rounds down to the millisecond
    return percentiles(
        end - start for path in sent for start, end in zip(sent[path][1:], arrived[path][1:], strict=True)
    )


def http_latency(trial: Trial) -> Results:
    """From sending an event over HTTP to its start's arrival, at SIZE events a second."""
    node, senders = trial.node(), 32
    # http.client takes a tenth of httpx's CPU time, which the node under test would otherwise go without.
    connections: queue.SimpleQueue[http.client.HTTPConnection] = queue.SimpleQueue()
    for _ in range(senders):
        connections.put(http.client.HTTPConnection(node.address, timeout=60))

    def post(body: bytes) -> None:
        connection = connections.get()
        try:
            connection.request("POST", EVENTS, body, {"Content-Type": ONE_EVENT})
            connection.getresponse().read()
        finally:
            connections.put(connection)

    pool = trial.enter_context(ThreadPoolExecutor(senders))
    yield latency(trial, node, lambda body: pool.submit(post, body))


def kafka_latency(trial: Trial) -> Results:
    """From producing an event to Kafka to its start's arrival, at SIZE events a second."""
    topic = trial.kafka.create_topic()
    node = trial.node("--kafka-brokers", trial.kafka.address, "--kafka-topics", topic, "--kafka-from=earliest")
    producer = Producer(trial.kafka.client_settings({"linger.ms": 0, "socket.nagle.disable": "true"}))
    yield latency(trial, node, lambda body: producer.produce(topic, body, headers={"content-type": ONE_EVENT}))


def waiting_events(trial: Trial) -> Results:
    """Memory with SIZE events waiting for their other half, before and after a restart, and the time to trace one."""
    node = trial.node()
    node.apply(order_join(http_target(trial.sink.url)))
    send_all(node, (order_event("paid", number) for number in range(trial.size)))

    def megabytes_once_all_wait() -> int:
        eventually(lambda: node.metric("downbeat_waiting_events") == trial.size, "every event to be waiting", 120)
        return resident_megabytes(node)

    yield {
        "memoryMB": megabytes_once_all_wait(),
        "diskMB": trial.store_megabytes(node),
        "traceMs": timed(lambda: node.get(f"{EVENTS}/{order_event('paid', 0)['id']}"), 3)["maxMs"],
        "readySeconds": restart_seconds(node),
        "afterRestartMB": megabytes_once_all_wait(),
    }


def waiting_runs(trial: Trial) -> Results:
    """Memory with SIZE runs in a `wait` task of the built-in runner."""
    node = trial.node()
    announce = {"call": "http", "with": {"method": "post", "endpoint": f"{trial.sink.url}/waiting"}}
    tasks: list[Json] = [{"announce": announce}, {"rest": {"wait": "PT1H"}}]
    node.apply(document("waits", {"on": {"one": {"with": {"type": "paid"}}}}, do=tasks))
    send_all(node, (order_event("paid", number) for number in range(trial.size)))
    trial.sink.wait_for(trial.size, "/waiting", timeout=600)
    time.sleep(2)  # for the last checkpoints
    ended = sum(node.metric("downbeat_runs_total", state=state) for state in ("succeeded", "failed"))
    yield {"memoryMB": resident_megabytes(node), "diskMB": trial.store_megabytes(node), "missing": int(ended)}

"""A mixed load on a cluster, with an outside record of the slots and events that it must turn into runs."""

import contextlib
import itertools
import json
import queue
import random
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Self

import httpx
from confluent_kafka import Producer

from cluster.nodes import Cluster, publish
from cluster.slots import check_slots
from harness import Kafka, Node, Receiver, cloud_event, document, eventually, schedule
from harness.definitions import Json
from harness.kafka import STRUCTURED

HALVES = ("paid", "shipped")
# Each kind of schedule that fires every second: how many, their policies, and what may stand in for a run.
TICKS: dict[str, tuple[int, Json, tuple[str, ...]]] = {
    "all": (8, {"catchup": "all"}, ()),
    "none": (6, {"catchup": "none"}, ("missed",)),
    "serial": (2, {"catchup": "all", "overlap": "bufferAll"}, ()),
    "skip": (2, {"catchup": "latest", "overlap": "skip"}, ("missed", "skipped")),
}
PUBLISHERS = 4
MOST_UNACKNOWLEDGED = 200
REDELIVERED = 0.2
WORKFLOW_EVERY = 5


def half(kind: str, order: int, **data: object) -> Json:
    return cloud_event(kind, {"order": order, **data}, id=f"{kind}-{order}")


def join(url: str) -> Json:
    key = {"order": {"from": "${ .data.order }"}}
    return document("join", {"on": {"all": [{"with": {"type": kind}, "correlate": key} for kind in HALVES]}}, url)


def check_runs(receiver: Receiver, name: str, expected: list[list[str]]) -> None:
    """The schedule has started once for each list of event ids, and for nothing else."""
    runs = {start.run_id: [event["id"] for event in start.json] for start in receiver.requests(f"/{name}")}
    seen, wanted = Counter(map(tuple, runs.values())), Counter(map(tuple, expected))
    assert not seen - wanted, f"{name} has runs too many"
    assert not wanted - seen, f"{name} has runs too few"


def check_joins(receiver: Receiver, orders: int) -> None:
    check_runs(receiver, "join", [[f"{kind}-{order}" for kind in HALVES] for order in range(orders)])


def once_settled(check: Callable[[], None], timeout: float = 120) -> None:
    """Waits for a check to pass. A loss or a double stays one, and so is what this fails with."""

    def passes() -> bool:
        check()
        return True

    eventually(passes, "every slot and event to be accounted for", timeout, pause=0.5)


def _workflow(url: str) -> Json:
    def call(step: str) -> Json:
        request = {"method": "post", "endpoint": f"{url}/{step}", "body": "${ $workflow.input[0].data }"}
        retry = {"delay": "PT1S", "limit": {"attempt": {"count": 1000}}}
        return {step: {"try": [{"call": {"call": "http", "with": request}}], "catch": {"retry": retry}}}

    trigger = {"type": "paid", "data": f"${{ .order % {WORKFLOW_EVERY} == 0 }}"}
    steps = [call("first"), {"rest": {"wait": {"milliseconds": 300}}}, call("second")]
    return document("steps", {"on": {"one": {"with": trigger}}}, do=steps)


class Load:
    """Timed schedules, and orders whose halves go to any node, or through Kafka, until they are acknowledged.

    `via` is the receiver's URL as the nodes reach it. `through_kafka` is the share of events that go to `topic`.
    """

    def __init__(
        self,
        cluster: Cluster,
        receiver: Receiver,
        via: str = "",
        orders_per_second: float = 10,
        kafka: Kafka | None = None,
        topic: str = "",
        through_kafka: float = 0,
        seed: int = 0,
    ) -> None:
        self.cluster, self.receiver, self.url = cluster, receiver, via or receiver.url
        self.orders = 0
        self._ticks = {f"{kind}-{number}": kind for kind, (count, *_) in TICKS.items() for number in range(count)}
        self._pause, self._topic, self._through_kafka = 1 / orders_per_second, topic, through_kafka
        patient = {"message.timeout.ms": 0, "reconnect.backoff.max.ms": 500}
        self._producer = Producer(kafka.client_settings(patient)) if kafka else None
        self._random = random.Random(seed)
        self._unacknowledged: queue.Queue[Json] = queue.Queue()
        self._faults: list[object] = []
        self._enough, self._closed = threading.Event(), threading.Event()
        self._threads = [threading.Thread(target=job) for job in [self._order, *[self._publish] * PUBLISHERS]]

    def __enter__(self) -> Self:
        ticks = [schedule(name, url=f"{self.url}/tick", **TICKS[kind][1]) for name, kind in self._ticks.items()]
        each = document("each", {"on": {"one": {"with": {"type": "shipped"}}}}, f"{self.url}/each")
        self.cluster[0].apply(*ticks, join(f"{self.url}/join"), each, _workflow(f"{self.url}/steps"))
        self._began = time.time()
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._enough.set()
        self._closed.set()
        for thread in self._threads:
            thread.join()
        self._producer = None

    def wait_for_progress(self) -> None:
        """Until every timed schedule has started a slot that is yet to come."""
        now = time.time()

        def have_started() -> bool:
            started = {start.schedule for start in self.receiver.requests("/tick") if start.slot > now}
            assert not self._ticks.keys() - started
            return True

        eventually(have_started, "every schedule to fire again", timeout=120)

    def check(self, timeout: float = 120) -> list[Json]:
        """Stops ordering, and asserts that nothing was lost, doubled or early. Returns history."""
        self.wait_for_progress()
        self._enough.set()
        self._threads[0].join()
        ended, history = time.time(), list[Json]()
        eventually(lambda: not self._unacknowledged.unfinished_tasks, "every event to be acknowledged", timeout)
        assert self._producer is None or not self._producer.flush(timeout), "Kafka did not take every event"
        assert not self._faults

        def check_all() -> None:
            self._check_events()
            starts = self.receiver.requests("/tick")
            history[:] = self.cluster[0].runs()
            for name, kind in self._ticks.items():
                check_slots(name, self._began, ended, starts, history, TICKS[kind][2])
            states = Counter((run["schedule"], run["state"]) for run in history if run["cause"] == "event")
            counts = {"join": self.orders, "each": self.orders, "steps": len(range(0, self.orders, WORKFLOW_EVERY))}
            assert states == {(f"test.{name}", "succeeded"): count for name, count in counts.items()}

        once_settled(check_all, timeout)
        assert not any(node.metric("downbeat_actor_restarts_total") for node in self.cluster), "an actor panicked"
        return history

    def _check_events(self) -> None:
        check_joins(self.receiver, self.orders)
        check_runs(self.receiver, "each", [[f"shipped-{order}"] for order in range(self.orders)])
        keys = defaultdict(set)
        for call in self.receiver.requests("/steps"):
            keys[call.json["order"], call.path].add(call.headers["idempotency-key"])
        calls = itertools.product(range(0, self.orders, WORKFLOW_EVERY), ("/steps/first", "/steps/second"))
        wrong = {call: keys[call] for call in calls if len(keys[call]) != 1}
        assert not wrong, "each call of a workflow must be made, and under one idempotency key"

    def _order(self) -> None:
        """One half is sent some orders after the other, so that there are always events waiting."""
        later: list[Json] = []
        while not self._enough.wait(self._pause):
            if self._unacknowledged.qsize() > MOST_UNACKNOWLEDGED:
                continue
            first, second = self._random.sample([half(kind, self.orders) for kind in HALVES], 2)
            self.orders += 1
            self._send(first)
            later += [second, first] if self._random.random() < REDELIVERED else [second]
            while len(later) > 20:
                self._send(later.pop(self._random.randrange(len(later))))
        for event in later:
            self._send(event)

    def _send(self, event: Json) -> None:
        if self._producer is not None and self._random.random() < self._through_kafka:
            self._producer.produce(
                self._topic,
                json.dumps(event),
                key=str(self._random.random()),
                headers=list(STRUCTURED.items()),
                on_delivery=lambda error, _: self._faults.append(error) if error else None,
            )
            self._producer.poll(0)
        else:
            self._unacknowledged.put(event)

    def _publish(self) -> None:
        while not self._closed.is_set():
            with contextlib.suppress(queue.Empty):
                event = self._unacknowledged.get(timeout=0.1)
                while not self._is_acknowledged(random.choice(self.cluster), event) and not self._closed.wait(0.1):
                    pass
                self._unacknowledged.task_done()

    def _is_acknowledged(self, node: Node, event: Json) -> bool:
        try:
            reply = publish(node, event, timeout=2)
        except httpx.TransportError:
            return False
        if reply.status_code not in (202, 503):
            self._faults.append(f"{reply.status_code}: {reply.text}")
        return reply.status_code != 503

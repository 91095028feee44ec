"""The schedules and events that several scenarios share, and ways to get many of them into a node."""

import itertools
import json
import math
import random
import time
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

from bench.figures import tally_slots
from bench.trial import Result
from harness import Node, Sink, document, schedule
from harness.definitions import Json

BATCH_OF_EVENTS = "application/cloudevents-batch+json"
ONE_EVENT = "application/cloudevents+json"
ZONES = ("UTC", "Europe/Berlin", "America/New_York", "Asia/Kolkata", "Australia/Lord_Howe", "America/Sao_Paulo")


def rfc3339(at: float) -> str:
    return datetime.fromtimestamp(at, UTC).isoformat(timespec="milliseconds")


def sleep_until(at: float) -> None:
    time.sleep(max(0, at - time.time()))


def in_batches(items: Iterable[Json], size: int) -> Iterator[bytes]:
    remaining = iter(items)
    while batch := list(itertools.islice(remaining, size)):
        yield json.dumps(batch, separators=(",", ":")).encode()


def apply_batch(node: Node, body: bytes) -> None:
    reply = node.http.post("/api/v1/apply", content=body, headers={"Content-Type": "application/json"})
    assert reply.is_success, reply.text[:1000]


def apply_all(node: Node, definitions: Iterable[Json]) -> None:
    for body in in_batches(definitions, 10_000):
        apply_batch(node, body)


def send_all(node: Node, events: Iterable[Json], batch: int = 1000) -> None:
    """Waits whenever the node says that it is full, for ten minutes at most."""
    for body in in_batches(events, batch):
        for _ in range(3000):
            reply = node.http.post("/api/v1/events", content=body, headers={"Content-Type": BATCH_OF_EVENTS})
            if reply.status_code != 429:
                break
            time.sleep(0.2)
        assert reply.status_code == 202, reply.text[:1000]


def order_event(kind: str, order: object) -> Json:
    data = {"order": str(order), "amount": 250, "note": "n" * 100}
    return {"specversion": "1.0", "id": f"{kind}-{order}", "source": "/shop", "type": kind, "data": data}


def on_one(name: str, url: str, **attributes: str) -> Json:
    return document(name, {"on": {"one": {"with": attributes}}}, url)


def order_join(target: Json) -> Json:
    """Starts once an order is both `paid` and `shipped`."""
    key = {"order": {"from": "${ .data.order }"}}
    halves = [{"with": {"type": kind}, "correlate": key} for kind in ("paid", "shipped")]
    return document("join", {"on": {"all": halves}}, target=target)


def dormant_schedules(count: int, sink: Sink) -> Iterator[Json]:
    """Mixed zones, times of day and day rules, none of which comes due in the next hour."""
    choose, now = random.Random(1), time.time()
    days = ("* * *", "* * *", "* * MON-FRI", "? * SUN", "1,15 * *", "L * ?", "? * FRI#2")
    for number in range(count):
        zone = choose.choice(ZONES)
        local = datetime.fromtimestamp(now + choose.uniform(2, 22) * 3600, ZoneInfo(zone))
        cron = f"{local.second} {local.minute} {local.hour} {choose.choice(days)}"
        start = {"name": f"report-{number % 100}", "input": {"customer": number}}
        dormant = schedule(f"dormant-{number}", cron, f"{sink.url}/dormant/{number}")
        yield dormant | {"zoneId": zone, "startWorkflowRequest": start}


class Ticks:
    """`count` schedules that fire every second, and the account of any stretch of their slots."""

    def __init__(self, node: Node, sink: Sink, count: int, name: str = "tick", **options: object) -> None:
        self._sink, self._prefix, self._count = sink, f"/{name}/", count
        self.names = [f"{name}-{number}" for number in range(count)]
        apply_all(
            node, (schedule(each, "* * * * * *", sink.url + self._prefix + each, **options) for each in self.names)
        )

    def between(self, began: float, ended: float) -> Result:
        """Waits for those slots. One that has not started half a minute after the last is missing."""
        first, last = math.ceil(began), math.ceil(ended)
        sleep_until(last + 0.5)
        while True:
            is_final = time.time() > last + 30
            tally = tally_slots(self._sink.arrivals(self._prefix), self._count * (last - first + 1), first, last)
            if is_final or not tally["missing"]:
                return tally
            time.sleep(1)

    def over_next(self, seconds: float) -> Result:
        now = time.time()
        return self.between(now, now + seconds - 1)
